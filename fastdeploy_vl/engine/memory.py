"""Divides the device's memory among weights, working space and the KV cache, before anything is loaded."""

import logging
import math
from dataclasses import dataclass

import paddle

from fastdeploy_vl.core import devices, host
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.engine.options import EngineOptions
from fastdeploy_vl.inputs.processor import Options
from fastdeploy_vl.layers.attention import cache_block_shapes
from fastdeploy_vl.layers.expansion import EXPANDED_KEYS
from fastdeploy_vl.layers.kit import LatentHeads
from fastdeploy_vl.layers.loading import weight_bytes
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.features import FEATURE_CACHE_BYTES
from fastdeploy_vl.ops.step import BLOCK_SIZE

logger = logging.getLogger(__name__)

_LEAST_CONTEXT = 8192  # a longer default shrinks to fit the memory, but not below this
GRAPH_ROWS_PER_SLOT = 4  # the kept graphs have at most these rows together
_CPU_CACHE_BYTES = 2 << 30  # the default's ceiling, as a CPU's memory is shared with other programs


@dataclass(frozen=True)
class MemoryPlan:
    context: int
    blocks: int  # at least one context's worth
    step_slots: int  # the most requests in a step
    step_tokens: int


def plan_memory(model: EmbeddedModel, limits: EngineOptions, image_options: Options) -> MemoryPlan:
    config, placement = model.config, model.placement
    block_bytes = (
        config.layers * sum(map(math.prod, cache_block_shapes(config.attention))) * placement.cache.itemsize
    )
    context = _context(config, limits, block_bytes)
    weights, available = weight_bytes(model), _available(placement.device, limits.gpu_memory_utilization)
    weights += model.has_sketch * config.vocab_size * config.hidden * 5 // 8
    images = _encoder_bytes(model, image_options, context) + FEATURE_CACHE_BYTES
    tokens = min(limits.max_num_batched_tokens, context * limits.max_num_seqs)
    working = images + tokens * _values_per_token(config) * placement.activations.itemsize
    working += _gpu_extras(config, min(limits.max_num_seqs, tokens)) if placement.on_gpu else 0
    spare = available - weights - working

    affordable = max(spare * 4 // 5 // block_bytes * BLOCK_SIZE, _LEAST_CONTEXT)
    if affordable < context and not (limits.max_model_len or limits.kv_cache_bytes):
        logger.warning("Memory is short, so the context is %d tokens instead of %d", affordable, context)
        context = affordable
    one_context = math.ceil(context / BLOCK_SIZE) * block_bytes
    share = min(spare // 2, _CPU_CACHE_BYTES) if placement.device == "cpu" else spare * 4 // 5
    cache = limits.kv_cache_bytes or max(one_context, min(share, one_context * limits.max_num_seqs))
    if cache > spare:
        hint = (
            "lower kv_cache_bytes, max_model_len or max_num_batched_tokens"
            if weights + images < available
            else "use a smaller model, or quantization"
        )
        raise FastDeployVLError(
            f"not enough memory on the {placement.device.upper()}: {_size(cache - spare)} short. "
            f"The weights need {_size(weights)}, the KV cache {_size(cache)} and working space "
            f"{_size(working)}, but {_size(available)} is available; free some, or {hint}"
        )
    return MemoryPlan(context, cache // block_bytes, min(limits.max_num_seqs, tokens), tokens)


def _context(config: DecoderConfig, limits: EngineOptions, block_bytes: int) -> int:
    """The model's own unless told otherwise, or unless the given cache is smaller than that."""
    context = limits.max_model_len or config.context
    if context > config.context:
        logger.warning(
            "max_model_len is beyond the %d tokens that this model was trained for", config.context
        )
    if limits.kv_cache_bytes is None:
        return context
    capacity = limits.kv_cache_bytes // block_bytes * BLOCK_SIZE
    if capacity < (wanted := limits.max_model_len or 1):
        raise InputError(
            f"kv_cache_bytes={limits.kv_cache_bytes} is too small: the KV cache needs "
            f"{math.ceil(wanted / BLOCK_SIZE) * block_bytes} bytes of memory for a context of {wanted} tokens"
        )
    return min(context, capacity)


def _encoder_bytes(model: EmbeddedModel, image_options: Options, context: int) -> int:
    """A GPU's cache takes most of what is left, so there the largest image must have its room reserved."""
    if model.placement.on_gpu:
        return model.image_encoder.gpu_working_bytes(image_options, context)
    return model.image_encoder.working_bytes


def _values_per_token(config: DecoderConfig) -> int:
    """An upper estimate of the activations alive at once."""
    shape, mixture = config.attention, config.mixture
    width = shape.rank + shape.rope_dim if isinstance(shape, LatentHeads) else shape.head_dim
    experts = mixture.experts.routing.top_k * (mixture.experts.inner + config.hidden) if mixture else 0
    return 6 * config.hidden + 4 * shape.heads * width + 2 * config.inner + experts


def _gpu_extras(config: DecoderConfig, slots: int) -> int:
    """Bytes for the graphs, which keep every layer's activations, and for MLA's expanded keys."""
    row = 2 * config.layers * _values_per_token(config) + 8 * config.vocab_size
    shape, key = config.attention, 0
    if isinstance(shape, LatentHeads):
        key = 2 * (shape.heads * (shape.nope_dim + shape.value_dim) + shape.rank + shape.rope_dim)
    return GRAPH_ROWS_PER_SLOT * slots * row + EXPANDED_KEYS * key


def _available(device: str, gpu_share: float) -> int:
    if device == "cpu":
        return host.available_memory()
    cuda = paddle.device.cuda
    index = devices.gpu_index(device)
    free, total = paddle.cuda.mem_get_info(index)
    return int(min(free + cuda.memory_reserved(index), gpu_share * total) - cuda.memory_allocated(index))


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"
