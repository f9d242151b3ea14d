"""Chooses between FastDeploy's kernels and ours for each part of the decoder.

It rejects the settings that no kernel supports, and imports no FastDeploy. "Own" means ours, and "latent"
means multi-head latent attention (MLA). An op of ours that has no usable kernel runs as its reference, which
is written in plain Paddle.
"""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.layers.kit import Experts, Heads, LatentHeads
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.models.flat_config import QUERY_RATIOS
from fastdeploy_vl.ops import limits

# FastDeploy's kernels are compiled for these sizes.
_HEAD_SIZES = (64, 128)
_LATENT_HEADS = (8, 16)
_LATENT_RANK = 512
_LATENT_ROPE_DIM = 64
_EXPERTS_PER_RANK = (2, 3, 5, 6, 7, 8, 9, 10, 16, 17, 20, 32, 48, 64, 128, 160)
_EXPERT_WIDTH_MULTIPLE = 8  # A 16-bit expert's width on one rank must be a multiple of this.
QUANTIZED_MULTIPLE = 64  # A quantized matrix's sizes on one rank must be multiples of this.

# DeepEP carries tokens between ranks under expert parallelism, and is compiled for these sizes.
_DEEP_EP_HIDDEN_SIZES = (1536, 2048, 4096, 5120, 6144, 7168, 8192)
_DEEP_EP_RANKS = (2, 4, 8, 16, 24, 32, 64)
_DEEP_EP_MAX_TOKENS = 128  # One rank may send this many in a decode step.
_DEEP_EP_MIN_ARCHITECTURE = 90

_SUGGESTED_TENSOR_PARALLEL_SIZES = {1, 2, 4, 8}
_MAX_SUGGESTED_CHANGES = 4  # A refusal suggests changing at most this many settings.


@dataclass(frozen=True)
class Deployment:
    """The part of FastDeploy's configuration that the choice depends on."""

    dtype: str = "bfloat16"
    architecture: int | None = None  # This is 90 for sm_90, and None before a worker has seen its GPU.
    tensor_parallel: int = 1  # This and the next are numbers of ranks, each with one GPU.
    expert_parallel: int = 1
    sequences: int = 1  # This is --max-num-seqs.
    quantized: bool = False
    splits_prompts: bool = True  # Chunked prefill or prefix caching is on.
    shares_cache: bool = False  # The KV cache is quantized, or sent from a prefill to a decode instance.
    fastdeploy_only: bool = False  # FASTDEPLOY_VL_KERNELS=fastdeploy rules out our kernels.
    native: bool = False  # FastDeploy runs the model with its own classes, as it does PaddleOCR-VL.


@dataclass(frozen=True)
class Choice:
    """Says which parts of the decoder run on our kernels."""

    own_attention: bool
    own_experts: bool
    # Whether a CUDA graph can capture the decoder. It cannot if a reference op runs there, since those
    # wait for the device.
    capturable: bool


class _Change(NamedTuple):
    """A change of one setting, which a refusal may suggest."""

    words: str  # These follow "It works" in the refusal.
    field: str  # This is a field of `Deployment`.
    value: Any


def choose(config: DecoderConfig, deployment: Deployment, working: Container[str]) -> Choice:
    """Chooses the kernels. `working` holds our ops that have a kernel on this device for this model.

    A refusal names the nearest settings that are not refused.
    """
    try:
        return _choose(config, deployment, working)
    except InputError as refusal:
        for words, alternative in _alternatives(deployment):
            try:
                _choose(config, alternative, working)
            except InputError:
                continue
            raise InputError(f"{refusal}. It works {words}") from None
        raise


def declined_ops(config: DecoderConfig) -> set[str]:
    """Returns the ops that `choose` asks about, but whose CUDA kernels do not take this model's sizes."""
    shape = config.attention
    if isinstance(shape, LatentHeads):
        supported = {
            "add_norm": limits.supports_norm(shape.query_rank or 0),
            "mla_rope_cache": all(size % 2 == 0 for size in (shape.rank, shape.nope_dim, shape.rope_dim)),
            "mla_attention": limits.supports_latent(shape.rank, shape.rope_dim),
        }
    else:
        supported = {
            "rope_cache": limits.supports_rotation(shape.head_dim),
            "paged_attention": limits.supports_head(shape.head_dim),
        }
    if config.mixture:
        experts = config.mixture.experts
        count_fits = limits.supports_experts(experts.count)
        supported["moe_route"] = count_fits
        supported["moe_experts"] = count_fits and limits.supports_widths(experts.inner, config.hidden)
    return {op for op, is_supported in supported.items() if not is_supported}


