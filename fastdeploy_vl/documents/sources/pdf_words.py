"""Joins a PDF page's characters into words, and keeps the words that a reader can see."""

import unicodedata

from fastdeploy_vl.core.elements import around, size_of
from fastdeploy_vl.documents.sources.pdf_characters import REPLACEMENT_CHARACTER, Character, Space
from fastdeploy_vl.documents.sources.printed import Word

# PDFium's two marks for a hyphen at the end of a line, and the soft hyphen.
_LINE_END_HYPHENS = "\x02\ufffe\xad"
# Characters touch if their gap is under this share of their height. A space is wider.
_MAX_TOUCHING_GAP = 0.15


def visible_words(characters: list[Character]) -> list[Word]:
    """Returns the words whose letters and digits are all visible and known."""
    words = []
    for group in _split_at_spaces(characters):
        spelling = [character for character in group if character.text not in _LINE_END_HYPHENS]
        if not _is_legible(spelling):
            continue
        text = "".join(character.text for character in spelling)
        box = around(character.box for character in _on_first_line(group))
        style = spelling[0].text_object
        words.append(Word(text, box, style.font, turn=style.turn))
    return words


def _split_at_spaces(characters: list[Character]) -> list[list[Character]]:
    """Returns the characters of each word."""
    groups: list[list[Character]] = []
    for character in characters:
        if groups and _continues_word(groups[-1][-1], character):
            groups[-1].append(character)
        else:
            groups.append([character])
    return groups


def _continues_word(previous: Character, character: Character) -> bool:
    if character.space_before is Space.NONE or previous.text in _LINE_END_HYPHENS:
        return True
    # PDFium guesses a space where the baseline shifts, as it does before a superscript.
    return character.space_before is Space.GUESSED and _touch(previous, character)


def _touch(previous: Character, character: Character) -> bool:
    """Tells whether a character begins where the previous one ends, on the same line."""
    _, previous_top, previous_right, previous_bottom = previous.box
    left, top, _, bottom = character.box
    height = max(size_of(previous.box)[1], size_of(character.box)[1])
    on_same_line = top < previous_bottom and previous_top < bottom
    return on_same_line and abs(left - previous_right) < _MAX_TOUCHING_GAP * height


def _is_legible(spelling: list[Character]) -> bool:
    """Tells whether a word shows, and has neither an unknown character nor a hidden letter or digit."""
    for character in spelling:
        # Unicode's categories C* are the control, format, private and unassigned characters.
        if character.text == REPLACEMENT_CHARACTER or unicodedata.category(character.text)[0] == "C":
            return False
        if not character.visible and character.text.isalnum():
            return False
    return any(character.visible for character in spelling)


def _on_first_line(group: list[Character]) -> list[Character]:
    """Returns a word's characters up to the hyphen that breaks it over two lines, or else all of them."""
    for index in range(1, len(group)):
        if group[index].text in _LINE_END_HYPHENS:
            return group[:index]
    return group
