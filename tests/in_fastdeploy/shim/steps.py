"""Stand-ins for the kernels that pack a step, sample, and advance each slot."""

import numpy as np

from fastdeploy_vl.core.arrays import release_pages
from tests.in_fastdeploy.shim import source
from tests.in_fastdeploy.shim.arrays import kernel, on_arrays
from tests.in_fastdeploy.shim.gpu import require_multiple

BANNED = -1e10


@kernel
def custom_numpy_to_tensor(source, target):
    """The real one is a bare memcpy."""
    assert source.dtype == target.dtype
    assert source.size <= target.size, "this would write past the tensor"
    target.flat[: source.size] = source.ravel()


@kernel
def set_data_ipc(cache, _name):
    """No other process attaches to it. It is all zeros, so it need take no memory until it is used."""
    release_pages(cache.reshape(-1).view(np.uint8))


@kernel
def get_padding_offset(input_ids, lengths, _draft, _encoder, tokens):
    """With overlap scheduling `tokens` is a guess, and may leave rows that belong to no slot."""
    lengths = lengths.ravel()
    starts = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
    ids, slots = np.full(tokens, 2, np.int64), np.full(tokens, -1, np.int32)
    for slot, length in enumerate(lengths):
        rows = slice(starts[slot], starts[slot + 1])
        ids[rows], slots[rows] = input_ids[slot, :length], slot
    return ids, slots, starts, starts


@kernel
def get_position_ids(_encoder, cached, lengths, out):
    positions = [cached.flat[slot] + row for slot, length in enumerate(lengths.flat) for row in range(length)]
    out[: len(positions)] = positions


@kernel
def get_position_ids_and_mask_encoder_batch(encoder, cached, lengths, positions, is_prefill):
    """A prompt's positions start at 0, whatever is cached."""
    rows = []
    for slot in range(lengths.size):
        rows += [(position, 1) for position in range(encoder.flat[slot])]
        if cached.flat[slot]:
            rows += [(cached.flat[slot] + row, 0) for row in range(lengths.flat[slot])]
    for row, values in enumerate(rows):
        positions[row], is_prefill[row] = values


@kernel
def rebuild_padding(hidden, starts, lengths, _cached, encoder, *_speculative):
    require_multiple("rebuild_padding", hidden=(hidden.shape[1], 8))
    out = np.zeros((lengths.size, hidden.shape[1]), hidden.dtype)
    for slot in np.flatnonzero(lengths):
        out[slot] = hidden[starts.flat[slot] + max(encoder.flat[slot] - 1, 0)]
    return out


def note_last_tokens(replies, input_ids, lengths, encoder, cached, steps, stopped):
    """`replies` has a row for each slot, in which its reply's tokens stand from index 1 on."""
    for slot in range(lengths.size):
        if not stopped.flat[slot] and (encoder.flat[slot] or cached.flat[slot]) and steps.flat[slot] > 0:
            replies[slot][steps.flat[slot]] = input_ids[slot, max(encoder.flat[slot] - 1, 0)]


def penalize(
    prompts, replies, logits, repetition, frequency, presence, temperature, bad, bad_counts, *ending
):
    steps, least, ends = ending
    for slot, row in enumerate(logits):
        if steps.flat[slot] < least.flat[slot]:
            row[ends.ravel()] = BANNED
        reply = replies[slot][replies[slot] >= 0]
        seen, factor = np.union1d(prompts[slot][prompts[slot] >= 0], reply), repetition.flat[slot]
        row[seen] = np.where(row[seen] < 0, row[seen] * factor, row[seen] / factor)
        counts = np.bincount(reply, minlength=row.size)
        row -= counts * frequency.flat[slot] + (counts > 0) * presence.flat[slot]
        row /= temperature.flat[slot]
        words = bad[slot, : bad_counts.flat[slot]]
        row[words[(words >= 0) & (words < row.size)]] = BANNED
    return logits


def stop_slots(sampled, stopped, lengths, ends, following, replies, steps, stops, stop_lengths, least, _beam):
    """A slot that has reached its limit gets the first end token in place of the one it sampled."""
    for slot in range(sampled.size):
        if stopped.flat[slot] and not lengths.flat[slot]:
            sampled.flat[slot] = -1
            continue
        reply = replies[slot][: steps.flat[slot]].tolist()
        ended = sampled.flat[slot] in ends or any(
            size > 0 and reply[-size:] == stop[:size].tolist()
            for stop, size in zip(stops[slot], stop_lengths[slot], strict=True)
        )
        if stopped.flat[slot] or (ended and steps.flat[slot] >= least.flat[slot]):
            stopped.flat[slot], sampled.flat[slot] = True, ends.flat[0]
        following.flat[slot] = sampled.flat[slot]


