"""The engine's thread: it shares the device between the decoder's steps and the image encoder."""

import queue
import threading
import time
from collections import deque
from collections.abc import Container, Iterator, Sequence
from typing import Any

import paddle

from fastdeploy_vl.core import devices
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.engine.encoder_stage import EncoderStage
from fastdeploy_vl.engine.memory import MemoryPlan
from fastdeploy_vl.engine.request import Chunk, Draw, Request, Sample, failing
from fastdeploy_vl.engine.runner import Runner
from fastdeploy_vl.engine.scheduler import Scheduler
from fastdeploy_vl.engine.tasks import Encoding
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.ops import native

# After each step a busy encoder gets the time of this many decode steps for each waiting request. Streams
# then go on slowly, and most of their tokens wait for the larger batch that those requests will make.
_STEPS_PER_TURN = 19
_LONGEST_TURN = 1.0  # seconds
_CANCELLATION_SECONDS = 0.05  # how often an encoder that runs by itself is asked whether it is still wanted
_ROW_COST, _EXPERTS_ROW_COST = 0.2, 0.45  # of a further row, as a share of a decode step with one
_NOT_FINITE = (
    "the model computed NaN or infinity: its weights are damaged, or its values overflow float16, "
    "in which case dtype bfloat16 or float32 helps"
)


