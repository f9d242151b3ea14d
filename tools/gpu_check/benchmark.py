"""Times each kernel in bfloat16 beside the fastest of its peers."""

import functools
from collections.abc import Callable, Iterator
from itertools import product
from types import SimpleNamespace as Fields
from typing import Any, NamedTuple

import torch

from tools.gpu_check import peers
from tools.gpu_check.cases import (
    BITS,
    DECODERS,
    LATENT_HEADS,
    LAYERS,
    MIXTURES,
    RULES,
    SHARED_KEYS,
    TOWERS,
    Case,
)
from tools.gpu_check.inputs import Batch, Inputs, Routing
from tools.gpu_check.launch import Kernels, Launch
from tools.gpu_check.run import Checks, Outcome, Run
from tools.gpu_check.timer import timer_for

_BARS = {  # the peer's time over ours, set for an H100
    "decode attention": 0.85,
    "products of a few rows": 0.85,
    "prefill attention": 1.0,
    "tower attention": 1.0,
    "experts": 1.5,
    "quantized prefill": 0.7,  # expanding the weights is extra work there, and saves nothing
}
_PEER_TOLERANCE = 0.05  # it only has to show that both do the same work
_RESULTS = {"moe_route": "weights", "sample": "ids"}  # of the other ops it is `out`
# The bytes that an op must move at least, where its peer is a copy of as many.
_TRAFFIC: dict[str, Callable[[Fields], int]] = {
    "linear": lambda op: op.weight.data.nbytes + op.x.nbytes + op.out.nbytes,
    "embed": lambda op: 2 * op.out.nbytes,
    "sample": lambda op: op.logits.nbytes,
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
    target: str = ""


def checks(run: Run) -> Checks:
    races = _races(run.emulated)
    return {
        f"{race.case.op}, {race.case.label}{'' if race.peer else ', against a copy'}": functools.partial(
            _time, run, race
        )
        for race in races
    }


def _time(run: Run, race: Race) -> Outcome:
    """A missed bar is no fault, but a peer that disagrees is, and so is having none that runs."""
    op, timer = race.case.op, timer_for(run.device)
    fields = getattr(Inputs(run.device, torch.bfloat16, run.seed), op)(*race.case.sizes)
    launch = Launch(Kernels(run.library, run.device), op, fields)
    ours, refusals = timer.seconds(launch), {}
    times = {} if race.peer else {"copy": _TRAFFIC[op](fields) / timer.copy_bandwidth}
    for name, peer in (race.peer(fields) if race.peer else {}).items():
        try:
            theirs = peer().float().flatten()
        except RuntimeError as refusal:  # a backend that does not take these sizes
            refusals[name] = str(refusal).strip().partition("\n")[0]
            continue
        result = launch.tensors[_RESULTS.get(op, "out")].float().flatten()
        if not (error := float((theirs - result).norm() / result.norm())) <= _PEER_TOLERANCE:
            return Outcome(f"the result of {name} differs by {error:.3g}")
        times[name] = timer.seconds(peer, graphed=op != "moe_experts" or timer.graphs_grouped_products)
    if not times:
        return Outcome(f"no peer ran: {refusals}")
    figures: dict[str, Any] = {
        "seconds": ours,
        "peers": times,
        "refusals": refusals,
        "ratio": min(times.values()) / ours,
    }
    return Outcome("", figures | ({"target": race.target, "bar": _BARS[race.target]} if race.target else {}))


def _races(small: bool) -> Iterator[Race]:
    """The emulator gets the first of each table of sizes, and a fraction of every length."""

    def some(table: dict[str, Any]) -> list[tuple[str, Any]]:
        return list(table.items())[: 1 if small else None]

    def cut(size: int) -> int:
        return max(size // 256, 2) if small and size > 1 else size

    def narrowed(*widths: int) -> list[int]:
        return [width // 128 * 8 if small else width for width in widths]

    sizes: tuple[Any, ...]
    prefill, context = Batch([(0, cut(4096))] * 2), cut(4096) - 1
    for (name, decoder), count in product(some(DECODERS), (1, 8, 64)):
        batch = Batch([(context, 1)] * cut(count))
        yield Race(
            Case("paged_attention", f"{name}, decode {count} x 4096", (batch, *decoder)),
            None,
            "decode attention",
        )
    for (name, heads), count in product(some(LATENT_HEADS), (1, 8, 64)):
        batch = Batch([(context, 1)] * cut(count))
        yield Race(
            Case("mla_attention", f"{name}, decode {count} x 4096", (batch, heads)), None, "decode attention"
        )
    for (name, tower), (count, length) in product(
        some(TOWERS), ((10, 729), (2, 4096), (1, 10_000), (1, 20_000))
    ):
        case = Case("varlen_attention", f"{name}, {count} x {length}", ([cut(length)] * cut(count), *tower))
        yield Race(case, peers.tower, "tower attention")
    for name, decoder in some(DECODERS):
        yield Race(
            Case("paged_attention", f"{name}, prefill 2 x 4096", (prefill, *decoder)),
            peers.prefill,
            "prefill attention",
        )
    for (name, sizes), (count, length) in zip(
        SHARED_KEYS.items(), ((2, 4096), (1, 4096), (25, 196)), strict=True
    ):
        case = Case(
            "shared_key_attention", f"{name}, {count} x {length}", ([(0, cut(length))] * cut(count), *sizes)
        )
        yield Race(case, peers.shared_keys, "prefill attention" if sizes[-1] else "tower attention")
    for (name, (experts, *widths)), tokens, bits in product(some(MIXTURES), (1, 64, 4096), (None, *BITS)):
        sizes = cut(tokens), experts, *narrowed(*widths), 0.0, 6, bits
        case = Case("moe_experts", f"{name}, {tokens} tokens, {bits or 16} bits", sizes)
        yield Race(case, peers.grouped_experts, "experts" if tokens <= 64 or not bits else "")
    for (name, layer), bits, rows in product(some(LAYERS), (None, *BITS), (1, 16, 4096)):
        sizes = cut(rows), *layer, bits, "SILU" if layer[2] else "IDENTITY", False
        case = Case("linear", f"{name}, {rows} rows, {bits or 16} bits", sizes)
        yield Race(case, peers.bfloat16_linear, "quantized prefill" if rows > 16 and bits else "")
        if rows <= 16:
            yield Race(case, None, "products of a few rows")
    for rows in (1, 64):
        yield Race(
            Case("sample", f"greedy, {rows} rows", (cut(rows), cut(129280), RULES["greedy"])),
            peers.greedy_sample,
        )
        yield Race(
            Case("sample", f"every filter, {rows} rows", (cut(rows), cut(129280), RULES["every filter"]))
        )
    for tokens in (1, 4096):
        yield Race(
            Case("moe_route", f"greedy, {tokens} x 64", (cut(tokens), 64, Routing())), peers.greedy_route
        )
    yield Race(Case("embed", "8192 x 1280", (cut(8192), cut(129280), 1280)))
    yield Race(Case("norm", "RMSNorm 8192 x 2048, residual", (cut(8192), 2048, False, True)))
    yield Race(Case("rotate_qk", "dots.ocr, 8192", (cut(8192), *TOWERS["dots.ocr"])))
    yield Race(Case("rope_cache", "dots.ocr, 2 x 4096", (prefill, *DECODERS["dots.ocr"])))
    yield Race(Case("mla_rope_cache", "VL2, 2 x 4096", (prefill, LATENT_HEADS["VL2"])))
