"""Tells callers ahead of a call whether a CUDA kernel takes their sizes. The limits come from fdvl_ops.h."""

import re

from fastdeploy_vl.ops.builder import source_folder

_HEADER = (source_folder() / "include" / "fdvl_ops.h").read_text()
_LIMITS = {name: int(value) for name, value in re.findall(r"FDVL_CUDA_(\w+) = (\d+)", _HEADER)}


def supports_widths(*sizes: int) -> bool:
    return all(size % _LIMITS["WIDTH_MULTIPLE"] == 0 for size in sizes)


def supports_norm(width: int) -> bool:
    return supports_widths(width) and width <= _LIMITS["MAX_NORM_WIDTH"]


def supports_rotation(head_dim: int) -> bool:
    return head_dim % _LIMITS["ROTARY_MULTIPLE"] == 0


def supports_head(head_dim: int) -> bool:
    return supports_widths(head_dim) and head_dim <= _LIMITS["MAX_HEAD_DIM"]


def supports_shared_keys(own_dim: int, shared_dim: int, value_dim: int) -> bool:
    has_short_values = value_dim <= _LIMITS["SHORT_VALUE_DIM"]
    max_key_dim = _LIMITS["MAX_LONG_KEY_DIM" if has_short_values else "MAX_KEY_DIM"]
    return (
        supports_widths(own_dim, shared_dim)
        and own_dim + shared_dim <= max_key_dim
        and supports_head(value_dim)
    )


def supports_latent(rank: int, rope_dim: int) -> bool:
    return (rank, rope_dim) == (_LIMITS["LATENT_RANK"], _LIMITS["LATENT_ROPE_DIM"])


def supports_experts(count: int) -> bool:
    return count <= _LIMITS["MAX_EXPERTS"]
