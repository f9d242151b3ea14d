"""Writes the adapters of this folder, and samples of what PEFT merges them to. Needs torch and peft."""

import json
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

HERE = Path(__file__).parent
STRIDE = 101
ADAPTERS = {
    "plain": (
        "smolvlm",
        {
            "target_modules": ["q_proj", "down_proj", "fc1", "proj", "patch_embedding", "position_embedding"],
            "rank_pattern": {"down_proj": 3, r"^model\.text_model\.layers\.1\..*": 1},
            "alpha_pattern": {"fc1": 7},
            "modules_to_save": ["post_layernorm", "norm"],
            "bias": "all",
        },
    ),
    "dora": (
        "smolvlm",
        {
            "target_modules": ["v_proj", "patch_embedding", "embed_tokens", "lm_head"],
            "use_dora": True,
            "use_rslora": True,
        },
    ),
    "bias": (
        "deepseek-vl-hf",
        {"target_modules": ["fc2", "linear1"], "lora_bias": True, "bias": "lora_only"},
    ),
    "renamed": ("paddleocr-vl", {"target_modules": ["k_proj", "linear_2", "lm_head"]}),
}

for name, (fixture, options) in ADAPTERS.items():
    torch.manual_seed(0)
    checkpoint = HERE.parents[1] / "golden" / fixture / "checkpoint"
    model = AutoModelForImageTextToText.from_pretrained(checkpoint, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=2, lora_alpha=3, **options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    folder = HERE / name
    model.save_pretrained(folder, safe_serialization=name != "dora", save_embedding_layers=False)
    (folder / "README.md").unlink()
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = fixture
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2) + "\n")
    with tempfile.TemporaryDirectory() as saved:
        model.merge_and_unload().save_pretrained(saved)
        merged = load_file(Path(saved) / "model.safetensors")
        samples = {key: tensor.flatten()[::STRIDE].clone() for key, tensor in merged.items()}
    save_file(samples, folder / "merged.safetensors")
