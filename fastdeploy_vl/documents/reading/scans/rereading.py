"""Has the model read crops of the ink that no element covers, and adds the believable results to the page.

Tables in doubt are read first, each as a whole. The uncovered ink is then read in two rounds, the second with
smaller crops. An element in doubt comes back if these readings have not replaced it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import MARGINS, PICTURE, TABLE, TEXT, Element, area, expand, intersection
from fastdeploy_vl.documents.backends.asking import RegionReading
from fastdeploy_vl.documents.reading.draft import Draft
from fastdeploy_vl.documents.reading.ink import geometry
from fastdeploy_vl.documents.reading.ink.crops import crop_of
from fastdeploy_vl.documents.reading.ink.finding import extent, long_lines
from fastdeploy_vl.documents.reading.letters import element_letters, repeats
from fastdeploy_vl.documents.reading.scans.uncovered import (
    MIN_EXTENT,
    PROSE_ASPECT,
    Block,
    margin_of,
    uncovered,
)
from fastdeploy_vl.documents.reading.scans.vetting import believable_elements
from fastdeploy_vl.documents.records import Check
from fastdeploy_vl.models.recipe import Crop, Question, Region

# A crop is at most this share of the page's text, or the model would fail on it as it did on the page.
_FIRST_CROP_SHARE = 0.55
# The last crops are at most this share of the largest one before, but need not be tiny.
_LAST_CROP_SHARE = 0.6
_MIN_LAST_CROP_SHARE = 1 / 6

_MIN_UNREAD_EXTENT = 2 * MIN_EXTENT  # Less ink that stays unread is not worth a flag.
_MAX_PAGE_NUMBER_EXTENT = 3 * MIN_EXTENT  # So little ink in a margin is not worth a request.
_MIN_PROSE_LINES = 3  # A picture with fewer long lines has only lettering.
_NEARBY = 60  # A box of the first reading may be off by this many pixels.
_MIN_LONG_TEXT = 100  # A text with this many letters is known by its start and its end.


def read_uncovered_ink(draft: Draft) -> Draft:
    """Reads again what no element covers, and notes the text that stays unread."""
    if len(draft.ink.lines):
        for block in _Rereading(draft).run():
            if extent(block.lines) >= _MIN_UNREAD_EXTENT and not margin_of(draft, block):
                draft.unread.append(block.box)
    return draft


class _Rereading:
    """The second readings of one page. It sets aside the elements in doubt, so their ink is uncovered too."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._original_elements = draft.elements
        self._doubted = [
            each for each in draft.elements if each.doubt and each.box and len(draft.ink.lines_in(each.box))
        ]
        self._asked: list[tuple[Region, str]] = []
        draft.elements = [each for each in draft.elements if each not in self._doubted]
        doubted_boxes = [each.box or draft.page.box for each in self._doubted]
        draft.read_ink = [box for box in draft.read_ink if box not in doubted_boxes]

    def run(self) -> list[Block]:
        """Makes the second readings, updates the draft, and gives the blocks that stay unread."""
        draft = self._draft
        for table in [each for each in self._doubted if each.category == TABLE]:
            self._read_table(table)

        max_area = _FIRST_CROP_SHARE * area(geometry.bounds(draft.ink.lines))
        if draft.lines:
            max_area = max(max_area, _FIRST_CROP_SHARE * area(draft.page.box))
        blocks = self._read_blocks(max_area, is_last=False)
        largest = max((area(block.box) for block in blocks), default=0)
        self._read_blocks(max(_LAST_CROP_SHARE * largest, _MIN_LAST_CROP_SHARE * max_area), is_last=True)

        unread = uncovered(draft, math.inf)
        for element in self._doubted:
            self._restore(element, unread)
        return unread

    def _read_table(self, table: Element) -> None:
        assert table.box
        draft = self._draft
        line_height = geometry.line_height(draft.ink.lines_in(table.box))
        box = intersection(expand(table.box, line_height / 2), draft.page.box)
        for reading in draft.read_again(
            [draft.recipe.crop_question(draft.page, Crop(box, line_height, TABLE))]
        ):
            tables = [each for each in reading.elements if each.category == TABLE]
            is_usable = len(tables) == 1 and not reading.unfinished
            draft.checks.append(
                Check("second reading", box, table.doubt, tables[0].text if is_usable else "")
            )
            if is_usable:
                self._doubted.remove(table)
                draft.insert([replace(tables[0], box=table.box)])

    def _read_blocks(self, max_area: float, *, is_last: bool) -> list[Block]:
        """Reads the uncovered blocks, or the largest ones if the budget does not allow for all.

        It gives all the blocks that were uncovered before. `is_last` says that no further round follows.
        """
        draft = self._draft
        blocks = [block for block in uncovered(draft, max_area) if not self._is_page_number(block)]
        chosen = []
        for block in sorted(blocks, key=lambda block: -extent(block.lines)):
            question = self._question_about(block, is_last)
            if (question.region, question.prompt) not in self._asked:
                self._asked.append((question.region, question.prompt))
                chosen.append((block, question))

        readings = draft.read_again([question for _, question in chosen])
        answered = [(block, reading) for (block, _), reading in zip(chosen, readings, strict=False)]
        for block, reading in sorted(answered, key=lambda pair: pair[0].box[1]):
            new = self._new_elements(block, reading)
            found = "\n".join(each.text for each in new)
            draft.checks.append(Check("second reading", block.box, "no element covers this ink", found))
            draft.insert(new)
        return blocks

    def _is_page_number(self, block: Block) -> bool:
        return extent(block.lines) < _MAX_PAGE_NUMBER_EXTENT and margin_of(self._draft, block) is not None

    def _question_about(self, block: Block, is_last: bool) -> Question:
        is_lettering = block.in_picture and len(long_lines(block.lines, PROSE_ASPECT)) < _MIN_PROSE_LINES
        crop = crop_of(block.box, block.lines)._replace(last=is_last, lettering=is_lettering)
        return self._draft.recipe.crop_question(self._draft.page, crop)

    def _new_elements(self, block: Block, reading: RegionReading) -> list[Element]:
        """Gives the believable elements of a crop that the page does not have yet."""
        draft = self._draft
        surroundings = expand(block.box, _NEARBY)
        known = "".join(
            element_letters(each)
            for each in draft.elements
            if each in self._original_elements and each.box and area(intersection(each.box, surroundings))
        )
        new = []
        for element in believable_elements(reading, block, draft, self._read_again_so_far()):
            draft.read_ink.append(element.box if element.box and len(reading.elements) > 1 else block.box)
            if not repeats(element_letters(element), known):
                # A crop's edges are not the page's margins.
                is_margin = element.category in MARGINS
                category = margin_of(draft, block, suspected=is_margin) or (
                    TEXT if is_margin else element.category
                )
                new.append(replace(element, category=category))

        # Text within one of the new pictures is left out.
        pictures = [each.box for each in new if each.box and each.category == PICTURE]
        return [
            each
            for each in new
            if not (each.text and each.box and geometry.centred_in([each.box], pictures).any())
        ]

    def _read_again_so_far(self) -> list[Element]:
        return [each for each in self._draft.elements if each not in self._original_elements]

    def _restore(self, doubted: Element, unread: Sequence[Block]) -> None:
        """Puts an element in doubt back, and removes the second readings that only repeat parts of it.

        It is dropped instead if none of its ink is left unread, or if the second readings have its start and
        its end.
        """
        draft = self._draft
        letters = element_letters(doubted)
        again = "".join(map(element_letters, self._read_again_so_far()))
        has_unread_ink = any(area(intersection(block.box, doubted.box or block.box)) for block in unread)
        is_repeated = (
            len(letters) > _MIN_LONG_TEXT and repeats(letters, again) and repeats(letters[::-1], again[::-1])
        )
        if is_repeated or not has_unread_ink:
            draft.checks.append(Check("dropped", doubted.box, doubted.text, ""))
            return

        kept = [
            each
            for each in draft.elements
            if each in self._original_elements or not repeats(element_letters(each), letters)
        ]
        is_whole_page = doubted.box == draft.page.box
        draft.elements = [doubted, *kept] if is_whole_page else geometry.inserted(kept, [doubted])
