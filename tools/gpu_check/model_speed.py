"""A predictor's time to the first token and its rate of decoding, beside their limit and a peer."""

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

_SETTLING_TOKENS = 3  # of each request: by then the batch's graph has been captured


class Load(NamedTuple):
    page: tuple[int, int]
    context: int
    step_tokens: int
    requests: tuple[int, ...]
    prompt: int
    reply: int  # longer than the number of steps that read all prompts


FULL_LOAD = Load((1240, 1754), 4096, 2048, (1, 8, 64), 1024, 160)
SMALL_LOAD = Load((170, 224), 512, 128, (1, 3), 8, 12)


def question(text: str, size: tuple[int, int] | None) -> list[dict[str, Any]]:
    """With an image that no cache has seen, if it is given a size."""
    content: list[dict[str, Any]] = [{"type": "text", "text": text}]
    if size:
        noise = Image.frombytes("RGB", (8, 8), random.Random(text).randbytes(192))
        content.insert(0, {"type": "image", "image": noise.resize(size)})
    return [{"role": "user", "content": content}]


def first_token_seconds(predictor: Predictor, load: Load) -> float:
    """From a page's pixels on. The median of three, so a first run's costs do not count."""

    def once(number: int) -> float:
        messages, start = question(f"Read page {number}.", load.page), time.perf_counter()
        predictor.chat(messages, SamplingParams(max_tokens=1))
        return time.perf_counter() - start

    return statistics.median(map(once, range(3)))


def decoding_rate(predictor: Predictor, load: Load, requests: int) -> float:
    """Tokens per second while all requests decode. They sample, or all would soon pick the same experts."""
    engine, draw = predictor.engine, random.Random(requests)
    times: list[list[float]] = [[] for _ in range(requests)]
    jobs = [Job[Piece](partial(lambda own, _last: own.append(time.perf_counter()), own)) for own in times]
    prompts = [engine.prepare_formatted(draw.choices(range(256), k=load.prompt), (), None) for _ in jobs]
    for seed, (prompt, job) in enumerate(zip(prompts, jobs, strict=True)):
        engine.submit([prompt], SamplingParams(seed=seed, max_tokens=load.reply, ignore_eos=True), job=job)
    for job in jobs:
        while not job.receive()[1].reply:
            pass
    start, end = max(own[_SETTLING_TOKENS] for own in times), min(own[-2] for own in times)
    return sum(start < moment <= end for own in times for moment in own) / (end - start)


def beside_peers(
    rates: dict[int, float], config: DecoderConfig, scheme: str | None, load: Load, device: str
) -> list[dict[str, Any]]:
    """Torch has no counterpart of the quantized weights."""
    timer, context, rows = timer_for(device), load.prompt + load.reply // 2, []
    peer = None if scheme else TorchDecoder(config, device)
    for requests, ours in rates.items():
        limit = requests * timer.copy_bandwidth / step_bytes(config, scheme, requests, context)
        graphed = not config.mixture or timer.graphs_grouped_products
        theirs = peer and requests / timer.seconds(peer.step_for(requests, context), graphed=graphed)
        rows.append({"requests": requests, "ours": ours, "limit": limit, "torch": theirs})
    return rows


def step_bytes(config: DecoderConfig, scheme: str | None, requests: int, context: int) -> float:
    """What a decode step must read: the cache, and each weight that it uses. Routing is taken as even."""
    bits, head_bits = (SCHEMES[scheme].decoder_bits, SCHEMES[scheme].head_bits) if scheme else (16, 16)
    hidden, shape, mixture = config.hidden, config.attention, config.mixture

    def matrix(inputs: int, outputs: int, bits: int = bits) -> int:
        return 2 * inputs * outputs if bits == 16 else 4 * word_rows(inputs, bits) * outputs

    def mlp(inner: int) -> int:
        return matrix(hidden, 2 * inner) + matrix(inner, hidden)

    if isinstance(shape, Heads):
        attention = matrix(hidden, (shape.heads + 2 * shape.kv_heads) * shape.head_dim, max(bits, 8))
        attention += matrix(shape.heads * shape.head_dim, hidden)
    else:
        projected = shape.heads * (shape.nope_dim + shape.rope_dim) + shape.rank + shape.rope_dim
        attention = matrix(hidden, projected, max(bits, 8)) + matrix(shape.heads * shape.value_dim, hidden)
        attention += matrix(shape.rank, shape.heads * (shape.nope_dim + shape.value_dim), 16)
    cache = 2 * requests * context * sum(map(math.prod, cache_block_shapes(shape))) / BLOCK_SIZE
    total = config.layers * (attention + cache + mlp(config.inner)) + matrix(
        hidden, config.vocab_size, head_bits
    )
    if mixture:
        experts = mixture.experts
        picked = experts.count * (1 - (1 - experts.routing.top_k / experts.count) ** requests)
        routed = picked * mlp(experts.inner) + mlp(mixture.shared_inner) + matrix(hidden, experts.count, 16)
        total += len(mixture.layers) * (routed - mlp(config.inner))
    return total
