"""Writes spans as Markdown or as a cell's text, with the emphasis, links and marks that are printed."""

import itertools
import re
import urllib.parse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from fastdeploy_vl.core.elements import as_markdown
from fastdeploy_vl.core.tables import INLINE_TAG
from fastdeploy_vl.documents.reading.letters import letters_of
from fastdeploy_vl.documents.reading.merging.inline_math import with_inline_math
from fastdeploy_vl.documents.reading.merging.spans import Span, between_spaces, plain_text_of
from fastdeploy_vl.documents.sources.printed import Shift, Word

Style = TypeVar("Style")

_LINK_SCHEMES = ("http://", "https://", "mailto:")
_URL_CHARACTERS = "%/:=&?~#+!,;@"  # All others are encoded, so that none can end the link or start math.
_LATEX_SIGNS = re.compile(r"[\\{}$%#&^_~]")
_RAISED_BY_DESIGN = re.compile(r"[®©™°'\"’”*]+")  # noqa: RUF001
_ENDS_IN_MATH = re.compile(r"(?<!\\)\$[^$]*[^$\\]\$\Z")
_NEGATED_EQUALS = re.compile(r"\s*\u0338\s*=")  # TeX prints the stroke of an inequality before its sign.
_SHIFT_TAGS = {Shift.RAISED: "sup", Shift.LOWERED: "sub"}
_SHIFT_OPERATORS = {Shift.RAISED: "^", Shift.LOWERED: "_"}


@dataclass(frozen=True)
class Styles:
    """The styles that mean something in a text. A heading's bold type does not, nor a typewriter's pitch."""

    bold: bool
    italic: bool
    code: bool


class _Piece(NamedTuple):
    """Finished text, and the space before it."""

    space: str
    text: str


def styles_that_stand_out(words: Sequence[Word]) -> Styles:
    """Gives the styles that less than half of a page's text has."""
    half = sum(len(word.text) for word in words) / 2
    return Styles(
        bold=sum(len(word.text) for word in words if word.bold) < half,
        italic=sum(len(word.text) for word in words if word.italic) < half,
        code=sum(len(word.text) for word in words if word.fixed_pitch) < half,
    )


def markdown_of(spans: Sequence[Span], styles: Styles) -> str:
    text = _MarkdownWriter(with_inline_math(spans) if styles.italic else spans, styles).write()
    return _NEGATED_EQUALS.sub(" ≠", text)


def cell_text_of(spans: Sequence[Span]) -> str:
    """Writes plain text with math, and with inline tags for raised, lowered and struck words."""
    pieces = []
    for tag, group in _runs(spans, _cell_tag):
        text = _joined([_Piece(span.space, _math_or(span, span.text)) for span in group]).text
        pieces.append(_Piece(group[0].space, f"<{tag}>{text}</{tag}>" if tag else text))
    return _joined(pieces).text


