"""Whose kernels run each part of the decoder. It refuses what nobody's get right. Imports no FastDeploy."""

import itertools
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any

from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.layers.kit import Experts, Heads, LatentHeads
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.models.flat_config import QUERY_RATIOS
from fastdeploy_vl.ops import limits

# What FastDeploy's kernels are compiled for.
_HEAD_SIZES = (64, 128)
_LATENT_HEADS = (8, 16)
_EXPERTS_PER_RANK = (2, 3, 5, 6, 7, 8, 9, 10, 16, 17, 20, 32, 48, 64, 128, 160)
# The same for DeepEP, which carries tokens between ranks under expert parallelism.
_EXCHANGED_HIDDEN_SIZES = (1536, 2048, 4096, 5120, 6144, 7168, 8192)
_EXCHANGING_RANKS = (2, 4, 8, 16, 24, 32, 64)
_EXCHANGED_TOKENS = 128  # from one rank in a decode step

QUANTIZED_MULTIPLE = 64  # of a quantized matrix's sizes on one rank


@dataclass(frozen=True)
class Deployment:
    """The part of FastDeploy's configuration that decides."""

    dtype: str = "bfloat16"
    architecture: int | None = None  # 90 for sm_90; None before a worker has seen its GPU
    tensor_parallel: int = 1
    expert_parallel: int = 1
    sequences: int = 1
    quantized: bool = False
    splits_prompts: bool = True  # chunked prefill or prefix caching is on
    shares_cache: bool = False  # it is quantized, or sent from a prefill instance to a decode instance
    fastdeploy_only: bool = False
    native: bool = False  # the whole model is FastDeploy's


@dataclass(frozen=True)
class Choice:
    own_attention: bool
    own_experts: bool
    capturable: bool  # false if a reference runs in the decoder: references wait for the device


def choose(config: DecoderConfig, deployment: Deployment, working: Container[str]) -> Choice:
    """`working` holds our ops that have a kernel on this device for this model.

    A refusal names the nearest settings that are not refused.
    """
    try:
        return _choose(config, deployment, working)
    except InputError as refusal:
        for settings, changes in _alternatives(deployment):
            try:
                _choose(config, replace(deployment, **changes), working)
            except InputError:
                continue
            raise InputError(f"{refusal}. It works {settings}") from None
        raise


def _alternatives(deployment: Deployment) -> Iterator[tuple[str, dict[str, Any]]]:
    """In words and as changes of the deployment, the fewest first."""
    ranks, spread = deployment.tensor_parallel, deployment.expert_parallel > 1
    sizes = sorted({1, 2, 4, 8} - {ranks}, key=lambda size: abs(size - ranks))
    steps: list[tuple[str, dict[str, Any]]] = [
        ("with --dtype bfloat16", {"dtype": "bfloat16"}),
        ("without --enable-expert-parallel", {"expert_parallel": 1}),
        *((f"with --tensor-parallel-size {size}", {"tensor_parallel": size}) for size in sizes),
        ("without --quantization", {"quantized": False}),
        ("without FASTDEPLOY_VL_KERNELS", {"fastdeploy_only": False}),
    ]
    for count in range(1, 5):
        for chosen in itertools.combinations(steps, count):
            changes = {name: value for _, step in chosen for name, value in step.items()}
            # The ranks of experts follow those of tensors, so that size changes only without them.
            if len(changes) == count and not (
                spread and "tensor_parallel" in changes and "expert_parallel" not in changes
            ):
                yield " and ".join(words for words, _ in chosen), changes


def _choose(config: DecoderConfig, deployment: Deployment, working: Container[str]) -> Choice:
    if deployment.dtype not in ("bfloat16", "float16"):
        raise InputError(f"neither FastDeploy's kernels nor ours are compiled for {deployment.dtype}")
    if deployment.expert_parallel > 1 and not config.mixture:
        raise InputError("this model has no experts to spread over ranks")
    if deployment.native:
        _check_native(config, deployment)
        return Choice(own_attention=False, own_experts=False, capturable=True)
    _check_division(config, deployment.tensor_parallel)
    shape = config.attention
    if isinstance(shape, LatentHeads):
        ops = ["mla_rope_cache", "mla_attention", *["add_norm"] * bool(shape.query_rank)]
        obstacle = _latent_obstacle(config, shape, deployment)
    else:
        ops, obstacle = ["rope_cache", "paged_attention"], _attention_obstacle(shape, deployment)
    attention_works = all(op in working for op in ops)
    barred = "a quantized or disaggregated cache needs them" if deployment.shares_cache else None
    preferred = attention_works and isinstance(shape, LatentHeads)
    own_attention = _use_own("attention", deployment, obstacle, barred, preferred=preferred)

    own_experts, experts_work = False, "moe_route" in working and "moe_experts" in working
    if config.mixture:
        spread = deployment.tensor_parallel > 1 or deployment.expert_parallel > 1 or deployment.quantized
        barred = "parallel or quantized experts need them" if spread else None
        obstacle = _experts_obstacle(config.mixture.experts, deployment) or _exchange_obstacle(
            config, deployment
        )
        own_experts = _use_own("experts", deployment, obstacle, barred, preferred=experts_work)
    capturable = (attention_works or not own_attention) and (experts_work or not own_experts)
    return Choice(own_attention, own_experts, capturable)


