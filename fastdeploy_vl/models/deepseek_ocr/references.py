"""Cuts a grounded reply at its references, such as `<|ref|>text<|/ref|><|det|>[[11, 29, 270, 38]]<|/det|>`.

A grounded reply says where on the page each of its parts lies. A reference has a label and boxes, each
between two markers. What follows it is its content. Any marker may be missing, and a reply may end anywhere.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fastdeploy_vl.core.elements import Box, area, size_of

END_TOKEN = "<\uff5cend\u2581of\u2581sentence\uff5c>"  # A server may show it with the other special tokens.

_MAX_COORDINATE = 999  # Coordinates run from 0 to this on both axes, whatever the image's size.

_NO_MARKER = r"(?!<\|/?(?:ref|det)\|>)"
_BOX_CHARACTER = r"[\[\]0-9,. -]"
# Real replies have stray words in their references. More characters than this are taken for the page's text.
_SHORT_JUNK = r"[^<\n]{0,48}"
# A reference starts at an opening marker, or at a line such as `text<|/ref|>` that has lost its opening one.
# `label` is all up to <|/ref|>, or an unclosed category, or empty. `boxes` is all up to <|/det|>, or else
# all up to the last "]", or else a list that was cut off.
_REFERENCE = re.compile(
    rf"""
    (?= <\|(?:ref|det)\|> | ^[a-z_]+<\|/ref\|> )
    (?: <\|ref\|> )?
    (?P<label>
        (?:{_NO_MARKER}[\s\S])* (?= <\|/ref\|> )
        | [a-z_]+ (?= [ \r]*$ | < )  # One that is never closed must look like a category.
        |
    )
    (?: <\|/ref\|> (?: {_SHORT_JUNK} <\|/ref\|> )? )?
    (?: (?: \s* <\|det\|> | (?= {_BOX_CHARACTER}* <\|/det\|> ) )
        (?P<boxes>
            (?: {_BOX_CHARACTER}* | {_SHORT_JUNK} ) (?= <\|/det\|> )
            | {_BOX_CHARACTER}* \]
            | (?: [ ]? \[ {_BOX_CHARACTER}* )?
        )
        (?: <\|/det\|> )?
    )?
    """,
    re.VERBOSE | re.MULTILINE,
)
# This is what a server that drops special tokens leaves of a reference.
_BARE_REFERENCE = re.compile(
    rf"^(?P<label>[a-z_]+)(?P<boxes>\[\[[0-9]+, ?[0-9]+, ?[0-9]+, ?[0-9]+\]{_BOX_CHARACTER}*?\])(?= *$)",
    re.MULTILINE,
)
_COORDINATE = r"([0-9]{1,4}(?:\.[0-9]+)?)"
_BOX = re.compile(rf"\[ ?{'[, ]+'.join([_COORDINATE] * 4)} ?\]")
_STRAY_MARKER = re.compile(rf"<\|/?(?:ref|det|grounding)\|>|{END_TOKEN}")
_CATEGORY_NAME = re.compile(r"[a-z_]*")
_CUT_MARKER = re.compile(r"<(?:\|/?[a-z]*\|?)?\Z")  # The reply ends within a marker, as in "<|/re".


class Span(NamedTuple):
    """A stretch of the reply."""

    start: int
    end: int


class Reference(NamedTuple):
    label: str
    label_span: Span
    boxes: Sequence[Box]  # These are the usable ones, in the page's pixels.
    content: Span


def references_in(reply: str, frame: Box) -> list[Reference]:
    """Gives a reply's references. The first has no label, and holds whatever comes before any marker.

    `frame` is the part of the page that the model saw.
    """
    reply = _CUT_MARKER.sub("", reply)
    matches = list(_REFERENCE.finditer(reply)) or list(_BARE_REFERENCE.finditer(reply))
    starts = [*(match.start() for match in matches), len(reply)]

    references = [Reference("", Span(0, 0), [], Span(0, starts[0]))]
    for match, end in zip(matches, starts[1:], strict=True):
        label = match["label"].strip()
        boxes = _boxes_in(match["boxes"] or "", frame)
        references.append(Reference(label, Span(*match.span("label")), boxes, Span(match.end(), end)))
    return references


def without_references(reply: str) -> str:
    """Gives the text of a reply that was not asked for boxes, but may have some all the same."""

    def kept(reference: re.Match[str]) -> str:
        label = reference["label"]
        return "" if names_category(label) else label

    return without_stray_markers(_REFERENCE.sub(kept, reply))


def names_category(label: str) -> bool:
    """Tells a label such as "sub_title" from one that is some of the page's text."""
    return _CATEGORY_NAME.fullmatch(label) is not None


def without_stray_markers(text: str) -> str:
    return _STRAY_MARKER.sub("", text)


def _boxes_in(text: str, frame: Box) -> list[Box]:
    boxes = [_in_pixels([float(value) for value in values], frame) for values in _BOX.findall(text)]
    return [box for box in boxes if area(box)]


def _in_pixels(corners: Sequence[float], frame: Box) -> Box:
    """Scales as the authors do. The corners are put in order, and kept within the frame."""
    width, height = size_of(frame)
    shares = [min(max(value, 0), _MAX_COORDINATE) / _MAX_COORDINATE for value in corners]
    left, right = sorted(frame[0] + int(share * width) for share in shares[0::2])
    top, bottom = sorted(frame[1] + int(share * height) for share in shares[1::2])
    return left, top, right, bottom
