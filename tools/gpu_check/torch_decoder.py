"""Implements a decode step in plain torch, as a peer for speed.

It has random weights, a static KV cache and fused projections.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdeploy_vl.layers.kit import Heads, LatentHeads
from fastdeploy_vl.models.decoder_config import DecoderConfig, Mixture
from tools.gpu_check.peers import grouped_swiglu, swiglu

Layer = Callable[[Tensor], Tensor]
Attention = Callable[[Tensor, Tensor], Tensor]  # It also takes its layer's cache.


class TorchDecoder:
    def __init__(self, config: DecoderConfig, device: str) -> None:
        self._config = config
        self._device = device
        self._table = self._weight(config.vocab_size, config.hidden)
        self._head = self._weight(config.vocab_size, config.hidden)
        self._gain = 1 + self._weight(config.hidden)
        self._angles = self._weight(2, config.rope.width // 2)
        self._layers = [self._layer(index) for index in range(config.layers)]

    def step_for(self, requests: int, context: int) -> Callable[[], Tensor]:
        """Returns a step from token ids to the next ones, for sequences that all have this length."""
        config = self._config
        shape = config.attention
        if isinstance(shape, Heads):
            caches = self._weight(config.layers, 2, requests, shape.kv_heads, context, shape.head_dim)
        else:
            caches = self._weight(config.layers, requests, context, shape.rank + shape.rope_dim)
        ids = torch.randint(config.vocab_size, (requests,), device=self._device)

        def norm(x: Tensor) -> Tensor:
            return F.rms_norm(x, [config.hidden], self._gain, config.epsilon)

        def step() -> Tensor:
            x = F.embedding(ids, self._table) * math.sqrt(config.hidden)
            for (attention, mlp), cache in zip(self._layers, caches, strict=True):
                x = x + attention(norm(x), cache)
                x = x + mlp(norm(x))
            return F.linear(norm(x), self._head).argmax(-1)

        return step

    def _layer(self, index: int) -> tuple[Attention, Layer]:
        shape = self._config.attention
        attention = self._attention(shape) if isinstance(shape, Heads) else self._latent_attention(shape)
        mixture = self._config.mixture
        if mixture and index in mixture.layers:
            return attention, self._experts(mixture)
        return attention, self._mlp(self._config.inner)

    def _weight(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self._device).div_(math.sqrt(shape[-1]))

    def _rotated(self, x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        cos, sin = self._angles
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def _attention(self, shape: Heads) -> Attention:
        heads, kv_heads = shape.heads, shape.kv_heads
        hidden = self._config.hidden
        qkv = self._weight((heads + 2 * kv_heads) * shape.head_dim, hidden)
        out = self._weight(hidden, heads * shape.head_dim)

        def attend(x: Tensor, cache: Tensor) -> Tensor:
            projected = F.linear(x, qkv).unflatten(1, (-1, shape.head_dim))
            query, key = self._rotated(projected[:, :-kv_heads]).split([heads, kv_heads], 1)
            cache[0, :, :, -1] = key
            cache[1, :, :, -1] = projected[:, -kv_heads:]
            mixed = F.scaled_dot_product_attention(
                query[:, :, None], cache[0], cache[1], enable_gqa=heads != kv_heads
            )
            return F.linear(mixed.flatten(1), out)

        return attend

    def _latent_attention(self, shape: LatentHeads) -> Attention:
        """Returns MLA with the up-projections absorbed into the queries and the outputs."""
        heads = shape.heads
        rank = shape.rank
        nope, rope = shape.nope_dim, shape.rope_dim
        hidden = self._config.hidden
        query_and_latent = self._weight(heads * (nope + rope) + rank + rope, hidden)
        out = self._weight(hidden, heads * shape.value_dim)
        key_up = self._weight(heads, nope, rank)
        value_up = self._weight(heads, rank, shape.value_dim)
        gain = 1 + self._weight(rank)

        def attend(x: Tensor, cache: Tensor) -> Tensor:
            query, latent, key = F.linear(x, query_and_latent).split([heads * (nope + rope), rank, rope], 1)
            cache[:, -1] = torch.cat([F.rms_norm(latent, [rank], gain), self._rotated(key)], -1)
            plain, rotary = query.unflatten(1, (heads, -1)).split([nope, rope], -1)
            absorbed = (plain.transpose(0, 1) @ key_up).transpose(0, 1)
            query = torch.cat([absorbed, self._rotated(rotary)], -1)
            scores = query @ cache.mT * (nope + rope) ** -0.5
            mixed = scores.softmax(-1) @ cache[..., :rank]
            values = (mixed.transpose(0, 1) @ value_up).transpose(0, 1)
            return F.linear(values.flatten(1), out)

        return attend

    def _mlp(self, inner: int) -> Layer:
        gate_up = self._weight(2 * inner, self._config.hidden)
        down = self._weight(self._config.hidden, inner)
        return lambda x: F.linear(swiglu(F.linear(x, gate_up)), down)

    def _experts(self, mixture: Mixture) -> Layer:
        experts = mixture.experts
        hidden = self._config.hidden
        shared = self._mlp(mixture.shared_inner)
        gate_up = self._weight(experts.count, 2 * experts.inner, hidden)
        down = self._weight(experts.count, hidden, experts.inner)
        router = self._weight(experts.count, hidden).float()

        def mix(x: Tensor) -> Tensor:
            weights, ids = F.linear(x.float(), router).softmax(-1).topk(experts.routing.top_k)
            return grouped_swiglu(x, ids, weights, gate_up.mT, down.mT, shared(x))

        return mix
