"""FastDeploy gets the decoded weights of a checkpoint that another tool quantized."""

import pytest

from fastdeploy_vl import InputError, convert
from fastdeploy_vl.core.dtypes import BFLOAT16
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.folder import prepare_folder
from tests.in_fastdeploy.harness import Engine, configure
from tests.prequantizing import prequantized, replace_tensors, stored_arrays
from tests.support import TOLERANCE, chat_cases

pytestmark = pytest.mark.slow


def engine(folder, **flags):
    return Engine(configure(folder, model=prepare_folder(open_family(folder)), **flags))


def assert_same_replies(fixture, served, reference, **flags):
    cases = list(chat_cases(fixture).values())[:2]
    expected = Engine(configure(reference, **flags)).answer(cases)
    for reply, other in zip(engine(served, **flags).answer(cases), expected, strict=True):
        assert reply.token_ids == other.token_ids
        assert reply.logprobs[0] == pytest.approx(other.logprobs[0], abs=TOLERANCE)


@pytest.mark.parametrize(
    ("fixture", "kind"), [("deepseek-vl2-mla", "gptq"), ("dots-ocr", "fp8"), ("deepseek-ocr", "nf4")]
)
def test_replies_are_those_of_the_decoded_weights(fixture, kind, tmp_path):
    assert_same_replies(fixture, *prequantized(fixture, kind, tmp_path))


def test_fastdeploy_quantizes_them_to_8_bits(tmp_path):
    assert_same_replies("smolvlm", *prequantized("smolvlm", "gptq", tmp_path), quantization="wint8")


def test_its_own_model_gets_them_in_bfloat16(tmp_path):
    quantized, decoded = prequantized("paddleocr-vl", "gptq", tmp_path)
    replace_tensors(decoded, {name: one.astype(BFLOAT16) for name, one in stored_arrays(decoded).items()})
    assert_same_replies("paddleocr-vl", quantized, decoded)


def test_a_conversion_that_kept_the_codes(tmp_path):
    quantized, decoded = prequantized("smolvlm", "gptq", tmp_path, skip="lm_head")
    assert_same_replies("smolvlm", convert(quantized, tmp_path / "converted"), decoded)


def test_the_worker_refuses_to_round_to_4_bits_again(tmp_path):
    quantized, _ = prequantized("smolvlm", "nf4", tmp_path)
    with pytest.raises(InputError, match="a second time"):
        engine(quantized, quantization="wint4")
