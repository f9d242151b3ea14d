"""Logs what becomes of the files, and how far a run has come. Plain lines suit a cluster's logs."""

import datetime
import logging
import math
import time
from collections import Counter
from collections.abc import Sequence

from fastdeploy_vl.corpus.records import Entry, Status

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, file_count: int) -> None:
        self.statuses: Counter[Status] = Counter()
        self.page_count = 0
        self._file_count = file_count
        self._started_at = time.monotonic()
        self._logged_at = -math.inf

    @property
    def is_complete(self) -> bool:
        return self.statuses.total() == self._file_count

    def add(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self.statuses[entry.status] += 1
            if entry.files_version == entry.version:
                self.page_count += entry.page_count
            _log_outcome(entry)

        now = time.monotonic()
        if self.is_complete or now - self._logged_at >= _SECONDS_BETWEEN_LINES:
            self._logged_at = now
            logger.info("%s", self._line(now - self._started_at))

    def _line(self, seconds: float) -> str:
        done = self.statuses.total()
        seconds_left = seconds / done * (self._file_count - done)
        return (
            f"{done:,} of {self._file_count:,} files, {self.page_count:,} pages, "
            f"{self.page_count / seconds:.2f} pages/s, {datetime.timedelta(seconds=round(seconds_left))} left"
        )


def _log_outcome(entry: Entry) -> None:
    if entry.status is Status.SKIPPED:
        logger.warning("skipped %r: it is neither a PDF nor an image", entry.source)
    if entry.status is Status.FLAGGED:
        for flag in entry.flags:
            logger.warning("warning: %s: %s", entry.source, flag)
    for error in entry.errors:
        logger.error("error: %s: %s", entry.source, error)
