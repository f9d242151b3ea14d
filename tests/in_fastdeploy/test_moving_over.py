"""What vLLM's clients use: adapters, embeddings, the tokenizer's routes, ids and origins."""

import base64
import json
import subprocess
import sys

import numpy as np
import pytest

from fastdeploy_vl import ImageEmbedding
from tests.adapting import merged_checkpoint, random_adapter
from tests.in_fastdeploy.messages import inlined
from tests.in_fastdeploy.serving import CHAT, COMPLETIONS, saying, serving
from tests.support import cases_of, checkpoint_of, image_parts, images_of

APP = "https://app.example"
ELSEWHERE = """
import json, sys
from fastdeploy_vl import Predictor, SamplingParams

model, image, file, messages = sys.argv[1:]
with Predictor(model, dtype="float32") as predictor:
    predictor.encode_images([image])[0].save(file)
    print(predictor.chat(json.loads(messages), SamplingParams(max_tokens=8)).token_ids)
"""


def embedded(model, case, file):
    """The embedded engine's tokens. It also saves the image's embedding."""
    command = [sys.executable, "-c", ELSEWHERE, model, images_of(case)[0], file, json.dumps(case["messages"])]
    return json.loads(subprocess.check_output(command))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=pytest.mark.xdist_group(f"moving {name}"))
        for name in ("deepseek-vl2-mha", "paddleocr-vl")
    ],
)
def server(request, tmp_path_factory):
    flags = (
        "--trust-remote-code",
        "--mm-processor-cache-gb",
        "0",
        "--limit-mm-per-prompt",
        "image=3",
        "--allowed-origins",
        f'["{APP}"]',
    )
    with serving(checkpoint_of(request.param), tmp_path_factory.mktemp("server"), *flags) as server:
        server.fixture, server.cases = request.param, cases_of(request.param)
        yield server


def with_embeddings(case, encoded):
    sent = case | {"messages": inlined(case)}
    for part, own in zip(image_parts(sent), encoded, strict=True):
        part.update(type="image_embeds", image_embeds=own, image_url=None)
    return sent


def encode(server, case):
    urls = images_of({"messages": inlined(case)})
    return [
        each["image_embeds"]
        for each in server.openai.post("/image_embeddings", body={"images": urls}, cast_to=object)["data"]
    ]


def test_embeddings_give_the_recorded_tokens(server):
    for name in ("landscape", "two_images"):
        case = server.cases[name]
        server.assert_recorded(with_embeddings(case, encode(server, case)))
    server.assert_refused(with_embeddings(server.cases["landscape"], ["AAAA"]), "not an embedding")
    assert server.http.post("/v1/image_embeddings", json={"images": ["/etc/hostname"]}).status_code == 400


def test_embeddings_pass_between_the_engines(server, tmp_path):
    case, file = server.cases["landscape"], tmp_path / "it"
    embedded(checkpoint_of(server.fixture), case, file)
    server.assert_recorded(with_embeddings(case, [base64.b64encode(file.read_bytes()).decode()]))
    ours, theirs = (
        ImageEmbedding.load(file),
        ImageEmbedding.from_bytes(base64.b64decode(encode(server, case)[0])),
    )
    assert ours._encoder == theirs._encoder
    np.testing.assert_allclose(theirs.features, ours.features, atol=1e-3)


def test_the_tokenizers_routes(server):
    case = server.cases["landscape"]
    assert (
        server.http.post("/tokenize", json={"messages": inlined(case)}).json()["tokens"]
        == case["prompt_token_ids"]
    )
    ids = server.http.post("/tokenize", json={"prompt": "港口 café", "add_special_tokens": False}).json()[
        "tokens"
    ]
    assert server.http.post("/detokenize", json={"tokens": ids}).json() == {"prompt": "港口 café"}
    assert (
        server.http.post("/tokenize", json={"prompt": "a"}, headers={"Authorization": ""}).status_code == 401
    )


def test_fields_of_vllm(server):
    case = server.cases["text"]
    assert server.text(case, structured_outputs={"choice": ["yes"]}) == "yes"
    server.assert_recorded(
        case, add_generation_prompt=True, cache_salt="a", spaces_between_special_tokens=False
    )
    closed = server.choices(case, add_generation_prompt=False)[0]["message"]["prompt_token_ids"]
    assert len(closed) < len(case["prompt_token_ids"])


def test_ids_origins_and_the_log(server):
    headers = {"X-Request-Id": "job-41", "Origin": APP}
    response = server.http.post(CHAT, json={"messages": saying("a secret"), "max_tokens": 2}, headers=headers)
    assert (response.headers["X-Request-Id"], response.headers["Access-Control-Allow-Origin"]) == (
        "job-41",
        APP,
    )
    assert response.json()["id"].startswith("chatcmpl-job-41")
    log = (server.logs / "output.log").read_text()
    assert len([line for line in log.splitlines() if "job-41" in line]) == 1
    assert "secret" not in log
    assert "HTTP/1.1" not in log


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["deepseek-vl2-mla", "paddleocr-vl"])
def test_a_merged_adapter_answers_to_its_name_alone(fixture, tmp_path):
    adapter, case = random_adapter(fixture, tmp_path / "adapter"), cases_of(fixture)["landscape"]
    expected = embedded(merged_checkpoint(fixture, adapter, tmp_path), case, tmp_path / "it")
    assert expected != case["token_ids"][:8]
    flags = "--served-model-name", "base", "--lora-modules", f"sql={adapter}"
    with serving(checkpoint_of(fixture), tmp_path, *flags) as server:
        assert server.tokens(case, model="sql")[:8] == expected
        assert [card.id for card in server.openai.models.list()] == ["sql"]
        for name in ("base", "default", None, "", str(checkpoint_of(fixture))):
            assert server.post(case, model=name).status_code == 404
            assert server.http.post(COMPLETIONS, json={"prompt": "a", "model": name}).status_code == 404
