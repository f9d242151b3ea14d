"""Runs work in the background. All of the threads that read documents start here.

`ThreadPoolExecutor` does not suit, since Python joins its threads at exit. Ctrl-C would then wait for a
server that never answers.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def start(work: Callable[[], Result]) -> Future[Result]:
    """Runs `work` on a daemon thread. The future gets its result or its exception."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def map_together(work: Callable[[Item], Result], items: Iterable[Item], at_once: int) -> list[Result]:
    """Applies `work` to several items at a time, and keeps their order. No item starts after an error."""
    waiting = deque(items)
    started: list[Future[Result]] = []
    running: set[Future[Result]] = set()
    while waiting or running:
        while waiting and len(running) < at_once:
            future = start(partial(work, waiting.popleft()))
            started.append(future)
            running.add(future)
        ended, running = wait(running, return_when=FIRST_COMPLETED)
        if any(future.exception() for future in ended):
            waiting.clear()
    return [future.result() for future in started]
