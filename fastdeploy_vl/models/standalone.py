"""Provides `load_layers`, which gives users a model's parts as layers to call without an engine."""

import math
import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor, nn

from fastdeploy_vl.core import devices
from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.inputs.builder import Overrides, PromptBuilder
from fastdeploy_vl.inputs.messages import Messages
from fastdeploy_vl.inputs.public_tokenizer import PublicTokenizer
from fastdeploy_vl.layers.attention import StepContext, cache_block_shapes
from fastdeploy_vl.layers.loading import load_weights
from fastdeploy_vl.layers.placement import choose_placement
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.features import inputs_on_device
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.ops.step import BLOCK_SIZE, Step


class PreparedPrompt(NamedTuple):
    """Holds a prompt as the tensors that the model's parts take."""

    token_ids: Tensor  # int32 [tokens]
    positions: Tensor  # [3, tokens], for the decoder's rotary embedding
    images: list[dict[str, Tensor]]  # These are the encoder's inputs for each image.
    image_rows: list[Tensor]  # Each image's features replace the tokens at these indices.


class _Part(nn.Layer):
    """Runs a function on the model's device, and owns the layers and parameters that this uses."""

    def __init__(
        self, run: Callable[..., Tensor], members: Mapping[str, nn.Layer | Tensor], device: str
    ) -> None:
        super().__init__()
        self._run = run
        self._device = device
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *arguments: object, **named: object) -> Tensor:
        with paddle.no_grad(), devices.using(self._device):
            return self._run(*arguments, **named)


class ModelLayers(nn.Layer):
    """Holds the tower, projector, embedding, decoder and head. docs/api.md has each one's arguments."""

    def __init__(self, family: Family, model: EmbeddedModel) -> None:
        super().__init__()
        self._config = model.config
        self._placement = model.placement
        self._processor = family.processor()
        self.tokenizer = PublicTokenizer(self._processor)

        # The encoder's own parameters, such as a newline's embedding, go with the projector.
        encoder = model.image_encoder
        tower_members = dict(encoder.named_children())
        projector_members = {"projector": tower_members.pop("projector")}
        projector_members.update(encoder.named_parameters(include_sublayers=False))

        def run_embedding(ids: Tensor) -> Tensor:
            return model.embed(self._checked_ids(ids))

        def run_decoder(x: Tensor, positions: Tensor | None = None) -> Tensor:
            return model.decoder(x, self._prefill_context(x, positions))

        def run_head(x: Tensor) -> Tensor:
            logits = model.head(x.reshape([-1, x.shape[-1]]))
            return logits.reshape([*x.shape[:-1], -1])

        device = model.placement.device
        self.tower = _Part(encoder.run_tower, tower_members, device)
        self.projector = _Part(encoder.run_projector, projector_members, device)
        self.embed = _Part(run_embedding, {"table": model.table or model.head}, device)
        self.decoder = _Part(run_decoder, dict(model.decoder.named_children()), device)
        self.head = _Part(run_head, {"linear": model.head}, device)

    def prepare(self, messages: Messages, *, mm_processor_kwargs: Overrides = None) -> PreparedPrompt:
        """Turns messages into tensors on the model's device."""
        options = self._processor.options.overridden(mm_processor_kwargs)
        prompt = PromptBuilder(self._processor, options, self._config.context).from_messages(messages)
        decoded_images = [image.decoded() for image in prompt.images]
        device = self._placement.device
        return PreparedPrompt(
            token_ids=to_tensor(np.array(prompt.token_ids, np.int32), device),
            positions=to_tensor(prompt.positions(0, len(prompt.token_ids)), device),
            images=[inputs_on_device(image, device) for image in decoded_images],
            image_rows=[to_tensor(image.rows, device) for image in prompt.images],
        )

    def _checked_ids(self, token_ids: Tensor) -> Tensor:
        """Returns the ids as int32. It rejects any outside the vocabulary, since the kernels trust them."""
        ids = np.asarray(token_ids)
        vocab_size = self._config.vocab_size
        is_sequence = ids.ndim == 1 and ids.dtype.kind == "i" and ids.size > 0
        if not is_sequence or ids.min() < 0 or ids.max() >= vocab_size:
            raise InputError(f"embed takes one sequence of token ids from 0 to {vocab_size - 1}")
        return to_tensor(ids.astype(np.int32), self._placement.device)

    def _prefill_context(self, x: Tensor, positions: Tensor | None) -> StepContext:
        """Sets up the prefill of one sequence from its start, with a KV cache that lasts for the call."""
        config = self._config
        device = self._placement.device
        tokens = x.shape[0]
        if positions is None:
            rope_positions = np.arange(tokens)[None].repeat(3, axis=0)
        else:
            rope_positions = np.asarray(positions)
        if x.shape[1:] != [config.hidden] or rope_positions.shape != (3, tokens):
            raise InputError(
                f"the decoder takes embeddings [tokens, {config.hidden}] and positions [3, tokens]"
            )

        blocks = math.ceil(tokens / BLOCK_SIZE)
        cache_shapes = [[blocks, *shape] for shape in cache_block_shapes(config.attention)]
        cache_dtype = self._placement.cache.name
        caches = []
        for _ in range(config.layers):
            caches.append([paddle.empty(shape, cache_dtype, device=device) for shape in cache_shapes])

        def int32_tensor(values: object) -> Tensor:
            return to_tensor(np.array(values, np.int32), device)

        step = Step(
            cu_seqlens_q=int32_tensor([0, tokens]),
            seq_lens_this_time=int32_tensor([tokens]),
            seq_lens_encoder=int32_tensor([tokens]),
            seq_lens_decoder=int32_tensor([0]),
            block_tables=int32_tensor([range(blocks)]),
        )
        cos_sin = to_tensor(config.rope.cos_sin(rope_positions), device)
        return StepContext(step, cos_sin, caches)


def load_layers(
    model: str | os.PathLike[str], *, device: str = "auto", dtype: str = "auto", revision: str | None = None
) -> ModelLayers:
    """Loads the tower, the projector, the embedding table, the decoder and the head, for inference."""
    family = open_family(model, revision)
    tensors = family.tensors()
    placement = choose_placement(device, dtype, tensors)
    network = EmbeddedModel(family, placement, family.checkpoint.quantization)
    load_weights(network, tensors)
    return ModelLayers(family, network)
