"""Defines DeepSeek's projectors, which turn a tower's features into the decoder's embeddings."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import paddle
from paddle import Tensor, nn
from pydantic import BaseModel, Field, PositiveInt, model_validator

from fastdeploy_vl.layers.dense import Linear
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.vit import patchify
from fastdeploy_vl.ops.dense import Activation


class ProjectorSettings(BaseModel):
    """Holds the `projector_config` of a config.json, with the authors' defaults."""

    projector_type: Literal["identity", "linear", "mlp_gelu", "downsample_mlp_gelu"] = "downsample_mlp_gelu"
    input_dim: PositiveInt = 1152
    n_embed: PositiveInt = 2048
    depth: int = Field(default=2, gt=0, le=64)
    mlp_ratio: PositiveInt = 1
    downsample_ratio: PositiveInt = 2
    token_pooling: bool = False

    @model_validator(mode="after")
    def _check_single_merge(self) -> "ProjectorSettings":
        if self.token_pooling and self.unfold > 1:
            raise ValueError("token_pooling cannot be combined with downsample_mlp_gelu")
        return self

    @property
    def unfold(self) -> int:
        """Returns the side of the squares of features that downsampling joins, or 1 if there is none."""
        return self.downsample_ratio if self.projector_type == "downsample_mlp_gelu" else 1

    def output_grid(self, grid: int) -> int:
        """Returns the side of a tile in tokens. Pooling crops an odd grid, and downsampling pads it."""
        return grid // 2 if self.token_pooling else math.ceil(grid / self.unfold)

    def widths(self) -> list[int]:
        """Returns the input's width, and then the output width of each linear layer."""
        if self.projector_type == "downsample_mlp_gelu":
            inner = [self.n_embed * self.mlp_ratio] * max(self.depth - 1, 1)
            return [self.input_dim * self.unfold**2, *inner, self.n_embed]
        depth = {"identity": 0, "linear": 1, "mlp_gelu": self.depth}[self.projector_type]
        return [self.input_dim, *[self.n_embed] * depth]


def layer_names(prefix: str, projector_type: str, count: int, first: int = 0) -> list[str]:
    """Returns the names of the linear layers. Their numbers go up by 2, as the authors count activations."""
    if projector_type == "linear":
        return [f"{prefix}.layers"]
    return [f"{prefix}.layers.{first + 2 * index}" for index in range(count)]


def mlp_layers(placement: Placement, width: int, outputs: Mapping[str, int]) -> list[Linear]:
    """Builds linear layers with GELU between them. `outputs` gives the name and output width of each."""
    layers = []
    for number, (name, output) in enumerate(outputs.items(), 1):
        activation = Activation.GELU if number < len(outputs) else Activation.IDENTITY
        layers.append(Linear(placement, width, {name: output}, bias=True, activation=activation))
        width = output
    return layers


class Projector(nn.Layer):
    """Projects [tiles * grid * grid, input_dim] to [tiles * output_grid * output_grid, n_embed]."""

    def __init__(self, placement: Placement, prefix: str, settings: ProjectorSettings, grid: int) -> None:
        super().__init__()
        self.grid = grid
        self.width = settings.input_dim
        self.merge = 2 if settings.token_pooling else settings.unfold
        self.merged_span = settings.output_grid(grid) * self.merge  # The grid is cropped or padded to this.
        self.layers = nn.LayerList()
        if settings.token_pooling:
            pooling = {f"{prefix}.token_pooling_layer": self.width}
            self.layers.append(Linear(placement, 4 * self.width, pooling, bias=True))
        input_width, *output_widths = settings.widths()
        names = layer_names(prefix, settings.projector_type, len(output_widths))
        outputs = dict(zip(names, output_widths, strict=True))
        self.layers.extend(mlp_layers(placement, input_width, outputs))

    def forward(self, x: Tensor) -> Tensor:
        if self.merge > 1:
            x = self._merge_neighbours(x)
        for layer in self.layers:
            x = layer(x)
        return x

    def _merge_neighbours(self, x: Tensor) -> Tensor:
        """Joins each square of `merge` by `merge` features into one row."""
        span = self.merged_span
        x = x.reshape([-1, self.grid, self.grid, self.width])
        padding = span - self.grid
        if padding > 0:
            # This avoids `pad`, which an exported graph gets wrong with oneDNN on.
            zero_rows = [paddle.zeros_like(x[:, :1])] * padding
            x = paddle.concat([x, *zero_rows], axis=1)
            zero_columns = [paddle.zeros_like(x[:, :, :1])] * padding
            x = paddle.concat([x, *zero_columns], axis=2)
        return patchify(x[:, :span, :span], self.merge, channels_first=True)


@dataclass(frozen=True)
class AlignerConfig:
    """Names the linear layers of DeepSeek-VL's projector, which its authors call the aligner."""

    hidden: int
    layers: tuple[str, ...]  # Each of these gives `hidden` outputs.
    halves: tuple[str, ...] = ()  # With two towers, these first take each one to half of `hidden`.


class Aligner(nn.Layer):
    """Projects each tower's [rows, width], given in the order of `widths`, to one [rows, hidden]."""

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
