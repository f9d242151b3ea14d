"""Puts a PDF's visible words into the elements that they align with."""

import html
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from fastdeploy_vl.core.elements import CHART, CODE, TABLE, Element, as_markdown
from fastdeploy_vl.documents.reading.checks.alignment import Aligned, Difference, Token, words_of
from fastdeploy_vl.documents.records import Check
from fastdeploy_vl.documents.sources.printed import Word

GRIDS = TABLE, CHART
_LIGATURE = re.compile("[\ufb00-\ufb06]")
_REST_OF_WORD = re.compile(r"[^\s\w<\\]*")
_MARKER = re.compile(r"(#+|-|\d+[.)]) ")  # of a heading or a list item


def corrected(
    element: Element, aligned: Aligned, words: Sequence[Word], gaps: Sequence[tuple[Difference, str]]
) -> tuple[Element, list[Check]]:
    """Slight differences take the PDF's spelling, and each of `gaps` is filled with its Markdown."""
    text, edits = element.text, list[tuple[int, int, str]]()
    for read, drawn, *_ in aligned.slight:
        between = "".join(text[one.end : other.start] for one, other in pairwise(read))
        spelt, spaced_out = (
            _spelt(drawn, words),
            len(drawn) > 1 and all(len(token.key) == 1 for token in drawn),
        )
        if (
            not spaced_out
            and re.fullmatch(r"[ .,'-]*", between)
            and not (between.strip() and "".join(token.key for token in read) == spelt)
            and as_markdown(html.escape(spelt, False)) == spelt
        ):
            edits.append((read[0].start, read[-1].end, spelt))
    for gap, filling in gaps:
        skipped = (_REST_OF_WORD if gap.offset else _MARKER).match(text, gap.offset)
        start = skipped.end() if skipped else 0
        edits.append((start, start, f" {filling}" if gap.offset else f"{filling} "))
    pieces, done, checks = [], 0, []
    for start, end, new in sorted(edits):
        if start >= done:
            pieces += [text[done:start], new]
            checks.append(Check("correction", element.box, text[start:end], new.strip()))
            done = end
    return replace(element, text="".join([*pieces, text[done:]])), checks


def drawn_text(words: Sequence[Word], category: str) -> str:
    text = _without_ligatures(" ".join(word.text for word in words))
    return text if category == CODE else as_markdown(text)


def are_whole_words(tokens: Sequence[Token], words: Sequence[Word]) -> bool:
    first, last = tokens[0], tokens[-1]
    return not any(
        map(str.isalnum, words[first.word].text[: first.start] + words[last.word].text[last.end :])
    )


def _spelt(tokens: Sequence[Token], words: Sequence[Word]) -> str:
    """From the first token's start to the last one's end."""
    first, last = tokens[0], tokens[-1]
    text = " ".join(word.text for word in words_of(tokens, words))
    return _without_ligatures(text[first.start : len(text) - len(words[last.word].text) + last.end])


def _without_ligatures(text: str) -> str:
    return _LIGATURE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
