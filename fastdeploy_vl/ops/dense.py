"""The ops that treat every token alike: embedding, linear layers and norms."""

from enum import IntEnum

import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fastdeploy_vl.ops import limits, native
from fastdeploy_vl.ops.low_rank import SELECTED
from fastdeploy_vl.ops.matrix import Matrix
from fastdeploy_vl.ops.strides import contiguous

_QUICK_GELU_SLOPE = 1.702
# Up to this many rows a GPU is bound by reading the weights, and our kernel runs. Beyond them cuBLAS runs.
_MAX_KERNEL_ROWS = 64


class Activation(IntEnum):
    """Mirrors `FdvlActivation` of fdvl_ops.h."""

    IDENTITY = 0
    SILU = 1
    GELU = 2
    GELU_TANH = 3
    QUICK_GELU = 4

    def reference(self, x: Tensor) -> Tensor:
        if self is Activation.IDENTITY:
            return x
        if self is Activation.QUICK_GELU:
            return x * F.sigmoid(x * _QUICK_GELU_SLOPE)
        if self is Activation.SILU:
            return F.silu(x)
        return F.gelu(x, approximate=self is Activation.GELU_TANH)

    def gated_reference(self, x: Tensor) -> Tensor:
        """Returns activation(first half) * second half, for the halves of the last axis."""
        gate, up = paddle.chunk(x, 2, axis=-1)
        return self.reference(contiguous(gate)) * contiguous(up)


def embed(ids: Tensor, table: Tensor) -> Tensor:
    """Looks up int32 ids [rows] as [rows, width]: in float32 on the CPU, elsewhere in the table's type."""
    if not native.gpu_of(table) and native.library():
        return native.call("embed", table, ids)[0]
    outputs = native.try_kernel("embed", table, ids)
    return outputs[0] if outputs else embed_reference(ids, table)


def embed_reference(ids: Tensor, table: Tensor) -> Tensor:
    rows = F.embedding(ids, table)
    return rows if native.gpu_of(table) else rows.astype("float32")


def linear(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    activation: Activation = Activation.IDENTITY,
    residual: Tensor | None = None,
    *,
    float_out: bool = False,
) -> Tensor:
    """Returns activation(x @ weight + bias) + residual. A gated weight gives activation(gate) * up.

    [rows, groups * in] -> [rows, groups * out]. `float_out` gives float32, without rounding to the type of
    `x` first.
    """
    layout = weight.layout
    op = "linear"
    tensors = (x, weight.tensor, bias, residual)
    attributes = (layout.in_features, layout.out_features, layout.gated, layout.tag, layout.bits or 0)
    options = (*attributes, int(activation), float_out)
    arguments = [*tensors, *options]
    if weight.factors and (selection := SELECTED.get()):
        op = "adapted_linear"
        arguments = [*tensors, weight.factors.tensors(selection), *options, *weight.factors.later_parts]

    if weight.packed:
        return native.call(op, *arguments)[0]
    if not native.in_graph(x) and native.gpu_of(x):
        # After cuBLAS, Paddle's operators would need six times a gated layer's output in memory.
        prefers_kernel = float_out or layout.gated or x.shape[0] <= _MAX_KERNEL_ROWS or native.RECORDING.get()
        fits_kernel = x.dtype != paddle.float32 and limits.supports_widths(layout.in_features)
        if layout.bits or (prefers_kernel and fits_kernel):
            outputs = native.try_kernel(op, *arguments)
            if outputs:
                return outputs[0]

    if float_out:
        x = x.astype("float32")
        if residual is not None:
            residual = residual.astype("float32")
    return linear_reference(x, weight, bias, activation, residual)


def linear_reference(
    x: Tensor,
    weight: Matrix,
    bias: Tensor | None = None,
    activation: Activation = Activation.IDENTITY,
    residual: Tensor | None = None,
) -> Tensor:
    layout = weight.layout
    if layout.groups == 1:
        out = paddle.matmul(x, weight.group(0, x.dtype))
    else:
        matrices = weight.tensor.astype(x.dtype)  # A grouped matrix is never quantized here.
        inputs = x.reshape([x.shape[0], layout.groups, -1])
        by_group = paddle.matmul(inputs.transpose([1, 0, 2]), matrices)
        out = contiguous(by_group.transpose([1, 0, 2]))
    if weight.factors and (selection := SELECTED.get()):
        group_inputs = enumerate(x.chunk(layout.groups, axis=1))
        updates = [weight.factors.reference(rows, group, selection) for group, rows in group_inputs]
        out = out + (updates[0] if layout.groups == 1 else paddle.stack(updates, axis=1))
    if bias is not None:
        out = out + bias.astype(x.dtype)
    out = activation.gated_reference(out) if layout.gated else activation.reference(out)
    out = out.flatten(1)
    return out if residual is None else out + residual


def add_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Returns norm(x + residual) and x + residual, both [rows, width].

    The norm is LayerNorm if there is a bias, and RMSNorm if not.
    """
    if outputs := native.try_kernel("add_norm", x, residual, weight, bias, epsilon):
        return outputs[0], x if residual is None else outputs[1]
    return add_norm_reference(x, residual, weight, bias, epsilon)


def add_norm_reference(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    x = contiguous(x)
    total = x if residual is None else (x.astype("float32") + residual.astype("float32")).astype(x.dtype)
    wide = total.astype("float32")
    if bias is not None:
        wide = wide - _row_means(wide)
    # With oneDNN on, Paddle's predictor would run `square` in place, on values that are still needed.
    out = wide * paddle.rsqrt(_row_means(wide * wide) + epsilon) * weight
    return (out if bias is None else out + bias).astype(x.dtype), total


def _row_means(x: Tensor) -> Tensor:
    """Avoids `mean` in a graph, since with oneDNN on, Paddle's predictor prints a line for each."""
    return x.sum(-1, keepdim=True) / x.shape[-1] if native.in_graph(x) else x.mean(-1, keepdim=True)
