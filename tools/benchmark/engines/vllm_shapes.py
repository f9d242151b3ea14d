"""Writes the config files from which vLLM builds one of `tools.shapes`, with random weights of its own.

The sizes come from our random checkpoint. It omits settings for which we have defaults, so those that vLLM
requires are added here.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from tools.shapes import chat_template

Files = dict[str, dict[str, Any]]  # the content of each JSON file, by its name

_DEEPSEEK_DEFAULTS = {  # The authors' config class supplies these, and vLLM's does not.
    "architectures": ["DeepseekV2ForCausalLM"],
    "model_type": "deepseek_v2",
    "use_mla": True,
    "moe_layer_freq": 1,
    "n_group": 1,
    "topk_group": 1,
    "scoring_func": "softmax",
}
# These sizes belong to multi-head latent attention (MLA), and are 0 in a model without it.
_LATENT_SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_PATCHES = {"patch_size": 14, "temporal_patch_size": 1, "merge_size": 2}


def deepseek_decoder(config: dict[str, Any]) -> dict[str, Any]:
    """Returns vLLM's config for the decoder within a DeepSeek-VL2 or DeepSeek-OCR config."""
    decoder: dict[str, Any] = _DEEPSEEK_DEFAULTS | config["language_config"] | {"auto_map": {}}
    if not decoder["use_mla"]:
        decoder |= dict.fromkeys(_LATENT_SIZES, 0)
    return decoder


def write_folder(checkpoint: Path, cache: Path) -> Path:
    """Writes a shape's files for vLLM, and returns their folder.

    The folder is named after its contents, since vLLM finds its compiled code by the model's path.
    """
    config = json.loads((checkpoint / "config.json").read_text())
    if config["model_type"] not in _FAMILIES:
        raise SystemExit(f"vLLM needs a real checkpoint for {config['model_type']}")
    tokenizer = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    files = _FAMILIES[config["model_type"]](config, tokenizer)
    files["tokenizer.json"] = json.loads(tokenizer.to_str())
    files["tokenizer_config.json"] |= json.loads((checkpoint / "tokenizer_config.json").read_text())
    files["tokenizer_config.json"]["tokenizer_class"] = "PreTrainedTokenizerFast"

    folder = cache / hashlib.sha256(json.dumps(files).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def _deepseek(config: dict[str, Any], tokenizer: Tokenizer) -> Files:
    tokenizer.add_special_tokens(["<pad>", "<image>", "<|User|>", "<|Assistant|>"])
    template = chat_template("<image>\n")
    if "candidate_resolutions" in config:  # DeepSeek-VL2
        template = f"<|User|>: {template}\n\n<|Assistant|>:"
        processor = {"patch_size": 14, "downsample_ratio": 2}
        resolutions = config["candidate_resolutions"]
    else:  # DeepSeek-OCR
        processor = {"patch_size": 16, "downsample_ratio": 4}
        resolutions = [[1024, 1024]]
    views = {"candidate_resolutions": resolutions}
    return {
        "config.json": config | views | {"tile_tag": "2D", "language_config": deepseek_decoder(config)},
        "processor_config.json": processor | views | {"processor_class": "DeepseekVLV2Processor"},
        "tokenizer_config.json": {"chat_template": "{{ bos_token }}" + template, "pad_token": "<pad>"},
    }


def _dots_ocr(config: dict[str, Any], tokenizer: Tokenizer) -> Files:
    tokenizer.add_special_tokens(["<|video_pad|>"])
    added_config = {
        "architectures": ["DotsOCRForCausalLM"],
        "image_token_id": tokenizer.token_to_id("<|imgpad|>"),
        "video_token_id": tokenizer.token_to_id("<|video_pad|>"),
    }
    area = {"min_pixels": 3136, "max_pixels": 11_289_600}
    return {
        "config.json": config | added_config,
        "preprocessor_config.json": _PATCHES | area | {"image_processor_type": "Qwen2VLImageProcessor"},
        "tokenizer_config.json": {"chat_template": chat_template("<|img|><|imgpad|><|endofimg|>")},
    }


def _paddleocr_vl(config: dict[str, Any], tokenizer: Tokenizer) -> Files:
    start, placeholder, end = "<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"
    added_config = {
        "vision_start_token_id": tokenizer.token_to_id(start),
        "vision_end_token_id": tokenizer.token_to_id(end),
    }
    area = {"min_pixels": 147_384, "max_pixels": 2_822_400}
    classes = {"image_processor_type": "PaddleOCRVLImageProcessor", "processor_class": "PaddleOCRVLProcessor"}
    return {
        "config.json": config | added_config,
        "preprocessor_config.json": _PATCHES | area | classes,
        "tokenizer_config.json": {
            "chat_template": chat_template(start + placeholder + end),
            "image_token": placeholder,
        },
    }


_FAMILIES = {"deepseek_vl_v2": _deepseek, "dots_ocr": _dots_ocr, "paddleocr_vl": _paddleocr_vl}
