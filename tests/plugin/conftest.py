import pytest

from fastdeploy_vl.core import host
from fastdeploy_vl.ops import native


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty one for prepared folders. The kernels are loaded first, or they would be built again."""
    native.library()
    monkeypatch.setenv("FASTDEPLOY_VL_CACHE", str(tmp_path / "cache"))
    return host.cache_folder() / "fastdeploy"
