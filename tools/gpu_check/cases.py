"""Lists the sizes at which the kernels are compared with their references."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from tools.gpu_check.inputs import Batch, Routing, Rule

# Vision towers: heads, head_dim
TOWERS = {"DeepSeek-VL": (16, 64), "VL2, PaddleOCR-VL": (16, 72), "dots.ocr": (12, 128)}
# Decoders with ordinary attention: heads, kv_heads, head_dim
DECODERS = {
    "VL2-tiny": (10, 10, 128),
    "DeepSeek-VL 1.3B": (16, 16, 128),
    "SmolVLM": (9, 3, 64),
    "dots.ocr": (12, 2, 128),
    "PaddleOCR-VL": (16, 2, 128),
}
# Decoders with multi-head latent attention (MLA): heads
LATENT_HEADS = {"VL2-small": 16, "VL2": 32}
# Mixtures of experts: experts, hidden size, an expert's intermediate size
MIXTURES = {"VL2-tiny": (64, 1280, 896), "VL2-small": (64, 2048, 1408), "VL2": (72, 2560, 1536)}
# Linear layers: inputs, outputs, gated
LAYERS = {
    "SmolVLM qkv": (576, 960, False),
    "VL2-tiny gate_up": (1280, 6848, True),
    "VL2-tiny down": (6848, 1280, False),
    "VL2-small o": (2048, 2048, False),
    "VL2-small gate_up": (2048, 10944, True),
    "VL2-small down": (10944, 2048, False),
    "VL2-small head": (2048, 102400, False),
}
BITS = 8, 4  # Quantized weights have these widths.
VOCABULARY = 129280  # VL2-tiny has this many tokens.
# Attention in which all heads share a part of each key: heads, own_dim, shared_dim, value_dim, causal
SHARED_KEYS = {
    "VL2-small": (16, 128, 64, 128, True),
    "SAM global": (12, 64, 128, 64, False),
    "SAM windows": (12, 64, 32, 64, False),
}
RULES = {
    "greedy": Rule(),
    "greedy, steered, 20 logprobs": Rule(top=20, steered=True),
    "temperature": Rule(temperature=0.8, top=0),
    "top_p": Rule(temperature=1, top_p=0.9),
    "every filter": Rule(temperature=1.5, top_p=0.95, min_p=0.01, top_k=50, top=3, steered=True),
}
_ROUTINGS = {
    "greedy": Routing(),
    "greedy, normalised": Routing(normalize=True),
    "group_limited_greedy": Routing(groups=8, top_groups=3, scale=16.0),
    "noaux_tc": Routing(noaux=True, normalize=True, scale=2.0),
    "noaux_tc in groups": Routing(groups=4, top_groups=2, noaux=True, normalize=True, scale=2.0),
}


class Case(NamedTuple):
    op: str
    label: str
    sizes: tuple[Any, ...]  # These are the arguments of the op's method of `Inputs`.


def linear_case(
    label: str,
    rows: int,
    inputs: int,
    outputs: int,
    gated: bool = False,
    *,
    bits: int | None = None,
    activation: str = "IDENTITY",
    extras: bool = False,
    groups: int = 1,
    float_out: bool = False,
) -> Case:
    """Returns a case of `linear`. `extras` adds a bias and a residual."""
    return Case("linear", label, (rows, inputs, outputs, gated, bits, activation, extras, groups, float_out))


def activation_of(layer: tuple[int, int, bool]) -> str:
    """Returns the activation of an entry of `LAYERS`."""
    _, _, gated = layer
    return "SILU" if gated else "IDENTITY"


def published() -> Iterator[Case]:
    """Yields the sizes of the published models. The order matters, since a case's index seeds its inputs."""
    yield from _published_layers()
    for (name, rule), rows in product(RULES.items(), (1, 64)):
        yield Case("sample", f"{name}, {rows} rows", (rows, VOCABULARY, rule))
    # Each pair is a sequence's cached tokens and its new tokens.
    lengths = {
        "VL2-small": [(0, 2048), (70, 0), (1500, 1031)],
        "SAM global": [(0, 4096)],
        "SAM windows": [(0, 196)] * 25,
    }
    for name, sizes in SHARED_KEYS.items():
        yield Case("shared_key_attention", name, (lengths[name], *sizes))
    for width, rows in product((576, 1024, 1152, 1280, 1536, 2048, 2560, 4096), (1, 1031)):
        yield from _norms(rows, width)
    yield from _published_towers()
    yield from _published_decoders()
    yield from _published_mixtures()


