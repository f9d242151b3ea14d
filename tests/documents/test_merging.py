"""Prose is found by its words, and written again from the PDF's."""

import html
import json
import random
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from fastdeploy_vl import read_pages
from fastdeploy_vl.documents.sources.opening import open_pages
from tests.documents.reading_with import NAMES, layout, read, rule, runs, tag, text, write
from tests.documents.replaying import replaying

MINUTES = """Our rowing club closed its books last week, and found that the new
boathouse had left the general fund at -2,375.00 for the year. Members
may pay their dues early. Alder Savings lends us 6,140.00 until autumn."""
ONE_LINE = " ".join(MINUTES.split())
BODY = text(MINUTES, 40, 300)
REPLIES = {
    "granite-docling": lambda words: tag("text", words),
    "dots.ocr": layout,
    "PaddleOCR-VL": str,
    "other": str,
}


def above_body(tmp_path, content, reply, **options):
    """Gives the Markdown of some content that stands above a plain paragraph. Nothing may be flagged."""
    page, requests = read(
        tmp_path, content + BODY, reply + tag("text", ONE_LINE, (35, 285, 400, 335)), **options
    )
    assert (page.problems, requests) == ([], 1)
    assert page.markdown.endswith(ONE_LINE)
    return page.markdown.removesuffix(ONE_LINE).strip()


@pytest.mark.parametrize("model", REPLIES)
@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("6,140.00", "2,710.00"),
        ("-2,375.00", "2,375.00"),
        ("Alder", "Northern"),
        ("may", "may not"),
        ("autumn.", "autumn. The treasurer resigns and keeps the petty cash."),
        ("boathouse had left the general fund at -2,375.00 for the year. Members", ""),
    ],
)
def test_the_pdfs_words_overrule_the_models(tmp_path, model, right, wrong):
    page, requests = read(tmp_path, BODY, REPLIES[model](ONE_LINE.replace(right, wrong)), model=model)
    assert (page.markdown, page.problems, requests) == (ONE_LINE, [], 1)


def test_boxes_that_point_at_a_similar_paragraph_change_no_word(tmp_path):
    paragraphs = [
        f"Since {month}, the lock has had a new gate. Its paint should last until the\n"
        f"survey of {year}, and its hinges well beyond that."
        for month, year in (("March", 2031), ("April", 2033), ("August", 2035))
    ]
    content = "".join(text(each, 40, 100 + 50 * index) for index, each in enumerate(paragraphs))
    texts = [" ".join(each.split()) for each in paragraphs]
    reply = "".join(
        tag("text", each, (35, 38 + 50 * index, 400, 70 + 50 * index)) for index, each in enumerate(texts)
    )
    page, _ = read(tmp_path, content, reply)
    assert (page.markdown.split("\n\n"), page.problems) == (texts, [])
    assert page.elements[0].box[1] == pytest.approx(2 * 93, abs=3)


def test_columns_within_one_box_are_not_read_across(tmp_path):
    left = "Our choir meets in the old mill on\nMondays, and sings with no break for\n"
    left += "half an hour in the cold weather\nthat we mostly have in winter."
    right = "Guests are welcome, but any dogs\nshould wait for their owners under\n"
    right += "the porch, where we leave a blanket\nand a bowl of water for them all."
    across = " ".join(" ".join(pair) for pair in zip(left.splitlines(), right.splitlines(), strict=True))
    page, _ = read(tmp_path, text(left, 30, 100) + text(right, 220, 100), tag("text", across))
    assert page.markdown.split() == [*left.split(), *right.split()]


def test_a_paragraph_that_was_read_line_by_line_is_one(tmp_path):
    reply = "".join(tag("list_item", line) for line in MINUTES.splitlines())
    assert read(tmp_path, BODY, reply)[0].markdown == ONE_LINE


