"""Chooses the YAML of FastDeploy's settings that suits a checkpoint."""

from pathlib import Path

from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.registry import FAMILIES

# The settings follow from a model's size, so later versions and fine-tunes get those of the original.
# Each key is a family's folder in `models`, with its decoder's hidden size and number of layers.
CONFIG_NAMES = {
    ("deepseek_vl2", 1280, 12): "deepseek-vl2-tiny",
    ("deepseek_vl2", 2048, 27): "deepseek-vl2-small",
    ("deepseek_vl2", 2560, 30): "deepseek-vl2",
    ("deepseek_vl", 2048, 24): "deepseek-vl-1.3b-chat",
    ("deepseek_vl", 4096, 30): "deepseek-vl-7b-chat",
    ("deepseek_ocr", 1280, 12): "deepseek-ocr",
    ("dots_ocr", 1536, 28): "dots.ocr",
    ("paddleocr_vl", 1024, 18): "paddleocr-vl",
    ("smolvlm", 576, 30): "smolvlm-256m-instruct",
}


def shipped_config(family: Family) -> Path | None:
    """Returns our YAML for a model of this family and size, if there is one."""
    folder, _class_name = FAMILIES[family.checkpoint.model_type]
    name = CONFIG_NAMES.get((folder, family.decoder.hidden, family.decoder.layers))
    return configs_folder() / f"{name}.yaml" if name else None


def configs_folder() -> Path:
    """Finds the configuration files: inside the installed package, or beside the package in a checkout."""
    packaged = Path(__file__).parents[1] / "configs"
    return packaged if packaged.is_dir() else Path(__file__).parents[3] / "configs"