class _MarkdownWriter:
    """Nests the styles: emphasis outermost, then strikes, links, and code or marks."""

    def __init__(self, spans: Sequence[Span], styles: Styles) -> None:
        self._spans = spans
        self._styles = styles
        # A lone dollar sign starts no math, so it needs no backslash.
        has_math = any(span.is_math or _shift_of(span) is not Shift.NONE for span in spans)
        self._escapes_dollars = has_math or sum(span.text.count("$") for span in spans) > 1

    def write(self) -> str:
        # Markdown's emphasis is reliable only next to spaces, so it applies to all that stands between two.
        pieces: list[_Piece] = []
        for stars, group in itertools.groupby(between_spaces(self._spans), key=self._stars):
            spans = [span for chunk in group for span in chunk]
            pieces.append(_emphasized(self._with_strikes(spans), stars, starts_text=not pieces))
        return _joined(pieces).text

    def _stars(self, chunk: Sequence[Span]) -> str:
        words = [span.word for span in chunk if span.word and _shift_of(span) is Shift.NONE]
        words = [word for word in words if letters_of(word.text)] or words
        if not words or any(self._is_code(span) for span in chunk):
            return ""
        is_bold = self._styles.bold and all(word.bold for word in words)
        is_italic = self._styles.italic and all(word.italic for word in words)
        return "**" * is_bold + "*" * is_italic

    def _with_strikes(self, spans: Sequence[Span]) -> _Piece:
        runs = _runs(spans, lambda span: bool(span.word and span.word.struck))
        pieces = []
        for index, (is_struck, group) in enumerate(runs):
            piece = self._with_links(group)
            if is_struck:
                touches_before = index > 0 and not piece.space
                touches_after = index + 1 < len(runs) and not runs[index + 1][1][0].space
                # Within a word, renderers do not agree on tildes.
                opening, closing = ("<s>", "</s>") if touches_before or touches_after else ("~~", "~~")
                piece = piece._replace(text=opening + piece.text + closing)
            pieces.append(piece)
        return _joined(pieces)

    def _with_links(self, spans: Sequence[Span]) -> _Piece:
        pieces = []
        for address, group in _runs(spans, _link_of):
            piece = self._with_code_and_marks(group)
            if address:
                label = re.sub(r"(?<!\\)[\[\]]", r"\\\g<0>", piece.text)
                piece = piece._replace(text=f"[{label}]({urllib.parse.quote(address, _URL_CHARACTERS)})")
            pieces.append(piece)
        return _joined(pieces)

    def _with_code_and_marks(self, spans: Sequence[Span]) -> _Piece:
        pieces = []
        for (shift, is_code), group in _runs(spans, lambda span: (_shift_of(span), self._is_code(span))):
            plain = plain_text_of(group)
            if shift is not Shift.NONE:
                text = self._mark(plain, shift)
            elif is_code and "`" not in plain:
                text = f"`{' '.join(plain.split())}`"
            else:
                text = self._plain(group)
            pieces.append(_Piece(group[0].space, text))
        return _joined(pieces)

    def _plain(self, spans: Sequence[Span]) -> str:
        pieces = []
        for is_math, group in _runs(spans, lambda span: span.is_math):
            if is_math:
                pieces += [_Piece(span.space, f"${span.text}$") for span in group]
            else:
                pieces.append(_Piece(group[0].space, self._escaped(plain_text_of(group))))
        return _joined(pieces).text

    def _mark(self, text: str, shift: Shift) -> str:
        if _LATEX_SIGNS.search(text) or " " in text:
            tag = _SHIFT_TAGS[shift]
            return f"<{tag}>{self._escaped(text)}</{tag}>"
        return f"${_SHIFT_OPERATORS[shift]}{{{text}}}$"

    def _is_code(self, span: Span) -> bool:
        return self._styles.code and span.word is not None and span.word.fixed_pitch and not _link_of(span)

    def _escaped(self, text: str) -> str:
        text = as_markdown(text).replace("~~", r"\~\~").replace("](", "]&#40;")
        text = INLINE_TAG.sub(lambda tag: tag[0].replace("<", "&lt;"), text)
        return text.replace("$", r"\$") if self._escapes_dollars else text


def _emphasized(piece: _Piece, stars: str, *, starts_text: bool) -> _Piece:
    """Puts stars around a piece. Within a sentence, the punctuation after it is the sentence's."""
    text = piece.text if starts_text else piece.text.rstrip(".,:")
    if not stars or not letters_of(text):
        return piece
    return piece._replace(text=f"{stars}{text}{stars}{piece.text[len(text) :]}")


def _runs(spans: Sequence[Span], style_of: Callable[[Span], Style]) -> list[tuple[Style, list[Span]]]:
    return [(style, list(group)) for style, group in itertools.groupby(spans, key=style_of)]


def _joined(pieces: Sequence[_Piece]) -> _Piece:
    """Joins pieces into one. Two pieces of math that touch become one, as `$$` would start a block."""
    if not pieces:
        return _Piece("", "")
    parts = [pieces[0].text]
    for piece in pieces[1:]:
        if (
            not piece.space
            and _ENDS_IN_MATH.search(parts[-1])
            and piece.text.startswith("$")
            and piece.text.count("$") > 1
        ):
            parts[-1] = parts[-1].removesuffix("$") + piece.text.removeprefix("$")
        else:
            parts.append(piece.space + piece.text)
    return _Piece(pieces[0].space, "".join(parts))


def _math_or(span: Span, text: str) -> str:
    return f"${span.text}$" if span.is_math else text


def _shift_of(span: Span) -> Shift:
    if span.word is None or _RAISED_BY_DESIGN.fullmatch(span.text):
        return Shift.NONE
    return span.word.shift


def _link_of(span: Span) -> str:
    address = span.word.link if span.word else ""
    return address if address.lower().startswith(_LINK_SCHEMES) else ""


def _cell_tag(span: Span) -> str:
    if span.word and span.word.struck:
        return "s"
    return _SHIFT_TAGS.get(_shift_of(span), "")