@pytest.mark.parametrize(
    ("pieces", "said", "markdown"),
    [
        (
            [("R", "It is "), ("B", "never"), ("R", " so, or "), ("I", "hardly"), ("R", ".")],
            "It is never so, or hardly.",
            "It is **never** so, or *hardly*.",
        ),
        (
            [("R", "Run "), ("C", "make -j2"), ("R", " first.")],
            "Run make -j2 first.",
            "Run `make -j2` first.",
        ),
        (
            [("R", "It cost $420"), ("^", "3"), ("R", " for 10"), ("^", "6"), ("R", " litres.")],
            "It cost $420$ for 106 litres.",
            r"It cost \$420$^{3}$ for 10$^{6}$ litres.",
        ),
        (
            [("R", "Let "), ("I", "x"), ("^", "2"), ("R", " = 4 hold.")],
            "Let x2 = 4 hold.",
            "Let $x^2 = 4$ hold.",
        ),
        (
            [("R", "The sum a + b is small.")],
            r"The sum $a+\mathbf{b}$ is small.",
            r"The sum $a+\mathbf{b}$ is small.",
        ),
        (
            [("R", "The sum a + 12 is small.")],
            r"The sum $\mathbf{a}+21$ is small.",
            "The sum a + 12 is small.",
        ),
    ],
    ids=["emphasis", "code", "marks", "variable", "the model's math", "wrong math"],
)
def test_styles_come_from_the_print(tmp_path, pieces, said, markdown):
    assert above_body(tmp_path, runs(40, 100, *pieces), tag("text", said, (35, 88, 400, 105))) == markdown


def test_struck_words_and_links_are_marked(tmp_path):
    content = (
        text("Pay within", 40, 100)
        + text("sixty", 90, 100)
        + rule(90, 97, 111, 97)
        + text("thirty days.", 115, 100)
    )
    content += text("See the", 40, 140) + text("handbook", 78, 140)
    link = "/Annots[<</Subtype/Link/Border[0 0 0]/Rect[77 356 124 371]/A<</S/URI/URI(https://example.org/a_\\(b\\))>>>>]"
    reply = tag("text", "Pay within sixty thirty days.") + tag("text", "See the handbook")
    assert above_body(tmp_path, content, reply, page=link).split("\n\n") == [
        "Pay within ~~sixty~~ thirty days.",
        "See the [handbook](https://example.org/a_%28b%29)",
    ]


def test_an_underscore_that_is_drawn_as_a_rule_joins_its_words(tmp_path):
    content = text("Call open", 40, 100) + rule(83.5, 100, 88.5, 100) + text("file first.", 89, 100)
    assert above_body(tmp_path, content, tag("text", "Call open_file first.")) == "Call open_file first."


def test_code_keeps_its_indentation_and_blank_lines(tmp_path):
    content = (
        text("if count < limit:", 40, 100, "C")
        + text("count += 1", 64, 113, "C")
        + text("print(count)", 40, 139, "C")
    )
    reply = tag("code", "<_Python_>if count print(count)", (35, 88, 300, 145))
    assert (
        above_body(tmp_path, content, reply)
        == "```python\nif count < limit:\n    count += 1\n\nprint(count)\n```"
    )


def test_list_items_and_boxes_come_from_the_print(tmp_path):
    content = (
        text("\x95 rye flour\n\x95 spelt flour", 40, 100) + text("Sesame", 55, 160) + text("Walnuts", 55, 180)
    )
    content += "0.6 w 40 339 9 9 re S 40 319 9 9 re S " + rule(40, 161, 49, 152) + rule(40, 152, 49, 161)
    reply = (
        tag("text", "rye flour spelt flour")
        + tag("checkbox_unselected", "Sesame")
        + tag("checkbox_selected", "Walnuts")
    )
    lines = [line for line in above_body(tmp_path, content, reply).splitlines() if line]
    assert lines == ["- rye flour", "- spelt flour", "- [x] Sesame", "- [ ] Walnuts"]


def test_what_the_model_missed_gets_its_category_from_the_print(tmp_path):
    content = text("Terms of the lease", 40, 100, "B", 14) + runs(
        40, 140, ("R", "So "), ("I", "a"), ("R", " holds.")
    )
    content += runs(150, 180, ("I", "a"), ("^", "2"), ("R", " + "), ("I", "b"), ("^", "2"), ("R", " = 25"))
    markdown = above_body(tmp_path, content, "")
    assert markdown.lstrip("#").split("\n\n") == [
        " Terms of the lease",
        "So $a$ holds.",
        "$$\na^2 + b^2 = 25\n$$",
    ]


