"""Whose kernels run, and FastDeploy's quantization."""

import os
import subprocess
import sys

import numpy as np
import pytest
from fastdeploy.model_executor.layers.moe.moe import FusedMoE

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.layers.attention import PagedAttention
from fastdeploy_vl.layers.latent import LatentAttention
from fastdeploy_vl.layers.moe import RoutedExperts
from fastdeploy_vl.ops import native
from fastdeploy_vl.plugin import choice
from fastdeploy_vl.plugin.worker.attention import AppendAttention
from fastdeploy_vl.plugin.worker.latent import NativeLatentAttention
from tests.in_fastdeploy.harness import Engine, assert_recorded, configure
from tests.in_fastdeploy.shim import attention
from tests.in_fastdeploy.shim.gpu import GPU
from tests.support import chat_cases, checkpoint_of

WHOLE_PROMPTS = {
    "enable_prefix_caching": False,
    "enable_chunked_prefill": False,
    "max_num_batched_tokens": 2048,
}


@pytest.fixture
def only_fastdeploy(monkeypatch):
    monkeypatch.setenv("FASTDEPLOY_VL_KERNELS", "fastdeploy")
    native._load.cache_clear()
    yield
    native._load.cache_clear()


def layer_types(engine):
    return {type(layer) for layer in engine.model.sublayers()}


def assert_answers(engine, fixture):
    cases = [chat_cases(fixture)[name] for name in ("text", "two_images", "tiny")]
    for reply, case in zip(engine.answer(cases), cases, strict=True):
        assert_recorded(reply, case)


def test_ours_run_by_default():
    found = layer_types(Engine(configure(checkpoint_of("deepseek-vl2-mla"))))
    assert {LatentAttention, RoutedExperts} <= found
    assert not {NativeLatentAttention, FusedMoE} & found


@pytest.mark.usefixtures("only_fastdeploy")
@pytest.mark.parametrize("fixture", ["smolvlm", "dots-ocr", "deepseek-vl2-mha"])
def test_fastdeploys_kernels(fixture):
    engine = Engine(configure(checkpoint_of(fixture)))
    assert AppendAttention in layer_types(engine)
    assert not {PagedAttention, RoutedExperts} & layer_types(engine)
    assert_answers(engine, fixture)


@pytest.mark.usefixtures("only_fastdeploy")
def test_fastdeploys_mla(monkeypatch):
    monkeypatch.setenv("FD_DISABLE_CHUNKED_PREFILL", "1")
    monkeypatch.setattr(choice, "_LATENT_HEADS", (2,))  # the fixture's
    monkeypatch.setattr(attention, "LATENT_HEADS", [2])
    engine = Engine(configure(checkpoint_of("deepseek-vl2-mla"), **WHOLE_PROMPTS))
    assert {NativeLatentAttention, FusedMoE} <= layer_types(engine)
    assert_answers(engine, "deepseek-vl2-mla")


@pytest.mark.usefixtures("only_fastdeploy")
@pytest.mark.parametrize(
    ("fixture", "unchunked", "flags", "message"),
    [
        ("deepseek-vl2-mla", "0", {"enable_prefix_caching": False}, "prefill ignores the cache"),
        (
            "deepseek-vl2-mla",
            "1",
            WHOLE_PROMPTS | {"enable_prefix_caching": True},
            "prefill ignores the cache",
        ),
        ("deepseek-vl2-mla", "1", WHOLE_PROMPTS, "8 or 16 heads"),
        ("dots-ocr-heads", "0", {}, "not compiled for"),
    ],
)
def test_what_they_get_wrong_is_refused(fixture, unchunked, flags, message, monkeypatch):
    monkeypatch.setenv("FD_DISABLE_CHUNKED_PREFILL", unchunked)
    with pytest.raises(InputError, match=message):
        Engine(configure(checkpoint_of(fixture), **flags))


def test_wint8_quantizes_each_matrix_that_can_be_tiled(monkeypatch):
    """The fixture's MLP is 96 wide, so it stays as it is."""
    monkeypatch.setenv("FD_USE_MACHETE", "0")  # whose packing is another
    config = configure(checkpoint_of("smolvlm"), quantization="wint8")
    engine, tensors = Engine(config), config.fastdeploy_vl_setup.family.tensors()
    layers = {}
    for source in engine.model.sources:
        layers.setdefault(source.layer, []).append(source.name)
    for layer, names in layers.items():
        weight = layer.weight.numpy()
        assert (weight.dtype == np.int8) == ("self_attn" in names[0]), names
        if weight.dtype == np.int8:
            whole = np.concatenate([tensors[name].read() for name in names]).astype(np.float32)
            steps = layer.weight_scale.numpy()[:, None]
            assert np.abs(weight - whole / steps).max() <= 0.501


@pytest.mark.parametrize("fixture", ["smolvlm", "dots-ocr"])
def test_wint8_stays_near_the_recording(fixture):
    case = chat_cases(fixture)["landscape"]
    (reply,) = Engine(configure(checkpoint_of(fixture), quantization="wint8")).answer([case])
    token, logprob = case["logprobs"][0][0]
    assert reply.logprobs[0][token] == pytest.approx(logprob, abs=0.2)


@pytest.mark.slow
@pytest.mark.skipif(GPU.architecture == 80, reason="they have just run")
def test_these_and_paddleocr_vl_on_sm_80():
    """FastDeploy looks at the GPU as it is imported, so this takes another process."""
    native = "tests/in_fastdeploy/test_recorded.py::test_chunks_and_prefix_hits[paddleocr-vl]"
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "--quiet", __file__, native],
        env=os.environ | {"STAND_IN_SM": "80"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-3000:]
