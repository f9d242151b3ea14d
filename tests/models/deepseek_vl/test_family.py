"""DeepSeek-VL's prompts, options and configs."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from fastdeploy_vl import CheckpointError, InputError
from fastdeploy_vl.layers.loading import check_tensors, expected_shapes, load_weights
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.deepseek_vl import model
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.features import ImageFeatures
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.ops import native, window_attention
from fastdeploy_vl.ops.selfcheck import deviation
from tests.support import IMAGES, ask, checkpoint_of, copy_checkpoint, edit_json, prompts_of

FIXTURES = ["deepseek-vl", "deepseek-vl-hf", "deepseek-vl-hybrid", "deepseek-vl-hybrid-hf"]


def inputs_of(fixture, size, **options):
    processor = open_family(checkpoint_of(fixture)).processor()
    prompt = prompts_of(processor, options).from_messages(ask("Hi", Image.new("RGB", size, "white")))
    return prompt.images[0].inputs


def largest_square(inputs):
    return inputs.get("high_res_pixels", inputs["pixels"])[0]


def edited(fixture, changes):
    """The family, with config values replaced at dotted paths."""
    family = open_family(checkpoint_of(fixture))
    for path, value in changes.items():
        *parents, key = path.split(".")
        section = family.checkpoint.config
        for parent in parents:
            section = section[parent]
        section[key] = value
    return type(family)(family.checkpoint)


@pytest.mark.parametrize("fixture", FIXTURES)
@pytest.mark.parametrize(("options", "rows"), [({}, 14), ({"min_size": 40}, 40), ({"min_size": 4096}, None)])
def test_a_sliver_is_stretched_to_min_size(fixture, options, rows):
    square = largest_square(inputs_of(fixture, (5000, 1), **options))
    assert (square == 255).all(axis=(1, 2)).sum() == (rows or len(square))


@pytest.mark.parametrize(("fixture", "rows"), [("deepseek-vl", 54), ("deepseek-vl-hf", 55)])
def test_the_short_side_is_floored_or_rounded(fixture, rows):
    assert (largest_square(inputs_of(fixture, (700, 100))) == 255).all(axis=(1, 2)).sum() == rows


@pytest.mark.parametrize("fixture", FIXTURES)
def test_the_mean_is_the_colour_of_the_padding(fixture):
    name = "high_res_image_mean" if fixture == "deepseek-vl-hybrid-hf" else "image_mean"
    assert largest_square(inputs_of(fixture, (9, 3), **{name: (0, 0.25, 1)}))[0, 0].tolist() == [0, 63, 255]


def test_a_tower_normalizes_after_the_processor():
    inputs = inputs_of("deepseek-vl-hybrid", (9, 9), do_normalize=True, image_mean=0.25, image_std=0.25)
    factor, offset = inputs["scaling"]
    np.testing.assert_allclose(inputs["pixels"] * factor + offset, ((1 - 0.25) / 0.25 - 0.5) / 0.5, atol=1e-5)


@pytest.mark.parametrize("options", [{"min_size": 0}, {"max_pixels": 9}, {"high_res_resample": 2}])
def test_bad_options(options):
    with pytest.raises(InputError, match=next(iter(options))):
        inputs_of("deepseek-vl-hf", (9, 9), **options)


def test_system_messages_and_continued_answers():
    processor = open_family(checkpoint_of("deepseek-vl")).processor()
    system, answer = {"role": "system", "content": ""}, {"role": "assistant", "content": "It is"}
    prompt = prompts_of(processor).from_messages([system, *ask("Hi"), answer])
    assert processor.tokenizer.decode(prompt.token_ids[1:]) == "User: Hi\n\nAssistant: It is"
    with pytest.raises(InputError, match="only at the start"):
        prompts_of(processor).from_messages([*ask("Hi"), system])


@pytest.mark.parametrize(("selected", "layers"), [(-1, 2), (0, 2), (-2, 1), (1, 1), (9, 2)])
def test_select_layer(selected, layers):
    family = edited("deepseek-vl", {"vision_config.params.select_layer": selected})
    model = EmbeddedModel(family, Placement())
    check_tensors(model, family.tensors())
    assert len(model.image_encoder.siglip.blocks) == layers


@pytest.mark.parametrize("fixture", ["deepseek-vl-hf", "deepseek-vl-hybrid-hf"])
def test_siglip_without_its_inner_level(fixture):
    family = open_family(checkpoint_of(fixture))
    flat = {
        name.replace("vision_model.vision_model", "vision_model"): t for name, t in family.tensors().items()
    }
    assert flat.keys() != family.tensors().keys()
    assert type(family)(replace(family.checkpoint, tensors=flat)).tensors() == family.tensors()


def test_without_tensors_the_towers_have_their_published_sizes():
    checkpoint = open_family(checkpoint_of("deepseek-vl-hybrid")).checkpoint
    checkpoint.config["aligner_config"]["params"]["input_dim"] = 1024
    family = type(edited("deepseek-vl", {}))(replace(checkpoint, tensors={}))
    shapes = expected_shapes(family.image_encoder(Placement()))
    assert shapes["vision_model.vision_tower_low.vision_tower.blocks.23.mlp.fc1.weight"] == (4096, 1024)
    assert shapes["vision_model.vision_tower_high.vision_tower.blocks.11.attn.rel_pos_h"] == (127, 64)
    assert shapes["vision_model.vision_tower_high.vision_tower.blocks.10.attn.rel_pos_h"] == (27, 64)


@pytest.mark.parametrize(
    ("fixture", "path", "value", "message"),
    [
        ("deepseek-vl", "vision_config.cls", "Other", "vision_config"),
        ("deepseek-vl", "vision_config.params.model_name", "openai/clip", "model_name"),
        ("deepseek-vl", "vision_config.params.select_layer", -3, "select_layer"),
        ("deepseek-vl", "aligner_config.params.input_dim", 7, "input_dim"),
        ("deepseek-vl", "aligner_config.params.n_embed", 64, "hidden_size"),
        ("deepseek-vl-hybrid", "aligner_config.params.projector_type", "mlp_gelu", "only with each other"),
        ("deepseek-vl-hybrid", "vision_config.params.concat_type", "add", "concat_type"),
        ("deepseek-vl-hybrid", "vision_config.params.high_res_cfg.image_size", 1000, "multiple of its patch"),
        ("deepseek-vl-hybrid-hf", "high_res_vision_config.global_attn_indexes", [], "global attention"),
        ("deepseek-vl-hybrid-hf", "high_res_vision_config.global_attn_indexes", [4], "global attention"),
        ("deepseek-vl-hybrid-hf", "high_res_vision_config.num_attention_heads", 5, "multiple of its heads"),
        ("deepseek-vl-hybrid-hf", "high_res_vision_config.window_size", 10**6, "at most 128"),
    ],
)
def test_bad_configs(fixture, path, value, message):
    with pytest.raises(CheckpointError, match=message):
        edited(fixture, {path: value})


def test_another_prompt_format_is_refused(tmp_path):
    folder = copy_checkpoint("deepseek-vl", tmp_path)
    edit_json(folder / "processor_config.json", lambda settings: settings.update(sft_format="plain"))
    with pytest.raises(CheckpointError, match="sft_format"):
        open_family(folder).processor()


@pytest.mark.parametrize("fixture", ["deepseek-vl", "deepseek-vl-hybrid-hf"])
def test_a_gpu_s_way_gives_the_same_features(monkeypatch, fixture):
    """There SigLIP takes several images at once, and SAM's heads share part of their keys."""
    files, shared, reference = (
        [IMAGES / "tiny.png", IMAGES / "landscape.png"],
        [],
        window_attention.shared_key_attention.reference,
    )
    family = open_family(checkpoint_of(fixture))
    encoder, tensors = family.image_encoder(Placement()), family.tensors()
    load_weights(encoder, {name: tensors[name] for name in expected_shapes(encoder)})
    images = prompts_of(family.processor()).from_messages(ask("?", *files)).images
    expected = ImageFeatures(encoder, Placement()).encode(images)
    monkeypatch.setattr(
        window_attention, "shared_key_attention", lambda *given: shared.append(1) or reference(*given)
    )
    for module in (window_attention, model):
        monkeypatch.setattr(
            module, "native", SimpleNamespace(gpu_of=lambda _: "gpu:0", in_graph=native.in_graph)
        )
    for key, features in ImageFeatures(encoder, Placement()).encode(images).items():
        assert deviation(features, expected[key]) < 1e-4
    assert bool(shared) == ("hybrid" in fixture)
