import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.layers.loading import load_weights
from fastdeploy_vl.layers.placement import Placement, choose_placement
from fastdeploy_vl.models.projector import Projector, ProjectorSettings
from tests.support import GOLDEN

VARIANTS = json.loads((GOLDEN / "projectors.json").read_text())


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize("packed", [True, False])
def test_projector(name, packed):
    settings, grid = ProjectorSettings(**VARIANTS[name]["config"]), VARIANTS[name]["grid"]
    tensors = {
        key: tensor for key, tensor in list_tensors(GOLDEN).items() if key.startswith(f"{name}.weights.")
    }
    placement = choose_placement("cpu", "float32", tensors) if packed else Placement()
    projector = Projector(placement, f"{name}.weights", settings, grid)
    load_weights(projector, tensors)

    recorded = load_file(GOLDEN / "projectors.safetensors")
    features, expected = recorded[f"{name}.input"], recorded[f"{name}.output"]
    output = projector(to_tensor(np.concatenate(features))).numpy()
    np.testing.assert_allclose(output, np.concatenate(expected), atol=1e-5, rtol=0)
    assert expected.shape[1] == settings.output_grid(grid) ** 2
