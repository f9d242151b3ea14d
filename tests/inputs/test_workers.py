import functools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fastdeploy_vl.core import host
from fastdeploy_vl.inputs.workers import on_image_thread, share_out


def test_many_callers_share_a_thread_per_core():
    callers = host.usable_cores() + 3
    together = threading.Barrier(callers)

    def call(_):
        together.wait()
        return on_image_thread(threading.get_ident)

    with ThreadPoolExecutor(callers) as pool:
        assert len(set(pool.map(call, range(callers)))) <= host.usable_cores()


def test_an_error_reaches_the_caller_and_the_work_runs_once():
    runs = []

    def fail():
        runs.append(1)
        raise RuntimeError("no")

    with pytest.raises(RuntimeError, match="no"):
        on_image_thread(fail)
    assert runs == [1]


def test_it_works_after_a_fork_and_after_the_main_thread_has_ended():
    program = """
import os, threading
from fastdeploy_vl.inputs.workers import on_image_thread
on_image_thread(int)
if not os.fork():
    os._exit(on_image_thread(lambda: 7))
print(os.waitstatus_to_exitcode(os.wait()[1]))
threading.Thread(target=lambda: (threading.main_thread().join(), print(on_image_thread(lambda: 8)))).start()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60).split() == [
        "7",
        "8",
    ]


def test_jobs_end_although_every_image_thread_shares_some_out():
    cores, done = host.usable_cores(), []
    together = threading.Barrier(cores, timeout=60)

    def work():
        together.wait()
        share_out(functools.partial(done.append, job) for job in range(9))

    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(on_image_thread, [work] * cores))
    assert sorted(done) == sorted([*range(9)] * cores)


def test_an_idle_thread_helps_and_its_error_reaches_the_caller(monkeypatch):
    on_image_thread(int)  # the threads' number is fixed before the cores' is changed
    monkeypatch.setattr(host, "usable_cores", lambda: 2)
    caller, together = threading.get_ident(), threading.Barrier(2, timeout=60)

    def job():
        together.wait()
        if threading.get_ident() != caller:
            raise MemoryError("no")

    with pytest.raises(MemoryError, match="no"):
        share_out([job, job])
