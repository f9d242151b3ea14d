"""The profile run, from which FastDeploy learns how much memory is left for the cache."""

import paddle
import pytest

from tests.in_fastdeploy.harness import Engine, configure
from tests.in_fastdeploy.shim import device
from tests.in_fastdeploy.shim.gpu import GPU
from tests.support import IMAGES, checkpoint_of

CONTEXT = 2048


def peak_of(function):
    cuda = paddle.device.cuda
    before = cuda.memory_allocated()
    cuda.reset_max_memory_allocated()
    with paddle.no_grad():
        function()
    return cuda.max_memory_allocated() - before


@pytest.mark.parametrize(
    ("fixture", "largest"),
    [
        ("smolvlm", {"size": {"longest_edge": 1536}}),
        ("dots-ocr", {"min_pixels": 1_400_000, "max_pixels": 1_500_000}),
        pytest.param(
            "paddleocr-vl", {"min_pixels": 1_400_000, "max_pixels": 1_500_000}, marks=pytest.mark.slow
        ),
        pytest.param("deepseek-ocr", {"base_size": 1280, "image_size": 320}, marks=pytest.mark.slow),
        pytest.param("deepseek-ocr-2", None, marks=pytest.mark.slow),
        pytest.param("deepseek-vl", None, marks=pytest.mark.slow),
        pytest.param("deepseek-vl2-mla", None, marks=pytest.mark.slow),
    ],
)
def test_the_profile_covers_the_largest_images_that_clients_may_send(fixture, largest, monkeypatch):
    """Without the room for the features that are kept, which would hide a shortfall on models this small."""
    engine = Engine(configure(checkpoint_of(fixture), max_model_len=CONTEXT, max_num_batched_tokens=4096))
    monkeypatch.setattr("fastdeploy_vl.plugin.worker.runner.FEATURE_CACHE_BYTES", 0)
    monkeypatch.setattr(device, "WARM_UP_TOKENS", CONTEXT)
    cases = [
        {
            "messages": [
                {"role": "user", "content": [{"type": "image_url", "image_url": {"url": str(path)}}]}
            ],
            "token_ids": [0],
            "fields": {"mm_processor_kwargs": largest},
        }
        for path in (IMAGES / "square.png", IMAGES / "landscape.png", IMAGES / "sheet.png")
    ]
    served = peak_of(lambda: engine.answer(cases))
    engine.runner.clear_cache()
    monkeypatch.setattr(GPU, "warming_up", True)
    profiled = peak_of(engine.runner.profile_run)
    assert 0 < served <= profiled