def _alternatives(deployment: Deployment) -> Iterator[tuple[str, Deployment]]:
    """Yields other deployments, each with its changes in words. Those with the fewest changes come first."""
    changes = _possible_changes(deployment)
    for count in range(1, _MAX_SUGGESTED_CHANGES + 1):
        for chosen in itertools.combinations(changes, count):
            values = {change.field: change.value for change in chosen}
            if len(values) < count:  # Two of them change the same setting.
                continue
            # The expert-parallel size is derived from the tensor-parallel size. So another tensor-parallel
            # size is suggested only where expert parallelism is off.
            keeps_expert_parallel = deployment.expert_parallel > 1 and "expert_parallel" not in values
            if keeps_expert_parallel and "tensor_parallel" in values:
                continue
            words = " and ".join(change.words for change in chosen)
            yield words, replace(deployment, **values)


def _possible_changes(deployment: Deployment) -> list[_Change]:
    changes = [
        _Change("with --dtype bfloat16", "dtype", "bfloat16"),
        _Change("without --enable-expert-parallel", "expert_parallel", 1),
    ]
    ranks = deployment.tensor_parallel
    other_sizes = _SUGGESTED_TENSOR_PARALLEL_SIZES - {ranks}
    for size in sorted(other_sizes, key=lambda size: abs(size - ranks)):
        changes.append(_Change(f"with --tensor-parallel-size {size}", "tensor_parallel", size))
    changes.append(_Change("without --quantization", "quantized", False))
    changes.append(_Change("without FASTDEPLOY_VL_KERNELS", "fastdeploy_only", False))
    return changes


def _choose(config: DecoderConfig, deployment: Deployment, working: Container[str]) -> Choice:
    if deployment.dtype not in ("bfloat16", "float16"):
        raise InputError(f"neither FastDeploy's kernels nor ours are compiled for {deployment.dtype}")
    if deployment.expert_parallel > 1 and not config.mixture:
        raise InputError("this model has no experts to spread over ranks")
    if deployment.native:
        _check_native(config, deployment)
        return Choice(own_attention=False, own_experts=False, capturable=True)
    _check_divisible(config, deployment.tensor_parallel)

    attention_has_kernels = all(op in working for op in _attention_ops(config))
    experts_have_kernels = "moe_route" in working and "moe_experts" in working
    own_attention = _use_own_attention(config, deployment, has_kernels=attention_has_kernels)
    own_experts = _use_own_experts(config, deployment, has_kernels=experts_have_kernels)

    reference_attention = own_attention and not attention_has_kernels
    reference_experts = own_experts and not experts_have_kernels
    return Choice(own_attention, own_experts, capturable=not (reference_attention or reference_experts))


def _attention_ops(config: DecoderConfig) -> list[str]:
    shape = config.attention
    if not isinstance(shape, LatentHeads):
        return ["rope_cache", "paged_attention"]
    ops = ["mla_rope_cache", "mla_attention"]
    if shape.query_rank:
        ops.append("add_norm")
    return ops


def _use_own_attention(config: DecoderConfig, deployment: Deployment, *, has_kernels: bool) -> bool:
    """Prefers our kernels for MLA, and FastDeploy's for other attention."""
    shape = config.attention
    if isinstance(shape, LatentHeads):
        obstacle = _latent_obstacle(config, shape, deployment)
        prefer_own = has_kernels
    else:
        obstacle = _attention_obstacle(shape, deployment)
        prefer_own = False
    requirement = None
    if deployment.shares_cache:
        requirement = "a quantized or disaggregated cache needs them"
    return _use_own("attention", deployment, obstacle, requirement, prefer_own=prefer_own)


def _use_own_experts(config: DecoderConfig, deployment: Deployment, *, has_kernels: bool) -> bool:
    """Prefers our kernels, which run only 16-bit experts on one GPU."""
    if not config.mixture:
        return False
    obstacle = _experts_obstacle(config.mixture.experts, deployment)
    if obstacle is None:
        obstacle = _deep_ep_obstacle(config, deployment)
    requirement = None
    if deployment.tensor_parallel > 1 or deployment.expert_parallel > 1 or deployment.quantized:
        requirement = "parallel or quantized experts need them"
    return _use_own("experts", deployment, obstacle, requirement, prefer_own=has_kernels)


def _use_own(
    part: str, deployment: Deployment, obstacle: str | None, requirement: str | None, *, prefer_own: bool
) -> bool:
    """Tells whether our kernels run this part, and raises if neither side's can.

    `obstacle` says why FastDeploy's kernels would be wrong, and `requirement` why only they can be used.
    """
    if deployment.fastdeploy_only:
        requirement = "FASTDEPLOY_VL_KERNELS=fastdeploy asks for them"
    if obstacle and requirement:
        raise InputError(
            f"FastDeploy's kernels cannot run this model's {part}, yet {requirement}: {obstacle}"
        )
    if requirement:
        return False
    return prefer_own or obstacle is not None


