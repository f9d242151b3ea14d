"""Adapters and image embeddings over HTTP."""

import base64
import pickle

import openai
import pytest

from fastdeploy_vl import ImageEmbedding, InputError, SamplingParams, parse
from tests.adapting import random_adapter
from tests.server.serving import NAME, data_url, png, refusal, serving, user
from tests.support import IMAGES

URL = data_url(png(200, (56, 84)))


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    adapter = random_adapter("dots-ocr", tmp_path_factory.mktemp("tuned") / "adapter", strength=1)
    with serving("dots-ocr", lora_modules={"sql": adapter}) as server:
        yield server


def text(served, messages, **fields):
    return served.create(messages, max_tokens=8, **fields).choices[0].message.content


def with_embedding(encoded):
    return [
        {
            "role": "user",
            "content": [{"type": "image_embeds", "image_embeds": encoded}, {"type": "text", "text": "?"}],
        }
    ]


def embed(served, *urls, **fields):
    return served.client.post("/image_embeddings", body={"images": urls, **fields}, cast_to=object)["data"]


def test_the_model_picks_the_adapter(tuned):
    messages = user("?", URL)
    base, adapted = (
        tuned.model.chat(messages, SamplingParams(max_tokens=8), lora=name).text for name in (None, "sql")
    )
    assert text(tuned, messages) == base != adapted
    for fields in ({"model": "sql"}, {"model": f"{NAME}:sql"}, {"extra_body": {"lora_path": "sql"}}):
        assert text(tuned, messages, **fields) == adapted
    cards = list(tuned.client.models.list())
    assert [(card.id, card.parent) for card in cards] == [(NAME, None), ("sql", NAME)]
    assert cards[0].identity != cards[1].identity


def test_an_unknown_name_is_not_the_base(tuned, ocr, tmp_path):
    with pytest.raises(openai.NotFoundError, match="sq1"):
        tuned.create(model="sq1")
    refusal(ocr.post(lora_path="sql"), 404)
    with pytest.raises(InputError, match="has no adapter 'sql'"):
        parse("any", IMAGES / "tiny.png", tmp_path, server=ocr.url, lora="sql")


def test_parse_asks_for_the_adapter(tuned, tmp_path):
    def read(model, folder, **options):
        [document] = parse(
            model,
            IMAGES / "tiny.png",
            tmp_path / folder,
            family="other",
            check=False,
            max_tokens=8,
            **options,
        )
        return document.markdown.read_text()

    assert (
        read(NAME, "a", server=tuned.url)
        != read(NAME, "a", server=tuned.url, lora="sql")
        == read(tuned.model, "b", lora="sql")
    )


def test_an_embedding_takes_its_images_place(tuned, ocr, tmp_path):
    first, second = embed(ocr, URL, data_url(png()))
    assert (first["index"], second["index"]) == (0, 1)
    assert text(ocr, with_embedding(first["image_embeds"])) == text(ocr, user("?", URL))
    (tmp_path / "it").write_bytes(base64.b64decode(first["image_embeds"]))
    assert list(ImageEmbedding.load(tmp_path / "it").features.shape) == first["shape"]
    [own] = embed(tuned, URL, model="sql")
    assert text(tuned, with_embedding(own["image_embeds"]), model="sql") == text(
        tuned, user("?", URL), model="sql"
    )
    assert "other weights" in refusal(tuned.post(with_embedding(own["image_embeds"])))["message"]


def test_nothing_is_unpickled(ocr, tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    for encoded in (
        base64.b64encode(pickle.dumps(Touches())).decode(),
        "?!",
        "",
        [[0.5]],
        {"image_embeds": "AAAA"},
    ):
        refusal(ocr.post(with_embedding(encoded)))
    assert not (tmp_path / "ran").exists()


def test_embeddings_keep_to_the_limits(serve):
    served = serve("dots-ocr", limits={"max_images": 2, "max_body_bytes": 20_000, "held_bytes": 1})
    for images, status in (
        ([URL] * 3, 400),
        ([str(IMAGES / "tiny.png")], 400),
        ([data_url(png(1, (560, 560)))], 413),
    ):
        refusal(served.http.post("/v1/image_embeddings", json={"images": images}), status)
    for key in ("url", "path"):  # transformers' spellings open no more than OpenAI's
        part = {"type": "image", key: str(IMAGES / "tiny.png")}
        assert "opens no files" in refusal(served.post([{"role": "user", "content": [part]}]))["message"]
