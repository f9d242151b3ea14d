"""Cancellation, failures, threads and shutdown."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fastdeploy_vl import FastDeployVLError, Predictor, SamplingParams
from fastdeploy_vl.engine.request import Job
from fastdeploy_vl.engine.runner import Runner
from fastdeploy_vl.engine.scheduler import Scheduler
from fastdeploy_vl.models.deepseek_vl2.model import DeepseekVl2Encoder
from fastdeploy_vl.models.registry import open_family
from tests.support import IMAGES, ask, checkpoint_of

CHECKPOINT = checkpoint_of("deepseek-vl2-mha")
SHORT = SamplingParams(temperature=0, max_tokens=8)
ENDLESS = SamplingParams(temperature=0, ignore_eos=True)
PICTURE = ask("What is this?", IMAGES / "landscape.png")
PATIENCE = 60  # seconds, after which a hang becomes a failure


@pytest.fixture
def predictor():
    with Predictor(CHECKPOINT, device="cpu", dtype="float32") as predictor:
        yield predictor


class Gate:
    """Counts the calls of a method, and holds them until it is opened."""

    def __init__(self, monkeypatch, owner, name):
        self.reached, self.opened, self.calls = threading.Event(), threading.Event(), 0
        method = getattr(owner, name)

        def held(*arguments):
            self.calls += 1
            self.reached.set()
            self.opened.wait(PATIENCE)
            return method(*arguments)

        monkeypatch.setattr(owner, name, held)


def assert_nothing_is_held(predictor):
    """Once a later request is answered, the engine has dealt with the earlier ones."""
    predictor.chat(ask("Last"), SHORT)
    scheduler = predictor.engine._loop.scheduler
    assert all(request.finished for request in (*scheduler.running, *scheduler.waiting))
    predictor.close()
    assert scheduler.blocks.free == scheduler.blocks.count


def broken(*_):
    raise RuntimeError("out of order")


@pytest.mark.parametrize("ending", [lambda held: held[0].close(), list.clear], ids=["close", "drop"])
def test_an_abandoned_stream_gives_its_blocks_back(predictor, ending):
    held = [predictor.stream(ask("Hi"), ENDLESS)]
    next(held[0])
    (request,) = predictor.engine._loop.scheduler.running
    ending(held)
    predictor.chat(ask("Next"), SHORT)
    assert request.blocks == []
    assert len(request.token_ids) < predictor.max_model_len
    assert_nothing_is_held(predictor)


def test_closing_from_another_thread_ends_the_reader_and_the_encoding(predictor, monkeypatch):
    tile = Gate(monkeypatch, DeepseekVl2Encoder, "embed_tiles")
    reading = Gate(monkeypatch, Job, "receive")
    reading.opened.set()
    stream = predictor.stream(PICTURE, ENDLESS)
    with ThreadPoolExecutor() as pool:
        pieces = pool.submit(list, stream)
        assert tile.reached.wait(PATIENCE)
        assert reading.reached.wait(PATIENCE)
        stream.close()
        assert pieces.result(PATIENCE) == []
        predictor.chat(ask("Meanwhile"), SHORT)
        tile.opened.set()
    with pytest.raises(FastDeployVLError, match="closed"):
        stream.wait()
    assert_nothing_is_held(predictor)
    assert tile.calls == 1


def test_close_fails_running_waiting_and_later_requests():
    with Predictor(CHECKPOINT, max_num_seqs=1) as predictor:
        streams = [predictor.stream(ask("Hi"), ENDLESS) for _ in range(3)]
        next(streams[0])
    predictor.close()
    for use in (
        *(stream.wait for stream in streams),
        lambda: predictor.chat(ask("Hi")),
        lambda: predictor.stream(ask("Hi")),
        lambda: predictor.chat_batch([ask("Hi")]),
        lambda: predictor.generate("Hi"),
        lambda: predictor.score(ask("Hi"), [5]),
    ):
        with pytest.raises(FastDeployVLError, match="the predictor is closed"):
            use()
    assert predictor.engine._loop._inbox.empty()


@pytest.mark.parametrize("ending", ["close", "drop", "close after a failure"])
def test_weights_and_cache_are_freed_without_the_garbage_collector(monkeypatch, request, ending):
    alive, initialize = weakref.WeakValueDictionary(), Runner.__init__

    def watch(runner, model, plan):
        initialize(runner, model, plan)
        caches = runner._stages[0]._caches[0]
        alive.update(enumerate([runner, model, *model.sublayers(), *model.parameters(), *caches]))

    def open_leaving_a_cycle(*arguments):
        frames = [sys._getframe()]
        frames.append(frames)
        return open_family(*arguments)

    monkeypatch.setattr(Runner, "__init__", watch)
    monkeypatch.setattr("fastdeploy_vl.engine.engine.open_family", open_leaving_a_cycle)
    gc.disable()
    request.addfinalizer(gc.enable)
    predictor = Predictor(CHECKPOINT, kv_cache_bytes=1 << 22)
    stream = predictor.stream(PICTURE, SHORT)
    stream.wait()
    assert alive
    if ending == "close after a failure":
        monkeypatch.setattr(DeepseekVl2Encoder, "embed_tiles", broken)
        with pytest.raises(FastDeployVLError) as _kept:
            predictor.chat(ask("Hi", IMAGES / "tiny.png"))
    if ending == "drop":
        del predictor
    else:
        predictor.close()
    assert [type(part).__name__ for part in alive.values()] == []


def test_a_stream_keeps_its_predictor_alive():
    stream = Predictor(CHECKPOINT).stream(PICTURE, SHORT)
    assert len(list(stream)) == 8


def test_the_interpreter_exits_cleanly_with_streams_open():
    script = f"""
