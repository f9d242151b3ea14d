"""Gives top-k to a release whose default sampler drops it without a word."""

from typing import Any

from fastdeploy.model_executor.layers.sample import sampler
from fastdeploy.model_executor.layers.sample.ops import top_k_top_p_sampling
from fastdeploy.model_executor.ops import gpu as fastdeploy_ops
from paddle import Tensor


def install_top_k() -> None:
    sampler.top_k_top_p_sampling = _sample


def _sample(probs: Tensor, top_p: Tensor, top_k: Tensor, top_k_list: list[int], **options: Any) -> Any:
    """Applies top-k, and samples. `top_k_list` is the host's copy of `top_k`, where 0 keeps every token."""
    if any(top_k_list):
        probs = fastdeploy_ops.top_k_renorm_probs(probs, top_k)
    return top_k_top_p_sampling(probs, top_p, top_k, top_k_list, **options)
