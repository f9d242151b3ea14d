"""FastDeploy's API server under its default flags."""

import base64
import http.server
import json
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.summary import WorkerSummary
from tests.in_fastdeploy.messages import data_url, inlined
from tests.in_fastdeploy.random_bodies import random_body
from tests.in_fastdeploy.serving import CHAT, COMPLETIONS, events, saying, serving
from tests.support import IMAGES, cases_of, checkpoint_of

FIXTURE = "deepseek-vl2-mla"
CASES = cases_of(FIXTURE)
TEXT = CASES["text"]
SECRETS = {name: f"hush-{name.lower()}" for name in ("FASTDEPLOY_VL_API_KEY", "VLLM_API_KEY", "HF_TOKEN")}

pytestmark = pytest.mark.xdist_group("default server")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(checkpoint_of(FIXTURE), tmp_path_factory.mktemp("server"), **SECRETS) as server:
        yield server


@pytest.fixture(autouse=True)
def still_answers(server):
    yield
    server.assert_recorded(TEXT)


def showing(*urls):
    return saying([{"type": "image_url", "image_url": {"url": url}} for url in urls])


def test_graphs_and_the_prefix_cache_are_on(server):
    worker = WorkerSummary.read(server.logs)
    assert (worker.dtype, worker.cuda_graphs, worker.prefix_cache) == ("bfloat16", True, True)


def test_recorded_replies_side_by_side(server):
    with ThreadPoolExecutor(len(CASES)) as pool:
        list(pool.map(server.assert_recorded, CASES.values()))


def test_the_openai_client_streams_the_same_text(server):
    request = {"model": "default", "messages": inlined(CASES["tiny"]), "temperature": 0, "max_tokens": 16}
    text = server.openai.chat.completions.create(**request).choices[0].message.content
    chunks = server.openai.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == text != ""


def test_grounding_markers_survive(server):
    """The model is random, so every other token is banned."""
    family = open_family(checkpoint_of(FIXTURE))
    (marker,) = family.processor().tokenizer.backend.encode("<|ref|>", add_special_tokens=False).ids
    banned = [token for token in range(family.decoder.vocab_size) if token != marker]
    assert server.text(TEXT, max_tokens=2, bad_words_token_ids=banned) == "<|ref|><|ref|>"


def test_requests_with_one_id_keep_their_own_tokens(server):
    with ThreadPoolExecutor(3) as pool:
        cases = [TEXT, CASES["tiny"], CASES["portrait"]]
        list(pool.map(lambda case: server.assert_recorded(case, request_id="same"), cases))


def test_a_client_may_leave(server):
    body = {"messages": TEXT["messages"], "stream": True, "ignore_eos": True, "stop": "never"}
    with server.http.stream("POST", CHAT, json=body) as response:
        assert next(response.iter_lines()).startswith("data: ")


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        (showing(data_url(b"not a picture")), "image"),
        (showing(str(IMAGES / "tiny.png")), "opens no files"),
        (showing((IMAGES / "tiny.png").as_uri()), "opens no files"),
        (showing(*[data_url((IMAGES / "tiny.png").read_bytes())] * 33), "--max-images"),
        (saying("one two three " * 2000), "too long"),
    ],
    ids=["bad image", "path", "file URL", "many images", "long prompt"],
)
def test_bad_messages_are_refused(server, messages, message):
    server.assert_refused(TEXT, message, messages=messages)


def test_nothing_is_downloaded(server):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        try:
            url = f"http://127.0.0.1:{site.server_port}/a.png"
            server.assert_refused(TEXT, "downloads nothing", messages=showing(url))
        finally:
            site.shutdown()
    assert not asked


def test_logprobs_name_the_flag_that_they_need(server):
    server.assert_refused(TEXT, "--enable-logprob", logprobs=True)


@pytest.mark.parametrize("route", ["embeddings", "reward", "sleep", "wakeup", "update_weights"])
def test_routes_that_would_stop_the_worker_are_closed(server, route):
    assert server.http.post(f"/v1/{route}", json={"model": "default", "input": "a"}).status_code == 404


