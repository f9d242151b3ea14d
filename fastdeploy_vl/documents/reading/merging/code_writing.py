"""Writes a block of code with its printed indentation and blank lines."""

import itertools
import re
import statistics
from collections.abc import Iterator, Sequence

from fastdeploy_vl.core.elements import CODE, TEXT, Element
from fastdeploy_vl.documents.reading.flow import has_bullet
from fastdeploy_vl.documents.reading.lines import Line, box_of, text_rows, words_in

# Typewriter type without any of these is a form's entry, or a design.
CODE_SIGNS = re.compile(r"[\\{}<>=_$#;]|\w\(|--\w")

_TYPEWRITER_PITCH = 0.6  # A letter of fixed pitch is usually this many ems wide.
_MIN_MEASURED_LETTERS = 10  # A shorter line does not tell the width of its letters.
_MAX_ONE_SPACE = 1.9  # With the letters' own margins, one space leaves a gap of fewer letter widths.
_MIN_BLANK_PITCH = 1.7  # Two lines have a blank one between them at this many usual pitches.
_FENCE_LANGUAGE = re.compile(r"```([\w+#.-]*)")


def is_code(read: Element, lines: Sequence[Line], pitch_stands_out: bool) -> bool:
    """Tells whether the print bears out the model's code, or shows code where the model saw text."""
    words = words_in(lines)
    if not all(word.sound for word in words) or read.category not in (CODE, TEXT):
        return False
    is_fixed_pitch = all(word.fixed_pitch for word in words)
    has_several_rows = len(text_rows(lines)) > 1
    if read.category == CODE:
        return is_fixed_pitch or (has_several_rows and not has_bullet(lines[0]))
    has_code_signs = any(CODE_SIGNS.search(line.text) for line in lines)
    return is_fixed_pitch and has_several_rows and has_code_signs and pitch_stands_out


def code_block(read: Element, lines: Sequence[Line]) -> str:
    """Gives a fenced block, in the language that the model named."""
    language = _FENCE_LANGUAGE.match(read.text)
    code = "\n".join(_code_lines(lines))
    fence = "````" if "```" in code else "```"
    return f"{fence}{language[1] if language else ''}\n{code}\n{fence}"


def _code_lines(lines: Sequence[Line]) -> Iterator[str]:
    rows = text_rows(lines)
    margin = box_of(lines)[0]
    letter_width = _letter_width(lines)
    pitches = [lower[0].baseline - upper[0].baseline for upper, lower in itertools.pairwise(rows)]
    usual_pitch = max(statistics.median_low(pitches or [0]), lines[0].size)

    for row, pitch in zip(rows, [0, *pitches], strict=True):
        if pitch > _MIN_BLANK_PITCH * usual_pitch:
            yield ""
        text = ""
        end = None
        for word in words_in(row):
            if text and not word.attached:
                text += " "
            if end is None or word.box[0] - end > _MAX_ONE_SPACE * letter_width:
                text = text.ljust(round((word.box[0] - margin) / letter_width))
            text += word.text
            end = word.box[2]
        yield text


def _letter_width(lines: Sequence[Line]) -> float:
    longest = max(lines, key=lambda line: len(line.text))
    is_typewriter = all(word.fixed_pitch for word in longest.words)
    if len(longest.text) < _MIN_MEASURED_LETTERS:
        return _TYPEWRITER_PITCH * longest.size
    if is_typewriter and longest.width > _TYPEWRITER_PITCH * longest.size * len(longest.text):
        return _TYPEWRITER_PITCH * longest.size  # The line has several spaces in a row.
    return max(longest.width / len(longest.text), 1)
