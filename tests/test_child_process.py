"""A function in a child process."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
import pytest

from fastdeploy_vl import FastDeployVLError
from fastdeploy_vl.core.child_process import ChildProcess

ROOT = Path(__file__).parents[1]
PATIENCE = 60  # seconds


def caller():
    """Makes the child's function, which calls whatever it is sent."""
    return lambda function: function()


def hold_the_gil_for_ever():
    print("busy", file=sys.stderr, flush=True)
    ctypes.PyDLL(None).pause()


@pytest.fixture
def child():
    return ChildProcess("the worker", caller, {"GIVEN": "yes"})


def test_it_runs_in_one_other_process_with_the_given_variables(child):
    assert child(os.getpid) == child(os.getpid) != os.getpid()
    assert child(partial(os.getenv, "GIVEN")) == "yes"
    assert "GIVEN" not in os.environ


def test_each_thread_gets_its_own_result(child):
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda size: len(child(partial(bytes, size))), range(0, 10**6, 10**4))
        assert list(results) == list(range(0, 10**6, 10**4))


def test_an_error_is_raised_here_and_the_child_goes_on(child):
    first = child(os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        child(partial(int, "x"))
    assert child(os.getpid) == first


def test_a_failed_start_raises_its_error_and_leaves_no_process():
    before = psutil.Process().children()
    with pytest.raises(ValueError, match="invalid literal"):
        ChildProcess("the worker", partial(int, "x"), {})
    assert set(psutil.Process().children()) <= set(before)


@pytest.mark.parametrize(
    ("death", "message"),
    [
        (partial(signal.raise_signal, signal.SIGKILL), "was killed, perhaps for lack of memory"),
        (partial(signal.raise_signal, signal.SIGTERM), r"was ended by signal 15 \(Terminated"),
        (partial(sys.exit, 3), "exited with status 3"),
    ],
)
def test_a_death_fails_only_its_own_call(child, death, message):
    first = child(os.getpid)
    with pytest.raises(FastDeployVLError, match=f"the worker stopped: its process {message}"):
        child(death)
    assert child(os.getpid) != first


def test_a_death_between_calls_fails_none(child):
    first = child(os.getpid)
    os.kill(first, signal.SIGKILL)
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    assert child(os.getpid) != first


def test_after_an_interruption_a_call_does_not_get_the_earlier_reply(child, monkeypatch):
    def interrupt(_connection):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Connection, "recv", interrupt)
        with pytest.raises(KeyboardInterrupt):
            child(partial(str, "earlier"))
    assert child(partial(str, "later")) == "later"


def test_it_outlives_the_thread_that_started_it():
    started = []

    def start():
        child = ChildProcess("the worker", caller, {})
        started.extend([child, child(os.getpid)])

    thread = threading.Thread(target=start)
    thread.start()
    thread.join()
    child, first = started
    assert child(os.getpid) == first


def test_it_ends_when_it_is_collected():
    process = ChildProcess("the worker", caller, {})(os.getpid)
    gc.collect()
    assert not psutil.pid_exists(process)


def run_script(folder, body):
    """Starts a script that has no guard for `__main__`, and in which `child` is a running child."""
    script = folder / "script.py"
    script.write_text(
        "import os, sys\n"
        f"sys.path.insert(0, {str(ROOT)!r})\n"
        "from tests.test_child_process import ChildProcess, caller, hold_the_gil_for_ever\n"
        "child = ChildProcess('the worker', caller, {})\n" + body
    )
    pipe = subprocess.PIPE
    return subprocess.Popen([sys.executable, script], stdout=pipe, stderr=pipe, text=True)


def test_a_script_without_a_guard_runs_once(tmp_path):
    with run_script(tmp_path, "print(child(os.getppid))") as script:
        assert script.communicate(timeout=PATIENCE) == (f"{script.pid}\n", "")


def test_a_fork_gets_its_own_child_and_spares_its_parent_s(tmp_path):
    body = (
        "first = child(os.getpid)\n"
        "if not os.fork():\n"
        "    print(child(os.getppid) == os.getpid())\n"
        "    sys.exit()\n"
        "os.wait()\n"
        "print(child(os.getpid) == first)\n"
    )
    with run_script(tmp_path, body) as script:
        assert script.communicate(timeout=PATIENCE)[0] == "True\nTrue\n"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it first ends its call")
def test_a_busy_child_ends_with_a_parent_that_is_killed(tmp_path):
    with run_script(tmp_path, "child(hold_the_gil_for_ever)") as script:
        assert script.stderr.readline() == "busy\n"
        [worker] = psutil.Process(script.pid).children()
        script.kill()
        try:
            script.communicate(
                timeout=PATIENCE
            )  # The child shares stderr, which closes when both have ended.
        except subprocess.TimeoutExpired:
            worker.kill()
            raise
