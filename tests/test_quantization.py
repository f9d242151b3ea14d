"""The word format, and whole models on quantized weights."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from fastdeploy_vl import CheckpointError, InputError, Predictor, SamplingParams
from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT32
from fastdeploy_vl.core.quantization import SCHEMES, quantize, word_rows
from fastdeploy_vl.layers.loading import matrix_bits, weight_bytes
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.registry import open_family
from tests.support import IMAGES, REAL_SMOLVLM, TOLERANCE, ask, checkpoint_of, copy_checkpoint, dequantize
from tools.benchmark.commands.quantization_shift import QUESTIONS, answer, mean_shift

MESSAGES = ask("What is this?", IMAGES / "tiny.png")


def test_words_by_hand():
    nibbles = np.tile(np.arange(16, dtype=FLOAT32), 2)[None] * 0.5 - 2
    assert quantize(nibbles, 4).view(np.uint32)[:, 0].tolist() == [0x76543210, 0xFEDCBA98] * 2 + [0xC0003F00]
    codes = np.array([[0, 1, 2, 255, 7]], FLOAT32) * 2 + 1
    words = quantize(codes, 8).view(np.uint32)[:, 0].tolist()
    assert (len(words), words[0], words[1] & 0xFF, words[8]) == (9, 0xFF020100, 7, 0x3F804000)


@given(
    st.integers(1, 40), st.integers(1, 130), st.sampled_from([4, 8]), st.integers(-60, 60), st.floats(-3, 3)
)
def test_every_weight_lands_within_a_step(out_features, in_features, bits, exponent, centre):
    noise = np.random.default_rng(in_features).standard_normal((out_features, in_features))
    weight = ((noise + centre) * 2.0**exponent).astype(BFLOAT16)
    weight[0] = 0
    words = quantize(weight, bits)
    assert words.shape == (word_rows(in_features, bits), out_features)
    weight = weight.astype(FLOAT32)
    step = np.ptp(weight, axis=1, keepdims=True) / (2**bits - 1)
    assert (np.abs(dequantize(words, in_features, bits).T - weight) <= step).all()


def rewritten(fixture, folder, change):
    """A copy of the fixture with `change(name, values)` applied to each tensor."""
    folder = copy_checkpoint(fixture, folder)
    tensors = {name: change(name, np.array(tensor.read())) for name, tensor in list_tensors(folder).items()}
    save_file(
        {name: np.ascontiguousarray(values) for name, values in tensors.items()}, folder / "model.safetensors"
    )
    return folder


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("fixture", ["deepseek-vl2-noaux", "deepseek-vl2-mha", "dots-ocr", "paddleocr-vl"])
def test_a_model_computes_with_the_rounded_weights(fixture, scheme, tmp_path):
    bits = matrix_bits(EmbeddedModel(open_family(checkpoint_of(fixture)), Placement(), scheme))

    def rounded(name, values):
        return (
            dequantize(quantize(values, bits[name]), values.shape[1], bits[name]).T
            if bits.get(name)
            else values
        )

    def logprobs(model, **options):
        with Predictor(model, dtype="float32", **options) as predictor:
            reply = predictor.chat(MESSAGES, SamplingParams(temperature=0, max_tokens=6, logprobs=1))
            return reply.token_logprobs + predictor.score(MESSAGES, range(40, 60))

    found = logprobs(checkpoint_of(fixture), quantization=scheme)
    assert found == pytest.approx(logprobs(rewritten(fixture, tmp_path, rounded)), abs=4 * TOLERANCE)
    assert found != pytest.approx(logprobs(checkpoint_of(fixture)), abs=4 * TOLERANCE)


def test_what_is_quantized():
    family = open_family(checkpoint_of("deepseek-vl2-noaux"))
    model = EmbeddedModel(family, Placement(stored=family.tensors()), "wint4")
    kinds = {}
    for name, bits in matrix_bits(model).items():
        kinds.setdefault(bits, set()).add(name.split(".")[-2 if name.startswith("language") else 0])
    assert kinds[8] == {"lm_head", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa"}
    assert kinds[4] == {"o_proj", "gate_proj", "up_proj", "down_proj"}
    assert kinds[None] == {"vision", "projector", "gate", "kv_b_proj"}
    plain = EmbeddedModel(family, model.placement)
    sizes = [weight_bytes(one.decoder.layers[-1].mlp.experts) for one in (model, plain)]
    assert sizes[0] < 0.5 * sizes[1]


@pytest.mark.parametrize("scheme", ["int4", "", 8, ["wint8"]])
def test_unknown_schemes_are_refused(scheme):
    with pytest.raises(InputError, match="wint8 or wint4"):
        Predictor(checkpoint_of("smolvlm"), quantization=scheme)


def test_a_damaged_weight_is_named(tmp_path):
    folder = rewritten(
        "smolvlm", tmp_path, lambda name, values: values * np.nan if "0.mlp.up" in name else values
    )
    with pytest.raises(CheckpointError, match=r"up_proj.weight cannot be quantized.*not finite"):
        Predictor(folder, quantization="wint4")


@pytest.mark.download
def test_the_real_model_barely_moves():
    options = {"mm_processor_kwargs": {"do_image_splitting": False}}
    with Predictor(REAL_SMOLVLM, **options) as predictor:
        answers = [answer(predictor, str(IMAGES / "page.png"), question, 64) for question in QUESTIONS]
    for scheme, most in {"wint8": 0.05, "wint4": 0.3}.items():
        with Predictor(REAL_SMOLVLM, quantization=scheme, **options) as predictor:
            assert 0 < mean_shift(predictor, answers) <= most
