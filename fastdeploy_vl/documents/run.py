"""The scheduler of pages, for `parse`, `read_pages` and `/v1/documents`.

The caller's thread renders each page for the model and takes each outcome. A thread for each page waits for
the model. A quick job tries to read a page from its PDF's text alone. Quick jobs have a limit of their own,
so they overtake the pages that wait for the model.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from fastdeploy_vl.documents import threads
from fastdeploy_vl.documents.failures import explain
from fastdeploy_vl.documents.records import FinishedPage, PageResult
from fastdeploy_vl.documents.sources.page import Page, Pages

Owner = TypeVar("Owner")
Value = TypeVar("Value")
Outcome = TypeVar("Outcome", covariant=True)

_MAX_WAITING = 10_000  # Quick jobs run no further ahead than this many jobs that wait for the model.


@dataclass(frozen=True)
class Job(Generic[Outcome]):
    """Work for a background thread, and the pixels that it holds until its outcome is taken."""

    work: Callable[[], Outcome]
    pixels: int = 0
    is_instant: bool = False  # It needs no thread.

    @staticmethod
    def done(outcome: Value) -> "Job[Value]":
        """Gives a job whose outcome is known already, so that it takes its turn among the others."""
        return Job(lambda: outcome, is_instant=True)


@dataclass(frozen=True)
class QuickJob(Generic[Outcome]):
    """Work that needs no model, and so never waits for one. If it gives None, another job takes its place."""

    work: Callable[[], Outcome | None]
    fallback: Callable[[], Job[Outcome]]  # It is called only once the model has room, which bounds memory.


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


@dataclass(eq=False)
class _Ticket(Generic[Owner, Outcome]):
    """A job from its start until its outcome is taken."""

    owner: Owner
    job: Job[Outcome] | QuickJob[Outcome]
    future: Future[Outcome | None] | None = None  # It is None while the job is queued for the model.

    @property
    def has_outcome(self) -> bool:
        return self.future is not None and self.future.done() and not self.needs_fallback

    @property
    def needs_fallback(self) -> bool:
        if not (isinstance(self.job, QuickJob) and self.future and self.future.done()):
            return False
        return self.future.exception() is None and self.future.result() is None


class Scheduler(Generic[Owner, Outcome]):
    """Keeps a bounded number of jobs in flight. Each job has an owner, which comes back with its outcome."""

    def __init__(
        self, max_jobs: int, *, in_order: bool, max_pixels: float = math.inf, max_quick_jobs: int = 0
    ) -> None:
        """With `in_order`, outcomes come in the order of their jobs. Otherwise they come as the jobs end.

        No further job is taken while those in flight hold `max_pixels` or more. That holds only
        without `max_quick_jobs`.
        """
        self._max_jobs = max_jobs
        self._max_quick_jobs = max_quick_jobs
        self._max_pixels = max_pixels
        self._in_order = in_order
        self._started: list[_Ticket[Owner, Outcome]] = []
        self._waiting: deque[_Ticket[Owner, Outcome]] = deque()
        # With `in_order`, this has all the started and waiting tickets, in the order of their jobs.
        self._output_order: deque[_Ticket[Owner, Outcome]] = deque()

    def run(
        self, jobs: Iterable[tuple[Owner, Job[Outcome] | QuickJob[Outcome]]]
    ) -> Iterator[tuple[Owner, Outcome]]:
        """Yields each job's outcome. It draws from `jobs` only when there is room, which bounds memory."""
        for owner, job in jobs:
            self._add(owner, job, self._waiting.append)
            yield from self._outcomes_until(self._has_room)
        yield from self._outcomes_until(lambda: not (self._started or self._waiting))

    def follow_up(self, owner: Owner, job: Job[Outcome]) -> None:
        """Starts a job for whoever has just taken an outcome. It passes the jobs that wait for the model."""
        self._add(owner, job, self._waiting.appendleft)

    def _add(
        self,
        owner: Owner,
        job: Job[Outcome] | QuickJob[Outcome],
        enqueue: Callable[[_Ticket[Owner, Outcome]], None],
    ) -> None:
        ticket = _Ticket(owner, job)
        if self._in_order:
            self._output_order.append(ticket)
        if self._max_quick_jobs and isinstance(job, Job) and not job.is_instant:
            enqueue(ticket)  # `_has_room` did not check `max_jobs`, so the job queues for the model.
        else:
            self._begin(ticket)

    def _begin(self, ticket: _Ticket[Owner, Outcome]) -> None:
        job = ticket.job
        if isinstance(job, Job) and job.is_instant:
            ticket.future = Future()
            ticket.future.set_result(job.work())
        else:
            ticket.future = threads.start(job.work)
        self._started.append(ticket)

    def _outcomes_until(self, is_enough: Callable[[], bool]) -> Iterator[tuple[Owner, Outcome]]:
        """Yields the outcomes that are there, and waits for more until the condition holds."""
        while True:
            # The running jobs are listed first, so that none ends unnoticed: `wait` sees a job that ends
            # after this line, and the checks below see one that ended before it.
            running = [each.future for each in self._started if each.future and not each.future.done()]
            ticket = self._finished_ticket()
            if ticket:
                yield self._take(ticket)
            elif self._start_waiting_job():
                continue
            elif is_enough():
                return
            else:
                wait(running, return_when=FIRST_COMPLETED)

    def _finished_ticket(self) -> _Ticket[Owner, Outcome] | None:
        candidates = itertools.islice(self._output_order, 1) if self._in_order else self._started
        return next((ticket for ticket in candidates if ticket.has_outcome), None)

    def _take(self, ticket: _Ticket[Owner, Outcome]) -> tuple[Owner, Outcome]:
        assert ticket.future
        self._started.remove(ticket)
        if self._in_order:
            self._output_order.popleft()
        return ticket.owner, cast(Outcome, ticket.future.result())

    def _start_waiting_job(self) -> bool:
        """Queues the quick jobs that gave up, and starts the next waiting job if the model has room."""
        for ticket in [each for each in self._started if each.needs_fallback]:
            self._started.remove(ticket)
            ticket.future = None
            self._waiting.append(ticket)

        with_model = [each for each in self._started if isinstance(each.job, Job) and not each.has_outcome]
        if not self._waiting or len(with_model) >= self._max_jobs:
            return False
        ticket = self._waiting.popleft()
        if isinstance(ticket.job, QuickJob):
            ticket.job = ticket.job.fallback()
        self._begin(ticket)
        return True

    def _has_room(self) -> bool:
        """Tells whether another job may be drawn from the caller's iterable."""
        jobs = [ticket.job for ticket in self._started]
        if not self._max_quick_jobs:
            held_pixels = sum(job.pixels for job in jobs if isinstance(job, Job))
            return len(jobs) < self._max_jobs and held_pixels < self._max_pixels
        if self._in_order:
            return len(self._output_order) < self._max_jobs + self._max_quick_jobs
        quick_count = sum(isinstance(job, QuickJob) for job in jobs)
        return quick_count < self._max_quick_jobs and len(self._waiting) < _MAX_WAITING
