"""Whatever is done to a right reply, the result has the PDF's words or a flag."""

import functools
import random
import re
from collections import Counter

import pytest

from fastdeploy_vl import read_pages
from tests.documents.replaying import ending, replaying
from tests.documents.whole_documents import MODEL, NAMES, WholeDocument

SEEDS = range(3)
PAGES = [(name, number) for name in NAMES for number in range(1, len(WholeDocument(name).replies) + 1)]
INVENTED = ["not", "never", "1,390.00", "Western", "7"]

LOCATION = re.compile(r"<loc_(\d+)>")
ELEMENT = re.compile(r"<(text|list_item|section_header_level_1|footnote|otsl|code)>.*?</\1>", re.DOTALL)
FORMULA_OR_TAG = re.compile(r"(<formula>.*?</formula>|<[^<>]+>)", re.DOTALL)


def shift_boxes(reply, chance):
    down = chance.choice([-60, -25, -8, 8, 25, 60])

    def shifted(element):
        edges = iter([0, down] * 100)
        return LOCATION.sub(lambda edge: f"<loc_{max(int(edge[1]) + next(edges), 0)}>", element[0])

    return ELEMENT.sub(shifted, reply)


def change_words(change):
    """Makes a spoiler that changes some of the words, and leaves tags and formulas alone."""

    def spoil(reply, chance):
        parts = FORMULA_OR_TAG.split(reply)
        for index in range(0, len(parts), 2):
            if parts[index].strip() and chance.random() < 0.5:
                words = parts[index].split(" ")
                change(words, chance.randrange(len(words)), chance)
                parts[index] = " ".join(words)
        return "".join(parts)

    return spoil


@change_words
def drop_words(words, index, chance):
    del words[index : index + chance.choice([1, 1, 3, 15])]


@change_words
def swap_words(words, index, chance):
    other = chance.randrange(len(words))
    words[index], words[other] = words[other], words[index]


@change_words
def invent_words(words, index, chance):
    words.insert(index, chance.choice(INVENTED))


@change_words
def misread_numbers(words, index, chance):
    words[:] = [re.sub(r"\d", lambda _: str(chance.randrange(10)), word.lstrip("-\u2212")) for word in words]


def change_pieces(reply, pattern, chance):
    """Drops, doubles or swaps some of the pieces that match."""
    pieces = [piece[0] for piece in pattern.finditer(reply)]

    def changed(piece):
        return chance.choice([piece[0]] * 5 + ["", piece[0] * 2, chance.choice(pieces)])

    return pattern.sub(changed, reply)


def spoil_rows(reply, chance):
    return change_pieces(reply, re.compile(r"(?<=<nl>)<fcel>.*?<nl>"), chance)


def spoil_elements(reply, chance):
    return change_pieces(reply, ELEMENT, chance)


def break_off(reply, chance):
    return reply[: chance.randrange(len(reply) // 2, len(reply))]


SPOILERS = [
    shift_boxes,
    drop_words,
    swap_words,
    invent_words,
    misread_numbers,
    spoil_rows,
    spoil_elements,
    break_off,
]


def read(name, number, reply):
    document = WholeDocument(name)

    def answer(request):
        return "" if document.page_index(request.image) is None else [reply, ending("stop")]

    with replaying(answer) as server:
        [page] = read_pages(MODEL, document.pdf, server=server.url, pages=[number], headers_footers=True)
    assert page.error is None
    return page


def words_of(page):
    """Counts the words and signed numbers outside the formulas, and gives the cells of each row."""
    texts = [element.text for element in page.elements if element.category != "Formula"]
    text = re.sub(r"```\w*|</?t[a-z]+[^<>]*>", " ", "\n".join(texts))
    rows = [re.findall(r">([^<>]+)</t[dh]>", row) for row in re.findall(r"<tr>.*?</tr>", "".join(texts))]
    numeric_rows = [row for row in rows if sum(bool(re.search(r"\d", cell)) for cell in row) > 1]
    return Counter(re.findall(r"\u2212?\d[\d,.]*\d|[^\W_]+", text)), sorted(numeric_rows)


@functools.cache
def right_words(name, number):
    """Gives the words after the recorded reply, which test_whole_documents.py compares with the source."""
    return words_of(read(name, number, WholeDocument(name).replies[number - 1]["text"]))


@pytest.mark.parametrize(("name", "number"), PAGES)
def test_a_spoiled_reply_gives_the_printed_words_or_a_flag(name, number):
    mended = 0
    for seed in SEEDS:
        chance = random.Random(f"{name} {number} {seed}")
        reply = WholeDocument(name).replies[number - 1]["text"]
        spoilers = chance.sample(SPOILERS, 3)
        for spoil in spoilers:
            reply = spoil(reply, chance)

        page = read(name, number, reply)
        is_right = words_of(page) == right_words(name, number)
        assert is_right or page.problems, (seed, reply)
        mended += is_right

    # Flagging every page would satisfy the rule above.
    assert mended > len(SEEDS) / 2
