"""Divides each device's memory among weights, working space and the KV cache, before anything is loaded."""

import logging
import math
from dataclasses import dataclass
from typing import NamedTuple

import paddle

from fastdeploy_vl.core import devices, host
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.engine.options import EngineOptions
from fastdeploy_vl.inputs.processor import Options
from fastdeploy_vl.layers.attention import cache_block_shapes
from fastdeploy_vl.layers.expansion import MAX_EXPANDED_KEYS
from fastdeploy_vl.layers.kit import LatentHeads
from fastdeploy_vl.layers.loading import weight_bytes
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.features import FEATURE_CACHE_BYTES
from fastdeploy_vl.ops.step import BLOCK_SIZE

logger = logging.getLogger(__name__)

GRAPH_ROWS_PER_SLOT = 4  # All CUDA graphs that are kept have at most this many rows for each slot.
_MIN_CONTEXT = 8192  # A longer default context shrinks to fit the memory, but not below this many tokens.
_MAX_CPU_CACHE_BYTES = 2 << 30  # This caps the default, as a CPU's memory is shared with other programs.
_GPU_VALUE_BYTES = 2  # The estimates for a GPU take activations to be bfloat16 or float16.


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes that the engine allocates for."""

    context: int  # A prompt and its reply have at most this many tokens together.
    blocks: int  # The KV cache has this many blocks, which hold at least one context.
    step_slots: int  # A step has at most this many requests.
    step_tokens: int  # A step computes at most this many tokens, for all its requests together.


class MemoryNeeds:
    """The bytes that a device needs besides the KV cache, if it has a given run of the decoder's layers."""

    def __init__(
        self, model: EmbeddedModel, limits: EngineOptions, image_options: Options, context: int
    ) -> None:
        self._config = model.config
        self._placement = model.placement
        self.step_tokens = min(limits.max_num_batched_tokens, context * limits.max_num_seqs)
        self.step_slots = min(limits.max_num_seqs, self.step_tokens)
        self._images = _encoder_bytes(model, image_options, context) + FEATURE_CACHE_BYTES
        self._layer_weights = [weight_bytes(layer) for layer in model.decoder.layers]
        self._weights_before = sum(map(weight_bytes, model.parts_before_layers()))
        self._weights_after = sum(map(weight_bytes, model.parts_after_layers()))

    def weights(self, layers: range) -> int:
        total = sum(self._layer_weights[layers.start : layers.stop])
        if layers.start == 0:
            total += self._weights_before
        if layers.stop == self._config.layers:
            total += self._weights_after
        return total

    def images(self, layers: range) -> int:
        """Returns the part of the working space that the image encoder takes."""
        return self._images if layers.start == 0 else 0

    def working(self, layers: range) -> int:
        """Returns the working space: the temporary memory of the image encoder and of the largest step."""
        config = self._config
        # A later pipeline stage is handed the hidden states and the residual.
        handed_over = 2 * config.hidden if layers.start else 0
        token_bytes = (_values_per_token(config) + handed_over) * self._placement.activations.itemsize
        total = self.images(layers) + self.step_tokens * token_bytes
        if self._placement.on_gpu:
            total += _gpu_extras(config, layers, self.step_slots)
        return total


class _Budget(NamedTuple):
    """The bytes that one device has, and those that it needs besides the KV cache."""

    device: str
    layers: range
    available: int
    weights: int
    working: int

    @property
    def spare(self) -> int:
        return self.available - self.weights - self.working


