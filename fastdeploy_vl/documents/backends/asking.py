"""Puts questions to the model, and stops replies that run away."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from fastdeploy_vl.core.elements import PICTURE, Element, area, common
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.documents.backends.interface import Backend, Stream
from fastdeploy_vl.documents.backends.runaways import RepetitionGuard
from fastdeploy_vl.documents.sources.page import Page
from fastdeploy_vl.models.recipe import Answer, Question, Recipe

Item = TypeVar("Item")
Result = TypeVar("Result")
REPEATED = "the model repeated itself and was stopped"
_AT_ONCE = 16  # of one page's regions
_MOST_CHARACTERS = 2_000_000  # far beyond any context, for a server that never stops


class Read(NamedTuple):
    elements: list[Element]  # if the reply has no proper end, the last has that as its doubt
    problem: str  # why it has none
    flaws: list[str]  # of its form


@dataclass(frozen=True)
class Asker:
    backend: Backend
    recipe: Recipe
    stop: threading.Event

    def read(self, questions: Sequence[Question], page: Page, at_once: int = _AT_ONCE) -> list[Read]:
        return _together(lambda question: self._read(question, page), questions, at_once)

    def _read(self, question: Question, page: Page) -> Read:
        if question.image is None:
            return Read([Element(question.region.category, "", question.region.frame)], "", [])
        words = (word.text for word in page.words if area(common(word.box, question.region.frame)))
        answer = self.ask(replace(question, prediction=" ".join(words)))
        elements, flaws = self.recipe.elements(answer, question.region)
        elements = [
            replace(each, box=common(each.box, page.box))
            if each.box and area(common(each.box, page.box))
            else each
            for each in elements
        ]
        if answer.problem and elements and elements[-1].category != PICTURE:
            elements[-1] = replace(elements[-1], doubt=answer.problem)
        return Read(elements, answer.problem, flaws)

    def ask(self, question: Question) -> Answer:
        return self.backend.attempt(lambda stream: self._ask(stream, question))

    def _ask(self, stream: Stream, question: Question) -> Answer:
        if self.stop.is_set():
            raise InputError("the reading was cancelled")
        guard, reason, length = RepetitionGuard(), None, 0
        ends, logprobs = list[int](), list[float]()
        with contextlib.closing(stream(question)) as chunks:
            for chunk in chunks:
                length += len(chunk.text)
                ends += [length] * len(chunk.logprobs)
                logprobs += chunk.logprobs
                reason = "length" if length > _MOST_CHARACTERS else reason or chunk.finish_reason
                if guard.add(chunk.text) or self.stop.is_set() or length > _MOST_CHARACTERS:
                    break
        if not guard.repeated and reason not in ("stop", "length", "eos", "eos_token"):
            raise FastDeployVLError("the reply broke off" + (f" ({reason})" if reason else ""))
        guard.finish(cut_off=reason == "length")
        cut_off = "the reply was cut off at the limit of tokens" * (reason == "length")
        return Answer(
            guard.text,
            REPEATED if guard.repeated else cut_off,
            ends,
            logprobs,
        )


def _together(work: Callable[[Item], Result], items: Sequence[Item], at_once: int) -> list[Result]:
    """On daemon threads, so that Ctrl-C waits for no silent server. The first error ends it."""
    waiting, results, errors = list(enumerate(items))[::-1], dict[int, Result](), list[Exception]()

    def serve() -> None:
        with contextlib.suppress(IndexError):
            while not errors:
                index, item = waiting.pop()
                try:
                    results[index] = work(item)
                except Exception as error:
                    errors.append(error)

    threads = [threading.Thread(target=serve, daemon=True) for _ in range(min(len(items), at_once) - 1)]
    for thread in threads:
        thread.start()
    serve()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]
