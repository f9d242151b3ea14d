"""Hands out groups of files, records what comes back, and narrows down a file that kills workers.

A group that kills its worker is tried again, since the machine may just have been taken away. After that its
files are read one by one, and a file that keeps killing workers on its own is set aside: later runs skip it,
unless it changes or they have `retry_set_aside`.

A file may kill the driver too. So each group under way has an "attempt", a note in the output that is removed
when the group ends. A later run counts each attempt that is left as one death.
"""

import contextlib
import logging
import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastdeploy_vl.corpus.ledger import Ledger
from fastdeploy_vl.corpus.progress import Progress
from fastdeploy_vl.corpus.records import Entry, Status, Task
from fastdeploy_vl.corpus.state import State
from fastdeploy_vl.corpus.storage import StorageError

logger = logging.getLogger(__name__)

_MAX_GROUP_BYTES = 32 << 20  # This is a few hundred scanned pages. A larger file is a group of its own.
_GROUP_TRIES = 2
_FILE_TRIES = 3


class Group(NamedTuple):
    """The files that a worker gets in one call."""

    tasks: Sequence[Task]
    attempt: str  # This names the note in the output that outlasts a driver's death.

    @property
    def tries(self) -> int:
        """Says how many workers it may kill before it is given up."""
        return _FILE_TRIES if len(self.tasks) == 1 else _GROUP_TRIES


class Schedule:
    """The queue of groups. Its caller takes one, tries it up to `tries` times, and reports the outcome."""

    def __init__(self, state: State, ledger: Ledger, tasks: Sequence[Task]) -> None:
        self.progress = Progress(len(tasks))
        self._state = state
        self._ledger = ledger
        self._tasks = tasks
        self._waiting: deque[Sequence[Task]] = deque()
        self._open_attempts: set[str] = set()
        self._earlier_attempts: list[str] = []

    @property
    def waiting_count(self) -> int:
        return len(self._waiting)

    def form_groups(self, max_files: int, worker_count: int) -> None:
        """Queues the tasks. Those that were under way when earlier drivers died are treated as suspects."""
        keys = [task.source.key for task in self._tasks]
        deaths_in_group, deaths_alone = self._count_deaths(set(keys))
        ordinary = []
        for task, key in zip(self._tasks, keys, strict=True):
            if deaths_alone[key] >= _FILE_TRIES:
                self._set_aside(self._with_earlier(task), "the whole run was killed")
            elif deaths_alone[key] or deaths_in_group[key] >= _GROUP_TRIES:
                self._waiting.append([task])
            else:
                ordinary.append(task)

        fair_share = math.ceil(len(ordinary) / worker_count)  # A small corpus still keeps all workers busy.
        self._waiting.extend(_grouped(ordinary, min(max_files, fair_share)))

    def take(self) -> Group:
        tasks = [self._with_earlier(task) for task in self._waiting.popleft()]
        attempt = self._state.begin_attempt([task.source.key for task in tasks])
        self._open_attempts.add(attempt)
        return Group(tasks, attempt)

    def finish(self, group: Group, entries: Sequence[Entry]) -> None:
        self._commit(entries)
        self._end(group)

    def give_up(self, group: Group, reason: str) -> None:
        """Takes back a group that has used up its tries."""
        if len(group.tasks) == 1:
            self._set_aside(group.tasks[0], reason)
        else:
            logger.warning("a group keeps killing workers, so its files are read one by one")
            self._waiting.extendleft([task] for task in reversed(group.tasks))
        self._end(group)

    def close(self) -> None:
        """Removes the notes of attempts that ended for another reason than a death, such as Ctrl-C."""
        names = list(self._open_attempts)
        if self.progress.is_complete:
            names += self._earlier_attempts
        # If the storage is why the run ends, its first error is the one to report.
        with contextlib.suppress(StorageError):
            for name in names:
                self._state.end_attempt(name)

    def _count_deaths(self, own_keys: set[str]) -> tuple[Counter[str], Counter[str]]:
        """Counts the leftover attempts by file key: those with other files, and those of the file alone.

        It also remembers their names, for `close` to remove.
        """
        in_group: Counter[str] = Counter()
        alone: Counter[str] = Counter()
        for name, keys in self._state.attempts().items():
            if not own_keys.isdisjoint(keys):
                self._earlier_attempts.append(name)
                (alone if len(keys) == 1 else in_group).update(keys)
        return in_group, alone

    def _with_earlier(self, task: Task) -> Task:
        """Returns the task with the entry that an earlier run recorded for its file, if there is one."""
        return task._replace(earlier=self._ledger.entry_of(task.source.place.url))

    def _set_aside(self, task: Task, reason: str) -> None:
        error = f"it is set aside, since it killed {_FILE_TRIES} workers; the last time, {reason}"
        self._commit([task.unread(Status.SET_ASIDE, [error])])

    def _commit(self, entries: Sequence[Entry]) -> None:
        self._state.commit(entries)
        self.progress.add(entries)

    def _end(self, group: Group) -> None:
        self._state.end_attempt(group.attempt)
        self._open_attempts.remove(group.attempt)


def _grouped(tasks: Sequence[Task], max_files: int) -> Iterator[list[Task]]:
    group: list[Task] = []
    size = 0
    for task in tasks:
        if group and (len(group) == max_files or size + task.source.size > _MAX_GROUP_BYTES):
            yield group
            group = []
            size = 0
        group.append(task)
        size += task.source.size
    if group:
        yield group
