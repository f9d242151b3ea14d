import numpy as np
import pytest

from fastdeploy_vl import InputError
from fastdeploy_vl.inputs.embedding import Expansion, ImageEmbedding


def checked(value):
    embedding = ImageEmbedding.of([(np.array([[value]]), Expansion([7], np.arange(1), None))], b"encoder")
    return embedding.checked("image 1", [b"encoder"], many=False)[0]


def test_wide_features_must_be_finite_once_narrowed():
    assert checked(3e38).tobytes() == np.float32(3e38).tobytes()
    with pytest.raises(InputError, match="NaN or infinity"):
        checked(4e38)
