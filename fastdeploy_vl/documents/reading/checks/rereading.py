"""Reads uncovered ink from crops, and puts what proves sound in its place."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from fastdeploy_vl.core.elements import (
    FORMULA,
    MARGINS,
    PICTURE,
    TABLE,
    TEXT,
    Box,
    Element,
    area,
    expand,
    intersection,
)
from fastdeploy_vl.documents.backends.asking import RegionReading
from fastdeploy_vl.documents.reading.checks import layout
from fastdeploy_vl.documents.reading.checks.alignment import Alignment, latin_width, plain_letters, repeats
from fastdeploy_vl.documents.reading.checks.corrections import GRIDS, drawn_text
from fastdeploy_vl.documents.reading.checks.draft import Draft
from fastdeploy_vl.documents.reading.checks.ink import extent, long_lines
from fastdeploy_vl.documents.reading.checks.mending import UNSURE, crop_of, table_again
from fastdeploy_vl.documents.reading.checks.uncovered import (
    LEAST_EXTENT,
    Block,
    margin_of,
    may_hide_text,
    uncovered,
)
from fastdeploy_vl.documents.records import Cause, Check
from fastdeploy_vl.models.recipe import Question, Region

_MOST_LETTERS = 3.2  # in a length of line that equals its height


def read_uncovered_ink(draft: Draft) -> Draft:
    """Reads again what no element covers, and notes the text that stays unread."""
    unread = _Rereading(draft).run()
    draft.unread = [
        block.box
        for block in unread
        if (block.has_words or extent(block.lines) >= 2 * LEAST_EXTENT) and not margin_of(draft, block)
    ]
    return draft


class _Rereading:
    """Elements in doubt are set aside, so that their ink is read again too."""

    def __init__(self, draft: Draft) -> None:
        self._draft, self._first = draft, draft.elements
        self._doubted = [
            each for each in draft.elements if each.doubt and each.box and len(draft.lines_in(each.box))
        ]
        self._settled: list[Box] = []
        self._asked: list[tuple[Region, str]] = []
        draft.elements = [each for each in draft.elements if each not in self._doubted]

    def run(self) -> list[Block]:
        """Returns what stays unread."""
        draft = self._draft
        for table in [each for each in self._doubted if each.category == TABLE]:
            if better := table_again(draft, table, table.doubt):
                self._doubted.remove(table)
                draft.insert([better])
                draft.checks[-1] = replace(draft.checks[-1], after=better.text)
        most_area = 0.55 * area(layout.bounds(draft.ink.lines)) if len(draft.ink.lines) else 0
        for last in (False, True):  # the last crops are smaller
            blocks = [block for block in self._uncovered(most_area) if not self._take_margin(block)]
            self._read(blocks, last)
            most_area = max(0.6 * max((area(block.box) for block in blocks), default=0), most_area / 6)
        unread = [block for block in self._uncovered(math.inf) if not self._take_drawn(block)]
        for element in self._doubted:
            self._restore(element, unread)
        if draft.page.words and any(each not in self._first for each in draft.elements):
            places = [[token.word for token in each.agreed] for each in draft.aligned().each]
            draft.elements = layout.in_drawn_order(draft.elements, places)
        return unread

    def _uncovered(self, most_area: float) -> list[Block]:
        return uncovered(
            self._draft, self._settled, [each.box for each in self._doubted if each.box], most_area
        )

    def _read(self, blocks: Sequence[Block], last: bool) -> None:
        """The largest ones, if the budget does not allow for all."""
        draft, chosen = self._draft, list[tuple[Block, Question]]()
        for block in sorted(blocks, key=lambda block: -extent(block.lines))[: draft.budget]:
            lettering = block.in_picture and len(long_lines(block.lines, 15)) < 3
            crop = crop_of(block.box, block.lines)._replace(last=last, lettering=lettering)
            question = draft.recipe.second_question(draft.page, crop)
            if (question.region, question.prompt) not in self._asked:
                self._asked.append((question.region, question.prompt))
                chosen.append((block, question))
        chosen.sort(key=lambda pair: pair[0].box[1])
        for (block, _), read in zip(chosen, draft.read_again([pair[1] for pair in chosen]), strict=False):
            new = self._sound_elements(block, read)
            found = "\n".join(each.text for each in new)
            draft.checks.append(Check("second reading", block.box, "no element covers this ink", found))
            draft.insert(new)

    def _sound_elements(self, block: Block, read: RegionReading) -> list[Element]:
        draft, new = self._draft, list[Element]()
        near = expand(block.box, 60)
        known = "".join(
            plain_letters(each)
            for each in draft.elements
            if each in self._first and each.box and area(intersection(each.box, near))
        )
        boxed = [replace(each, box=intersection(each.box or block.box, block.box)) for each in read.elements]
        inked = [each for each in boxed if each.box and area(each.box) and not draft.ink.is_bare(each.box)]
        inked = [_without_echo(each, _MOST_LETTERS * extent(block.lines)) for each in inked]
        ran_away = read.unfinished is not None and read.unfinished.cause is Cause.RUNAWAY
        looping = (
            (ran_away and any(each.doubt for each in inked))
            or _looping(inked)
            or any(_looping([each, *inked]) for each in draft.elements if each not in self._first)
        )
        for element in inked:
            box = element.box or block.box
            echoed = any(
                each.text == element.text and area(intersection(each.box or box, box)) > area(box) / 2
                for each in new
            )
            if element.doubt or echoed or not self._suits_its_ink(element, block, looping):
                continue
            self._settled.append(box if len(read.elements) > 1 else block.box)
            # Else a box of the first reading is off, and its text was there all along.
            if not repeats(plain_letters(element), known):
                # A crop's edges are not the page's margins.
                margin = margin_of(draft, block, suspected=element.category in MARGINS)
                category = margin or (TEXT if element.category in MARGINS else element.category)
                new.append(replace(element, category=category))
        pictures = [each.box for each in new if each.box and each.category == PICTURE]
        return [
            each
            for each in new
            if not (each.text and each.box and layout.centred_in([each.box], pictures).any())
        ]

    def _suits_its_ink(self, element: Element, block: Block, looping: bool) -> bool:
        """A model invents more for a crop than for a page."""
        draft, box = self._draft, element.box or block.box
        if element.category == PICTURE:
            return not (block.in_picture or may_hide_text(draft, element) or len(long_lines(block.lines)))
        if element.category == FORMULA:
            return not block.in_picture
        alignment = Alignment([element], draft.words_in(box))
        [aligned], lines = alignment.each, block.lines[layout.covered(block.lines, [box])]
        if len(aligned.agreed) > 2 * aligned.surplus:
            return True
        may_describe = alignment.words and not draft.recipe.has_layout  # as a chat model does
        if looping or may_describe or draft.aligned().trusts(alignment.words):
            return False
        long = long_lines(lines, 3)
        least = (draft.least_density(element) if len(long) >= 3 else 0.4) * extent(long) - 2
        fits = least <= latin_width(element) <= _MOST_LETTERS * extent(lines) + 10
        return fits and not (block.in_picture and (element.confidence or 1) < UNSURE)

    def _take_margin(self, block: Block) -> bool:
        """Such a part is not worth a request, if the PDF has its words or it is as short as a page number."""
        if margin_of(self._draft, block) and (
            self._take_drawn(block) or extent(block.lines) < 3 * LEAST_EXTENT
        ):
            self._settled.append(block.box)
        return block.box in self._settled

    def _take_drawn(self, block: Block) -> bool:
        """Makes an element of the PDF's words there, if the model has vouched for the PDF."""
        draft = self._draft
        words = [
            word for word in draft.words_in(block.box) if layout.centred_in([word.box], block.lines).any()
        ]
        grids = [each.box for each in self._doubted if each.box and each.category in GRIDS]
        if (
            not (block.has_words and draft.aligned().trusts(words))
            or layout.covered(block.lines, grids).any()
        ):
            return False
        element = Element(margin_of(draft, block) or TEXT, drawn_text(words, TEXT), block.box)
        draft.insert([element])
        draft.checks.append(Check("text layer", block.box, "", element.text))
        return True

    def _restore(self, doubted: Element, unread: Sequence[Block]) -> None:
        """It goes only if its ink or its text has been read again. Else it stays, without what repeats it."""
        draft, letters = self._draft, plain_letters(doubted)
        again = "".join(plain_letters(each) for each in draft.elements if each not in self._first)
        lacks_ink = any(area(intersection(block.box, doubted.box or block.box)) for block in unread)
        if not lacks_ink or (
            len(letters) > 100 and repeats(letters, again) and repeats(letters[-300:], again)
        ):
            draft.checks.append(Check("dropped", doubted.box, doubted.text, ""))
            return
        kept = [
            each
            for each in draft.elements
            if each in self._first or not repeats(plain_letters(each), letters)
        ]
        whole_page = doubted.box == draft.page.box
        draft.elements = [doubted, *kept] if whole_page else layout.inserted(kept, [doubted])


def _looping(elements: Sequence[Element]) -> bool:
    """Whether a reply has lost its way: then its other elements are often wrong too."""
    phrases = [letters for each in elements if len(letters := plain_letters(each)) > 30]
    return len(set(phrases)) < len(phrases)


def _without_echo(element: Element, most_letters: float) -> Element:
    """A model may read a short crop over and over. The first time is whole, however the reply ends."""
    if element.category in GRIDS or len(plain_letters(element)) <= most_letters:
        return element
    echo = re.match(r"(.{8,400}?)\s+\1", element.text, re.IGNORECASE | re.DOTALL)
    return replace(element, text=echo[1], doubt="") if echo else element
