"""Makes the config.json that FastDeploy can read, for prepared and converted folders."""

from dataclasses import replace
from typing import Any

from fastdeploy_vl.checkpoint.source import WRAPPED_KEY, wrap_config
from fastdeploy_vl.layers.kit import Heads
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.models.family import Family

PLUGIN_NAME = "fastdeploy_vl"
# FastDeploy picks behaviour by substrings of this and of the model type, such as "Qwen" and "ernie".
ARCHITECTURE = "FastDeployVlForConditionalGeneration"
DEFAULT_DTYPE = "bfloat16"
# FastDeploy's attention is compiled for these numbers of query heads per KV head.
QUERY_RATIOS = (1, 2, 4, 5, 6, 7, 8, 12, 14, 16)


def served_decoder(config: DecoderConfig) -> DecoderConfig:
    """Repeats the KV heads, if FastDeploy's attention is not compiled for the model's ratio of heads."""
    shape = config.attention
    if isinstance(shape, Heads) and shape.heads // shape.kv_heads not in QUERY_RATIOS:
        return replace(config, attention=replace(shape, kv_heads=shape.heads))
    return config


def flat_config(family: Family, dtype: str = DEFAULT_DTYPE) -> dict[str, Any]:
    """Returns every key that FastDeploy reads, since its defaults are wrong for us. It runs in `dtype`."""
    config = served_decoder(family.decoder)
    shape = config.attention
    mixture = config.mixture
    flat: dict[str, Any] = {
        "architectures": [ARCHITECTURE],
        "model_type": PLUGIN_NAME,
        "dtype": dtype,  # Without `torch_dtype`, FastDeploy's loaders take [in, out].
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden,
        "intermediate_size": config.inner,
        "num_hidden_layers": config.layers,
        "num_attention_heads": shape.heads,
        "max_position_embeddings": config.context,
        "hidden_act": "silu",
        "rms_norm_eps": config.epsilon,
        "rope_theta": config.rope.base,
        "rope_scaling": None,
        "tie_word_embeddings": False,
    }
    if isinstance(shape, Heads):
        flat |= {"num_key_value_heads": shape.kv_heads, "head_dim": shape.head_dim}
    else:
        flat |= {
            "num_key_value_heads": shape.heads,
            "q_lora_rank": shape.query_rank,
            "kv_lora_rank": shape.rank,
            "qk_nope_head_dim": shape.nope_dim,
            "qk_rope_head_dim": shape.rope_dim,
            "v_head_dim": shape.value_dim,
        }
    if mixture:
        flat |= {
            "n_routed_experts": mixture.experts.count,
            "num_experts_per_tok": mixture.experts.routing.top_k,
            "moe_k": mixture.experts.routing.top_k,
            "moe_intermediate_size": mixture.experts.inner,
            "moe_layer_start_index": min(mixture.layers, default=0),
        }
    return flat | {WRAPPED_KEY: wrap_config(family.checkpoint)}
