"""Implements the part `time`, which times each kernel in bfloat16 beside the fastest of its peers."""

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
    VOCABULARY,
    Case,
    activation_of,
    linear_case,
)
from tools.gpu_check.inputs import Batch, Inputs, Routing
from tools.gpu_check.launch import Kernels, Launch
from tools.gpu_check.run import Checks, Outcome, Run
from tools.gpu_check.timer import timer_for

# Each target's bar is the peer's time over ours that it should reach. They are set for an H100.
_BARS = {
    "decode attention": 0.85,
    "products of a few rows": 0.85,
    "prefill attention": 1.0,
    "tower attention": 1.0,
    "experts": 1.5,
    "quantized prefill": 0.7,  # Dequantizing the weights is extra work there, and saves nothing.
}
_PEER_TOLERANCE = 0.05  # This relative error only has to show that both do the same work.
_RESULTS = {"moe_route": "weights", "sample": "ids"}  # The result of every other op is `out`.
# These are the bytes that an op must move. An op without a peer is compared with a copy of as many.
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
_CONTEXT = 4096  # tokens
_DECODE_BATCHES = 1, 8, 64  # sequences
_MAX_FEW_ROWS = 16  # A product of up to this many rows is bound by memory, and is also compared with a copy.
_MAX_DECODE_TOKENS = 64  # Quantized experts have a target only up to this many tokens.


class Race(NamedTuple):
    """A case to time, what it is compared with, and the target that it counts towards."""

    case: Case
    peer: Callable[[Fields], peers.Peer] | None = None  # Without one, the case is compared with a copy.
    target: str = ""

    @property
    def name(self) -> str:
        name = f"{self.case.op}, {self.case.label}"
        return name if self.peer else f"{name}, against a copy"


def checks(run: Run) -> Checks:
    return {race.name: functools.partial(_time, run, race) for race in _Races(small=run.emulated)}


def _time(run: Run, race: Race) -> Outcome:
    """Times one race. It fails if a peer disagrees or none runs, but not if it misses its bar."""
    op = race.case.op
    timer = timer_for(run.device)
    inputs = Inputs(run.device, torch.bfloat16, run.seed)
    fields = getattr(inputs, op)(*race.case.sizes)
    launch = Launch(Kernels(run.library, run.device), op, fields)
    ours = timer.seconds(launch)

    times = {}
    refusals = {}
    if race.peer:
        graphed = op != "moe_experts" or timer.graphs_grouped_products
        for name, peer in race.peer(fields).items():
            try:
                theirs = peer().float().flatten()
            except RuntimeError as refusal:  # The backend does not take these sizes.
                refusals[name] = str(refusal).strip().partition("\n")[0]
                continue
            result = launch.tensors[_RESULTS.get(op, "out")].float().flatten()
            error = float((theirs - result).norm() / result.norm())
            if not error <= _PEER_TOLERANCE:  # NaN fails too.
                return Outcome(f"the result of {name} differs by {error:.3g}")
            times[name] = timer.seconds(peer, graphed=graphed)
    else:
        times["copy"] = _TRAFFIC[op](fields) / timer.copy_bandwidth
    if not times:
        return Outcome(f"no peer ran: {refusals}")

    figures: dict[str, Any] = {
        "seconds": ours,
        "peers": times,
        "refusals": refusals,
        "ratio": min(times.values()) / ours,
    }
    if race.target:
        figures["target"] = race.target
        figures["bar"] = _BARS[race.target]
    return Outcome("", figures)


