"""The cache of image features, packed passes, and embeddings that callers keep."""

from dataclasses import replace

import numpy as np
import pytest

from fastdeploy_vl import InputError, Predictor, SamplingParams
from fastdeploy_vl.models import features, native_resolution
from fastdeploy_vl.models.dots_ocr.model import DotsOcrEncoder
from tests.support import IMAGES, ask, checkpoint_of

BRIEF = SamplingParams(temperature=0, max_tokens=2, logprobs=3)
A, B, C = (IMAGES / f"{name}.png" for name in ("landscape", "portrait", "square"))


@pytest.fixture
def predictor():
    with Predictor(checkpoint_of("dots-ocr"), enable_prefix_caching=False) as loaded:
        yield loaded


@pytest.fixture
def passes(monkeypatch):
    """How many images each pass of the tower had."""
    counts, forward = [], DotsOcrEncoder.forward

    def counting(self, **inputs):
        counts.append(len(inputs["cu_seqlens"]) - 1)
        return forward(self, **inputs)

    monkeypatch.setattr(DotsOcrEncoder, "forward", counting)
    return counts


def pack_up_to(monkeypatch, patches):
    """As on a GPU."""
    monkeypatch.setattr(native_resolution, "_pack_limit", lambda _device: patches)


def test_on_the_cpu_each_image_has_its_own_pass(predictor, passes):
    predictor.encode_images([A, B, C])
    assert passes == [1, 1, 1]


def test_new_images_share_a_pass_and_recurring_ones_need_none(predictor, passes, monkeypatch):
    pack_up_to(monkeypatch, 20_000)
    first = predictor.chat(ask("?", A, B, A), BRIEF)
    predictor.chat(ask("Other", B.read_bytes(), C), BRIEF)
    assert predictor.chat(ask("?", A, B, A), BRIEF).logprobs == first.logprobs
    assert passes == [2, 1]
    predictor.chat(ask("?", A), BRIEF, mm_processor_kwargs={"image_mean": 0.1})
    assert passes == [2, 1, 1]


def test_a_pass_is_bounded_and_packing_changes_nothing(predictor, passes, monkeypatch):
    monkeypatch.setattr(features, "FEATURE_CACHE_BYTES", 0)
    pack_up_to(monkeypatch, 20_000)
    together = predictor.encode_images([A, B, C])
    pack_up_to(monkeypatch, 100)
    for packed, alone in zip(together, predictor.encode_images([A, B, C]), strict=True):
        np.testing.assert_array_equal(np.asarray(packed), alone.features)
    assert passes == [3, 1, 1, 1]


def test_the_least_recently_used_features_go_first(predictor, passes, monkeypatch):
    a, b, c = (embedding.features.nbytes for embedding in predictor.encode_images([A, B, C]))
    monkeypatch.setattr(features, "FEATURE_CACHE_BYTES", a + b + c)
    predictor.encode_images([A, IMAGES / "tiny.png"])
    passes.clear()
    predictor.encode_images([A, C])
    assert passes == []
    predictor.encode_images([B])
    assert passes == [1]


def test_an_image_is_encoded_once_across_chunks_even_without_a_cache(passes, monkeypatch):
    monkeypatch.setattr(features, "FEATURE_CACHE_BYTES", 0)
    with Predictor(checkpoint_of("dots-ocr"), max_num_batched_tokens=7) as predictor:
        predictor.chat(ask("?", A), BRIEF)
    assert passes == [1]


def test_the_prefix_cache_tells_embeddings_apart():
    with Predictor(checkpoint_of("dots-ocr")) as predictor:
        (embedding,) = predictor.encode_images([A])
        first, again = (predictor.chat(ask("?", embedding), BRIEF) for _ in range(2))
        embedding.features[0] *= -1
        changed = predictor.chat(ask("?", embedding), BRIEF)
        assert predictor.chat(ask("?", A), BRIEF).logprobs == first.logprobs != changed.logprobs
    assert (again.num_cached_tokens, changed.num_cached_tokens) == (64, 0)


def test_bad_embeddings(predictor):
    (good,) = predictor.encode_images([A])
    with Predictor(checkpoint_of("dots-ocr-heads")) as other:
        (foreign,) = other.encode_images([A])
    for bad, complaint in [
        (foreign, "another model"),
        (replace(good, features=good.features[1:]), "must be floats of shape"),
        (replace(good, features=good.features * np.nan), "NaN"),
        (good.features[:, 1:], "must have the shape"),
    ]:
        with pytest.raises(InputError, match=complaint):
            predictor.chat(
                [{"role": "user", "content": [{"type": "image_embeds", "image_embeds": bad}]}], BRIEF
            )


def test_encode_images_keeps_order_and_names_a_bad_image(predictor):
    assert predictor.encode_images([]) == []
    rows = [len(embedding.features) for embedding in predictor.encode_images([A, IMAGES / "tiny.png"] * 6)]
    assert rows == rows[:2] * 6 != [rows[0]] * 12
    with pytest.raises(InputError, match="image 10: the file is empty"):
        predictor.encode_images([A] * 9 + [b""])
