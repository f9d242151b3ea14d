"""Reads dots.ocr's layout replies. Each is a JSON array of records, which may be cut off or broken.

A record describes one element of the page:

    {"bbox": [58, 44, 426, 91], "category": "Text", "text": "Some words."}
"""

import contextlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from fastdeploy_vl.core.elements import FORMULA, TEXT, Box, Element, Size
from fastdeploy_vl.core.validation import brief

_KEYS = ("bbox", "category", "text")
_NO_BOX = object()  # This stands for a box that was never given, as opposed to a bad one.
_QUOTED_CHARACTERS = 40  # A problem quotes so much of an element's text.

# No JSON string can hold the start of a record, since the quotes in a string are escaped.
_RECORD_START = re.compile(r'\{\s*"(?:bbox|category|text)"\s*:')
# A reply looks like this if it was cut off before its first key had ended.
_ONLY_AN_OPENING = re.compile(r'[\s\[\{`]*(json)?[\s\[\{]*("[a-z]*"?\s*)?')
_BBOX = re.compile(r'"bbox"\s*:\s*(\[[^\]]{0,200}\])')
_CATEGORY = re.compile(r'"category"\s*:\s*"([^"]*)"')
_TEXT_START = re.compile(r'"text"\s*:\s*"')
_TEXT_END = re.compile(
    r"""(?<!\\)(?:\\\\)*(")\s*(?:
        ,\s*"(?:bbox|category)"\s*:  # the next key
      | ,\s*(?:"[a-z]*"?\s*)?\Z  # the same, cut off
      | ,?\s*\}[\s,\]\}`]*(?:\{[\s"a-z]*)?\Z  # the element's end
    )""",
    re.VERBOSE,
)
# The group holds a valid escape. Any other match is a stray backslash or quote.
_ESCAPE_OR_QUOTE = re.compile(r'(\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])|[\\"]')
# A cut-off text may end in part of an escape, in the first half of a surrogate pair, or in a quote.
# The group holds the escaped backslashes before that, which are kept.
_CUT_ESCAPE = re.compile(
    r'(?<!\\)((?:\\\\)*)(?:\\ud[89ab]..)?(?:\\(?:u[0-9a-f]{0,3})?|"\s*)?\Z', re.IGNORECASE
)
_DECODER = json.JSONDecoder(strict=False)

# No page has these control characters: they are \frac, \beta and the like with one backslash too few.
_RESTORE_BACKSLASHES = str.maketrans({"\f": "\\f", "\b": "\\b"})
# Likewise JSON reads \times as a tab and "imes". But pages do have tabs and line breaks, so one is restored
# only in math, and before the rest of a known command. The group `short` has ambiguous ones such as \nu.
_BROKEN_COMMAND = re.compile(
    r"(?:\t(?:imes|heta|au|anh?|ext[a-z]*|ilde|op?|riangle[a-z]*|[fb]rac|binom|ag|herefore|t)"
    r"|\r(?:ho|ight[a-z]*|angle|ceil|floor|[vV]ert|brace|brack|m)"
    r"|\n(?:abla|otin|ewline|onumber|exists|[a-z]{4,5}arrow|(?P<short>u|eq?|i|ot|eg|mid|[lg]eq|sim)))(?![a-zA-Z])"
)
_ESCAPED_COMMAND = re.compile(r"\\\\[a-zA-Z]")
_MATH = re.compile(r"\$\$[^$]+\$\$|\$[^$]+\$")

_Record = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """The elements of a reply, and what was wrong with it."""

    elements: list[Element]
    problems: list[str]  # A clean reply has none.


def read_layout(
    reply: str,
    model_size: Size,
    page_size: Size,
    confidence: Callable[[int, int], float | None] = lambda *_: None,
) -> Layout:
    """Reads a reply. Its boxes are in pixels of `model_size`, and are returned in those of `page_size`.

    `confidence` gives the model's confidence in a span of the reply.
    """
    problems: list[str] = []
    records = _parse_valid_json(reply)
    if records is None:
        records = _salvage_records(reply, problems)
    elements = [_to_element(record, model_size, page_size, problems) for record in records]

    spans = _record_spans(reply)
    if len(spans) != len(elements):  # They cannot be paired, so each gets the whole reply's confidence.
        spans = [(0, len(reply))] * len(elements)
    escapes_backslashes = bool(_ESCAPED_COMMAND.search(reply))

    distinct = []
    seen: set[Element] = set()
    for element, (start, end) in zip(elements, spans, strict=True):
        # Elements without boxes may be equal and still stand in different places.
        if element.box and element in seen:
            continue
        seen.add(element)
        text = _restore_commands(element, escapes_backslashes)
        distinct.append(replace(element, text=text, confidence=confidence(start, end)))
    if len(distinct) < len(elements):
        problems.append(f"{len(elements) - len(distinct)} repeated element(s) were dropped")
    return Layout(distinct, problems)


def _record_spans(reply: str) -> list[tuple[int, int]]:
    """Returns where each record starts, and where the next one does or the reply ends."""
    starts = [match.start() for match in _RECORD_START.finditer(reply)]
    return list(pairwise([*starts, len(reply)]))


def _restore_commands(element: Element, escapes_backslashes: bool) -> str:
    r"""Returns an element's text with commands such as \times, \rho and \nu restored in its math."""
    if element.category == FORMULA:
        return _restore_in_math(element.text, escapes_backslashes)
    return _MATH.sub(lambda match: _restore_in_math(match[0], escapes_backslashes), element.text)