def plan_memory(model: EmbeddedModel, limits: EngineOptions, image_options: Options) -> MemoryPlan:
    """Chooses the context and the KV cache's size, and rejects a model that does not fit."""
    config = model.config
    if (limits.max_model_len or 0) > config.context:
        logger.warning(
            "max_model_len is beyond the %d tokens that this model was trained for", config.context
        )
    block_bytes = _block_bytes(model)
    context = longest_context(model, limits)
    needs = MemoryNeeds(model, limits, image_options, context)
    budgets = []
    for device, layers in _layers_by_device(model).items():
        available = available_memory(device, limits.gpu_memory_utilization)
        budgets.append(_Budget(device, layers, available, needs.weights(layers), needs.working(layers)))
    # All layers have the same number of blocks, so the device with the least room for each sets it.
    tightest = min(budgets, key=lambda budget: budget.spare / len(budget.layers))
    spare = tightest.spare * config.layers // len(tightest.layers)  # This is for all layers together.
    usable = spare * 4 // 5  # The defaults leave a fifth of it free.

    affordable = max(usable // block_bytes * BLOCK_SIZE, _MIN_CONTEXT)
    is_default_context = not (limits.max_model_len or limits.kv_cache_bytes)
    if is_default_context and affordable < context:
        logger.warning("Memory is short, so the context is %d tokens instead of %d", affordable, context)
        context = affordable

    cache = limits.kv_cache_bytes
    if not cache:
        one_context = math.ceil(context / BLOCK_SIZE) * block_bytes
        all_contexts = one_context * limits.max_num_seqs
        allowance = min(spare // 2, _MAX_CPU_CACHE_BYTES) if model.placement.device == "cpu" else usable
        cache = max(one_context, min(allowance, all_contexts))
    if cache > spare:
        raise _shortage(model, tightest, needs, cache)
    return MemoryPlan(context, cache // block_bytes, needs.step_slots, needs.step_tokens)


def longest_context(model: EmbeddedModel, limits: EngineOptions) -> int:
    """Returns `max_model_len`, or else as much of the model's own context as `kv_cache_bytes` holds."""
    context = limits.max_model_len or model.config.context
    block_bytes = _block_bytes(model)
    if limits.kv_cache_bytes is None:
        return context
    capacity = limits.kv_cache_bytes // block_bytes * BLOCK_SIZE
    wanted = limits.max_model_len or 1
    if capacity < wanted:
        raise InputError(
            f"kv_cache_bytes={limits.kv_cache_bytes} is too small: the KV cache needs "
            f"{math.ceil(wanted / BLOCK_SIZE) * block_bytes} bytes of memory for a context of {wanted} tokens"
        )
    return min(context, capacity)


def _block_bytes(model: EmbeddedModel) -> int:
    """Returns the size of one block of the KV cache, in all layers together."""
    values = sum(map(math.prod, cache_block_shapes(model.config.attention)))
    return model.config.layers * values * model.placement.cache.itemsize


def _layers_by_device(model: EmbeddedModel) -> dict[str, range]:
    if not model.placement.on_gpu:  # The stages share one memory.
        return {"cpu": range(model.config.layers)}
    return {stage.placement.device: stage.layers for stage in model.stages}


def _shortage(model: EmbeddedModel, budget: _Budget, needs: MemoryNeeds, cache: int) -> FastDeployVLError:
    """Describes what a device lacks. `cache` is the bytes for all layers."""
    layers = len(budget.layers)
    all_layers = model.config.layers
    own_cache = math.ceil(cache * layers / all_layers)
    device = budget.device.upper()
    if layers < all_layers:
        device += f", which gets {layers} of the {all_layers} layers"

    if budget.weights + needs.images(budget.layers) < budget.available:
        hint = "lower kv_cache_bytes, max_model_len or max_num_batched_tokens"
    else:
        hint = "use a smaller model, or quantization"
    if model.placement.on_gpu and len(model.stages) < all_layers:
        hint += f". A pipeline_parallel_size above {len(model.stages)} splits the model over more GPUs"
    return FastDeployVLError(
        f"not enough memory on the {device}: {_size(own_cache - budget.spare)} short. "
        f"The weights need {_size(budget.weights)}, the KV cache {_size(own_cache)} and working space "
        f"{_size(budget.working)}, but {_size(budget.available)} is available; free some, or {hint}"
    )


def _encoder_bytes(model: EmbeddedModel, image_options: Options, context: int) -> int:
    """Returns the image encoder's working space."""
    if model.placement.on_gpu:
        # A GPU's cache takes most of what is left, so there the largest image must have its room reserved.
        return model.image_encoder.gpu_working_bytes(image_options, context)
    return model.image_encoder.working_bytes


def _values_per_token(config: DecoderConfig) -> int:
    """Returns an upper estimate of a token's activations that are alive at once."""
    shape = config.attention
    head_width = shape.rank + shape.rope_dim if isinstance(shape, LatentHeads) else shape.head_dim
    values = 6 * config.hidden + 4 * shape.heads * head_width + 2 * config.inner
    if config.mixture:
        experts = config.mixture.experts
        values += experts.routing.top_k * (experts.inner + config.hidden)
    return values


def _gpu_extras(config: DecoderConfig, layers: range, slots: int) -> int:
    """Returns the bytes for CUDA graphs, which keep all layers' activations, and MLA's expanded keys."""
    row_bytes = _GPU_VALUE_BYTES * len(layers) * _values_per_token(config)
    if layers.stop == config.layers:
        # The device with the last layer also holds the logits.
        row_bytes += 8 * config.vocab_size
    total = GRAPH_ROWS_PER_SLOT * slots * row_bytes

    shape = config.attention
    if isinstance(shape, LatentHeads):
        expanded_width = shape.heads * (shape.nope_dim + shape.value_dim)
        cached_width = shape.rank + shape.rope_dim
        total += MAX_EXPANDED_KEYS * (expanded_width + cached_width) * _GPU_VALUE_BYTES
    return total


def available_memory(device: str, gpu_share: float) -> int:
    """Returns the bytes that the model may still take, if it is to use at most this share of a GPU."""
    if device == "cpu":
        return host.available_memory()
    cuda = paddle.device.cuda
    index = devices.gpu_index(device)
    free, total = paddle.cuda.mem_get_info(index)
    limit = min(free + cuda.memory_reserved(index), gpu_share * total)
    return int(limit - cuda.memory_allocated(index))


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{math.ceil(count / 1e6)} MB"
