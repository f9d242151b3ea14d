"""Tests what is worked out over a whole document: heading levels, running heads and hyphens."""

import itertools
import json
import string
import time
import tracemalloc

import pytest

from fastdeploy_vl import parse, read_pages
from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.structure import spelling
from fastdeploy_vl.documents.structure.document import PageStream, Survey
from tests.documents.layouts import SIZE, chunks, line, markdown, numbered
from tests.documents.office import scan
from tests.documents.replaying import pages_of, replaying

BODIES = ["The tide rose.", "Ships came in.", "Nets were dried.", "Gulls flew off.", "The sun set."]


def heading(text, level=2, **typeset):
    return line(f"{'#' * level} {text}", category="Section-header", **typeset)


def levels(*headings):
    """Puts each heading on a page of its own, and returns the levels that they get."""
    text = markdown(*([each] for each in headings))
    return [len(block.split()[0]) for block in text.split("\n\n")]


@pytest.mark.parametrize(
    ("titles", "expected"),
    [
        ("2 Kiln|2.1 Cooling|2.1.1 Tools|2.2 Sign-off|3 Storage", [2, 3, 4, 3, 2]),
        ("**1. Kiln**|**1.1. Cooling**|References", [2, 3, 2]),
        ("1 Kiln|1.1.1 Tools|2 Storage", [2, 3, 2]),
        ("2.1.1 Tools|2.2 Sign-off|3 Storage|3.1 Shelves", [2, 2, 2, 3]),
        ("1 Kiln|1.1 Cooling|Note|1.2 Tools|Index", [2, 3, 4, 3, 2]),
        ("5 End|A Proofs|A.1 First|Appendix B|B.1 Second", [2, 2, 3, 2, 3]),
        ("I. Kiln|A. Cooling|1) Tools|B. Firing|II. Storage", [2, 3, 4, 3, 2]),
        ("IV. Kiln|H. Cooling|I. Firing|V. Storage", [2, 3, 3, 2]),
        ("Part One|Chapter 1|Article 1|Article 2|Chapter 2|Part Two", [2, 3, 4, 4, 3, 2]),
        ("ARTICLE I|Section 1|Section 2|ARTICLE II", [2, 3, 3, 2]),
        ("Section 1|Article 1|Article 2|Section 2", [2, 3, 3, 2]),
        ("第一章 总则|第一节 目的|第一条|第二节 范围|第二章 附则", [2, 3, 4, 3, 2]),
        ("一、概况|\uff08一\uff09港口|1、码头|二、计划", [2, 3, 4, 2]),
        ("2024 in brief|1.5% more ships|Outlook", [2, 2, 2]),
    ],
)
def test_numbering_gives_levels(titles, expected):
    assert levels(*map(heading, titles.split("|"))) == expected


def test_type_gives_levels_and_the_largest_heading_of_the_first_page_is_the_title():
    styles = [(20, True, False), (14, True, False), (11, True, False), (11, False, False), (11, False, True)]
    headings = [heading("Tides", size=size, bold=bold, italic=italic) for size, bold, italic in styles]
    assert levels(*headings, headings[2], headings[1]) == [1, 2, 3, 4, 5, 3, 2]
    assert levels(headings[1], headings[0], headings[1]) == [2, 2, 3]
    assert levels(*(heading(text, size=11) for text in ("HARBOUR", "Ships", "FAQ", "TIDES"))) == [2, 3, 3, 2]


def test_the_outline_overrules_type_and_a_flat_outline_does_not_overrule_numbers():
    assert levels(*(heading("Tides", size=12, outline_depth=depth) for depth in (0, 2, 1, 0))) == [2, 3, 3, 2]
    assert levels(*(heading(text, size=12, outline_depth=0) for text in ("1 A", "1.1 B", "2 C"))) == [2, 3, 2]


def test_numbered_steps_in_small_type_stay_in_their_section():
    sizes = {"3 Kiln": 14, "3.2 Repairs": 12, "1. Drain": 10, "2. Dry": 10, "4 Storage": 14}
    assert levels(*(heading(text, size=size) for text, size in sizes.items())) == [2, 3, 4, 4, 2]


@pytest.mark.parametrize(
    ("given", "expected"),
    [([1, 2, 3, 2, 1], [1, 2, 3, 2, 1]), ([3, 2, 2], [3, 2, 2]), ([1, 3, 3, 2], [1, 2, 2, 2])],
)
def test_a_models_levels_stay_but_none_is_skipped(given, expected):
    assert levels(*(heading("Tides", level) for level in given)) == expected


def test_chunks_have_their_parent_headings_as_plain_text():
    titles = [r"1 **Area** in m$^{2}$ \<new>", r"1.1 [`a_b`](https://a.test) ~~old~~ $x_{i}*y_{i}*\{z\}$"]
    [chunk] = chunks([heading(titles[0], size=14)], [heading(titles[1], size=14), line("Text.")])
    assert chunk["headings"] == ["1 Area in m^2 <new>", r"1.1 a_b ~~old~~ $x_{i}*y_{i}*\{z\}$"]


