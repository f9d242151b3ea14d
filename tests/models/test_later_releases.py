"""dots.mocr and PaddleOCR-VL-1.5 and 1.6 have their first releases' networks, and go by other names."""

import json
from pathlib import Path

import pytest
from PIL import Image

from fastdeploy_vl import parse
from fastdeploy_vl.checkpoint import hub
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.documents.options import ReadingOptions, plan_reading
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.models.dots_ocr.config import Settings as DotsSettings
from fastdeploy_vl.models.dots_ocr.recipe import DotsOcrRecipe
from fastdeploy_vl.models.recipe import Answer
from fastdeploy_vl.models.registry import family_of, open_family, served_recipe
from fastdeploy_vl.plugin.launch.settings import shipped_config
from tests.documents.replaying import pages_of, replaying
from tests.support import IMAGES, ask, copy_checkpoint, prompts_of
from tools.shapes import SHAPES

MOCR_PAGES = json.loads((Path(__file__).parents[1] / "documents/recorded/dots-mocr.json").read_text())
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

# dots.mocr has dots.ocr's sizes. Its config also has these switches, and keys that only transformers uses.
MOCR_CONFIG = SHAPES["dots-ocr"].config | {
    "auto_map": {"AutoModelForCausalLM": "its_own_code.Model"},
    "attention_bias": True,
    "rope_scaling": None,
    "tie_word_embeddings": False,
    "use_sliding_window": False,
    "sliding_window": 131072,
    "vision_config": {
        "attn_implementation": "sdpa",
        "embed_dim": 1536,
        "intermediate_size": 4224,
        "is_causal": False,
        "num_attention_heads": 12,
        "num_hidden_layers": 42,
        "post_norm": True,
        "use_bias": False,
    },
}


def with_image_settings(fixture, folder, **settings):
    folder = copy_checkpoint(fixture, folder)
    shared = {"auto_map": {"AutoProcessor": "its_own_code.Processor"}, "patch_size": 14, "merge_size": 2}
    (folder / "preprocessor_config.json").write_text(json.dumps(shared | settings))
    return folder


def image_tokens(folder, size, **options):
    prompts = prompts_of(open_family(folder).processor(), options, 100_000)
    [image] = prompts.from_messages(ask("?", Image.new("RGB", size))).images
    return len(image.rows)


@pytest.fixture
def mocr(tmp_path):
    settings = {"min_pixels": 3136, "max_pixels": 11_289_600, "image_mean": CLIP_MEAN, "image_std": CLIP_STD}
    return with_image_settings("dots-ocr", tmp_path, **settings)


def test_dots_mocr_s_config_gives_dots_ocr_s_network_and_yaml(tmp_path):
    family = family_of(Checkpoint(tmp_path, MOCR_CONFIG, {}))
    assert family.decoder == family_of(Checkpoint(tmp_path, SHAPES["dots-ocr"].config, {})).decoder
    assert (family.decoder.hidden, family.decoder.layers) == (1536, 28)
    assert (
        DotsSettings(**MOCR_CONFIG).vision_config == DotsSettings(**SHAPES["dots-ocr"].config).vision_config
    )
    assert shipped_config(family).name == "dots.ocr.yaml"


@pytest.mark.parametrize("case", MOCR_PAGES, ids=lambda case: str(case["page"]))
def test_sizes_and_boxes_are_those_of_dots_mocr_s_parser(mocr, case):
    recipe = DotsOcrRecipe("Lay it out.", {}).with_image_options(open_family(mocr).processor().options)
    page = Page(1, Image.new("RGB", case["page"]))
    [question] = recipe.questions(page, page.box)
    assert list(question.image.size) == case["seen"]
    assert image_tokens(mocr, case["page"]) * 28 * 28 == question.image.width * question.image.height

    reply = json.dumps([{"bbox": case["bbox"], "category": "Text", "text": "Tide"}])
    [element], problems = recipe.elements(Answer(reply), question.region)
    assert (list(element.box), problems) == (case["box"], [])


def test_parse_knows_dots_mocr_by_its_folder_or_its_hub_id(mocr, monkeypatch):
    def cached(name, *_arguments, **_options):
        return {"rednote-hilab/dots.mocr": mocr}[name]

    monkeypatch.setattr(hub, "fetch_config", cached)
    monkeypatch.setattr(hub, "fetch_checkpoint", cached)
    for model in (mocr, "rednote-hilab/dots.mocr"):
        assert plan_reading(model, ReadingOptions(prompt="Lay it out.")).family is DotsOcrRecipe


@pytest.mark.parametrize("name", ["rednote-hilab/dots.mocr", "DotsMOCR", "dots.ocr-1.5", "dots.mocr-FP8"])
def test_parse_knows_dots_mocr_by_its_served_name(name, tmp_path):
    layout = [{"bbox": [0, 0, 56, 28], "category": "Title", "text": "# Tides"}]
    with replaying(lambda _: json.dumps(layout)) as server:
        [document] = parse(name, IMAGES / "page.png", tmp_path, server=server.url, prompt="Go.", check=False)
    assert server.requests[0].prompt == "<|img|><|imgpad|><|endofimg|>Go."
    assert [(each["category"], each["text"]) for each in pages_of(document)[0]["elements"]] == [
        ("Title", "# Tides")
    ]


@pytest.mark.parametrize("name", ["PaddlePaddle/PaddleOCR-VL-1.5", "PaddleOCR-VL-1.6-0.9B"])
def test_parse_knows_the_later_paddleocr_vl_by_its_served_name(name):
    assert served_recipe(name).name == "paddleocr-vl"


def test_spotting_may_pass_the_limit_of_pixels_of_paddleocr_vl_1_5(tmp_path):
    folder = with_image_settings("paddleocr-vl", tmp_path, min_pixels=112_896, max_pixels=1_003_520)
    assert image_tokens(folder, (28, 28)) == 12 * 12
    assert image_tokens(folder, (2000, 2000)) == 35 * 35
    assert image_tokens(folder, (2000, 2000), max_pixels=1_605_632) == 45 * 45