def test_a_missed_fraction_is_read_again_or_flagged(tmp_path):
    content = (
        text("y = 3 +", 150, 100) + text("1", 192, 93) + rule(188, 97, 202, 97) + text("2", 192, 108) + BODY
    )
    reply = tag("text", ONE_LINE, (35, 285, 400, 335))
    page, requests = read(
        tmp_path, content, reply, crop=tag("formula", r"y = 3 + \frac { 1 } { 2 }", (0, 0, 420, 500))
    )
    assert (page.elements[0].text, page.problems, requests) == (r"y = 3 + \frac{1}{2}", [], 2)
    page, _ = read(tmp_path, content, reply)
    assert "a formula at" in page.problems[0]


def test_a_formula_gets_its_number_and_its_characters_are_checked(tmp_path):
    content = text("y = 3x + 12", 150, 100) + text("(4)", 350, 100)
    box = (140, 88, 370, 105)
    assert (
        above_body(tmp_path, content, tag("formula", "y = 3x + 12", box)) == "$$\ny = 3x + 12 \\qquad (4)\n$$"
    )
    page, _ = read(tmp_path, content, tag("formula", "y = 3x + 17", box))
    assert page.problems == ["element 1: the formula lacks the printed '2'"]
    page, _ = read(tmp_path, content, tag("formula", "y = 3z - 12", box))
    assert page.problems == ["element 1: the formula lacks the printed '+ x'"]


def test_a_formula_with_a_wrong_box_swallows_no_word(tmp_path):
    content = text("Therefore", 40, 100) + text("y = 3x + 12", 150, 140)
    markdown = above_body(tmp_path, content, tag("formula", "y = 3x + 12", (30, 88, 370, 105)))
    assert markdown == "Therefore\n\n$$\ny = 3x + 12\n$$"


def test_text_is_kept_where_there_is_ink_without_words(tmp_path):
    strokes = "".join(f"1 w {x} 398 m {x + 2} 409 l {x + 4} 398 l S " for x in range(100, 150, 6))
    reply = tag("text", "Signed by Kit Alder in March.", (35, 88, 300, 105))
    words = text("Signed by", 40, 100) + text("in March.", 165, 100)
    assert above_body(tmp_path, words + strokes, reply) == "Signed by Kit Alder in March."
    assert above_body(tmp_path, words, reply) == "Signed by in March."


def test_a_sign_that_its_font_maps_to_a_letter_is_the_models_and_flagged(tmp_path):
    # The font draws the equals sign here, and its map calls it a Z.
    cmap = "begincmap 1 begincodespacerange <00> <ff> endcodespacerange "
    cmap += "1 beginbfchar <3d> <005a> endbfchar endcmap"
    content = runs(40, 100, ("R", "The mean "), ("F", "="), ("R", " 0.25 in all ponds.")) + BODY
    objects = [f"<</Length {len(cmap)}>>\nstream\n{cmap}\nendstream"]
    reply = tag("text", "The mean = 0.25 in all ponds.") + tag("text", ONE_LINE)
    page, _ = read(tmp_path, content, reply, font="/ToUnicode 6 0 R", more_objects=objects)
    assert page.elements[0].text == "The mean = 0.25 in all ponds."
    assert "the PDF has 'z' where the model reads '='" in page.problems[0]


def test_a_page_in_columns_that_the_model_left_out_is_whole_but_flagged(tmp_path):
    column = "Our choir meets in the old mill on Mondays at\n" * 5 + "seven."
    page, _ = read(tmp_path, text(column, 20, 100, size=8) + text(column, 220, 100, size=8), "")
    assert page.markdown.split() == 2 * column.split()
    assert page.problems == ["the model left out most of the page, so the order of its parts is a guess"]


