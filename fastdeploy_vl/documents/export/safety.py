"""Makes a model's Markdown harmless, whichever renderer reads it.

Renderers disagree about where math and code end. So no rule here depends on that for safety: outside code
that all of them recognise, nothing is left that could open a tag or an unsafe link.
"""

import re
from typing import NamedTuple

from fastdeploy_vl.core.tables import INLINE_TAGS

_MIN_FENCE_BACKTICKS = 3  # Markdown requires this many.
_MAX_LOOKAHEAD_CHARACTERS = 30  # This is longer than any tag or command that is looked for.

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f\x85\u2028\u2029]")
_CODE_BLOCK = re.compile(
    r"^```(?P<language>[\w+#.-]*)[ \t]*\n(?P<code>.*?)\n```[ \t]*$", re.MULTILINE | re.DOTALL
)
# Code that has a fence in it needs a longer one. That is only recognised around a whole text.
_LONG_CODE_BLOCK = re.compile(
    r"(?P<fence>`{4,9})(?P<language>[\w+#.-]*)\n(?P<code>.*)\n(?P=fence)", re.DOTALL
)
_FENCE = re.compile(r"`{3,}|~{3,}")
_CLOSING_FENCE = re.compile(r"^```[ \t]*$", re.MULTILINE)
_CODE_SPAN = re.compile(r"`[^`\n]+`")
# In some renderer, math, an escape, a table cell, a link or another fence could take a span's backtick.
_MAY_BREAK_CODE_SPAN = re.compile(r"[$|\]]|\\[`(\[]|\\begin|``|~~~|://|www\.")
_ESCAPE_OR_CODE_SPAN = re.compile(
    r"\\.|(?<!`)(?:`(?P<in_one>[^`\n]+)`|``(?P<in_two>[^`\n]+(?:`[^`\n]+)*)``)(?!`)"
)
_SIGN_IN_CODE = re.compile(r"[\\`*_~$<&|\[\]]")
_ESCAPE = re.compile(r"\\.")
_DOLLAR_MATH = re.compile(r"(?<!\\)(?:\$\$[^$]+\$\$|\$[^$\n]+\$)")

_UNSAFE_TAG_START = re.compile(
    rf"<(?!/?(?:{'|'.join(INLINE_TAGS)}) ?/?>)"  # A bare inline tag such as <sub> is harmless,
    r"(?=[^\s=<])",  # and so is a comparison such as "a < b" or "a <= b".
    re.IGNORECASE,
)
_MATH_DELIMITER = re.compile(r"\$|\\[(\[]|\\begin")
_TAG_START_IN_MATH = re.compile(r"<(?=[^\s=])")
_UNSAFE_LINK_START = re.compile(
    r"(?<=\])\((?!https?://|mailto:|#)"  # This is the "(" of a link whose scheme is not allowed,
    r"|(?<=\]):"  # the ":" of a link reference definition,
    r"|(?<=!)\["  # or the "[" of an image.
)
# With these commands MathJax and KaTeX make links, load things or set attributes.
_UNSAFE_LATEX_COMMAND = re.compile(
    r"\\(href|url|require|style|class|cssId|unicode|mmlToken|includegraphics|html[A-Z][a-z]+)(?![a-zA-Z])"
)


class _CodeBlock(NamedTuple):
    """A fenced code block, and its position in the text."""

    language: str
    code: str
    start: int
    end: int


def safe_markdown(text: str) -> str:
    """Makes Markdown harmless. The result ends outside any code block, so it cannot affect what follows."""
    text = _normalize_controls(text)
    blocks = []
    position = 0
    for code_block in _find_code_blocks(text):
        blocks.append(_safe_prose(text[position : code_block.start]))
        blocks.append(_safe_code_block(code_block))
        position = code_block.end
    blocks.append(_safe_prose(text[position:]))
    return "\n\n".join(block.strip("\n") for block in blocks if block.strip())


def has_code_block(text: str) -> bool:
    """Tells whether a text has a fenced code block that is closed."""
    return bool(_find_code_blocks(text))


def safe_math(latex: str) -> str:
    """Breaks up tags, links and fences in a formula with spaces, which LaTeX ignores."""
    latex = _normalize_controls(latex)
    latex = _TAG_START_IN_MATH.sub("< ", latex)
    latex = _UNSAFE_LINK_START.sub(r" \g<0>", latex)
    latex = _FENCE.sub(lambda fence: " ".join(fence[0]), latex)
    return _disable_latex_commands(latex)


