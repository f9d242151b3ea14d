"""Tells a model's math from its prices, and its Markdown from signs that only look like some."""

import re

# Each search ends at the next opening delimiter, so time is linear however many stay unclosed.
_BRACKETED = (
    r"(?<!\\)\\\((?P<inline>(?:(?!\\[()]).)+)\\\)"
    r"|(?<!\\)\\\[(?P<display>(?:(?!(?<!\\)\\[\[\]])[^$])+)(?<!\\)\\\]"
)
_BRACKETED_MATH = re.compile(_BRACKETED)
_PIECE = re.compile(
    rf"{_BRACKETED}|\\.|`[^`\n]+`|\$\$[^$]+\$\$|https?://\S+|(?<![\w~])~~(?=\S)[^~\n]+~~|(?P<sign>[$~]|(?<=[^\W_])\*(?=[^\W_]))"
)
_DOLLAR_MATH = re.compile(r"\$((?:[^$\n\\]|\\[^(\n])+)\$(?!\d)")
_OPERATOR = re.compile(r"[\\=^_]")


def with_dollar_math(text: str) -> str:
    return _BRACKETED_MATH.sub(_in_dollars, text)


def with_plain_signs(text: str) -> str:
    """Also escapes the signs in `$5 or $9`, `10~20 or 30~40` and `600*400*20`. One alone does no harm."""
    counts = {sign: text.count(sign) for sign in "$~*"}
    counts["$"] += text.count("\\(") + text.count("\\[")
    pieces, done = [], 0
    while found := _PIECE.search(text, done):
        piece, end = found[0], found.end()
        if not found["sign"]:
            piece = _in_dollars(found)
        elif (math := _DOLLAR_MATH.match(text, found.start())) and _is_math(
            math[1], text[max(end - 2, 0) : end - 1]
        ):
            piece, end = math[0], math.end()
        elif counts[piece] > 1:
            piece = f"\\{piece}"
        pieces += [text[done : found.start()], piece]
        done = end
    return "".join([*pieces, text[done:]])


def _in_dollars(found: re.Match[str]) -> str:
    if found["inline"]:
        return f"${found['inline'].strip()}$"
    # Without a command or an operator, \[1\] is more likely a pair of escaped brackets.
    return f"$${found['display']}$$" if _OPERATOR.search(found["display"] or "") else found[0]


def _is_math(body: str, before: str) -> bool:
    """`before` is the character before the first dollar sign."""
    if body[0].isspace() != body[-1].isspace() and not _OPERATOR.search(body):
        return False
    amount = before.isdigit() or body.lstrip()[:1].isdigit()
    return not amount or bool(_OPERATOR.search(body)) or not re.search(r"[^\W\d_]{3}|\s[^\W\d_]{2}", body)
