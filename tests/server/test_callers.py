"""Whom the server answers, and what one caller can learn of another."""

import contextlib
import socket
import time

import pytest

from fastdeploy_vl.models.dots_ocr.model import DotsOcrEncoder
from fastdeploy_vl.protocol import limits
from fastdeploy_vl.protocol.callers import HostRule
from tests.server.serving import CHAT_PATH, PATIENCE, body, data_url, finish, png, refusal, user


def admits(rule, **headers):
    scope = {"type": "http", "headers": [(name.encode(), value.encode()) for name, value in headers.items()]}
    return rule.refusal(scope) is None


@pytest.mark.parametrize(
    "name", ["localhost", "LocalHost.:80", "app.localhost", "127.0.0.2:1", "[::1]:80", "0.0.0.0"]
)
def test_its_own_names(name):
    assert admits(HostRule("127.0.0.1", [], has_key=False), host=name, origin=f"http://{name}")


@pytest.mark.parametrize(
    "name",
    [
        "a.test",
        "localhost.a.test",
        "127.0.0.1.a.test",
        "xlocalhost",
        "localhost@a.test",
        "a.test/.localhost",
        "null",
        "",
    ],
)
@pytest.mark.parametrize("bound", ["127.0.0.1", "::1", "localhost"])
def test_foreign_names(bound, name):
    rule = HostRule(bound, [], has_key=False)
    assert not admits(rule, host=name)
    assert not admits(rule, host="localhost", origin=f"https://{name}")


def test_when_the_rule_applies():
    assert not admits(HostRule("127.0.0.1", [], has_key=False), host="localhost", origin="http://192.0.2.1")
    assert admits(HostRule("127.0.0.1", [], has_key=True), host="a.test")
    assert admits(HostRule("0.0.0.0", [""], has_key=False), host="a.test")
    assert admits(HostRule("127.0.0.1", ["*"], has_key=False), host="a.test")
    assert admits(HostRule("127.0.1.1", [], has_key=False, own_name="box"), host="box:8000")
    named = HostRule("0.0.0.0", ["A.test:443, https://b.test/"], has_key=True)
    assert [admits(named, host=host) for host in ("a.test", "b.test:80", "c.test")] == [True, True, False]


def test_every_route_refuses_a_foreign_name_unless_it_is_allowed(serve):
    server = serve("dots-ocr", allowed_hosts=["proxy.test"])
    for header in ("host", "origin"):
        for path in ("/", "/health", "/metrics", "/v1/models"):
            assert (
                "--allowed-hosts"
                in refusal(server.http.get(path, headers={header: "a.test"}), 403)["message"]
            )
        refusal(server.http.post(CHAT_PATH, json=body(), headers={header: "a.test"}), 403)
    proxied = {"host": "proxy.test", "origin": "https://proxy.test"}
    assert server.http.post(CHAT_PATH, json=body(), headers=proxied).is_success


def test_keys_share_neither_prefixes_nor_features(serve, monkeypatch):
    server, passes, forward = serve("dots-ocr", api_keys=["one", "two"]), [], DotsOcrEncoder.forward
    monkeypatch.setattr(DotsOcrEncoder, "forward", lambda *a, **k: passes.append(1) or forward(*a, **k))

    def cached(key, *urls):
        headers = {"authorization": f"Bearer {key}"}
        reply = server.http.post(CHAT_PATH, json=body(user("word " * 99, *urls)), headers=headers).json()
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    for urls in ([], [data_url(png())]):
        assert [cached(key, *urls) for key in ("one", "one", "two", "two")] == [False, True, False, True]
    assert len(passes) == 2


TRICKLE_STARTS = [b"P", b"POST / HTTP/1.1\r\nHost: localhost\r\nX: "]


def trickle(client, start):
    """Sends a request that never ends, a byte at a time."""
    client.sendall(start)
    for _ in range(1000):
        time.sleep(0.02)
        client.sendall(b"x")


@pytest.mark.parametrize("start", TRICKLE_STARTS)
def test_headers_that_trickle_are_cut_off(ocr, monkeypatch, start):
    monkeypatch.setattr(limits, "IDLE_SECONDS", 0.2)
    client = socket.create_connection(("127.0.0.1", ocr.http.base_url.port), PATIENCE)
    with client, pytest.raises(ConnectionError):
        trickle(client, start)


@pytest.mark.parametrize("start", TRICKLE_STARTS)
def test_a_second_request_s_headers_that_trickle_are_cut_off(ocr, monkeypatch, start):
    with contextlib.closing(ocr.begin()) as connection:
        connection.getresponse().read()
        monkeypatch.setattr(limits, "IDLE_SECONDS", 0.2)
        with pytest.raises(ConnectionError):
            trickle(connection.sock, start)


def test_a_silent_connection_is_closed_but_a_slow_reply_is_not(ocr, monkeypatch, sampling):
    # The slow request's headers must arrive within this limit, on a busy machine too.
    monkeypatch.setattr(limits, "IDLE_SECONDS", 3)
    slow = ocr.begin()
    sampling.wait_until_reached()
    with socket.create_connection(("127.0.0.1", ocr.http.base_url.port), PATIENCE) as client:
        assert client.recv(1) == b""
    sampling.open()
    assert finish(slow)[0] == 200