def safe_text(text: str) -> str:
    """Disables tags, links and fences with character references, which show as the same characters."""
    for pattern in (_UNSAFE_TAG_START, _UNSAFE_LINK_START, _FENCE):
        text = pattern.sub(_character_references, text)
    if _MATH_DELIMITER.search(text):
        return _disable_latex_commands(text)
    return _UNSAFE_LATEX_COMMAND.sub(r"&#92;\1", text)


def safe_inline(text: str) -> str:
    """Makes text harmless that may contain math, but no code that must be kept as it is."""
    text = _normalize_controls(text)
    # The math goes first, so that `safe_text` finds nothing in it to replace with a character reference.
    text = _DOLLAR_MATH.sub(lambda math: safe_math(math[0]), text)
    return safe_text(_ESCAPE.sub(_keep_escaped_character, text))


def _keep_escaped_character(escape: re.Match[str]) -> str:
    """Turns an escape into a character reference where `safe_text` would change what it shows."""
    following = escape.string[escape.end() - 1 : escape.end() + _MAX_LOOKAHEAD_CHARACTERS]
    if _UNSAFE_TAG_START.match(following):
        return "&lt;"
    if _UNSAFE_LATEX_COMMAND.match(following):
        return "&#92;"
    return escape[0]


def _find_code_blocks(text: str) -> list[_CodeBlock]:
    whole = _LONG_CODE_BLOCK.fullmatch(text)
    if whole:
        return [_CodeBlock(whole["language"], whole["code"], 0, len(text))]
    # The search stops at the last closing fence. Otherwise each unclosed fence after it would scan
    # the rest of the text, which takes quadratic time.
    search_end = max((fence.end() for fence in _CLOSING_FENCE.finditer(text)), default=0)
    return [
        _CodeBlock(match["language"], match["code"], match.start(), match.end())
        for match in _CODE_BLOCK.finditer(text[:search_end])
    ]


def _safe_code_block(block: _CodeBlock) -> str:
    """Writes a code block with a fence that nothing in its code can close."""
    max_backticks = max((len(run) for run in re.findall("`+", block.code)), default=0)
    fence = "`" * max(_MIN_FENCE_BACKTICKS, max_backticks + 1)
    code = block.code
    if "$$" in code:
        # A renderer may be inside math that an earlier $$ opened. It then sees no code block,
        # and reads whatever follows this $$ as Markdown.
        code = safe_math(code)
    return f"{fence}{block.language}\n{code}\n{fence}"


def _safe_prose(text: str) -> str:
    return "\n\n".join(_safe_paragraph(paragraph) for paragraph in text.split("\n\n"))


def _safe_paragraph(text: str) -> str:
    """Makes a paragraph harmless, and keeps its code spans as they are if all renderers agree on them."""
    has_stray_backtick = "`" in _CODE_SPAN.sub("", text)
    if has_stray_backtick or _MAY_BREAK_CODE_SPAN.search(text):
        return _safe_with_code_tags(text)

    pieces = []
    position = 0
    for span in _CODE_SPAN.finditer(text):
        pieces.append(_safe_before_code(text[position : span.start()]))
        pieces.append(span[0])
        position = span.end()
    pieces.append(_safe_before_code(text[position:]))
    return "".join(pieces)


def _safe_with_code_tags(text: str) -> str:
    """Makes a paragraph harmless whose code spans some renderer may not recognise.

    Inside backticks, a character reference would show as it is written. So a span that needs one becomes
    a `<code>` element, in which every sign is a character reference.
    """
    pieces = []
    position = 0
    for span in _ESCAPE_OR_CODE_SPAN.finditer(text):
        code = span["in_one"] or span["in_two"]
        if code and safe_inline(span[0]) != span[0]:
            pieces.append(_safe_before_code(text[position : span.start()]))
            pieces.append(f"<code>{_SIGN_IN_CODE.sub(_character_references, code.strip())}</code>")
            position = span.end()
    pieces.append(safe_inline(text[position:]))
    return "".join(pieces)


def _safe_before_code(text: str) -> str:
    # The letter stands for whatever follows, so that a "<" at the very end is escaped too.
    return safe_inline(text + "é").removesuffix("é")


def _disable_latex_commands(text: str) -> str:
    return _UNSAFE_LATEX_COMMAND.sub(r"\\mathrm{\1}", text)


def _normalize_controls(text: str) -> str:
    """Turns carriage returns into line feeds, and control characters other than tabs into spaces."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _CONTROL_CHARACTER.sub(" ", text)


def _character_references(match: re.Match[str]) -> str:
    return "".join("&lt;" if character == "<" else f"&#{ord(character)};" for character in match[0])
