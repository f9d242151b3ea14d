"""The authors' VLChatProcessor workflow."""

import huggingface_hub
import numpy as np
import paddle
import pytest
from PIL import Image
from safetensors.numpy import load_file

from fastdeploy_vl import CheckpointError, InputError, Predictor, VLChatProcessor, load_pil_images
from tests.support import GOLDEN, assert_recorded, cases_of, checkpoint_of, copy_checkpoint, greedy, images_of

TAG = "<image_placeholder>"
REPLY = {"role": "Assistant", "content": ""}
CASES = cases_of("deepseek-vl")


def conversation_of(case):
    messages = []
    for message in case["messages"]:
        content, images = message["content"], images_of({"messages": [message]})
        text = content if isinstance(content, str) else "".join(part.get("text", TAG) for part in content)
        messages.append({"role": message["role"].capitalize(), "content": text, "images": images})
    return [*messages, REPLY]


@pytest.fixture
def processor():
    return VLChatProcessor.from_pretrained(checkpoint_of("deepseek-vl"))


@pytest.mark.parametrize("name", CASES)
def test_recorded_prompts(processor, name):
    conversation = conversation_of(CASES[name])
    if conversation[0]["role"] == "System":
        processor.system_prompt = conversation.pop(0)["content"]
    output = processor.process_one(conversations=conversation)
    assert output.sft_format == CASES[name]["prompt"]
    assert output.input_ids.tolist() == CASES[name]["prompt_token_ids"]
    assert output.num_image_tokens.tolist() == [576] * len(images_of(CASES[name]))


@pytest.mark.parametrize("fixture", ["deepseek-vl", "deepseek-vl-hybrid"])
@pytest.mark.parametrize("name", ["landscape", "two_images"])
def test_recorded_pixels(fixture, name):
    conversation = conversation_of(cases_of(fixture)[name])
    processor = VLChatProcessor.from_pretrained(checkpoint_of(fixture))
    output = processor(conversations=conversation, images=load_pil_images(conversation), force_batchify=False)
    stages, pixels = load_file(GOLDEN / fixture / "stages.safetensors"), output.pixel_values.numpy()
    assert list(pixels.shape) == stages[f"{name}.pixel_values.shape"].tolist()[-4:]
    np.testing.assert_allclose(pixels.ravel()[::1009], stages[f"{name}.pixel_values"], atol=1e-6, rtol=0)


def test_batches_are_padded_on_the_left(processor):
    cases = [CASES[name] for name in ("text", "two_images", "landscape")]
    outputs = [processor.process_one(conversations=conversation_of(case)) for case in cases]
    batch = processor.batchify(outputs)
    tokenizer = processor.tokenizer
    ids = tokenizer.encode("Hi<｜end▁of▁sentence｜>")
    assert (tokenizer.bos_token_id, tokenizer.eos_token_id, processor.pad_id) == (ids[0], ids[-1], ids[-1])
    assert tokenizer.decode(ids, skip_special_tokens=True) == "Hi"
    assert batch.sft_format == [case["prompt"] for case in cases]
    for row, case in enumerate(cases):
        ids, count = case["prompt_token_ids"], len(images_of(case))
        padding = len(outputs[1]) - len(ids)
        assert batch.input_ids[row].tolist() == [processor.pad_id] * padding + ids
        assert batch.attention_mask[row].tolist() == [0] * padding + [1] * len(ids)
        assert batch.images_seq_mask[row].tolist() == [False] * padding + [
            i == processor.image_id for i in ids
        ]
        assert batch.images_emb_mask[row].tolist() == [[index < count] * 576 for index in range(2)]
        pixels = batch.pixel_values.numpy()[row]
        np.testing.assert_array_equal(pixels[:count], outputs[row].pixel_values.numpy())
        assert not pixels[count:].any()


def test_a_batch_of_text_has_one_masked_image(processor):
    batch = processor(prompt="Hello").to("cpu")
    fields = {**batch}
    assert fields["pixel_values"].shape == [1, 1, 3, 384, 384]
    assert (batch["pixel_values"].dtype, batch.input_ids.dtype) == (paddle.bfloat16, paddle.int64)
    assert not fields["images_emb_mask"].any()


def test_the_predictor_takes_its_ids(processor):
    case = CASES["two_images"]
    ids = processor.process_one(conversations=conversation_of(case)).input_ids.tolist()
    with Predictor(checkpoint_of("deepseek-vl"), dtype="float32") as predictor:
        assert_recorded(predictor.generate(ids, images_of(case), params=greedy(case)), case)


def test_a_finished_answer_is_closed(processor):
    conversation = [{"role": "User", "content": " Hi "}, {"role": "Assistant", "content": "Hello"}]
    text = processor.apply_sft_template_for_multi_turn_prompts(conversation)
    assert text == "User: Hi\n\nAssistant: Hello<｜end▁of▁sentence｜>"


def test_options_of_a_call_override_those_of_the_processor():
    processor = VLChatProcessor.from_pretrained(checkpoint_of("deepseek-vl"), {"do_normalize": False})
    arguments = {"prompt": TAG, "images": [Image.new("RGB", (9, 9), (51, 51, 51))]}
    np.testing.assert_allclose(processor(**arguments).pixel_values.numpy(), 0.2, atol=1e-6)
    output = processor(**arguments, mm_processor_kwargs={"do_rescale": False})
    np.testing.assert_array_equal(output.pixel_values.numpy(), 51)


def test_no_weights_are_needed_or_fetched(tmp_path, monkeypatch):
    folder = copy_checkpoint("deepseek-vl", tmp_path)
    (folder / "model.safetensors").unlink()
    patterns = []

    def snapshot(repository, allow_patterns, **_):
        patterns.extend(allow_patterns)
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    monkeypatch.setattr(
        huggingface_hub, "list_repo_files", lambda *_, **__: pytest.fail("looked for weights")
    )
    for model in (folder, "someone/model"):
        assert VLChatProcessor.from_pretrained(model).image_id == 592
    assert patterns
    assert all(pattern.endswith((".json", ".jinja", "tokenizer.model", "merges.txt")) for pattern in patterns)


@pytest.mark.parametrize("model", [checkpoint_of("deepseek-vl-hf"), "no such folder", None])
def test_other_models_are_refused(model):
    with pytest.raises(CheckpointError, match=r"multi_modality|folder"):
        VLChatProcessor.from_pretrained(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either prompt"),
        ({"prompt": "Hi", "conversations": [REPLY]}, "either prompt"),
        ({"prompt": TAG, "images": "a.png"}, "images must be a list"),
        ({"conversations": []}, "non-empty list"),
        ({"conversations": ["Hi"]}, "must be a dict"),
        ({"conversations": [{"role": "user", "content": "Hi"}]}, "User or Assistant"),
        ({"conversations": [{"role": "User"}]}, "content must be a string"),
        ({"conversations": [{"role": "User", "content": TAG, "images": "a.png"}]}, "images must be a list"),
        ({"conversations": [{"role": "User", "content": TAG}]}, "but 0 image"),
        ({"conversations": [{"role": "User", "content": "Hi", "images": ["a.png"]}]}, "but 1 image"),
        ({"conversations": [{"role": "User", "content": TAG, "images": ["absent.png"]}]}, "absent.png"),
    ],
)
def test_invalid_input(processor, arguments, message):
    with pytest.raises(InputError, match=message):
        processor(**arguments)


def test_only_single_outputs_are_batched(processor):
    for outputs in ([], [processor(prompt="Hi")]):
        with pytest.raises(InputError, match="process_one"):
            processor.batchify(outputs)
