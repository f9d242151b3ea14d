import pytest

from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.selfcheck import SelfCheck


@pytest.fixture
def kernels():
    """Without them, an op would be compared with itself."""
    library = native.library()
    assert library is not None, "the kernels did not build"
    yield library
    native.set_threads(0)


@pytest.fixture
def check(kernels):
    native.set_threads(3)  # an odd count, and more than some machines have
    return SelfCheck()
