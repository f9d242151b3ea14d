"""The requests of dots.ocr's parser and of PaddleOCR's pipeline."""

import io

import pytest
from PIL import Image

from fastdeploy_vl import SamplingParams
from tests.documents.scripted import script_replies
from tests.server.serving import data_url, png, serving, user
from tests.support import IMAGES, ask

PIXELS = {"min_pixels": 112896, "max_pixels": 1003520}


@pytest.fixture(scope="module")
def paddleocr():
    with serving("paddleocr-vl", max_model_len=340) as server:
        yield server


@pytest.fixture(scope="module")
def jpeg():
    Image.open(IMAGES / "page.png").convert("RGB").save(file := io.BytesIO(), "JPEG")
    return data_url(file.getvalue()).replace("image/png", "image/jpeg")


def assert_same(completion, reply):
    assert completion.choices[0].message.content == reply.text
    assert completion.usage.prompt_tokens == len(reply.prompt_token_ids)
    assert completion.usage.completion_tokens == len(reply.token_ids)


def test_dots_ocr_types_the_image_marker_itself(serve):
    served, url = serve("dots-ocr", max_model_len=64), data_url(png())
    completion = served.client.chat.completions.create(
        model="model",
        messages=user("<|img|><|imgpad|><|endofimg|>Read.", url),
        temperature=0.1,
        top_p=1.0,
        max_completion_tokens=16384,
        seed=0,
    )
    reply = served.model.chat(ask("Read.", url), SamplingParams(temperature=0.1, seed=0))
    assert_same(completion, reply)
    prompt = served.model.engine.processor.tokenizer.decode(reply.prompt_token_ids)
    assert prompt.count("<|img|>") == 1
    assert "<|endofimg|>Read." in prompt


@pytest.mark.parametrize(
    ("sampling", "pixels"),
    [({"temperature": 0}, PIXELS), ({"temperature": 1, "top_p": 0}, None)],
    ids=["vllm-server", "fastdeploy-server"],
)
def test_both_paddleocr_backends_get_the_greedy_reply(paddleocr, jpeg, sampling, pixels):
    completion = paddleocr.client.chat.completions.create(
        model="PaddleOCR-VL-0.9B",
        messages=user("OCR:", jpeg),
        max_completion_tokens=4096,
        extra_body={"skip_special_tokens": True} | ({"mm_processor_kwargs": pixels} if pixels else {}),
        **sampling,
    )
    params = SamplingParams(temperature=0, skip_special_tokens=True)
    assert_same(completion, paddleocr.model.chat(ask("OCR:", jpeg), params, mm_processor_kwargs=pixels))


def test_table_tokens_survive_skip_special_tokens(paddleocr, jpeg, monkeypatch):
    table = "<fcel>A<lcel><nl><ucel><xcel><ecel><nl>"
    script_replies(monkeypatch, f"<s>{table}</s>")
    response = paddleocr.post(user("Table Recognition:", jpeg), max_tokens=99, skip_special_tokens=True)
    assert response.json()["choices"][0]["message"]["content"] == table