def header(text, left=100, right=400, **options):
    return line(text, 50, left, right, category="Page-header", **options)


def footer(text, left=100, right=400, **options):
    return line(text, 1340, left, right, category="Page-footer", **options)


def beside_the_body(*margins):
    """Gives each list of lines a page with a text of its own, and returns all else that the Markdown has."""
    pages = [[*lines, line(body, size=10)] for lines, body in zip(margins, BODIES, strict=False)]
    return [block for block in markdown(*pages).split("\n\n") if block not in BODIES]


@pytest.mark.parametrize(
    "texts",
    [
        ["Yard rules", "Yard rules"],
        ["Ada Lund", "Yard rules", "Ada Lund", "YARD RULES."],
        ["Yard rules 2024 17", "18 Yard rules 2024"],
        ["Cooling", "Cooling", "Firing", "Firing", "Firing"],
    ],
)
def test_a_header_that_recurs_goes(texts):
    assert beside_the_body(*([header(text, right=250)] for text in texts)) == []


@pytest.mark.parametrize(
    "texts",
    [["Invoice 1001", "Invoice 1002"], ["Carried over 120", "Carried over 310"], ["Cooling", "Firing"]],
)
def test_a_header_that_changes_stays(texts):
    assert beside_the_body(*([header(text, right=250)] for text in texts)) == texts


def test_a_pages_own_title_becomes_a_heading():
    pages = [[header(f"ARTICLE {number}"), footer(f"Yard rules, page {number}")] for number in (1, 2)]
    assert beside_the_body(*pages) == ["## ARTICLE 1", "## ARTICLE 2"]


def test_a_title_stays_though_its_words_recur_in_smaller_type():
    assert beside_the_body(*([header("Cooling", size=size)] for size in (18, 9, 9))) == ["## Cooling"]


def test_a_header_that_repeats_a_heading_goes():
    assert beside_the_body([heading("2.1 Cooling")], [header("COOLING")]) == ["## 2.1 Cooling"]


@pytest.mark.parametrize(
    "lines",
    [
        *([footer(text)] for text in ("7", "- 7 -", "xiv", "A-5", "Page 2 of 9", "第 3 页", "Tides | 12")),
        [header("Downloaded from a.test on 3 May 2020")],
        [footer("May 2031 | Volume 12 | Number 4")],
        [footer("Harbour Review | www.a.test")],
        [footer("© 2020 Harbour Press. No part may be copied.")],
        [header("400", 100, 130), header("HARBOUR LIFE.", 400, 600)],
        [header("Harbour life 400", right=900)],
        [line("Scanned in Bergen", 300, 10, 30, height=600, category="Page-header")],
        [footer("Made with"), Element("Picture", "", (405, 1330, 460, 1370))],
        [header("Harbour life", size=8), footer("37")],
    ],
)
def test_what_is_plainly_no_content_goes_from_a_lone_page(lines):
    assert beside_the_body(lines) == []


@pytest.mark.parametrize(
    "text",
    [
        "The fee is due by 14 May to account 7731.",
        "See page 4 or www.a.test before you sign.",
        "Lund Ltd, IBAN NO93 8601 1117 947, www.a.test",
        "Order No. 4711",
        "Total 120.00",
    ],
)
def test_content_stays_even_in_line_with_the_page_number(text):
    assert beside_the_body([footer(text), footer("1", 880, 900)]) == [text]


def test_a_lone_pages_title_stays():
    assert beside_the_body([header("SAFETY NOTICE", size=8), footer("1")]) == ["SAFETY NOTICE"]


def test_text_that_recurs_at_the_edge_is_a_running_head_and_splits_no_sentence():
    halves = ["It rose and", "fell and", "rose again."]
    pages = [[line("Yard rules", 50), line(half), line(str(40 + n), 1340)] for n, half in enumerate(halves)]
    assert markdown(*pages) == "It rose and fell and rose again."


@pytest.mark.parametrize(
    "lines",
    [
        [line("Yard rules", top) for top in (20, 80, 140)],
        [line("Yard rules", 300)] * 3,
        [line("Please pay within ten days.", 1340)] * 3,
        [line(f"Sample {number}", 50) for number in (1, 2, 3)],
        [line("Yard rules", 50, size=20)] * 3,
        [line("2024", 1340)],
    ],
)
def test_other_text_at_the_edge_stays(lines):
    assert beside_the_body(*([each] for each in lines)) == [each.text for each in lines]


def test_a_number_at_the_edge_stays_beside_its_label():
    assert beside_the_body([line("Crates", 1340, 100, 200), line("120", 1340, 800, 850)]) == ["Crates", "120"]


def test_a_heading_is_a_running_head_only_where_the_model_saw_one_in_its_place():
    small = line("## Yard rules", 50, category="Section-header", size=8)
    assert beside_the_body([header("Yard rules")], [header("Yard rules")], [small]) == []
    assert beside_the_body([small], [small], [small]) == ["## Yard rules"] * 3


