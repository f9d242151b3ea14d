"""Makes random arguments for each op, under the names of its struct. Outputs and unused memory hold NaN."""

import math
from collections.abc import Sequence
from itertools import accumulate
from types import SimpleNamespace as Fields
from typing import NamedTuple

import torch
from torch import Tensor

from tools.gpu_check.header import BLOCK_SIZE, CONSTANTS, GROUP_SIZE
from tools.gpu_check.references import INT4_GROUP_ROWS, routing_scores, sequences

# Every published model with MLA has these sizes.
RANK = 512
NOPE_DIM = 128
ROPE_DIM = 64
_EPSILON = 1e-2  # This is large enough that leaving it out shows.
_MAX_ADJUSTMENTS = 1500  # This many tokens of a steered row get a penalty and a bias.
_SAMPLE_ROW_WORDS = 11  # An FdvlSampleRow has this many 32-bit fields.
_NEAR_TIE = 1e-5  # Float32 may order two routing scores either way if they are closer than this.


class Batch(NamedTuple):
    """The slots of one step."""

    lengths: Sequence[tuple[int, int]]  # Each slot has its cached tokens and its new tokens.
    padding: int = 0  # This many rows follow the last slot's.
    far: bool = False  # The blocks lie beyond the cache's first 2**31 values.


class Routing(NamedTuple):
    """The settings of an MoE router."""

    groups: int = 1
    top_groups: int = 1
    noaux: bool = False  # The scores are sigmoids, with a bias.
    normalize: bool = False
    scale: float = 1.0


class Rule(NamedTuple):
    """The sampling settings, which all rows share."""

    temperature: float = 0.0
    top_p: float = 1.0
    min_p: float = 0.0
    top_k: int = 0
    top: int = -1  # This many of the best tokens are reported. With -1 there are no logprobs.
    steered: bool = False  # A mask, penalties and biases apply.


