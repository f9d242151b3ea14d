"""Keeps a spreadsheet from evaluating the text in a CSV file as a formula."""

import re

_FULL_WIDTH_TRIGGERS = r"\uff0b\uff0d\uff1d\uff20"  # These are + - = @ in full width.
# Each of these matches the empty place before something that a spreadsheet would evaluate.
_AT_CELL_START = rf"\A(?=[\t\r]|\s*[-+=@{_FULL_WIDTH_TRIGGERS}])"
# Some spreadsheets start a new cell at a semicolon, a tab or a line break, even inside quotes.
_AFTER_SEPARATOR = r'(?<=[;\t])(?="*[-+=@])'
_AFTER_LINE_BREAK = r'(?<=[\n\r])(?="*=)'
_FORMULA_START = re.compile("|".join([_AT_CELL_START, _AFTER_SEPARATOR, _AFTER_LINE_BREAK]))

_SIGNED_NUMBER_OR_DASHES = re.compile(r"[-+][$€£¥]?\d[\d.,]*%?|-+")


def escape_formulas(text: str) -> str:
    """Puts an apostrophe before whatever a spreadsheet would evaluate in a cell's text."""
    if _SIGNED_NUMBER_OR_DASHES.fullmatch(text):
        return text
    return _FORMULA_START.sub("'", text)
