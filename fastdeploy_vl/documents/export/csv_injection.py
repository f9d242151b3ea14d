"""Keeps a spreadsheet from evaluating the text in a CSV file as a formula.

A spreadsheet takes a cell that starts with `=`, `@`, `+` or `-` for a formula, and an apostrophe prevents
that. But the apostrophe also spoils a negative amount, so there is one exception.

A formula can only run something or change a value through a reference, a name, a call or an operator.
A sign and one number, labelled with a currency or a unit, has none of these. A spreadsheet either reads
it as that number, or cannot parse it and keeps the text. So such a cell is left as it is, and so is a cell
of nothing but signs. Whatever else starts like a formula gets the apostrophe.
"""

import re

_FULL_WIDTH_TRIGGERS = r"\uff0b\uff0d\uff1d\uff20"  # These are + - = @ in full width.
# Each of these matches the empty place before something that a spreadsheet would evaluate.
_AT_CELL_START = rf"\A(?=[\t\r]|\s*[-+=@{_FULL_WIDTH_TRIGGERS}])"
# Some spreadsheets start a new cell at a semicolon, a tab or a line break, even inside quotes.
_AFTER_SEPARATOR = r'(?<=[;\t])(?="*[-+=@])'
_AFTER_LINE_BREAK = r'(?<=[\n\r])(?="*=)'
_FORMULA_START = re.compile("|".join([_AT_CELL_START, _AFTER_SEPARATOR, _AFTER_LINE_BREAK]))

# These are Unicode's spaces of every width. Tabs and line breaks are not among them, since they end a cell.
_SPACE = r"[ \u00a0\u1680\u2000-\u200a\u202f\u205f\u3000]"
_SIGN = r"(?:\+/-|[-+\uff0b\uff0d])"

_POINT_OR_COMMA = r"[.,\u066b\u066c\uff0c\uff0e]"  # Arabic and full-width ones are included.
_GROUP_SEPARATOR = rf"(?:{_SPACE}|['\u2019])"
_PLAIN_DIGITS = rf"{_POINT_OR_COMMA}?\d(?:\d|{_POINT_OR_COMMA})*"  # "5", ".5" or "1,23,456.00"
# A space may only separate groups of three digits, which tells "1 234,56" from a telephone number.
_GROUPED_THOUSANDS = rf"\d{{1,3}}(?:{_GROUP_SEPARATOR}\d{{3}})+(?:{_POINT_OR_COMMA}\d*)?"
_GROUPED_DECIMALS = rf"\d+{_POINT_OR_COMMA}(?:\d{{3}}{_SPACE})+\d{{1,3}}"  # "0.123 45"
_EXPONENT = r"(?<=\d)[eE][-+]?\d+"
_NUMBER = rf"(?:{_PLAIN_DIGITS}|{_GROUPED_THOUSANDS}|{_GROUPED_DECIMALS})(?:{_EXPONENT})?"
_TOLERANCE = rf"{_SPACE}*±{_SPACE}*{_NUMBER}"

_CURRENCY_SIGNS = r"$¢£¤¥\u058f\u060b\u09f3\u0e3f\u17db\u20a0-\u20cf\ufdfc\uff04\uffe0\uffe1\uffe5\uffe6"
_CURRENCY_SIGN = f"[{_CURRENCY_SIGNS}]"
# Python does not count the vowel marks of the scripts from Devanagari to Myanmar as letters.
_SOUTH_ASIAN_SCRIPTS = r"\u0900-\u109f"
_LETTER = rf"(?:(?![\d_])[\w{_SOUTH_ASIAN_SCRIPTS}])"
_CURRENCY_CODE = rf"{_LETTER}{{1,3}}"

# Letters directly before digits make a reference or a name, as EUR5 and R$5 are. So a space must follow
# the letters, or else a currency sign and a number with a point or comma, which cannot be a row number.
_CODE_AND_SPACE = rf"{_CURRENCY_SIGN}?{_CURRENCY_CODE}(?:\.|{_CURRENCY_SIGN})?{_SPACE}+"  # "CHF 5", "R$ 5"
_CODE_AND_SIGN = rf"{_CURRENCY_CODE}{_CURRENCY_SIGN}(?=\d+[.,]\d)"  # "US$5.00"
_CURRENCY_PREFIX = rf"(?:{_CURRENCY_SIGN}{_SPACE}*|{_CODE_AND_SPACE}|{_CODE_AND_SIGN})"

# A unit has no brackets, so it calls nothing. It has no digits, so it is no cell reference.
_UNIT_SIGNS = r"°\u2030\u2031\u2032\u2033\u2103\u2109\u3380-\u33df"  # Degrees, per mille and CJK units.
_UNIT_CHARACTER = rf"(?:(?![\d_])[\w{_SOUTH_ASIAN_SCRIPTS}{_CURRENCY_SIGNS}{_UNIT_SIGNS}])"
_SQUARE_OR_CUBE = r"(?<=[ms])\^?[23]"  # "m2" and "m/s^2" are the exceptions that have a digit.
# Examples are "kg", "°C", "km/h" and "Mio.".
_UNIT_WORD = rf"{_UNIT_CHARACTER}(?:{_UNIT_CHARACTER}|[./·])*(?:{_SQUARE_OR_CUBE})?"
_PERCENT = r"[%\u066a\uff05]"
_UNIT = rf"{_SPACE}*(?:{_PERCENT}|{_UNIT_WORD})(?:{_SPACE}+{_UNIT_WORD}){{0,2}}"
# A dash may stand for zero cents, as in "5,- €". Before a word it could be a subtraction.
_NO_CENTS = rf"(?<=[.,])[-\u2013\u2014]{{1,2}}(?:{_SPACE}*{_CURRENCY_SIGN})?"

_SIGNED_AMOUNT = rf"{_SIGN}{_SPACE}*{_CURRENCY_PREFIX}?{_NUMBER}(?:{_TOLERANCE})?(?:{_UNIT}|{_NO_CENTS})?"
_ONLY_SIGNS = rf"{_SIGN}+"
_HARMLESS_CELL = re.compile(rf"{_SPACE}*(?:{_SIGNED_AMOUNT}|{_ONLY_SIGNS}){_SPACE}*")


def escape_formulas(text: str) -> str:
    """Puts an apostrophe before whatever a spreadsheet would evaluate in a cell's text."""
    if _HARMLESS_CELL.fullmatch(text):
        return text
    return _FORMULA_START.sub("'", text)
