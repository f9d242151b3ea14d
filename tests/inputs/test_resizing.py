from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastdeploy_vl.inputs import resizing

sizes = st.tuples(st.integers(1, 200), st.integers(1, 200))


def pretend_cores(patch, cores):
    """For the strips alone: the image threads outlive a test."""
    patch.setattr(resizing, "host", SimpleNamespace(usable_cores=lambda: cores))


def assert_as_pillow(old, new, resample):
    image = Image.fromarray(np.random.default_rng(old).integers(256, size=(*old[::-1], 3), dtype=np.uint8))
    np.testing.assert_array_equal(resizing.resize(image, new, resample), image.resize(new, resample))


@pytest.mark.parametrize("resample", Image.Resampling)
@given(old=sizes, new=sizes, cores=st.integers(1, 7))
def test_strips_give_the_pixels_of_pillow(resample, old, new, cores):
    with pytest.MonkeyPatch.context() as patch:
        pretend_cores(patch, cores)
        patch.setattr(resizing, "_LEAST_STRIP_PIXELS", 1)
        assert_as_pillow(old, new, resample)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ((600, 420), (2048, 1434)),
        ((3000, 2000), (1152, 768)),
        ((900, 1300), (800, 1100)),  # the rows go first
        ((900, 1300), (800, 1099)),  # and now the columns
        ((40, 9000), (20, 8990)),
        ((1 << 21, 1), (999, 2)),
    ],
)
def test_at_real_sizes(monkeypatch, old, new):
    pretend_cores(monkeypatch, 3)
    assert_as_pillow(old, new, Image.Resampling.LANCZOS)
