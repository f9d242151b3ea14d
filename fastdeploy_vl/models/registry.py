"""Lists the supported families, and their recipes for documents. Importing it does not import Paddle."""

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

# This maps the `model_type` of config.json to the family's folder, and to the class in its model.py.
FAMILIES = {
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
# A checkpoint gets the first of these that suits it.
_RECIPES_IN_ORDER = (
    DeepseekOcrRecipe,
    DoclingRecipe,
    DotsOcrRecipe,
    PaddleOcrVlRecipe,
    SmolVlmRecipe,
    Recipe,
)
# The last two are both named "other", so that name gives the plain `Recipe`.
RECIPES: dict[str, type[Recipe]] = {recipe.name: recipe for recipe in _RECIPES_IN_ORDER}


def family_of(checkpoint: Checkpoint) -> "Family":
    """Imports the checkpoint's family, and Paddle with it, and has it read the config."""
    folder, class_name = FAMILIES[checkpoint.model_type]
    module = importlib.import_module(f"{__package__}.{folder}.model")
    family: Family = getattr(module, class_name)(checkpoint)
    return family


def open_family(model: str | os.PathLike[str], revision: str | None = None) -> "Family":
    """Opens a folder or a hub id, and returns its family."""
    return family_of(open_checkpoint(model, FAMILIES, revision=revision))


def recipe_of(checkpoint: Checkpoint) -> type[Recipe]:
    """Returns the recipe by which a checkpoint reads documents."""
    return next(recipe for recipe in _RECIPES_IN_ORDER if recipe.suits(checkpoint))


def served_recipe(model: str) -> type[Recipe]:
    """Chooses a served model's recipe by its folder, if any, or else by its name. Nothing is downloaded."""
    if os.path.isdir(os.path.expanduser(model)):
        with contextlib.suppress(CheckpointError):
            recipe = recipe_of(open_checkpoint(model, FAMILIES, weights=False))
            if recipe.name != Recipe.name:
                return recipe
        model = os.path.basename(os.path.abspath(model))
    letters = re.sub(r"[^a-z]", "", model.lower())
    return next(recipe for recipe in RECIPES.values() if re.search(recipe.served_as, letters))
