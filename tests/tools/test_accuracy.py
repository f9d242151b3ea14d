"""The measures and commands of tools.accuracy, on outputs whose scores can be worked out on paper."""

import json

import pypdfium2 as pdfium
import pytest

from tests.documents.replaying import ending, replaying, write_pdf
from tools.accuracy import facts, poppler, tables, words
from tools.accuracy.__main__ import main
from tools.accuracy.rendering import render
from tools.accuracy.searching import match_starts
from tools.accuracy.words import Verdict

needs_poppler = pytest.mark.skipif(not poppler.is_installed(), reason=poppler.MISSING)

DOCUMENT = """# Tides

The **spring** tide \u2013 the \ufb01rst of May \u2013 was high.

$$
h = \\left( \\frac{R}{2} \\right)
$$

<table><tr><th rowspan="2">Gauge</th><th colspan="2">Level</th></tr><tr><th>High</th><th>Low</th></tr>
<tr><td>North<br>pier</td><td>4.8</td><td>0.6</td></tr></table>

Page 7
"""


def run(capsys, *arguments):
    """Runs a command, and returns the lines that it prints."""
    main([str(argument) for argument in arguments])
    return capsys.readouterr().out.splitlines()


def write_json(path, value):
    path.write_text(json.dumps(value))


@pytest.fixture
def folders(tmp_path):
    """Gives an empty folder of pages, and an empty output folder."""
    (tmp_path / "pages").mkdir()
    (tmp_path / "out").mkdir()
    return tmp_path / "pages", tmp_path / "out"


@pytest.mark.parametrize(
    ("kind", "fact", "expected"),
    [
        ("present", {"text": "The spring tide - the first"}, True),
        ("present", {"text": "the spring"}, False),
        ("present", {"text": "THE SPRING", "case_sensitive": False}, True),
        ("present", {"text": "The sprung tyde", "max_diffs": 2}, True),
        ("present", {"text": "The sprung tyde", "max_diffs": 1}, False),
        ("absent", {"text": "Page 7"}, False),
        ("absent", {"text": "Page 7", "first_n": 20}, True),
        ("absent", {"text": "Page 7", "last_n": 20}, False),
        ("absent", {"text": "Tides", "last_n": 20}, True),
        ("order", {"before": "Tides", "after": "Gauge"}, True),
        ("order", {"before": "Gauge", "after": "Tides"}, False),
        ("order", {"before": "Tides", "after": "Currents"}, False),
        ("table", {"cell": "4.8", "left": "North pier", "right": "0.6", "up": "High"}, True),
        ("table", {"cell": "0.6", "top_heading": "Level", "left_heading": "North pier"}, True),
        ("table", {"cell": "Gauge", "down": "North pier"}, True),
        ("table", {"cell": "0.6", "up": "Level"}, False),
        ("table", {"cell": "0.6", "top_heading": "High"}, False),
        ("table", {"cell": "Tides"}, False),
        ("math", {"math": r"h=(\frac R2)"}, True),
        ("math", {"math": r"h=(\frac R3)"}, False),
        ("baseline", {}, True),
        ("baseline", {"max_length": 10}, False),
    ],
)
def test_a_fact_is_checked_against_what_a_reader_sees(kind, fact, expected):
    assert facts.holds({"type": kind, **fact}, render(DOCUMENT)) is expected


@pytest.mark.parametrize(
    ("text", "starts"), [("a tyde", [2]), ("a tde", [2]), ("a tiide", [2, 3, 4]), ("a tyke", [])]
)
def test_one_edit_is_a_changed_a_lost_or_an_added_character(text, starts):
    assert match_starts("tide", text, max_edits=1) == starts


def test_no_fact_holds_for_a_document_that_was_not_parsed(folders, capsys):
    pages, output = folders
    for name in ("lost", "read"):
        write_json(pages / f"{name}.tests.json", [{"id": "no-footer", "type": "absent", "text": "Page 7"}])
    (output / "read.md").write_text("Tides\n")
    assert run(capsys, "facts", *folders) == ["lost: 0/1 no-footer", "read: 1/1", "", "Facts: 1 of 2 hold"]


