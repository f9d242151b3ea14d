"""Computes the angles of rotary position embeddings (RoPE) on the host."""

import numpy as np

from fastdeploy_vl.core.dtypes import FLOAT32, Array


def frequencies(width: int, base: float) -> Array:
    """Returns the [width / 2] inverse frequencies.

    They are rounded step by step, as the authors' are, since far positions magnify the last bit.
    """
    exponents = np.arange(0, width, 2, dtype=FLOAT32) / width
    result: Array = 1 / (base ** exponents.astype(np.float64)).astype(FLOAT32)
    return result


def cos_sin(angles: Array) -> Array:
    """Turns angles [tokens, n] into their cosines and then sines [tokens, 2 * n], as the ops take them."""
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
