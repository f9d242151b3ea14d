"""Writes a PDF's words as plain lines, in which each label has its value beside it."""

import itertools
from collections.abc import Sequence

from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.documents.sources.printed import Shift, Word

_MAX_LABEL_WORDS = 4
_MAX_LABELS = 30  # A column of values is looked for beside this many lines that were drawn before it.


def printed_text(page: Page) -> str:
    """Gives a PDF's whole, sound words on their lines, with a tab where they stand far apart."""
    text = ""
    previous: Word | None = None
    for words in _between_spaces(_with_values_after_labels(page.words)):
        # A part of a word could pass for a value, so all of it must be sound.
        if not all(word.sound for word in words):
            continue
        if previous:
            text += _separator(previous, words[0])
        for word in words[:-1]:
            text += word.text.removesuffix("-") if word.hyphenated else word.text
        text += words[-1].text
        previous = words[-1]
    return text


def _between_spaces(words: Sequence[Word]) -> list[list[Word]]:
    """Groups the words that are attached to each other, and the halves of one that a line's end breaks."""
    groups: list[list[Word]] = []
    for word in words:
        is_mark = word.shift is not Shift.NONE
        follows_mark = bool(groups) and groups[-1][-1].shift is not Shift.NONE
        # A footnote's mark stays apart, or it would become a digit of the amount before it.
        is_attached = word.attached and not is_mark and not follows_mark
        is_second_half = (
            bool(groups) and groups[-1][-1].hyphenated and not _are_in_one_row(groups[-1][-1], word)
        )
        if groups and (is_attached or is_second_half):
            groups[-1].append(word)
        else:
            groups.append([word])
    return groups


def _separator(before: Word, after: Word) -> str:
    if before.line == after.line:
        return " "
    return "\t" if _are_in_one_row(before, after) else "\n"


def _are_in_one_row(word: Word, other: Word) -> bool:
    return min(word.box[3], other.box[3]) > max(word.box[1], other.box[1])


def _with_values_after_labels(words: Sequence[Word]) -> list[Word]:
    """Moves each value behind its label, where the PDF draws a column of labels before their values."""
    rows: list[list[Word]] = []
    for _, group in itertools.groupby(words, key=lambda word: word.line):
        line = list(group)
        has_digit = any(character.isdigit() for word in line for character in word.text)
        labels = [row for row in rows[-_MAX_LABELS:] if _is_label_of(row, line[0])]
        if has_digit and labels:
            max(labels, key=lambda row: row[-1].box[2]).extend(line)
        else:
            rows.append(line)
    return [word for row in rows for word in row]


def _is_label_of(row: Sequence[Word], value: Word) -> bool:
    is_before = row[-1].box[2] <= value.box[0] and _are_in_one_row(row[-1], value)
    return is_before and len(row) <= _MAX_LABEL_WORDS
