"""Counts the bytes and FLOP that a model needs. A multiply-add is two FLOP; elementwise work is left out."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np

from fastdeploy_vl.inputs.builder import PromptBuilder
from fastdeploy_vl.inputs.messages import Messages
from fastdeploy_vl.layers.attention import cache_block_shapes
from fastdeploy_vl.layers.kit import Heads
from fastdeploy_vl.layers.loading import expected_shapes, load_weights
from fastdeploy_vl.layers.moe import RoutedExperts
from fastdeploy_vl.layers.placement import choose_placement
from fastdeploy_vl.layers.weights import MatrixWeight
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.features import ImageFeatures
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.ops import attention, dense
from fastdeploy_vl.ops.matrix import MatrixLayout
from fastdeploy_vl.ops.step import BLOCK_SIZE

# The compact layout stores a bfloat16 matrix without loss in about 12 bits for each weight, instead of 16.
# On trained weights this share holds within a hundredth, as a few of them keep all 16.
_COMPACT_SHARE = 3 / 4


@dataclass(frozen=True)
class DecoderCost:
    """The bytes that a decoder reads and the FLOP that it computes. The head is the LM head."""

    weight_bytes: float  # what one token reads, including the head
    cache_bytes: float  # per token of context
    token_flop: float  # without the head
    head_flop: int
    pair_flop: int  # of one token attending to one other, in all layers

    @classmethod
    def of(cls, model: str, dtype: str = "auto", quantization: str | None = None) -> "DecoderCost":
        """Works the costs out from the model's config, without reading its weights."""
        family = open_family(model)
        config = family.decoder
        placement = choose_placement("cpu", dtype, family.tensors())
        network = EmbeddedModel(family, placement, family.checkpoint.quantization or quantization)

        # This holds each matrix's layout, and the share of it that a token uses: below 1 for routed experts.
        layers = network.decoder.sublayers()
        shares = {id(layer): (layer.layout, 1.0) for layer in layers if isinstance(layer, MatrixWeight)}
        if config.mixture:
            routed_share = config.mixture.experts.routing.top_k / config.mixture.experts.count
            for layer in layers:
                if isinstance(layer, RoutedExperts):
                    for matrix in (layer.gate_up, layer.down):
                        shares[id(matrix)] = (matrix.layout, routed_share)

        head = network.head.weight.layout
        shape = config.attention
        if isinstance(shape, Heads):
            key_and_value_dim = 2 * shape.head_dim
        else:
            # In multi-head latent attention, a key is the latent and a rotary part. A value is the latent.
            key_and_value_dim = 2 * shape.rank + shape.rope_dim
        cached_values = sum(map(math.prod, cache_block_shapes(shape))) // BLOCK_SIZE
        return cls(
            weight_bytes=sum(share * _bytes(layout) for layout, share in shares.values()) + _bytes(head),
            cache_bytes=config.layers * cached_values * placement.cache.itemsize,
            token_flop=sum(share * _row_flop(layout) for layout, share in shares.values()),
            head_flop=_row_flop(head),
            pair_flop=2 * config.layers * shape.heads * key_and_value_dim,
        )

    def bytes_per_token(self, context: float) -> float:
        """Returns the bytes that are read to decode one token after `context` earlier ones."""
        return self.weight_bytes + context * self.cache_bytes

    def prefill_flop(self, tokens: int) -> float:
        pairs = tokens * (tokens + 1) / 2
        return tokens * self.token_flop + pairs * self.pair_flop + self.head_flop


def tower_flop(model: str, messages: Messages, options: dict[str, Any]) -> int:
    """Counts the encoder's FLOP while it runs, since the work depends on the image's size."""
    counts: list[int] = []

    def linear(x: Any, matrix: Any, *_others: object, **_named: object) -> None:
        counts.append(math.prod(x.shape[:-1]) * _row_flop(matrix.layout))

    def attend(qkv: Any, cu_seqlens: Any, *_others: object, **_named: object) -> None:
        lengths = np.diff(cu_seqlens.numpy()).astype(np.int64)
        pairs = int(np.square(lengths).sum())
        width = math.prod(qkv.shape[1:]) // 3  # heads * head_dim
        # Each pair of tokens takes two multiply-adds per channel: one for the score, and one for the value.
        counts.append(4 * pairs * width)

    with _watching(dense.linear, linear), _watching(attention.varlen_attention, attend):
        family = open_family(model)
        tensors = family.tensors()
        placement = choose_placement("cpu", "auto", tensors)
        encoder = family.image_encoder(placement)  # It is made here, as its layers keep the ops they find.
        load_weights(encoder, {name: tensors[name] for name in expected_shapes(encoder)})
        processor = family.processor()
        builder = PromptBuilder(processor, processor.options.overridden(options), family.decoder.context)
        ImageFeatures(encoder, placement).encode(builder.from_messages(messages).images)
    return sum(counts)


@contextlib.contextmanager
def _watching(op: Callable[..., Any], note: Callable[..., None]) -> Iterator[None]:
    """Calls `note` before each call of the op, in every module of the package that has it."""

    def watched(*arguments: object, **named: object) -> Any:
        note(*arguments, **named)
        return op(*arguments, **named)

    with contextlib.ExitStack() as patches:
        for name, module in list(sys.modules.items()):
            if name.startswith("fastdeploy_vl.") and vars(module).get(op.__name__) is op:
                patches.enter_context(mock.patch.object(module, op.__name__, watched))
        yield


def _bytes(layout: MatrixLayout) -> float:
    stored = math.prod(layout.shape) * layout.dtype.itemsize
    return stored * _COMPACT_SHARE if layout.compact else stored


def _row_flop(layout: MatrixLayout) -> int:
    """Returns the FLOP of multiplying one token's row by all groups of a matrix, such as all its experts."""
    columns = 2 * layout.out_features if layout.gated else layout.out_features
    return 2 * layout.groups * layout.in_features * columns
