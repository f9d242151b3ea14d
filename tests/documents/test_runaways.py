import json
import random

import pytest

from fastdeploy_vl.documents.backends.runaways import RepetitionGuard
from fastdeploy_vl.models.dots_ocr.layout import read_layout

INTRO = "The sound part comes first.\n"


def guarded(reply, piece=5, cut_off=False):
    """The guard, and how many characters it took."""
    guard = RepetitionGuard()
    taken = next(
        (end for end in range(0, len(reply), piece) if guard.add(reply[end : end + piece])), len(reply)
    )
    guard.finish(cut_off)
    return guard, taken


@pytest.mark.parametrize("piece", [3, 10**6])
@pytest.mark.parametrize(
    "unit",
    [
        "It goes round. ",
        "ha",
        "0",
        ". ",
        "<ecel>",
        "循环往复。",
        " ".join(map("word{}".format, range(150))) + "\n",
    ],
    ids=len,
)
def test_endless_repeats_are_stopped_and_the_first_kept(unit, piece):
    guard, taken = guarded(INTRO + unit * (40_000 // len(unit)), piece)
    assert guard.repeated
    assert taken < 13_000
    assert guard.text.strip() == (INTRO + unit).strip()


@pytest.mark.parametrize(
    "reply",
    [
        "".join(f"Chapter {n} {'. ' * 90}{n}\n" for n in range(40)),
        "Total: 1" + "0" * 500,
        "\\begin{pmatrix}" + ("0 & " * 24 + "0 \\\\ ") * 25,
        "<fcel>Form" + ("<ecel>" * 20 + "<nl>") * 60,
        "<table>" + ("<tr>" + "<td></td>" * 20 + "</tr>") * 60,
        "<table>" + "<tr><td>N/A</td><td>0.00</td></tr>" * 100,
        "Row, row, row your boat.\n" * 8,
        json.dumps([{"bbox": [1, y, 9, y + 9], "category": "Text", "text": "Yes"} for y in range(60)]),
    ],
    ids=len,
)
def test_real_repeats_are_left_alone(reply):
    guard, _ = guarded(reply)
    assert (guard.repeated, guard.text) == (False, reply)


@pytest.mark.parametrize("creep", [0, 3])
def test_a_looping_layout_keeps_its_sound_elements(creep):
    page = [{"bbox": [0, 0, 9, 9], "category": "Title", "text": "Top"}]
    page += [{"bbox": [1, n * creep, 9, 2000], "category": "Text", "text": "Again"} for n in range(400)]
    guard, taken = guarded(json.dumps(page))
    assert guard.repeated
    assert taken < 8000
    assert [e.text for e in read_layout(guard.text, (999, 9999), (999, 9999)).elements] == ["Top", "Again"]


def test_running_out_of_tokens_makes_a_short_loop_suspect():
    reply = INTRO + "It goes round. " * 20
    assert not guarded(reply)[0].repeated
    assert guarded(reply, cut_off=True)[0].text == INTRO + "It goes round. "


@pytest.mark.parametrize("unit", ["{0}, ", "Item {0}: see page {1}.\n"])
def test_counting_is_stopped_but_a_real_list_is_not(unit):
    def counted(count):
        return INTRO + "".join(unit.format(n, 2 * n + 5) for n in range(count))

    guard, taken = guarded(counted(5000))
    assert (guard.repeated, taken < len(counted(800)), len(guard.text) < len(counted(12))) == (
        True,
        True,
        True,
    )
    assert guard.text.startswith(counted(5))
    assert not guarded(counted(300))[0].repeated


def test_a_loop_with_variations_is_stopped():
    turns = ["The tide is high at noon. ", "The tide was high at noon. ", "The tide is low at noon. "]
    guard, taken = guarded(INTRO + "".join(random.Random(0).choices(turns, k=2000)))
    assert (guard.repeated, guard.text.startswith(INTRO.strip()), len(guard.text) < 200) == (True, True, True)
    assert taken < 8000
