import pytest

from fastdeploy_vl.ops import native
from tests.cuda.emulation import Emulator


@pytest.fixture(scope="session")
def emulator():
    assert not native._load.cache_info().currsize, "a process holds one library: use `make test-cuda`"
    emulator = Emulator()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "_load", lambda: emulator.library)
        yield emulator


@pytest.fixture
def gpu(emulator):
    with emulator.as_gpu():
        yield emulator