def declined_ops(config: DecoderConfig) -> set[str]:
    """Of the ops that `choose` asks about, those whose CUDA kernels do not take this model's sizes."""
    shape = config.attention
    if isinstance(shape, LatentHeads):
        takes = {
            "add_norm": limits.norm(shape.query_rank or 0),
            "mla_rope_cache": all(size % 2 == 0 for size in (shape.rank, shape.nope_dim, shape.rope_dim)),
            "mla_attention": limits.latent(shape.rank, shape.rope_dim),
        }
    else:
        takes = {
            "rope_cache": limits.rotation(shape.head_dim),
            "paged_attention": limits.head(shape.head_dim),
        }
    if config.mixture:
        experts = config.mixture.experts
        takes["moe_route"] = limits.experts(experts.count)
        takes["moe_experts"] = limits.experts(experts.count) and limits.widths(experts.inner, config.hidden)
    return {op for op, taken in takes.items() if not taken}


def _use_own(
    part: str, deployment: Deployment, obstacle: str | None, barred: str | None, *, preferred: bool
) -> bool:
    """`obstacle` is why FastDeploy's kernels would be wrong, and `barred` why ours cannot be used."""
    if deployment.fastdeploy_only:
        barred = "FASTDEPLOY_VL_KERNELS=fastdeploy asks for them"
    if obstacle and barred:
        raise InputError(f"FastDeploy's kernels cannot run this model's {part}, yet {barred}: {obstacle}")
    return not barred and (preferred or obstacle is not None)


def _attention_obstacle(shape: Heads, deployment: Deployment) -> str | None:
    ranks = deployment.tensor_parallel
    ratio = shape.heads // ranks // max(shape.kv_heads // ranks, 1)
    if shape.head_dim not in _HEAD_SIZES or ratio not in QUERY_RATIOS:
        return f"they are not compiled for {ratio} query heads per key head, of size {shape.head_dim}"
    return None


def _latent_obstacle(config: DecoderConfig, shape: LatentHeads, deployment: Deployment) -> str | None:
    if deployment.splits_prompts:
        return (
            "their MLA prefill ignores the cache, "
            "so set FD_DISABLE_CHUNKED_PREFILL=1 and --no-enable-prefix-caching"
        )
    if (heads := shape.heads // deployment.tensor_parallel) not in _LATENT_HEADS:
        return f"their MLA decode takes 8 or 16 heads on a GPU, not {heads}"
    if (shape.rank, shape.rope_dim, config.rope.stretch, config.qkv_bias) != (512, 64, 1, False):
        return "their MLA takes rank 512 and 64 rotary entries, without RoPE scaling or biases"
    return None


def _experts_obstacle(experts: Experts, deployment: Deployment) -> str | None:
    routing, ranks = experts.routing, 1 if deployment.expert_parallel > 1 else deployment.tensor_parallel
    if deployment.dtype != "bfloat16":
        return "they sum the experts' outputs only in bfloat16"
    if routing.sigmoid != experts.corrected or (
        routing.top_groups < routing.groups and not experts.corrected
    ):
        return "they route only by a plain softmax, or by noaux_tc with a sigmoid"
    if experts.count % deployment.expert_parallel:
        return f"{experts.count} experts do not divide among {deployment.expert_parallel} ranks"
    each = experts.count // deployment.expert_parallel
    if deployment.expert_parallel > 1 and each not in _EXPERTS_PER_RANK:
        return f"their dispatch is not compiled for {each} experts on a rank"
    unit = QUANTIZED_MULTIPLE if deployment.quantized else 8
    if experts.inner % (ranks * unit):
        return f"{ranks} rank(s) cannot cut the experts' width of {experts.inner} into multiples of {unit}"
    return None


def _exchange_obstacle(config: DecoderConfig, deployment: Deployment) -> str | None:
    if (ranks := deployment.expert_parallel) == 1:
        return None
    if config.hidden not in _EXCHANGED_HIDDEN_SIZES or ranks not in _EXCHANGING_RANKS:
        return f"DeepEP is not compiled for a hidden size of {config.hidden} on {ranks} ranks"
    if deployment.architecture and deployment.architecture < 90:
        return f"DeepEP needs sm_90, and this GPU is sm_{deployment.architecture}"
    if deployment.sequences > (most := _EXCHANGED_TOKENS * deployment.tensor_parallel):
        return f"DeepEP has room for a --max-num-seqs of {most}"
    return None


def _check_native(config: DecoderConfig, deployment: Deployment) -> None:
    if deployment.dtype != "bfloat16" or deployment.tensor_parallel > 1:
        raise InputError("PaddleOCR-VL is served in bfloat16, and each copy of it on one GPU")
    if deployment.quantized and (config.hidden % QUANTIZED_MULTIPLE or config.inner % QUANTIZED_MULTIPLE):
        raise InputError(f"quantization needs widths that are multiples of {QUANTIZED_MULTIPLE}")


def _check_division(config: DecoderConfig, ranks: int) -> None:
    """FastDeploy would round some of these down without a word."""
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