@pytest.mark.parametrize("route", ["pause", "resume", "abort_requests"])
def test_routes_that_act_on_other_clients_need_a_flag(server, route):
    response = server.http.post(f"/v1/{route}", json={"abort_all": True})
    assert response.status_code == 403
    assert "--enable-control-routes" in response.json()["error"]["message"]


def test_no_other_route_of_fastdeploys_is_open(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    statuses = {path: server.http.request(next(iter(paths[path])), path).status_code for path in paths}
    assert {path for path, status in statuses.items() if status not in (403, 404)} == {
        *(CHAT, COMPLETIONS, "/v1/models", "/health", "/ping", "/load", "/metrics", "/config-info")
    }
    assert server.http.post("/v1/pause/").status_code == 404


def test_a_stranger_is_not_served(server):
    with httpx.Client(base_url=server.http.base_url, trust_env=False) as stranger:
        assert stranger.post(CHAT, content=b"not even JSON").status_code == 401


@pytest.mark.parametrize(("seed", "count"), [(0, 120), pytest.param(1, 2000, marks=pytest.mark.slow)])
def test_any_fields_are_answered_or_refused_alone(server, seed, count):
    def send(number):
        if number % 20 == 0:
            return server.assert_recorded(TEXT)
        route, body = random_body(random.Random(f"{seed} {number}"))
        response = server.http.post(route, content=json.dumps(body))
        seen = f"{body}: {response.text[:500]}"
        if response.status_code != 200:
            assert 400 <= response.status_code < 500, seen
            assert response.json()["error"]["message"], seen
        elif response.headers["content-type"].startswith("text/event-stream"):
            errors = [chunk["error"]["type"] for chunk in events(response) if "error" in chunk]
            assert errors == ["invalid_request_error"] or (
                not errors and 'finish_reason":"' in response.text
            ), seen
        else:
            assert all(
                choice["finish_reason"] in ("stop", "length") for choice in response.json()["choices"]
            ), seen
        return response.status_code

    with ThreadPoolExecutor(4) as pool:
        statuses = list(pool.map(send, range(count)))
    assert min(statuses.count(200), statuses.count(400)) > count // 5


def test_no_image_prompt_reply_or_key_reaches_a_log(server):
    picture, prompt, reply = (IMAGES / "square.png").read_bytes(), "xylophone quartz", "zebra jukebox"
    messages = showing(data_url(picture))
    messages[0]["content"].append({"type": "text", "text": prompt})
    fields = {"messages": messages, "guided_choice": [reply], "max_tokens": 30}
    message = server.choices(TEXT, **fields)[0]["message"]
    assert message["content"] == server.streamed(TEXT, **fields) == reply
    server.assert_refused(TEXT, "top_p", **fields, top_p=prompt)
    server.assert_refused(TEXT, "image", messages=showing(data_url(picture[:200])))
    for stream in (False, True):
        body = {"prompt": prompt, "guided_choice": [reply], "max_tokens": 30, "stream": stream, "echo": True}
        assert server.http.post(COMPLETIONS, json=body).is_success
    with server.http.stream(
        "POST", CHAT, json=fields | {"stream": True, "guided_choice": [reply * 99], "max_tokens": 999}
    ) as left:
        next(left.iter_lines())
    server.assert_recorded(TEXT)

    runs = message["prompt_token_ids"][-12:-6], message["completion_token_ids"][:5]
    secrets = [
        "xylophone",
        "zebra",
        base64.b64encode(picture[90:150]).decode(),
        server.key,
        *SECRETS.values(),
    ]
    secrets += [separator.join(map(str, run)) for run in runs for separator in (", ", ",", " ")]
    logs = {path: path.read_text(errors="replace") for path in server.logs.rglob("*") if path.is_file()}
    assert not [path.name for path, text in logs.items() if "ExchangeFailed" in text]  # A client has left.
    assert any("chatcmpl-" in text for text in logs.values())
    assert not [(path.name, secret) for path, text in logs.items() for secret in secrets if secret in text]