def _restore_in_math(latex: str, escapes_backslashes: bool) -> str:
    """Restores the commands whose backslash and first letter JSON has read as a tab or a line break.

    `escapes_backslashes` tells whether the reply doubles its backslashes elsewhere.
    """
    is_display_block = latex.startswith("$$") and latex.endswith("\n$$")

    def restore(match: re.Match[str]) -> str:
        # A short command, such as \nu, could as well be a real line break before a variable.
        opens_block = is_display_block and match.start() == len("$$")
        if match["short"] and (escapes_backslashes or opens_block):
            return match[0]
        return repr(match[0])[1:-1]  # This spells the control character with a backslash.

    return _BROKEN_COMMAND.sub(restore, latex)


def _parse_valid_json(reply: str) -> list[_Record] | None:
    """Returns the records, or None unless the whole reply is valid JSON that holds only records."""
    unfenced = reply.strip().removeprefix("```json").strip("`")
    try:
        value = _DECODER.decode(unfenced)
    except (ValueError, RecursionError):
        return None
    if isinstance(value, dict):
        # The prompt asks for one object, so this may be a record, or hold them under its only key.
        is_wrapper = len(value) == 1 and not _is_record(value)
        value = next(iter(value.values())) if is_wrapper else [value]
    if isinstance(value, list) and all(map(_is_record, value)):
        return value
    return None


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and any(key in value for key in _KEYS)


def _salvage_records(reply: str, problems: list[str]) -> list[_Record]:
    """Reads what it can of a reply that is not valid JSON, and adds what was wrong to `problems`."""
    spans = _record_spans(reply)
    if not spans and not _ONLY_AN_OPENING.fullmatch(reply):
        problems.append("the reply is plain text, not a layout")
        return [{"text": reply, "bbox": _NO_BOX}]
    problems.append("the reply's JSON is cut off or broken")
    records = []
    for start, end in spans:
        source = reply[start:end]
        try:
            record, _ = _DECODER.raw_decode(source)
        except (ValueError, RecursionError):
            record = _salvage_fields(source, problems, is_last=end == len(reply))
        if record:
            records.append(record)
    return records


def _salvage_fields(source: str, problems: list[str], *, is_last: bool) -> _Record | None:
    """Reads a record that has stray quotes or backslashes, or lacks its end, one field at a time."""
    record: _Record = {}
    if box := _BBOX.search(source):
        with contextlib.suppress(ValueError, RecursionError):
            record["bbox"] = json.loads(box[1])
    if category := _CATEGORY.search(source):
        record["category"] = category[1]
    if opening := _TEXT_START.search(source):
        text = _salvage_text(source[opening.end() :], problems, is_last=is_last)
        if text is not None:
            record["text"] = text
    if is_last and "text" not in record:
        return None
    return record


def _salvage_text(source: str, problems: list[str], *, is_last: bool) -> str | None:
    """Reads a record's text from what follows its opening quote. Returns None if it was cut off at once."""
    if ending := _TEXT_END.search(source):
        return _unescape(source[: ending.start(1)])
    if not is_last:
        source = source.rstrip(", \n")
    text = _unescape(_CUT_ESCAPE.sub(r"\1", source, count=1))
    if not text:
        return None
    problems.append(f"the element that begins {brief(text[:_QUOTED_CHARACTERS])} may lack its end")
    return text


def _unescape(text: str) -> str:
    """Decodes the inside of a JSON string, in which stray quotes and backslashes stand for themselves."""
    escaped = _ESCAPE_OR_QUOTE.sub(lambda match: match[1] or f"\\{match[0]}", text)
    return str(_DECODER.decode(f'"{escaped}"'))


def _to_element(record: _Record, model_size: Size, page_size: Size, problems: list[str]) -> Element:
    """Makes an element of a record, any of whose fields may be missing or of the wrong type."""
    corners = record.get("bbox")
    box = _to_page_box(corners, model_size, page_size)
    if box is None and corners is not _NO_BOX:
        problems.append(f"an element has the unusable box {brief(corners)}")

    text = record.get("text")
    if text is None:
        text = ""
    elif not isinstance(text, str):
        text = json.dumps(text, ensure_ascii=False)
    text = text.translate(_RESTORE_BACKSLASHES)

    category = record.get("category")
    if not isinstance(category, str) or not category:
        category = TEXT
    return Element(_replace_surrogates(category), _replace_surrogates(text), box)


def _replace_surrogates(text: str) -> str:
    """Replaces halves of surrogate pairs, which JSON can spell but UTF-8 cannot encode."""
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)


def _to_page_box(corners: Any, model_size: Size, page_size: Size) -> Box | None:
    """Scales and truncates corners as the authors do, and then orders them and keeps them within the page."""
    if not isinstance(corners, list) or len(corners) != 4:
        return None
    model_width, model_height = model_size
    page_width, page_height = page_size
    try:
        xs = [float(x) / (model_width / page_width) for x in corners[0::2]]
        ys = [float(y) / (model_height / page_height) for y in corners[1::2]]
    except (TypeError, ValueError, OverflowError):
        return None
    if not all(map(math.isfinite, xs + ys)):
        return None
    left, right = sorted(min(max(int(x), 0), page_width) for x in xs)
    top, bottom = sorted(min(max(int(y), 0), page_height) for y in ys)
    return left, top, right, bottom
