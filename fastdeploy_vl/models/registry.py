"""The supported families, by the `model_type` of config.json."""

import os
from collections.abc import Callable

from fastdeploy_vl.checkpoint.source import Checkpoint, open_checkpoint
from fastdeploy_vl.models.deepseek_vl.model import DeepseekVl, TransformersDeepseekVl
from fastdeploy_vl.models.deepseek_vl2.model import DeepseekVl2
from fastdeploy_vl.models.dots_ocr.model import DotsOcr
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.paddleocr_vl.model import PaddleOcrVl
from fastdeploy_vl.models.smolvlm.model import SmolVlm

FAMILIES: dict[str, Callable[[Checkpoint], Family]] = {
    "multi_modality": DeepseekVl,
    "deepseek_vl": TransformersDeepseekVl,
    "deepseek_vl_hybrid": TransformersDeepseekVl,
    "deepseek_vl_v2": DeepseekVl2,
    "dots_ocr": DotsOcr,
    "paddleocr_vl": PaddleOcrVl,
    "idefics3": SmolVlm,
}


def open_family(model: str | os.PathLike[str]) -> Family:
    checkpoint = open_checkpoint(model, FAMILIES)
    return FAMILIES[checkpoint.config["model_type"]](checkpoint)
