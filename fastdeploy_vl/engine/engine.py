"""The thread that schedules and runs all requests."""

import contextlib
import logging
import queue
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import paddle

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.engine.memory import CachePlan
from fastdeploy_vl.engine.request import Request
from fastdeploy_vl.engine.runner import Runner
from fastdeploy_vl.engine.scheduler import Scheduler
from fastdeploy_vl.engine.tasks import Encoding
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.ops import native

logger = logging.getLogger(__name__)


class Engine:
    """`submit` and `close` may be called, and `stopped` read, from any thread."""

    def __init__(self, model: EmbeddedModel, plan: CachePlan, scheduler: Scheduler, threads: int) -> None:
        self.scheduler = scheduler
        self._inbox: queue.SimpleQueue[Request[Any] | None] = queue.SimpleQueue()  # None only wakes
        self._encodings: list[Encoding] = []  # they need no cache, so they bypass the scheduler
        self.stopped = ""  # why, once it has
        self._thread = threading.Thread(
            target=self._serve, args=(model, plan, threads), name="engine", daemon=True
        )
        self._thread.start()

    def submit(self, request: Request[Any]) -> None:
        self._check_running()
        self._inbox.put(request)
        self._check_running()  # the thread may just have emptied the inbox for the last time

    def close(self) -> None:
        """Fails the requests that are still open, and frees the model."""
        self.stopped = self.stopped or "the predictor is closed"
        for request in [*self.scheduler.running, *self._encodings]:
            request.fail(self.stopped)  # now, to cut short an image's encoding
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _check_running(self) -> None:
        if not self._thread.is_alive() or self.stopped:
            raise FastDeployVLError(
                self.stopped or "a predictor does not survive a fork: make one in each process"
            )

    def _serve(self, model: EmbeddedModel, plan: CachePlan, threads: int) -> None:
        scheduler = self.scheduler
        try:
            paddle.set_device(model.placement.device)
            native.set_threads(threads)
            runner = Runner(model, plan)
            with paddle.no_grad():
                while not self.stopped:
                    self._collect(wait=not (scheduler.running or scheduler.waiting or self._encodings))
                    self._encode(runner)
                    self._step(runner)
                    scheduler.retire()
        except BaseException as error:
            self.stopped = f"the engine stopped: {error!r}"
            raise
        finally:
            self._collect(wait=False)
            for request in (*scheduler.running, *scheduler.waiting, *self._encodings):
                request.fail(self.stopped)
            scheduler.retire()

    def _collect(self, *, wait: bool) -> None:
        while wait or not self._inbox.empty():
            request, wait = self._inbox.get(), False
            if isinstance(request, Encoding):
                self._encodings.append(request)
            elif request:
                self.scheduler.waiting.append(request)

    def _encode(self, runner: Runner) -> None:
        """One between two steps, so that replies keep coming."""
        for request in self._encodings[:1]:
            with _failing([request]):
                runner.images.provide(request.features, request.prompt.images, request.is_finished)
                request.deliver()
            self._encodings.remove(request)

    def _step(self, runner: Runner) -> None:
        chunks = self.scheduler.schedule()
        for request, start, end in chunks:
            if images := request.prompt.images_in(start, end):
                with _failing([request]):
                    runner.images.provide(request.features, images, request.is_finished)
        if not (chunks := [chunk for chunk in chunks if not chunk.request.finished]):
            return
        with _failing(chunk.request for chunk in chunks):
            rows = iter(runner.run(chunks))
            for chunk in chunks:
                request, own_rows = chunk.request, [next(rows) for _ in range(chunk.logit_count)]
                self.scheduler.blocks.mark_computed(request, chunk.end)
                with _failing([request]):
                    for logits in own_rows:
                        request.accept(logits)
                        request.next_logits += 1


@contextlib.contextmanager
def _failing(requests: Iterable[Request[Any]]) -> Iterator[None]:
    """An error ends these requests, and no others."""
    try:
        yield
    except Exception as error:
        # Callers get only the message, since the traceback would keep the weights alive.
        logger.debug("A request failed", exc_info=True)
        reason = str(error) if isinstance(error, FastDeployVLError) else f"the model failed: {error!r}"
        for request in requests:
            request.fail(reason, InputError if isinstance(error, InputError) else FastDeployVLError)
