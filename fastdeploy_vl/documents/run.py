"""The scheduler of pages, for `parse`, `read_pages` and `/v1/documents`.

The caller's thread renders each page and takes each outcome. A thread for each page waits for the model.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Generic, TypeVar

from PIL import Image

from fastdeploy_vl.documents import threads
from fastdeploy_vl.documents.failures import explain
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.sources.page import Page, Pages

Owner = TypeVar("Owner")
Value = TypeVar("Value")
Outcome = TypeVar("Outcome", covariant=True)


@dataclass(frozen=True)
class Job(Generic[Outcome]):
    """Work for a background thread, and the pixels that it holds until its outcome is taken."""

    work: Callable[[], Outcome]
    pixels: int = 0

    @staticmethod
    def done(outcome: Value) -> "Job[Value]":
        """Gives a job whose outcome is known already, so that it takes its turn among the others."""
        return Job(lambda: outcome)


@dataclass(frozen=True)
class FinishedPage:
    """The outcome of a page's job."""

    result: PageResult
    rendered: Image.Image | None = None  # This is the page as it lies in its file, if it could be drawn.

    def upright_image(self) -> Image.Image | None:
        """Gives the picture on which the result's boxes lie. A page that failed has none."""
        if self.rendered is None or self.result.failed:
            return None
        return self.rendered.rotate(-self.result.rotation, expand=True)


def page_job(pages: Pages, number: int, read: Callable[[Page], PageResult]) -> Job[FinishedPage]:
    """Renders a page now, and gives the job that reads it. Any failure becomes the result's `error`."""
    try:
        page = pages.render(number)
    except Exception as error:
        return Job.done(FinishedPage(PageResult(number, error=explain(error))))

    def work() -> FinishedPage:
        try:
            result = read(page)
        except Exception as error:
            result = PageResult(number, error=explain(error))
        return FinishedPage(result, page.image)

    return Job(work, page.image.width * page.image.height)


class Scheduler(Generic[Owner, Outcome]):
    """Keeps a bounded number of jobs in flight. Each job has an owner, which comes back with its outcome."""

    def __init__(self, max_jobs: int, *, in_order: bool, max_pixels: float = math.inf) -> None:
        """With `in_order`, outcomes come in the order of their jobs. Otherwise they come as the jobs end.

        No further job is taken while those in flight hold `max_pixels` or more.
        """
        self._max_jobs = max_jobs
        self._max_pixels = max_pixels
        self._in_order = in_order
        self._in_flight: dict[Future[Outcome], tuple[Owner, int]] = {}  # The oldest comes first.

    def run(self, jobs: Iterable[tuple[Owner, Job[Outcome]]]) -> Iterator[tuple[Owner, Outcome]]:
        """Yields each job's outcome. It draws from `jobs` only when there is room, which bounds memory."""
        for owner, job in jobs:
            self.start(owner, job)
            while self._is_full() or self._has_outcome():
                yield self._next_outcome()
        while self._in_flight:
            yield self._next_outcome()

    def start(self, owner: Owner, job: Job[Outcome]) -> None:
        """Starts a job at once. Whoever has just taken an outcome may use its room for a follow-up."""
        self._in_flight[threads.start(job.work)] = (owner, job.pixels)

    def _is_full(self) -> bool:
        held_pixels = sum(pixels for _, pixels in self._in_flight.values())
        return len(self._in_flight) >= self._max_jobs or held_pixels >= self._max_pixels

    def _has_outcome(self) -> bool:
        return any(future.done() for future in self._candidates())

    def _candidates(self) -> list[Future[Outcome]]:
        """Lists the jobs whose outcome may come next."""
        futures = list(self._in_flight)
        return futures[:1] if self._in_order else futures

    def _next_outcome(self) -> tuple[Owner, Outcome]:
        candidates = self._candidates()
        wait(candidates, return_when=FIRST_COMPLETED)
        future = next(future for future in candidates if future.done())
        owner, _ = self._in_flight.pop(future)
        return owner, future.result()
