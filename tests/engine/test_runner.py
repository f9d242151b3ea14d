from dataclasses import replace

import pytest

from fastdeploy_vl import Predictor, SamplingParams
from fastdeploy_vl.engine.blocks import BlockManager
from fastdeploy_vl.engine.buffers import StepBuffers, StepShape
from fastdeploy_vl.engine.memory import MemoryPlan
from fastdeploy_vl.engine.runner import Runner
from fastdeploy_vl.models.decoder import Mlp
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.ops import native
from tests.support import TOLERANCE, ask, checkpoint_of


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize("fixture", ["deepseek-vl2-mha", "deepseek-vl2-mla", "deepseek-vl2-noaux", "smolvlm"])
def test_replayed_steps_equal_eager_ones_bit_for_bit(monkeypatch, fixture, dtype):
    if native.library() is None:
        pytest.skip("only the kernels are replayed")
    start, steps = Runner.start, []

    def start_both_ways(runner, chunks, draws):
        start(runner, chunks, draws)
        if all(chunk.decoding for chunk in chunks):
            assert len(chunks) == runner._replay.shape.slots
            replayed = runner.finish()
            with monkeypatch.context() as patch:
                patch.setattr(runner._replays, "_kernels", None)
                start(runner, chunks, draws)
            steps.append((len(chunks), replayed == runner.finish()))
            start(runner, chunks, draws)

    monkeypatch.setattr(Runner, "start", start_both_ways)
    # Batches shrink, slots change hands, and the last request crosses into new blocks.
    params = [
        SamplingParams(seed=count, max_tokens=count, logprobs=10_000, ignore_eos=True)
        for count in (8, 16, 24, 32, 70)
    ]
    with Predictor(checkpoint_of(fixture), device="cpu", dtype=dtype) as predictor:
        predictor.chat_batch([ask("word " * count) for count in (200, 1, 30, 9, 3)], params)
    assert len({size for size, _ in steps}) > 1
    assert all(equal for _, equal in steps)


def test_a_model_with_another_operator_decodes_without_replay(monkeypatch, caplog):
    forward, params = Mlp.forward, SamplingParams(max_tokens=8, ignore_eos=True, logprobs=3)
    with Predictor(checkpoint_of("smolvlm"), device="cpu") as predictor:
        expected = predictor.chat(ask("Hi"), params)
    monkeypatch.setattr(Mlp, "forward", lambda layer, x: forward(layer, x) * 1.0)
    with Predictor(checkpoint_of("smolvlm"), device="cpu") as predictor:
        assert predictor.chat(ask("Hi"), params).logprobs == expected.logprobs
    assert caplog.text.count("cannot be replayed") == 1


@pytest.mark.parametrize("fixture", ["deepseek-vl2-mla", "paddleocr-vl"])
@pytest.mark.parametrize("options", [{}, {"max_model_len": 256, "max_num_seqs": 3}, {"blocks": 3}], ids=str)
def test_planning_ahead_changes_no_reply(monkeypatch, fixture, options):
    """Requests stop, end, cross into new blocks and are preempted while their next step is under way."""
    options = {"device": "cpu", "dtype": "float32", **options}
    if blocks := options.pop("blocks", None):
        options["max_model_len"] = 256
        monkeypatch.setattr(
            "fastdeploy_vl.engine.engine.BlockManager", lambda _, **rest: BlockManager(blocks, **rest)
        )
    chats = [ask("word " * count) for count in (9, 1, 5, 3, 2, 4)]
    params = [SamplingParams(seed=n, max_tokens=30 + 17 * n, logprobs=n, ignore_eos=True) for n in range(5)]
    params.append(SamplingParams(max_tokens=9, repetition_penalty=2, logprobs=1))
    with Predictor(checkpoint_of(fixture), **options) as predictor:
        for n in (1, 2):
            params[n] = replace(params[n], stop_token_ids=[predictor.chat(chats[n], params[n]).token_ids[20]])
        expected = predictor.chat_batch(chats, params)

    finish, ahead = Runner.finish, []
    monkeypatch.setattr(Runner, "leaves_host_free", property(lambda runner: runner._replay is not None))
    monkeypatch.setattr(Runner, "finish", lambda *given: ahead.append(bool(given[1])) or finish(*given))
    with Predictor(checkpoint_of(fixture), **options) as predictor:
        for reply, wanted in zip(predictor.chat_batch(chats, params), expected, strict=True):
            assert (reply.token_ids, reply.finish_reason) == (wanted.token_ids, wanted.finish_reason)
            assert reply.token_logprobs == pytest.approx(wanted.token_logprobs, abs=TOLERANCE)
        assert not blocks or predictor.engine.usage().preemptions
    assert sum(ahead) > len(ahead) / 2


def test_a_request_that_arrives_joins_steps_that_are_planned_ahead(monkeypatch):
    monkeypatch.setattr(Runner, "leaves_host_free", property(lambda runner: runner._replay is not None))
    with Predictor(checkpoint_of("dots-ocr"), device="cpu") as predictor:
        stream = predictor.stream(ask("Hi"), SamplingParams(ignore_eos=True))
        next(stream), next(stream), next(stream)
        assert (
            predictor.chat(ask("Ho"), SamplingParams(max_tokens=3, ignore_eos=True)).finish_reason == "length"
        )
        assert predictor.engine.usage().running
        stream.close()


def test_padded_batches_have_few_sizes():
    config = open_family(checkpoint_of("smolvlm")).decoder
    buffers = StepBuffers(config, MemoryPlan(64, 1, 200, 200))
    sizes = [buffers.pad(StepShape(count, count, count, 0, 1)).slots for count in range(1, 201)]
    assert sorted(set(sizes)) == [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 200]
    assert all(count <= size < 2 * count for count, size in enumerate(sizes, 1))
