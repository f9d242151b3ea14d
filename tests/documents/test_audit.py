"""The audit finds what is wrong with a result, whatever made it. Here nothing is merged before it."""

from types import SimpleNamespace

import pytest

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.core.tables import Cell, as_html
from fastdeploy_vl.documents.backends.asking import RegionReading
from fastdeploy_vl.documents.reading.audit.report import audit
from fastdeploy_vl.documents.reading.draft import Draft, Sheet
from fastdeploy_vl.documents.sources.opening import open_pages
from fastdeploy_vl.models.smolvlm.recipe import DoclingRecipe
from tests.documents.reading_with import cells, text, write

SENTENCE = "The fund stands at -2,375.00 and the treasurer may borrow."
SENTENCE_BOX = (70, 580, 700, 610)
ROWS = [["Gauge", "High", "Low"], ["Pier", "4.82", "0.61"], ["Ramp", "4.75", "0.68"]]


def problems(tmp_path, sentence=SENTENCE, rows=ROWS, more=()):
    with open_pages(write(tmp_path / "a.pdf", cells(ROWS) + text(SENTENCE, 40, 300)), 144) as pages:
        sheet = Sheet(pages.render(1))
    table = Element("Table", as_html([[Cell(cell) for cell in row] for row in rows]), (70, 170, 500, 290))
    elements = [table, *more]
    if sentence:
        elements.append(Element("Text", sentence, SENTENCE_BOX))
    asker = SimpleNamespace(recipe=DoclingRecipe("", {}))
    result = audit(Draft(sheet, asker, [RegionReading(elements)]))
    assert [element.text for element in result.elements] == [element.text for element in elements]
    return result.problems


def test_a_right_page_has_no_flag(tmp_path):
    assert problems(tmp_path) == []
    assert problems(tmp_path, SENTENCE.replace("treasurer", "[**treasurer**](https://example.org)")) == []


@pytest.mark.parametrize(
    ("right", "wrong", "finding"),
    [
        (
            "-2,375.00",
            "2,375.00",
            "it lacks the printed words '-2,375.00', and has '2,375.00', which is not printed",
        ),
        (
            "2,375",
            "2,735",
            "it lacks the printed words '-2,375.00', and has '-2,735.00', which is not printed",
        ),
        ("may", "may not", "it has 'not', which is not printed"),
        ("may", "may may", "it has 'may', which is not printed"),
        (" may", "", "it lacks the printed words 'may'"),
    ],
)
def test_words_are_compared_in_both_directions(tmp_path, right, wrong, finding):
    assert problems(tmp_path, SENTENCE.replace(right, wrong)) == [f"element 2: {finding}"]


def test_words_in_no_element_are_named_unless_a_picture_has_them(tmp_path):
    [problem] = problems(tmp_path, "")
    assert problem.startswith("no element has the printed words 'The fund stands at")
    assert problems(tmp_path, "", more=[Element("Picture", "", SENTENCE_BOX)]) == []


@pytest.mark.parametrize(
    "rows",
    [
        [ROWS[0], ["Pier", "4.75", "0.61"], ["Ramp", "4.82", "0.68"]],
        [ROWS[0], ["Pier", "0.61", "4.82"], ROWS[2]],
    ],
    ids=["row", "column"],
)
def test_a_cell_must_be_printed_in_its_row_and_column(tmp_path, rows):
    [problem] = problems(tmp_path, rows=rows)
    assert problem.endswith("is printed in another row or column")
