"""The guard stops replies that loop, and leaves alone what a page really repeats."""

import json
import random
from typing import NamedTuple

import pytest

from fastdeploy_vl.documents.backends.runaways import RepetitionGuard
from fastdeploy_vl.models.dots_ocr.layout import read_layout

INTRO = "The sound part comes first.\n"


def guarded(reply, piece=5, cut_off=False):
    """Streams a reply through a guard. Returns the guard, and the characters it took before it stopped."""
    guard = RepetitionGuard()
    taken = len(reply)
    for start in range(0, len(reply), piece):
        if guard.add(reply[start : start + piece]):
            taken = start
            break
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
    assert guard.repeated
    assert taken < len(counted(800))
    assert len(guard.text) < len(counted(12))
    assert guard.text.startswith(counted(5))
    assert not guarded(counted(300))[0].repeated


def test_a_loop_with_variations_is_stopped():
    turns = ["The tide is high at noon. ", "The tide was high at noon. ", "The tide is low at noon. "]
    guard, taken = guarded(INTRO + "".join(random.Random(0).choices(turns, k=2000)))
    assert guard.repeated
    assert guard.text.startswith(INTRO.strip())
    assert len(guard.text) < 200
    assert taken < 8000


def in_json(text):
    """Returns dots.ocr's layout of a page with one table, without the end of its string."""
    layout = json.dumps([{"bbox": [0, 0, 900, 900], "category": "Table", "text": text}])
    return layout.removesuffix('"}]')


class Notation(NamedTuple):
    """A way to write a table."""

    opening: str
    row_start: str
    separator: str
    row_end: str
    escaped_for_json: bool = False

    def write(self, rows):
        """Returns a reply that ends after the last row."""
        lines = [self.row_start + self.separator.join(row) + self.row_end for row in rows]
        text = INTRO + self.opening + "".join(lines)
        return in_json(text) if self.escaped_for_json else text


NOTATIONS = {
    "pipes": Notation("", "| ", " | ", " |\n"),
    "chart rows": Notation("", "", " | ", "\n"),
    "tight pipes": Notation("", "", "|", "\n"),
    "HTML": Notation("<table>", "<tr><td>", "</td><td>", "</td></tr>"),
    "indented HTML": Notation("<table>\n", "<tr>\n  <td>", "</td>\n  <td>", "</td>\n</tr>\n"),
    "OTSL": Notation("", "<fcel>", "<fcel>", "<nl>"),
    "DocTags": Notation("<otsl><loc_1><loc_2><loc_400><loc_450>", "<rhed>", "<fcel>", "<nl>"),
    "LaTeX": Notation("\\begin{tabular}{|l|r|}\n", "", " & ", " \\\\ \\hline\n"),
    "LaTeX array": Notation("\\[\\begin{array}{lr}", "", " & ", " \\\\ "),
    "pipes in JSON": Notation("", "| ", " | ", " |\n", escaped_for_json=True),
    "HTML in JSON": Notation("<table>", "<tr><td>", "</td><td>", "</td></tr>", escaped_for_json=True),
    "LaTeX in JSON": Notation("\\begin{tabular}{lr}", "", " & ", " \\\\\n", escaped_for_json=True),
}
in_each_notation = pytest.mark.parametrize("notation", NOTATIONS.values(), ids=NOTATIONS)

# Each of these makes a row of four cells from the row's number and a random generator.
ROW_MAKERS = {
    "equal": lambda number, chance: ["Parking ticket", "Zone A", "$2.50", "$0.00"],
    "zeros": lambda number, chance: ["0"] * 4,
    "blank": lambda number, chance: ["Name", "", "", "Date"],
    "counting": lambda number, chance: [str(number), "8.00", "0.50", chance.choice(["paid", "open"])],
    "nearly equal": lambda number, chance: ["Night shift", "Gate", *chance.choices(["yes", "no"], k=2)],
    "long": lambda number, chance: ["No defect was found when the valve was inspected on site."] * 4,
}


def make_rows(kind, count):
    chance = random.Random(0)
    return [ROW_MAKERS[kind](number, chance) for number in range(count)]


def assert_whole(reply, piece=100, cut_off=False):
    guard, _ = guarded(reply, piece, cut_off)
    assert not guard.repeated
    assert guard.text == reply


def test_sixty_equal_rows_of_a_pipe_table_stay():
    assert_whole("| Item | Price |\n|---|---|\n" + "| Parking ticket | 2.50 |\n" * 60)


@in_each_notation
@pytest.mark.parametrize("kind", ROW_MAKERS)
def test_a_table_below_the_limit_of_cells_stays_whole_even_if_cut_off(notation, kind):
    assert_whole(notation.write(make_rows(kind, 499)), cut_off=True)


