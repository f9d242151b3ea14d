"""The folder that FastDeploy serves from: a flat config of ours beside links to the checkpoint's files."""

import hashlib
import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastdeploy_vl import host
from fastdeploy_vl.checkpoint.files import read_json
from fastdeploy_vl.checkpoint.source import WRAPPED_KEY, wrap_config
from fastdeploy_vl.errors import CheckpointError, FastDeployVLError
from fastdeploy_vl.layers.kit import Heads
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.plugin.choice import QUERY_RATIOS

PLUGIN_NAME = "fastdeploy_vl"
# FastDeploy picks behaviour by substrings of this and of the model type, such as "Qwen" and "ernie".
ARCHITECTURE = "FastDeployVlForConditionalGeneration"
IMAGES_KEY = "fastdeploy_vl_images"  # in a request's multimodal_inputs

_LINKED = (".json", ".jinja", ".safetensors")


def is_prepared(folder: str) -> bool:
    try:
        return read_json(Path(folder) / "config.json").get("architectures") == [ARCHITECTURE]
    except CheckpointError:
        return False


def served_decoder(config: DecoderConfig) -> DecoderConfig:
    """With key heads repeated, if FastDeploy's attention is not compiled for the model's ratio."""
    shape = config.attention
    if isinstance(shape, Heads) and shape.heads // shape.kv_heads not in QUERY_RATIOS:
        return replace(config, attention=replace(shape, kv_heads=shape.heads))
    return config


def flat_config(family: Family, dtype: str) -> dict[str, Any]:
    """Every key that FastDeploy reads, since its defaults are wrong for us. It computes in `dtype`."""
    config = served_decoder(family.decoder)
    shape, mixture = config.attention, config.mixture
    flat: dict[str, Any] = {
        "architectures": [ARCHITECTURE],
        "model_type": PLUGIN_NAME,
        "dtype": dtype,  # without `torch_dtype`, FastDeploy's loaders take [in, out]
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
    return flat | {WRAPPED_KEY: wrap_config(family.checkpoint.config)}


def prepare_folder(family: Family, dtype: str = "bfloat16") -> Path:
    """Made once in the cache for each checkpoint and dtype, and renamed into place."""
    source = family.checkpoint.folder.resolve()
    config = json.dumps(flat_config(family, dtype), indent=1)
    names = sorted(
        path.name for path in source.iterdir() if path.suffix in _LINKED and path.name != "config.json"
    )
    digest = hashlib.sha256(os.fsencode(repr((str(source), config, names)))).hexdigest()[:16]
    folder = host.cache_folder() / "fastdeploy" / digest
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                draft = Path(scratch) / "model"
                draft.mkdir()
                (draft / "config.json").write_text(config)
                for name in names:
                    (draft / name).symlink_to(source / name)
                draft.rename(folder)
    except OSError as error:
        if not folder.exists():  # else another process was first
            raise FastDeployVLError(
                f"cannot prepare {folder} ({error}); set FASTDEPLOY_VL_CACHE to another folder"
            ) from error
    return folder
