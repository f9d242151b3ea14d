"""DeepSeek's projectors from tower features to decoder embeddings."""

import math
from itertools import pairwise
from typing import Literal

import paddle.nn.functional as F
from einops import rearrange
from paddle import Tensor, nn
from pydantic import BaseModel, Field, PositiveInt, model_validator

from fastdeploy_vl.layers.dense import Linear
from fastdeploy_vl.layers.placement import Placement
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
        steps = list(pairwise(settings.widths()))
        for index, (inputs, outputs) in enumerate(steps):
            name = (
                f"{prefix}.layers" if settings.projector_type == "linear" else f"{prefix}.layers.{2 * index}"
            )
            activation = Activation.GELU if index < len(steps) - 1 else Activation.IDENTITY
            self.layers.append(Linear(placement, inputs, {name: outputs}, bias=True, activation=activation))

    def forward(self, x: Tensor) -> Tensor:
        if self.merge > 1:
            span, extra = self.merged_span, max(self.merged_span - self.grid, 0)
            x = F.pad(x.reshape([-1, self.grid, self.grid, self.width]), [0, 0, 0, extra, 0, extra, 0, 0])
            pattern = "n (h dy) (w dx) c -> (n h w) (c dy dx)"
            x = rearrange(x[:, :span, :span], pattern, dy=self.merge, dx=self.merge)
        for layer in self.layers:
            x = layer(x)
        return x
