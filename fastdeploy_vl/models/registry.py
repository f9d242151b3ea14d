"""The supported families, and their recipes for documents. Importing it does not import Paddle."""

import contextlib
import importlib
import os
import re
from typing import TYPE_CHECKING

from fastdeploy_vl.checkpoint.source import Checkpoint, open_checkpoint
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.models.deepseek_ocr.recipe import DeepseekOcrRecipe
from fastdeploy_vl.models.dots_ocr.recipe import DotsOcrRecipe
from fastdeploy_vl.models.paddleocr_vl.recipe import PaddleOcrVlRecipe
from fastdeploy_vl.models.recipe import Recipe
from fastdeploy_vl.models.smolvlm.recipe import DoclingRecipe, SmolVlmRecipe

if TYPE_CHECKING:
    from fastdeploy_vl.models.family import Family

FAMILIES = {  # by the `model_type` of config.json: the folder, and the class in its model.py
    "multi_modality": ("deepseek_vl", "DeepseekVl"),
    "deepseek_vl": ("deepseek_vl", "TransformersDeepseekVl"),
    "deepseek_vl_hybrid": ("deepseek_vl", "TransformersDeepseekVl"),
    "deepseek_vl_v2": ("deepseek_vl2", "DeepseekVl2"),
    "DeepseekOCR": ("deepseek_ocr", "DeepseekOcr"),
    "DeepseekOCR2": ("deepseek_ocr", "DeepseekOcr2"),
    "dots_ocr": ("dots_ocr", "DotsOcr"),
    "paddleocr_vl": ("paddleocr_vl", "PaddleOcrVl"),
    "idefics3": ("smolvlm", "SmolVlm"),
}
_BY_CHECKPOINT = (
    DeepseekOcrRecipe,
    DoclingRecipe,
    DotsOcrRecipe,
    PaddleOcrVlRecipe,
    SmolVlmRecipe,
    Recipe,
)  # the first that suits
RECIPES: dict[str, type[Recipe]] = {recipe.name: recipe for recipe in _BY_CHECKPOINT}  # "other" is the last


def family_of(checkpoint: Checkpoint) -> "Family":
    folder, name = FAMILIES[checkpoint.model_type]
    family: Family = getattr(importlib.import_module(f"{__package__}.{folder}.model"), name)(checkpoint)
    return family


def open_family(model: str | os.PathLike[str], revision: str | None = None) -> "Family":
    return family_of(open_checkpoint(model, FAMILIES, revision=revision))


def recipe_of(checkpoint: Checkpoint) -> type[Recipe]:
    return next(recipe for recipe in _BY_CHECKPOINT if recipe.suits(checkpoint))


def served_recipe(model: str) -> type[Recipe]:
    """By the folder's files if there is one, else by the name. Nothing is downloaded."""
    if os.path.isdir(os.path.expanduser(model)):
        with contextlib.suppress(CheckpointError):
            if (recipe := recipe_of(open_checkpoint(model, FAMILIES, weights=False))).name != Recipe.name:
                return recipe
        model = os.path.basename(os.path.abspath(model))
    letters = re.sub(r"[^a-z]", "", model.lower())
    return next(recipe for recipe in RECIPES.values() if re.search(recipe.served_as, letters))
