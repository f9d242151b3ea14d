"""The sizes of the published models, for checkpoints with random weights."""

import copy
import math
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Shape:
    """Describes a model without its weights: its config.json, special tokens and other files."""

    config: dict[str, Any]
    special_tokens: list[str]  # BOS, EOS, then any others
    files: dict[str, Any] = field(default_factory=dict)  # further JSON files
    # Some sizes are not in config.json, and a model reads them from its tensors' shapes. A model that departs
    # from the published sizes lists those shapes here, by tensor name.
    telling_tensors: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def with_layers(self, max_layers: int) -> "Shape":
        """Returns a copy whose decoder and vision tower have at most `max_layers` layers each.

        DeepSeek's towers stay whole, since vLLM cannot cut them.
        """
        config = copy.deepcopy(self.config)
        nested = [config.get(name, {}) for name in ("language_config", "text_config", "vision_config")]
        for part in (config, *nested):
            if "num_hidden_layers" in part:
                part["num_hidden_layers"] = min(part["num_hidden_layers"], max_layers)
        return replace(self, config=config)

    def with_config(self, changes: dict[str, Any]) -> "Shape":
        """Returns a copy with these values in its config. A dict is merged into the one that is there."""
        config = copy.deepcopy(self.config)
        for key, value in changes.items():
            if isinstance(value, dict):
                config[key] = config.get(key, {}) | value
            else:
                config[key] = value
        return replace(self, config=config)


_DEEPSEEK_TOKENS = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]


