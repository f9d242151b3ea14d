import io
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from fastdeploy_vl import Grounding, InputError, find_boxes

SAME = (999, 999)  # at this size, pixels are the reply's own numbers
span = st.tuples(st.integers(0, 999), st.integers(0, 999)).map(sorted)
box = st.builds(lambda x, y: [x[0], y[0], x[1], y[1]], span, span)
words = st.text(st.characters(exclude_characters="|"), max_size=8)
finds = st.lists(st.tuples(words, words, st.lists(box, min_size=1, max_size=3)), max_size=3)


def written(found):
    return "".join(f"{prose}<|ref|>{label}<|/ref|><|det|>{boxes}<|/det|>" for prose, label, boxes in found)


def test_pixels_are_truncated_and_the_last_value_is_the_far_edge():
    found = find_boxes("<|ref|>a cat<|/ref|> <|det|>[[0,500, 999 ,999], [1, 2, 3, 4]]<|/det|>", (640, 480))
    assert found == Grounding([("a cat", (0, 240, 640, 480)), ("a cat", (0, 0, 1, 1))], [])


@settings(max_examples=50)
@given(finds, st.data())
def test_a_reply_cut_anywhere_gives_exactly_its_whole_boxes(found, data):
    text = written(found)
    expected = [(label.strip(), tuple(one)) for _, label, boxes in found for one in boxes]
    assert find_boxes(text, SAME) == Grounding(expected, [])
    cut = data.draw(st.integers(0, len(text)))
    whole = sum(
        min(part.partition("<|")[0].count("]"), len(boxes))
        for part, (_, _, boxes) in zip(text[:cut].split("<|det|>")[1:], found, strict=False)
    )
    assert find_boxes(text[:cut], SAME).boxes == expected[:whole]


@pytest.mark.parametrize(
    "bad",
    [
        *("[1, 2, 3]", "[1, 2, 3, 4, 5]", "[]", "[1, 2, 3, 1000]", "[-1, 2, 3, 4]", "[0.1, 0.2, 0.3, 0.4]"),
        *("[3, 2, 1, 4]", "[1, 4, 3, 2]", "[1, 2, 3, 2+2]", "[1, 2, 3, \u0664]", "[1, 2", "exit()"),
        pytest.param(f"[1, 2, 3, {'9' * 5000}]", id="huge"),
    ],
)
def test_a_malformed_box_is_reported_and_its_neighbours_kept(bad):
    found = find_boxes(f"<|ref|>cat<|/ref|><|det|>[[1, 2, 3, 4], {bad}, [5, 6, 7, 8]]<|/det|>", SAME)
    assert found.boxes == [("cat", (1, 2, 3, 4)), ("cat", (5, 6, 7, 8))]
    [problem] = found.problems
    assert problem.startswith("'cat': ")
    assert bad.lstrip("[")[:4] in problem
    assert len(problem) < 300


def test_missing_markers_move_no_label_to_another_box():
    text = "<|ref|>a<|/ref|> or <|det|>[[1,1,2,2]]<|ref|>b<|det|>[3,3,4,4]<|/det|> [5,5,6,6]"
    expected = Grounding([("", (1, 1, 2, 2)), ("b", (3, 3, 4, 4))], ["'a': no box was given"])
    assert find_boxes(text, SAME) == expected


@settings(max_examples=50)
@given(st.lists(st.sampled_from(["<|ref|>", "<|/ref|>", "<|det|>", "<|/det|>", "[", "]", "[1,9,9,9]", "x"])))
def test_no_debris_spoils_the_next_find(debris):
    assert find_boxes("".join(debris) + written([("", "a", [[1, 2, 3, 4]])]), SAME).boxes[-1] == (
        "a",
        (1, 2, 3, 4),
    )


def test_boxes_are_in_the_upright_image():
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 20)).save(file, "JPEG", exif=exif)
    for image in (file.getvalue(), Image.open(file)):
        assert find_boxes("<|det|>[[0, 0, 999, 999]]", image).boxes == [("", (0, 0, 20, 40))]


@pytest.mark.parametrize(("text", "image"), [(None, SAME), ("", (0, 5)), ("", (1, 2, 3)), ("", 7)])
def test_bad_arguments(text, image):
    with pytest.raises(InputError):
        find_boxes(text, image)


def test_needs_no_paddle():
    code = "import sys, fastdeploy_vl as f; f.find_boxes('', (1, 1)); sys.exit('paddle' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
