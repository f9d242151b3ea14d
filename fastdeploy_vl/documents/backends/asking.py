"""Puts questions to the model, stops replies that run away, and turns answers into elements."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fastdeploy_vl.core.elements import PICTURE, Box, Element, area, intersection
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.documents.backends.interface import Backend, Stream
from fastdeploy_vl.documents.backends.runaways import RepetitionGuard
from fastdeploy_vl.documents.records import Cause, Doubt
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.documents.sources.printed import whole_words
from fastdeploy_vl.documents.threads import map_together
from fastdeploy_vl.models.recipe import Answer, Ending, Question, Recipe

_REGIONS_AT_ONCE = 16  # This many regions of one page are asked together in a first reading.
_MAX_REPLY_CHARACTERS = 2_000_000  # This is far beyond any context, and ends a server that never stops.
_STOP_REASONS = ("stop", "eos", "eos_token")  # Servers name a reply's proper end in these ways.

_DOUBTS = {
    Ending.CUT_OFF: Doubt(Cause.CUT_OFF, "the reply was cut off at the limit of tokens"),
    Ending.RUNAWAY: Doubt(Cause.RUNAWAY, "the model repeated itself and was stopped"),
}


class RegionReading(NamedTuple):
    """The model's reading of one region of a page."""

    elements: list[Element]
    # This says why the reply has no proper end. Its last element says so too.
    unfinished: Doubt | None = None
    flaws: Sequence[Doubt] = ()  # These say what was wrong with the reply's format.

    @property
    def doubts(self) -> list[Doubt]:
        if self.unfinished:
            return [self.unfinished, *self.flaws]
        return list(self.flaws)


@dataclass(frozen=True)
class Asker:
    """A model with its family's recipe. Setting `stop` ends the questions that are under way."""

    backend: Backend
    recipe: Recipe
    stop: threading.Event

    def read(
        self, questions: Sequence[Question], page: Page, at_once: int = _REGIONS_AT_ONCE
    ) -> list[RegionReading]:
        """Reads the regions of a page that the questions are about."""
        return map_together(functools.partial(self._read_region, page), questions, at_once)

    def ask(self, question: Question) -> Answer:
        return self.backend.attempt(functools.partial(self._collect_answer, question))

    def _read_region(self, page: Page, question: Question) -> RegionReading:
        region = question.region
        if question.image is None:
            return RegionReading([Element(region.category, "", region.frame)])

        # The PDF's words are the draft for speculative decoding.
        words = whole_words(word for word in page.words if area(intersection(word.box, region.frame)))
        answer = self.ask(replace(question, prediction=" ".join(words)))
        elements, flaws = self.recipe.elements(answer, region)
        elements = [_clipped(element, page.box) for element in elements]

        unfinished = _DOUBTS.get(answer.ending)
        if unfinished and elements and elements[-1].category != PICTURE:
            elements[-1] = replace(elements[-1], doubt=unfinished.message)
        return RegionReading(elements, unfinished, [Doubt(Cause.MALFORMED, flaw) for flaw in flaws])

    def _collect_answer(self, question: Question, stream: Stream) -> Answer:
        if self.stop.is_set():
            raise InputError("the reading was cancelled")

        guard = RepetitionGuard()
        finish_reason = None
        length = 0
        token_ends: list[int] = []
        logprobs: list[float] = []
        with contextlib.closing(stream(question)) as chunks:
            for chunk in chunks:
                length += len(chunk.text)
                token_ends += [length] * len(chunk.logprobs)
                logprobs += chunk.logprobs
                finish_reason = finish_reason or chunk.finish_reason
                runs_away = guard.add(chunk.text)
                if length > _MAX_REPLY_CHARACTERS:
                    finish_reason = "length"
                    break
                if runs_away or self.stop.is_set():
                    break

        ending = _ending(guard, finish_reason)
        return Answer(guard.text, ending, token_ends, logprobs)


def _ending(guard: RepetitionGuard, finish_reason: str | None) -> Ending:
    """Tells how a reply ended, after the guard's last look at it. One that merely broke off is an error."""
    cut_off = finish_reason == "length"
    if not (guard.repeated or cut_off or finish_reason in _STOP_REASONS):
        detail = f" ({finish_reason})" if finish_reason else ""
        raise FastDeployVLError(f"the reply broke off{detail}")

    guard.finish(cut_off=cut_off)
    if guard.repeated:
        return Ending.RUNAWAY
    return Ending.CUT_OFF if cut_off else Ending.COMPLETE


def _clipped(element: Element, page_box: Box) -> Element:
    """Cuts an element's box at the page's edges, unless it lies wholly outside them."""
    if not element.box:
        return element
    box = intersection(element.box, page_box)
    return replace(element, box=box) if area(box) else element