def test_printed_signs_stay_text(tmp_path):
    chance = random.Random(0)
    signs = [
        "*",
        "**",
        "_",
        "`",
        "~~",
        "$",
        "<b>",
        "</i>",
        "<x>",
        "[a](https://b.c)",
        "\\",
        "\\(",
        "&amp;",
        "#",
        "|",
        "![",
        "]",
    ]
    lines = [
        " ".join(
            [
                "Line",
                str(number),
                *(
                    chance.choice(signs) + chance.choice(["", "word"]) + chance.choice(signs)
                    for _ in range(4)
                ),
            ]
        )
        for number in range(12)
    ]
    content = "".join(text(line, 20, 60 + 34 * index, size=9) for index, line in enumerate(lines))
    page, _ = read(
        tmp_path,
        content,
        "".join(
            tag("text", f"Line {number}", (0, 50 + 34 * number, 420, 65 + 34 * number))
            for number in range(12)
        ),
    )
    rendered = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(page.markdown)
    assert [html.unescape(line) for line in re.findall(r"<p>([^<]*)</p>", rendered)] == lines
    assert page.problems == []


def test_a_stacked_fraction_in_a_sentence_keeps_its_bar(tmp_path):
    content = (
        text("Add a", 40, 100)
        + text("1", 70, 95.5, size=7)
        + rule(69, 97, 75, 97)
        + text("4", 70, 103.5, size=7)
    )
    content += text("cup of water.", 78, 100)
    assert above_body(tmp_path, content, tag("text", "Add a 1 4 cup of water.")) == "Add a 1/4 cup of water."


@pytest.mark.parametrize(
    ("end", "start", "said", "written"),
    [
        ("inspec-", "tion", "inspection", "inspection"),
        ("low-", "cost", "low-cost", "low-cost"),
        ("AB-", "1234", "AB1234", "AB-1234"),
        ("pre-", "and post-tax", "pre- and post-tax", "pre- and post-tax"),
        ("Anglo-", "Saxon", "AngloSaxon", "Anglo-Saxon"),
        ("Rain-", "Log", "Rain-Log", "RainLog"),
    ],
)
def test_a_hyphen_at_a_lines_end(tmp_path, end, start, said, written):
    sentence = "The makers of RainLog have asked the board for a {} report."
    content = text(sentence.format(f"{end}\n{start}"), 40, 100)
    assert above_body(tmp_path, content, tag("text", sentence.format(said))) == sentence.format(written)


def test_a_label_gets_its_value_though_the_model_lists_all_labels_first(tmp_path):
    content = text("Date:\nDue date:", 40, 100) + text("30.04.2031\n14.05.2031", 150, 100)
    reply = "".join(tag("text", each) for each in ("Date:", "Due date:", "30.04.2031", "14.05.2031"))
    assert above_body(tmp_path, content, reply) == "Date: 30.04.2031\n\nDue date: 14.05.2031"


def test_a_far_caption_that_the_model_copied_into_an_element_stays_in_its_place(tmp_path):
    content = text("Table 3 lists the special registers.", 40, 60) + text(
        "The user signs on, and the session then starts again.", 40, 200
    )
    said = "The user signs on, and the session then starts again. Table 3 lists the special registers."
    markdown = above_body(tmp_path, content, tag("section_header_level_1", said, (35, 188, 400, 205)))
    assert markdown.startswith("Table 3 lists the special registers.\n\n#")


def test_a_bullet_that_its_font_maps_to_a_letter_is_a_bullet(tmp_path):
    cmap = "begincmap 1 begincodespacerange <00> <ff> endcodespacerange "
    cmap += "1 beginbfchar <b7> <0021> endbfchar endcmap"
    content = "".join(
        text("\xb7", 40, y, "F") + text(item, 70, y) for y, item in ((100, "rye"), (113, "spelt"))
    )
    objects = [f"<</Length {len(cmap)}>>\nstream\n{cmap}\nendstream"]
    reply = tag("list_item", "rye") + tag("list_item", "spelt")
    assert (
        above_body(tmp_path, content, reply, font="/ToUnicode 6 0 R", more_objects=objects)
        == "- rye\n- spelt"
    )


