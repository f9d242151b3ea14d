import pytest

from fastdeploy_vl import Predictor, SamplingParams
from fastdeploy_vl.engine.runner import Runner
from fastdeploy_vl.models.decoder import Mlp
from fastdeploy_vl.ops import native
from tests.support import ask, checkpoint_of


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize("fixture", ["deepseek-vl2-mha", "deepseek-vl2-mla", "deepseek-vl2-noaux", "smolvlm"])
def test_replayed_steps_equal_eager_ones_bit_for_bit(monkeypatch, fixture, dtype):
    if native.library() is None:
        pytest.skip("only the kernels are replayed")
    run, steps = Runner.run, []

    def run_both_ways(runner, chunks, draws):
        samples = run(runner, chunks, draws)
        if all(chunk.decoding for chunk in chunks):
            assert len(chunks) == next(reversed(runner._recordings)).slots
            runner._replay = lambda _shape: ()
            steps.append((len(chunks), samples == run(runner, chunks, draws)))
            del runner._replay
        return samples

    monkeypatch.setattr(Runner, "run", run_both_ways)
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
