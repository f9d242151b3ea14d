"""Defines the transformer block that the towers share, and cuts images into patches."""

from collections.abc import Callable

import paddle
from paddle import Tensor, nn

from fastdeploy_vl.layers.dense import Linear, Norm
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.attention import varlen_attention
from fastdeploy_vl.ops.rope import rotate_qk


def patchify(maps: Tensor, size: int, *, channels_first: bool = False) -> Tensor:
    """Cuts [n, height, width, channels] into squares of `size`, and returns a row for each.

    A row's values are ordered as (row, column, channel), or with `channels_first` as (channel, row, column).
    This does not use einops, which cannot split an axis whose size an exported graph leaves open.
    """
    _, height, width, channels = maps.shape
    cut = maps.reshape([-1, height // size, size, width // size, size, channels])
    if not (channels_first or native.in_graph(maps) or native.gpu_of(maps)):
        # On the CPU, Paddle transposes value by value, which is ten times slower than this.
        lines = paddle.split(cut.flatten(-2), size, axis=2)
        return paddle.concat(lines, axis=-1).reshape([-1, size * size * channels])
    axes = [0, 1, 3, 5, 2, 4] if channels_first else [0, 1, 3, 2, 4, 5]
    return cut.transpose(axes).reshape([-1, size * size * channels])


def gpu_values_per_patch(width: int, inner: int) -> int:
    """Returns an upper estimate of the activations that a tower holds at once on a GPU.

    After cuBLAS, the bias and the activation each copy the MLP's inner values, so two sets are alive.
    """
    return 8 * width + 2 * inner


class VitBlock(nn.Layer):
    """Runs pre-norm attention and an MLP over packed patches. A subclass makes the layers."""

    attention_norm: Norm
    qkv: Linear
    out: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.scale = (width // heads) ** -0.5
        # A runtime may put its own kernel here.
        self.attention: Callable[[Tensor, Tensor, int, float], Tensor] = varlen_attention

    def forward(self, x: Tensor, cu_seqlens: Tensor, cos_sin: Tensor | None = None) -> Tensor:
        # The one name `branch` is used for each step, so that the step before is freed at once.
        branch = self.attention_norm(x)[0]
        branch = self.qkv(branch)
        branch = self._attend(branch, cu_seqlens, cos_sin)
        x = self.out(branch, x)  # A linear layer adds its second argument as the residual.
        del branch

        branch = self.mlp_norm(x)[0]
        branch = self.up(branch)
        return self.down(branch, x)

    def _attend(self, qkv: Tensor, cu_seqlens: Tensor, cos_sin: Tensor | None) -> Tensor:
        rotated = qkv if cos_sin is None else rotate_qk(qkv, cos_sin)
        return self.attention(rotated, cu_seqlens, self.heads, self.scale)