def _attention_obstacle(shape: Heads, deployment: Deployment) -> str | None:
    """Says why FastDeploy's attention cannot run this model, or returns None if it can."""
    query_heads = shape.heads // deployment.tensor_parallel
    kv_heads = max(shape.kv_heads // deployment.tensor_parallel, 1)
    ratio = query_heads // kv_heads
    if shape.head_dim not in _HEAD_SIZES or ratio not in QUERY_RATIOS:
        return f"they are not compiled for {ratio} query heads per key head, of size {shape.head_dim}"
    return None


def _latent_obstacle(config: DecoderConfig, shape: LatentHeads, deployment: Deployment) -> str | None:
    """Says why FastDeploy's MLA cannot run this model, or returns None if it can."""
    if deployment.splits_prompts:
        return (
            "their MLA prefill ignores the cache, "
            "so set FD_DISABLE_CHUNKED_PREFILL=1 and --no-enable-prefix-caching"
        )
    heads = shape.heads // deployment.tensor_parallel
    if heads not in _LATENT_HEADS:
        return f"their MLA decode takes 8 or 16 heads on a GPU, not {heads}"
    sizes_fit = shape.rank == _LATENT_RANK and shape.rope_dim == _LATENT_ROPE_DIM
    if not sizes_fit or config.rope.stretch != 1 or config.qkv_bias:
        return "their MLA takes rank 512 and 64 rotary entries, without RoPE scaling or biases"
    return None


def _experts_obstacle(experts: Experts, deployment: Deployment) -> str | None:
    """Says why FastDeploy's fused MoE cannot run these experts, or returns None if it can."""
    if deployment.dtype != "bfloat16":
        return "they sum the experts' outputs only in bfloat16"

    routing = experts.routing
    limits_groups = routing.top_groups < routing.groups
    is_plain_softmax = not (routing.sigmoid or experts.corrected or limits_groups)
    # This is DeepSeek-V3's routing, which adds a learned bias to the scores when it picks the experts.
    is_noaux_tc = routing.sigmoid and experts.corrected
    if not (is_plain_softmax or is_noaux_tc):
        return "they route only by a plain softmax, or by noaux_tc with a sigmoid"

    if experts.count % deployment.expert_parallel:
        return f"{experts.count} experts do not divide among {deployment.expert_parallel} ranks"
    per_rank = experts.count // deployment.expert_parallel
    if deployment.expert_parallel > 1 and per_rank not in _EXPERTS_PER_RANK:
        return f"their dispatch is not compiled for {per_rank} experts on a rank"

    # Under expert parallelism each rank has whole experts.
    ranks = 1 if deployment.expert_parallel > 1 else deployment.tensor_parallel
    unit = QUANTIZED_MULTIPLE if deployment.quantized else _EXPERT_WIDTH_MULTIPLE
    if experts.inner % (ranks * unit):
        return f"{ranks} rank(s) cannot cut the experts' width of {experts.inner} into multiples of {unit}"
    return None


def _deep_ep_obstacle(config: DecoderConfig, deployment: Deployment) -> str | None:
    """Says why DeepEP cannot serve this deployment, or returns None if it can or is not needed."""
    ranks = deployment.expert_parallel
    if ranks == 1:
        return None
    if config.hidden not in _DEEP_EP_HIDDEN_SIZES or ranks not in _DEEP_EP_RANKS:
        return f"DeepEP is not compiled for a hidden size of {config.hidden} on {ranks} ranks"
    if deployment.architecture and deployment.architecture < _DEEP_EP_MIN_ARCHITECTURE:
        return f"DeepEP needs sm_90, and this GPU is sm_{deployment.architecture}"
    max_sequences = _DEEP_EP_MAX_TOKENS * deployment.tensor_parallel
    if deployment.sequences > max_sequences:
        return f"DeepEP has room for a --max-num-seqs of {max_sequences}"
    return None


def _check_native(config: DecoderConfig, deployment: Deployment) -> None:
    """Rejects the settings that FastDeploy's own PaddleOCR-VL does not support."""
    if deployment.dtype != "bfloat16" or deployment.tensor_parallel > 1:
        raise InputError("PaddleOCR-VL is served in bfloat16, and each copy of it on one GPU")
    if deployment.quantized and (config.hidden % QUANTIZED_MULTIPLE or config.inner % QUANTIZED_MULTIPLE):
        raise InputError(f"quantization needs widths that are multiples of {QUANTIZED_MULTIPLE}")


def _check_divisible(config: DecoderConfig, ranks: int) -> None:
    """Rejects sizes that do not divide among the ranks. FastDeploy would silently round some down."""
    shape = config.attention
    sizes = {
        "attention heads": shape.heads,
        "MLP columns": config.inner,
        "vocabulary rows": config.vocab_size,
    }
    if isinstance(shape, Heads) and ranks % shape.kv_heads:
        sizes["key heads"] = shape.kv_heads
    if config.mixture:
        sizes["columns of shared experts"] = config.mixture.shared_inner
    for name, size in sizes.items():
        if size % ranks:
            raise InputError(f"--tensor-parallel-size {ranks} does not divide this model's {size} {name}")
