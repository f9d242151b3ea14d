"""Writes a model's prose as Markdown, telling its math and markup from signs that only look like them."""

import re

from fastdeploy_vl.core.elements import as_markdown
from fastdeploy_vl.documents.export.safety import safe_markdown
from fastdeploy_vl.documents.structure.markup import RAISED_OR_LOWERED_MARK

# Each of these two searches ends at the next opening delimiter, so that the time stays linear
# however many delimiters are never closed.
_INLINE_LATEX = (
    r"(?<!\\)\\\("  # It opens with \( ,
    r"(?P<inline>(?:(?!\\[()]).)+)"  # contains no other \( or \) ,
    r"\\\)"  # and closes with \) .
)
_DISPLAY_LATEX = (
    r"(?<!\\)\\\["  # It opens with \[ ,
    r"(?P<display>(?:(?!(?<!\\)\\[\[\]])[^$])+)"  # contains no dollar sign and no other \[ or \] ,
    r"(?<!\\)\\\]"  # and closes with \] .
)
_LATEX_MATH = re.compile(f"{_INLINE_LATEX}|{_DISPLAY_LATEX}")

# The signs inside these spans are left as they are.
_ESCAPED_CHARACTER = r"\\."
_CODE_SPAN = r"`[^`\n]+`"
_DISPLAY_DOLLAR_MATH = r"\$\$[^$]+\$\$"
_URL = r"https?://\S+"
_STRIKETHROUGH = r"(?<![\w~])~~(?=\S)[^~\n]+~~"
_VERBATIM = "|".join(
    [_ESCAPED_CHARACTER, _CODE_SPAN, RAISED_OR_LOWERED_MARK, _DISPLAY_DOLLAR_MATH, _URL, _STRIKETHROUGH]
)

_ASTERISK_INSIDE_WORD = r"(?<=[^\W_])\*(?=[^\W_])"
_AMBIGUOUS_SIGN = rf"(?P<sign>[$~]|{_ASTERISK_INSIDE_WORD})"
_TOKEN = re.compile("|".join([_INLINE_LATEX, _DISPLAY_LATEX, _VERBATIM, _AMBIGUOUS_SIGN]))
# In text from a PDF's words, \[ is a printed bracket, and asterisks and pairs of tildes are always markup.
_PRINTED_TOKEN = re.compile("|".join([_INLINE_LATEX, _VERBATIM, "~~", "(?P<sign>[$~])"]))
_LINK_TARGET_START = re.compile(r"(?<=\])\(")

# A dollar sign before a digit starts a price, so it closes no math.
_INLINE_DOLLAR_MATH = re.compile(r"\$(?P<latex>(?:[^$\n\\]|\\[^(\n])+)\$(?!\d)")
_COMMAND_OR_OPERATOR = re.compile(r"[\\=^_]")
# Three letters in a row, or two after a space, are more likely a word than a product of variables.
_WORD = re.compile(r"[^\W\d_]{3}|\s[^\W\d_]{2}")
_MATH_IN_BACKTICKS = re.compile(r"\A`(\$[^`]+\$)`\Z")


def prose_markdown(text: str, *, printed: bool = False) -> str:
    """Returns harmless Markdown for a text. A model's text that is only math in backticks loses them."""
    if not printed:
        text = _MATH_IN_BACKTICKS.sub(r"\1", text)
    return safe_markdown(with_plain_signs(text, printed=printed))


def escape_outside_math(plain: str) -> str:
    """Turns plain text, in which a model may have put formulas, into Markdown that shows the same."""
    plain = with_dollar_math(plain)
    pieces = []
    position = 0
    for dollar in re.finditer(r"\$", plain):
        math = _dollar_math_at(plain, dollar.start()) if dollar.start() >= position else None
        if math:
            pieces += [_escape_plain(plain[position : dollar.start()]), math]
            position = dollar.start() + len(math)
    pieces.append(_escape_plain(plain[position:]))
    return "".join(pieces)


def _escape_plain(plain: str) -> str:
    markdown = as_markdown(plain).replace("~~", r"\~\~")
    return _LINK_TARGET_START.sub("&#40;", markdown)


def with_dollar_math(text: str) -> str:
    """Rewrites math in LaTeX's brackets with the dollar signs that Markdown renderers know."""
    return _LATEX_MATH.sub(_in_dollars, text)


def with_plain_signs(text: str, *, printed: bool = False) -> str:
    """Escapes the signs that would be taken for markup, and rewrites math as `with_dollar_math` does.

    Examples of such signs are in `$5 or $9`, `10~20 or 30~40` and `600*400*20`.
    """
    # Markup needs a pair of signs, so a sign that occurs only once is harmless.
    counts = {sign: text.count(sign) for sign in "$~*"}
    counts["$"] += text.count("\\(") + text.count("\\[")  # These may become dollar signs.

    pattern = _PRINTED_TOKEN if printed else _TOKEN
    pieces = []
    position = 0
    while True:
        token = pattern.search(text, position)
        if token is None:
            break
        pieces.append(text[position : token.start()])
        position = token.end()

        sign = token["sign"]
        if not sign:
            pieces.append(_in_dollars(token))
            continue
        math = _dollar_math_at(text, token.start())
        if math:
            pieces.append(math)
            position = token.start() + len(math)
        elif counts[sign] > 1:
            pieces.append(f"\\{sign}")
        else:
            pieces.append(sign)
    pieces.append(text[position:])
    return "".join(pieces)


def _in_dollars(match: re.Match[str]) -> str:
    """Returns a match of LaTeX math in dollar signs, and any other match as it is."""
    if match["inline"]:
        return f"${match['inline'].strip()}$"
    # Without a command or an operator, \[1\] is more likely a pair of escaped brackets.
    display = match.groupdict().get("display")
    if display and _COMMAND_OR_OPERATOR.search(display):
        return f"$${display}$$"
    return match[0]


def _dollar_math_at(text: str, start: int) -> str | None:
    """Returns the inline math, with its dollar signs, that begins at `start`, or None if none does."""
    match = _INLINE_DOLLAR_MATH.match(text, start)
    if match is None:
        return None
    follows_digit = start > 0 and text[start - 1].isdigit()
    return match[0] if _is_math(match["latex"], follows_digit) else None


def _is_math(content: str, follows_digit: bool) -> bool:
    """Tells whether what stands between two dollar signs is math, and not the text between two prices."""
    if _COMMAND_OR_OPERATOR.search(content):
        return True
    # Math has a space inside both of its dollar signs, or inside neither.
    if content[0].isspace() != content[-1].isspace():
        return False
    opens_like_price = follows_digit or content.lstrip()[:1].isdigit()
    return not (opens_like_price and _WORD.search(content))
