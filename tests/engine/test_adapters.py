"""LoRA adapters at run time, through the public names."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from fastdeploy_vl import CheckpointError, InputError, Predictor, SamplingParams, convert, parse
from fastdeploy_vl.checkpoint.listing import list_tensors
from fastdeploy_vl.cli.main import app
from tests.adapting import DECODER, TOWER, merged_checkpoint, random_adapter
from tests.support import IMAGES, SMALL, TOLERANCE, ask, checkpoint_of, dequantize

PICTURE, TEXT = ask("What is it?", IMAGES / "tiny.png"), ask("Tell me of the sea. " * 20)
PARAMS = SamplingParams(max_tokens=8, logprobs=0, ignore_eos=True)
EXACT = {"dtype": "float32", "device": "cpu", "kv_cache_bytes": 32 << 20}
FIXTURE = "deepseek-vl2-mla"
PEFT_ADAPTERS = Path(__file__).parents[1] / "conversion" / "adapters"


def assert_same(found, expected):
    assert found.token_ids == expected.token_ids
    assert found.token_logprobs == pytest.approx(expected.token_logprobs, abs=TOLERANCE)


def assert_differs(one, other):
    assert np.abs(np.subtract(one.token_logprobs, other.token_logprobs)).max() > 20 * TOLERANCE


@pytest.mark.parametrize("fixture", SMALL)
def test_an_adapter_of_every_layer_gives_its_merged_checkpoints_answers(fixture, tmp_path):
    adapter = random_adapter(fixture, tmp_path / "adapter")
    with Predictor(merged_checkpoint(fixture, adapter, tmp_path), **EXACT) as merged:
        expected = merged.chat(PICTURE, PARAMS)
    with Predictor(checkpoint_of(fixture), lora_modules={"tuned": adapter}, **EXACT) as predictor:
        assert_differs(predictor.chat(PICTURE, PARAMS), expected)  # which also fills the caches
        assert_same(predictor.chat(PICTURE, PARAMS, lora="tuned"), expected)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    kinds = {
        "text": (DECODER, 16),
        "tower": (TOWER, 3),
        "experts": (r"experts\.\d*[02]\.up_proj", 20),
        "mla": ("kv_b_proj", 1),
    }
    return {name: random_adapter(FIXTURE, folder / name, *kind, strength=1) for name, kind in kinds.items()}


@pytest.fixture(scope="module")
def predictor(adapters):
    with Predictor(
        checkpoint_of(FIXTURE), lora_modules=adapters, max_num_batched_tokens=100, **EXACT
    ) as predictor:
        yield predictor


def test_adapters_and_the_base_mix_in_one_batch(predictor, adapters, tmp_path):
    expected = {}
    for name in [None, *adapters]:
        source = (
            merged_checkpoint(FIXTURE, adapters[name], tmp_path / name) if name else checkpoint_of(FIXTURE)
        )
        with Predictor(source, **EXACT) as merged:
            expected[name] = merged.chat_batch([TEXT, PICTURE], PARAMS)
    names = [name for name in expected for _ in range(2)]
    for _ in range(2):  # the second time from the caches
        replies = predictor.chat_batch([TEXT, PICTURE] * len(expected), PARAMS, lora=names)
        for index, (name, reply) in enumerate(zip(names, replies, strict=True)):
            assert_same(reply, expected[name][index % 2])
    assert all(reply.num_cached_tokens for reply in replies[::2])
    for name in adapters:
        assert_differs(expected[name][1], expected[None][1])


def test_each_method_takes_an_adapter(predictor):
    reply = predictor.chat(PICTURE, PARAMS, lora="text")
    assert_same(list(predictor.stream(PICTURE, PARAMS, lora="text"))[-1].reply, reply)
    assert_same(predictor.generate(reply.prompt_token_ids, [IMAGES / "tiny.png"], PARAMS, lora="text"), reply)
    assert predictor.score(PICTURE, reply.token_ids, lora="text") == pytest.approx(
        reply.token_logprobs, abs=TOLERANCE
    )
    for wrong in ("other", "", 3):
        with pytest.raises(InputError, match="there is no adapter"):
            predictor.chat(PICTURE, lora=wrong)


def test_an_embedding_belongs_to_the_tower_that_made_it(predictor):
    plain, tuned = (predictor.encode_images([IMAGES / "tiny.png"], lora=name)[0] for name in (None, "tower"))
    for embedding, name in ((plain, "text"), (tuned, "tower")):
        assert_same(
            predictor.chat(ask("What is it?", embedding), PARAMS, lora=name),
            predictor.chat(PICTURE, PARAMS, lora=name),
        )
    for embedding, name in ((plain, "tower"), (tuned, None), (tuned, "text")):
        with pytest.raises(InputError, match="other weights"):
            predictor.chat(ask("?", embedding), lora=name)


@pytest.mark.parametrize("scheme", ["wint8", "wint4"])
def test_over_quantized_weights(adapters, scheme, tmp_path):
    folder = convert(checkpoint_of(FIXTURE), tmp_path / "small", quantization=scheme)
    rounded = {
        name: dequantize(t.read(), t.shape[1], t.bits).T for name, t in list_tensors(folder).items() if t.bits
    }
    with Predictor(merged_checkpoint(FIXTURE, adapters["text"], tmp_path, rounded), **EXACT) as merged:
        expected = merged.chat(TEXT, PARAMS)
    with Predictor(folder, lora_modules=adapters, **EXACT) as predictor:
        found = predictor.score(TEXT, expected.token_ids, lora="text")
    assert found == pytest.approx(
        expected.token_logprobs, abs=10 * TOLERANCE
    )  # as quantized kernels round rows


def test_the_default_types_stay_close(predictor, adapters):
    expected = predictor.chat(PICTURE, PARAMS, lora="text")
    with Predictor(checkpoint_of(FIXTURE), lora_modules=adapters, device="cpu") as quick:
        assert quick.score(PICTURE, expected.token_ids, lora="text") == pytest.approx(
            expected.token_logprobs, abs=0.05
        )


@pytest.mark.parametrize(
    ("fixture", "adapter", "cause"),
    [("smolvlm", "dora", "DoRA"), ("smolvlm", "plain", "a saved module"), ("deepseek-vl-hf", "bias", "bias")],
)
def test_what_cannot_run_is_refused_with_a_command_that_merges_it(
    fixture, adapter, cause, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match=cause) as refusal:
        Predictor(checkpoint_of(fixture), lora_modules={"it": PEFT_ADAPTERS / adapter})
    assert (
        CliRunner().invoke(app, shlex.split(str(refusal.value).partition("fastdeploy-vl")[2])).exit_code == 0
    )
    assert (tmp_path / "merged" / "config.json").exists()


def test_the_chat_command(predictor, adapters):
    command = [
        "chat",
        str(checkpoint_of(FIXTURE)),
        "Hi",
        "--max-tokens=8",
        "--dtype=float32",
        "--lora",
        str(adapters["text"]),
    ]
    base, tuned = (
        predictor.chat(ask("Hi"), SamplingParams(max_tokens=8), lora=name).text for name in (None, "text")
    )
    assert CliRunner().invoke(app, command).stdout == tuned.lstrip(" ") + "\n" != base.lstrip(" ") + "\n"


def test_saved_pages_are_not_shared_with_the_base(predictor, adapters, tmp_path):
    def read(model, **options):
        [document] = parse(model, IMAGES / "tiny.png", tmp_path, max_tokens=8, check=False, **options)
        return document.markdown.read_text()

    base, tuned = read(predictor), read(predictor, lora="text")
    assert base != tuned
    assert read(predictor) == base
    assert read(checkpoint_of(FIXTURE), lora=adapters["text"], predictor_options=EXACT) == tuned
