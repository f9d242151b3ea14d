"""Turns the characters that a font gives for a glyph into those that a reader would type."""

import functools
import re
import unicodedata

from fastdeploy_vl.documents.sources.pdf_print import symbol_fonts

UNKNOWN = "\ufffd"  # It stands for a glyph whose font does not say which character it is.
SOFT_HYPHEN = "\xad"

# These are Latin, Armenian, Hebrew and Arabic ligatures and letter forms, and the Kangxi radicals.
_PRESENTATION_FORM = re.compile("[\ufb00-\ufdfb\ufe70-\ufefc\u2f00-\u2fd5]")
# Fonts share one glyph between these radicals and the ideographs, and Unicode has no mapping for them.
_RADICALS = str.maketrans(
    "\u2ea0\u2ec4\u2ec5\u2ec6\u2ec9\u2ecb\u2ed1\u2ed3\u2ed4\u2ed8\u2ed9\u2eda\u2edb\u2edc\u2edd\u2ee2\u2ee3\u2ee4"
    "\u2ee5\u2ee6\u2ee7\u2ee8\u2ee9\u2eeb\u2eec\u2eed\u2eee\u2eef\u2ef0\u2ef2\u2ef3\u2e9f\u2ec1\u2ed0",
    "民西见角贝车長长门青韦页风飞食马骨鬼鱼鸟卤麦黄斉齐歯齿竜龙亀龟母虎钅",
)
# These take no room: zero-width spaces, marks of direction, and the byte order mark.
_ZERO_WIDTH = re.compile("[\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_JOINERS = "\u200c\u200d"  # They belong to the spelling of Persian and Indic words.
_ALEF_LAM = re.compile("^([\u0622\u0623\u0625\u0627])(\u0644)$")
_ALLAH = "\u0627\u0644\u0644\u0647"
# These scripts have no spaces between words: CJK punctuation, kana, ideographs and full-width forms.
_UNSPACED = re.compile(
    "[\u2e80-\u312f\u3190-\u9fff\uf900-\ufaff\ufe30-\ufe4f\uff00-\uff9f\U00020000-\U0003ffff]"
)


@functools.lru_cache(maxsize=8192)
def cleaned(text: str, font_name: str) -> str:
    """Gives one glyph's characters. Any white space is " ", and what cannot be believed is `UNKNOWN`."""
    # PDFium gives a character beyond the Basic Multilingual Plane as two surrogates.
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = _ZERO_WIDTH.sub("", symbol_fonts.decoded(text, font_name))
    if text.isspace():
        return " "
    text = _PRESENTATION_FORM.sub(lambda form: unicodedata.normalize("NFKC", form[0]), text)
    text = "".join(_known(character) for character in text.translate(_RADICALS) if not character.isspace())
    if len(text) > 1 and is_right_to_left(text):
        return _right_to_left_ligature(text)
    return text


@functools.lru_cache(maxsize=8192)
def is_right_to_left(text: str) -> bool:
    return any(unicodedata.bidirectional(character) in ("R", "AL") for character in text)


def is_unspaced(text: str) -> bool:
    """Tells whether a text begins with a character of Chinese or Japanese."""
    return bool(_UNSPACED.match(text))


def is_mark(character: str) -> bool:
    """Tells whether a character combines with the one before it."""
    return unicodedata.category(character).startswith("M")


def _known(character: str) -> str:
    # Unicode's categories C* are the control, format, private and unassigned characters.
    if unicodedata.category(character).startswith("C") and character not in SOFT_HYPHEN + _JOINERS:
        return UNKNOWN
    return character


def _right_to_left_ligature(text: str) -> str:
    """Orders a glyph's letters. PDFium reverses them, unless they came from a presentation form."""
    letters = "".join(character for character in text if not is_mark(character))
    marks = "".join(character for character in text if is_mark(character))
    letters = _ALEF_LAM.sub(r"\2\1", letters)
    is_lam_alef = bool(_ALEF_LAM.match(letters[::-1]))
    if is_lam_alef or letters == letters[::-1]:
        return letters + marks
    for known in (_ALLAH, _ALLAH[1:]):
        if known in (letters, letters[::-1]):
            return known + marks
    return UNKNOWN
