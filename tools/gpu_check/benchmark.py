"""Times each kernel in bfloat16 beside its peer, and says which bars it meets."""

from collections.abc import Callable, Iterator
from itertools import product
from types import SimpleNamespace as Fields
from typing import NamedTuple

import torch

from tools.gpu_check import peers
from tools.gpu_check.cases import BITS, DECODERS, LATENT_HEADS, LAYERS, MIXTURES, TOWERS, Case
from tools.gpu_check.inputs import Batch, Inputs, Routing
from tools.gpu_check.launch import Kernels, Launch, LaunchError
from tools.gpu_check.timer import Timer

_DECODE_BAR, _ATTENTION_BAR, _MOE_BAR = 0.75, 1.0, 1.2  # the peer's time over ours, set for an H100
_LINEAR_BAR = 0.7  # in prefill, where expanding the weights is extra work and saves nothing
_DECODE, _PREFILL = Batch([(4095, 1)] * 64), Batch([(0, 4096)] * 2)
_PEER_TOLERANCE = 0.05  # it only has to show that both do the same work
# The bytes that an op must move at least, where its peer is a copy of as many.
_TRAFFIC: dict[str, Callable[[Fields], int]] = {
    "linear": lambda op: op.weight.data.nbytes + op.x.nbytes + op.out.nbytes,
    "norm": lambda op: 4 * op.x.nbytes,
    "rotate_qk": lambda op: 4 * op.qkv.nbytes // 3 + op.cos_sin.nbytes,
    "rope_cache": lambda op: 2 * op.qkv.nbytes + op.cos_sin.nbytes,
    "mla_rope_cache": lambda op: 2 * (op.query.nbytes + op.latent.nbytes) + op.cos_sin.nbytes,
    "paged_attention": lambda op: 2 * (op.key_cache.nbytes + op.query.nbytes),
    "mla_attention": lambda op: op.cache.nbytes + op.query.nbytes + op.out.nbytes,
}


class Race(NamedTuple):
    case: Case
    peer: Callable[[Fields], peers.Peer] | None = None  # else a copy
    bar: float | None = None


def benchmark(kernels: Kernels, seed: int) -> bool:
    """Whether every race could be run, with both sides agreeing. A missed bar is only reported."""
    timer = Timer()
    bandwidth = timer.copy_bandwidth()
    print(f"{torch.cuda.get_device_name()}: copies at {bandwidth / 1e9:.0f} GB/s, read plus written")
    print(f"{'op':<17}{'case':<38}{'ours, us':>9}  {'peer':<16}{'us':>9}{'peer/ours':>10}  bar")
    complete, met = True, []
    for race in _races():
        print(f"{race.case.op:<17}{race.case.label:<38}", end="", flush=True)
        try:
            ours, theirs = _run(kernels, race, timer, bandwidth, seed)
        except (LaunchError, RuntimeError) as error:
            print(f"FAILED: {str(error).strip().splitlines()[0]}")
            complete = False
            continue
        verdict = ""
        if race.bar:
            met.append(theirs / ours >= race.bar)
            verdict = f"  {race.bar:.2f} {'met' if met[-1] else 'MISSED'}"
        peer = race.peer.__name__ if race.peer else "copy"
        print(f"{ours * 1e6:>9.1f}  {peer:<16}{theirs * 1e6:>9.1f}{theirs / ours:>10.2f}{verdict}")
    print(f"{sum(met)} of {len(met)} bars met; they are set for an H100", flush=True)
    return complete


def _run(kernels: Kernels, race: Race, timer: Timer, bandwidth: float, seed: int) -> tuple[float, float]:
    op = race.case.op
    fields = getattr(Inputs(kernels.device, torch.bfloat16, seed), op)(*race.case.sizes)
    launch = Launch(kernels, op, fields)
    ours = timer.seconds(launch)
    if race.peer is None:
        return ours, _TRAFFIC[op](fields) / bandwidth
    peer = race.peer(fields)
    result = launch.tensors["weights" if op == "moe_route" else "out"].float().flatten()
    error = float((peer().float().flatten() - result).norm() / result.norm())
    if not error <= _PEER_TOLERANCE:
        raise RuntimeError(f"the peer's result differs by {error:.3g}")
    # On other GPUs torch's grouped product reads its offsets on the host, which no graph can hold.
    graphed = op != "moe_experts" or torch.cuda.get_device_capability()[0] in (9, 10)
    return ours, timer.seconds(peer, graphed=graphed)


def _races() -> Iterator[Race]:
    yield Race(Case("norm", "RMSNorm 8192 x 2048, residual", (8192, 2048, False, True)))
    yield Race(Case("rotate_qk", "dots.ocr, 8192", (8192, *TOWERS["dots.ocr"])))
    yield Race(Case("rope_cache", "dots.ocr, 2 x 4096", (_PREFILL, *DECODERS["dots.ocr"])))
    yield Race(Case("mla_rope_cache", "VL2, 2 x 4096", (_PREFILL, LATENT_HEADS["VL2"])))
    for (name, tower), (count, length) in product(TOWERS.items(), ((10, 729), (2, 4096))):
        case = Case("varlen_attention", f"{name}, {count} x {length}", ([length] * count, *tower))
        yield Race(case, peers.flash_tower, _ATTENTION_BAR)
    for name, decoder in DECODERS.items():
        case = Case("paged_attention", f"{name}, prefill 2 x 4096", (_PREFILL, *decoder))
        yield Race(case, peers.flash_prefill, _ATTENTION_BAR)
    for name, decoder in DECODERS.items():
        yield Race(Case("paged_attention", f"{name}, decode 64 x 4096", (_DECODE, *decoder)), bar=_DECODE_BAR)
    for name, heads in LATENT_HEADS.items():
        yield Race(Case("mla_attention", f"{name}, decode 64 x 4096", (_DECODE, heads)), bar=_DECODE_BAR)
        case = Case("mla_attention", f"{name}, prefill 2048 on 2048", (Batch([(2048, 2048)]), heads))
        yield Race(case, peers.latent_prefill)
    for tokens in (1, 4096):
        yield Race(Case("moe_route", f"greedy, {tokens} x 64", (tokens, 64, Routing())), peers.greedy_route)
    for (name, mixture), tokens in product(MIXTURES.items(), (1, 64, 4096)):
        case = Case("moe_experts", f"{name}, {tokens} tokens", (tokens, *mixture, 0.0))
        yield Race(case, peers.grouped_experts, _MOE_BAR)
        for bits in BITS:
            case = Case(
                "moe_experts", f"{name}, {tokens} tokens, {bits} bits", (tokens, *mixture, 0.0, 6, bits)
            )
            yield Race(case, peers.grouped_experts, _MOE_BAR if tokens <= 64 else None)
    for (name, layer), bits, rows in product(LAYERS.items(), BITS, (1, 16, 4096)):
        sizes = rows, *layer, bits, "SILU" if layer[2] else "IDENTITY", False
        case = Case("linear", f"{name}, {rows} rows, {bits} bits", sizes)
        yield Race(case, peers.bfloat16_linear, _LINEAR_BAR if rows > 16 else None)
        if rows <= 16:  # a smaller layer takes little longer than its launch
            yield Race(case, bar=_DECODE_BAR if name.endswith("head") else None)
