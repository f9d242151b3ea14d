"""Threads share Paddle's one current device."""

import threading
from concurrent.futures import ThreadPoolExecutor

import paddle

from fastdeploy_vl import Predictor, SamplingParams
from fastdeploy_vl.core import devices
from tests.support import IMAGES, ask, checkpoint_of


def test_each_thread_has_its_gpu_while_it_works_and_the_user_s_comes_back(monkeypatch):
    current = ["gpu:7"]
    monkeypatch.setattr(paddle, "get_device", lambda: current[-1])
    monkeypatch.setattr(paddle, "set_device", current.append)

    def work(device):
        with devices.using(device), devices.using(device):
            threading.Event().wait(0.002)
            return current[-1]

    wanted = [f"gpu:{index % 3}" for index in range(30)]
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, wanted)) == wanted
    assert current[-1] == "gpu:7"


def test_threads_that_nest_or_release_their_gpus_do_not_deadlock(monkeypatch):
    current = ["gpu:7"]
    monkeypatch.setattr(paddle, "get_device", lambda: current[-1])
    monkeypatch.setattr(paddle, "set_device", current.append)
    meeting, seen = threading.Barrier(2, timeout=10), {}

    def work(own, other):
        with devices.using(own):
            with devices.released():
                meeting.wait()  # The other thread gets here only by way of its own GPU.
            with devices.using(other):
                inner = current[-1]
            seen[own] = inner, current[-1]

    pairs = ("gpu:0", "gpu:1"), ("gpu:1", "gpu:0")
    threads = [threading.Thread(target=work, args=pair, daemon=True) for pair in pairs]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(10)
    assert seen == {"gpu:0": ("gpu:1", "gpu:0"), "gpu:1": ("gpu:0", "gpu:1")}
    assert current[-1] == "gpu:7"


def test_a_predictor_on_the_cpu_leaves_the_current_device_alone(monkeypatch):
    monkeypatch.setattr(paddle, "set_device", None)
    with Predictor(checkpoint_of("smolvlm"), device="cpu") as predictor:
        assert predictor.chat(ask("?", IMAGES / "tiny.png"), SamplingParams(max_tokens=2)).token_ids