def test_signs_that_show_a_choice_or_an_amount_stay(tmp_path):
    content = text("l", 40, 100, "Z") + text("Yes", 55, 100) + text("m", 40, 115, "Z") + text("No", 55, 115)
    content += text("\x96 500.00", 40, 150)
    reply = "".join(tag("list_item", each) for each in ("Yes", "No", "500.00"))
    assert above_body(tmp_path, content, reply) == "- ● Yes\n- ❍ No\n\n\u2013 500.00"


def test_a_minus_that_is_drawn_as_a_rule_stays(tmp_path):
    content = text("Balance", 40, 100) + rule(81, 97, 87, 97) + text("450.00 today.", 88, 100)
    assert (
        above_body(tmp_path, content, tag("text", "Balance 450.00 today.")) == "Balance \u2212450.00 today."
    )


@pytest.mark.parametrize("said", [r"$x - 12$", r"$12 + x$", r"$21 - x$"])
def test_inline_math_needs_the_printed_characters_in_their_order(tmp_path, said):
    content = text("It is 12 - x in all.", 40, 100)
    assert above_body(tmp_path, content, tag("text", f"It is {said} in all.")) == "It is 12 - x in all."


def test_stacked_math_that_differs_from_the_print_is_flagged(tmp_path):
    content = text("Add a", 40, 100) + text("1", 70, 95.5, size=7) + rule(69, 97, 75, 97)
    content += text("4", 70, 103.5, size=7) + text("cup of water.", 78, 100)
    page, _ = read(tmp_path, content, tag("text", r"Add a $\frac{1}{4}$ cup of water."))
    assert (page.markdown, page.problems) == (r"Add a $\frac{1}{4}$ cup of water.", [])
    page, _ = read(tmp_path, content, tag("text", r"Add a $\frac{4}{1}$ cup of water."))
    assert page.problems == ["element 1: its math differs from the printed characters"]


def test_the_entries_of_a_table_of_contents_stay_apart(tmp_path):
    content = text(f"Scope{'.' * 80}3\nTerms{'.' * 80}12", 40, 100)
    assert above_body(tmp_path, content, tag("text", "Scope 3 Terms 12")) == "Scope .... 3\n\nTerms .... 12"


def test_code_cannot_close_its_own_fence(tmp_path):
    content = text('say("a  b")\n```\ndone', 40, 100, "C")
    markdown = above_body(tmp_path, content, tag("code", "say done", (35, 88, 300, 135)))
    assert markdown == '````\nsay("a  b")\n```\ndone\n````'


def test_the_address_of_a_partly_hidden_link_is_hidden_too(tmp_path):
    link = "/Annots[<</Subtype/Link/Border[0 0 0]/Rect[39 396 140 411]"
    link += "/A<</S/URI/URI(mailto:ada@example.org)>>>>]"
    for name in (text("Kit Alder", 90, 100), ""):
        content = text("Write to", 40, 100) + name + "88 397 50 12 re f "
        assert above_body(tmp_path, content, tag("text", "Write to"), page=link).startswith("Write to")


def test_tiny_type_stays_hidden_at_any_dpi(tmp_path):
    source = write(tmp_path / "a.pdf", BODY + text("Agent Marlowe", 40, 100, size=0.7))
    with open_pages(source, 600) as pages:
        assert " ".join(word.text for word in pages.render(1).words) == ONE_LINE


def test_a_reply_to_ones_own_prompt_is_flagged_but_never_changed(tmp_path):
    said = ONE_LINE.replace("6,140.00", "[X]")
    with replaying(lambda _: said) as server:
        [page] = read_pages(
            "it", write(tmp_path / "a.pdf", BODY), server=server.url, prompt="Hide the deposit."
        )
    assert page.markdown == said
    assert page.problems[0].startswith(
        "the reply differs from the PDF: it lacks the printed words '6,140.00'"
    )


def test_a_root_shows_how_far_it_reaches(tmp_path):
    cmap = "begincmap 1 begincodespacerange <00> <ff> endcodespacerange "
    cmap += "1 beginbfchar <56> <221a> endbfchar endcmap"
    content = runs(40, 100, ("R", "Take "), ("F", "V"), ("R", "n + 1 steps.")) + rule(71, 92, 94, 92)
    objects = [f"<</Length {len(cmap)}>>\nstream\n{cmap}\nendstream"]
    markdown = above_body(
        tmp_path, content, tag("text", "Take n + 1 steps."), font="/ToUnicode 6 0 R", more_objects=objects
    )
    assert markdown == "Take √(n + 1) steps."


