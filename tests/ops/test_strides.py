"""No elementwise operator gets one of Paddle's strided views, on which its GPU kernel is faulty."""

import traceback

import paddle
import paddle.nn.functional as F
import pytest

from fastdeploy_vl import Predictor, SamplingParams
from fastdeploy_vl.ops import native
from tests.adapting import random_adapter
from tests.support import IMAGES, SMALL, ask, checkpoint_of

ARITHMETIC = "add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "floordiv", "neg", "eq", "ne"
ELEMENTWISE = {
    paddle.Tensor: [f"__{name}__" for name in ARITHMETIC],
    paddle: ["rsqrt", "bitwise_and", "bitwise_left_shift", "bitwise_right_shift"],
    F: ["silu", "gelu", "sigmoid"],
}


@pytest.fixture
def strided_uses(monkeypatch):
    """Runs the references, and gathers the lines that give a strided view to an elementwise operator."""
    lines = set()

    def watched(operator):
        def call(*arguments, **options):
            if any(isinstance(each, paddle.Tensor) and not each.is_contiguous() for each in arguments):
                lines.add(traceback.extract_stack(limit=2)[0].line)
            return operator(*arguments, **options)

        return call

    monkeypatch.setattr(native, "_load", lambda: None)
    for owner, names in ELEMENTWISE.items():
        for name in names:
            monkeypatch.setattr(owner, name, watched(getattr(owner, name)))
    return lines


def test_a_strided_operand_is_noticed(strided_uses):
    paddle.ones([4, 4])[:, :1] * 2
    assert strided_uses == {"paddle.ones([4, 4])[:, :1] * 2"}


@pytest.mark.parametrize("quantization", [None, "wint4"])
@pytest.mark.parametrize("fixture", SMALL)
def test_a_model_uses_none(strided_uses, fixture, quantization):
    with Predictor(checkpoint_of(fixture), device="cpu", quantization=quantization) as predictor:
        predictor.chat(ask("?", IMAGES / "tiny.png"), SamplingParams(max_tokens=2, ignore_eos=True))
    assert strided_uses == set()


def test_an_adapter_uses_none(strided_uses, tmp_path):
    adapters = {"tuned": random_adapter("deepseek-vl2-mla", tmp_path / "tuned", "attn|experts|lm_head")}
    with Predictor(checkpoint_of("deepseek-vl2-mla"), device="cpu", lora_modules=adapters) as predictor:
        predictor.chat(ask("?"), SamplingParams(max_tokens=2, ignore_eos=True), lora="tuned")
    assert strided_uses == set()
