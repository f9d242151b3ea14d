"""The sizes of the published models, for checkpoints with random weights."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Shape:
    config: dict[str, Any]
    special_tokens: list[str]  # BOS, EOS, then any others
    files: dict[str, Any] = field(default_factory=dict)  # further JSON files


_DEEPSEEK_TOKENS = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]


def _deepseek_vl2(hidden: int, heads: int, **language: Any) -> Shape:
    grids = sorted(((w, h) for w in range(1, 10) for h in range(1, 9 // w + 1)), key=lambda g: g[0] * g[1])
    common = {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "vocab_size": 129280,
        "max_position_embeddings": 4096,
        "q_lora_rank": None,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
    }
    config = {
        "model_type": "deepseek_vl_v2",
        "candidate_resolutions": [[384 * w, 384 * h] for w, h in grids],
        "vision_config": {"width": 1152, "layers": 27, "patch_size": 14, "mlp_ratio": 3.7362},
        "projector_config": {"n_embed": hidden},
        "language_config": common | language,
    }
    return Shape(config, _DEEPSEEK_TOKENS)


SHAPES = {
    "deepseek-vl2-tiny": _deepseek_vl2(
        1280, 10, num_hidden_layers=12, intermediate_size=6848, moe_intermediate_size=896, use_mla=False
    ),
    "deepseek-vl2-small": _deepseek_vl2(
        2048, 16, num_hidden_layers=27, intermediate_size=10944, moe_intermediate_size=1408, vocab_size=102400
    ),
    "deepseek-vl2": _deepseek_vl2(
        2560,
        32,
        num_hidden_layers=30,
        intermediate_size=12288,
        moe_intermediate_size=1536,
        n_routed_experts=72,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
        norm_topk_prob=True,
        routed_scaling_factor=2.0,
    ),
}
