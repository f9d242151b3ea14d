import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_vl import InputError
from fastdeploy_vl.inputs.messages import parse_messages

A, B = {"type": "image", "image": "a"}, {"type": "image_url", "image_url": {"url": "b", "detail": "low"}}


def turn(*parts, role="user"):
    return {
        "role": role,
        "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts],
    }


@pytest.mark.parametrize(
    ("messages", "texts", "images"),
    [
        ([{"role": "user", "content": ""}], [""], []),
        ([turn("x", A, "y", B)], ["x@+y@+"], ["a", "b"]),
        ([turn({"type": "image_url", "image_url": "c"})], ["@+"], ["c"]),
        ([turn(A, "x <image> y")], ["x @ y"], ["a"]),
        ([turn("<image><image>x", A, B)], ["@@x"], ["a", "b"]),
        ([turn(A, "x<image>"), turn("y", role="assistant"), turn(B, "z")], ["x@", "y", "@+z"], ["a", "b"]),
        ([turn(A, "x"), turn("<image>y")], ["x", "@y"], ["a"]),
    ],
)
def test_each_image_has_one_place(messages, texts, images):
    before = copy.deepcopy(messages)
    turns, found = parse_messages(messages, "<image>")
    assert [turn.text("@", after_attached="+") for turn in turns] == texts
    assert found == images
    assert messages == before


def test_developer_means_system():
    assert parse_messages([turn("x", role="developer")], "<image>")[0][0].role == "system"


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "non-empty list"),
        ("hello", "non-empty list"),
        (turn("x"), "non-empty list"),
        (["hello"], r"messages\[0\] must be a dict"),
        ([{"content": "x"}], "the role must be"),
        ([turn("x"), turn("x", role="tool")], r"messages\[1\]: the role .* not 'tool'"),
        ([{"role": "user"}], "content must be"),
        ([turn()], "content must be"),
        ([{"role": "user", "content": ["x"]}], r"content\[0\] must be a dict"),
        ([turn("x", {"type": "video"})], r"content\[1\]: the type .* not 'video'"),
        ([turn({"type": "text", "text": 3})], "text must be a string"),
        ([turn({"type": "image"})], "has no 'image'"),
        ([turn({"type": "image_url", "image_url": {}})], "has no 'url'"),
        ([turn("x") | {"images": ["a"]}], "'images' is unsupported"),
        ([turn(A, role="system")], "only user messages"),
        ([turn("<image>")], r"1 <image> placeholder\(s\) but 0 image"),
        ([turn(A, "<image><image>")], r"2 <image> placeholder\(s\) but 1 image"),
        ([turn(A, B, "<image>")], r"1 <image> placeholder\(s\) but 2 image"),
        ([turn("Describe each <image>.", role="system"), turn(A, "x")], r"messages\[0\].*only user messages"),
        ([turn(A, "x"), turn("<image>", role="assistant"), turn("y")], r"messages\[1\].*only user messages"),
    ],
)
def test_bad_messages(messages, cause):
    with pytest.raises(InputError, match=cause):
        parse_messages(messages, "<image>")


JUNK = st.sampled_from([None, 0, True, b"x", "", "x", "<image>", [], [[]], {}, {"url": "a"}])
PARTS = st.fixed_dictionaries(
    {"type": st.sampled_from(["text", "image", "image_url"]) | JUNK},
    optional=dict.fromkeys(["text", "image", "image_url"], JUNK),
)
CONTENTS = st.lists(PARTS | st.just(A), max_size=3) | JUNK


@given(st.lists(st.fixed_dictionaries({"role": st.just("user") | JUNK, "content": CONTENTS}), max_size=2))
def test_any_messages_are_refused_or_consistent(messages):
    try:
        turns, images = parse_messages(messages, "<image>")
    except InputError:
        return
    assert sum(turn.text("@").count("@") for turn in turns) == len(images)
