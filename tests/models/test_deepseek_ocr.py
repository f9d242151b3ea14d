"""What is particular to DeepSeek-OCR and DeepSeek-OCR-2. test_golden.py has their default mode."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from fastdeploy_vl import CheckpointError, InputError, Predictor, SamplingParams, encoder_inputs
from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.layers.loading import expected_shapes, load_weights
from fastdeploy_vl.layers.placement import Placement, choose_placement
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.models.resizing import bicubic_weights
from fastdeploy_vl.ops import native, window_attention
from fastdeploy_vl.ops.selfcheck import deviation
from tests.support import (
    GOLDEN,
    IMAGES,
    ask,
    assert_recorded,
    cases_of,
    checkpoint_of,
    copy_checkpoint,
    decoded,
    edit_json,
    greedy,
    prompts_of,
)
from tools.random_checkpoint import tensor_shapes
from tools.shapes import SHAPES

VERSIONS = ["deepseek-ocr", "deepseek-ocr-2"]
WEIGHTS = "model-00001-of-000001.safetensors"
SMALLEST = {"crop_mode": False, "image_size": 64}


def loaded_encoder(fixture):
    family = open_family(checkpoint_of(fixture))
    tensors = family.tensors()
    encoder = family.image_encoder(choose_placement("cpu", "float32", tensors))
    load_weights(encoder, {name: tensors[name] for name in expected_shapes(encoder)})
    return encoder, family.processor()


def planned(fixture, size, **options):
    processor = open_family(checkpoint_of(fixture)).processor()
    return processor.plan(size, processor.options.overridden(options), 1)


@pytest.mark.parametrize("fixture", VERSIONS)
def test_every_mode_in_one_batch_and_then_from_the_cache(fixture):
    cases = cases_of(fixture, "cases-modes.json").values()
    with Predictor(checkpoint_of(fixture), dtype="float32", max_num_batched_tokens=150) as predictor:
        for _ in range(2):
            streams = [
                predictor.stream(case["messages"], greedy(case), mm_processor_kwargs=case["processor_kwargs"])
                for case in cases
            ]
            replies = [stream.wait() for stream in streams]
            for reply, case in zip(replies, cases, strict=True):
                assert_recorded(reply, case)
    assert all(reply.num_cached_tokens for reply in replies)


@pytest.mark.parametrize("fixture", VERSIONS)
def test_the_towers_give_the_recorded_features_of_views_and_tiles(fixture):
    encoder, processor = loaded_encoder(fixture)
    messages = cases_of(fixture)["two_images"]["messages"]
    untiled, tiled = (
        encoder.run_tower({name: to_tensor(array) for name, array in image.inputs.items()}).numpy()
        for image in decoded(prompts_of(processor).from_messages(messages)).images
    )
    stages = load_file(GOLDEN / fixture / "stages.safetensors")
    views = np.concatenate([untiled, tiled[: len(untiled)]])
    np.testing.assert_allclose(views.ravel()[::101], stages["two_images.tower"], atol=1e-4)
    np.testing.assert_allclose(
        tiled[len(untiled) :].ravel()[::101], stages["two_images.tile_tower"], atol=1e-4
    )


@pytest.mark.parametrize(("source", "target"), [(64, 40), (16, 10), (16, 20), (64, 4), (16, 1)])
def test_tables_are_resized_as_pillow_resizes(source, target):
    table = np.random.default_rng(0).standard_normal((source, source), np.float32)
    expected = Image.fromarray(table).resize((target, target), Image.Resampling.BICUBIC)
    weights = bicubic_weights(source, target)
    np.testing.assert_allclose(weights @ table @ weights.T, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("size", "options", "tokens"),
    [
        ((640, 640), {}, 273),
        ((641, 641), {}, 273 + 20 * 21),
        ((1191, 1684), {}, 903),
        ((1300, 1300), {"max_crops": 9}, 273 + 20 * 21),  # It has less than half the pixels of 3 by 3 tiles.
        ((1400, 1400), {"max_crops": 9}, 273 + 30 * 31),
        ((700, 700), {"min_crops": 1}, 273),  # A single tile would only repeat the global view.
        ((9000, 3), {}, 273 + 10 * 61),
        ((2000, 3000), {"crop_mode": False}, 111),
        ((2000, 3000), {"crop_mode": False, "base_size": 1280}, 421),
        ((2000, 3000), {"base_size": 1280, "image_size": 1024}, 421 + 48 * 33),
    ],
)
def test_tokens_of_an_image(size, options, tokens):
    assert len(planned("deepseek-ocr", size, **options).expansion.token_ids) == tokens


def test_version_2_has_no_newlines():
    assert len(planned("deepseek-ocr-2", (768, 700)).expansion.token_ids) == 257
    assert len(planned("deepseek-ocr-2", (1191, 1684)).expansion.token_ids) == 1121


@pytest.mark.parametrize(
    ("fixture", "options", "message"),
    [
        ("deepseek-ocr", {"base_size": 1000}, "base_size.*multiple of 64"),
        ("deepseek-ocr", {"image_size": 2048}, "image_size.*1280"),
        ("deepseek-ocr", {"max_crops": 1}, "at least min_crops"),
        ("deepseek-ocr", {"max_crops": 10**6}, "max_crops.*32"),
        ("deepseek-ocr-2", {"image_size": 640}, "image_size.*768 or 1024"),
    ],
)
def test_sizes_that_a_model_cannot_take_are_refused(fixture, options, message):
    with pytest.raises(InputError, match=message):
        planned(fixture, (100, 100), **options)


def test_an_attached_image_goes_before_the_question_and_a_typed_one_stays():
    prompts = prompts_of(open_family(checkpoint_of("deepseek-ocr")).processor())
    image, text = ask(" Free OCR.\n", IMAGES / "tiny.png")[0]["content"]
    image_first = prompts.from_messages(ask("Free OCR.", IMAGES / "tiny.png"))
    text["text"] = "Free OCR.\n"
    assert (
        prompts.from_messages([{"role": "user", "content": [text, image]}]).token_ids == image_first.token_ids
    )
    typed = prompts.from_messages(ask("Read <image> aloud.", IMAGES / "tiny.png"))
    assert typed.images[0].start > image_first.images[0].start == 1


def test_a_reply_keeps_its_table_tokens_by_default():
    processor = open_family(checkpoint_of("deepseek-ocr")).processor()
    shown = set(processor.tokenizer.encode("<|ref|><|/ref|><|det|><|/det|><tr><td></td></tr>"))
    assert len(shown) == 8
    assert not shown & processor.hidden_ids(None)
    assert shown <= processor.hidden_ids(True)


def test_a_copy_that_transformers_has_saved_again(tmp_path):
    folder = copy_checkpoint("deepseek-ocr", tmp_path)
    edit_json(
        folder / "config.json", lambda config: config.update(model_type="DeepseekOCR", architectures=None)
    )
    position_ids = {"model.vision_model.embeddings.position_ids": np.arange(257)[None]}
    save_file(load_file(folder / WEIGHTS) | position_ids, folder / WEIGHTS)
    case = cases_of("deepseek-ocr", "cases-modes.json")["size_512"]
    with Predictor(folder, dtype="float32", mm_processor_kwargs=case["processor_kwargs"]) as predictor:
        assert_recorded(predictor.chat(case["messages"], greedy(case)), case)


def test_the_top_level_of_the_config_wins_as_in_the_authors_code(tmp_path):
    folder = copy_checkpoint("deepseek-ocr", tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(num_experts_per_tok=2))
    assert open_family(folder).decoder.mixture.experts.routing.top_k == 2


def test_a_config_of_the_other_version_is_refused(tmp_path):
    folder = copy_checkpoint("deepseek-ocr", tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(architectures=["DeepseekOCR2ForCausalLM"]))
    with pytest.raises(CheckpointError, match=r"lacks model\.qwen2_model"):
        Predictor(folder)


@pytest.mark.parametrize(
    ("tensor", "accepted"), [("model.sam_model.net_2.weight", False), ("model.norm.weight", True)]
)
def test_an_embedding_belongs_to_the_towers_that_made_it(tensor, accepted, tmp_path):
    folder = copy_checkpoint("deepseek-ocr", tmp_path)
    weights = load_file(folder / WEIGHTS)
    save_file(weights | {tensor: -weights[tensor]}, folder / WEIGHTS)
    with Predictor(checkpoint_of("deepseek-ocr"), mm_processor_kwargs=SMALLEST) as predictor:
        [embedding] = predictor.encode_images([IMAGES / "tiny.png"])
    with Predictor(folder) as predictor:
        if accepted:
            assert predictor.chat(ask("?", embedding), SamplingParams(max_tokens=1)).token_ids
        else:
            with pytest.raises(InputError, match="another model"):
                predictor.chat(ask("?", embedding))


def test_a_gpu_s_way_gives_the_same_features(monkeypatch):
    """There views of one size share a pass, and SAM's heads share part of their keys."""
    encoder, processor = loaded_encoder("deepseek-ocr")
    prompts = prompts_of(processor, {"base_size": 320, "image_size": 128})
    images = decoded(prompts.from_messages(ask("?", IMAGES / "sheet.png", IMAGES / "tiny.png"))).images
    inputs = [{name: to_tensor(array) for name, array in image.inputs.items()} for image in images]
    expected = encoder.encode(inputs)

    passes = []
    encoder.sam.register_forward_pre_hook(lambda _, arguments: passes.append(arguments[0].shape[:2]))
    monkeypatch.setattr(encoder, "_on_gpu", True)
    on_a_gpu = SimpleNamespace(gpu_of=lambda _: "gpu:0", in_graph=native.in_graph)
    monkeypatch.setattr(window_attention, "native", on_a_gpu)
    monkeypatch.setattr(
        window_attention, "shared_key_attention", window_attention.shared_key_attention.reference
    )
    for found, features in zip(encoder.encode(inputs), expected, strict=True):
        assert deviation(found, features) < 1e-4
    assert passes == [[6, 128], [2, 320]]