class _Races:
    """Lists the races. The emulator's are `small`: each table's first model, at reduced lengths."""

    def __init__(self, *, small: bool) -> None:
        self._small = small
        self._prefill = Batch([(0, self._length(_CONTEXT))] * 2)

    def __iter__(self) -> Iterator[Race]:
        yield from self._decode_attention()
        yield from self._flash_attention()
        yield from self._experts()
        yield from self._linear()
        yield from self._sampling_and_routing()
        yield from self._single_passes()

    def _models(self, table: dict[str, Any]) -> list[tuple[str, Any]]:
        models = list(table.items())
        return models[:1] if self._small else models

    def _length(self, size: int) -> int:
        if self._small and size > 1:
            return max(size // 256, 2)
        return size

    def _width(self, width: int) -> int:
        """Returns a width that stays a multiple of 8 when it is made small."""
        return width // 128 * 8 if self._small else width

    def _decode_batch(self, count: int) -> Batch:
        cached = self._length(_CONTEXT) - 1
        return Batch([(cached, 1)] * self._length(count))

    def _decode_attention(self) -> Iterator[Race]:
        for (name, decoder), count in product(self._models(DECODERS), _DECODE_BATCHES):
            label = f"{name}, decode {count} x {_CONTEXT}"
            case = Case("paged_attention", label, (self._decode_batch(count), *decoder))
            yield Race(case, target="decode attention")
        for (name, heads), count in product(self._models(LATENT_HEADS), _DECODE_BATCHES):
            label = f"{name}, decode {count} x {_CONTEXT}"
            case = Case("mla_attention", label, (self._decode_batch(count), heads))
            yield Race(case, target="decode attention")

    def _flash_attention(self) -> Iterator[Race]:
        images = (10, 729), (2, 4096), (1, 10_000), (1, 20_000)  # count, patches
        for (name, tower), (count, length) in product(self._models(TOWERS), images):
            lengths = [self._length(length)] * self._length(count)
            case = Case("varlen_attention", f"{name}, {count} x {length}", (lengths, *tower))
            yield Race(case, peers.tower, "tower attention")

        for name, decoder in self._models(DECODERS):
            case = Case("paged_attention", f"{name}, prefill 2 x {_CONTEXT}", (self._prefill, *decoder))
            yield Race(case, peers.prefill, "prefill attention")

        # Each pair is the number of sequences and their length in tokens.
        sequences = {"VL2-small": (2, 4096), "SAM global": (1, 4096), "SAM windows": (25, 196)}
        for name, shape in SHARED_KEYS.items():
            count, length = sequences[name]
            slots = [(0, self._length(length))] * self._length(count)
            case = Case("shared_key_attention", f"{name}, {count} x {length}", (slots, *shape))
            causal = shape[-1]
            yield Race(case, peers.shared_keys, "prefill attention" if causal else "tower attention")

    def _experts(self) -> Iterator[Race]:
        skew = 0.0
        top_k = 6
        for (name, mixture), tokens, bits in product(self._models(MIXTURES), (1, 64, 4096), (None, *BITS)):
            experts, hidden, inner = mixture
            sizes = self._length(tokens), experts, self._width(hidden), self._width(inner), skew, top_k, bits
            case = Case("moe_experts", f"{name}, {tokens} tokens, {bits or 16} bits", sizes)
            has_target = tokens <= _MAX_DECODE_TOKENS or not bits
            yield Race(case, peers.grouped_experts, "experts" if has_target else "")

    def _linear(self) -> Iterator[Race]:
        for (name, layer), bits, rows in product(self._models(LAYERS), (None, *BITS), (1, 16, 4096)):
            label = f"{name}, {rows} rows, {bits or 16} bits"
            case = linear_case(label, self._length(rows), *layer, bits=bits, activation=activation_of(layer))
            if rows <= _MAX_FEW_ROWS:
                yield Race(case, peers.bfloat16_linear)
                yield Race(case, target="products of a few rows")
            else:
                yield Race(case, peers.bfloat16_linear, "quantized prefill" if bits else "")

    def _sampling_and_routing(self) -> Iterator[Race]:
        for rows in (1, 64):
            shape = self._length(rows), self._length(VOCABULARY)
            yield Race(Case("sample", f"greedy, {rows} rows", (*shape, RULES["greedy"])), peers.greedy_sample)
            yield Race(Case("sample", f"every filter, {rows} rows", (*shape, RULES["every filter"])))
        for tokens in (1, 4096):
            case = Case("moe_route", f"greedy, {tokens} x 64", (self._length(tokens), 64, Routing()))
            yield Race(case, peers.greedy_route)

    def _single_passes(self) -> Iterator[Race]:
        rows = self._length(8192)
        yield Race(Case("embed", "8192 x 1280", (rows, self._length(VOCABULARY), 1280)))
        yield Race(Case("norm", "RMSNorm 8192 x 2048, residual", (rows, 2048, False, True)))
        yield Race(Case("rotate_qk", "dots.ocr, 8192", (rows, *TOWERS["dots.ocr"])))
        yield Race(Case("rope_cache", f"dots.ocr, 2 x {_CONTEXT}", (self._prefill, *DECODERS["dots.ocr"])))
        yield Race(Case("mla_rope_cache", f"VL2, 2 x {_CONTEXT}", (self._prefill, LATENT_HEADS["VL2"])))
