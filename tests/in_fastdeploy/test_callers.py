"""What FastDeploy's server tells its callers apart by, and what it holds for them."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from fastdeploy_vl.checkpoint.identity import model_identity
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.frontend import gate
from fastdeploy_vl.protocol.entrance import VISIT, Visit
from fastdeploy_vl.protocol.limits import ServerLimits
from tests.in_fastdeploy.messages import inlined
from tests.in_fastdeploy.serving import CHAT, saying, serving
from tests.support import cases_of, checkpoint_of

FIXTURE = "deepseek-vl2-mha"
CASES = cases_of(FIXTURE)

pytestmark = pytest.mark.xdist_group("server with two keys")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = "--api-key=other", "--allowed-hosts=proxy.example"
    with serving(checkpoint_of(FIXTURE), tmp_path_factory.mktemp("server"), *flags) as server:
        yield server


def test_a_request_is_greedy_unless_it_asks_for_sampling(server):
    case = CASES["text"]
    server.assert_recorded(case, temperature=None)
    for asking in ({"seed": 1}, {"top_p": 0.99}, {"top_k": 50}, {"min_p": 0.001}, {"n": 2}):
        assert server.tokens(case, temperature=None, **asking) != case["token_ids"], asking


@pytest.mark.parametrize(
    "messages", [inlined(CASES["landscape"]), saying("a secret " * 80)], ids=["image", "text"]
)
def test_one_key_cannot_see_what_another_has_sent(server, messages):
    def cached(key):
        headers = {"Authorization": f"Bearer {key}"}
        reply = server.http.post(CHAT, json={"messages": messages, "max_tokens": 4}, headers=headers).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"][0]["message"][
            "content"
        ]

    counts, texts = zip(*map(cached, [server.key, server.key, "other", "other"]), strict=True)
    assert [count > 0 for count in counts] == [False, True, False, True]
    assert len(set(texts)) == 1


@pytest.mark.parametrize("header", ["Host", "Origin"])
def test_only_allowed_hosts_are_answered(server, header):
    assert server.http.get("/v1/models", headers={header: "proxy.example"}).is_success
    response = server.http.post(CHAT, json={"messages": saying("a")}, headers={header: "foreign.example"})
    assert response.status_code == 403
    assert "--allowed-hosts" in response.json()["error"]["message"]


def test_the_models_identity_is_the_embedded_engines(server):
    (card,) = server.http.get("/v1/models").json()["data"]
    assert card["identity"] == model_identity(open_family(checkpoint_of(FIXTURE)).checkpoint, None)


def test_images_wait_as_files_while_the_queue_holds_too_many_pixels(monkeypatch):
    decoded, limits = [], ServerLimits(held_bytes=1000)
    client = SimpleNamespace(
        data_processor=mock.Mock(limits=limits),
        connection_manager=mock.Mock(request_map={}),
        zmq_client=mock.Mock(),
    )

    def admit_body(values, _server, exchange, _id, chat):
        decoded.extend([] if exchange.abandoned else [values["image"]])
        image = SimpleNamespace(inputs={"pixels": np.zeros(1000)}, features=None)
        exchange.prompts = [SimpleNamespace(images=[image], task={"prompt_token_ids": []})]
        return {"request_id": values["image"], "model": "it"}

    monkeypatch.setattr(gate, "admit_body", admit_body)

    async def scenario():
        answered, statuses = asyncio.Event(), {}

        async def fastdeploy(_scope, _receive, send):
            await answered.wait()
            await send({"type": "http.response.start", "status": 200, "headers": []})

        guarded = gate.Gate(fastdeploy, False, "")

        def post(name):
            inbox = asyncio.Queue()
            inbox.put_nowait({"type": "http.request", "body": b'{"image": "%s"}' % name.encode()})
            app = SimpleNamespace(state=SimpleNamespace(engine_client=client, model_handler=mock.Mock()))
            scope = {
                "type": "http",
                "method": "POST",
                "path": CHAT,
                "headers": [],
                "app": app,
                VISIT: Visit(name),
            }

            async def send(message):
                statuses.setdefault(name, message.get("status"))

            return inbox, asyncio.create_task(guarded(scope, inbox.get, send))

        _, first = post("first")
        while not (guarded._routes and guarded._routes._forwarder.held_bytes):
            await asyncio.sleep(0.01)
        (_, patient), (inbox, leaving) = post("patient"), post("leaving")
        inbox.put_nowait({"type": "http.disconnect"})
        await leaving
        assert decoded == ["first"]
        answered.set()
        await asyncio.gather(first, patient)
        return statuses

    assert asyncio.run(asyncio.wait_for(scenario(), 20)) == {"first": 200, "patient": 200, "leaving": 499}
    assert decoded == ["first", "patient"]


@pytest.mark.parametrize("path", ["/v1/models", "/x/v1/models"])
def test_no_path_gives_the_listing_without_a_key(server, path):
    assert server.http.get(path, headers={"Authorization": "Bearer wrong"}).status_code in (401, 404)