class Inputs:
    """Has a method for each op, which returns the fields of the op's struct."""

    def __init__(self, device: str, dtype: torch.dtype, seed: int) -> None:
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator(device).manual_seed(seed)

    def linear(
        self,
        rows: int,
        inputs: int,
        outputs: int,
        gated: bool,
        bits: int | None,
        activation: str,
        extras: bool,
        groups: int = 1,
        float_out: bool = False,
    ) -> Fields:
        """`extras` adds a bias and a residual."""
        columns = 2 * outputs if gated else outputs
        return Fields(
            x=self._noise(rows, groups, inputs),
            weight=self._matrix(groups, inputs, outputs, bits, gated=gated),
            bias=self._floats(columns) if extras else None,
            residual=self._noise(rows, groups, outputs) if extras else None,
            out=self._nan(rows, groups, outputs).to(torch.float32 if float_out else self._dtype),
            dtype=self._dtype,
            activation=CONSTANTS[f"FDVL_{activation}"],
            rows=rows,
            float_out=float_out,
            low_rank=None,
        )

    def embed(self, rows: int, vocabulary: int, width: int) -> Fields:
        ids = torch.randint(
            vocabulary, (rows,), dtype=torch.int32, device=self._device, generator=self._generator
        )
        return Fields(
            ids=ids,
            table=self._noise(vocabulary, width),
            out=self._nan(rows, width),
            rows=rows,
            width=width,
            dtype=self._dtype,
            table_dtype=self._dtype,
        )

    def norm(self, rows: int, width: int, centred: bool, added: bool) -> Fields:
        """`centred` gives LayerNorm rather than RMSNorm, and `added` adds a residual."""
        return Fields(
            x=self._noise(rows, width) + 1,
            residual=self._noise(rows, width) if added else None,
            weight=self._floats(width),
            bias=self._floats(width) if centred else None,
            out=self._nan(rows, width),
            sum=self._nan(rows, width) if added else None,
            dtype=self._dtype,
            rows=rows,
            width=width,
            epsilon=_EPSILON,
        )

    def varlen_attention(self, lengths: Sequence[int], heads: int, head_dim: int, prefix: int = 0) -> Fields:
        tokens = sum(lengths)
        return Fields(
            qkv=self._noise(tokens, 3, heads, head_dim),
            cu_seqlens=self._integers([0, *accumulate(lengths)]),
            out=self._nan(tokens, heads, head_dim),
            dtype=self._dtype,
            tokens=tokens,
            sequences=len(lengths),
            heads=heads,
            head_dim=head_dim,
            scale=2 / math.sqrt(head_dim),
            prefix=prefix,
            window=0,
            row_table=None,
            column_table=None,
        )

    def shared_key_attention(
        self, lengths: Sequence[tuple[int, int]], heads: int, own: int, shared: int, value: int, causal: bool
    ) -> Fields:
        """`lengths` has each sequence's cached and new tokens. `own`, `shared` and `value` are head sizes.

        Only MLA is causal. Its shared keys follow the latent, which is NaN here since it must not be read.
        """
        new = [count for _, count in lengths]
        keys = [cached + count for cached, count in lengths]
        unused = RANK if causal else 0
        return Fields(
            query=self._noise(sum(new), heads, own + shared),
            keys_values=self._noise(sum(keys), heads, own + value),
            shared_keys=torch.cat([self._nan(sum(keys), unused), self._noise(sum(keys), shared)], 1),
            cu_seqlens_q=self._integers([0, *accumulate(new)]),
            cu_seqlens_k=self._integers([0, *accumulate(keys)]),
            out=self._nan(sum(new), heads, value),
            dtype=self._dtype,
            tokens=sum(new),
            sequences=len(lengths),
            heads=heads,
            own_dim=own,
            shared_dim=shared,
            shared_width=unused + shared,
            value_dim=value,
            causal=causal,
            scale=2 / math.sqrt(own + shared),
        )

    def rotate_qk(self, tokens: int, heads: int, head_dim: int) -> Fields:
        return Fields(
            qkv=self._noise(tokens, 3, heads, head_dim),
            cos_sin=self._cos_sin(tokens, head_dim),
            dtype=self._dtype,
            tokens=tokens,
            heads=heads,
            head_dim=head_dim,
        )

    def rope_cache(self, batch: Batch, heads: int, kv_heads: int, head_dim: int) -> Fields:
        step = self._step(batch, kv_heads * head_dim)
        return self._paged(
            qkv=self._rows(batch, heads + 2 * kv_heads, head_dim),
            cos_sin=self._cos_sin(step.tokens, head_dim),
            query=self._nan(step.tokens, heads, head_dim),
            key_cache=self._cache(batch, step, kv_heads, head_dim, filled=False),
            value_cache=self._cache(batch, step, kv_heads, head_dim, filled=False),
            step=step,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
        )

    def paged_attention(self, batch: Batch, heads: int, kv_heads: int, head_dim: int) -> Fields:
        step = self._step(batch, kv_heads * head_dim)
        return self._paged(
            query=self._rows(batch, heads, head_dim),
            key_cache=self._cache(batch, step, kv_heads, head_dim, filled=True),
            value_cache=self._cache(batch, step, kv_heads, head_dim, filled=True),
            out=self._nan(step.tokens, heads, head_dim),
            step=step,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=2 / math.sqrt(head_dim),
        )

    def mla_rope_cache(self, batch: Batch, heads: int, absorbing: bool = True) -> Fields:
        step = self._step(batch, RANK + ROPE_DIM)
        unrotated_dim = RANK if absorbing else NOPE_DIM
        return self._paged(
            projected=self._rows(batch, heads, NOPE_DIM + ROPE_DIM),
            absorbed=self._rows(batch, heads, RANK) if absorbing else None,
            latent=self._rows(batch, RANK + ROPE_DIM),
            norm_weight=self._floats(RANK),
            cos_sin=self._cos_sin(step.tokens, ROPE_DIM),
            query=self._nan(step.tokens, heads, unrotated_dim + ROPE_DIM),
            cache=self._cache(batch, step, 1, RANK + ROPE_DIM, filled=False),
            step=step,
            heads=heads,
            rank=RANK,
            nope_dim=NOPE_DIM,
            rope_dim=ROPE_DIM,
            epsilon=_EPSILON,
        )

    def mla_attention(self, batch: Batch, heads: int) -> Fields:
        step = self._step(batch, RANK + ROPE_DIM)
        return self._paged(
            query=self._rows(batch, heads, RANK + ROPE_DIM),
            cache=self._cache(batch, step, 1, RANK + ROPE_DIM, filled=True),
            out=self._nan(step.tokens, heads, RANK),
            step=step,
            heads=heads,
            rank=RANK,
            rope_dim=ROPE_DIM,
            scale=2 / math.sqrt(RANK),
        )

    def moe_route(self, tokens: int, experts: int, routing: Routing, top_k: int = 6) -> Fields:
        op = Fields(
            logits=self._floats(tokens, experts),
            bias=0.2 * self._floats(experts) if routing.noaux else None,
            ids=torch.full((tokens, top_k), -1, dtype=torch.int32, device=self._device),
            weights=self._nan(tokens, top_k).float(),
            tokens=tokens,
            experts=experts,
            top_k=top_k,
            groups=routing.groups,
            top_groups=routing.top_groups,
            sigmoid=routing.noaux,
            normalize=routing.normalize,
            scale=routing.scale,
        )
        op.logits[1:2] = 0  # These are exact ties, which the lower index must win.
        # Float32 may settle a near tie either way, so such tokens are drawn again.
        while True:
            _, group_scores, choice = routing_scores(op)
            close = _nearly_tied(group_scores, routing.top_groups) | _nearly_tied(choice, top_k)
            if not close.any():
                return op
            op.logits[close] = self._floats(int(close.sum()), experts)

    def moe_experts(
        self,
        tokens: int,
        experts: int,
        hidden: int,
        inner: int,
        skew: float = 2.0,
        top_k: int = 6,
        bits: int | None = None,
    ) -> Fields:
        """`skew` makes some experts crowded and others idle. An odd number of tokens gets `shared`."""
        logits = self._floats(tokens, experts) + skew * self._floats(experts)
        best = logits.topk(top_k)
        return Fields(
            x=self._noise(tokens, hidden),
            ids=best.indices.int(),
            weights=best.values.softmax(-1),
            gate_up=self._matrix(experts, hidden, inner, bits, gated=True),
            down=self._matrix(experts, inner, hidden, bits, gated=False),
            shared=self._noise(tokens, hidden) if tokens % 2 else None,
            out=self._nan(tokens, hidden),
            dtype=self._dtype,
            tokens=tokens,
            top_k=top_k,
            gate_up_low_rank=None,
            down_low_rank=None,
        )

    def sample(self, rows: int, vocabulary: int, rule: Rule) -> Fields:
        top = max(rule.top, 0)
        settings = self._sample_settings(rows, vocabulary, rule)
        tokens = torch.randperm(vocabulary, dtype=torch.int32, device=self._device, generator=self._generator)
        penalties = self._floats(vocabulary).exp()
        biases = self._floats(vocabulary)
        changes = torch.stack([penalties, biases], 1)
        return Fields(
            logits=3 * self._floats(rows, vocabulary),
            settings=settings,
            adjustments=torch.cat([tokens[:, None], changes.view(torch.int32)], 1),
            masks=self._random_words(rows, math.ceil(vocabulary / 32)) | 1,
            ids=torch.full((rows, 1 + top), -1, dtype=torch.int32, device=self._device),
            logprobs=self._nan(rows, 1 + top).float(),
            rows=rows,
            vocabulary=vocabulary,
            top=top,
        )

    def _sample_settings(self, rows: int, vocabulary: int, rule: Rule) -> Tensor:
        """Returns an FdvlSampleRow for each row, as words. Words 4 and 5 are its key, and stay random."""
        settings = self._random_words(rows, _SAMPLE_ROW_WORDS)
        floats = [rule.temperature, rule.top_p, rule.min_p]
        settings[:, :3] = torch.tensor(floats, dtype=torch.float32, device=self._device).view(torch.int32)
        settings[:, 3] = rule.top_k
        forced = -1
        first_adjustment = 0
        end_adjustment = min(vocabulary, _MAX_ADJUSTMENTS) if rule.steered else 0
        settings[:, 6:] = self._integers([forced, rule.top, rule.steered, first_adjustment, end_adjustment])
        return settings

    def _random_words(self, *shape: int) -> Tensor:
        words = torch.empty(shape, dtype=torch.int32, device=self._device)
        return words.random_(-(2**31), 2**31, generator=self._generator)

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device, generator=self._generator)

    def _floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self._device, generator=self._generator)

    def _nan(self, *shape: int) -> Tensor:
        return torch.full(shape, math.nan, dtype=self._dtype, device=self._device)

    def _integers(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)

    def _cos_sin(self, tokens: int, width: int) -> Tensor:
        angles = 3 * self._floats(tokens, width // 2)
        return torch.stack([angles.cos(), angles.sin()], 1)

    def _matrix(self, groups: int, inputs: int, outputs: int, bits: int | None, *, gated: bool) -> Fields:
        columns = 2 * outputs if gated else outputs
        dtype: int | torch.dtype
        if bits:
            data = self._quantized(groups, inputs, columns, bits)
            dtype = CONSTANTS[f"FDVL_UINT{bits}"]
        else:
            data = self._noise(groups, inputs, columns).div_(math.sqrt(inputs))
            dtype = self._dtype
        sizes = {"groups": groups, "in": inputs, "out": outputs}
        return Fields(data=data, dtype=dtype, layout=CONSTANTS["FDVL_IN_OUT"], gated=gated, **sizes)

    def _quantized(self, groups: int, inputs: int, columns: int, bits: int) -> Tensor:
        """Returns the words of a quantized matrix, whose weights are about as large as a plain one's.

        All codes are random, the padding's too. The rows come in runs that each end in scales and offsets.
        """
        input_groups = math.ceil(inputs / GROUP_SIZE)
        max_code = 2**bits - 1
        if bits == 4:
            runs = input_groups
            rows = INT4_GROUP_ROWS
        else:
            runs = 1
            rows = 8 * input_groups + 1
        words = self._random_words(groups, runs, rows, columns)
        spread, shift = 1 + 0.2 * self._floats(2, groups, runs, columns)
        # Uniform values over a range of sqrt(12 / inputs) have a variance of 1 / inputs. The offset puts that
        # range roughly around zero.
        scale = spread * math.sqrt(12 / inputs) / max_code
        offset = scale * max_code * (0.1 * (shift - 1) - 0.5)
        pairs = torch.stack([scale, offset], -1).bfloat16()
        words[:, :, -1] = pairs.view(torch.int32)[..., 0]
        return words.flatten(1, 2)

    def _paged(self, **fields: object) -> Fields:
        return Fields(dtype=self._dtype, cache_dtype=self._dtype, **fields)

    def _rows(self, batch: Batch, *shape: int) -> Tensor:
        """Returns a random row for each new token, and then NaN for the padding."""
        tokens = sum(new for _, new in batch.lengths)
        return torch.cat([self._noise(tokens, *shape), self._nan(batch.padding, *shape)])

    def _step(self, batch: Batch, token_width: int) -> Fields:
        """Returns an FdvlStep over shuffled blocks. A table's unused entries are -1."""
        cached, new = zip(*batch.lengths, strict=True)
        needed = [math.ceil(sum(pair) / BLOCK_SIZE) for pair in batch.lengths]
        slots = len(needed)
        max_blocks = max(needed)
        shuffled = torch.randperm(slots * max_blocks, device=self._device, generator=self._generator)
        tables = shuffled.view(slots, max_blocks).int() + _skipped_blocks(batch, token_width)
        unused = self._integers(range(max_blocks)) >= self._integers(needed)[:, None]
        tables[unused] = -1
        prefilled = [0 if held and count == 1 else count for held, count in batch.lengths]
        return Fields(
            cu_seqlens_q=self._integers([0, *accumulate(new)]),
            seq_lens_this_time=self._integers(new),
            seq_lens_encoder=self._integers(prefilled),
            seq_lens_decoder=self._integers(cached),
            block_tables=tables,
            slots=slots,
            tokens=sum(new) + batch.padding,
            max_blocks=max_blocks,
        )

    def _cache(self, batch: Batch, step: Fields, kv_heads: int, width: int, *, filled: bool) -> Tensor:
        """Returns a KV cache that holds NaN but for the cached tokens and, if `filled`, the new ones."""
        size = _skipped_blocks(batch, kv_heads * width) + step.block_tables.numel()
        cache = self._nan(size, kv_heads, BLOCK_SIZE, width)
        for _, cached, blocks, offsets in sequences(step):
            count = len(blocks) if filled else cached
            cache[blocks[:count], :, offsets[:count]] = self._noise(count, kv_heads, width)
        return cache


def _skipped_blocks(batch: Batch, token_width: int) -> int:
    """Returns how many unused blocks begin the cache: for a `far` batch, enough to hold 2**31 values."""
    return math.ceil(2**31 / (BLOCK_SIZE * token_width)) if batch.far else 0


def _nearly_tied(scores: Tensor, count: int) -> Tensor:
    """Tells for each row whether the order of its best `count` scores rests on a near tie."""
    gaps = -scores.sort(descending=True).values[:, : count + 1].diff()
    return ((gaps > 0) & (gaps < _NEAR_TIE)).any(-1)
