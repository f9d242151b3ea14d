"""FastDeploy's FusedMoE, with DeepSeek's weighting."""

from typing import Any

import paddle.nn.functional as F
from fastdeploy.model_executor.layers.moe.moe import FusedMoE
from paddle import Tensor, nn

from fastdeploy_vl.layers.kit import Experts
from fastdeploy_vl.layers.moe import Router
from fastdeploy_vl.plugin.worker.sources import Source


class FusedExperts(nn.Layer):
    def __init__(self, fd_config: Any, prefix: str, hidden: int, experts: Experts) -> None:
        super().__init__()
        routing, inner = experts.routing, experts.inner
        self.moe = moe = FusedMoE(
            fd_config=fd_config,
            renormalize=routing.normalize,
            moe_intermediate_size=inner,
            num_experts=experts.count,
            top_k=routing.top_k,
            topk_method="noaux_tc" if experts.corrected else "",
            n_group=routing.groups,
            topk_group=routing.top_groups,
            routed_scaling_factor=routing.scale if experts.corrected else 1.0,
            layer_idx=int(prefix.split(".")[-3]),  # ...layers.<index>.mlp.experts
            weight_key_map={
                "up_gate_proj_expert_weight_key": f"{prefix}.{{}}.up_gate_proj.weight",
                "down_proj_expert_weight_key": f"{prefix}.{{}}.down_proj.weight",
            },
        )
        targets = {
            "gate": ((inner, hidden), "up_gate_proj_weight"),
            "up": ((inner, hidden), "up_gate_proj_weight"),
            "down": ((hidden, inner), "down_proj_weight"),
        }
        own = range(moe.expert_id_offset, moe.expert_id_offset + moe.num_local_experts)
        self.sources = [
            Source(
                f"{prefix}.{index}.{shard}_proj.weight",
                shape,
                moe,
                parameter if index in own else None,
                (index, shard),
            )
            for index in range(experts.count)
            for shard, (shape, parameter) in targets.items()
        ]

    def forward(self, x: Tensor, router: Router, shared: Tensor | None) -> Tensor:
        if router.correction is not None:
            self.moe.gate_correction_bias = router.correction.reshape([1, -1])
        routing = router.routing
        # FastDeploy may widen the router's input to float32, which our 16-bit weights do not take.
        out = self.moe(x, lambda tokens: router.logits(tokens.astype(x.dtype)))
        if router.correction is None and (not routing.normalize or routing.scale != 1):
            # But for noaux_tc, FastDeploy makes the weights sum to 1 whatever it is told.
            total = (
                1
                if routing.normalize
                else F.softmax(router.logits(x)).topk(routing.top_k)[0].sum(-1, keepdim=True)
            )
            out = (out.astype("float32") * (total * routing.scale)).astype(x.dtype)
        return out if shared is None else out + shared
