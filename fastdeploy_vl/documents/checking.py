"""Checks a page's first reading against its ink and its PDF words, and reads again what is missing."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from rapidfuzz import fuzz

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.elements import (
    FOOTER,
    FORMULA,
    HEADER,
    MARGINS,
    PICTURE,
    TABLE,
    TEXT,
    Box,
    Element,
    area,
    around,
    common,
    grown,
)
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.validation import brief
from fastdeploy_vl.documents import layout
from fastdeploy_vl.documents.alignment import Aligned, Alignment, Difference, Token, plain_letters
from fastdeploy_vl.documents.asking import Asker, Read
from fastdeploy_vl.documents.corrections import GRIDS, are_whole_words, corrected, drawn_text
from fastdeploy_vl.documents.ink import Ink, extent, long_lines
from fastdeploy_vl.documents.page import Page
from fastdeploy_vl.documents.reading import Check, Reading

MOST_SECOND_READINGS = 16  # for a page
_ROUNDS = 2  # the second takes smaller crops
_LEAST_EXTENT = 3  # of uncovered ink that is read again: about six letters
_UNSURE = 0.6  # a confidence
_FEW_WORDS = 3  # that are taken from the PDF without asking the model again
_MARGIN = 0.09  # of the page's side
_THIN = "it has far less text than ink"


class _Block(NamedTuple):
    """Lines that no element accounts for."""

    lines: Array
    box: Box  # with a margin


class Checker:
    def __init__(self, page: Page, ink: Ink, asker: Asker, reads: Sequence[Read]) -> None:
        self._page, self._ink, self._asker, self._recipe, self._reads = page, ink, asker, asker.recipe, reads
        self._elements = [each for read in reads for each in read.elements]
        self._checks, self._budget, self._interruption = list[Check](), MOST_SECOND_READINGS, ""
        self._settled: list[Box] = []  # where ink has been accounted for without a new element
        self._broken: list[Element] = []  # set aside while their ink is read again
        self._added = False
        if self._recipe.boxes_in_pixels and len(reads) == 1:
            self._elements, scale = layout.fitted_to_ink(self._elements, ink.lines, page.box)
            self._checks += [Check("boxes scaled", None, "", str(scale))] * (scale != 1)
        self._elements = [
            replace(each, doubt=each.doubt or _THIN * self._is_thin(each)) for each in self._elements
        ]

    def quality(self) -> float:
        """From 0 to 1: the share of the lines that sound elements cover, times their confidence."""
        sound = [each for each in self._elements if each.text and not each.doubt]
        covered = layout.covered(self._ink.lines, [each.box or self._page.box for each in sound])
        known = [each.confidence for each in sound if each.confidence is not None]
        return (
            extent(self._ink.lines[covered])
            / max(extent(self._ink.lines), 1)
            * statistics.fmean(known or [1])
        )

    def finished(self) -> Reading:
        unread: list[_Block] = []
        if self._recipe.transcribes or self._looks_like_a_transcription():
            self._drop_invented()
            unread = self._read_uncovered()
            self._add_pictures()
            self._mend_from_words()
        self._elements = [replace(each, doubt=each.doubt or self._unsure(each)) for each in self._elements]
        return Reading(
            self._page.image.size,
            self._elements,
            self._problems(unread),
            self._checks,
            interrupted=bool(self._interruption),
        )

    def _aligned(self) -> Alignment:
        return Alignment(self._elements, self._page.words)

    def _looks_like_a_transcription(self) -> bool:
        each = self._aligned().each
        return sum(len(aligned.agreed) for aligned in each) > 5 + 4 * sum(aligned.surplus for aligned in each)

    def _is_thin(self, element: Element) -> bool:
        """On a scan. A PDF's words tell more exactly."""
        if not element.box or element.category in (PICTURE, FORMULA) or not self._recipe.transcribes:
            return False
        lines = long_lines(self._ink.lines[layout.covered(self._ink.lines, [element.box])], 3)
        if len(lines) < (4 if self._recipe.has_layout else 8) or any(
            area(common(word.box, element.box)) for word in self._page.words
        ):
            return False
        beside = [
            each
            for each in self._elements
            if each.box and area(common(each.box, element.box)) > 0.5 * area(each.box)
        ]
        return sum(len(plain_letters(each)) for each in beside) < 0.4 * extent(lines) - 20

    def _drop_invented(self) -> None:
        """Text with nothing under it, unless the PDF has it in another place."""
        drawn = "".join(
            character for word in self._page.words for character in word.text if character.isalnum()
        ).lower()
        for element in self._elements[:]:
            if element.box and self._recipe.has_layout and self._ink.is_bare(grown(element.box, 4)):
                if element.text and not _repeats(plain_letters(element), drawn):
                    self._elements.remove(element)
                    self._checks.append(Check("dropped", element.box, element.text, ""))

    def _read_uncovered(self) -> list[_Block]:
        """Returns what stays unread."""
        self._broken = [
            each for each in self._elements if each.doubt and each.box and self._has_lines(each.box)
        ]
        first, self._elements = self._elements, [each for each in self._elements if each not in self._broken]
        for table in [each for each in self._broken if each.category == TABLE]:
            if better := self._table_again(table, table.doubt):
                self._broken.remove(table)
                self._elements = layout.inserted(self._elements, [better])
                self._checks[-1] = replace(self._checks[-1], after=better.text)
        most_area = area(layout.bounds(self._ink.lines)) * 0.55 if len(self._ink.lines) else 0
        tried = set[Box]()
        for _ in range(_ROUNDS):
            blocks = [
                block
                for block in self._uncovered(most_area)
                if block.box not in tried and not self._take_margin(block)
            ]
            blocks = sorted(blocks, key=lambda block: -extent(block.lines))[: self._budget]
            blocks.sort(key=lambda block: block.box[1])
            for block, read in zip(
                blocks,
                self._again([(b.box, TEXT, layout.line_height(b.lines)) for b in blocks]),
                strict=False,
            ):
                self._take(block, read)
            tried |= {block.box for block in blocks}
            most_area = 0.6 * max((area(block.box) for block in blocks), default=0)
        unread = [block for block in self._uncovered(np.inf) if not self._take_drawn(block)]
        for broken in self._broken:
            self._restore(broken, first, unread)
        if self._added and self._page.words:
            self._elements = layout.in_drawn_order(
                self._elements, [[t.word for t in each.agreed] for each in self._aligned().each]
            )
        return unread

    def _has_lines(self, box: Box) -> bool:
        return bool(layout.covered(self._ink.lines, [box]).any())

    def _uncovered(self, most_area: float) -> list[_Block]:
        if any(each.text and not each.box for each in self._elements):  # it could be anywhere
            return []
        boxes = [each.box for each in self._elements if each.box and not self._may_hide_text(each)]
        lines, words = self._ink.lines, self._page.words
        lines = lines[~layout.covered(lines, [*boxes, *self._settled])]
        drawn = self._word_boxes(self._unplaced())
        drawn = drawn[~layout.covered(drawn, self._settled)]
        # A line whose words are all in the reply lies beside a box that is a little off.
        has_words, lacks_words = (
            _holding(lines, own) for own in (np.array([word.box for word in words]).reshape(-1, 4), drawn)
        )
        lines = lines[
            ~has_words | lacks_words | layout.covered(lines, [each.box for each in self._broken if each.box])
        ]
        lines = np.concatenate([lines, drawn[~_holding(drawn, lines, reverse=True)]])
        groups = [
            group
            for group in layout.blocks(lines, boxes, most_area)
            if extent(group) >= _LEAST_EXTENT or _holding(group, drawn).any()
        ]
        return [
            _Block(
                group, common(grown(layout.bounds(group), 0.3 * layout.line_height(group)), self._page.box)
            )
            for group in groups
        ]

    def _unplaced(self) -> list[Token]:
        return Alignment(
            [each for each in self._elements if not self._may_hide_text(each)], self._page.words
        ).unplaced

    def _word_boxes(self, tokens: Sequence[Token]) -> Array:
        return np.array(
            [self._page.words[index].box for index in dict.fromkeys(token.word for token in tokens)], int
        ).reshape(-1, 4)

    def _may_hide_text(self, element: Element) -> bool:
        """A picture's labels belong to it, unless it is most of the page or mostly prose."""
        if element.category != PICTURE or not element.box:
            return False
        prose = long_lines(self._ink.lines[layout.covered(self._ink.lines, [element.box])], 15)
        filled = (prose[:, 2:] - prose[:, :2]).prod(1).sum() > 0.25 * area(element.box)
        return area(element.box) > 0.75 * area(self._page.box) or bool(len(prose) >= 4 and filled)

    def _again(self, parts: Sequence[tuple[Box, str, float]]) -> list[Read]:
        """Each part is a box, a category and a line's height. Fewer come back if the budget or the model fails."""
        parts = parts[: 0 if self._interruption else self._budget]
        self._budget -= len(parts)
        try:
            return self._asker.read(
                [self._recipe.second_question(self._page, *part) for part in parts], self._page.box
            )
        except FastDeployVLError as error:
            self._interruption = f"a second reading failed: {error}"
            return []

    def _take(self, block: _Block, read: Read) -> None:
        known = "".join(
            plain_letters(each)
            for each in self._elements
            if each.box and area(common(grown(each.box, 60), block.box))
        )
        in_picture = any(
            each.category == PICTURE and each.box and area(common(each.box, block.box)) > area(block.box) / 2
            for each in self._elements
        )
        margin, new = self._margin_of(block), []
        for element in read.elements:
            box, letters = common(element.box or block.box, block.box), plain_letters(element)
            if (
                element.doubt
                or not area(box)
                or self._ink.is_bare(box)
                or self._is_thin_crop(element, box, block)
            ):
                continue
            if element.category == PICTURE and (
                in_picture or self._may_hide_text(element) or len(long_lines(block.lines))
            ):
                continue
            self._settled.append(block.box if len(read.elements) == 1 else box)
            if _repeats(letters, known) or (in_picture and (element.confidence or 1) < _UNSURE):
                continue
            # A crop's edges are not the page's margins.
            category = margin or (TEXT if element.category in MARGINS else element.category)
            new.append(replace(element, box=box, category=category))
        self._checks.append(
            Check(
                "second reading",
                block.box,
                "no element covers this ink",
                "\n".join(each.text for each in new),
            )
        )
        if new:
            self._elements, self._added = layout.inserted(self._elements, new), True

    def _is_thin_crop(self, element: Element, box: Box, block: _Block) -> bool:
        lines = long_lines(block.lines[layout.covered(block.lines, [box])])
        return (
            element.category not in (PICTURE, FORMULA)
            and len(plain_letters(element)) < 0.3 * extent(lines) - 5
        )

    def _margin_of(self, block: _Block) -> str | None:
        """Small type at the page's edge, and apart from all other text, is a header or a footer."""
        (width, height), (left, top, right, bottom) = self._page.image.size, block.box
        body = [
            each.box for each in self._elements if each.box and each.text and each.category not in MARGINS
        ]
        if not (body and len(self._ink.lines) and self._recipe.has_layout):
            return None
        usual, own, text = layout.line_height(self._ink.lines), layout.line_height(block.lines), around(body)
        if (
            bottom < text[1] - usual / 2
            and top < _MARGIN * height
            and own <= 1.3 * usual
            and bottom - top < 3 * own
        ):
            return HEADER
        if (
            top > text[3] + usual / 2
            and bottom > (1 - _MARGIN) * height
            and own <= 1.3 * usual
            and bottom - top < 3 * own
        ):
            return FOOTER
        aside = right < min(text[0], _MARGIN * width) or left > max(text[2], (1 - _MARGIN) * width)
        return HEADER if aside else None

    def _take_margin(self, block: _Block) -> bool:
        """Such a part is not worth a request, if the PDF has its words or it is as short as a page number."""
        if not self._margin_of(block):
            return False
        self._settled += [block.box] * (self._take_drawn(block) or extent(block.lines) < 3 * _LEAST_EXTENT)
        return block.box in self._settled

    def _take_drawn(self, block: _Block) -> bool:
        """Makes an element of the PDF's words there, if the model has vouched for the PDF."""
        words = self._page.words
        tokens = [token for token in self._unplaced() if area(common(words[token.word].box, block.box))]
        if (
            not tokens
            or not self._aligned().confirmed
            or any(
                each.box and area(common(each.box, block.box))
                for each in self._broken
                if each.category in GRIDS
            )
        ):
            return False
        element = Element(self._margin_of(block) or TEXT, drawn_text(tokens, words, TEXT), block.box)
        self._elements, self._added = (
            layout.inserted(self._elements, [element]),
            self._added or element.category == TEXT,
        )
        self._checks.append(Check("text layer", block.box, "", element.text))
        return True

    def _restore(self, broken: Element, first: Sequence[Element], unread: Sequence[_Block]) -> None:
        """It goes only if all of its ink has been read again. Else it stays, without what repeats it."""
        assert broken.box
        if not any(area(common(block.box, broken.box)) for block in unread):
            self._checks.append(Check("dropped", broken.box, broken.text, ""))
            return
        letters = plain_letters(broken)
        kept = [
            each for each in self._elements if each in first or not _repeats(plain_letters(each), letters)
        ]
        self._elements = (
            layout.inserted(kept, [broken])
            if self._recipe.has_layout or len(self._reads) > 1
            else [broken, *kept]
        )

    def _table_again(self, table: Element, reason: str) -> Element | None:
        assert table.box
        lines = self._ink.lines[layout.covered(self._ink.lines, [table.box])]
        height = layout.line_height(lines) if len(lines) else 20
        for read in self._again(
            [(box := common(grown(table.box, height / 2), self._page.box), TABLE, 0.7 * height)]
        ):
            self._checks.append(Check("second reading", box, reason, ""))
            if (
                not read.problem
                and len(tables := [each for each in read.elements if each.category == TABLE]) == 1
            ):
                return replace(tables[0], box=table.box)
        return None

    def _add_pictures(self) -> None:
        for left, top, right, bottom in self._ink.shapes.tolist() if self._recipe.has_layout else ():
            box = left, top, right, bottom
            if area(box) < area(self._page.box) / 2 and not any(
                area(common(box, each.box or box)) for each in self._elements
            ):
                self._elements = layout.inserted(self._elements, [Element(PICTURE, "", box)])

    def _mend_from_words(self) -> None:
        """Reads again where an element lacks more than a few of the PDF's words, and then corrects it."""
        if not self._page.words:
            return
        for index, aligned in enumerate(self._aligned().each):
            if self._elements[index].category == TABLE and aligned.lack and not self._elements[index].doubt:
                self._mend_table(index, aligned)
        alignment = self._aligned()
        for index, (element, aligned) in enumerate(zip(self._elements, alignment.each, strict=True)):
            gaps = (
                []
                if element.category in GRIDS
                else [gap for gap in aligned.lacking if sum(len(token.key) for token in gap.drawn) > 1]
            )
            fillings = [(gap, text) for gap in gaps if (text := self._filling(gap, element, alignment))]
            self._elements[index], checks = corrected(element, aligned, self._page.words, fillings)
            self._checks += checks
        for index, aligned in enumerate(self._aligned().each):
            element, words = self._elements[index], self._page.words
            lacking = [
                token
                for gap in aligned.lacking
                for token in gap.drawn
                if len(token.key) > 1 or element.category in GRIDS
            ]
            if len(lacking) > (0 if element.category in GRIDS else 1) and not element.doubt:
                self._elements[index] = replace(
                    element, doubt=f"it lacks the PDF's words {brief(drawn_text(lacking[:8], words, TEXT))}"
                )

    def _mend_table(self, index: int, aligned: Aligned) -> None:
        if other := self._table_again(self._elements[index], "it lacks words of the PDF"):
            rival = Alignment(
                [*self._elements[:index], other, *self._elements[index + 1 :]], self._page.words
            ).each[index]
            if rival.lack + rival.surplus < aligned.lack + aligned.surplus:
                self._elements[index], self._checks[-1] = other, replace(self._checks[-1], after=other.text)

    def _filling(self, gap: Difference, element: Element, alignment: Alignment) -> str:
        words = self._page.words
        if gap.read or not are_whole_words(gap.drawn, words):
            return ""
        drawn = drawn_text(gap.drawn, words, element.category)
        if len(gap.drawn) > _FEW_WORDS or not (gap.anchored and alignment.confirmed):
            boxes = self._word_boxes(gap.drawn)
            box = common(
                grown(layout.bounds(boxes), 0.3 * (height := layout.line_height(boxes))), self._page.box
            )
            for read in self._again([(box, TEXT, height)] if len(gap.drawn) > _FEW_WORDS else []):
                text = " ".join(
                    each.text.lstrip("# ") for each in read.elements if each.category not in GRIDS
                )
                again = Alignment(
                    [Element(TEXT, text, self._page.box)],
                    [words[i] for i in dict.fromkeys(t.word for t in gap.drawn)],
                )
                [aligned] = again.each
                good = not (read.problem or aligned.lack or aligned.surplus or again.doubted_fonts)
                text = corrected(Element(TEXT, text, box), aligned, again.words, [])[0].text * good
                self._checks.append(Check("second reading", box, "it lacks words of the PDF", text))
                if text:
                    return text
        return drawn * alignment.confirmed

    def _unsure(self, element: Element) -> str:
        """Unless the PDF's words bear it out."""
        if (element.confidence or 1) >= _UNSURE or not element.text or element.category in MARGINS:
            return ""
        [aligned] = Alignment([element], self._page.words).each
        return "" if len(aligned.agreed) > 4 * aligned.surplus else "the model was unsure of it"

    def _problems(self, unread: Sequence[_Block]) -> list[str]:
        pictures = [each.box for each in self._elements if each.category == PICTURE and each.box]
        # A photograph has patches that look a little like text.
        missed = [
            block.box
            for block in unread
            if (
                len(long_lines(block.lines, 10)) >= 2
                if layout.covered(block.lines, pictures).all()
                else extent(block.lines) >= 2 * _LEAST_EXTENT
                or _holding(block.lines, self._word_boxes(self._unplaced())).any()
            )
        ]
        problems = [*self._page.problems]
        for read in self._reads:
            mended = (
                read.problem
                and not missed
                and any(each in self._broken or each.doubt for each in read.elements[-1:])
                and not any(each.doubt == read.problem for each in self._elements)
            )
            problems += [] if mended else [read.problem, *read.flaws]
        doubts = dict.fromkeys(
            each.doubt for each in self._elements if each.doubt and each.doubt not in problems
        )
        for doubt in doubts:
            numbers = [str(number) for number, each in enumerate(self._elements, 1) if each.doubt == doubt]
            problems.append(f"element {', '.join(numbers)}: {doubt}")
        if missed:
            problems.append(f"text at {', '.join(str(list(box)) for box in missed[:5])} could not be read")
        return list(dict.fromkeys(filter(None, [*problems, self._interruption])))


def _repeats(letters: str, known: str) -> bool:
    return (
        bool(letters)
        and len(letters) <= 1.2 * len(known)
        and fuzz.partial_ratio(letters[:300], known) >= (100 if len(letters) < 20 else 92)
    )


def _holding(outer: Array, inner: Array, *, reverse: bool = False) -> Array:
    """For each outer box, whether it holds the middle of an inner one; or, reversed, whether one holds its own."""
    boxes, points = (inner, outer) if reverse else (outer, inner)
    middles = (points[:, :2] + points[:, 2:]) / 2
    inside = ((boxes[:, None, :2] <= middles) & (middles <= boxes[:, None, 2:])).all(2)
    result: Array = inside.any(0 if reverse else 1)
    return result
