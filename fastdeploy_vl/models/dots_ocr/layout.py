"""dots.ocr's layout replies: a JSON array of elements, which may be cut off or broken."""

import contextlib
import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise, repeat
from typing import Any

from fastdeploy_vl.core.elements import FORMULA, TEXT, Box, Element, Size
from fastdeploy_vl.core.validation import brief

_KEYS = ("bbox", "category", "text")
_START = re.compile(r'\{\s*"(?:bbox|category|text)"\s*:')  # a string cannot hold this: its quotes are escaped
_BBOX = re.compile(r'"bbox"\s*:\s*(\[[^\]]{0,200}\])')
_CATEGORY = re.compile(r'"category"\s*:\s*"([^"]*)"')
_TEXT = re.compile(r'"text"\s*:\s*"')
_TEXT_END = re.compile(
    r"""(?<!\\)(?:\\\\)*(")\s*(?:
        ,\s*"(?:bbox|category)"\s*:  # the next key
      | ,\s*(?:"[a-z]*"?\s*)?\Z  # the same, cut off
      | ,?\s*\}[\s,\]\}`]*(?:\{[\s"a-z]*)?\Z  # the element's end
    )""",
    re.VERBOSE,
)
_ESCAPE_OR_QUOTE = re.compile(r'(\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])|[\\"]')
_CUT_ESCAPE = re.compile(
    r'(?<!\\)((?:\\\\)*)(?:\\ud[89ab]..)?(?:\\(?:u[0-9a-f]{0,3})?|"\s*)?\Z', re.IGNORECASE
)
_DECODER = json.JSONDecoder(strict=False)
# No page has these control characters: they are \frac, \beta and the like with one backslash too few.
_LATEX_AGAIN = str.maketrans({"\f": "\\f", "\b": "\\b"})
# Tabs and line breaks are real too, so these count only in math, and as the start of a known command.
_COMMAND = re.compile(
    r"(?:\t(?:imes|heta|au|anh?|ext[a-z]*|ilde|op?|riangle[a-z]*|[fb]rac|binom|ag|herefore|t)"
    r"|\r(?:ho|ight[a-z]*|angle|ceil|floor|[vV]ert|brace|brack|m)"
    r"|\n(?:abla|otin|ewline|onumber|exists|[a-z]{4,5}arrow|(?P<short>u|eq?|i|ot|eg|mid|[lg]eq|sim)))(?![a-zA-Z])"
)
_MATH = re.compile(r"\$\$[^$]+\$\$|\$[^$]+\$")


@dataclass(frozen=True)
class Layout:
    elements: list[Element]
    problems: list[str]  # empty for a clean reply


def read_layout(
    reply: str,
    model_size: Size,
    page_size: Size,
    confidence: Callable[[int, int], float | None] = lambda *_: None,
) -> Layout:
    """Boxes come in pixels of `model_size`, and are returned in those of `page_size`."""
    problems: list[str] = []
    if (records := _whole(reply)) is None:
        records = _salvaged(reply, problems)
    elements = [_element(record, model_size, page_size, problems) for record in records]
    starts = [*(match.start() for match in _START.finditer(reply)), len(reply)]
    spans = pairwise(starts) if len(starts) == len(elements) + 1 else repeat((0, len(reply)))
    escapes = bool(re.search(r"\\\\[a-zA-Z]", reply))
    by_content: dict[object, Element] = {}
    for index, (element, span) in enumerate(zip(elements, spans, strict=False)):
        mended = replace(element, text=_with_commands(element, escapes), confidence=confidence(*span))
        by_content.setdefault(element if element.box else index, mended)
    distinct = list(by_content.values())
    if len(distinct) < len(elements):
        problems.append(f"{len(elements) - len(distinct)} repeated element(s) were dropped")
    return Layout(distinct, problems)


