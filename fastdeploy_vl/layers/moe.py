"""The embedded kit's router and routed experts."""

from paddle import Tensor, nn

from fastdeploy_vl.layers.dense import Linear
from fastdeploy_vl.layers.kit import Experts
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import MatrixWeight, Part, side_by_side, table_parameter
from fastdeploy_vl.ops import moe


class Router(nn.Layer):
    def __init__(self, placement: Placement, prefix: str, hidden: int, experts: Experts) -> None:
        super().__init__()
        self.gate = Linear(placement, hidden, {prefix: experts.count}, bias=False, float_out=True)
        correction = f"{prefix}.e_score_correction_bias"
        self.correction = (
            table_parameter(placement, correction, [experts.count]) if experts.corrected else None
        )
        self.routing = experts.routing

    def logits(self, x: Tensor) -> Tensor:
        """Returns float32 logits, since two experts' scores can be closer than 16 bits tell apart."""
        return self.gate(x)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return moe.route(self.logits(x), self.correction, self.routing)


class RoutedExperts(nn.Layer):
    def __init__(self, placement: Placement, prefix: str, hidden: int, experts: Experts) -> None:
        super().__init__()
        count = experts.count
        inner = experts.inner
        gate_up = []
        down = []
        for index in range(count):
            halves = {f"{prefix}.{index}.{half}_proj.weight": (inner, hidden) for half in ("gate", "up")}
            gate_up += side_by_side(halves, group=index)
            down.append(Part(f"{prefix}.{index}.down_proj.weight", (hidden, inner), group=index))
        # One op takes both matrices, so they get the same bits.
        bits = placement.weight_bits(part.name for part in gate_up + down)
        self.gate_up = MatrixWeight(placement, gate_up, hidden, inner, groups=count, gated=True, bits=bits)
        self.down = MatrixWeight(placement, down, inner, hidden, groups=count, bits=bits)

    def forward(self, x: Tensor, router: Router, shared: Tensor | None) -> Tensor:
        ids, weights = router(x)
        return moe.experts(x, ids, weights, self.gate_up.matrix, self.down.matrix, shared)
