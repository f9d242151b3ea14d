import asyncio
import contextlib
import gc
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from fastdeploy_vl.engine.tasks import Generation
from fastdeploy_vl.server.connection import ClientGone, Connection
from tests.server.serving import PATIENCE, begin, data_url, finish, png, refusal, serving, user, wait_until
from tests.support import checkpoint_of

GONE = 'requests_total{status="499"}'


@pytest.fixture(scope="module")
def single():
    with serving("dots-ocr", max_num_seqs=1) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_queued_and_running_requests(single, sampling, stream):
    scheduler, before = single.model.engine._loop.scheduler, single.metric(GONE)
    running = single.begin(stream=stream, n=2, max_tokens=None, ignore_eos=True)
    sampling.wait_until_reached()
    [request] = scheduler.running
    queued = single.begin(stream=stream, max_tokens=None, ignore_eos=True)
    wait_until(lambda: single.metric("requests_waiting") == 2)
    assert scheduler.blocks.free < scheduler.blocks.count
    for count, connection in enumerate([queued, running], 1):
        assert not request.finished
        connection.close()
        wait_until(lambda count=count: single.metric(GONE) == before + count)
    assert request.finished
    sampling.open()
    single.wait_until_idle()
    assert single.metric("completion_tokens_total") == 0


def test_work_that_misses_a_cancellation_gets_another():
    async def leave():
        return {"type": "http.disconnect"}

    async def work():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(PATIENCE)
        await asyncio.sleep(PATIENCE)

    with pytest.raises(ClientGone):
        asyncio.run(Connection({"headers": []}, leave, None).unless_gone(work()))


def test_a_failure_in_the_model_ends_only_its_request(ocr, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Generation, "accept", lambda *_: 1 / 0)
        assert refusal(ocr.post(), 500)["type"] == "server_error"
        assert '"type":"server_error"' in ocr.post(stream=True).text
    assert ocr.post().is_success


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_dead_engine_fails_every_request_and_health(serve, sampling, monkeypatch):
    server = serve("dots-ocr", max_num_seqs=1)
    running = server.begin()
    sampling.wait_until_reached()
    queued, streaming = server.begin(), server.begin(stream=True).getresponse()
    monkeypatch.setattr(server.model.engine._loop.scheduler, "schedule", lambda _: 1 / 0)
    sampling.open()
    assert [finish(running)[0], finish(queued)[0]] == [503, 503]
    assert b"the engine stopped" in streaming.read()
    assert "the engine stopped" in refusal(server.http.get("/health"), 503)["message"]
    refusal(server.post(stream=True), 503)


def test_sigterm_lets_running_requests_finish():
    command = [sys.executable, "-c", "from fastdeploy_vl.cli.main import main; main()", "serve"]
    command += [checkpoint_of("dots-ocr"), "--engine=embedded", "--port=0", "--device=cpu", "--num-threads=1"]
    with subprocess.Popen(
        [*command, "--kv-cache-bytes=16000000"], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Serving on")).split()[-1]
            assert url.startswith("http://127.0.0.1:")
            options = {"stream": True, "stream_options": {"include_usage": True}}
            response = begin(url, max_tokens=200, ignore_eos=True, **options).getresponse()
            process.send_signal(signal.SIGTERM)
            *_, usage, done = response.read().decode().strip().split("\n\ndata: ")
            assert (json.loads(usage)["usage"]["completion_tokens"], done) == (200, "[DONE]")
            [logged] = process.communicate(timeout=PATIENCE)[1].splitlines()
            assert (logged.split()[:3], process.returncode) == (["POST", "/v1/chat/completions", "200"], 0)
        finally:
            process.kill()


@pytest.mark.own_process
def test_a_soak_leaves_every_block_free_and_memory_flat(serve):
    server = serve("dots-ocr", kv_cache_bytes=2 << 20)  # small, so that its pages are all touched early
    images = [data_url(png(shade)) for shade in range(4)]

    def one(n):
        kind, stream = n % 10, n // 10 % 2 == 1
        urls = {0: [images[n % 3]], 1: [data_url(b"no image")], 2: [images[3]]}.get(kind, [])
        leaves = kind in (2, 3, 4)
        fields = {"max_tokens": None if leaves else 1, "ignore_eos": True, "n": {5: 2, 6: 0}.get(kind, 1)}
        connection = server.begin(user(str(n), *urls), stream=stream, **fields)
        if not leaves:
            assert finish(connection)[0] == (400 if kind in (1, 6) else 200)
        elif stream:
            with connection.getresponse() as response:
                assert response.readline().startswith(b"data: ")
        connection.close()

    def memory_after(numbers):
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(one, numbers))
        server.wait_until_idle()
        gc.collect()
        return sys.getallocatedblocks(), psutil.Process().memory_info().rss

    (objects, resident), (objects_later, resident_later) = (
        memory_after(range(1000)),
        memory_after(range(1000, 2000)),
    )
    assert objects_later - objects < 1000  # less than one a request
    assert resident_later - resident < 4 << 20
