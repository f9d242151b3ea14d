import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageColor

from fastdeploy_vl.documents.export.drawing import COLOURS, draw_boxes

WHITE = (255, 255, 255)
FIRST, SECOND = map(ImageColor.getrgb, COLOURS[:2])


def test_outlines_lie_on_the_boxes_and_kinds_share_a_colour():
    image = Image.new("RGB", (300, 200), "white")
    boxes = [("1 Text", (10, 50, 90, 150)), ("2 Table", (110, 50, 190, 150)), ("3 Text", (210, 50, 290, 150))]
    drawn = draw_boxes(image, boxes)
    assert [drawn.getpixel((x, 100)) for x in (9, 10, 50, 90, 91)] == [WHITE, FIRST, WHITE, FIRST, WHITE]
    assert [drawn.getpixel((x, 150)) for x in (150, 250)] == [SECOND, FIRST]
    assert image.getcolors() == [(300 * 200, WHITE)]


@pytest.mark.parametrize(("side", "least_height"), [(100, 7), (2400, 26)])
@pytest.mark.parametrize("corner", [0, 0.5, 0.99])
def test_labels_stay_in_the_picture_and_grow_with_it(side, least_height, corner):
    start = int(side * corner)
    drawn = draw_boxes(Image.new("L", (side, side)), [("Hill", (start, start, side, side))])
    text_rows = (np.asarray(drawn.getchannel("G")) > 128).any(axis=1)
    assert text_rows.sum() >= least_height


@settings(max_examples=40)
@given(
    st.tuples(st.integers(1, 80), st.integers(1, 80)),
    st.text(st.characters(exclude_categories=()), max_size=100),
    st.tuples(*[st.integers(-(10**20), 10**20) | st.integers(0, 80)] * 4),
)
def test_any_label_and_box_can_be_drawn(size, label, box):
    drawn = draw_boxes(Image.new("RGB", size, "white"), [(label, box)])
    assert drawn.size == size
    assert drawn.getcolors() != [(size[0] * size[1], WHITE)]
