"""Rewrites the habits of DeepSeek-OCR's Markdown in the form that elements have here."""

import re

_CENTER_TAG = re.compile(r"</?center>")
_TABLE_TAG = re.compile(r"</?table>")
_TWICE_ESCAPED = re.compile(r"&amp;(?=(?:lt|gt|amp|quot|#x27);)")
_SOLE_FORMULA = re.compile(r"\\\[(?P<latex>(?:(?!(?<!\\)\\[\[\]]).)*)\\\]", re.DOTALL)
_NUMBERED_FORMULA = re.compile(
    rf"{_SOLE_FORMULA.pattern}\s*(?P<number>\([A-Z]?\.?\d[\d.\-]*[a-z]?\))?\s*", re.DOTALL
)
_HEADING_MARK = re.compile(r"#{1,6}(?=\s|\Z)")
_SECTION_HEADING = re.compile(r"#{2,6} .+")
_LIST_MARKER = r"(?:[-*\u2022]|[0-9]{1,3}[.)]) +\S"
# An item or a paragraph begins here. An indented line stays with the item above it.
_BLOCK_START = re.compile(rf"\n(?={_LIST_MARKER})|\n\n(?=\S)")

# Each search for the end of math stops at the next opening delimiter, so that the time stays linear.
MATH_OR_CODE = re.compile(r"(\\\((?:(?!\\\().)*?\\\)|\\\[(?:(?!\\\[).)*?\\\]|```.*?```|`[^`\n]+`)", re.DOTALL)


def tidy_prose(text: str) -> str:
    """Drops captions' centring, and the line breaks in inline math."""
    pieces = MATH_OR_CODE.split(text)
    pieces[0::2] = [_CENTER_TAG.sub("", piece) for piece in pieces[0::2]]
    # Inline math is known as such only within one line.
    pieces[1::2] = [piece.replace("\n", " ") if piece.startswith("\\(") else piece for piece in pieces[1::2]]
    return "".join(pieces).strip()


def tidy_table(html: str) -> str:
    """Version 1 sometimes escapes a cell's signs twice."""
    return _TWICE_ESCAPED.sub("&", html)


def rows_as_table(html: str) -> str:
    """Completes the HTML of cells whose table was never opened, or was closed too early."""
    rows = tidy_table(without_table_tags(html)).removeprefix("</td>")
    if not rows.startswith(("<tr", "<td", "<th")):
        rows = f"<td>{rows}"
    if not rows.startswith("<tr"):
        rows = f"<tr>{rows}"
    return f"<table>{rows}</table>"


def without_table_tags(html: str) -> str:
    return _TABLE_TAG.sub(" ", html).strip()


def sole_formula(text: str) -> str | None:
    """Gives the LaTeX of a text that is one displayed formula and nothing else."""
    formula = _SOLE_FORMULA.fullmatch(text)
    return formula["latex"].strip() if formula else None


def without_delimiters(text: str) -> str:
    """Gives displayed formulas and their numbers as one piece of LaTeX, since they share one box.

    A text that also has words stays as it is, because only its delimiters tell the two apart.
    """
    if _NUMBERED_FORMULA.sub("", text):
        return text
    rows = []
    for formula in _NUMBERED_FORMULA.finditer(text):
        latex = formula["latex"].strip()
        rows.append(f"{latex} \\quad {formula['number']}" if formula["number"] else latex)
    if len(rows) == 1:
        return rows[0]
    return "\\begin{gathered} " + " \\\\ ".join(rows) + " \\end{gathered}"


def is_list_item(text: str) -> bool:
    return re.match(_LIST_MARKER, text) is not None


def split_at_list_items(text: str) -> list[str]:
    """Cuts a text that holds a list into its items and other paragraphs. Any other text stays whole."""
    blocks = [block.strip() for block in _BLOCK_START.split(text)]
    has_math_or_code = "\\[" in text or "```" in text  # Their lines may begin as items do.
    if has_math_or_code or not any(map(is_list_item, blocks)):
        return [text]
    return blocks


def is_section_heading(text: str) -> bool:
    return _SECTION_HEADING.fullmatch(text) is not None


def with_literal_hash(text: str) -> str:
    """Escapes a leading "# ". Under the label of plain text it is printed, as in a program's comment."""
    return f"\\{text}" if text.startswith("# ") else text


def as_heading(text: str, default_mark: str) -> str:
    """Writes a heading on one line, with the model's own level if it gave one."""
    mark = _HEADING_MARK.match(text)
    words = text[mark.end() :].split() if mark else text.split()
    if not words:
        return ""
    return " ".join([mark[0] if mark else default_mark, *words])
