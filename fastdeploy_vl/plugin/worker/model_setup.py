"""From FastDeploy's configuration to our own terms."""

import logging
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

_LOGPROBS_MESSAGE_BYTES = 88_072  # of save_output_msg_with_topk.cc
# Each takes requests or their text past our processor, or moves requests between slots.
_UNSUPPORTED_MODES = (
    "FD_ENABLE_ASYNC_LLM",
    "FD_ENABLE_INTERNAL_ADAPTER",
    "FD_ENABLE_RETURN_TEXT",
    "FD_PD_REORDER",
)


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
    is_theirs = is_native(family.checkpoint)
    decoder = family.decoder if is_theirs else served_decoder(family.decoder)
    _check_supported(fd_config, decoder, is_theirs)
    _check_logprobs_can_return(fd_config)

    parallel, quantization = fd_config.parallel_config, fd_config.quant_config
    major, minor = paddle.device.cuda.get_device_capability()
    deployment = Deployment(
        dtype=fd_config.model_config.dtype,
        architecture=10 * major + minor,
        tensor_parallel=parallel.tensor_parallel_size,
        expert_parallel=parallel.expert_parallel_size,
        sequences=fd_config.scheduler_config.max_num_seqs,
        quantized=quantization is not None,
        splits_prompts=fd_config.cache_config.enable_prefix_caching
        or not int(envs.FD_DISABLE_CHUNKED_PREFILL),
        shares_cache=bool(getattr(quantization, "kv_cache_quant_type", None))
        or fd_config.scheduler_config.splitwise_role != "mixed",
        fastdeploy_only=native.chosen_kernels() == "fastdeploy",
        native=is_theirs,
    )
    device = paddle.get_device()
    verdicts = {} if is_theirs else trust.vet(device)
    choice = choose(decoder, deployment, {op for op in verdicts if verdicts[op]} - declined_ops(decoder))
    dtype = BY_NAME[deployment.dtype]
    placement = Placement(device, dtype, dtype, None, family.tensors())
    if not choice.capturable and fd_config.graph_opt_config.use_cudagraph:
        logger.warning("CUDA graphs are off, since part of the decoder runs on Paddle's built-in operators")
        fd_config.graph_opt_config.use_cudagraph = False
    # Both move work between layers in ways that only FastDeploy's own decoders follow.
    parallel.use_sequence_parallel_moe = parallel.enable_flashinfer_allreduce_fusion = False
    WorkerSummary(
        gpu=f"{paddle.device.cuda.get_device_properties().name} (sm_{deployment.architecture})",
        ranks=parallel.tensor_parallel_size * parallel.data_parallel_size,
        dtype=deployment.dtype,
        quantization=quantization and quantization.name(),
        own_attention=choice.own_attention,
        own_experts=choice.own_experts,
        cuda_graphs=fd_config.graph_opt_config.use_cudagraph,
        prefix_cache=fd_config.cache_config.enable_prefix_caching,
    ).log()
    return ModelSetup(family, decoder, placement, choice)


def _check_supported(fd_config: Any, decoder: DecoderConfig, is_theirs: bool) -> None:
    model, graphs = fd_config.model_config, fd_config.graph_opt_config
    release = installed_release()
    backend = "MLA_ATTN" if isinstance(decoder.attention, LatentHeads) else "APPEND_ATTN"
    uses_other_graphs = graphs.graph_opt_level or graphs.cudagraph_only_prefill
    overlaps_unsafely = not release.overlaps_safely and fd_config.scheduler_config.enable_overlap_schedule
    stops_early = fd_config.early_stop_config.enable_early_stop
    keeps_sampling_mask = getattr(model, "enable_keep_sampling_mask", False)

    # Each key words a requirement for the error message, and its value tells whether it is met.
    needs = {
        f"FD_ATTENTION_BACKEND={backend}": backend == envs.FD_ATTENTION_BACKEND,
        "ENABLE_V1_KVCACHE_SCHEDULER=1": int(envs.ENABLE_V1_KVCACHE_SCHEDULER),
        f"--block-size {BLOCK_SIZE}": fd_config.cache_config.block_size == BLOCK_SIZE,
        f"a --max-model-len that is a multiple of {BLOCK_SIZE}": model.max_model_len % BLOCK_SIZE == 0,
        "graph_opt_level 0, without cudagraph_only_prefill": is_theirs or not uses_other_graphs,
        **{f"{name}={value}": int(getattr(envs, name)) == value for name, value in release.variables.items()},
        "FD_USE_GET_SAVE_OUTPUT_V1=1": release.has_own_token_queue or envs.FD_USE_GET_SAVE_OUTPUT_V1,
        "overlapped scheduling off": not overlaps_unsafely,
        "a server for each GPU instead of --data-parallel-size": _tokens_reach_every_copy(fd_config),
        **{f"{name}=0": not getattr(envs, name) for name in _UNSUPPORTED_MODES},
        "speculative decoding off": fd_config.speculative_config.method is None,
        # The first ends replies behind their rules' back, and the second cannot report one step twice.
        "early stopping and sampling masks off": not (stops_early or keeps_sampling_mask),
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


def _tokens_reach_every_copy(fd_config: Any) -> bool:
    """Over ZeroMQ, only the first copy of a model gets its tokens, unless each is one rank of the experts."""
    parallel = fd_config.parallel_config
    if parallel.data_parallel_size == 1 or not envs.FD_USE_GET_SAVE_OUTPUT_V1:
        return True
    return bool(parallel.enable_expert_parallel and parallel.tensor_parallel_size == 1)


def _check_logprobs_can_return(fd_config: Any) -> None:
    """Where Linux refuses the message, FastDeploy drops every token and its clients wait for ever."""
    if fd_config.model_config.enable_logprob and not envs.FD_USE_GET_SAVE_OUTPUT_V1:
        sizes = [int(Path("/proc/sys/kernel", name).read_text()) for name in ("msgmax", "msgmnb")]
        if min(sizes) < _LOGPROBS_MESSAGE_BYTES:
            raise InputError(
                "logprobs do not fit the messages of this system's queues (kernel.msgmax): "
                "it works with FD_USE_GET_SAVE_OUTPUT_V1=1"
            )
