"""Checks FastDeploy's configuration, and translates it into our own terms."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import paddle
from fastdeploy import envs

from fastdeploy_vl.core.dtypes import BY_NAME
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.layers.kit import LatentHeads
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.flat_config import served_decoder
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.ops import native, trust
from fastdeploy_vl.ops.step import BLOCK_SIZE
from fastdeploy_vl.plugin.choice import Choice, Deployment, choose, declined_ops
from fastdeploy_vl.plugin.folder import check_servable, is_native
from fastdeploy_vl.plugin.installation import installed_release
from fastdeploy_vl.plugin.summary import WorkerSummary

logger = logging.getLogger(__name__)

_LOGPROBS_MESSAGE_BYTES = 88_072  # This is the size of the message in save_output_msg_with_topk.cc.
# Each takes requests or their text past our processor, or moves requests between slots.
_UNSUPPORTED_MODES = (
    "FD_ENABLE_ASYNC_LLM",
    "FD_ENABLE_INTERNAL_ADAPTER",
    "FD_ENABLE_RETURN_TEXT",
    "FD_PD_REORDER",
)


@dataclass(frozen=True)
class ModelSetup:
    """Holds what a worker needs to build its model."""

    family: Family
    decoder: DecoderConfig  # This is the served one, which may have more key heads than the checkpoint.
    placement: Placement
    choice: Choice


def set_up(fd_config: Any) -> ModelSetup:
    """Checks and adjusts the configuration. On a GPU this vets our kernels, before any graph capture."""
    family = open_family(fd_config.model_config.model)
    check_servable(family.checkpoint)
    is_native_model = is_native(family.checkpoint)
    decoder = family.decoder if is_native_model else served_decoder(family.decoder)
    _check_supported(fd_config, decoder, is_native_model)
    _check_logprobs_can_return(fd_config)

    deployment = _deployment_of(fd_config, is_native_model)
    device = paddle.get_device()
    verdicts = {} if is_native_model else trust.vet(device)
    trusted_ops = {op for op, is_trusted in verdicts.items() if is_trusted}
    choice = choose(decoder, deployment, trusted_ops - declined_ops(decoder))
    dtype = BY_NAME[deployment.dtype]
    placement = Placement(device, dtype, dtype, None, family.tensors())
    _adjust_config(fd_config, choice)
    _summary_of(fd_config, deployment, choice).log()
    return ModelSetup(family, decoder, placement, choice)


def _deployment_of(fd_config: Any, is_native_model: bool) -> Deployment:
    parallel = fd_config.parallel_config
    quantization = fd_config.quant_config
    major, minor = paddle.device.cuda.get_device_capability()
    splits_prompts = fd_config.cache_config.enable_prefix_caching or not int(envs.FD_DISABLE_CHUNKED_PREFILL)
    quantizes_cache = bool(getattr(quantization, "kv_cache_quant_type", None))
    is_disaggregated = fd_config.scheduler_config.splitwise_role != "mixed"
    return Deployment(
        dtype=fd_config.model_config.dtype,
        architecture=10 * major + minor,
        tensor_parallel=parallel.tensor_parallel_size,
        expert_parallel=parallel.expert_parallel_size,
        sequences=fd_config.scheduler_config.max_num_seqs,
        quantized=quantization is not None,
        splits_prompts=splits_prompts,
        shares_cache=quantizes_cache or is_disaggregated,
        fastdeploy_only=native.chosen_kernels() == "fastdeploy",
        native=is_native_model,
    )


def _adjust_config(fd_config: Any, choice: Choice) -> None:
    """Turns off the optimizations that would not work with this model."""
    if not choice.capturable and fd_config.graph_opt_config.use_cudagraph:
        logger.warning("CUDA graphs are off, since part of the decoder runs on Paddle's built-in operators")
        fd_config.graph_opt_config.use_cudagraph = False
    # Both move work between layers in ways that only FastDeploy's own decoders follow.
    fd_config.parallel_config.use_sequence_parallel_moe = False
    fd_config.parallel_config.enable_flashinfer_allreduce_fusion = False


def _summary_of(fd_config: Any, deployment: Deployment, choice: Choice) -> WorkerSummary:
    parallel = fd_config.parallel_config
    quantization = fd_config.quant_config
    return WorkerSummary(
        gpu=f"{paddle.device.cuda.get_device_properties().name} (sm_{deployment.architecture})",
        ranks=parallel.tensor_parallel_size * parallel.data_parallel_size,
        dtype=deployment.dtype,
        quantization=quantization.name() if quantization else None,
        own_attention=choice.own_attention,
        own_experts=choice.own_experts,
        cuda_graphs=fd_config.graph_opt_config.use_cudagraph,
        prefix_cache=fd_config.cache_config.enable_prefix_caching,
    )


def _check_supported(fd_config: Any, decoder: DecoderConfig, is_native_model: bool) -> None:
    """Rejects the settings that the plugin cannot run with, and names all of them in one error."""
    unmet = list(_unmet_needs(fd_config, decoder, is_native_model))
    if unmet:
        raise InputError(f"this model needs {'; '.join(unmet)}")


def _unmet_needs(fd_config: Any, decoder: DecoderConfig, is_native_model: bool) -> Iterator[str]:
    """Yields each requirement that the configuration does not meet, in words for the error message."""
    model = fd_config.model_config
    graphs = fd_config.graph_opt_config
    release = installed_release()

    backend = "MLA_ATTN" if isinstance(decoder.attention, LatentHeads) else "APPEND_ATTN"
    if backend != envs.FD_ATTENTION_BACKEND:
        yield f"FD_ATTENTION_BACKEND={backend}"
    if not int(envs.ENABLE_V1_KVCACHE_SCHEDULER):
        yield "ENABLE_V1_KVCACHE_SCHEDULER=1"
    if fd_config.cache_config.block_size != BLOCK_SIZE:
        yield f"--block-size {BLOCK_SIZE}"
    if model.max_model_len % BLOCK_SIZE:
        yield f"a --max-model-len that is a multiple of {BLOCK_SIZE}"
    if not is_native_model and (graphs.graph_opt_level or graphs.cudagraph_only_prefill):
        yield "graph_opt_level 0, without cudagraph_only_prefill"

    for name, value in release.variables.items():
        if int(getattr(envs, name)) != value:
            yield f"{name}={value}"
    if not (release.has_own_token_queue or envs.FD_USE_GET_SAVE_OUTPUT_V1):
        yield "FD_USE_GET_SAVE_OUTPUT_V1=1"
    if not release.overlaps_safely and fd_config.scheduler_config.enable_overlap_schedule:
        yield "overlapped scheduling off"
    if not _tokens_reach_every_copy(fd_config):
        yield "a server for each GPU instead of --data-parallel-size"

    for name in _UNSUPPORTED_MODES:
        if getattr(envs, name):
            yield f"{name}=0"
    if fd_config.speculative_config.method is not None:
        yield "speculative decoding off"
    # Early stopping ends replies behind their rules' back, and sampling masks cannot report one step twice.
    if fd_config.early_stop_config.enable_early_stop or getattr(model, "enable_keep_sampling_mask", False):
        yield "early stopping and sampling masks off"
    if fd_config.parallel_config.enable_chunked_moe or fd_config.routing_replay_config.enable_routing_replay:
        yield "chunked MoE and routing replay off"
    if fd_config.load_config.dynamic_load_weight or envs.FD_ENABLE_MODEL_LOAD_CACHE:
        yield "dynamic weight loading and the weight cache off"
    if model.runner_type != "generate":
        yield "--runner generate; embeddings come from Predictor.encode_images"


def _tokens_reach_every_copy(fd_config: Any) -> bool:
    """Tells whether each data-parallel copy of the model gets its tokens.

    Over ZeroMQ only the first copy does, unless each is one rank of the experts.
    """
    parallel = fd_config.parallel_config
    if parallel.data_parallel_size == 1 or not envs.FD_USE_GET_SAVE_OUTPUT_V1:
        return True
    return bool(parallel.enable_expert_parallel and parallel.tensor_parallel_size == 1)


def _check_logprobs_can_return(fd_config: Any) -> None:
    """Rejects logprobs that are too large for a System V queue's messages.

    Where Linux refuses the message, FastDeploy drops every token and its clients wait for ever.
    """
    if not fd_config.model_config.enable_logprob or envs.FD_USE_GET_SAVE_OUTPUT_V1:
        return
    max_sizes = [int(Path("/proc/sys/kernel", name).read_text()) for name in ("msgmax", "msgmnb")]
    if min(max_sizes) < _LOGPROBS_MESSAGE_BYTES:
        raise InputError(
            "logprobs do not fit the messages of this system's queues (kernel.msgmax): "
            "it works with FD_USE_GET_SAVE_OUTPUT_V1=1"
        )
