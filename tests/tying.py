"""A checkpoint whose head is its embedding table, which no recorded fixture has."""

import ml_dtypes  # noqa: F401  It lets NumPy hold bfloat16.
from safetensors.numpy import load_file, save_file

from tests.support import copy_checkpoint, edit_json


def tied_checkpoint(folder):
    """A copy of the SmolVLM fixture without its head."""
    checkpoint = copy_checkpoint("smolvlm", folder)
    tensors = load_file(checkpoint / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, checkpoint / "model.safetensors")
    edit_json(checkpoint / "config.json", lambda config: config.update(tie_word_embeddings=True))
    return checkpoint
