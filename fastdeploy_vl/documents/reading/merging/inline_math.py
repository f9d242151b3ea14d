"""Finds the math in a printed sentence by its type, where the model has not written it as math."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto

from fastdeploy_vl.documents.reading.merging.spans import Span, between_spaces, plain_text_of
from fastdeploy_vl.documents.sources.printed import Shift

# These are the names of TeX's math italics, and of the OpenType fonts for math.
_MATH_FONT = re.compile(r"CMMI|MTMI|[tp]xmi|Math", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d_]{2}")
_LONG_WORD = re.compile(r"[^\W\d_]{4}")
_VARIABLE = re.compile(r"[(\[]?[a-zA-Z\u0391-\u03c9][)\]]?[.,:;]?")
_OTHER_OPERATORS = (
    ":",
    "\\",
    "\u25e6",
    "\u00b7",
    "*",
    "/",
    "}",
    ")",
    "]",
)  # Unicode does not class these as math.
_SENTENCE_PUNCTUATION = ".,:;"
_LATEX_SIGN = re.compile(r"[\\{}$%#&^_~]")
_LATEX_NAMES = {"\\": r"\backslash ", "^": r"\wedge ", "~": r"\sim "}
_OPERATORS = {Shift.RAISED: "^", Shift.LOWERED: "_"}


class _Kind(Enum):
    """The role of the characters between two spaces."""

    TEXT = auto()
    VARIABLE = auto()
    OPERATOR = auto()  # It is math if it stands next to math.
    NUMBER = auto()  # It is math if an operator ties it to math.


def with_inline_math(spans: Sequence[Span]) -> list[Span]:
    """Makes one span of math from each run of variables, with the operators and numbers between them."""
    chunks = between_spaces(spans)
    kinds = [_kind_of(chunks, index) for index in range(len(chunks))]
    is_math = [kind is _Kind.VARIABLE for kind in kinds]
    indices = range(len(chunks))
    for first, second in [*itertools.pairwise(indices), *itertools.pairwise(reversed(indices))]:
        is_tied = _Kind.OPERATOR in (kinds[first], kinds[second]) and kinds[second] is not _Kind.TEXT
        if is_math[first] and is_tied and not _ends_clause(chunks[min(first, second)]):
            is_math[second] = True

    result: list[Span] = []
    for math, group in itertools.groupby(zip(is_math, chunks, strict=True), key=lambda pair: pair[0]):
        run = [span for _, chunk in group for span in chunk]
        result += _as_math(run) if math else run
    return result


def _ends_clause(chunk: Sequence[Span]) -> bool:
    """Tells a sentence's punctuation from a comma within brackets."""
    text = plain_text_of(chunk)
    return text.endswith((".", ",", ";")) and not text.startswith(("(", "[", "{"))


def is_math_font(name: str) -> bool:
    return bool(_MATH_FONT.search(name))


def latex_of(spans: Sequence[Span]) -> str:
    """Writes one row of printed math. Its signs stay as they are, since renderers know Unicode's."""
    latex = ""
    for shift, group in itertools.groupby(spans, key=_shift_of):
        run = list(group)
        text = plain_text_of(
            [span if span.is_math else replace(span, text=_escaped(span.text)) for span in run]
        )
        if shift is Shift.NONE:
            if run[0].space:
                latex += " "
            latex += text
        else:
            latex += _OPERATORS[shift] + (text if len(text) == 1 and text.isascii() else f"{{{text}}}")
    return " ".join(latex.split())


def _as_math(run: Sequence[Span]) -> Iterator[Span]:
    """Yields the math, and then the sentence's punctuation that is attached to it."""
    *body, last = run
    text = last.text if last.is_math else last.text.rstrip(_SENTENCE_PUNCTUATION)
    if text:
        body.append(replace(last, text=text))
    yield Span(latex_of(body), run[0].space, line=run[0].line, is_math=True)
    if text != last.text:
        yield Span(last.text[len(text) :], "", line=last.line)


def _kind_of(chunks: Sequence[Sequence[Span]], index: int) -> _Kind:
    chunk = chunks[index]
    words = [span.word for span in chunk if span.word]
    if any(span.is_unreadable for span in chunk) or any(word.link or word.struck for word in words):
        return _Kind.TEXT
    level = [span for span in chunk if _shift_of(span) is Shift.NONE and not span.is_math]
    text = plain_text_of(level)
    if any(_LONG_WORD.search(span.text) and not _has_math_font(span) for span in level):
        return _Kind.TEXT
    if any(_has_math_font(span) and any(map(str.isalpha, span.text)) for span in level):
        return _Kind.VARIABLE
    if _VARIABLE.fullmatch(text) and _is_italic(level):
        neighbours = [*chunks[max(index - 1, 0) : index], *chunks[index + 1 : index + 2]]
        is_in_italic_prose = any(
            _is_italic(other) and _WORD.search(plain_text_of(other[:1])) for other in neighbours
        )
        return _Kind.TEXT if is_in_italic_prose else _Kind.VARIABLE
    if not level or any(map(str.isalpha, text)):
        return _Kind.TEXT
    is_bracket = text in ("(", "[", "{")
    if is_bracket or text in _OTHER_OPERATORS or any(unicodedata.category(sign) == "Sm" for sign in text):
        return _Kind.OPERATOR
    return _Kind.NUMBER if any(map(str.isdigit, text)) else _Kind.TEXT


def _has_math_font(span: Span) -> bool:
    return span.word is not None and is_math_font(span.word.font)


def _is_italic(spans: Sequence[Span]) -> bool:
    return any(span.word and span.word.italic for span in spans)


def _shift_of(span: Span) -> Shift:
    return span.word.shift if span.word else Shift.NONE


def _escaped(text: str) -> str:
    return _LATEX_SIGN.sub(lambda sign: _LATEX_NAMES.get(sign[0], "\\" + sign[0]), text)