def _published_layers() -> Iterator[Case]:
    layers = LAYERS | {"odd vocabulary": (576, 49155, False)}
    for (name, layer), rows, bits in product(layers.items(), (1, 16, 50, 1031), (None, *BITS)):
        label = f"{name}, {rows} rows, {bits or 16} bits"
        yield linear_case(label, rows, *layer, bits=bits, activation=activation_of(layer), extras=rows > 1)
    for rows in (1, 64, 1031):
        yield linear_case(f"router, {rows} rows", rows, 2048, 64, float_out=True)
        yield linear_case(f"MLA's values, {rows} rows", rows, 512, 128, groups=16)
        yield Case("embed", f"VL2-tiny, {rows} rows", (rows, VOCABULARY, 1280))


def _published_towers() -> Iterator[Case]:
    yield Case("shared_key_attention", "SAM global, 1,280 pixels", ([(0, 6400)], 12, 64, 160, 64, False))
    for queries in (144, 256):
        lengths = [2 * queries] * 6
        yield Case("varlen_attention", f"DeepSeek-OCR-2, {queries} queries", (lengths, 14, 64, queries))
    for patches in (10_000, 20_000):
        yield Case("varlen_attention", f"dots.ocr, {patches}", ([patches], *TOWERS["dots.ocr"]))
    for name, tower in TOWERS.items():
        yield Case("rotate_qk", name, (4099, *tower))
        yield Case("varlen_attention", f"{name}, tiles", ([729] * 5, *tower))
        yield Case("varlen_attention", f"{name}, ragged", ([1, 17, 0, 576, 4099, 128, 1024], *tower))


def _published_decoders() -> Iterator[Case]:
    # Each pair is a slot's cached tokens and its new tokens.
    mixed = [(0, 729), (4000, 1), (5, 0), (1500, 1031), (63, 1), (0, 1), (64, 64), (0, 0), (127, 2)]
    ragged = [(1 + 131 * slot, 1 if slot % 5 else 0) for slot in range(32)]  # Every fifth slot is idle.
    batches = {
        "decode 1": Batch([(4000, 1)]),
        "decode 8": Batch([(500 * slot + 9, 1) for slot in range(8)]),
        "decode 64 x 4k": Batch([(4095, 1)] * 64),
        "decode ragged": Batch(ragged, padding=7),
        "prefill": Batch([(0, 2048)]),
        "mixed": Batch(mixed, padding=3),
        "all idle": Batch([(70, 0), (0, 0)], padding=2),
    }
    for label, batch in batches.items():
        for name, decoder in DECODERS.items():
            yield from _paged(f"{name}, {label}", batch, decoder)
        for name, heads in LATENT_HEADS.items():
            yield from _latent(f"{name}, {label}", batch, heads)
    yield from _paged("64-bit offsets", Batch(mixed, far=True), DECODERS["dots.ocr"])
    yield from _latent("64-bit offsets", Batch(mixed, far=True), 16)


def _published_mixtures() -> Iterator[Case]:
    for tokens in (1, 4096):
        yield from _routes(tokens)
    for (name, mixture), tokens in product(MIXTURES.items(), (1, 2, 7, 17, 64, 401, 4096)):
        yield _experts(f"{name}, {tokens} tokens", tokens, mixture)
    for (name, mixture), tokens, bits in product(MIXTURES.items(), (1, 17, 401, 4096), BITS):
        yield _experts(f"{name}, {tokens} tokens, {bits} bits", tokens, mixture, bits=bits)
    for tokens in (2, 8, 64, 2048):  # The last experts lie beyond 2**31 values.
        yield _experts(f"64-bit offsets, {tokens} tokens", tokens, (256, 2560, 1792), skew=0.0)


