import asyncio
import contextlib
import gc
import json
import tracemalloc

import pytest

from fastdeploy_vl.inputs import pending
from fastdeploy_vl.inputs.patches import Patching
from fastdeploy_vl.protocol import limits
from fastdeploy_vl.protocol.errors import ApiError
from fastdeploy_vl.server.budget import Budget
from fastdeploy_vl.server.connection import Connection
from tests.server.serving import CHAT_PATH, body, data_url, finish, png, refusal, serving, user, wait_until

MOST = 10_000
IMAGE = data_url(png())


@pytest.fixture(scope="module")
def tight():
    """Only two full bodies fit its `held_bytes`."""
    own = {"max_body_bytes": MOST, "max_images": 2, "max_concurrency": 4, "held_bytes": 2}
    with serving("dots-ocr", limits=own, max_num_seqs=1) as server:
        yield server


@pytest.mark.parametrize(
    "form", [bytes, lambda data: iter([data[:6000], data[6000:]])], ids=["whole", "chunked"]
)
def test_body_size(tight, form):
    full = json.dumps(body()).encode().ljust(MOST)
    assert tight.http.post(CHAT_PATH, content=form(full)).is_success
    assert (
        "--max-body-bytes" in refusal(tight.http.post(CHAT_PATH, content=form(full + b" ")), 413)["message"]
    )


@pytest.mark.parametrize(("length", "status"), [(MOST + 1, 413), (MOST, 408)])
def test_a_body_that_never_comes(tight, monkeypatch, length, status):
    # A whole request opens the connection first, so that only the missing body meets the short limit.
    connection = tight.begin()
    connection.getresponse().read()
    monkeypatch.setattr(limits, "IDLE_SECONDS", 0.05)
    connection.request("POST", CHAT_PATH, headers={"content-length": length})
    with contextlib.closing(connection), connection.getresponse() as response:
        assert (response.status, response.will_close) == (status, status == 408)


def upload(monkeypatch, chunks):
    """Reads a body of (seconds of waiting, bytes) chunks, on a clock that only they move."""
    chunks, now = list(chunks), 0

    async def receive():
        nonlocal now
        seconds, size = chunks.pop(0)
        now += seconds
        return {"type": "http.request", "body": bytes(size), "more_body": bool(chunks)}

    monkeypatch.setattr("fastdeploy_vl.server.connection.monotonic", lambda: now)
    with Budget(1 << 30, "bytes").share() as held:
        return asyncio.run(Connection({"headers": []}, receive, None).read_body(1 << 30, held))


@pytest.mark.parametrize(
    "chunks",
    [[(59, 1)] * 3, [(1, 250)] * 125, [(0, 1 << 20), *[(59, 1)] * 3]],
    ids=["a byte a minute", "half the rate", "after a fast start"],
)
def test_a_body_that_trickles(monkeypatch, chunks):
    with pytest.raises(ApiError, match="500 bytes a second") as refused:
        upload(monkeypatch, chunks)
    assert refused.value.status == 408


