"""Removes the spaces that granite-docling puts between a formula's tokens, and around CJK punctuation."""

import re
from dataclasses import dataclass

_LATEX_TOKEN = re.compile(r"(?P<space>\s*)(?P<text>\\[a-zA-Z]+|\\.|[a-zA-Z]+|\d+|\S)", re.DOTALL)
# Spaces count in the argument of these commands.
_TEXT_COMMAND = re.compile(r"\\(?:text[a-z]*|[mhf]box|emph|tag|intertext|label|ref|eqref|color|[hv]space)")
# After these, a digit may be a whole argument, as in "\frac 1 2".
_TAKES_ARGUMENT = re.compile(r"[\^_]|\\(?:[cdt]?frac|[dt]?binom|sqrt|math[a-z]+|bar|hat|vec|dot|tilde)")
# People write a space on both sides of these.
_RELATION = re.compile(
    r"[=<>&]|\\\\|\\(?:[lgn]eq?|ll|gg|approx|equiv|sim|simeq|cong|propto|in|notin|su[bp]set(?:eq)?|to|mapsto"
    r"|[a-zA-Z]+arrow|implies|iff|mid|times|cdot|div|cup|cap|circ|otimes|oplus|wedge|vee|q?quad)"
)
_SIGNS = {"+", "-", "\\pm", "\\mp"}  # Each is an operator between two terms, and a sign before one.
_OPENERS = {"(", "[", "{", "\\{", ",", ";", "^", "_"}
_CLOSERS = {")", "]", "}", "\\}", ",", ";", "."}
# Some converters read a number before one of these as a length, wherever it stands.
_LENGTH_UNIT = re.compile("in|mm|cm|pt|em|ex|pc|bp|dd|cc|sp|mu")
_THOUSANDS_DIGITS = 3  # A comma before exactly this many digits is inside a number.
_COMMENT = re.compile(r"(?<!\\)(?:\\\\)*%")  # An unescaped % starts a comment in LaTeX.
_COMMAND_OR_OPERATOR = re.compile(r"[\\^_=]")

_CJK = r"[\u3001-\u30ff\u3400-\u9fff\uff01-\uff65]"  # Korean is not included, since it has spaces.
_CJK_CLOSING = r"[\u3001\u3002\u3009\u300b\u300d\u300f\u3011\uff01\uff09\uff0c\uff1a\uff1b\uff1f]"
_CJK_OPENING = r"[\u3008\u300a\u300c\u300e\u3010\uff08]"
_WESTERN_PUNCTUATION = r"[,;:!?()\u201c\u201d]"
_SPACE_AT_CJK_PUNCTUATION = re.compile(
    rf" (?={_CJK_CLOSING})|(?<={_CJK_CLOSING}|{_CJK_OPENING}) "
    rf"|(?<={_CJK}) (?={_CJK_OPENING}|{_WESTERN_PUNCTUATION})"
    rf"|(?<={_CJK}{_WESTERN_PUNCTUATION}) (?={_CJK})|(?<={_CJK} {_WESTERN_PUNCTUATION}) (?={_CJK})"
)


@dataclass
class _Token:
    """A command, a word, a number, a sign, or the whole argument of a command for text."""

    space: str  # This is the white space before it.
    text: str
    is_in_script: bool = False  # It lies within the braces of a subscript or superscript.


def tidy_cjk_punctuation(text: str) -> str:
    """Removes the spaces around punctuation in Chinese and Japanese."""
    return _SPACE_AT_CJK_PUNCTUATION.sub("", text)


def tidy_inline_math(math: str) -> str:
    """Tidies a formula with its dollar signs. What may be the text between two prices stays as it is."""
    latex = math[1:-1]
    if not _COMMAND_OR_OPERATOR.search(latex):
        return math
    return f"${tidy_latex(latex)}$"


def tidy_latex(latex: str) -> str:
    r"""Writes `x _ { 0 } + \frac { R } { 2 }` as `x_0 + \frac{R}{2}`, which means the same."""
    if _COMMENT.search(latex):
        return latex
    tokens = _tokens(latex)
    _mark_scripts(tokens)
    tokens = _without_needless_braces(tokens)
    pieces = []
    for index, token in enumerate(tokens):
        if index > 0 and token.space and _keeps_space(tokens, index):
            pieces.append("\n" if "\n" in token.space else " ")
        pieces.append(token.text)
    return "".join(pieces)


def _tokens(latex: str) -> list[_Token]:
    tokens: list[_Token] = []
    position = 0
    while match := _LATEX_TOKEN.match(latex, position):
        position = match.end()
        if match["text"] == "{" and _follows_text_command(tokens):
            position = _end_of_group(latex, position)
        tokens.append(_Token(match["space"], latex[match.start("text") : position]))
    return tokens


