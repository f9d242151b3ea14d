"""Embeddings as files, and bare features."""

import base64

import numpy as np
import paddle
import pytest
import safetensors.numpy
from PIL import Image

from fastdeploy_vl import ImageEmbedding, InputError, Predictor, SamplingParams
from tests.support import IMAGES, SMALL, ask, checkpoint_of

PARAMS = SamplingParams(max_tokens=4, logprobs=0)
IMAGE = IMAGES / "landscape.png"


def outcome(reply):
    return reply.prompt_token_ids, reply.token_ids, reply.token_logprobs


@pytest.mark.parametrize("fixture", [name for name in SMALL if "hybrid" not in name])
def test_files_and_bare_features_give_the_images_answer(fixture, tmp_path):
    with Predictor(checkpoint_of(fixture), dtype="float32", enable_prefix_caching=False) as predictor:
        expected = predictor.chat(ask("?", IMAGE), PARAMS)
        predictor.encode_images([IMAGE])[0].save(tmp_path / "it.safetensors")
        loaded = ImageEmbedding.load(tmp_path / "it.safetensors")
        assert outcome(predictor.chat(ask("?", loaded), PARAMS)) == outcome(expected)
        ids = expected.prompt_token_ids
        tensors = safetensors.numpy.load_file(tmp_path / "it.safetensors")
        features = tensors["features"]
        positions = tensors.get("positions")
        if positions is not None:
            with pytest.raises(InputError, match="image_grid_thw"):
                predictor.generate(ids, [features], PARAMS)
            forms = [[{"image_embeds": features, "image_grid_thw": [1, *2 * (positions[1:, -1] + 1)]}]]
        else:
            forms = [[features], features[None], [paddle.to_tensor(features)], [features.astype(np.float64)]]
        for images in forms:
            assert outcome(predictor.generate(ids, images, PARAMS)) == outcome(expected)


@pytest.fixture(scope="module")
def predictor():
    with Predictor(checkpoint_of("deepseek-vl2-mha")) as predictor:
        yield predictor


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("features", lambda values: values * np.nan, "NaN"),
        ("features", lambda values: values + 1e30, "beyond"),
        ("features", lambda values: values.astype(np.float64) + 4e38, "infinity"),
        ("features", lambda values: values[:, 1:], "shape"),
        ("features", lambda values: values[1:], "layout"),
        ("features", lambda values: values.astype(np.int32), "floats"),
        ("token_ids", lambda values: values + 1, "layout"),
        ("token_ids", lambda values: values[None], "not an embedding"),
        ("rows", lambda values: values + 10**6, "layout"),
        ("encoder", lambda values: values ^ 1, "another model"),
        ("format_version", lambda values: values + 1, "format version 2"),
    ],
)
def test_nothing_in_a_file_is_trusted(predictor, name, change, message, tmp_path):
    predictor.encode_images([IMAGE])[0].save(path := tmp_path / "it")
    tensors = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file(tensors | {name: np.ascontiguousarray(change(tensors[name]))}, path)
    with pytest.raises(InputError, match=message):
        predictor.chat(ask("?", ImageEmbedding.load(path)))


def test_transformers_spellings_of_an_image(predictor):
    def answer(part, **more):
        return outcome(
            predictor.chat(
                [{"role": "user", "content": [part, {"type": "text", "text": "?"}]}], PARAMS, **more
            )
        )[:2]

    expected = answer({"type": "image", "image": IMAGE})
    assert answer({"type": "image"}, images=[IMAGE]) == expected
    assert answer({"type": "image", "base64": base64.b64encode(IMAGE.read_bytes()).decode()}) == expected
    for key in ("url", "path"):
        assert answer({"type": "image", key: str(IMAGE)}) == expected
    with pytest.raises(InputError, match="2 images but 1 parts"):
        answer({"type": "image"}, images=[IMAGE, IMAGE])


def test_several_images_may_come_end_to_end():
    with Predictor(checkpoint_of("paddleocr-vl")) as predictor:
        pictures = [Image.new("RGB", (84, height), height) for height in (56, 140)]
        expected = predictor.chat(ask("?", *pictures), PARAMS)
        embeddings = predictor.encode_images(pictures)
        forms = [one.form(lambda _: True, many=True) for one in embeddings]
        given = {
            "image_embeds": np.concatenate([features for features, _ in forms]),
            "image_grid_thw": [[1, *2 * (expansion.positions[1:, -1] + 1)] for _, expansion in forms],
        }
        assert outcome(predictor.generate(expected.prompt_token_ids, given, PARAMS)) == outcome(expected)
