import os
import subprocess
import sys

import PIL
import pytest
from hypothesis import settings

from fastdeploy_vl.core.runtime import import_paddle

if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    # The kernels' threads spin while they wait, so each worker keeps to its own share of the cores.
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)

# Most tests are about what becomes of a model's replies. Those of plain pages ask for `read="auto"`.
os.environ["FASTDEPLOY_VL_READ"] = "model"

import_paddle()
pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--in-this-process", action="store_true", help="start no process for own_process tests")


def pytest_pyfunc_call(pyfuncitem):
    """Earlier tests leave holes in the heap, which loading a model returns to the system. As they fill
    again, resident memory grows by megabytes though nothing leaks; so it is measured in a new process."""
    if not pyfuncitem.get_closest_marker("own_process") or pyfuncitem.config.getoption("in_this_process"):
        return None
    ended = subprocess.run(
        [sys.executable, "-m", "pytest", "--quiet", "--in-this-process", pyfuncitem.nodeid],
        cwd=pyfuncitem.config.rootpath,
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        capture_output=True,
        text=True,
    )
    if ended.returncode:
        pytest.fail(ended.stdout + ended.stderr, pytrace=False)
    return True


def pytest_terminal_summary(terminalreporter):
    if terminalreporter.stats.get("failed") and int(PIL.__version__.split(".")[0]) < 13:
        terminalreporter.write_line(
            f"Pillow {PIL.__version__} resizes images differently from Pillow 13, which made the recordings "
            "and needs Python 3.11: try `rm -r .venv && make test PYTHON=python3.11`."
        )
