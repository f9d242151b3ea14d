"""Reads plain pages, which are PDF pages whose stored text and layout suffice without the model.

The work is pure Python, which holds the GIL, so it takes child processes to use all cores.
"""

import itertools
import queue
import threading
from typing import NamedTuple

from fastdeploy_vl.core.child_process import ChildProcess
from fastdeploy_vl.documents.failures import explain
from fastdeploy_vl.documents.reading.pipeline import read_without_model
from fastdeploy_vl.documents.records import FinishedPage, PageResult
from fastdeploy_vl.documents.sources.opening import LastFile
from fastdeploy_vl.documents.sources.page import Origin

MAX_WORKERS = 16  # The caller's thread, which saves the pages, cannot keep up with more.

# A child takes as long to start as several pages take to read, so a short run has none.
_PAGES_WITHOUT_CHILDREN = 8
_CHILD_VARIABLES = {
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise the C library gives each page's pixels back to the system, and has to fault them in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


class _Task(NamedTuple):
    origin: Origin | None  # None means the same file as last time, whose bytes then need not be sent again.
    number: int


class _Reader:
    """Reads pages from their PDFs alone, and keeps the last file open."""

    def __init__(self) -> None:
        self._file = LastFile()
        self._origin: Origin | None = None

    def __call__(self, task: _Task) -> FinishedPage | None:
        self._origin = task.origin or self._origin
        try:
            assert self._origin, "the process that reads plain pages was ended"
            page = self._file.render(self._origin, task.number)
            result = read_without_model(page)
        except Exception as error:
            return FinishedPage(PageResult(task.number, error=explain(error)))
        return FinishedPage(result, page.image) if result else None

    def close(self) -> None:
        self._file.close()


class _Child:
    """A `_Reader` in a process of its own, which starts with the first page that it gets."""

    def __init__(self) -> None:
        self._process: ChildProcess[_Task, FinishedPage | None] | None = None
        self._origin: Origin | None = None
        self._closed = False

    def read(self, origin: Origin, number: int) -> FinishedPage | None:
        if self._process is None:
            self._process = ChildProcess("the reader of plain pages", _Reader, _CHILD_VARIABLES)
        if self._closed:
            self._process.close()  # The run ended while it was starting.

        task = _Task(None if origin is self._origin else origin, number)
        # After a failure the process may be a new one that knows no file, so the next task names it again.
        self._origin = None
        page = self._process(task)
        if not (page and page.result.failed):
            self._origin = origin
        return page

    def close(self) -> None:
        self._closed = True
        if self._process:
            self._process.close()


class PlainWorkers:
    """A pool of readers of plain pages. Any thread may ask for a page, and waits for a free worker."""

    def __init__(self, count: int) -> None:
        self.count = min(count, MAX_WORKERS)
        self._page_counter = itertools.count()
        self._own_reader = _Reader()
        self._own_turn = threading.Lock()
        self._children = [_Child() for _ in range(self.count if self.count > 1 else 0)]
        # The child that was used last comes first, so no more are started than the pages keep busy.
        self._idle: queue.LifoQueue[_Child] = queue.LifoQueue()
        for child in self._children:
            self._idle.put(child)

    def read(self, origin: Origin, number: int) -> FinishedPage | None:
        """Gives a page, which may have failed, or None if it needs the model."""
        if not self._children or next(self._page_counter) < _PAGES_WITHOUT_CHILDREN:
            with self._own_turn:
                return self._own_reader(_Task(origin, number))

        child = self._idle.get()
        try:
            return child.read(origin, number)
        except Exception as error:
            return FinishedPage(PageResult(number, error=explain(error)))
        finally:
            self._idle.put(child)

    def close(self) -> None:
        for child in self._children:
            child.close()
        with self._own_turn:
            self._own_reader.close()
