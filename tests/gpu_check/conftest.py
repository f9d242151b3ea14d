import pytest

from tools.gpu_check import build
from tools.gpu_check.run import Run


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("build")
    return Run(build.for_emulator(scratch), scratch, True, 0)
