"""What dots.ocr and PaddleOCR-VL do beyond their recorded cases."""

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from fastdeploy_vl import CheckpointError, InputError, Predictor, SamplingParams
from fastdeploy_vl.models.registry import open_family
from tests.documents.scripted import script_replies
from tests.support import (
    IMAGES,
    ask,
    assert_recorded,
    chat_cases,
    checkpoint_of,
    copy_checkpoint,
    decoded,
    edit_json,
    greedy,
    prompts_of,
)

both = pytest.mark.parametrize("fixture", ["dots-ocr", "paddleocr-vl"])


def prompt_of(model, messages, **options):
    return decoded(prompts_of(open_family(model).processor(), options, 100_000).from_messages(messages))


def answer(folder, fixture, name="landscape"):
    case = chat_cases(fixture)[name]
    with Predictor(folder, dtype="float32") as predictor:
        return predictor.chat(case["messages"], greedy(case)), case


def rewrite_weights(folder, change):
    tensors = {}
    for shard in list(folder.glob("*.safetensors")):
        tensors |= {name: np.array(values) for name, values in load_file(shard).items()}
        shard.unlink()
    save_file(change(tensors), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("fixture", "size", "options", "tokens"),
    [
        ("dots-ocr", (1654, 2339), {"max_pixels": 11289600}, 59 * 84),
        ("dots-ocr", (1654, 2339), {"size": {"longest_edge": 11289600}}, 59 * 84),
        ("dots-ocr", (1654, 2339), {"max_pixels": 1003520}, 30 * 42),
        ("dots-ocr", (1, 1), {}, 2 * 2),
        ("dots-ocr", (100, 50), {"min_pixels": 40000}, 11 * 6),
        ("dots-ocr", (500, 20), {}, 18 * 1),
        ("paddleocr-vl", (500, 20), {}, 25 * 1),  # its short side is first enlarged to 28
        ("paddleocr-vl", (400, 400), {"max_pixels": 3136, "min_pixels": None}, 2 * 2),
    ],
)
def test_pixel_limits(fixture, size, options, tokens):
    (image,) = prompt_of(checkpoint_of(fixture), ask("?", Image.new("RGB", size)), **options).images
    assert (len(image.rows), len(image.inputs["patches"])) == (tokens, 4 * tokens)


@both
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"min_pixels": 5000, "max_pixels": 4000}, "min_pixels .* is above max_pixels"),
        ({"max_pixels": 0}, "max_pixels"),
        ({"max_pixels": 10**12}, "max_pixels"),
        ({"min_pixels": 10**8, "max_pixels": 10**8}, "too long"),
        ({"size": {"height": 3}}, "height: unknown option"),
    ],
)
def test_bad_pixel_limits(fixture, options, complaint):
    with pytest.raises(InputError, match=complaint):
        prompt_of(checkpoint_of(fixture), ask("?", IMAGES / "tiny.png"), **options)


@both
def test_options_per_predictor_and_per_request(fixture):
    messages, params = ask("?", IMAGES / "page.png"), SamplingParams(temperature=0, max_tokens=4, logprobs=1)
    with (
        Predictor(checkpoint_of(fixture)) as plain,
        Predictor(checkpoint_of(fixture), mm_processor_kwargs={"max_pixels": 20000}) as small,
    ):
        before, overridden, after = (
            plain.chat(messages, params, mm_processor_kwargs=k) for k in (None, {"max_pixels": 20000}, None)
        )
        assert (
            overridden.logprobs == small.chat(messages, params).logprobs != before.logprobs == after.logprobs
        )


@both
@pytest.mark.parametrize("size", [(5000, 4), (4, 5000), (900_000, 1)])
def test_a_sliver_is_padded_with_white(fixture, size):
    (image,) = prompt_of(
        checkpoint_of(fixture), ask("?", Image.new("RGB", size)), max_pixels=200 * 784
    ).images
    pixels = image.inputs["patches"]
    assert len(image.rows) == (179 if fixture == "dots-ocr" and 5000 in size else 200)
    assert set(np.unique(pixels)) == {0, 255}
    assert (pixels == 0).mean() == pytest.approx(max(200 * min(size) / max(size), 1 / 28), abs=0.02)


@both
def test_the_typed_marker_of_the_authors_clients_counts_once(fixture):
    marker = open_family(checkpoint_of(fixture)).processor().marker
    prompt = prompt_of(checkpoint_of(fixture), ask(f"{marker}OCR:", IMAGES / "landscape.png"))
    assert prompt.token_ids == chat_cases(fixture)["landscape"]["prompt_token_ids"]