def _follows_text_command(tokens: list[_Token]) -> bool:
    names = [token.text for token in tokens[-2:] if token.text != "*"]
    return bool(names and _TEXT_COMMAND.fullmatch(names[-1]))


def _end_of_group(latex: str, position: int) -> int:
    """Returns the position after the brace that closes a group, or the end if there is none."""
    depth = 1
    while depth and position < len(latex):
        character = latex[position]
        if character == "\\":
            position += 1
        elif character == "{":
            depth += 1
        elif character == "}":
            depth -= 1
        position += 1
    return position


def _mark_scripts(tokens: list[_Token]) -> None:
    """Marks the tokens of subscripts and superscripts, in which people put no spaces around operators."""
    groups = [False]  # This tells of each open group whether it is in a script.
    for index, token in enumerate(tokens):
        if token.text == "{":
            groups.append(groups[-1] or _text_at(tokens, index - 1) in ("^", "_"))
        token.is_in_script = groups[-1]
        if token.text == "}" and len(groups) > 1:
            groups.pop()


def _without_needless_braces(tokens: list[_Token]) -> list[_Token]:
    """Removes the braces around a subscript or superscript of one letter or digit.

    A script that opens the formula, such as the footnote mark `^{1}`, keeps them.
    """
    kept = []
    needless: set[int] = set()
    for index, token in enumerate(tokens):
        if index > 0 and token.text in ("^", "_"):
            opening, script, closing, following = (_text_at(tokens, index + step) for step in range(1, 5))
            is_single = (opening, closing) == ("{", "}") and len(script) == 1 and _is_alphanumeric(script)
            # In "x_{1} 0" and "x_{i}y", the script would seem to go on.
            may_run_on = following[:1].isdigit() or following == "."
            if _is_alphanumeric(following[:1]) and not tokens[index + 4].space:
                may_run_on = True
            if is_single and not may_run_on:
                needless.update((index + 1, index + 3))
        if index not in needless:
            kept.append(token)
    return kept


def _keeps_space(tokens: list[_Token], index: int) -> bool:
    """Tells whether the space before a token stays, because LaTeX needs it or because people write it."""
    before_previous, previous, text = (_text_at(tokens, index + step) for step in (-2, -1, 0))
    if "\n" in tokens[index].space or _is_needed(tokens, index):
        return True
    if text in _CLOSERS or text in ("^", "_") or previous in ("(", "[", "{", "\\{", "^", "_"):
        return False
    if tokens[index].is_in_script:
        return False
    if previous == ",":
        return not (before_previous.isdigit() and _digits_from(tokens, index) == _THOUSANDS_DIGITS)
    if _RELATION.fullmatch(previous) or _RELATION.fullmatch(text) or previous == ";":
        return True
    if _is_operator(tokens, index) or _is_operator(tokens, index - 1):
        return True
    ends_term = previous == "}" or before_previous in ("^", "_")
    return ends_term and (_is_alphanumeric(text[0]) or _is_command(text)) and text != "\\right"


def _is_needed(tokens: list[_Token], index: int) -> bool:
    """Tells whether two tokens would read as something else without the space between them."""
    before_previous, previous, text = (_text_at(tokens, index + step) for step in (-2, -1, 0))
    if previous == "\\\\":
        return True  # A bracket or an asterisk right after it would be its argument.
    if _is_command(previous):
        return text[0].isalnum() or text == "*"
    if previous.isalpha() and text.isalpha() and len(previous + text) > 2:
        return True  # The model spaces out single letters, so these are words.
    if _is_alphanumeric(previous) and (text[0].isalnum() or text == "."):
        if _TAKES_ARGUMENT.fullmatch(before_previous):
            return True
        is_second_argument = _text_at(tokens, index - 3).endswith(("frac", "binom"))
        if is_second_argument and _is_alphanumeric(before_previous):
            return True
    return before_previous[-1:].isdigit() and bool(_LENGTH_UNIT.fullmatch(previous + text))


def _is_operator(tokens: list[_Token], index: int) -> bool:
    """Tells whether a token is a plus or minus between two terms, as in `a - b` but not in `(-b)`."""
    previous = _text_at(tokens, index - 1)
    follows_term = bool(previous) and previous not in _OPENERS and not _RELATION.fullmatch(previous)
    return tokens[index].text in _SIGNS and follows_term


def _digits_from(tokens: list[_Token], index: int) -> int:
    """Counts the digits that begin at a token, up to one more than a group of thousands has."""
    count = 0
    while count <= _THOUSANDS_DIGITS and _text_at(tokens, index).isdigit():
        count += len(tokens[index].text)
        index += 1
    return count


def _text_at(tokens: list[_Token], index: int) -> str:
    return tokens[index].text if 0 <= index < len(tokens) else ""


def _is_command(text: str) -> bool:
    return text.startswith("\\") and text[1:].isalpha()


def _is_alphanumeric(text: str) -> bool:
    return text.isascii() and text.isalnum()