SQUARE = [(0, 0, 0, 0, "a"), (0, 1, 0, 1, "b"), (1, 0, 1, 0, "c"), (1, 1, 1, 1, "d")]
TALL_PAIR = [(0, 0, 1, 0, "a"), (0, 1, 1, 1, "b")]


@pytest.mark.parametrize(
    ("cells", "markdown", "f1"),
    [
        (SQUARE, "|A.|b|\n|-|-|\n|c|*d*|", 1),
        (SQUARE, "|a||b|\n|-|-|-|\n|c||d|", 1),
        (SQUARE, "|a|b|\n|-|-|\n|c|x|", 0.5),
        (SQUARE, "|a|b|\n|-|-|", 0.4),
        (SQUARE, "|a|c|\n|-|-|\n|b|d|", 0),
        (SQUARE, "a b c d", 0),
        (TALL_PAIR, "|a|b|\n|-|-|", 1),
    ],
)
def test_the_adjacency_f1_of_a_table(cells, markdown, f1):
    assert tables.adjacency_f1([cells], markdown) == pytest.approx(f1)


def parsed_page(text, *more_elements, problems=()):
    elements = [{"category": "Text", "text": text, "box": None}, *more_elements]
    return {"page": 1, "width": 800, "height": 400, "problems": list(problems), "elements": elements}


def layer_of(text):
    """Gives a text layer whose words all lie at (200, 100) in the pixels of `parsed_page`."""
    return poppler.TextLayer(400, [poppler.Word(word, 100, 50) for word in text.split()])


def picture(box):
    return {"category": "Picture", "text": None, "box": box}


@pytest.mark.parametrize(
    ("printed", "page", "verdict"),
    [
        ("one two three", parsed_page("one"), Verdict.RIGHT),
        ("one two three", parsed_page(""), Verdict.SILENTLY_WRONG),
        ("one", parsed_page("one two three four"), Verdict.SILENTLY_WRONG),
        ("one " * 600, parsed_page("one " * 597), Verdict.RIGHT),
        ("one " * 600, parsed_page("one " * 596), Verdict.SILENTLY_WRONG),
        ("one two three", parsed_page("", problems=["unread"]), Verdict.FLAGGED),
        ("one two three", {"page": 1, "error": "the reply broke off"}, Verdict.FLAGGED),
        ("one two three", parsed_page("", picture([150, 80, 250, 120])), Verdict.RIGHT),
        ("one two three", parsed_page("", picture([50, 30, 150, 70])), Verdict.SILENTLY_WRONG),
        ("潮位表", parsed_page("潮汐图"), Verdict.SILENTLY_WRONG),
        ("", parsed_page("one two three"), Verdict.NO_TEXT_LAYER),
        ("one", None, Verdict.NOT_PARSED),
    ],
)
def test_a_page_is_judged_by_its_words(printed, page, verdict):
    assert words.judge(layer_of(printed), page)[0] is verdict


def test_markup_accents_and_split_words_are_no_difference():
    page = parsed_page(r"<td>[Cafe](https://example.org)</td> evaporation &amp; sea level $\frac{a}{2}$")
    _, difference = words.judge(layer_of("Café evapo- ration & sealevel a 2"), page)
    assert (difference.missing, difference.extra) == ([], [])


@needs_poppler
def test_score_applies_each_measure_whose_truth_is_there(folders, capsys):
    pages, output = folders
    write_pdf(pages / "a.pdf", [400, 400], texts=[["High water at noon"], ["Low water at six"]])
    write_json(pages / "a.cells.json", [SQUARE])
    (output / "a.md").write_text("|a|b|\n|-|-|\n|c|x|\n")
    over_the_line = picture([30, 40, 400, 100])
    second = parsed_page("Low tide at ten") | {"page": 2}
    write_json(output / "a.json", {"pages": [parsed_page("", over_the_line), second]})

    lines = run(capsys, "score", *folders)

    assert "a, page 2: silently wrong; 2 missing ['water', 'six'], 2 extra ['tide', 'ten'], of 4" in lines
    assert lines[-3:] == [
        "",
        "Tables: mean F1 0.500 over 1 documents",
        "Pages by their words: 1 right, 0 flagged, 1 silently wrong",
    ]


