"""Mixture of experts: routing, and the routed experts as one op."""

from dataclasses import astuple, dataclass

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.devices import device_of
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.dense import Activation
from fastdeploy_vl.ops.low_rank import SELECTED
from fastdeploy_vl.ops.matrix import Matrix


@dataclass(frozen=True)
class Routing:
    """The settings of `FdvlMoeRoute` in fdvl_ops.h, in its order."""

    top_k: int
    groups: int = 1
    top_groups: int = 1
    sigmoid: bool = False
    normalize: bool = False
    scale: float = 1.0


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Picks each token's experts, best first, from float32 logits [tokens, experts].

    Returns int32 ids and float32 weights, both [tokens, top_k]. `bias` is noaux_tc's correction: it sways
    the choice, but not the weights.
    """
    outputs = native.try_kernel("moe_route", logits, bias, *astuple(routing))
    return (outputs[0], outputs[1]) if outputs else route_reference(logits, bias, routing)


def route_reference(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    scores = F.sigmoid(logits) if routing.sigmoid else F.softmax(logits)
    choice = scores if bias is None else scores + bias
    if routing.top_groups < routing.groups:
        grouped = choice.reshape([logits.shape[0], routing.groups, -1])
        experts_counted = min(1 if bias is None else 2, grouped.shape[-1])
        group_scores = grouped.topk(experts_counted)[0].sum(-1)
        kept = F.one_hot(_best(group_scores, routing.top_groups), routing.groups).sum(1)
        choice = (grouped * kept.unsqueeze(-1)).flatten(1)
    ids = _best(choice, routing.top_k)
    weights = paddle.take_along_axis(scores, ids, axis=1)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return ids.astype("int32"), weights * routing.scale


def _best(scores: Tensor, count: int) -> Tensor:
    return paddle.argsort(scores, descending=True, stable=True)[:, :count].contiguous()


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, shared: Tensor | None
) -> Tensor:
    """Returns `shared` plus the weighted sum of each token's SwiGLU experts, as [tokens, hidden]."""
    op = "moe_experts"
    factors = []
    if gate_up.factors and down.factors and (selection := SELECTED.get()):
        op = "adapted_experts"
        factors = [gate_up.factors.tensors(selection), down.factors.tensors(selection)]
    if gate_up.packed or native.gpu_of(x):
        tensors = (x, ids, weights, gate_up.tensor, down.tensor, shared)
        attributes = (down.layout.in_features, gate_up.layout.tag, down.layout.tag, down.layout.bits or 0)
        outputs = native.try_kernel(op, *tensors, *factors, *attributes)
        if outputs:
            return outputs[0]
    return experts_reference(x, ids, weights, gate_up, down, shared)


def experts_reference(
    x: Tensor, ids: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, shared: Tensor | None
) -> Tensor:
    out = (paddle.zeros_like(x) if shared is None else shared).astype("float32")
    chosen = ids.numpy()
    for expert in np.unique(chosen).tolist():
        picks = to_tensor(np.flatnonzero(chosen == expert), device_of(x))
        tokens = picks // ids.shape[1]
        inner = Activation.SILU.gated_reference(_product(x[tokens], gate_up, expert, tokens))
        result = _product(inner, down, expert, tokens).astype("float32")
        out = paddle.index_add(out, tokens, 0, result * weights.flatten()[picks].unsqueeze(1))
    return out.astype(x.dtype)


def _product(x: Tensor, matrix: Matrix, expert: int, tokens: Tensor) -> Tensor:
    out = paddle.matmul(x, matrix.group(expert, x.dtype))
    if matrix.factors and (selection := SELECTED.get()):
        return out + matrix.factors.reference(x, expert, selection.of_rows(tokens))
    return out
