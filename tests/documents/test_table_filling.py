"""A table's cells are filled from the words at their places."""

import pytest

from fastdeploy_vl.documents.reading.letters import rows_of
from tests.documents.reading_with import cells, otsl, read, rule, tag, text

ROWS = [
    ["Gauge", "High", "Low", "Change"],
    ["Pier", "4.82", "0.61", "-0.20"],
    ["Ferry ramp", "4.75", "", "0.15"],
    ["Lock", "4.39", "0.61", "(1.05)"],
    ["Weir", "3.11", "0.94", "0.15"],
]


def grid(rows, columns, x=35, y=86, width=80, height=20):
    level = (rule(x, y + height * row, x + width * columns, y + height * row) for row in range(rows + 1))
    upright = (
        rule(x + width * column, y, x + width * column, y + height * rows) for column in range(columns + 1)
    )
    return "".join([*level, *upright])


def tables_of(page):
    tables = [rows_of(element) for element in page.elements if element.category == "Table"]
    return [[[cell.text for cell in row] for row in table] for table in tables]


MISREAD = {
    "nothing": ROWS,
    "a dropped row": ROWS[:2] + ROWS[3:],
    "a dropped last row": ROWS[:-1],
    "an invented row": [*ROWS[:3], ["Quay", "4.50", "0.70", "0.10"], *ROWS[3:]],
    "a dropped column": [row[:-1] for row in ROWS],
    "a shifted cell": [*ROWS[:2], ["Ferry ramp", "4.75", "0.15", ""], *ROWS[3:]],
    "a neighbour's amount": [*ROWS[:3], ["Lock", "4.75", "0.61", "1.05"], ROWS[4]],
    "two columns as one": [[row[0], f"{row[1]} {row[2]}", row[3]] for row in ROWS],
}


@pytest.mark.parametrize("ruled", [False, True], ids=["unruled", "ruled"])
@pytest.mark.parametrize("said", MISREAD.values(), ids=MISREAD)
def test_the_print_decides_the_cells(tmp_path, said, ruled):
    page, requests = read(tmp_path, cells(ROWS) + grid(5, 4) * ruled, otsl(said, (30, 85, 300, 165)))
    assert (tables_of(page), page.problems, requests) == ([ROWS], [], 1)


@pytest.mark.parametrize(
    "reply", ["", tag("section_header_level_1", "Gauge High Low Change")], ids=["nothing", "a heading"]
)
def test_a_ruled_table_needs_no_model(tmp_path, reply):
    page, requests = read(tmp_path, cells(ROWS) + grid(5, 4), reply)
    assert (tables_of(page), len(page.elements), page.problems, requests) == ([ROWS], 1, [], 1)


def test_a_missed_unruled_table_is_read_again_or_flagged(tmp_path):
    page, requests = read(tmp_path, cells(ROWS), "", crop=otsl(ROWS, (0, 0, 420, 500)))
    assert (tables_of(page), page.problems, requests) == ([ROWS], [], 2)
    page, _ = read(tmp_path, cells(ROWS), "")
    assert tables_of(page) == [ROWS]
    assert "its rows and columns are a guess" in page.problems[0]


def test_two_grids_are_two_tables_though_they_share_their_header(tmp_path):
    other = [ROWS[0], ["Quay", "4.50", "0.70", "0.10"], ["Slip", "4.20", "0.80", "0.30"]]
    content = cells(ROWS) + grid(5, 4) + cells(other, y=240) + grid(3, 4, y=226)
    page, _ = read(tmp_path, content, otsl(ROWS + other, (30, 85, 390, 290)))
    assert (tables_of(page), page.problems) == ([ROWS, other], [])


def test_a_table_that_the_model_gives_twice_is_one(tmp_path):
    page, _ = read(tmp_path, cells(ROWS), otsl(ROWS[::2]) + otsl(ROWS[1::2]))
    assert (tables_of(page), page.problems) == ([ROWS], [])


