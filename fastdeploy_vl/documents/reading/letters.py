"""Reduces Markdown, LaTeX and printed words to their characters, so that they can be compared."""

import functools
import html
import re
import unicodedata
from typing import NamedTuple

from latex2mathml.converter import convert as latex_to_mathml
from rapidfuzz import fuzz

from fastdeploy_vl.core.elements import CHART, CODE, FORMULA, TABLE, Element
from fastdeploy_vl.core.tables import INLINE_TAG, Rows
from fastdeploy_vl.documents.export.table_reading import read_chart, read_html_tables

# Thai, Lao, Myanmar, Khmer, kana and the ideographs, with their punctuation, have no spaces between words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff9f"

UNKNOWN_CHARACTER = "\ufffd"

_MAX_REPEAT_LENGTH = 1.2  # A text that repeats another is at most this much longer.
_MIN_REPEAT_SIMILARITY = 92  # It shares this percentage of its letters,
_MIN_FUZZY_LETTERS = 20  # or all of them if it has fewer than this.
_COMPARED_LETTERS = 300  # Only its start is compared, which bounds the time.

# A token is one letter of an unspaced script, a run of digits, or a run of other letters.
_TOKEN = re.compile(rf"(?=[^\W_])[{UNSPACED}]|\d+|[^\W\d_{UNSPACED}]+")
# A long word is two letters of an unspaced script, or at least four others.
_LONG_WORD = re.compile(rf"(?:(?=\w)[{UNSPACED}]){{2}}|[^\W\d_{UNSPACED}]{{4,}}")

# These match the markup of Markdown.
_ESCAPE = r"\\(?P<escaped>[!-'*-/:-@\\^-`{-~\[\]])"
_CODE_SPAN = r"(?P<ticks>`{1,3})(?P<code>[^`\n].{0,2000}?)(?<!`)(?P=ticks)(?!`)"
_MATH = (
    r"\$\$(?P<display>[^$]+)\$\$"
    # A pair of dollar signs may also be two prices. Math has a command, or no space inside its ends.
    r"|\$(?P<inline>(?=[^$\n]{0,400}[\\^_={])[^$\n]{1,400}(?<!\\)|(?=\S)[^$\n]{1,400}(?<![\s\\])(?=\$(?!\d)))\$"
    r"|\\\((?P<bracketed>(?:(?!\\[()]).)+)\\\)"
)
_LINK_MARKUP = r"\[(?=(?:[^\[\]\\]|\\.){1,2000}\]\((?:https?|mailto):)|\]\((?:https?|mailto):[^()\s]*\)"
_EMPHASIS = r"\*+|~~"
_MARKUP = re.compile("|".join([_MATH, _ESCAPE, _CODE_SPAN, _LINK_MARKUP, _EMPHASIS, INLINE_TAG.pattern]))
_MATH_ALONE = re.compile(_MATH)
_BLOCK_MARKER = re.compile(r"^\s*(?:#{1,6} |[-*+] (?:\[[ xX]\] )?|> )", re.MULTILINE)
_FENCE_LINE = re.compile(r"\A`{3,}.*\n|\n`{3,}\Z")

# These match the markup of LaTeX and MathML.
_LAYOUT_COMMAND = re.compile(r"\\begin\{(?:array|tabular)\}\s*\{[^{}]*\}|\\(?:begin|end|label)\{[^{}]*\}|&")
_COMMAND = re.compile(r"\\[a-zA-Z]+")
_NAMED_OPERATOR = re.compile(r"\\(arg|max|min|log|ln|exp|lim|sup|inf|det|sin|cos|tan|Pr)(?![a-zA-Z])")
_MATHML_TAG = re.compile(r"</?m[a-z]+(?: [^<>]*)?/?>")

# This maps the variants of dashes, quotes, asterisks and dots, and the dotless i, to one form each.
_SAME_SIGNS = str.maketrans(
    "\u2010\u2011\u2012\u2013\u2014\u2212\u2018\u2019\u2032`\u00b4\u201c\u201d\u201e\u2217\u22c5\u2219\u0131",
    "------'''''\"\"\"*\u00b7\u00b7i",
)


class Stretch(NamedTuple):
    """A part of a text: plain characters, or one piece of inline math."""

    characters: str
    latex: str = ""  # This is the source of the math, and is empty for plain characters.


def folded(text: str) -> str:
    """Drops the differences that a reader hardly sees: case, accents, widths, and kinds of dash or quote."""
    if text.isascii():
        return text.translate(_SAME_SIGNS).lower()
    decomposed = unicodedata.normalize("NFKD", text.translate(_SAME_SIGNS))
    bare = "".join(character for character in decomposed if unicodedata.category(character) != "Mn")
    return unicodedata.normalize("NFC", bare).casefold()


