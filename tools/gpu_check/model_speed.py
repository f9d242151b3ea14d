"""Measures a predictor's time to the first token and its decoding rate, beside their limit and a peer."""

import math
import random
import statistics
import time
from functools import partial
from typing import Any, NamedTuple

from PIL import Image

from fastdeploy_vl import Predictor, SamplingParams
from fastdeploy_vl.core.quantization import SCHEMES, word_rows
from fastdeploy_vl.core.reply import Piece
from fastdeploy_vl.engine.engine import Job
from fastdeploy_vl.layers.attention import cache_block_shapes
from fastdeploy_vl.layers.kit import Heads
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.ops.step import BLOCK_SIZE
from tools.gpu_check.timer import timer_for
from tools.gpu_check.torch_decoder import TorchDecoder

_SETTLING_TOKENS = 3  # After this many tokens of each request, the batch's graph has been captured.
_PLAIN_BITS = 16
_MIN_QKV_BITS = 8  # The attention's input projection is never quantized further.


class Load(NamedTuple):
    """The sizes at which a model is checked and timed."""

    page: tuple[int, int]  # width, height
    context: int  # tokens
    step_tokens: int
    requests: tuple[int, ...]  # Decoding is timed at each of these batch sizes.
    prompt: int  # tokens
    reply: int  # These tokens must outnumber the steps that read all prompts.


FULL_LOAD = Load(
    page=(1240, 1754), context=4096, step_tokens=2048, requests=(1, 8, 64), prompt=1024, reply=160
)
SMALL_LOAD = Load(page=(170, 224), context=512, step_tokens=128, requests=(1, 3), prompt=8, reply=12)


def question(text: str, size: tuple[int, int] | None) -> list[dict[str, Any]]:
    """Returns a chat of one message. Given a size, it has an image that no cache has seen."""
    content: list[dict[str, Any]] = [{"type": "text", "text": text}]
    if size:
        noise = Image.frombytes("RGB", (8, 8), random.Random(text).randbytes(8 * 8 * 3))
        content.insert(0, {"type": "image", "image": noise.resize(size)})
    return [{"role": "user", "content": content}]


def first_token_seconds(predictor: Predictor, load: Load) -> float:
    """Times a page from its pixels on. Returns the median of three, so a first run's costs do not count."""

    def once(number: int) -> float:
        messages = question(f"Read page {number}.", load.page)
        start = time.perf_counter()
        predictor.chat(messages, SamplingParams(max_tokens=1))
        return time.perf_counter() - start

    return statistics.median(map(once, range(3)))


def decoding_rate(predictor: Predictor, load: Load, requests: int) -> float:
    """Returns the tokens per second while all requests decode.

    The requests sample, or all of them would soon pick the same experts.
    """

    def note_time(moments: list[float], _last: object) -> None:
        moments.append(time.perf_counter())

    engine = predictor.engine
    draw = random.Random(requests)
    times: list[list[float]] = [[] for _ in range(requests)]
    jobs = [Job[Piece](partial(note_time, moments)) for moments in times]
    prompts = [engine.prepare_formatted(draw.choices(range(256), k=load.prompt), (), None) for _ in jobs]
    for seed, (prompt, job) in enumerate(zip(prompts, jobs, strict=True)):
        engine.submit([prompt], SamplingParams(seed=seed, max_tokens=load.reply, ignore_eos=True), job=job)
    for job in jobs:
        while not job.receive()[1].reply:
            pass

    start = max(moments[_SETTLING_TOKENS] for moments in times)
    end = min(moments[-2] for moments in times)
    tokens = sum(start < moment <= end for moments in times for moment in moments)
    return tokens / (end - start)


def beside_peers(
    rates: dict[int, float], config: DecoderConfig, scheme: str | None, load: Load, device: str
) -> list[dict[str, Any]]:
    """Returns each of our rates, with the limit that bandwidth sets and the rate of plain torch.

    Torch has no counterpart of the quantized weights, so it has no rate for them.
    """
    timer = timer_for(device)
    context = load.prompt + load.reply // 2
    peer = None if scheme else TorchDecoder(config, device)
    graphed = not config.mixture or timer.graphs_grouped_products
    rows = []
    for requests, ours in rates.items():
        limit = requests * timer.copy_bandwidth / step_bytes(config, scheme, requests, context)
        theirs = None
        if peer:
            theirs = requests / timer.seconds(peer.step_for(requests, context), graphed=graphed)
        rows.append({"requests": requests, "ours": ours, "limit": limit, "torch": theirs})
    return rows


def step_bytes(config: DecoderConfig, scheme: str | None, requests: int, context: int) -> float:
    """Returns what a decode step must read: the KV cache and the weights in use. Routing counts as even."""
    bits = SCHEMES[scheme].decoder_bits if scheme else _PLAIN_BITS
    head_bits = SCHEMES[scheme].head_bits if scheme else _PLAIN_BITS
    hidden = config.hidden

    def mlp_bytes(inner: int) -> int:
        return _matrix_bytes(hidden, 2 * inner, bits) + _matrix_bytes(inner, hidden, bits)

    block_values = sum(math.prod(shape) for shape in cache_block_shapes(config.attention))
    cache = 2 * requests * context * block_values / BLOCK_SIZE
    layer = _attention_bytes(config, bits) + cache + mlp_bytes(config.inner)
    total = config.layers * layer + _matrix_bytes(hidden, config.vocab_size, head_bits)

    # In the layers that have experts, they replace the dense MLP.
    if mixture := config.mixture:
        experts = mixture.experts
        idle_chance = (1 - experts.routing.top_k / experts.count) ** requests
        picked = experts.count * (1 - idle_chance)
        router = _matrix_bytes(hidden, experts.count, _PLAIN_BITS)
        routed = picked * mlp_bytes(experts.inner) + mlp_bytes(mixture.shared_inner) + router
        total += len(mixture.layers) * (routed - mlp_bytes(config.inner))
    return total


def _attention_bytes(config: DecoderConfig, bits: int) -> int:
    """Returns the size of one layer's attention weights."""
    shape = config.attention
    qkv_bits = max(bits, _MIN_QKV_BITS)
    if isinstance(shape, Heads):
        qkv = _matrix_bytes(config.hidden, (shape.heads + 2 * shape.kv_heads) * shape.head_dim, qkv_bits)
        out = _matrix_bytes(shape.heads * shape.head_dim, config.hidden, bits)
        return qkv + out
    projected = shape.heads * (shape.nope_dim + shape.rope_dim) + shape.rank + shape.rope_dim
    query_and_latent = _matrix_bytes(config.hidden, projected, qkv_bits)
    up = _matrix_bytes(shape.rank, shape.heads * (shape.nope_dim + shape.value_dim), _PLAIN_BITS)
    out = _matrix_bytes(shape.heads * shape.value_dim, config.hidden, bits)
    return query_and_latent + up + out


def _matrix_bytes(inputs: int, outputs: int, bits: int) -> int:
    if bits == _PLAIN_BITS:
        return 2 * inputs * outputs
    return 4 * word_rows(inputs, bits) * outputs
