"""A decode step in plain torch, as a peer for speed: random weights, a static cache, fused projections."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdeploy_vl.layers.kit import Heads, LatentHeads
from fastdeploy_vl.models.decoder_config import DecoderConfig, Mixture
from tools.gpu_check.peers import grouped_swiglu, swiglu

Layer = Callable[[Tensor], Tensor]
Attention = Callable[[Tensor, Tensor], Tensor]  # also takes its layer's cache


class TorchDecoder:
    def __init__(self, config: DecoderConfig, device: str) -> None:
        self._config, self._device = config, device
        shape, mixture = config.attention, config.mixture
        self._table, self._head = (self._weight(config.vocab_size, config.hidden) for _ in range(2))
        self._gain, self._angles = 1 + self._weight(config.hidden), self._weight(2, config.rope.width // 2)
        self._layers = [
            (
                self._attention(shape) if isinstance(shape, Heads) else self._latent_attention(shape),
                self._experts(mixture) if mixture and index in mixture.layers else self._mlp(config.inner),
            )
            for index in range(config.layers)
        ]

    def step_for(self, requests: int, context: int) -> Callable[[], Tensor]:
        """From token ids to the next ones, for sequences that all have this length."""
        config, shape = self._config, self._config.attention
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

    def _weight(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self._device).div_(math.sqrt(shape[-1]))

    def _rotated(self, x: Tensor) -> Tensor:
        (low, high), (cos, sin) = x.chunk(2, -1), self._angles
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    def _attention(self, shape: Heads) -> Attention:
        heads, kv_heads, hidden = shape.heads, shape.kv_heads, self._config.hidden
        qkv = self._weight((heads + 2 * kv_heads) * shape.head_dim, hidden)
        out = self._weight(hidden, heads * shape.head_dim)

        def attend(x: Tensor, cache: Tensor) -> Tensor:
            projected = F.linear(x, qkv).unflatten(1, (-1, shape.head_dim))
            query, key = self._rotated(projected[:, :-kv_heads]).split([heads, kv_heads], 1)
            cache[0, :, :, -1], cache[1, :, :, -1] = key, projected[:, -kv_heads:]
            mixed = F.scaled_dot_product_attention(
                query[:, :, None], cache[0], cache[1], enable_gqa=heads != kv_heads
            )
            return F.linear(mixed.flatten(1), out)

        return attend

    def _latent_attention(self, shape: LatentHeads) -> Attention:
        """Absorbed."""
        heads, rank, nope, rope, hidden = (
            shape.heads,
            shape.rank,
            shape.nope_dim,
            shape.rope_dim,
            self._config.hidden,
        )
        both, out = (
            self._weight(heads * (nope + rope) + rank + rope, hidden),
            self._weight(hidden, heads * shape.value_dim),
        )
        key_up, value_up, gain = (
            self._weight(heads, nope, rank),
            self._weight(heads, rank, shape.value_dim),
            1 + self._weight(rank),
        )

        def attend(x: Tensor, cache: Tensor) -> Tensor:
            query, latent, key = F.linear(x, both).split([heads * (nope + rope), rank, rope], 1)
            cache[:, -1] = torch.cat([F.rms_norm(latent, [rank], gain), self._rotated(key)], -1)
            plain, rotary = query.unflatten(1, (heads, -1)).split([nope, rope], -1)
            query = torch.cat([(plain.transpose(0, 1) @ key_up).transpose(0, 1), self._rotated(rotary)], -1)
            mixed = (query @ cache.mT * (nope + rope) ** -0.5).softmax(-1) @ cache[..., :rank]
            return F.linear((mixed.transpose(0, 1) @ value_up).transpose(0, 1).flatten(1), out)

        return attend

    def _mlp(self, inner: int) -> Layer:
        gate_up, down = self._weight(2 * inner, self._config.hidden), self._weight(self._config.hidden, inner)
        return lambda x: F.linear(swiglu(F.linear(x, gate_up)), down)

    def _experts(self, mixture: Mixture) -> Layer:
        experts, hidden, shared = mixture.experts, self._config.hidden, self._mlp(mixture.shared_inner)
        gate_up, down = (
            self._weight(experts.count, 2 * experts.inner, hidden),
            self._weight(experts.count, hidden, experts.inner),
        )
        router = self._weight(experts.count, hidden).float()

        def mix(x: Tensor) -> Tensor:
            weights, ids = F.linear(x.float(), router).softmax(-1).topk(experts.routing.top_k)
            return grouped_swiglu(x, ids, weights, gate_up.mT, down.mT, shared(x))

        return mix
