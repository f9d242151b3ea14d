"""DeepSeek's projectors from tower features to decoder embeddings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import paddle
from paddle import Tensor, nn
from pydantic import BaseModel, Field, PositiveInt, model_validator

from fastdeploy_vl.layers.dense import Linear
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.vit import squares
from fastdeploy_vl.ops.dense import Activation


class ProjectorSettings(BaseModel):
    projector_type: Literal["identity", "linear", "mlp_gelu", "downsample_mlp_gelu"] = "downsample_mlp_gelu"
    input_dim: PositiveInt = 1152
    n_embed: PositiveInt = 2048
    depth: int = Field(default=2, gt=0, le=64)
    mlp_ratio: PositiveInt = 1
    downsample_ratio: PositiveInt = 2
    token_pooling: bool = False

    @model_validator(mode="after")
    def _merges_once(self) -> "ProjectorSettings":
        if self.token_pooling and self.unfold > 1:
            raise ValueError("token_pooling cannot be combined with downsample_mlp_gelu")
        return self

    @property
    def unfold(self) -> int:
        return self.downsample_ratio if self.projector_type == "downsample_mlp_gelu" else 1

    def output_grid(self, grid: int) -> int:
        """Pooling crops an odd grid; downsampling pads it."""
        return grid // 2 if self.token_pooling else math.ceil(grid / self.unfold)

    def widths(self) -> list[int]:
        """The input's width, then each linear layer's output."""
        if self.projector_type == "downsample_mlp_gelu":
            inner = [self.n_embed * self.mlp_ratio] * max(self.depth - 1, 1)
            return [self.input_dim * self.unfold**2, *inner, self.n_embed]
        depth = {"identity": 0, "linear": 1, "mlp_gelu": self.depth}[self.projector_type]
        return [self.input_dim, *[self.n_embed] * depth]


def layer_names(prefix: str, projector_type: str, count: int, first: int = 0) -> list[str]:
    """The authors number the activations too."""
    if projector_type == "linear":
        return [f"{prefix}.layers"]
    return [f"{prefix}.layers.{first + 2 * index}" for index in range(count)]


def mlp_layers(placement: Placement, width: int, outputs: Mapping[str, int]) -> list[Linear]:
    """Linear layers by name and output width, with GELU between them."""
    layers = []
    for number, (name, output) in enumerate(outputs.items(), 1):
        activation = Activation.GELU if number < len(outputs) else Activation.IDENTITY
        layers.append(Linear(placement, width, {name: output}, bias=True, activation=activation))
        width = output
    return layers


class Projector(nn.Layer):
    """[tiles * grid * grid, input_dim] -> [tiles * output_grid * output_grid, n_embed]."""

    def __init__(self, placement: Placement, prefix: str, settings: ProjectorSettings, grid: int) -> None:
        super().__init__()
        self.grid, self.width = grid, settings.input_dim
        self.merge = 2 if settings.token_pooling else settings.unfold
        self.merged_span = settings.output_grid(grid) * self.merge
        self.layers = nn.LayerList()
        if settings.token_pooling:
            self.layers.append(
                Linear(placement, 4 * self.width, {f"{prefix}.token_pooling_layer": self.width}, bias=True)
            )
        width, *outputs = settings.widths()
        names = layer_names(prefix, settings.projector_type, len(outputs))
        self.layers.extend(mlp_layers(placement, width, dict(zip(names, outputs, strict=True))))

    def forward(self, x: Tensor) -> Tensor:
        if self.merge > 1:
            span, extra = self.merged_span, max(self.merged_span - self.grid, 0)
            x = x.reshape([-1, self.grid, self.grid, self.width])
            if extra:  # not with `pad`, which an exported graph gets wrong with oneDNN on
                x = paddle.concat([x, *[paddle.zeros_like(x[:, :1])] * extra], axis=1)
                x = paddle.concat([x, *[paddle.zeros_like(x[:, :, :1])] * extra], axis=2)
            x = squares(x[:, :span, :span], self.merge, channels_first=True)
        for layer in self.layers:
            x = layer(x)
        return x


@dataclass(frozen=True)
class AlignerConfig:
    hidden: int
    layers: tuple[str, ...]  # the names of linear layers that each give `hidden` outputs
    halves: tuple[str, ...] = ()  # with two towers, those that first take each to half of `hidden`


class Aligner(nn.Layer):
    """DeepSeek-VL's projector: [rows, width] from each tower, in the order of `widths` -> [rows, hidden]."""

    def __init__(self, placement: Placement, config: AlignerConfig, widths: list[int]) -> None:
        super().__init__()
        activation = Activation.GELU if config.layers else Activation.IDENTITY
        self.halves = nn.LayerList(
            [
                Linear(placement, width, {name: config.hidden // 2}, bias=True, activation=activation)
                for name, width in zip(config.halves, widths, strict=False)
            ]
        )
        width = config.hidden if config.halves else widths[0]
        self.layers = nn.LayerList(mlp_layers(placement, width, dict.fromkeys(config.layers, config.hidden)))

    def forward(self, *features: Tensor) -> Tensor:
        x = features[0]
        if len(self.halves):
            x = paddle.concat([half(features[index]) for index, half in enumerate(self.halves)], axis=1)
        for layer in self.layers:
            x = layer(x)
        return x