@in_each_notation
@pytest.mark.parametrize("kind", ROW_MAKERS)
def test_an_endless_table_is_stopped_soon_after_the_limit(notation, kind):
    rows = make_rows(kind, 700)
    guard, taken = guarded(notation.write(rows), piece=100)
    assert guard.repeated
    assert taken < len(notation.write(rows[:540]))
    assert guard.text.startswith(notation.write(rows[:1]).removesuffix(" \\hline\n").rstrip("\\n \n"))
    assert len(guard.text) <= len(notation.write(rows[:30]))


@in_each_notation
def test_a_wide_form_with_numbered_rows_may_exceed_the_limit_of_cells(notation):
    assert_whole(notation.write([[str(day)] + ["-"] * 31 for day in range(100)]))


@in_each_notation
def test_endless_rows_that_shuffle_a_few_values_are_stopped(notation):
    chance = random.Random(0)
    rows = [chance.choices(["yes", "no", "maybe"], k=20) for _ in range(600)]
    guard, taken = guarded(notation.write(rows), piece=100)
    assert guard.repeated
    assert taken < len(notation.write(rows[:520]))


@in_each_notation
def test_an_endless_row_is_stopped(notation):
    guard, taken = guarded(notation.write([["N/A"] * 10_000]), piece=100)
    assert guard.repeated
    assert taken < 17_000


@in_each_notation
def test_a_loop_within_a_cell_has_the_limit_of_prose(notation):
    rows = make_rows("equal", 60)
    guard, taken = guarded(notation.write([*rows, ["Total", "and so on " * 1000]]), piece=100)
    assert guard.repeated
    assert taken < len(notation.write(rows)) + 1300
    assert guard.text.count("Parking ticket") == 60


def test_a_loop_of_very_long_cells_is_stopped_before_the_limit_of_cells():
    cell = " ".join(f"word{number}" for number in range(500))
    guard, taken = guarded(f"| {cell} |\n" * 200, piece=100)
    assert guard.text == f"| {cell} |\n"
    assert taken < 510_000


def test_the_boxes_of_equal_cells_are_not_those_of_equal_elements():
    cells = (f"<fcel><loc_1><loc_{top}><loc_9><loc_{top + 2}>0<nl>" for top in range(0, 450, 3))
    assert_whole("<otsl>" + "".join(cells))


@pytest.mark.parametrize(
    ("opening", "unit"),
    [
        ("", "So $|x| < 1$ holds.\n"),
        ("", "The odds are P(A|B) here.\n"),
        ("", "Research & development \\\\\n"),
        ("\\[", "|x| + "),
        ("\\[\\begin{aligned}", "x &= y + 1 \\\\ "),
        ("\\[\\begin{array}{rl}", "x & = y + 1 \\\\ "),
        ("\\begin{tabular}{l} a \\\\ \\end{tabular}\n", "It goes round. \\\\\n"),
    ],
)
def test_pipes_and_ampersands_outside_tables_have_the_limit_of_prose(opening, unit):
    guard, taken = guarded(INTRO + opening + unit * 1000)
    assert guard.repeated
    assert taken < 1300


@pytest.mark.parametrize("seed", range(40))
def test_a_random_table_stays_whole_until_it_loops(seed):
    chance = random.Random(seed)
    notation = chance.choice(list(NOTATIONS.values()))
    values = ["", "0", "0.00", "N/A", "$5", "停车费", "Paid (in cash)", "$\\nu$", "Seen by the night porter"]
    num_columns = chance.randint(2, 20)
    distinct_rows = [chance.choices(values, k=num_columns) for _ in range(chance.randint(1, 5))]
    rows = chance.choices(distinct_rows, k=6000 // num_columns)
    piece = chance.choice([3, 64, 10**6])

    table = notation.write(rows[: chance.randint(1, 1999 // num_columns)])
    cut_off_table = table[: len(table) - chance.randrange(10)]
    assert_whole(cut_off_table, piece, cut_off=True)

    endless = notation.write(rows)
    guard, _ = guarded(endless, piece)
    assert guard.repeated
    assert endless.startswith(guard.text)
    assert len(guard.text) < len(endless) / 2


@pytest.mark.parametrize(
    "element",
    [
        "<text><loc_56><loc_461><loc_242><loc_462>Accepted 15 July 2004</text>\n",
        "A sign </loc_143><loc_239><loc_357><loc_261><loc_9>",
    ],
)
def test_an_element_with_the_very_same_box_is_stopped_soon(element):
    guard, taken = guarded(INTRO + element * 100)
    assert guard.repeated
    assert taken < 500
    assert not guarded(INTRO + element * 2 + "<text>The page goes on.</text>" + INTRO * 5)[0].repeated