class Loop:
    """`submit` and `close` may be called, and the public attributes read, from any thread."""

    def __init__(self, model: EmbeddedModel, plan: MemoryPlan, scheduler: Scheduler, threads: int) -> None:
        self.scheduler = scheduler
        self.stopped = ""  # why, once it has
        self.encoded: Container[bytes] = ()  # the keys of the images whose features are cached
        self._inbox: queue.SimpleQueue[Sequence[Request[Any]]] = queue.SimpleQueue()
        self._encodings: list[Encoding] = []  # they need no cache, so they bypass the scheduler
        self._decode_seconds = deque([1e-3], maxlen=8)  # of the latest steps
        self._prompt_seconds = 0.0  # of the last step, if it read a prompt
        # Only the CPU kernels give a token the same numbers in any batch.
        self._row_cost = model.placement.panel_width and (
            _EXPERTS_ROW_COST if model.config.mixture else _ROW_COST
        )
        self._thread = threading.Thread(None, self._serve, "engine", (model, plan, threads), daemon=True)
        self._thread.start()

    def submit(self, requests: Sequence[Request[Any]]) -> None:
        self._check_running()
        for request in requests:
            request.queued_at = time.perf_counter()
        self._inbox.put(requests)
        self._check_running()  # the thread may just have emptied the inbox for the last time

    def _check_running(self) -> None:
        if not self._thread.is_alive() or self.stopped:
            raise FastDeployVLError(
                self.stopped or "a predictor does not survive a fork: make one in each process"
            )

    def close(self) -> None:
        """Fails the requests that are still open, and frees the model."""
        self.stopped = self.stopped or "the predictor is closed"
        self._inbox.put(())
        # The garbage collector may call this on a thread that the engine's waits for.
        if not threading.current_thread().name.startswith(("engine", "images")):
            with devices.released():
                self._thread.join()

    def _serve(self, model: EmbeddedModel, plan: MemoryPlan, threads: int) -> None:
        encoder = EncoderStage(model, threads, lambda: self._inbox.put(()))
        try:
            native.set_threads(threads)
            runner, self.encoded, stepped = Runner(model, plan), encoder.features.cached_keys, False
            with paddle.no_grad():
                while not self.stopped:
                    self._collect(self._patience(stepped=stepped, encoding=bool(encoder.requests)))
                    stepped = self._advance(runner, encoder)
        except BaseException as error:
            self.stopped = f"the engine stopped: {error!r}"
            raise
        finally:
            self._collect(0)
            for request in (*self.scheduler.running, *self.scheduler.waiting, *self._encodings):
                request.job.fail(self.stopped)
            self.scheduler.retire()
            self.encoded, self._encodings = (), []
            encoder.close()

    def _patience(self, *, stepped: bool, encoding: bool) -> float | None:
        """How long to leave the device to the encoder, unless it ends or a request arrives."""
        if not encoding:
            return 0 if stepped else None
        turn = _STEPS_PER_TURN * max(len(self.scheduler.waiting), 1) * min(self._decode_seconds)
        # Never less than a prompt's step has taken, or a stream of prompts would starve it.
        return max(min(turn, _LONGEST_TURN), self._prompt_seconds) if stepped else _CANCELLATION_SECONDS

    def _collect(self, timeout: float | None) -> None:
        try:
            while True:
                for request in self._inbox.get(timeout=timeout):
                    if isinstance(request, Encoding):
                        self._encodings.append(request)
                    else:
                        self.scheduler.waiting.append(request)
                timeout = 0
        except queue.Empty:
            return

    def _advance(self, runner: Runner, encoder: EncoderStage) -> bool:
        """Whether there was a step to take."""
        encoder.collect()
        self.scheduler.retire()
        # Whichever came first gets a free encoder.
        oldest = self.scheduler.waiting[0].queued_at if self.scheduler.waiting else float("inf")
        self._deliver_encodings(encoder, queued_before=oldest)
        chunks = self.scheduler.schedule(encoder.has_features)
        self._deliver_encodings(encoder, queued_before=float("inf"))
        encoder.start()
        if chunks:
            with encoder.paused():
                for use_int16 in (False, True):
                    if own := [chunk for chunk in chunks if runner.uses_int16(chunk) == use_int16]:
                        own = self.scheduler.with_guesses(own, self._row_cost) if self._row_cost else own
                        self._step(runner, own, encoding=bool(encoder.requests))
            self.scheduler.retire()
        return bool(chunks)

    def _deliver_encodings(self, encoder: EncoderStage, queued_before: float) -> None:
        self._encodings = [request for request in self._encodings if not request.finished]
        for request in self._encodings:
            with failing([request]):
                if request.queued_at < queued_before and encoder.has_features(request, request.prompt.images):
                    encoder.wait_for_features(request)
                    request.deliver()

    def _step(self, runner: Runner, planned: Sequence[Chunk], *, encoding: bool) -> None:
        """On a GPU, decoding goes on from here for as long as nothing else happens."""
        start, chunks, draws = time.perf_counter(), list[Chunk](), list[Draw]()
        for chunk in planned:
            with failing([chunk.request]):
                draws += chunk.request.draws(chunk.logit_count) if chunk.logit_count else ()
                chunks.append(chunk)
        with failing([chunk.request for chunk in chunks]):
            if chunks:
                runner.start(chunks, draws)
            while chunks:
                undisturbed = runner.leaves_host_free and not encoding and self._inbox.empty()
                following = self.scheduler.following(chunks) if undisturbed else []
                draws = [draw for chunk in following for draw in chunk.request.draws(1)]
                self._commit(chunks, iter(runner.finish(following, draws)))
                chunks, before, start = following, start, time.perf_counter()
                self._note_time(planned, start - before)

    def _commit(self, chunks: Sequence[Chunk], samples: Iterator[Sample]) -> None:
        for chunk in chunks:
            request, guess = chunk.request, chunk.request.guessed.pop(chunk.start, None)
            if (
                request.answered
                or chunk.end > len(request.token_ids)
                or guess not in (None, request.token_ids[chunk.start])
            ):
                next(samples)  # planned ahead, for a request that has ended or gone another way
                continue
            own = [next(samples) for _ in range(chunk.logit_count)]
            self.scheduler.blocks.mark_computed(request, chunk.end)
            with failing([request]):
                for sample in own:
                    if sample.ids[0] < 0:
                        raise FastDeployVLError(_NOT_FINITE)
                    request.accept(sample)
                    request.next_logits += 1

    def _note_time(self, chunks: Sequence[Chunk], seconds: float) -> None:
        if all(chunk.decoding for chunk in chunks):
            self._decode_seconds.append(seconds)
            self._prompt_seconds = 0
        else:
            self._prompt_seconds = seconds
            self.scheduler.seconds_per_token = seconds / sum(end - start for _, start, end in chunks)