def _with_commands(element: Element, escapes: bool) -> str:
    """Restores \\times, \\rho and \\nu. `escapes` is whether the reply doubles its backslashes elsewhere."""

    def mended(math: str) -> str:
        def command(found: re.Match[str]) -> str:
            own_line = (
                math[: found.start()] == "$$" and math.endswith("\n$$") if found.start() <= 2 else False
            )
            return found[0] if found["short"] and (escapes or own_line) else repr(found[0])[1:-1]

        return _COMMAND.sub(command, math)

    return (
        mended(element.text)
        if element.category == FORMULA
        else _MATH.sub(lambda math: mended(math[0]), element.text)
    )


def _whole(reply: str) -> list[dict[str, Any]] | None:
    try:
        value = _DECODER.decode(reply.strip().removeprefix("```json").strip("`"))
    except (ValueError, RecursionError):
        return None
    if isinstance(value, dict):  # the prompt asks for one object, so it may be an element or hold them
        value = next(iter(value.values())) if len(value) == 1 and not _is_record(value) else [value]
    return value if isinstance(value, list) and all(map(_is_record, value)) else None


def _is_record(value: object) -> bool:
    return isinstance(value, dict) and any(key in value for key in _KEYS)


def _salvaged(reply: str, problems: list[str]) -> list[dict[str, Any]]:
    starts = [match.start() for match in _START.finditer(reply)]
    if not starts and not re.fullmatch(r'[\s\[\{`]*(json)?[\s\[\{]*("[a-z]*"?\s*)?', reply):
        problems.append("the reply is plain text, not a layout")
        return [{"text": reply, "bbox": _NO_BOX}]
    problems.append("the reply's JSON is cut off or broken")
    records = []
    for start, end in zip(starts, [*starts[1:], len(reply)], strict=False):
        try:
            records.append(_DECODER.raw_decode(reply[start:end])[0])
        except (ValueError, RecursionError):
            if record := _by_fields(reply[start:end], problems, last=end == len(reply)):
                records.append(record)
    return records


def _by_fields(source: str, problems: list[str], *, last: bool) -> dict[str, Any] | None:
    """An element with stray quotes or backslashes, or without its end."""
    record: dict[str, Any] = {}
    if box := _BBOX.search(source):
        with contextlib.suppress(ValueError, RecursionError):
            record["bbox"] = json.loads(box[1])
    if category := _CATEGORY.search(source):
        record["category"] = category[1]
    if opening := _TEXT.search(source):
        rest = source[opening.end() :]
        if ending := _TEXT_END.search(rest):
            record["text"] = _unescaped(rest[: ending.start(1)])
        elif text := _unescaped(_CUT_ESCAPE.sub(r"\1", rest.rstrip(", \n") if not last else rest, count=1)):
            record["text"] = text
            problems.append(f"the element that begins {brief(text[:40])} may lack its end")
    return record if "text" in record or (record and not last) else None


def _unescaped(text: str) -> str:
    mended = _ESCAPE_OR_QUOTE.sub(lambda match: match[1] or f"\\{match[0]}", text)
    return str(_DECODER.decode(f'"{mended}"'))


_NO_BOX = object()  # as opposed to a bad one


def _element(record: dict[str, Any], model_size: Size, page_size: Size, problems: list[str]) -> Element:
    category, text, corners = record.get("category"), record.get("text"), record.get("bbox")
    box = _box(corners, model_size, page_size)
    if box is None and corners is not _NO_BOX:
        problems.append(f"an element has the unusable box {brief(corners)}")
    if not isinstance(text, str):
        text = "" if text is None else json.dumps(text, ensure_ascii=False)
    category = category if isinstance(category, str) and category else TEXT
    return Element(_encodable(category), _encodable(text.translate(_LATEX_AGAIN)), box)


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair."""
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)


def _box(corners: Any, model_size: Size, page_size: Size) -> Box | None:
    """Scaled and truncated as the authors do, then ordered and kept within the page."""
    if not isinstance(corners, list) or len(corners) != 4:
        return None
    try:
        values = [float(value) / (model_size[i % 2] / page_size[i % 2]) for i, value in enumerate(corners)]
    except (TypeError, ValueError, OverflowError):
        return None
    if not all(map(math.isfinite, values)):
        return None
    x1, y1, x2, y2 = (min(max(int(value), 0), page_size[i % 2]) for i, value in enumerate(values))
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