def tokens_of(text: str) -> list[str]:
    """Gives the folded words and numbers of plain text. In a script without spaces, each letter is one."""
    return _TOKEN.findall(folded(text))


def letters_of(text: str) -> str:
    """Gives the folded letters and digits of plain text."""
    return "".join(tokens_of(text))


def long_words_of(text: str) -> list[str]:
    """Gives the folded words that are too long to be a function's name or a product of variables."""
    return _LONG_WORD.findall(folded(text))


def latin_width(letters: str) -> int:
    """Counts letters by the room that they take. An ideograph is as wide as two Latin letters."""
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in letters)
    return len(letters) + wide


@functools.lru_cache(maxsize=1024)
def math_characters(latex: str) -> str:
    """Gives the characters that a formula prints, such as `x2+1` for `x^{2}+1`."""
    latex = _LAYOUT_COMMAND.sub(" ", latex)
    latex = _NAMED_OPERATOR.sub(r" \1 ", latex)
    try:
        # The converter leaves a command that it does not know as it is.
        text = html.unescape(_MATHML_TAG.sub("", _COMMAND.sub("", latex_to_mathml(latex))))
    except Exception:  # The converter has no common class for its errors, and a model's LaTeX may be broken.
        text = re.sub(r"[{}^_$]", "", _COMMAND.sub("", latex))
    return unicodedata.normalize("NFKC", text)


def stretches_of(markdown: str) -> list[Stretch]:
    """Cuts inline Markdown into its math and the characters that it shows between."""
    stretches = []
    plain = ""
    position = 0
    for markup in _MARKUP.finditer(markdown):
        plain += html.unescape(markdown[position : markup.start()])
        position = markup.end()
        latex = _latex_in(markup)
        if latex:
            stretches += [Stretch(plain), Stretch(math_characters(latex), latex)]
            plain = ""
        elif markup[0].startswith("<"):
            plain += " "
        else:
            plain += markup["escaped"] or markup["code"] or ""
    stretches.append(Stretch(plain + html.unescape(markdown[position:])))
    return [stretch for stretch in stretches if any(stretch)]


def cell_stretches(text: str) -> list[Stretch]:
    """Cuts a cell's text into math and plain characters. It may have inline tags, but is no Markdown."""
    stretches = []
    position = 0
    for math in _MATH_ALONE.finditer(text):
        latex = _latex_in(math)
        stretches.append(Stretch(INLINE_TAG.sub(" ", text[position : math.start()])))
        stretches.append(Stretch(math_characters(latex), latex))
        position = math.end()
    stretches.append(Stretch(INLINE_TAG.sub(" ", text[position:])))
    return [stretch for stretch in stretches if any(stretch)]


def rows_of(element: Element) -> Rows:
    """Gives the rows of a table or of a chart's values."""
    tables = read_html_tables(element.text)
    if not tables:
        return read_chart(element.text) or []
    return [row for table in tables for row in table.rows]


def element_stretches(element: Element) -> list[Stretch]:
    """Gives what an element shows, without the marks of headings, lists, tables and code."""
    if element.category == FORMULA:
        latex = element.text.strip("$")
        return [Stretch(math_characters(latex), latex)]
    if element.category == CODE:
        return [Stretch(_FENCE_LINE.sub("", element.text))]
    rows = rows_of(element) if element.category in (TABLE, CHART) else []
    if rows:
        return [stretch for row in rows for cell in row for stretch in cell_stretches(f"{cell.text} ")]
    return stretches_of(_BLOCK_MARKER.sub("", element.text))


def shown_text(stretches: list[Stretch]) -> str:
    return " ".join(stretch.characters for stretch in stretches)


@functools.lru_cache(maxsize=256)
def element_letters(element: Element) -> str:
    """Gives the folded letters and digits that an element shows."""
    return letters_of(shown_text(element_stretches(element)))


def repeats(letters: str, known: str) -> bool:
    """Tells whether some letters stand among the known ones, or nearly so."""
    if not 0 < len(letters) <= _MAX_REPEAT_LENGTH * len(known):
        return False
    min_similarity = 100 if len(letters) < _MIN_FUZZY_LETTERS else _MIN_REPEAT_SIMILARITY
    return fuzz.partial_ratio(letters[:_COMPARED_LETTERS], known) >= min_similarity


def _latex_in(match: re.Match[str]) -> str:
    return (match["display"] or match["inline"] or match["bracketed"] or "").strip()