def _deepseek_vl2(hidden: int, heads: int, **language: Any) -> Shape:
    # An image may be cut into any grid of at most 9 tiles, each 384 pixels square.
    grids = [(columns, rows) for columns in range(1, 10) for rows in range(1, 9 // columns + 1)]
    grids.sort(key=math.prod)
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
        "candidate_resolutions": [[384 * columns, 384 * rows] for columns, rows in grids],
        "vision_config": {"width": 1152, "layers": 27, "patch_size": 14, "mlp_ratio": 3.7362},
        "projector_config": {"n_embed": hidden},
        "language_config": common | language,
    }
    return Shape(config, _DEEPSEEK_TOKENS)


def _deepseek_ocr(architecture: str, towers: dict[str, Any], projector_input_dim: int) -> Shape:
    """Returns a DeepSeek-OCR shape, whose vision encoder is SAM and the given `towers`.

    The decoder is DeepSeek-VL2-tiny's with a longer context. Its sizes are stated both at the top of the
    config and in `language_config`.
    """
    language = _DEEPSEEK_VL2_TINY.config["language_config"] | {"max_position_embeddings": 8192}
    sam = {"width": 768, "layers": 12, "heads": 12, "global_attn_indexes": [2, 5, 8, 11]}
    config = {
        "model_type": "deepseek_vl_v2",
        "architectures": [architecture],
        "vision_config": {"image_size": 1024, "width": {"sam_vit_b": sam, **towers}},
        "projector_config": {"projector_type": "linear", "input_dim": projector_input_dim, "n_embed": 1280},
        "language_config": language,
        **language,
    }
    return Shape(config, _DEEPSEEK_TOKENS)


def _deepseek_vl(hidden: int, vision: dict[str, Any], aligner: str, **language: Any) -> dict[str, Any]:
    return {
        "model_type": "multi_modality",
        "vision_config": vision,
        "aligner_config": {
            "cls": "MlpProjector",
            "params": {"projector_type": aligner, "depth": 2, "input_dim": 1024, "n_embed": hidden},
        },
        "language_config": {
            "hidden_size": hidden,
            "vocab_size": 102400,
            "max_position_embeddings": 16384,
            **language,
        },
    }


def chat_template(marker: str) -> str:
    """Returns a minimal chat template, which writes `marker` for each image."""
    parts = "{% for p in m.content %}{{ p.text if p.type == 'text' else '" + marker + "' }}{% endfor %}"
    turn = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    return "{% for m in messages %}" + turn + "{% endfor %}"


def _template_file(marker: str) -> dict[str, Any]:
    return {"chat_template.json": {"chat_template": chat_template(marker)}}


_DEEPSEEK_VL2_TINY = _deepseek_vl2(
    1280, 10, num_hidden_layers=12, intermediate_size=6848, moe_intermediate_size=896, use_mla=False
)
_SIGLIP_LARGE = {"model_name": "siglip_large_patch16_384", "image_size": 384, "select_layer": -1}
_SAM_AND_SIGLIP = {
    "high_res_cfg": {"model_name": "sam_b_downsample", "image_size": 1024},
    "low_res_cfg": _SIGLIP_LARGE,
}
_SMOLVLM_TOKENS = ["<fake_token_around_image>", "<image>", "<global-img>"]
_DOTS_MARKER = ["<|img|>", "<|imgpad|>", "<|endofimg|>"]
_PADDLEOCR_MARKER = ["<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"]

SHAPES = {
    "deepseek-vl-1.3b-chat": Shape(
        _deepseek_vl(
            2048,
            {"cls": "CLIPVisionTower", "params": _SIGLIP_LARGE},
            "mlp_gelu",
            intermediate_size=5632,
            num_attention_heads=16,
            num_hidden_layers=24,
        ),
        _DEEPSEEK_TOKENS,
        {"preprocessor_config.json": {"image_size": 384, "image_mean": 0.5, "image_std": 0.5}},
    ),
    "deepseek-vl-7b-chat": Shape(
        _deepseek_vl(
            4096,
            {"cls": "HybridVisionTower", "params": _SAM_AND_SIGLIP},
            "low_high_hybrid_split_mlp_gelu",
            intermediate_size=11008,
            num_attention_heads=32,
            num_hidden_layers=30,
        ),
        _DEEPSEEK_TOKENS,
        {"preprocessor_config.json": {"image_size": 1024, "do_normalize": False}},
    ),
    "smolvlm-256m-instruct": Shape(
        {
            "model_type": "idefics3",
            "scale_factor": 4,
            "text_config": {
                "hidden_size": 576,
                "intermediate_size": 1536,
                "num_hidden_layers": 30,
                "num_attention_heads": 9,
                "num_key_value_heads": 3,
                "max_position_embeddings": 8192,
                "vocab_size": 49280,
            },
            "vision_config": {
                "hidden_size": 768,
                "intermediate_size": 3072,
                "num_hidden_layers": 12,
                "num_attention_heads": 12,
                "image_size": 512,
                "patch_size": 16,
            },
        },
        ["<|im_start|>", "<end_of_utterance>", *_SMOLVLM_TOKENS],
        _template_file("<image>")
        | {
            "preprocessor_config.json": {
                "size": {"longest_edge": 2048},
                "max_image_size": {"longest_edge": 512},
            },
            "processor_config.json": {"image_seq_len": 64},
        },
    ),
    "dots-ocr": Shape(
        {
            "model_type": "dots_ocr",
            "hidden_size": 1536,
            "intermediate_size": 8960,
            "num_hidden_layers": 28,
            "num_attention_heads": 12,
            "num_key_value_heads": 2,
            "max_position_embeddings": 131072,
            "rope_theta": 1000000,
            "vocab_size": 151936,
            "vision_config": {"num_hidden_layers": 42},
        },
        ["<|endoftext|>", "<|endofassistant|>", *_DOTS_MARKER],
        _template_file("".join(_DOTS_MARKER)),
    ),
    "paddleocr-vl": Shape(
        {  # This config is complete, since FastDeploy reads it itself.
            "model_type": "paddleocr_vl",
            "architectures": ["PaddleOCRVLForConditionalGeneration"],
            "torch_dtype": "bfloat16",
            "tie_word_embeddings": False,
            "hidden_act": "silu",
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 18,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500000,
            "rope_scaling": {"mrope_section": [16, 24, 24], "rope_type": "default"},
            "rope_is_neox_style": True,
            "vocab_size": 103424,
            "image_token_id": 259,
            "vision_config": {
                "hidden_size": 1152,
                "intermediate_size": 4304,
                "num_hidden_layers": 27,
                "num_attention_heads": 16,
                "image_size": 384,
                "patch_size": 14,
                "num_channels": 3,
                "spatial_merge_size": 2,
                "hidden_act": "gelu_pytorch_tanh",
                "layer_norm_eps": 1e-6,
            },
        },
        ["<s>", "</s>", *_PADDLEOCR_MARKER],
        _template_file("".join(_PADDLEOCR_MARKER)),
    ),
    "deepseek-ocr": _deepseek_ocr(
        "DeepseekOCRForCausalLM", {"clip-l-14-224": {"width": 1024, "layers": 24, "heads": 16}}, 2048
    ),
    "deepseek-ocr-2": _deepseek_ocr("DeepseekOCR2ForCausalLM", {"qwen2-0-5b": {"dim": 896}}, 896),
    "deepseek-vl2-tiny": _DEEPSEEK_VL2_TINY,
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