def test_rules_give_spans_and_cells_of_several_lines(tmp_path):
    content = text("Site", 40, 110) + text("Depth", 180, 100) + cells([["", "May", "June"]], y=120)
    content += (
        text("North\nbasin", 40, 140)
        + cells([["", "4.1", "4.3"]], y=146)
        + cells([["Weir", "2.0", "2.2"]], y=175)
    )
    content += "".join(rule(35, y, 275, y) for y in (86, 126, 160, 182)) + rule(115, 106, 275, 106)
    content += "".join(rule(x, 86, x, 182) for x in (35, 115, 275)) + rule(195, 106, 195, 182)
    page, _ = read(tmp_path, content, "")
    assert page.elements[0].text == (
        '<table><tr><th rowspan="2">Site</th><th colspan="2">Depth</th></tr>'
        "<tr><th>May</th><th>June</th></tr>"
        "<tr><td>North basin</td><td>4.1</td><td>4.3</td></tr>"
        "<tr><td>Weir</td><td>2.0</td><td>2.2</td></tr></table>"
    )


def test_currency_signs_join_their_amounts_and_leaders_go(tmp_path):
    rows = [["Fares", "$ 4,812"], ["Freight", "$ 1,265"], ["Fuel", "$ 976"]]
    content = cells([[f"{label} . . . . . . . ."] for label, _ in rows]) + cells(
        [amount.split() for _, amount in rows], x=200, width=40
    )
    page, _ = read(tmp_path, content, otsl(rows))
    assert (tables_of(page), page.problems) == ([rows], [])


def test_a_drawn_mark_in_a_cell_is_the_models_or_flagged(tmp_path):
    tick = "1.2 w 201 363 m 204 359 l 210 369 l S "
    ticked = [*ROWS[:2], ["Ferry ramp", "4.75", "✓", "0.15"], *ROWS[3:]]
    page, _ = read(tmp_path, cells(ROWS) + tick, otsl(ticked))
    assert (tables_of(page), page.problems) == ([ticked], [])
    page, _ = read(tmp_path, cells(ROWS) + tick, otsl(ROWS))
    assert "could not be read" in page.problems[0]
    page, _ = read(tmp_path, cells(ROWS) + "1.2 w 150 363 m 153 359 l 159 369 l S ", otsl(ROWS))
    assert page.problems == [
        "element 1: the cell '4.75' also has a drawn mark or picture, which is not in its text"
    ]


def test_a_cell_halfway_between_two_rows_spans_them(tmp_path):
    rows = [["Site", "Tide", "Height", "Time"], ["", "High", "4.8", "6.10"], ["", "Low", "0.6", "12.25"]]
    page, _ = read(tmp_path, cells(rows) + text("Pier", 40, 130), otsl(rows))
    assert '<tr><td rowspan="2">Pier</td><td>High</td>' in page.elements[0].text


def test_the_rule_above_a_sum_is_no_fraction(tmp_path):
    rows = [["Fares", "4,812"], ["Freight", "1,265"], ["Total", "6,077"]]
    page, _ = read(tmp_path, cells(rows, height=12) + rule(120, 114.5, 145, 114.5), otsl(rows))
    assert (tables_of(page), page.problems) == ([rows], [])


def test_a_shaded_table_that_the_model_calls_a_picture_is_not_lost(tmp_path):
    shade = "0.85 g 35 394 320 20 re f 0 g "
    page, _ = read(tmp_path, shade + cells(ROWS), tag("picture", "", (30, 80, 390, 200)))
    assert tables_of(page) == [ROWS]


def test_values_that_stand_right_of_their_headers_keep_the_models_columns(tmp_path):
    rows = [["Name", "Jan", "Feb", "Mar"], ["A", "", "", "5"], ["B", "7", "", ""], ["C", "", "9", ""]]
    values = [["", *row[1:]] for row in rows[1:]]
    content = cells(rows[:1]) + cells([row[:1] for row in rows[1:]], y=120) + cells(values, x=75, y=120)
    page, _ = read(tmp_path, content, otsl(rows))
    assert (tables_of(page), page.problems) == ([rows], [])


def test_a_row_with_its_own_label_begins_a_cell_in_lower_case(tmp_path):
    rows = [["Term", "Meaning"], ["Fees", "the sums payable each month"], ["Site", "the premises"]]
    printed = [rows[0], ["Fees", "the sums payable"], ["", "each month"], rows[2]]
    page, _ = read(tmp_path, cells(printed, height=13), otsl(rows))
    assert (tables_of(page), page.problems) == ([rows], [])


def test_a_first_column_that_was_read_as_prose_joins_its_table(tmp_path):
    page, _ = read(tmp_path, cells(ROWS, height=14), "Gauge Pier Ferry ramp Lock Weir", model="other")
    assert (tables_of(page), len(page.elements)) == ([ROWS], 1)
