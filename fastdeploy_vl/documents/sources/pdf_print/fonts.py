"""Tells a font's weight, slant and pitch from its flags and its name."""

import ctypes
import re
from dataclasses import dataclass, field
from typing import Any

from pypdfium2 import raw  # type: ignore[import-untyped]

_MAX_NAME_BYTES = 256  # The PDF specification advises at most 127.

# These are bits of a font descriptor's /Flags.
_ITALIC_FLAG = 1 << 6
_FIXED_PITCH_FLAG = 1 << 0

# PDFium works a weight out from /StemV, which many writers set carelessly. So it counts only for a font
# whose name says nothing, and from this value on, which is that of a semibold.
_MIN_BOLD_WEIGHT = 600
# A font that leans by this many degrees is italic. Real italics lean by 7 to 20.
_MIN_ITALIC_DEGREES = 5

_SUBSET_TAG = re.compile(r"^[A-Z]{6}\+")
_MEANINGLESS_NAME = re.compile(
    r"(CIDFont\+)?[A-Z]{0,2}[\d_]*|TT\w+t00|MSTT\w+|Font\w*|Unknown\w*", re.IGNORECASE
)
# After the usual words come the short names of TeX's fonts, and those of Libertine and Biolinum.
_BOLD_NAME = re.compile(
    r"(?i:bold|black(?!ad|letter|board)|heavy|demi(?!light))|-Medi(Ital)?$|[-,.](Bd|Blk|Hv|Sb|B|BI)(It|Cn|$|\+)|-W[6-9]"
    r"|(?i:^(CM(BX|B\d|SSBX|MIB|BSY)|(SF|EC)(BX|BI|BL|SX|SO|RB|XC)))|^Lin(Libertine|Biolinum)[TO]?[BZ]"
)
_ITALIC_NAME = re.compile(
    r"(?i:ital|oblique|slant|kursiv)|[a-z-]It($|[A-Z])|[-,.]B?I($|\+)"
    r"|(?i:^(CM(TI|SL|MI|BXTI|BXSL|SSI|ITT)|(SF|EC)(TI|SL|BI|BL|SI|SO|IT)\d))|^Lin(Libertine|Biolinum)[TO]?[BZ]?I"
)
_FIXED_PITCH_NAME = re.compile(
    r"courier|mono(?!type)|consol|menlo|monaco|typewriter|(source|fira|cascadia) ?code|lettergothic|nimbusmon"
    r"|^(CM(TT|ITT|SLTT|TCSC)|(SF|EC)(TT|IT|ST)\d|(t1x|tx)b?tt)",
    re.IGNORECASE,
)
# Fonts for Chinese, Japanese and Korean have one width for all ideographs, and often say so in their flags.
_CJK_NAME = re.compile(
    r"CJK|Sim(Sun|Hei|Kai|Fang)|Song|Kai|Hei|Ming|Mincho|MS-?P?Gothic|IPA|Batang|Dotum|Gulim|Gungsuh|[^ -~]"
)


@dataclass(eq=False)
class Font:
    """One of the page's fonts."""

    handle: Any  # This is PDFium's FPDF_FONT.
    name: str
    is_embedded: bool
    is_type3: bool  # Its glyphs are drawings in the PDF itself.
    bold: bool
    italic: bool
    fixed_pitch: bool
    _advances: dict[str, float] = field(default_factory=dict)

    def advance_of(self, character: str) -> float:
        """Gives the width in ems of the glyph that the font has for a character."""
        if character not in self._advances:
            width = ctypes.c_float()
            raw.FPDFFont_GetGlyphWidth(self.handle, ord(character), 1, width)
            self._advances[character] = width.value
        return self._advances[character]


def read_font(handle: Any) -> Font:
    name_buffer = ctypes.create_string_buffer(_MAX_NAME_BYTES)
    raw.FPDFFont_GetBaseFontName(handle, name_buffer, len(name_buffer))
    name = name_buffer.value.decode(errors="replace")
    family = _SUBSET_TAG.sub("", name)
    flags = max(raw.FPDFFont_GetFlags(handle), 0)

    # Every other font has a program, if only a substitute's.
    program_bytes = ctypes.c_size_t()
    raw.FPDFFont_GetFontData(handle, None, 0, program_bytes)
    is_type3 = program_bytes.value == 0

    flagged_fixed_pitch = bool(flags & _FIXED_PITCH_FLAG) and not _CJK_NAME.search(family)
    return Font(
        handle=handle,
        name=name,
        is_embedded=is_type3 or bool(raw.FPDFFont_GetIsEmbedded(handle)),
        is_type3=is_type3,
        bold=_is_bold(handle, family),
        italic=_is_italic(handle, family, flags),
        fixed_pitch=flagged_fixed_pitch or bool(_FIXED_PITCH_NAME.search(family)),
    )


def _is_bold(handle: Any, family: str) -> bool:
    """Ignores the flag ForceBold, which some writers set for every font."""
    if not _MEANINGLESS_NAME.fullmatch(family):
        return bool(_BOLD_NAME.search(family))
    is_heavy = raw.FPDFFont_GetWeight(handle) >= _MIN_BOLD_WEIGHT
    return bool(is_heavy or _BOLD_NAME.search(family))


def _is_italic(handle: Any, family: str, flags: int) -> bool:
    degrees = ctypes.c_int()
    raw.FPDFFont_GetItalicAngle(handle, degrees)
    return bool(
        _ITALIC_NAME.search(family) or flags & _ITALIC_FLAG or abs(degrees.value) >= _MIN_ITALIC_DEGREES
    )