from fastdeploy_vl import Predictor, SamplingParams
predictor = Predictor({str(CHECKPOINT)!r})
streams = [predictor.stream({ask("Hi")}, SamplingParams(ignore_eos=True)) for _ in range(40)]
print(len([next(streams[0]) for _ in range(3)]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600)
    assert (done.returncode, done.stdout, done.stderr) == (0, "3\n", "")


def test_threads_get_the_seeded_replies_that_they_would_get_alone(predictor, monkeypatch):
    def reply(seed):
        params = SamplingParams(seed=seed, top_p=0.9, max_tokens=20, ignore_eos=True)
        return predictor.chat(ask("Hi " * (seed % 3 + 1)), params).token_ids

    alone = list(map(reply, range(8)))
    assert len(set(map(tuple, alone))) == 8
    step = Gate(monkeypatch, Runner, "start")
    queued, receive = threading.Barrier(8, step.opened.set), Job.receive

    def receive_once_all_are_queued(request):
        if not step.opened.is_set():
            queued.wait(PATIENCE)
        return receive(request)

    monkeypatch.setattr(Job, "receive", receive_once_all_are_queued)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(reply, range(8))) == alone
    assert step.calls <= 21


def spoil_image(_encoder, features, order, **_):
    return features[:1].tile([len(order), 1]) * np.nan


@pytest.mark.parametrize(
    ("arrange", "message"), [(None, "the model failed.*out of order"), (spoil_image, "NaN")]
)
def test_a_failure_spares_the_other_requests(predictor, monkeypatch, arrange, message):
    expected = predictor.chat(ask("Hi"), SHORT).token_ids
    step = Gate(monkeypatch, Runner, "start")
    monkeypatch.setattr(DeepseekVl2Encoder, "arrange" if arrange else "embed_tiles", arrange or broken)
    before, doomed, after = [predictor.stream(chat, SHORT) for chat in (ask("Hi"), PICTURE, ask("Hi"))]
    step.opened.set()
    with pytest.raises(FastDeployVLError, match=message):
        doomed.wait()
    assert before.wait().token_ids == after.wait().token_ids == expected
    assert predictor.chat(ask("Hi"), SHORT).token_ids == expected  # in blocks that the failure has used
    assert_nothing_is_held(predictor)


def test_a_failed_step_leaves_nothing_in_the_prefix_cache(predictor, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "start", broken)
        with pytest.raises(FastDeployVLError, match="out of order"):
            predictor.chat(PICTURE, SHORT)
    assert predictor.chat(PICTURE, SHORT).num_cached_tokens == 0


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("kind", [RuntimeError, BaseException])  # a panic in Rust is no Exception
def test_a_dead_engine_says_why(predictor, monkeypatch, kind):
    def schedule(*_):
        raise kind("out of order")

    monkeypatch.setattr(Scheduler, "schedule", schedule)
    for _ in range(2):
        with pytest.raises(FastDeployVLError, match=r"the engine stopped.*out of order"):
            predictor.chat(ask("Hi"))
    predictor.close()
