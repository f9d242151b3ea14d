from functools import cache

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from fastdeploy_vl import CheckpointError, InputError
from fastdeploy_vl.inputs.pixels import letterbox
from fastdeploy_vl.models.registry import open_family
from tests.support import (
    ask,
    cases_of,
    checkpoint_of,
    copy_checkpoint,
    decoded,
    edit_json,
    images_of,
    prompts_of,
)

DEEPSEEK, SMOLVLM = "deepseek-vl2-mha", "smolvlm"
CONTEXT = 8192
RED, BLUE = Image.new("RGB", (700, 300), "red"), Image.new("RGB", (30, 50), "blue")
each_family = pytest.mark.parametrize("family", [DEEPSEEK, SMOLVLM])


@cache
def processor_of(family):
    return open_family(checkpoint_of(family)).processor()


def prompt_of(family, messages, context=CONTEXT, **options):
    return decoded(prompts_of(processor_of(family), options, context).from_messages(messages))


def summary(prompt):
    return prompt.token_ids, [(image.rows.tolist(), image.key) for image in prompt.images]


@pytest.mark.parametrize(
    ("family", "name"), [(family, name) for family in (DEEPSEEK, SMOLVLM) for name in cases_of(family)]
)
def test_recorded_prompts_from_messages_and_from_ids(family, name):
    processor, case = processor_of(family), cases_of(family)[name]
    ids = case["prompt_token_ids"]
    prompt = prompt_of(family, case["messages"])
    assert prompt.token_ids == ids
    rows = [row for image in prompt.images for row in image.rows]
    assert rows == [place for place, token in enumerate(ids) if token == processor.placeholder_id]
    assert summary(prompts_of(processor, None, CONTEXT).from_ids(ids, images_of(case))) == summary(prompt)


@each_family
def test_collapsed_and_expanded_placeholders_agree(family):
    processor = processor_of(family)
    place, images = processor.placeholder_id, [RED, BLUE]
    first, second = (processor.plan(image.size, processor.options, 2).expansion.token_ids for image in images)
    collapsed = prompts_of(processor, None, CONTEXT).from_ids([20, place, place, 21], images)
    assert collapsed.token_ids == [20, *first, *second, 21]
    assert summary(prompts_of(processor, None, CONTEXT).from_ids(collapsed.token_ids, images)) == summary(
        collapsed
    )
    assert collapsed.images_in(0, 1) == []
    assert [image.key for image in collapsed.images_in(0, 1 + len(first))] == [collapsed.images[0].key]


@each_family
def test_placeholders_that_do_not_match(family):
    processor = processor_of(family)
    place = processor.placeholder_id
    expanded = prompts_of(processor, None, CONTEXT).from_ids([place], [RED]).token_ids
    for ids, images in [
        ([20], [RED]),
        ([place], [RED, BLUE]),
        ([place, 20, place], [RED]),
        (expanded[:-1], [RED]),
        ([*expanded, place], [RED]),
        (expanded, [RED, BLUE]),
    ]:
        with pytest.raises(
            InputError, match=rf"{ids.count(place)} <image> placeholder.* {len(images)} image"
        ):
            prompts_of(processor, None, CONTEXT).from_ids(ids, images)
    with pytest.raises(InputError, match=rf"image 1 takes 1, or {expanded.count(place)} when expanded"):
        prompts_of(processor, None, CONTEXT).from_ids(expanded[:-1], [RED])
    for text, images in [("x", [RED]), ("<image>", []), ("<image><image>", [RED])]:
        with pytest.raises(InputError, match="placeholder"):
            prompts_of(processor, None, CONTEXT).from_text([text], images)


@pytest.mark.parametrize(("family", "typed"), [(DEEPSEEK, "<image>\nWhat?"), (SMOLVLM, "<image>What?")])
def test_a_typed_marker_counts_once(family, typed):
    assert summary(prompt_of(family, ask(typed, RED))) == summary(prompt_of(family, ask("What?", RED)))


@each_family
@pytest.mark.parametrize("images", [[], [RED]])
def test_the_context_must_leave_room_for_a_reply(family, images):
    messages = ask("What?", *images)
    ids = prompt_of(family, messages).token_ids
    assert prompt_of(family, messages, len(ids) + 1).token_ids == ids
    with pytest.raises(InputError, match=f"too long: it has {len(ids)} tokens"):
        prompt_of(family, messages, len(ids))


@each_family
@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (ask("x" * 3_000_000), r"too long: it has \d+ characters"),
        (ask("x", *[BLUE] * 500, b""), "too long: it has at least"),
        (ask("a\ud83db"), "lone surrogate"),
        (ask("x", BLUE, b""), "image 2: the file is empty"),
    ],
)
def test_refused_prompts(family, messages, cause):
    with pytest.raises(InputError, match=cause):
        prompt_of(family, messages, 1024)


