"""Runs routed experts on FastDeploy's FusedMoE, with DeepSeek's weighting."""

from typing import Any

import paddle.nn.functional as F
from fastdeploy.model_executor.layers.moe.moe import FusedMoE
from paddle import Tensor, nn

from fastdeploy_vl.layers.kit import Experts
from fastdeploy_vl.layers.moe import Router
from fastdeploy_vl.plugin.worker.sources import Source


class FusedExperts(nn.Layer):
    """One layer's routed experts. `sources` lists the checkpoint's tensors that it needs."""

    def __init__(self, fd_config: Any, prefix: str, hidden: int, experts: Experts) -> None:
        super().__init__()
        routing = experts.routing
        layer_index = int(prefix.split(".")[-3])  # ...layers.<index>.mlp.experts
        self.moe = FusedMoE(
            fd_config=fd_config,
            renormalize=routing.normalize,
            moe_intermediate_size=experts.inner,
            num_experts=experts.count,
            top_k=routing.top_k,
            topk_method="noaux_tc" if experts.corrected else "",
            n_group=routing.groups,
            topk_group=routing.top_groups,
            routed_scaling_factor=routing.scale if experts.corrected else 1.0,
            layer_idx=layer_index,
            weight_key_map={
                "up_gate_proj_expert_weight_key": f"{prefix}.{{}}.up_gate_proj.weight",
                "down_proj_expert_weight_key": f"{prefix}.{{}}.down_proj.weight",
            },
        )
        self.sources = _expert_sources(self.moe, prefix, hidden, experts)

    def forward(self, x: Tensor, router: Router, shared: Tensor | None) -> Tensor:
        if router.correction is not None:
            self.moe.gate_correction_bias = router.correction.reshape([1, -1])
        routing = router.routing
        # FastDeploy may widen the router's input to float32, which our 16-bit weights do not take.
        out = self.moe(x, lambda tokens: router.logits(tokens.astype(x.dtype)))
        # Except with noaux_tc, FastDeploy makes a token's weights sum to 1, whatever it is told.
        if router.correction is None and (not routing.normalize or routing.scale != 1):
            weight_sum = 1 if routing.normalize else _top_k_probability(x, router)
            out = (out.astype("float32") * (weight_sum * routing.scale)).astype(x.dtype)
        return out if shared is None else out + shared


def _top_k_probability(x: Tensor, router: Router) -> Tensor:
    """Returns the sum of the softmax weights of each token's chosen experts, as [tokens, 1]."""
    probabilities = F.softmax(router.logits(x))
    top_probabilities, _experts = probabilities.topk(router.routing.top_k)
    return top_probabilities.sum(-1, keepdim=True)


def _expert_sources(moe: nn.Layer, prefix: str, hidden: int, experts: Experts) -> list[Source]:
    """Lists every expert's matrices. Those of other ranks are checked, but have no parameter to go into."""
    matrices = [
        ("gate", (experts.inner, hidden), "up_gate_proj_weight"),
        ("up", (experts.inner, hidden), "up_gate_proj_weight"),
        ("down", (hidden, experts.inner), "down_proj_weight"),
    ]
    local_experts = range(moe.expert_id_offset, moe.expert_id_offset + moe.num_local_experts)
    sources = []
    for index in range(experts.count):
        for shard, shape, parameter in matrices:
            name = f"{prefix}.{index}.{shard}_proj.weight"
            target = parameter if index in local_experts else None
            sources.append(Source(name, shape, moe, target, shard=(index, shard)))
    return sources
