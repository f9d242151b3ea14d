"""Runs a part's cases in a child process. After a crash or a hang, a new child goes on with the next."""

import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from tools.gpu_check.run import Checks, Outcome, Run

NOT_RUN = "not run: the part's time was up"


class Part(NamedTuple):
    checks: Callable[[Run], Checks]
    case_seconds: float  # after which a case counts as hung
    process_each: bool = False


def outcomes(part: Part, run: Run, names: Sequence[str], seconds: float) -> Iterator[tuple[str, Outcome]]:
    """One for each name, within `seconds` in all."""
    deadline, waiting = time.monotonic() + seconds, list(names)
    while waiting and time.monotonic() < deadline:
        with _child(part, run, waiting[:1] if part.process_each else waiting) as (pipe, ending):
            healthy = True
            while waiting and healthy:
                patience = min(part.case_seconds, deadline - time.monotonic())
                try:
                    if pipe.poll(max(patience, 0)):
                        outcome, healthy = pipe.recv()
                    else:
                        outcome, healthy = (
                            Outcome(
                                f"hung for {patience:.0f} s" if patience == part.case_seconds else NOT_RUN
                            ),
                            False,
                        )
                except EOFError:
                    outcome, healthy = Outcome(f"crashed with {ending()}"), False
                healthy &= not part.process_each
                yield waiting.pop(0), outcome
    yield from ((name, Outcome(NOT_RUN)) for name in waiting)


@contextlib.contextmanager
def _child(part: Part, run: Run, names: Sequence[str]) -> Iterator[tuple[Connection, Callable[[], str]]]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(part.checks, run, names, theirs))
    process.start()
    theirs.close()

    def ending() -> str:
        process.join(10)
        code = process.exitcode or 0
        return signal.Signals(-code).name if code < 0 else f"exit status {code}"

    try:
        yield ours, ending
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid or 0, signal.SIGKILL)  # with whatever it has started
        process.kill()
        process.join()


def _work(checks: Callable[[Run], Checks], run: Run, names: Sequence[str], pipe: Connection) -> None:
    """Sends each outcome, and whether it can go on: a fault on the device spoils all that would follow."""
    os.setpgrp()
    by_name = checks(run)
    for name in names:
        try:
            pipe.send((by_name[name](), True))
        except (Exception, SystemExit) as error:
            said = str(error).strip().partition("\n")[0]
            pipe.send(
                (Outcome(f"{type(error).__name__}: {said}", {"traceback": traceback.format_exc()}), False)
            )
            return
