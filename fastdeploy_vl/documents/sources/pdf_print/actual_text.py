"""Keeps /ActualText from standing in for what is drawn.

A PDF may give any text as the replacement for some glyphs, and PDFium then reports that text in their place.
So the replacements are taken off the page before its glyphs are read. One is used only where the glyphs bear
it out.
"""

import codecs
import ctypes
import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from pypdfium2 import raw  # type: ignore[import-untyped]

from fastdeploy_vl.documents.sources.pdf_print.characters import UNKNOWN, is_mark, is_right_to_left
from fastdeploy_vl.documents.sources.pdf_print.glyphs import Glyph
from fastdeploy_vl.documents.sources.pdf_print.objects import address_of
from fastdeploy_vl.documents.sources.pdf_print.runs import Run

_KEY = b"ActualText"
_LIGATURE = re.compile("f[fthbk]?[iljt]?|t[ti]|tti|[sc]t|Th")
# A syllable of an Indic script has at most this many glyphs.
_MAX_SYLLABLE_GLYPHS = 8
_MAX_MARK_NAME_BYTES = 16  # That is enough to tell "OC" from any other name.


@dataclass
class Replacement:
    """The /ActualText of some runs."""

    text: str
    runs: list[Run] = field(default_factory=list)
    is_removed: bool = True


def take_off(runs: list[Run]) -> list[Replacement]:
    """Removes the replacements from a loaded page, and gives them. The file's own objects stay untouched."""
    replacements: dict[int, Replacement] = {}
    removable = []
    for run in runs:
        for index in range(raw.FPDFPageObj_CountMarks(run.handle)):
            mark = raw.FPDFPageObj_GetMark(run.handle, index)
            if raw.FPDFPageObjMark_GetParamValueType(mark, _KEY) == raw.FPDF_OBJECT_UNKNOWN:
                continue
            if address_of(mark) not in replacements:
                # Without its mark, the content of a layer that is switched off would be drawn.
                replacements[address_of(mark)] = Replacement(_text_of(mark), is_removed=not _is_layer(mark))
            replacement = replacements[address_of(mark)]
            replacement.runs.append(run)
            if replacement.is_removed:
                removable.append((run, mark))

    # Runs share their lists of marks, so nothing is removed until all are read.
    for run, mark in removable:
        raw.FPDFPageObj_RemoveMark(run.handle, mark)
    return list(replacements.values())


def with_honest_replacements(glyphs: list[Glyph], replacements: list[Replacement]) -> list[Glyph]:
    """Uses each replacement that only spells out a ligature, corrects the case, or orders a syllable."""
    glyphs_by_run: dict[Run, list[Glyph]] = defaultdict(list)
    for glyph in glyphs:
        glyphs_by_run[glyph.run].append(glyph)

    absorbed: set[Glyph] = set()
    for replacement in replacements:
        drawn = [glyph for run in replacement.runs for glyph in glyphs_by_run[run]]
        if not replacement.is_removed:
            for glyph in drawn:
                glyph.text = UNKNOWN
                glyph.sound = False
        elif _spells_ligature(replacement.text, drawn):
            drawn[0].text = unicodedata.normalize("NFKC", replacement.text)
            drawn[0].sound = True
        elif _differs_only_in_case(replacement.text, drawn):
            # A font may map the glyph of a capital to its small letter, if the text was typed so.
            for glyph, letter in zip(drawn, "".join(replacement.text.split()), strict=True):
                glyph.text = letter
        elif _orders_syllable(replacement.text, drawn):
            syllable, *others = drawn
            for glyph in others:
                syllable.absorb(glyph, replacement.text)
                syllable.start = min(syllable.start, glyph.start)
                syllable.end = max(syllable.end, glyph.end)
            syllable.in_logical_order = True
            absorbed.update(others)
    return [glyph for glyph in glyphs if glyph not in absorbed]


def _spells_ligature(text: str, drawn: list[Glyph]) -> bool:
    letters = unicodedata.normalize("NFKC", text)
    if len(drawn) != 1 or len(letters) < 2 or not _LIGATURE.fullmatch(letters):
        return False
    return drawn[0].text == UNKNOWN or drawn[0].text in letters


def _differs_only_in_case(text: str, drawn: list[Glyph]) -> bool:
    return [letter.lower() for letter in "".join(text.split())] == [glyph.text.lower() for glyph in drawn]


def _orders_syllable(text: str, drawn: list[Glyph]) -> bool:
    if not 1 < len(drawn) <= _MAX_SYLLABLE_GLYPHS or is_right_to_left(text) or not any(map(is_mark, text)):
        return False
    own_text = "".join(glyph.text for glyph in drawn)
    return sorted(unicodedata.normalize("NFD", text)) == sorted(unicodedata.normalize("NFD", own_text))


def _text_of(mark: Any) -> str:
    length = ctypes.c_ulong()
    raw.FPDFPageObjMark_GetParamBlobValue(mark, _KEY, None, 0, length)
    buffer = (ctypes.c_ubyte * length.value)()
    raw.FPDFPageObjMark_GetParamBlobValue(mark, _KEY, buffer, len(buffer), length)
    encoded = bytes(buffer)
    encoding = "utf-16" if encoded.startswith((codecs.BOM_UTF16_BE, codecs.BOM_UTF16_LE)) else "utf-8-sig"
    return encoded.decode(encoding, "replace")


def _is_layer(mark: Any) -> bool:
    name = (raw.FPDF_WCHAR * (_MAX_MARK_NAME_BYTES // 2))()
    raw.FPDFPageObjMark_GetName(mark, name, _MAX_MARK_NAME_BYTES, ctypes.c_ulong())
    return bytes(name).decode("utf-16-le", "replace").rstrip("\0") == "OC"
