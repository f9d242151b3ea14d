"""Linear layers, norms and embeddings. Each is given its tensors' prefix in the checkpoint."""

from paddle import Tensor, nn

from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import MatrixWeight, Part, bias_parameter, side_by_side, table_parameter
from fastdeploy_vl.ops import dense
from fastdeploy_vl.ops.dense import Activation


class Linear(nn.Layer):
    """Fuses linear layers that have the same input. `widths` maps each layer's prefix to its outputs.

    If `gated`, there are two layers of one width, and the result is activation(first) * second.
    """

    def __init__(
        self,
        placement: Placement,
        in_features: int,
        widths: dict[str, int],
        *,
        bias: bool,
        activation: Activation = Activation.IDENTITY,
        gated: bool = False,
        float_out: bool = False,
    ) -> None:
        super().__init__()
        parts = side_by_side({f"{prefix}.weight": (width, in_features) for prefix, width in widths.items()})
        bits = placement.weight_bits(part.name for part in parts)
        if float_out and placement.bits is None:
            # Routers need exact logits, and a tied embedding table needs floats.
            bits = None
        out_features = sum(widths.values())
        if gated:
            out_features //= 2
        self.weight = MatrixWeight(placement, parts, in_features, out_features, gated=gated, bits=bits)
        self.bias = bias_parameter(placement, widths) if bias else None
        self.activation = activation
        self.float_out = float_out

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return dense.linear(
            x, self.weight.matrix, self.bias, self.activation, residual, float_out=self.float_out
        )


class PatchProjection(nn.Layer):
    """A convolution as a linear layer over patches that are flattened as (row, column, channel)."""

    def __init__(self, placement: Placement, prefix: str, channels: int, size: int, width: int) -> None:
        super().__init__()
        shape = width, channels, size, size
        part = Part(
            f"{prefix}.weight",
            shape,
            view=lambda kernel: kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel)),
        )
        self.weight = MatrixWeight(placement, [part], size * size * channels, width)
        self.bias = bias_parameter(placement, {prefix: width})

    def forward(self, patches: Tensor, residual: Tensor | None = None) -> Tensor:
        return dense.linear(patches, self.weight.matrix, self.bias, residual=residual)


class Norm(nn.Layer):
    """RMSNorm, or LayerNorm if `centred`. Returns norm(x + residual) and x + residual."""

    def __init__(
        self, placement: Placement, prefix: str, width: int, epsilon: float, *, centred: bool = False
    ) -> None:
        super().__init__()
        self.weight = table_parameter(placement, f"{prefix}.weight", [width])
        self.bias = table_parameter(placement, f"{prefix}.bias", [width]) if centred else None
        self.epsilon = epsilon

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return dense.add_norm(x, residual, self.weight, self.bias, self.epsilon)


class Embedding(nn.Layer):
    def __init__(self, placement: Placement, prefix: str, rows: int, width: int) -> None:
        super().__init__()
        name = f"{prefix}.weight"
        self.weight = table_parameter(placement, name, [rows, width], placement.weight_dtype([name]))

    def forward(self, ids: Tensor) -> Tensor:
        return dense.embed(ids, self.weight)