def test_other_spellings_of_the_dots_weights(tmp_path):
    def respell(name):
        return name.replace(".attn.qkv.", ".attn.qkv_proj.").replace(".attn.proj.", ".attn.out_proj.")

    folder = copy_checkpoint("dots-ocr", tmp_path)
    rewrite_weights(folder, lambda tensors: {respell(name): values for name, values in tensors.items()})
    assert_recorded(*answer(folder, "dots-ocr"))

    twin = "vision_tower.blocks.0.attn.qkv.weight"
    rewrite_weights(folder, lambda tensors: tensors | {twin: tensors[respell(twin)].copy()})
    with pytest.raises(CheckpointError, match="has both"):
        Predictor(folder)


@pytest.mark.parametrize(
    ("fixture", "prefix", "switch_on"),
    [
        ("dots-ocr", "vision_tower.blocks.", lambda config: config["vision_config"].update(use_bias=True)),
        ("paddleocr-vl", "model.layers.", lambda config: config.update(use_bias=True)),
    ],
)
def test_biases_follow_the_config(fixture, prefix, switch_on, tmp_path):
    def biases(value):
        return lambda tensors: (
            tensors
            | {
                name.replace("weight", "bias"): np.full(len(weight), value, np.float32)
                for name, weight in tensors.items()
                if name.startswith(prefix) and weight.ndim == 2
            }
        )

    folder = copy_checkpoint(fixture, tmp_path)
    edit_json(folder / "config.json", switch_on)
    rewrite_weights(folder, biases(0))
    assert_recorded(*answer(folder, fixture))
    rewrite_weights(folder, biases(0.1))
    reply, case = answer(folder, fixture)
    assert reply.token_ids != case["token_ids"]


def test_a_config_saved_by_transformers_5(tmp_path):
    def nest(config):
        text = {key: config.pop(key) for key in list(config) if key not in ("model_type", "vision_config")}
        rope = text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")}
        config["text_config"] = text | {"model_type": "paddleocr_vl_text", "rope_parameters": rope}

    folder = copy_checkpoint("paddleocr-vl", tmp_path)
    edit_json(folder / "config.json", nest)
    assert_recorded(*answer(folder, "paddleocr-vl"))


def test_version_1_5_ends_the_prompt_as_its_own_template_says(tmp_path):
    folder = copy_checkpoint("paddleocr-vl", tmp_path)
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("'Assistant: '", "'Assistant:\\n'"))
    text = (
        open_family(folder)
        .processor()
        .tokenizer.decode(prompt_of(folder, [{"role": "user", "content": "Hi"}]).token_ids)
    )
    assert text == "<|begin_of_sentence|>User: Hi\nAssistant:\n"


def test_a_template_that_would_drop_text_is_an_error(tmp_path):
    folder = copy_checkpoint("paddleocr-vl", tmp_path)
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content[0].text }}")
    with pytest.raises(InputError, match=r"messages\[0\].*would drop this system text"):
        prompt_of(folder, [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}])


def test_table_tokens_survive_skipping_special_tokens(monkeypatch):
    table = "<fcel>A<lcel><nl><fcel>文<ecel><nl>"
    script_replies(monkeypatch, table)
    with Predictor(checkpoint_of("paddleocr-vl")) as predictor:
        assert predictor.chat(ask("?"), SamplingParams(skip_special_tokens=True)).text == table


def test_positions_go_on_from_an_images_largest_in_any_slice():
    wide, tall = Image.new("RGB", (84, 56)), Image.new("RGB", (28, 56))
    prompt = prompt_of(checkpoint_of("paddleocr-vl"), ask("?", wide, tall), min_pixels=784)
    start, end = prompt.images[0].start, len(prompt.token_ids) + 3
    whole = prompt.positions(0, end)
    assert (whole[:, start - 1 : start + 11] - start).tolist() == [
        [-1, 0, 0, 0, 0, 0, 0, 3, 4, 5, 5, 7],
        [-1, 0, 0, 0, 1, 1, 1, 3, 4, 5, 6, 7],
        [-1, 0, 1, 2, 0, 1, 2, 3, 4, 5, 5, 7],
    ]
    for low in range(end):
        for high in range(low + 1, end + 1):
            np.testing.assert_array_equal(prompt.positions(low, high), whole[:, low:high])
