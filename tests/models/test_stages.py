"""The image encoders' recorded outputs, which show where a mismatch begins."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.layers.loading import expected_shapes, load_weights
from fastdeploy_vl.layers.placement import choose_placement
from fastdeploy_vl.models.registry import open_family
from tests.support import GOLDEN, SMALL, cases_of, checkpoint_of, decoded, prompts_of


@pytest.mark.parametrize("fixture", SMALL)
@pytest.mark.parametrize("case", ["landscape", "two_images"])
def test_image_embeddings(fixture, case):
    family = open_family(checkpoint_of(fixture))
    tensors = family.tensors()
    encoder = family.image_encoder(choose_placement("cpu", "float32", tensors))
    load_weights(encoder, {name: tensors[name] for name in expected_shapes(encoder)})
    prompt = decoded(prompts_of(family.processor()).from_messages(cases_of(fixture)[case]["messages"]))

    outputs = [
        encoder(**{name: to_tensor(array) for name, array in image.inputs.items()}) for image in prompt.images
    ]
    rows = np.concatenate([output.numpy() for output in outputs])
    stages = load_file(GOLDEN / fixture / "stages.safetensors")
    assert rows.size == stages[f"{case}.image_embeds.shape"].prod()
    np.testing.assert_allclose(rows.ravel()[::101], stages[f"{case}.image_embeds"], atol=1e-5, rtol=0)
