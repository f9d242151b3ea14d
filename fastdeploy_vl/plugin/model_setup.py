"""From FastDeploy's configuration to our own terms."""

import logging
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import paddle
from fastdeploy import envs

from fastdeploy_vl.dtypes import BY_NAME, FLOAT32
from fastdeploy_vl.errors import InputError
from fastdeploy_vl.layers.kit import LatentHeads
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.flat_config import served_decoder
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.ops import native, trust
from fastdeploy_vl.ops.selfcheck import SelfCheck
from fastdeploy_vl.ops.step import BLOCK_SIZE
from fastdeploy_vl.plugin.choice import Choice, Deployment, choose, declined_ops
from fastdeploy_vl.plugin.folder import check_servable

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelSetup:
    family: Family
    decoder: DecoderConfig  # as it is served: it may have more key heads than the checkpoint
    placement: Placement
    choice: Choice


def set_up(fd_config: Any) -> ModelSetup:
    """Checks and adjusts the configuration. On a GPU this vets our kernels, before any graph capture."""
    family = open_family(fd_config.model_config.model)
    check_servable(family.checkpoint)
    decoder = served_decoder(family.decoder)
    _check_supported(fd_config, decoder)
    device, dtype, kernels = paddle.get_device(), BY_NAME[fd_config.model_config.dtype], native.library()
    panel_width = kernels.panel_width if kernels and device == "cpu" else None
    placement = Placement(device, dtype, dtype, panel_width, family.tensors())

    parallel, quantization = fd_config.parallel_config, fd_config.quant_config
    deployment = Deployment(
        tensor_parallel=parallel.tensor_parallel_size,
        expert_parallel=parallel.expert_parallel_size,
        quantized=quantization is not None,
        splits_prompts=fd_config.cache_config.enable_prefix_caching
        or not int(envs.FD_DISABLE_CHUNKED_PREFILL),
        shares_cache=bool(getattr(quantization, "kv_cache_quant_type", None))
        or fd_config.scheduler_config.splitwise_role != "mixed",
        fastdeploy_only=native.chosen_kernels() == "fastdeploy",
    )
    choice = choose(decoder, deployment, _working_ops(decoder, placement))
    if not choice.capturable and fd_config.graph_opt_config.use_cudagraph:
        logger.warning("CUDA graphs are off, since part of the decoder runs on Paddle's built-in operators")
        fd_config.graph_opt_config.use_cudagraph = False
    # Both move work between layers in ways that only FastDeploy's own decoders follow.
    parallel.use_sequence_parallel_moe = parallel.enable_flashinfer_allreduce_fusion = False
    return ModelSetup(family, decoder, placement, choice)


def _working_ops(decoder: DecoderConfig, placement: Placement) -> Container[str]:
    if placement.device == "cpu":
        return SelfCheck().all_ops() if placement.panel_width else ()
    working = {op for op, agreed in trust.vet(placement.device).items() if agreed}
    return set() if placement.activations == FLOAT32 else working - declined_ops(decoder)


def _check_supported(fd_config: Any, decoder: DecoderConfig) -> None:
    model, graphs = fd_config.model_config, fd_config.graph_opt_config
    backend = "MLA_ATTN" if isinstance(decoder.attention, LatentHeads) else "APPEND_ATTN"
    needs = {
        f"FD_ATTENTION_BACKEND={backend}": backend == envs.FD_ATTENTION_BACKEND,
        "ENABLE_V1_KVCACHE_SCHEDULER=1": int(envs.ENABLE_V1_KVCACHE_SCHEDULER),
        f"--block-size {BLOCK_SIZE}": fd_config.cache_config.block_size == BLOCK_SIZE,
        f"a --max-model-len that is a multiple of {BLOCK_SIZE}": model.max_model_len % BLOCK_SIZE == 0,
        "graph_opt_level 0, without cudagraph_only_prefill": not (
            graphs.graph_opt_level or graphs.cudagraph_only_prefill
        ),
        "speculative decoding off": fd_config.speculative_config.method is None,
        "chunked MoE and routing replay off": not (
            fd_config.parallel_config.enable_chunked_moe
            or fd_config.routing_replay_config.enable_routing_replay
        ),
        "dynamic weight loading and the weight cache off": not (
            fd_config.load_config.dynamic_load_weight or envs.FD_ENABLE_MODEL_LOAD_CACHE
        ),
        "--runner generate; embeddings come from Predictor.encode_images": model.runner_type == "generate",
    }
    if unmet := [need for need, met in needs.items() if not met]:
        raise InputError(f"this model needs {'; '.join(unmet)}")
