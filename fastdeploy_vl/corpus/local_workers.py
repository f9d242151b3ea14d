"""Runs a schedule on one worker. That is a child process, so that the driver outlives a crash."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence

from fastdeploy_vl.core.child_process import ChildProcess, ChildStopped
from fastdeploy_vl.corpus.records import Entry, Job, Task
from fastdeploy_vl.corpus.schedule import Group, Schedule
from fastdeploy_vl.corpus.worker import Worker, clear_scratch, new_scratch_name

logger = logging.getLogger(__name__)


class LocalWorker:
    count = 1

    def run(self, job: Job, schedule: Schedule) -> None:
        scratch_name = new_scratch_name()
        make_worker = functools.partial(Worker, job, scratch_name)
        try:
            with contextlib.closing(ChildProcess("the worker", make_worker, {})) as worker:
                while schedule.waiting_count:
                    _read(schedule.take(), worker, schedule)
        finally:
            clear_scratch(scratch_name)


def _read(group: Group, worker: Callable[[Sequence[Task]], list[Entry]], schedule: Schedule) -> None:
    reason = ""
    for _ in range(group.tries):
        try:
            entries = worker(group.tasks)
        except ChildStopped as error:
            reason = str(error)
            logger.warning("%s", reason)
        else:
            schedule.finish(group, entries)
            return
    schedule.give_up(group, reason)