def test_a_batch_of_forms_loses_nothing():
    def form(number, name):
        body = [line(f"Customer: {name}", 300), line(f"Total due {number}.50", 700)]
        return [line("Lund Ltd", 50), *body, line(str(100 + number), 1300), footer("Thank you")]

    forms = [form(number, name) for number, name in enumerate(["Ada", "Bob", "Eve"])]
    assert markdown(*forms).split("\n\n") == [element.text for page in forms for element in page]


def test_a_line_that_stays_in_the_margin_splits_no_sentence():
    pages = [line("It rose and"), footer("The fee is due in May.")], [header("Cooling"), line("fell.")]
    assert markdown(*pages) == "It rose and fell.\n\nThe fee is due in May.\n\nCooling"


@pytest.mark.parametrize(
    ("elsewhere", "expected"),
    [
        ("A Long-term plan.", "long-term"),
        ("A plan.", "longterm"),
        ("A long-term and a longterm plan.", "longterm"),
        ("A long-term, long-term, longterm plan.", "long-term"),
    ],
)
def test_the_documents_spelling_decides_on_a_hyphen(elsewhere, expected):
    broken = line("A longterm inspection.", size=10, broken_words=("long-term", "in-spection"))
    assert markdown([broken], [line(elsewhere)]).startswith(f"A {expected} inspection.")
    assert markdown([line("A long-")], [line("term fix.")], [line(elsewhere)]).startswith(
        f"A {expected} fix."
    )


def test_a_compound_of_several_words_gets_back_the_hyphen_that_it_lost():
    broken = line("It is up-todate.", size=10, broken_words=("up-to-date",))
    assert markdown([broken, line("Stay up-to-date.")]).startswith("It is up-to-date.")


def test_a_stream_knows_only_the_pages_so_far():
    titles = ["1 Kiln", "1.1 Cooling"]
    pages = numbered(*([header("Yard rules"), heading(title)] for title in titles))
    first, second = map(PageStream().structured, pages)
    assert [element.category for element in (first.elements[0], second.elements[0])] == [
        "Text",
        "Page-header",
    ]
    assert second.elements[1].text == "### 1.1 Cooling"


def test_a_survey_does_not_grow_with_the_text(monkeypatch):
    monkeypatch.setattr(spelling, "_MAX_VOCABULARY_WORDS", 500)

    def retained_bytes(page_count):
        words = map("".join, itertools.product(string.ascii_lowercase, repeat=8))
        texts = (" ".join(itertools.islice(words, 500)) for _ in range(page_count))
        tracemalloc.start()
        survey = Survey(PageResult(number, SIZE, [line(text)]) for number, text in enumerate(texts, 1))
        retained, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        del survey
        return retained

    assert retained_bytes(60) - retained_bytes(10) < 50 * 450  # That is a tenth of the added text.


@pytest.mark.parametrize("category", ["Text", "Page-header", "Section-header", "List-item"])
@pytest.mark.parametrize("unit", ["[a", "](", "1 ", "- ", "*", "`a", "$a ", "a-", "\\<", "www."])
def test_time_is_linear_in_a_text(category, unit):
    def seconds(count):
        start = time.process_time()
        element = line(f"a {unit * count} a-", category=category, size=10)
        markdown([element], [element])
        return time.process_time() - start

    assert seconds(10_000) < 30 * seconds(1000) + 0.2  # Quadratic time would be 100 times as long.


def test_time_is_linear_in_the_pages():
    def seconds(count):
        start = time.process_time()
        markdown(
            *(
                [header("Yard rules"), heading("Tides"), line("- a", category="List-item")]
                for _ in range(count)
            )
        )
        return time.process_time() - start

    assert seconds(2000) < 30 * seconds(200) + 0.2


def test_files_and_streamed_pages_have_the_structure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    titles = itertools.cycle(["1 Kiln", "1.1 Cooling"])

    def answer(_):
        head = {"bbox": [0, 0, 20, 2], "category": "Page-header", "text": "Yard rules"}
        return json.dumps(
            [head, {"bbox": [0, 9, 20, 20], "category": "Section-header", "text": next(titles)}]
        )

    source = scan("a.tiff", 2, 3)
    with replaying(answer) as server:
        options = {"server": server.url, "prompt": "Go.", "check": False, "batch_size": 1}
        [document] = parse("dots.ocr", source, "out", chunks=True, **options)
        streamed = [page.markdown for page in read_pages("dots.ocr", [source, source], **options)]
    assert document.markdown.read_text() == "## 1 Kiln\n\n### 1.1 Cooling\n"
    assert pages_of(document)[1]["elements"][1]["text"] == "### 1.1 Cooling"
    assert json.loads(document.chunks.read_text())["headings"] == ["1 Kiln", "1.1 Cooling"]
    assert streamed == ["Yard rules\n\n## 1 Kiln", "### 1.1 Cooling"] * 2