def small() -> Iterator[Case]:
    """Yields cases that are quick enough for the sanitizer and the emulator."""
    yield from _small_layers()
    yield Case("varlen_attention", "with a prefix", ([1, 17, 0, 197], 2, 64, 70))
    yield Case("shared_key_attention", "SAM global, 1,280 pixels", ([(0, 131)], 2, 64, 160, 64, False))
    yield Case("embed", "5 rows", (5, 50, 1032))
    for name, rule in RULES.items():
        yield Case("sample", name, (2, 2501, rule))
    for name, (_, *sizes) in SHARED_KEYS.items():
        yield Case("shared_key_attention", name, ([(0, 17), (9, 0), (40, 131)], 2, *sizes))
    for width in (104, 2560):
        yield from _norms(5, width)
    yield from _small_attention()
    yield from _routes(17)
    for tokens in (1, 2, 17, 97, 401):
        yield _experts(f"{tokens} tokens", tokens, (9, 328, 200), top_k=3)
    for tokens, bits in product((1, 17, 97, 401), BITS):
        yield _experts(f"{tokens} tokens, {bits} bits", tokens, (9, 136, 72), top_k=3, bits=bits)


def _small_layers() -> Iterator[Case]:
    layers = {"SILU": (328, 200, True), "GELU": (776, 67, True), "GELU_TANH": (520, 136, False)}
    for (activation, layer), rows, bits in product(layers.items(), (3, 17, 131), (None, *BITS)):
        label = f"{activation}, {rows} rows, {bits or 16} bits"
        yield linear_case(label, rows, *layer, bits=bits, activation=activation, extras=True)
    yield linear_case("groups, float32 out", 5, 520, 72, groups=3, float_out=True)
    yield linear_case("QUICK_GELU", 17, 72, 136, activation="QUICK_GELU", extras=True)


def _small_attention() -> Iterator[Case]:
    batches = {
        "decode": Batch([(600, 1), (5, 0), (63, 1)], padding=1),
        "mixed": Batch([(0, 17), (200, 1), (5, 0), (70, 35)], padding=2),
    }
    for head_dim, ratio in ((64, 3), (72, 1), (128, 8)):
        name = f"head size {head_dim}"
        yield Case("rotate_qk", name, (17, 2, head_dim))
        yield Case("varlen_attention", name, ([1, 17, 0, 197], 2, head_dim))
        for label, batch in batches.items():
            yield from _paged(f"{name}, ratio {ratio}, {label}", batch, (2 * ratio, 2, head_dim))
    for heads, (label, batch) in product(LATENT_HEADS.values(), batches.items()):
        yield from _latent(f"{heads} heads, {label}", batch, heads)


def _experts(
    label: str,
    tokens: int,
    mixture: tuple[int, int, int],
    *,
    skew: float = 2.0,
    top_k: int = 6,
    bits: int | None = None,
) -> Case:
    return Case("moe_experts", label, (tokens, *mixture, skew, top_k, bits))


def _norms(rows: int, width: int) -> Iterator[Case]:
    for centred, added in product((False, True), repeat=2):
        kind = "LayerNorm" if centred else "RMSNorm"
        label = f"{kind} {rows} x {width}"
        if added:
            label += ", residual"
        yield Case("norm", label, (rows, width, centred, added))


def _paged(label: str, batch: Batch, decoder: tuple[int, int, int]) -> list[Case]:
    return [Case(op, label, (batch, *decoder)) for op in ("rope_cache", "paged_attention")]


def _latent(label: str, batch: Batch, heads: int) -> list[Case]:
    return [
        Case("mla_rope_cache", f"{label}, for expanded keys", (batch, heads, False)),
        Case("mla_rope_cache", label, (batch, heads)),
        Case("mla_attention", label, (batch, heads)),
    ]


def _routes(tokens: int) -> Iterator[Case]:
    for (name, routing), experts in product(_ROUTINGS.items(), (64, 72)):
        yield Case("moe_route", f"{name}, {tokens} x {experts}", (tokens, experts, routing))
