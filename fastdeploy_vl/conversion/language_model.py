"""Extracts a checkpoint's decoder, as PaddleNLP's LlamaForCausalLM or Qwen2ForCausalLM loads it."""

import json

from fastdeploy_vl.checkpoint.files import read_bytes
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.conversion.shards import Entry
from fastdeploy_vl.conversion.writer import Contents
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.inputs.tokenizer import Tokenizer
from fastdeploy_vl.layers.kit import Heads
from fastdeploy_vl.models.decoder_config import DecoderConfig
from fastdeploy_vl.models.family import Family

_TOKENIZER_FILES = ("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt")
# The chat template expects image parts, and the others name classes that PaddleNLP lacks.
_MULTIMODAL_KEYS = ("chat_template", "processor_class", "auto_map", "extra_special_tokens")


def language_model(family: Family) -> Contents:
    """Returns the contents of a folder that holds the decoder and its tokenizer alone."""
    decoder = family.decoder
    heads = _supported_heads(decoder)
    name = "Qwen2" if decoder.qkv_bias else "Llama"
    model_type = name.lower()
    entries = _entries(family, model_type)
    tokenizer = Tokenizer(family.checkpoint)
    ids = {role: tokenizer.id_of(token) for role, token in tokenizer.roles.items()}
    config = {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": model_type,
        "dtype": entries[f"{model_type}.embed_tokens.weight"].source.dtype.name,
        "vocab_size": decoder.vocab_size,
        "hidden_size": decoder.hidden,
        "intermediate_size": decoder.inner,
        "num_hidden_layers": decoder.layers,
        "num_attention_heads": heads.heads,
        "num_key_value_heads": heads.kv_heads,
        "max_position_embeddings": decoder.context,
        "rms_norm_eps": decoder.epsilon,
        "rope_theta": decoder.rope.base,
        "rope_scaling_type": None if decoder.rope.stretch == 1 else "linear",
        "rope_scaling_factor": decoder.rope.stretch,
        "tie_word_embeddings": "lm_head.weight" not in entries,
        "bos_token_id": ids.get("bos_token"),
        "eos_token_id": ids.get("eos_token"),
        "pad_token_id": ids.get("pad_token", ids.get("eos_token")),
    }
    files = _tokenizer_files(family.checkpoint, tokenizer, name)
    metadata = {"format": "np"}  # PaddleNLP refuses "pd" and "pt".
    return Contents(config, list(entries.values()), files, lambda _shard: metadata)


def _supported_heads(decoder: DecoderConfig) -> Heads:
    """Returns the decoder's attention heads. Rejects a decoder that is neither a Llama nor a Qwen2."""
    heads = decoder.attention
    if decoder.mixture and decoder.mixture.layers:
        obstacle = "a mixture of experts"
    elif not isinstance(heads, Heads):
        obstacle = "latent attention"
    elif decoder.rope.sections:
        obstacle = "3D rotary positions"
    elif heads.heads * heads.head_dim != decoder.hidden:
        obstacle = "a head_dim other than hidden_size / num_attention_heads"
    elif decoder.out_bias or decoder.mlp_bias:
        obstacle = "biases beyond those of q, k and v"
    elif decoder.qkv_bias and decoder.rope.stretch != 1:
        obstacle = "both attention biases and scaled rotary positions"
    else:
        return heads
    raise CheckpointError(
        f"a decoder is written alone only as PaddleNLP's Llama or Qwen2, and this one has {obstacle}"
    )


def _entries(family: Family, root: str) -> dict[str, Entry]:
    """Returns the decoder's tensors under PaddleNLP's names, where `root` replaces their prefix."""
    decoder = family.decoder
    entries = {}
    for name, tensor in family.tensors().items():
        if name.startswith(f"{decoder.prefix}."):
            new_name = root + name.removeprefix(decoder.prefix)
        elif name == f"{decoder.head}.weight":
            new_name = "lm_head.weight"
        else:
            continue
        if tensor.bits:
            raise CheckpointError(
                f"{tensor.name} is quantized, which PaddleNLP cannot load: convert the original checkpoint"
            )
        transposed = len(tensor.shape) == 2 and ".embed_tokens." not in new_name
        entries[new_name] = Entry(new_name, tensor, transposed)
    return entries


def _tokenizer_files(checkpoint: Checkpoint, tokenizer: Tokenizer, name: str) -> dict[str, bytes]:
    """Returns the files for PaddleNLP's fast tokenizer, which takes its rules from tokenizer.json."""
    files = {}
    for file_name in _TOKENIZER_FILES:
        path = checkpoint.folder / file_name
        if path.exists():
            files[file_name] = read_bytes(path)

    # Llama's class would otherwise add a BOS token to each text, and an unknown token past the vocabulary.
    settings: dict[str, object] = {"add_bos_token": False, "unk_token": None}
    for key, value in checkpoint.json("tokenizer_config.json").items():
        if key not in _MULTIMODAL_KEYS:
            settings[key] = value
    settings["tokenizer_class"] = f"{name}TokenizerFast"
    files["tokenizer_config.json"] = json.dumps(settings, indent=2).encode()
    files["tokenizer.json"] = tokenizer.backend.to_str().encode()
    return files
