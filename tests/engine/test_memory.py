import bisect

import pytest

from fastdeploy_vl import FastDeployVLError, InputError, Predictor
from fastdeploy_vl.core import host
from fastdeploy_vl.core.dtypes import BFLOAT16
from fastdeploy_vl.engine import memory
from fastdeploy_vl.engine.options import EngineOptions
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.features import FEATURE_CACHE_BYTES
from fastdeploy_vl.models.registry import open_family
from tests.support import checkpoint_of, copy_checkpoint, edit_json

BLOCK_BYTES = 3 * 2 * 64 * 128 * 4  # layers, keys and values, tokens, width, float32


def load(**options):
    return Predictor(checkpoint_of("deepseek-vl2-mha"), device="cpu", dtype="float32", **options)


@pytest.mark.parametrize(
    ("available", "options", "message"),
    [
        (10**6, {}, r"\d+ MB short\. The weights need \d+ MB, the KV cache 13 MB .* 1 MB .* smaller model"),
        (10**8, {}, "100 MB is available; free some, or use a smaller model"),
        (10**9, {"kv_cache_bytes": 3 * 10**9}, r"2\.4 GB short.* KV cache 3\.0 GB .* lower kv_cache_bytes"),
    ],
)
def test_a_shortage_is_named_before_any_weight_is_read(monkeypatch, available, options, message):
    monkeypatch.setattr(host, "available_memory", lambda: available)
    monkeypatch.setattr("fastdeploy_vl.engine.engine.load_weights", lambda *_: pytest.fail("loaded"))
    with pytest.raises(FastDeployVLError, match=f"not enough memory on the CPU: .*{message}"):
        load(**options)


@pytest.mark.parametrize(
    ("options", "context", "blocks"),
    [
        ({"max_num_seqs": 2}, 4096, 128),
        ({"max_num_seqs": 3, "max_model_len": 65}, 65, 6),
        ({"kv_cache_bytes": 3 * BLOCK_BYTES - 1}, 128, 2),
    ],
)
def test_cache_size(monkeypatch, options, context, blocks):
    monkeypatch.setattr(host, "available_memory", lambda: 10**10)
    with load(**options) as predictor:
        assert (predictor.max_model_len, predictor.engine.usage().blocks) == (context, blocks)


def test_the_default_cache_leaves_half_of_the_spare_memory(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 400 * 10**6 + FEATURE_CACHE_BYTES)
    with load() as predictor:
        assert 50e6 < predictor.engine.usage().blocks * BLOCK_BYTES < 66e6


def test_a_cache_must_hold_one_context():
    with pytest.raises(InputError, match=f"needs {2 * BLOCK_BYTES} bytes .* 65 tokens"):
        load(kv_cache_bytes=BLOCK_BYTES, max_model_len=65)


def test_a_long_default_context_shrinks_to_fit_but_a_chosen_one_does_not(monkeypatch, caplog):
    monkeypatch.setattr(host, "available_memory", lambda: 300 * 10**6)
    with Predictor(checkpoint_of("dots-ocr"), device="cpu") as predictor:
        assert 8192 < predictor.max_model_len < 131072
    assert f"the context is {predictor.max_model_len} tokens instead of 131072" in caplog.text
    with pytest.raises(FastDeployVLError, match="not enough memory"):
        Predictor(checkpoint_of("dots-ocr"), device="cpu", max_model_len=131072)


class GpuPlacement(Placement):
    on_gpu = True


def reserved_on_a_gpu(monkeypatch, folder, image_options=None, max_model_len=32768):
    """Returns the bytes that a GPU needs besides the KV cache, by finding the smallest that is accepted."""
    family = open_family(folder)
    model = EmbeddedModel(family, GpuPlacement("cpu", BFLOAT16, BFLOAT16))
    cache_bytes = 10**10
    limits = EngineOptions(
        max_model_len=max_model_len, max_num_seqs=1, max_num_batched_tokens=64, kv_cache_bytes=cache_bytes
    )
    options = family.processor().options.overridden(image_options)

    def fits(available):
        monkeypatch.setattr(memory, "available_memory", lambda *_: available)
        try:
            memory.plan_memory(model, limits, options)
        except FastDeployVLError:
            return False
        return True

    return bisect.bisect_left(range(10**12), True, key=fits) - cache_bytes


@pytest.mark.parametrize(
    ("max_pixels", "max_model_len", "patches"),
    [
        (11_289_600, 32768, 57_600),  # This is the published limit.
        (11_289_600, 8192, 32_768),  # No larger image fits this context.
        (1_000_000, 32768, 20_000),  # Small images share a pass.
    ],
)
def test_a_gpu_reserves_room_for_the_largest_page(monkeypatch, tmp_path, max_pixels, max_model_len, patches):
    width, inner = 1536, 4224  # These are the published tower's.
    folder = copy_checkpoint("dots-ocr", tmp_path)
    tower = {
        "embed_dim": width,
        "intermediate_size": inner,
        "num_attention_heads": 12,
        "num_hidden_layers": 1,
    }
    edit_json(folder / "config.json", lambda config: config["vision_config"].update(tower))
    reserved = reserved_on_a_gpu(monkeypatch, folder, {"max_pixels": max_pixels}, max_model_len)
    activations = patches * (8 * width + 2 * inner) * BFLOAT16.itemsize
    max_weight_bytes = 150e6
    assert 0 < reserved - activations - FEATURE_CACHE_BYTES < max_weight_bytes


def test_a_gpu_reserves_room_for_a_full_pass_of_tiles(monkeypatch, tmp_path):
    width, inner, tiles, patches = 768, 3072, 16, 1024  # These are SmolVLM-256M's.
    folder = copy_checkpoint("smolvlm", tmp_path)
    tower = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": 12}
    tower |= {"image_size": 512, "patch_size": 16, "num_hidden_layers": 1}
    edit_json(folder / "config.json", lambda config: config["vision_config"].update(tower))
    activations = tiles * patches * (8 * width + 2 * inner) * BFLOAT16.itemsize
    assert reserved_on_a_gpu(monkeypatch, folder) > activations + FEATURE_CACHE_BYTES
