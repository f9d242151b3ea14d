"""Writes a formula element as `$$` blocks, whichever delimiters the model put around it."""

import re

from fastdeploy_vl.documents.export.prose import prose_markdown
from fastdeploy_vl.documents.export.safety import safe_math

_CODE_FENCE = re.compile(r"\A```(?:latex|tex|math)?|```\Z")
_PREAMBLE_COMMAND = r"\\(?:documentclass|usepackage)(?:\[[^\[\]]*\])?\{[^{}]*\}"
_DOCUMENT_ENVIRONMENT = r"\\(?:begin|end)\{document\}"
_BOILERPLATE = re.compile(f"{_PREAMBLE_COMMAND}|{_DOCUMENT_ENVIRONMENT}")

_INLINE_MATH = re.compile(
    r"\$(?P<in_dollars>[^$]+)\$"  # This is $...$ ,
    r"|\\\((?P<in_brackets>(?:(?!\\\)).)+)\\\)",  # and this is \(...\) .
    re.DOTALL,
)
# The search for \] ends at the next \[ , so that the time stays linear however many are never closed.
_DISPLAY_MATH = re.compile(
    r"\$\$(?P<in_dollars>.+?)\$\$"  # This is $$...$$ ,
    r"|(?<!\\)\\\[(?P<in_brackets>(?:(?!(?<!\\)\\\[).)+?)(?<!\\)\\\]",  # and this is \[...\] .
    re.DOTALL,
)
_DISPLAY_OPENERS = ("$$", "\\[")
_INLINE_OPENER = re.compile(r"(?<!\\)\$|\\\(")


def formula_markdown(text: str) -> str:
    """Returns a `$$` block for each formula in the text. Words between the formulas stay prose."""
    text = _CODE_FENCE.sub("", text).strip("` \n")
    text = _BOILERPLATE.sub("", text).strip()

    inline_math = _INLINE_MATH.fullmatch(text)
    if inline_math:
        return _display_block(_latex_of(inline_math))
    if _DISPLAY_MATH.search(text):
        return _formulas_and_prose(text)

    latex = _strip_unclosed_delimiter(text)
    if _INLINE_OPENER.search(latex):
        return prose_markdown(text)
    return _display_block(latex)


def _formulas_and_prose(text: str) -> str:
    blocks = []
    position = 0
    for math in _DISPLAY_MATH.finditer(text):
        blocks.append(prose_markdown(text[position : math.start()].strip()))
        blocks.append(_display_block(_latex_of(math)))
        position = math.end()
    blocks.append(prose_markdown(text[position:].strip()))
    return "\n\n".join(block for block in blocks if block)


def _latex_of(math: re.Match[str]) -> str:
    return math["in_dollars"] or math["in_brackets"]


def _strip_unclosed_delimiter(text: str) -> str:
    """Removes the opening delimiter of a formula that was cut off, and any half of a closing `$$`."""
    for opener in _DISPLAY_OPENERS:
        if text.startswith(opener):
            return text.removeprefix(opener).removesuffix("$")
    return text


def _display_block(latex: str) -> str:
    """Puts LaTeX between `$$` lines. Blank lines are dropped, since one would end the block."""
    lines = [line.strip() for line in safe_math(latex).splitlines() if line.strip()]
    if not lines:
        return ""
    return "\n".join(["$$", *lines, "$$"])
