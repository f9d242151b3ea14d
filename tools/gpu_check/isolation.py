"""Runs a part's cases in a child process. After a crash or a hang, a new child goes on with the next."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from tools.gpu_check.run import Checks, Outcome, Run

NOT_RUN = "not run: the part's time was up"
_EXIT_SECONDS = 10  # A child that has closed its pipe gets so long to exit.


class Part(NamedTuple):
    """A group of cases, and how they are run."""

    checks: Callable[[Run], Checks]  # This returns the function that runs each case, by the case's name.
    case_seconds: float  # After so long, a case counts as hung.
    process_each: bool = False  # Each case gets a new process.


class _Child(NamedTuple):
    pipe: Connection
    process: BaseProcess

    def next_outcome(self, case_seconds: float, deadline: float) -> tuple[Outcome, bool]:
        """Waits for the next case. Returns its outcome, and whether this child can go on."""
        patience = min(case_seconds, deadline - time.monotonic())
        try:
            if self.pipe.poll(max(patience, 0)):
                outcome, healthy = self.pipe.recv()
                return outcome, healthy
        except EOFError:
            return Outcome(f"crashed with {self._cause_of_exit()}"), False
        if patience == case_seconds:
            return Outcome(f"hung for {patience:.0f} s"), False
        return Outcome(NOT_RUN), False

    def _cause_of_exit(self) -> str:
        self.process.join(_EXIT_SECONDS)
        code = self.process.exitcode or 0
        return signal.Signals(-code).name if code < 0 else f"exit status {code}"


def outcomes(part: Part, run: Run, names: Sequence[str], seconds: float) -> Iterator[tuple[str, Outcome]]:
    """Yields each name with its outcome, within `seconds` in all."""
    deadline = time.monotonic() + seconds
    waiting = list(names)
    while waiting and time.monotonic() < deadline:
        assigned = waiting[:1] if part.process_each else waiting
        with _child(part, run, assigned) as child:
            while waiting:
                outcome, healthy = child.next_outcome(part.case_seconds, deadline)
                yield waiting.pop(0), outcome
                if part.process_each or not healthy:
                    break
    for name in waiting:
        yield name, Outcome(NOT_RUN)


@contextlib.contextmanager
def _child(part: Part, run: Run, names: Sequence[str]) -> Iterator[_Child]:
    """Starts a process that runs these cases, and kills it at the end."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(part.checks, run, names, theirs))
    process.start()
    theirs.close()
    try:
        yield _Child(ours, process)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid or 0, signal.SIGKILL)  # This includes whatever it has started.
        process.kill()
        process.join()


def _work(checks: Callable[[Run], Checks], run: Run, names: Sequence[str], pipe: Connection) -> None:
    """Runs the cases in the child, and sends each outcome with whether the child can go on.

    It stops at an exception, since a fault on the device spoils all that would follow.
    """
    os.setpgrp()
    by_name = checks(run)
    for name in names:
        try:
            pipe.send((by_name[name](), True))
        except (Exception, SystemExit) as error:
            first_line = str(error).strip().partition("\n")[0]
            outcome = Outcome(f"{type(error).__name__}: {first_line}", {"traceback": traceback.format_exc()})
            pipe.send((outcome, False))
            return
