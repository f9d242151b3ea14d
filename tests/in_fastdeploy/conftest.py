import importlib
import os
from unittest import mock

import pytest

from tests.in_fastdeploy.sandbox import SHIM

pytest.register_assert_rewrite("tests.in_fastdeploy.harness", "tests.in_fastdeploy.serving")
REASON = "needs FastDeploy's source: make test-fastdeploy FASTDEPLOY_SOURCE=<folder>"


class Unavailable(pytest.Module):
    def collect(self):
        pytest.skip(REASON)


def pytest_pycollect_makemodule(module_path, parent):
    """Outside the sandbox these files cannot even be imported."""
    if SHIM not in os.environ.get("FD_PLUGINS", ""):
        return Unavailable.from_parent(parent, path=module_path)
    importlib.import_module("fastdeploy")  # which installs the shim, before any module that it adjusts
    return None


@pytest.fixture(autouse=True)
def own_variables():
    """Restores what starting an engine sets."""
    with mock.patch.dict(os.environ):
        yield
