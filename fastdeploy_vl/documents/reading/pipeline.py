"""From a page to its reading, the same way for every family and backend."""

from collections import Counter
from dataclasses import replace

import numpy as np

from fastdeploy_vl.core.elements import Box
from fastdeploy_vl.documents.backends.asking import Asker, Read
from fastdeploy_vl.documents.reading.checks.checking import finished, judge
from fastdeploy_vl.documents.reading.checks.draft import Draft
from fastdeploy_vl.documents.reading.checks.ink import Ink
from fastdeploy_vl.documents.records import Reading
from fastdeploy_vl.documents.sources.page import Page

_TALL, _PIECE = 2.5, 1.4  # a page's height in its widths, and that of the pieces which it is then cut into
_LEAST_PIECE = 1400  # pixels
_POOR = 0.5  # a reading's quality below which another turn of the page is tried


def read_page(page: Page, asker: Asker, *, check: bool) -> Reading:
    if page.given:
        return Reading(page.image.size, page.given, list(page.problems))
    if not check:
        reads = _first_reading(page, asker)
        problems = [problem for read in reads for problem in (read.problem, *read.flaws) if problem]
        return Reading(
            page.image.size, [each for read in reads for each in read.elements], [*page.problems, *problems]
        )
    ink = Ink(page.image)
    if not page.words and ink.is_blank:
        return Reading(page.image.size, problems=list(page.problems))
    tried = []
    for turn in _likely_turns(page, ink):
        turned = page.turned(turn)
        draft = Draft(turned, Ink(turned.image) if turn else ink, asker, _first_reading(turned, asker))
        tried.append((judge(draft), turn, draft))
        if tried[-1][0] >= _POOR:
            break
    _, turn, draft = max(tried, key=lambda attempt: attempt[0] + 0.1 * (attempt is tried[0]))
    return replace(finished(draft), rotation=turn)


def _likely_turns(page: Page, ink: Ink) -> list[int]:
    """A PDF's words say which way is up, unless they are few beside the ink, as a stamp on a scan is."""
    if len(page.words) < max(len(ink.lines), 5) / 2:
        return ink.likely_turns()
    turn, count = Counter(word.turn for word in page.words).most_common(1)[0]
    return [turn if count > 0.7 * len(page.words) else 0]


def _first_reading(page: Page, asker: Asker) -> list[Read]:
    return asker.read(
        [question for box in _pieces(page) for question in asker.recipe.questions(page, box)], page
    )


def _pieces(page: Page) -> list[Box]:
    """A model would shrink a very tall page until nothing can be read. It is cut at its calmest rows."""
    (width, height), cuts = page.image.size, [0]
    piece = max(round(_PIECE * width), _LEAST_PIECE)
    while height > _TALL * width and height - cuts[-1] > 1.3 * piece:
        first = cuts[-1] + piece * 2 // 3
        rows = np.asarray(page.image.crop((0, first, width, cuts[-1] + piece)).convert("L")).astype(np.int16)
        unrest = np.convolve(np.abs(np.diff(rows, axis=1)).sum(1), np.bartlett(33)[1:-1] ** 4, "valid")
        cuts.append(first + 15 + int(unrest.argmin()))
    return [(0, top, width, bottom) for top, bottom in zip(cuts, [*cuts[1:], height], strict=True)]