@pytest.mark.parametrize(
    "chunks",
    [[(1, 500)] * 600, [(59, 30_000)] * 60, [(1, 1)] * 50],
    ids=["at the rate", "in bursts", "slow but short"],
)
def test_a_slow_body_may_take_its_time(monkeypatch, chunks):
    assert len(upload(monkeypatch, chunks)) == sum(size for _, size in chunks)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"[" * 65 + b"]" * 65, "nested too deeply"),
        (b"[" * 100_000, "nested too deeply"),
        (b"[" * 64 + b"]" * 64, "must be a JSON object"),
        (b"[" + b"0," * 1_000_001 + b"0]", "too many values"),
        (b"", "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b'{"\\ud800": 1}', "not valid JSON"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"messages": [{"role": "user", "content": "?"}], "temperature": 1e999}', "temperature"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_bad_json(ocr, content, words):
    assert words in refusal(ocr.http.post(CHAT_PATH, content=content))["message"]


@pytest.mark.parametrize(
    "headers", [{"origin": "http://localhost", "content-type": "text/plain"}, {"content-encoding": "gzip"}]
)
def test_forms_of_web_pages_and_compressed_bodies(ocr, headers):
    refusal(ocr.http.post(CHAT_PATH, json=body(), headers=headers), 415)


def test_image_count(tight):
    assert tight.post(user("?", IMAGE, IMAGE)).is_success
    assert "--max-images" in refusal(tight.post(user("?", IMAGE) * 3))["message"]


def test_a_prompt_beyond_the_context(ocr):
    assert "too long" in refusal(ocr.post(user("x y " * ocr.model.max_model_len)))["message"]


@pytest.mark.parametrize(
    ("fixture", "most", "options"),
    [
        ("dots-ocr", 60_000, {"min_pixels": 90_000, "max_pixels": 100_000}),
        ("paddleocr-vl", 60_000, {"min_pixels": 90_000, "max_pixels": 100_000}),
        ("smolvlm", 300_000, {"size": {"longest_edge": 1024}}),
        ("deepseek-vl2-mha", 300_000, {"candidate_resolutions": [[1152, 1152]]}),
    ],
)
def test_pixels_raised_by_a_request(serve, fixture, most, options):
    server = serve(fixture, limits={"max_image_pixels": most})
    assert server.post(user("?", IMAGE), max_tokens=1).is_success
    assert (
        "--max-image-pixels" in refusal(server.post(user("?", IMAGE), mm_processor_kwargs=options))["message"]
    )


def test_pixels_of_a_family_with_one_size(serve):
    server = serve("deepseek-vl", limits={"max_image_pixels": 1000})
    assert "--max-image-pixels" in refusal(server.post(user("?", IMAGE)))["message"]
    assert (
        "image_size"
        in refusal(server.post(user("?", IMAGE), mm_processor_kwargs={"image_size": 9999}))["message"]
    )


def test_the_queue_counts_choices(tight, sampling):
    assert refusal(tight.post(n=5))["param"] == "n"
    first = tight.begin(n=3)
    sampling.wait_until_reached()
    assert refusal(response := tight.post(n=2), 429)["code"] == "queue_full"
    assert response.headers["retry-after"] == "1"
    second = tight.begin()
    wait_until(lambda: tight.metric("requests_waiting") == 3)
    refusal(tight.post(), 429)
    assert tight.http.get("/health").is_success
    sampling.open()
    assert [finish(first)[0], finish(second)[0], tight.post(n=4).status_code] == [200] * 3


def test_waiting_bodies_share_their_memory(tight, sampling):
    padding = " " * (MOST - 500)
    held = [tight.begin(user=padding, stream=True).getresponse() for _ in range(2)]
    assert "memory" in refusal(tight.post(user=padding), 429)["message"]
    sampling.open()
    assert all(response.read().endswith(b"[DONE]\n\n") for response in held)
    assert tight.post(user=padding).is_success


def test_images_that_find_no_room_wait_as_files(ocr, tight, sampling, monkeypatch):
    monkeypatch.setattr(pending, "READY_PIXELS", 0)
    resized, inputs = [], Patching.inputs
    monkeypatch.setattr(Patching, "inputs", lambda *given: resized.append(1) or inputs(*given))
    urls, running = [data_url(png(shade)) for shade in (101, 102)], tight.begin()
    sampling.wait_until_reached()
    begun = [tight.begin(user("?", url), stream=True).getresponse() for url in urls]
    assert (
        "truncated"
        in refusal(tight.post(user("?", data_url(png(size=(99, 99))[:99])), stream=True))["message"]
    )
    assert resized == []
    sampling.open()
    assert finish(running)[0] == 200
    for url, response in zip(urls, begun, strict=True):
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
        text = "".join(event["choices"][0]["delta"]["content"] for event in events)
        assert text == ocr.create(user("?", url)).choices[0].message.content


@pytest.mark.parametrize(
    "fields", [{"novel": 1}, {"stop": 5}, {"messages": user("?", data_url(b"no"))}], ids=str
)
def test_a_refused_body_is_freed_without_the_garbage_collector(ocr, fields):
    size = 1 << 20
    content = json.dumps(body(model="x" * size) | fields).encode()
    refusal(ocr.http.post(CHAT_PATH, content=content))
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(8):
            refusal(ocr.http.post(CHAT_PATH, content=content))
        kept = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        gc.enable()
    assert kept < 4 * size