def test_blank_tiles_keep_their_tokens_and_are_encoded_once():
    encoder, processor = loaded_encoder("deepseek-ocr")
    options = processor.options.overridden({"base_size": 128, "image_size": 64})
    image = Image.new("RGB", (128, 192), (127, 127, 127))
    plan = processor.plan(image.size, options, 1)
    passes = []
    encoder.sam.register_forward_pre_hook(lambda *_: passes.append(1))
    [features] = encoder.encode([{name: to_tensor(array) for name, array in plan.inputs(image).items()}])
    assert features.shape[0] == len(plan.expansion.token_ids) == 3 * 3 + 2 * 3 + 1
    assert len(passes) == 2


def test_an_exported_encoder_s_inputs_have_its_sizes():
    model = checkpoint_of("deepseek-ocr")
    [inputs] = encoder_inputs(model, [IMAGES / "strip.png"], mm_processor_kwargs={"max_crops": 9})
    assert inputs["tiles"].shape == (9, 640, 640, 3)
    for options in ({"base_size": 512}, {"image_size": 320}, {"crop_mode": False}):
        with pytest.raises(InputError, match="export it again"):
            encoder_inputs(model, [IMAGES / "strip.png"], mm_processor_kwargs=options)


@pytest.mark.parametrize(
    ("name", "tensors", "parameters"),
    [
        # The published file also has CLIP's patch embedding, which never runs.
        ("deepseek-ocr", 2710 - 1, 3_336_106_240 - 1024 * 3 * 14 * 14),
        ("deepseek-ocr-2", 2707, 3_389_119_360),
    ],
)
def test_the_published_sizes(name, tensors, parameters):
    shapes = tensor_shapes(SHAPES[name])
    assert len(shapes) == tensors
    assert sum(map(math.prod, shapes.values())) == parameters


def test_the_published_page_fits_one_pass_on_a_gpu():
    encoder = open_family(checkpoint_of("deepseek-ocr")).image_encoder(Placement())
    per_pass = {
        size: encoder.images_per_pass({"pixels": np.empty((1, size, size, 3))}) for size in (640, 1280)
    }
    assert per_pass == {640: 16, 1280: 4}


@pytest.mark.parametrize("fixture", ["deepseek-ocr", "deepseek-ocr-2"])
@pytest.mark.parametrize("dropped", [(), ("architectures",), ("architectures", "auto_map")], ids=str)
def test_a_config_with_a_head_size_of_0_or_without_its_class_loads(fixture, dropped, tmp_path):
    def change(config):
        config["head_dim"] = config["language_config"]["head_dim"] = 0
        for key in dropped:
            del config[key]

    folder = copy_checkpoint(fixture, tmp_path)
    edit_json(folder / "config.json", change)
    family, original = open_family(folder), open_family(checkpoint_of(fixture))
    assert (type(family), family.decoder) == (type(original), original.decoder)