def test_an_underline_between_two_lines_is_no_fraction(tmp_path):
    content = (
        text("See the", 40, 100) + text("XFA", 78, 100) + rule(78, 102, 97, 102) + text("rules and", 100, 100)
    )
    content += (
        text("apply it", 40, 111) + text("yet", 80, 111) + text("again.", 99, 111) + text("Aside", 300, 105)
    )
    markdown = above_body(
        tmp_path, content, tag("text", "See the XFA rules and apply it yet again.") + tag("text", "Aside")
    )
    assert markdown == "See the XFA rules and apply it yet again.\n\nAside"


def test_the_lines_of_an_address_stay_apart(tmp_path):
    address = "Harbour Works\nSuite 12\n400 Main Street"
    assert above_body(tmp_path, text(address, 40, 100), tag("text", " ".join(address.split()))) == address


def test_a_word_processors_round_bullet_is_a_bullet(tmp_path):
    content = text("o\no", 40, 100, "C") + text("rye flour\nspelt flour", 58, 100)
    assert (
        above_body(tmp_path, content, tag("text", "o rye flour o spelt flour"))
        == "- rye flour\n- spelt flour"
    )


def test_a_filled_square_beside_an_empty_one_is_ticked(tmp_path):
    content = "0.6 w 40 399 9 9 re S 90 399 9 9 re f " + text("Yes", 54, 100) + text("No", 104, 100)
    assert above_body(tmp_path, content, tag("text", "Yes No")) == "☐ Yes ☒ No"


def test_values_that_the_model_left_out_follow_their_labels(tmp_path):
    content = text("Subtotal:\nTax:\nTotal:", 40, 100) + text("410.00\n82.00\n492.00", 150, 100)
    markdown = above_body(tmp_path, content, tag("text", "Subtotal: Tax: Total:", (35, 88, 100, 130)))
    assert markdown.split() == ["Subtotal:", "410.00", "Tax:", "82.00", "Total:", "492.00"]


def test_a_paraphrase_gives_the_page_in_its_printed_order(tmp_path):
    content = text("Invoice number A-7713 of the studio", 40, 100) + text(
        "Payable within thirty days", 40, 200
    )
    said = "The text on this page says that it is payable within thirty days. It appears to be a bill, "
    said += "and somewhere it mentions invoice number A-7713 of the studio."
    page, _ = read(tmp_path, content, said, model="other")
    assert (page.markdown, page.problems) == (
        "Invoice number A-7713 of the studio\n\nPayable within thirty days",
        [],
    )


@pytest.mark.parametrize("reads_table", [False, True])
def test_a_table_does_not_swallow_what_the_model_left_out_below_it(reads_table):
    rows = [
        ["Gauge", "High (m)", "Low (m)", "Range (m)"],
        ["North pier", "4.82", "0.61", "4.21"],
        ["Ferry ramp", "4.75", "0.68", "4.07"],
        ["Old lock", "4.39", "0.94", "3.45"],
    ]
    reply = [{"category": "Title", "text": "# Harbour tides", "bbox": [129, 140, 540, 184]}]
    if reads_table:
        table = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
        reply.append({"category": "Table", "text": f"<table>{table}</table>"})
    report = Path(__file__).parents[2] / "examples/report.pdf"
    replies = [json.dumps(reply)]
    with replaying(lambda _: replies.pop() if replies else "") as server:
        [page] = read_pages(
            "dots.ocr", report, server=server.url, read="model", pages="1", **NAMES["dots.ocr"]
        )
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows[1:])
    assert f"{body}\n\n## Prediction\n\nBetween two tides, the height follows a cosine:\n\n" in page.markdown
    assert page.markdown.endswith("- Check the nearest gauge.\n- Leave half a metre under the keel.")
    assert "###" not in page.markdown
    assert any("a formula" in problem for problem in page.problems)
