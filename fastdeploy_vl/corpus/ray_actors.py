"""The classes that run as Ray's actors.

Ray may retry a call without limit, since its own count of retries also goes down while an actor merely
restarts. The deaths that matter are counted here.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.corpus.ray_cluster import import_ray
from fastdeploy_vl.corpus.records import Entry, Job
from fastdeploy_vl.corpus.schedule import Group
from fastdeploy_vl.corpus.worker import Worker, clear_scratch

_START_TRIES = 3


class Tally:
    """Counts how often each piece of work has begun. It lives on the driver's node."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def begin(self, work: str) -> int:
        self._counts[work] += 1
        return self._counts[work]

    def forget(self, work: str) -> None:
        del self._counts[work]


class WorkerActor:
    """A worker in a process of Ray's. It starts within a call, so that its errors reach the driver whole."""

    def __init__(self, job: Job, scratch_name: str) -> None:
        clear_scratch(scratch_name)
        self._job = job
        self._scratch_name = scratch_name
        self._worker: Worker | None = None

    def read(self, group: Group | None, tally: Any) -> Sequence[Entry] | None:
        """Gives None for a group that has used up its tries. Without a group, it only starts the worker."""
        worker = self._started_worker(tally)
        if group is None:
            return []
        if _begin(tally, group.attempt) > group.tries:
            return None
        return worker(group.tasks)

    def _started_worker(self, tally: Any) -> Worker:
        if self._worker is None:
            if _begin(tally, self._scratch_name) > _START_TRIES:
                raise FastDeployVLError(f"a worker died {_START_TRIES} times as it started; is memory short?")
            self._worker = Worker(self._job, self._scratch_name)
            import_ray().get(tally.forget.remote(self._scratch_name))
        return self._worker


def _begin(tally: Any, work: str) -> int:
    """Counts one more beginning of the work, and gives the count."""
    return int(import_ray().get(tally.begin.remote(work)))
