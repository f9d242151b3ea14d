"""Decodes the fonts whose glyphs are symbols, but whose characters are often letters or private-use codes."""

import re

_UNKNOWN = "\ufffd"
# Windows gives a symbol font's glyph the private-use character at this offset from its code.
_PRIVATE_USE_OFFSET = 0xF000
_CODES_PER_FONT = 256

_WINGDINGS = {
    0x22: "✂", 0x28: "☎", 0x2A: "✉", 0x45: "☜", 0x46: "☞", 0x4A: "☺", 0x4C: "☹", 0x6C: "●", 0x6D: "❍",
    0x6E: "■", 0x6F: "☐", 0x70: "☐", 0x71: "❑", 0x72: "❒", 0x73: "⬧", 0x74: "⧫", 0x75: "◆", 0x76: "❖",
    0x77: "⬥", 0x78: "☒", 0x9E: "·", 0x9F: "•", 0xA0: "▪", 0xA1: "○", 0xA4: "◉", 0xA7: "▪", 0xA8: "☐",
    0xAB: "★", 0xD8: "➢", 0xDF: "←", 0xE0: "→", 0xE1: "↑", 0xE2: "↓", 0xE8: "➔", 0xEF: "⇦", 0xF0: "⇨",
    0xFB: "✗", 0xFC: "✓", 0xFD: "☒", 0xFE: "☑",
}  # fmt: skip
_WINGDINGS_2 = {0x4F: "✗", 0x50: "✓", 0x51: "☒", 0x52: "☑", 0x53: "☒", 0x54: "☒", 0x97: "•", 0xA3: "☐"}
# Adobe's Symbol font has Greek and mathematics. The pieces of its tall brackets, from 0xE6 on, are left out.
_SYMBOL_FROM_0X21 = (
    "!∀#∃%&∋()∗+,−./0123456789:;<=>?≅ΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ[∴]⊥_‾αβχδεφγηιϕκλμνοπθρστυϖωξψζ{|}∼"  # noqa: RUF001
)
_SYMBOL_FROM_0XA1 = "ϒ′≤⁄∞ƒ♣♦♥♠↔←↑→↓°±″≥×∝∂•÷≠≡≈…⏐⎯↵ℵℑℜ℘⊗⊕∅∩∪⊃⊇⊄⊂⊆∈∉∠∇®©™∏√⋅¬∧∨⇔⇐⇑⇒⇓◊⟨®©™∑"  # noqa: RUF001
_SYMBOL = (
    dict(enumerate(_SYMBOL_FROM_0X21, 0x21))
    | dict(enumerate(_SYMBOL_FROM_0XA1, 0xA1))
    | {0xF1: "⟩", 0xF2: "∫"}
)
# Unicode's block of dingbats follows the order of ZapfDingbats, apart from those that it already had.
_DINGBATS = {code: chr(0x2700 + code - 0x20) for code in range(0x21, 0x7F)} | {
    0x25: "☎", 0x2A: "☛", 0x2B: "☞", 0x48: "★", 0x6C: "●", 0x6E: "■", 0x73: "▲", 0x74: "▼",
    0x75: "◆", 0x77: "◗",
}  # fmt: skip

_WINGDINGS_NAME = re.compile(r"wingdings(?![ -]?[23])", re.IGNORECASE)
_WINGDINGS_2_NAME = re.compile(r"wingdings[ -]?2", re.IGNORECASE)
_DINGBATS_NAME = re.compile(r"zapf ?dingbats|(^|\+)dingbats", re.IGNORECASE)
_OTHER_PICTURES_NAME = re.compile(r"wingdings|webdings|marlett", re.IGNORECASE)
_SYMBOL_NAME = re.compile(r"(^|\+)(Symbol(MT)?($|[-,])|StandardSym)", re.IGNORECASE)
# Word's usual bullet has this private-use code, even where the font has lost its name.
_WORD_BULLET = "\uf0b7"


def decoded(text: str, font_name: str) -> str:
    """Gives the symbol that a font draws for a character. Other fonts' characters stay as they are."""
    if len(text) != 1 or text == " ":
        return text
    is_private = 0 <= ord(text) - _PRIVATE_USE_OFFSET < _CODES_PER_FONT
    code = ord(text) - _PRIVATE_USE_OFFSET if is_private else ord(text)
    if code >= _CODES_PER_FONT:
        return text

    symbols = _pictures_of(font_name)
    # The Symbol font has digits and signs at their usual codes, but it has no Latin letter.
    if _SYMBOL_NAME.search(font_name) and (is_private or (text.isascii() and text.isalpha()) or text == "·"):
        symbols = _SYMBOL
    if symbols is None:
        return "•" if text == _WORD_BULLET else text
    return " " if code == ord(" ") else symbols.get(code, _UNKNOWN)


def _pictures_of(font_name: str) -> dict[int, str] | None:
    """Gives the known symbols of a font that has nothing but pictures, or None for any other font."""
    if _WINGDINGS_NAME.search(font_name):
        return _WINGDINGS
    if _WINGDINGS_2_NAME.search(font_name):
        return _WINGDINGS_2
    if _DINGBATS_NAME.search(font_name):
        return _DINGBATS
    return {} if _OTHER_PICTURES_NAME.search(font_name) else None
