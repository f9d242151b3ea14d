"""Makes the scheduler's job for a page: first without the model, if the plan allows, and then with it."""

import functools
from collections.abc import Callable
from typing import TypeAlias

from fastdeploy_vl.documents.model import Model
from fastdeploy_vl.documents.options import ReadingPlan
from fastdeploy_vl.documents.plain_workers import PlainWorkers
from fastdeploy_vl.documents.reading.pipeline import read_page
from fastdeploy_vl.documents.records import FinishedPage, PageResult
from fastdeploy_vl.documents.run import Job, QuickJob, page_job
from fastdeploy_vl.documents.sources.opening import LastFile
from fastdeploy_vl.documents.sources.page import Page, Pages

# This gets a page and a call that has the model read it. It may give a saved result instead.
Lookup: TypeAlias = Callable[[Page, Callable[[], PageResult]], PageResult]

_QUICK_JOBS_PER_WORKER = 2  # A worker has its next page ready while its last one is being saved.


def _always_read(page: Page, read: Callable[[], PageResult]) -> PageResult:
    return read()


class PageJobs:
    """Makes the jobs of one run, on the caller's thread."""

    def __init__(self, plan: ReadingPlan, model: Model) -> None:
        self._plan = plan
        self._model = model
        self._workers = PlainWorkers(plan.cores)
        self._reopened = LastFile()
        self.max_quick_jobs = _QUICK_JOBS_PER_WORKER * self._workers.count if plan.auto else 0

    def job(
        self, pages: Pages, number: int, lookup: Lookup = _always_read
    ) -> Job[FinishedPage] | QuickJob[FinishedPage]:
        if not self._plan.auto:
            return self._model_job(pages, number, lookup)

        # The page may wait for the model until its file has long been closed.
        origin = pages.origin
        assert origin
        reopened = Pages(pages.count, functools.partial(self._reopened.render, origin))
        fallback = functools.partial(self._model_job, reopened, number, lookup)
        if not pages.is_pdf:
            return QuickJob(lambda: None, fallback)
        return QuickJob(functools.partial(self._workers.read, origin, number), fallback)

    def close(self) -> None:
        self._workers.close()
        self._reopened.close()

    def _model_job(self, pages: Pages, number: int, lookup: Lookup) -> Job[FinishedPage]:
        asker = self._model.asker()

        def read(page: Page) -> PageResult:
            return lookup(page, lambda: read_page(page, asker, check=self._plan.check, auto=self._plan.auto))

        return page_job(pages, number, read)