def test_an_empty_prompt_is_refused():
    with pytest.raises(InputError, match="empty"):
        prompts_of(processor_of(SMOLVLM), None, CONTEXT).from_text([""], [])


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        (SMOLVLM, "size", "must be a dict"),
        (SMOLVLM, {"max_pixels": 1}, "max_pixels: unknown option; the options are .*do_image_splitting"),
        (SMOLVLM, {1: 1}, "mm_processor_kwargs"),
        (SMOLVLM, {"size": 512}, "size"),
        (SMOLVLM, {"size": {"longest_edge": 0}}, "size.longest_edge"),
        (SMOLVLM, {"max_image_size": {"longest_edge": 64}}, "tower's tile"),
        (SMOLVLM, {"resample": 9}, "resample"),
        (SMOLVLM, {"image_std": 0}, "image_std"),
        (SMOLVLM, {"image_mean": [0.5, 0.5]}, "image_mean"),
        (DEEPSEEK, {"image_mean": float("nan")}, "image_mean"),
        (DEEPSEEK, {"candidate_resolutions": []}, "candidate_resolutions"),
        (DEEPSEEK, {"candidate_resolutions": [[500, 384]]}, "whole tiles"),
        (DEEPSEEK, {"candidate_resolutions": [[768, 384], [10, 10]]}, "whole tiles"),
        (DEEPSEEK, {"candidate_resolutions": [[384 * 10**400, 384]]}, "at most 1024"),
    ],
)
def test_bad_options(family, options, cause):
    with pytest.raises(InputError, match=cause):
        prompts_of(processor_of(family), options, CONTEXT).from_messages(ask("x", RED))


def test_bad_stored_options_are_the_checkpoints_fault(tmp_path):
    folder = copy_checkpoint(SMOLVLM, tmp_path)
    edit_json(folder / "preprocessor_config.json", lambda file: file.update(image_std=0))
    with pytest.raises(CheckpointError, match="image_std"):
        open_family(folder).processor()


@pytest.mark.parametrize(
    ("family", "options", "tiles", "red"),
    [
        (SMOLVLM, {}, 4 * 2 + 1, [1, -1, -1]),
        (SMOLVLM, {"do_image_splitting": False, "do_normalize": False}, 1, [1, 0, 0]),
        (SMOLVLM, {"size": {"longest_edge": 256}, "image_std": 0.25}, 2 + 1, [2, -2, -2]),
        (SMOLVLM, {"do_resize": False, "do_rescale": False}, 6 * 3 + 1, [509, -1, -1]),
        (DEEPSEEK, {}, 1 + 2, [1, -1, -1]),
        (DEEPSEEK, {"candidate_resolutions": [[768, 768]], "normalize": False}, 1 + 4, [1, 0, 0]),
    ],
)
def test_options_set_tiles_and_scaling(family, options, tiles, red):
    inputs = prompt_of(family, ask("x", RED), **options).images[0].inputs
    assert len(inputs["pixels"]) == tiles
    factors, offsets = inputs["scaling"]
    assert inputs["pixels"][0, 120, 120] * factors + offsets == pytest.approx(red, abs=1e-6)


@each_family
def test_keys_tell_pixels_and_options_apart(family):
    def key(image, **options):
        return prompt_of(family, ask("x", image), **options).images[0].key

    spotted = BLUE.copy()
    spotted.putpixel((3, 3), (0, 0, 0))
    assert key(BLUE) == key(BLUE.convert("RGBA"))
    assert len({key(BLUE), key(spotted), key(BLUE, image_std=0.4)}) == 3


@each_family
@pytest.mark.parametrize("size", [(1, 1), (900, 4), (5000, 1), (1, 5000)])
def test_slivers_reach_every_view(family, size):
    pixels = prompt_of(family, ask("x", Image.new("RGB", size, "red"))).images[0].inputs["pixels"]
    assert (pixels == (255, 0, 0)).all(axis=-1).any(axis=(1, 2)).all()


SIDES = st.integers(1, 200)


@given(size=st.tuples(SIDES, SIDES), canvas=st.tuples(SIDES, SIDES))
def test_letterbox_is_pillows_pad(size, canvas):
    assume(min(size) * min(canvas[0] / size[0], canvas[1] / size[1]) > 0.51)  # Pillow has no slivers
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), dtype=np.uint8))
    assert letterbox(image, canvas, (0.2, 0.5, 1)) == ImageOps.pad(image, canvas, color=(51, 127, 255))


@pytest.mark.parametrize(("count", "tokens"), [(2, 617), (3, 421)])
def test_deepseek_tiles_at_most_two_images(count, tokens):
    prompt = prompt_of(DEEPSEEK, ask("x", RED) * count)
    assert [len(image.rows) for image in prompt.images] == [tokens] * count


def test_deepseek_chat_format():
    processor = processor_of(DEEPSEEK)
    turns = [("system", "S "), ("user", " a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
    messages = [{"role": role, "content": text} for role, text in turns]
    text = processor.tokenizer.decode(prompt_of(DEEPSEEK, messages).token_ids)
    assert text == (
        "<｜begin▁of▁sentence｜>S<|User|>: a\n\n<|Assistant|>:b<｜end▁of▁sentence｜>"
        "<|User|>: c\n\n<|Assistant|>:d"
    )
    assert prompts_of(processor, None, CONTEXT).from_text([text], []).token_ids.count(0) == 1
    with pytest.raises(InputError, match=r"messages\[4\].*only at the start"):
        prompt_of(DEEPSEEK, messages[::-1])


def test_deepseek_appends_missing_special_tokens_in_order(tmp_path):
    folder = copy_checkpoint(DEEPSEEK, tmp_path)
    edit_json(folder / "tokenizer.json", lambda file: file.update(added_tokens=file["added_tokens"][:3]))
    edit_json(folder / "tokenizer_config.json", lambda file: file.pop("added_tokens_decoder"))
    processor = open_family(folder).processor()
    text = "<image><|ref|><|/ref|><|det|><|/det|><|grounding|><|User|><|Assistant|>"
    assert processor.tokenizer.encode(text) == list(range(590, 598))
    assert processor.tokenizer.special_ids >= set(range(590, 598))
    assert processor.kept_ids == set(range(591, 596))
    assert processor.stop_ids == {1}