def before(rows, lengths):
    return [row[:length] for row, length in zip(rows, lengths.flat, strict=True)]


def after(rows, lengths):
    return [row[length:] for row, length in zip(rows, lengths.flat, strict=True)]


if "token_ids_all" in source.inputs_of("set_value_by_flags_and_idx.cu"):  # One row has prompt and reply.

    @kernel
    def set_value_by_flags_and_idx(history, input_ids, lengths, encoder, cached, prompt_lengths, *rest):
        note_last_tokens(after(history, prompt_lengths), input_ids, lengths, encoder, cached, *rest)

    @kernel
    def get_token_penalty_multi_scores(history, *rest):
        *settings, prompt_lengths, steps, least, ends = rest
        prompts, replies = before(history, prompt_lengths), after(history, prompt_lengths)
        return penalize(prompts, replies, *settings, steps, least, ends)

    @kernel
    def set_stop_value_multi_ends(sampled, stopped, lengths, ends, following, history, prompt_lengths, *rest):
        stop_slots(sampled, stopped, lengths, ends, following, after(history, prompt_lengths), *rest)

else:

    @kernel
    def set_value_by_flags_and_idx(*arguments):
        note_last_tokens(*arguments)

    @kernel
    def get_token_penalty_multi_scores(replies, prompts, prompt_lengths, *rest):
        return penalize(before(prompts, prompt_lengths), replies, *rest)

    @kernel
    def set_stop_value_multi_ends(*arguments):
        stop_slots(*arguments)


@kernel
def get_stop(has_work):
    return has_work.copy()


@kernel
def set_stop(has_work, value):
    has_work.flat[0] = value


@kernel
def step_paddle(stopped, lengths, _prompt_lengths, _encoder, cached, tables, *rest):
    """The V0 scheduler's, which a warm-up may call. It acts only on a slot that lacks its next block."""
    block_size = rest[-2]
    for slot in np.flatnonzero(lengths):
        assert stopped.flat[slot] or tables[slot, cached.flat[slot] // block_size] != -1


@kernel
def step_system_cache(stopped, lengths, prompt_lengths, _parked_at, *rest):
    step_paddle(stopped, lengths, prompt_lengths, *rest)


@kernel
def top_k_renorm_probs(probs, top_k):
    out = probs.copy()
    for row, count in zip(out, top_k.flat, strict=False):
        if 0 < count < row.size:
            row[row < np.sort(row)[-count]] = 0
    return out / out.sum(-1, keepdims=True)


@kernel
def min_p_sampling(probs, min_p):
    return np.where(probs >= probs.max(-1, keepdims=True) * min_p[: len(probs)], probs, 0)


@on_arrays
def top_p_sampling(probs, top_p, topp_seed, **_options):
    assert np.isfinite(probs).all(), "the real kernel would return any number for an id"
    ids = np.zeros((len(probs), 1), np.int64)
    for slot, row in enumerate(probs):
        order = np.argsort(-row, kind="stable")
        sums = row[order].cumsum()
        draw = np.random.default_rng(topp_seed.flat[slot]).random() * top_p.flat[slot] * sums[-1]
        ids[slot] = order[np.searchsorted(sums, draw)]
    return np.take_along_axis(probs, ids, 1), ids


@on_arrays
def count_greater(x_ptr, y_ptr, out_ptr, **_launch):
    out_ptr[:] = (x_ptr >= y_ptr).sum(-1)


@kernel
def update_inputs_v1(
    stopped,
    busy,
    lengths,
    encoder,
    cached,
    parked_at,
    prompts,
    sampled,
    ids,
    tables,
    following,
    parked,
    block,
):
    for slot in range(lengths.size):
        done = cached.flat[slot] + lengths.flat[slot]
        if done < prompts.flat[slot]:  # a chunk that is not the last, or an idle slot
            stopped.flat[slot], sampled.flat[slot] = True, -1
        if not stopped.flat[slot]:
            ids[slot, 0] = following.flat[slot]
            if tables[slot, done // block] == -1:
                stopped.flat[slot], parked.flat[slot], parked_at.flat[slot] = True, True, done
        encoder.flat[slot] = 0
        lengths.flat[slot], cached.flat[slot] = (0, 0) if stopped.flat[slot] else (1, done)
    busy.flat[0] = not stopped.ravel()[: lengths.size].all()


@kernel
def recover_decode_task(stopped, lengths, encoder, cached, parked_at, tables, parked, *rest):
    block = rest[3]
    for slot in range(lengths.size):
        if parked.flat[slot] and tables[slot, parked_at.flat[slot] // block] != -1:
            parked.flat[slot] = stopped.flat[slot] = False
            lengths.flat[slot], encoder.flat[slot], cached.flat[slot] = 1, 0, parked_at.flat[slot]
