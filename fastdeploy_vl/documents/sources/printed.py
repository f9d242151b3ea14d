"""The record of what a PDF page visibly prints. Every length is in the pixels of the rendered page."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from fastdeploy_vl.core.elements import Box, Size, turned_box


class Shift(Enum):
    """A word's position against its line's baseline."""

    NONE = auto()
    RAISED = auto()  # An exponent or a footnote mark.
    LOWERED = auto()  # An index.


@dataclass(frozen=True)
class Word:
    """A run of characters on one line, without a space.

    A word also ends at a wide gap, at an upright rule, and where its shift, link, strike or pitch changes.
    """

    text: str  # It is in reading order, with accents composed and ligatures expanded.
    box: Box  # This is the box of its ink.
    font: str = ""
    size: float = 0  # This is the type's size, the height of an em.
    # Words of one printed line share this number. A line ends at a gap of several spaces, as between columns.
    line: int = 0
    turn: int = 0  # The page must turn clockwise by this many degrees for the word to be upright.
    shift: Shift = Shift.NONE
    attached: bool = False  # No space stands between it and the word before it on its line.
    hyphenated: bool = (
        False  # It ends its line with a hyphen after a letter. The text has that hyphen as "-".
    )
    bold: bool = False
    italic: bool = False
    fixed_pitch: bool = False
    struck: bool = False
    link: str = ""  # This is the address of a link to something outside the file.
    # The characters of a word that is not sound cannot be believed. An unknown one is U+FFFD.
    sound: bool = True


@dataclass(frozen=True)
class Checkbox:
    """A small square that is drawn with lines or is a form's field. One from a font is a word, such as ☒."""

    box: Box
    ticked: bool


@dataclass(frozen=True)
class Bookmark:
    """An entry of the PDF's outline."""

    title: str
    depth: int  # The outermost entries have depth 0.


@dataclass(frozen=True)
class Printed:
    """All that a PDF page visibly prints, apart from its pixels. An image or a scan has an empty record."""

    # Lines are in the order in which the PDF draws them, and a line's words are together, in reading order.
    words: Sequence[Word] = ()
    # These are no part of the text: a watermark's words, and the line numbers in a margin.
    overlays: Sequence[Word] = ()
    rules: Sequence[Box] = ()  # These are level and upright lines, each as a thin box.
    shades: Sequence[Box] = ()  # These are filled rectangles, as behind a table's cells.
    pictures: Sequence[Box] = ()  # These are the embedded images.
    checkboxes: Sequence[Checkbox] = ()
    bookmarks: Sequence[Bookmark] = ()  # These lead to this page.
    pixels_per_point: float = 1

    def turned(self, page_size: Size, degrees: int) -> "Printed":
        """Gives the record of the page after a clockwise turn by a multiple of 90 degrees."""

        def turn(box: Box) -> Box:
            return turned_box(box, page_size, degrees)

        def turn_word(word: Word) -> Word:
            return replace(word, box=turn(word.box), turn=(word.turn - degrees) % 360)

        return replace(
            self,
            words=[turn_word(word) for word in self.words],
            overlays=[turn_word(word) for word in self.overlays],
            rules=[turn(box) for box in self.rules],
            shades=[turn(box) for box in self.shades],
            pictures=[turn(box) for box in self.pictures],
            checkboxes=[replace(checkbox, box=turn(checkbox.box)) for checkbox in self.checkboxes],
        )


def whole_words(words: Iterable[Word]) -> list[str]:
    """Gives the texts between spaces of the sound words. A word that is broken over two lines is whole."""
    texts: list[str] = []
    is_broken = False
    for word in words:
        if not word.sound:
            is_broken = False
            continue
        text = word.text.removesuffix("-") if word.hyphenated else word.text
        if texts and (word.attached or is_broken):
            texts[-1] += text
        else:
            texts.append(text)
        is_broken = word.hyphenated
    return texts
