import pytest

from fastdeploy_vl import FastDeployVLError, InputError, Predictor
from fastdeploy_vl.core import host
from fastdeploy_vl.models.features import FEATURE_CACHE_BYTES
from tests.support import checkpoint_of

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
        assert (predictor.max_model_len, predictor.engine._loop.scheduler.blocks.count) == (context, blocks)


def test_the_default_cache_leaves_half_of_the_spare_memory(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 400 * 10**6 + FEATURE_CACHE_BYTES)
    with load() as predictor:
        assert 50e6 < predictor.engine._loop.scheduler.blocks.count * BLOCK_BYTES < 66e6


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
