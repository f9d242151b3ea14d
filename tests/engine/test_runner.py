import numpy as np
import pytest

from fastdeploy_vl import Predictor, SamplingParams
from fastdeploy_vl.engine.runner import Runner
from fastdeploy_vl.ops import native
from tests.support import ask, checkpoint_of


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize("fixture", ["deepseek-vl2-mha", "deepseek-vl2-mla", "deepseek-vl2-noaux", "smolvlm"])
def test_replayed_steps_equal_eager_ones_bit_for_bit(monkeypatch, fixture, dtype):
    if native.library() is None:
        pytest.skip("only the kernels are replayed")
    run, steps = Runner.run, []

    def run_both_ways(runner, chunks):
        logits = run(runner, chunks)
        if all(chunk.decoding for chunk in chunks):
            kernels, runner._kernels = runner._kernels, None
            steps.append((len(chunks), np.array_equal(logits, run(runner, chunks))))
            runner._kernels = kernels
            assert len(chunks) in runner._recordings
        return logits

    monkeypatch.setattr(Runner, "run", run_both_ways)
    # Batches shrink, slots change hands, and the last request crosses into new blocks.
    params = [SamplingParams(seed=count, max_tokens=count, ignore_eos=True) for count in (8, 16, 24, 32, 70)]
    with Predictor(checkpoint_of(fixture), device="cpu", dtype=dtype) as predictor:
        predictor.chat_batch([ask("word " * count) for count in (200, 1, 30, 9, 3)], params)
    assert len({size for size, _ in steps}) > 1
    assert all(equal for _, equal in steps)
