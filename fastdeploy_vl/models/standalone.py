"""`load_layers`: a model's parts as layers that users call themselves, without an engine."""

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
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.ops.step import BLOCK_SIZE, Step


class PreparedPrompt(NamedTuple):
    token_ids: Tensor  # int32 [tokens]
    positions: Tensor  # [3, tokens], for the decoder's rotary embedding
    images: list[dict[str, Tensor]]  # each one's inputs
    image_rows: list[Tensor]  # the tokens that each one's features replace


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
    """docs/api.md has each part's arguments."""

    def __init__(self, family: Family, model: EmbeddedModel) -> None:
        super().__init__()
        self._config, self._placement, self._processor = model.config, model.placement, family.processor()
        self.tokenizer, encoder = PublicTokenizer(self._processor), model.image_encoder
        towers = dict(encoder.named_children())
        projecting = {
            "projector": towers.pop("projector"),
            **dict(encoder.named_parameters(include_sublayers=False)),
        }
        device = model.placement.device
        self.tower = _Part(encoder.run_tower, towers, device)
        self.projector = _Part(encoder.run_projector, projecting, device)
        self.embed = _Part(
            lambda ids: model.embed(self._checked(ids)), {"table": model.table or model.head}, device
        )
        self.decoder = _Part(
            lambda *given, **named: model.decoder(*self._step(*given, **named)),
            dict(model.decoder.named_children()),
            device,
        )
        self.head = _Part(
            lambda x: model.head(x.reshape([-1, x.shape[-1]])).reshape([*x.shape[:-1], -1]),
            {"linear": model.head},
            device,
        )

    def prepare(self, messages: Messages, *, mm_processor_kwargs: Overrides = None) -> PreparedPrompt:
        options, device = self._processor.options.overridden(mm_processor_kwargs), self._placement.device
        prompt = PromptBuilder(self._processor, options, self._config.context).from_messages(messages)
        inputs = [image.decoded().inputs for image in prompt.images]
        return PreparedPrompt(
            to_tensor(np.array(prompt.token_ids, np.int32), device),
            to_tensor(prompt.positions(0, len(prompt.token_ids)), device),
            [{name: to_tensor(array, device) for name, array in own.items()} for own in inputs],
            [to_tensor(image.rows, device) for image in prompt.images],
        )

    def _checked(self, token_ids: Tensor) -> Tensor:
        """The kernels trust ids."""
        ids, count = np.asarray(token_ids), self._config.vocab_size
        if ids.ndim != 1 or ids.dtype.kind != "i" or not ids.size or ids.min() < 0 or ids.max() >= count:
            raise InputError(f"embed takes one sequence of token ids from 0 to {count - 1}")
        return to_tensor(ids.astype(np.int32), self._placement.device)

    def _step(self, x: Tensor, positions: Tensor | None = None) -> tuple[Tensor, StepContext]:
        """One sequence from its start, with a cache that lasts for the call."""
        config, device, count = self._config, self._placement.device, x.shape[0]
        places = np.arange(count)[None].repeat(3, axis=0) if positions is None else np.asarray(positions)
        if x.shape[1:] != [config.hidden] or places.shape != (3, count):
            raise InputError(
                f"the decoder takes embeddings [tokens, {config.hidden}] and positions [3, tokens]"
            )
        blocks, shapes = math.ceil(count / BLOCK_SIZE), cache_block_shapes(config.attention)
        arrays = [0, count], [count], [count], [0], [range(blocks)]
        caches = [
            [paddle.empty([blocks, *shape], self._placement.cache.name, device=device) for shape in shapes]
            for _ in range(config.layers)
        ]
        step = Step(*(to_tensor(np.array(array, np.int32), device) for array in arrays))
        return x, StepContext(step, to_tensor(config.rope.cos_sin(places), device), caches)


def load_layers(
    model: str | os.PathLike[str], *, device: str = "auto", dtype: str = "auto", revision: str | None = None
) -> ModelLayers:
    """The tower, the projector, the embedding table, the decoder and the head, loaded for inference."""
    family = open_family(model, revision)
    tensors = family.tensors()
    network = EmbeddedModel(family, choose_placement(device, dtype, tensors), family.checkpoint.quantization)
    load_weights(network, tensors)
    return ModelLayers(family, network)