def test_without_poppler_score_says_what_it_left_out(folders, capsys, monkeypatch):
    pages, _ = folders
    write_pdf(pages / "a.pdf", [400])
    write_json(pages / "a.cells.json", [SQUARE])
    monkeypatch.setenv("PATH", "")
    assert run(capsys, "score", *folders)[-1] == f"Words were not compared: {poppler.MISSING}"
    with pytest.raises(SystemExit, match="install poppler-utils"):
        run(capsys, "words", *folders)


def test_a_folder_without_truth_is_refused(folders, capsys):
    with pytest.raises(SystemExit, match=r"has no NAME\.cells\.json"):
        run(capsys, "tables", *folders)


@needs_poppler
def test_the_baseline_is_the_text_layer_and_replaces_no_output(tmp_path, capsys):
    write_pdf(tmp_path / "a.pdf", [400], texts=[["High water"]])
    run(capsys, "baseline", tmp_path, tmp_path / "out")
    assert (tmp_path / "out/a.md").read_text().strip() == "High water"
    with pytest.raises(SystemExit, match="exists"):
        run(capsys, "baseline", tmp_path, tmp_path / "out")


LABELS = """<document>
<table><region page="3"><cell start-row="0" start-col="0"><content>later</content></cell></region></table>
<table>
 <region page="2"><cell start-row="0" start-col="0" end-col="1"><content>wide</content></cell></region>
 <region page="2" row-increment="1"><cell start-row="0" start-col="1"><content>low</content></cell></region>
</table>
</document>"""


def test_icdar_takes_the_first_page_with_a_table(tmp_path, capsys):
    write_pdf(tmp_path / "a.pdf", [100, 200, 300])
    (tmp_path / "a-str.xml").write_text(LABELS)
    run(capsys, "icdar", tmp_path, tmp_path / "pages")
    assert [page.get_width() for page in pdfium.PdfDocument(tmp_path / "pages/a.pdf")] == [200]
    cells = json.loads((tmp_path / "pages/a.cells.json").read_text())
    assert cells == [[[0, 0, 0, 1, "wide"], [1, 1, 1, 1, "low"]]]
    with pytest.raises(SystemExit, match="a folder of their own"):
        run(capsys, "icdar", tmp_path, tmp_path)


def test_record_keeps_each_page_s_reply_and_how_it_ended(tmp_path, capsys):
    pdf = write_pdf(tmp_path / "a.pdf", [400, 400])
    replies = iter(["<doctag>Whole</doctag>", ["<doctag>Cut", ending("length")]])
    with replaying(lambda _request: next(replies)) as server:
        run(capsys, "record", pdf, "--server", server.url)
    assert json.loads((tmp_path / "a.replies.json").read_text())["pages"] == [
        {"text": "<doctag>Whole</doctag>", "finish_reason": "stop"},
        {"text": "<doctag>Cut", "finish_reason": "length"},
    ]


def test_readers_are_timed_and_scored_side_by_side(folders, capsys):
    pages, output = folders
    write_pdf(pages / "a.pdf", [300], texts=[["", "The tide rose."]])
    write_json(pages / "a.tests.json", [{"id": "tide", "type": "present", "text": "The tide rose."}])
    with replaying(lambda _: "The tide rose.") as server:
        options = ["--model", "model", f"--flags=--server {server.url}", "--readers", "auto", "model"]
        lines = run(capsys, "compare", pages, output, *options)
    assert [line.strip() for line in lines if "Read by" in line] == ["Read by: pdf 1", "Read by: model 1"]
    assert all(float(line.split()[1]) > 0 for line in lines if "CPU-seconds" in line)
    assert sum("1 of 1" in line for line in lines) == 2
    with pytest.raises(SystemExit, match="exists"):
        run(capsys, "compare", pages, output, *options)
