"""The authors' DeepseekVLV2Processor workflow."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from fastdeploy_vl import DeepseekVLV2Processor, InputError, Predictor, load_pil_images
from tests.support import GOLDEN, assert_recorded, cases_of, checkpoint_of, greedy, images_of

FIXTURE = "deepseek-vl2-mha"
CASES = cases_of(FIXTURE)
ROLES = {"user": "<|User|>", "assistant": "<|Assistant|>", "system": "system"}


def conversation_of(case):
    messages = []
    for message in case["messages"]:
        content, images = message["content"], images_of({"messages": [message]})
        text = (
            content
            if isinstance(content, str)
            else "".join(part.get("text", "<image>\n") for part in content)
        )
        messages.append({"role": ROLES[message["role"]], "content": text, "images": images})
    return [*messages, {"role": "<|Assistant|>", "content": ""}]


@pytest.fixture(scope="module")
def processor():
    return DeepseekVLV2Processor.from_pretrained(checkpoint_of(FIXTURE))


@pytest.mark.parametrize("name", CASES)
def test_recorded_prompts(processor, name):
    output = processor.process_one(conversations=conversation_of(CASES[name]))
    assert output.input_ids.tolist() == CASES[name]["prompt_token_ids"]
    assert sum(output.num_image_tokens) == int(output.images_seq_mask.sum())
    assert output.images.shape[0] == sum(
        1 + across * down for across, down in output.images_spatial_crop.tolist()
    )


@pytest.mark.parametrize("name", ["landscape", "two_images"])
def test_recorded_pixels(processor, name):
    conversation = conversation_of(CASES[name])
    batch = processor(conversations=conversation, images=load_pil_images(conversation), system_prompt="")
    stages, pixels = load_file(GOLDEN / FIXTURE / "stages.safetensors"), batch.images.numpy()
    assert list(pixels.shape[1:]) == stages[f"{name}.pixel_values.shape"].tolist()[-4:]
    np.testing.assert_allclose(pixels.ravel()[::1009], stages[f"{name}.pixel_values"], atol=1e-6, rtol=0)


def test_only_answers_are_targets(processor):
    conversation = conversation_of(CASES["landscape"])
    conversation[-1]["content"] = "A hill."
    output = processor.process_one(conversations=conversation, inference_mode=False)
    targets = [token for token in output.target_ids.tolist() if token != processor.ignore_id]
    assert targets == processor.encode("A hill.", eos=True)


@pytest.mark.parametrize("side", ["left", "right"])
def test_batches(processor, side):
    outputs = [
        processor.process_one(conversations=conversation_of(CASES[name])) for name in ("text", "two_images")
    ]
    batch = processor.batchify(outputs, side).to("cpu", "float16")
    for row, output in enumerate(outputs):
        attended = batch.attention_mask.numpy()[row]
        assert attended[-1 if side == "left" else 0]
        assert batch.input_ids.numpy()[row][attended].tolist() == output.input_ids.tolist()
        assert set(batch.labels.numpy()[row][~attended]) <= {processor.ignore_id}
    assert batch.images_spatial_crop.tolist()[0] == [[0, 0], [0, 0]]
    assert (batch.seq_lens, batch["images"].numpy().dtype) == (list(map(len, outputs)), np.float16)


def test_a_formatted_prompt_goes_on_to_the_predictor(processor):
    case = CASES["landscape"]
    question, images = conversation_of(case)[0]["content"], images_of(case)
    output = processor.process_one(prompt=question, images=images, apply_sft_format=True)
    with Predictor(checkpoint_of(FIXTURE), dtype="float32") as predictor:
        assert_recorded(predictor.generate(output.input_ids.tolist(), images, greedy(case)), case)
    with_system = processor.process_one(conversations=conversation_of(case), system_prompt="Be brief.")
    assert with_system.sft_format == f"Be brief.\n\n{output.sft_format}"
    assert processor.decode(with_system.input_ids[1:]).startswith("<|User|>: <image>")  # as with the authors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either prompt"),
        ({"prompt": "<image>"}, "1 <image> placeholder"),
        ({"conversations": [{"role": "User", "content": "Hi"}]}, "the role must be"),
    ],
)
def test_mistakes(processor, arguments, message):
    with pytest.raises(InputError, match=message):
        processor(**arguments)
