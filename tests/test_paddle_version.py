"""One version of Paddle is tested, and every place that names it agrees."""

import importlib.metadata
import re
from pathlib import Path
from types import SimpleNamespace

import paddle
import pytest

from fastdeploy_vl import FastDeployVLError
from fastdeploy_vl.core import runtime
from fastdeploy_vl.ops import native

ROOT = Path(__file__).parents[1]


@pytest.fixture
def install(monkeypatch):
    """Returns a function that makes a version of paddlepaddle-gpu look like the installed one."""

    def install(version):
        installed = {"paddlepaddle-gpu": [SimpleNamespace(version=version)]}
        monkeypatch.setattr(importlib.metadata, "distributions", lambda name: installed.get(name, []))
        runtime.check_paddle_version.cache_clear()

    yield install
    runtime.check_paddle_version.cache_clear()


@pytest.mark.parametrize("version", ["3.3.1", "3.3.1.post20260401", "3.3.1+cu126"])
def test_the_tested_version_gives_no_warning(install, caplog, version):
    install(version)
    runtime.import_paddle()
    assert caplog.messages == []


@pytest.mark.parametrize("version", ["3.3.0", "3.3.10", "3.4.0", "3.4rc1", "0.0.0"])
def test_another_version_gives_one_warning(install, caplog, version):
    install(version)
    runtime.import_paddle()
    runtime.import_paddle()
    [warning] = caplog.messages
    assert f"paddlepaddle-gpu {version} is untested" in warning
    assert "paddlepaddle-gpu==3.3.1" in warning


def test_loading_the_kernels_warns_too(install, caplog, monkeypatch):
    """FastDeploy's workers import Paddle by themselves."""
    install("3.4.0")
    monkeypatch.setenv("FASTDEPLOY_VL_KERNELS", "fastdeploy")
    native._load.__wrapped__()
    assert "3.4.0 is untested" in caplog.text


def test_an_older_release_is_refused(install):
    install("3.2.2")
    with pytest.raises(FastDeployVLError, match=r"paddlepaddle-gpu 3\.2\.2 is too old"):
        runtime.import_paddle()


def test_the_tests_run_on_the_version_that_is_called_tested():
    assert paddle.__version__ == runtime.TESTED_PADDLE


@pytest.mark.parametrize("file", ["pyproject.toml", "Dockerfile", "docs/gpu.md", "docs/fastdeploy.md"])
def test_the_instructions_pin_it(file):
    requirements = re.findall(r"paddlepaddle(?:-gpu)?([<>=~]=[\d.]*\d)", (ROOT / file).read_text())
    assert set(requirements) == {f"=={runtime.TESTED_PADDLE}"}
