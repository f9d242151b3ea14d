"""Requests that are given up, by their client or by the operator, on a server with two slots."""

import contextlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.in_fastdeploy.serving import CHAT, saying, serving
from tests.server.serving import wait_until
from tests.support import cases_of, checkpoint_of

FIXTURE = "smolvlm"
CASES = cases_of(FIXTURE)
SLOTS = 2
ENDLESS = {"messages": saying("a"), "stream": True, "ignore_eos": True}

pytestmark = pytest.mark.xdist_group("server with two slots")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = f"--max-num-seqs={SLOTS}", "--max-num-batched-tokens=128", "--enable-control-routes"
    with serving(checkpoint_of(FIXTURE), tmp_path_factory.mktemp("server"), *flags) as server:
        yield server


def metric(server, name):
    return float(re.search(rf"^fastdeploy:{name}\S* (.*)", server.http.get("/metrics").text, re.M)[1])


@contextlib.contextmanager
def sent(server, body):
    """The client leaves at the end of the block. The scheduler has the request by its beginning."""
    received, data = metric(server, "requests_number_total"), json.dumps(body)
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {server.key}\r\n"
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as client:
        client.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
        wait_until(lambda: metric(server, "requests_number_total") >= received + body.get("n", 1))
        yield


@contextlib.contextmanager
def decoding(server):
    """Gives the lines of an endless reply that has begun, and its id."""
    with server.http.stream("POST", CHAT, json=ENDLESS) as response:
        lines = filter(None, response.iter_lines())
        yield lines, json.loads(next(lines).removeprefix("data: "))["id"]


def assert_all_slots_are_free(server):
    """A recorded reply gets through while all slots but one are kept busy."""
    with decoding(server) as (lines, _):
        server.assert_recorded(CASES["text"])
        assert "[DONE]" not in next(lines)


def test_clients_that_leave_the_queue_harm_nobody(server):
    completed = metric(server, "request_success_total")
    with ThreadPoolExecutor(1) as pool:
        with decoding(server) as (first, _), decoding(server) as (second, _):
            with sent(server, ENDLESS | {"n": 3}):
                patient = pool.submit(server.assert_recorded, CASES["landscape"])
                with sent(server, ENDLESS):
                    pass
            for _ in range(50):
                assert '"content"' in next(first)
                assert '"content"' in next(second)
        patient.result()
    assert_all_slots_are_free(server)
    wait_until(lambda: metric(server, "request_success_total") >= completed + 2)
    assert metric(server, "request_success_total") == completed + 2  # None ran twice, or on to its end.


def test_clients_that_leave_between_the_chunks_of_a_prompt(server):
    for attempt in range(6):
        with sent(server, ENDLESS | {"messages": saying(f"{attempt} one two " * 150), "n": 2}):
            pass
    assert_all_slots_are_free(server)


def test_the_operator_may_open_the_route_that_aborts(server):
    if "/v1/abort_requests" not in server.http.get("/openapi.json").json()["paths"]:
        assert server.http.post("/v1/abort_requests", json={"abort_all": True}).status_code == 404
        return
    with decoding(server) as (lines, name):
        assert server.http.post("/v1/abort_requests", json={"req_ids": [f"{name}_0"]}).is_success
        *_, last, _done = lines
    assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "abort"
    assert_all_slots_are_free(server)


def test_the_operator_may_open_the_routes_that_pause(server):
    assert server.http.post("/v1/pause").is_success
    assert server.post(CASES["text"]).status_code == 503
    assert server.http.post("/v1/resume").is_success
    assert_all_slots_are_free(server)
