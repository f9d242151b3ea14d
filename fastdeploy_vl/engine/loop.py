"""The engine's thread: it shares the device between the decoder's steps and the image encoder."""

import math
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
from fastdeploy_vl.engine.request import Chunk, Draw, Request, Sample, fail_on_error
from fastdeploy_vl.engine.runner import Runner
from fastdeploy_vl.engine.scheduler import Scheduler
from fastdeploy_vl.engine.tasks import Encoding
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.ops import native

# After each step a busy encoder gets the time of this many decode steps for each waiting request. Streams
# then go on slowly, and most of their tokens wait for the larger batch that those requests will make.
_STEPS_PER_TURN = 19
_MAX_TURN_SECONDS = 1.0
_TIMED_STEPS = 8  # The fastest of this many recent decode steps is the unit of a turn.
_INITIAL_DECODE_SECONDS = 1e-3
# While the encoder runs by itself, the loop checks this often whether its pass is still wanted.
_CANCELLATION_SECONDS = 0.05

# These are the costs of a further row, as a share of a decode step with one row.
_ROW_COST = 0.2
_ROW_COST_WITH_EXPERTS = 0.45

_NOT_FINITE = (
    "the model computed NaN or infinity: its weights are damaged, or its values overflow float16, "
    "in which case dtype bfloat16 or float32 helps"
)


class Loop:
    """Owns the engine's thread. Any thread may call `submit` and `close`, and read the public attributes."""

    def __init__(self, model: EmbeddedModel, plan: MemoryPlan, scheduler: Scheduler, threads: int) -> None:
        self.scheduler = scheduler
        self.stopped = ""  # This says why the loop has stopped, once it has.
        self.encoded: Container[bytes] = ()  # These are the keys of the images whose features are cached.
        self._inbox: queue.SimpleQueue[Sequence[Request[Any]]] = queue.SimpleQueue()
        self._encodings: list[Encoding] = []  # These need no KV cache, so they bypass the scheduler.
        self._decode_seconds = deque([_INITIAL_DECODE_SECONDS], maxlen=_TIMED_STEPS)
        self._prefill_seconds = 0.0  # The last step took this long, if it was a prefill.
        # Speculative decoding needs the CPU kernels, since only they give a token the same numbers in any
        # batch.
        self._speculates = bool(model.placement.panel_width)
        self._row_cost = _ROW_COST_WITH_EXPERTS if model.config.mixture else _ROW_COST
        self._thread = threading.Thread(
            target=self._serve, name="engine", args=(model, plan, threads), daemon=True
        )
        self._thread.start()

    def submit(self, requests: Sequence[Request[Any]]) -> None:
        self._check_running()
        for request in requests:
            request.queued_at = time.perf_counter()
        self._inbox.put(requests)
        self._check_running()  # The thread may just have emptied the inbox for the last time.

    def _check_running(self) -> None:
        if not self._thread.is_alive() or self.stopped:
            reason = self.stopped or "a predictor does not survive a fork: make one in each process"
            raise FastDeployVLError(reason)

    def close(self) -> None:
        """Fails the requests that are still open, and frees the model."""
        if not self.stopped:
            self.stopped = "the predictor is closed"
        self._wake()
        # The garbage collector may call this on a thread that the engine's thread waits for.
        if not threading.current_thread().name.startswith(("engine", "images")):
            with devices.released():
                self._thread.join()

    def _wake(self) -> None:
        """Ends the thread's wait for new requests."""
        self._inbox.put(())

    def _serve(self, model: EmbeddedModel, plan: MemoryPlan, threads: int) -> None:
        """Runs steps on the engine's thread, until the loop is stopped."""
        encoder = EncoderStage(model, threads, self._wake)
        try:
            native.set_threads(threads)
            runner = Runner(model, plan)
            self.encoded = encoder.features.cached_keys
            stepped = False
            with paddle.no_grad():
                while not self.stopped:
                    timeout = self._wait_seconds(stepped=stepped, encoding=bool(encoder.requests))
                    self._collect_requests(timeout)
                    stepped = self._advance(runner, encoder)
        except BaseException as error:
            self.stopped = f"the engine stopped: {error!r}"
            raise
        finally:
            self._fail_open_requests()
            encoder.close()

    def _fail_open_requests(self) -> None:
        self._collect_requests(timeout=0)
        for request in (*self.scheduler.running, *self.scheduler.waiting, *self._encodings):
            request.job.fail(self.stopped)
        self.scheduler.retire()
        self.encoded = ()
        self._encodings = []

    def _wait_seconds(self, *, stepped: bool, encoding: bool) -> float | None:
        """Returns how long to leave the device to the encoder, or None to wait without a limit.

        The wait is cut short when the encoder's pass ends or a request arrives.
        """
        if not encoding:
            return 0 if stepped else None
        if not stepped:
            return _CANCELLATION_SECONDS
        waiting = max(len(self.scheduler.waiting), 1)
        turn = min(_STEPS_PER_TURN * waiting * min(self._decode_seconds), _MAX_TURN_SECONDS)
        # A turn is never shorter than the prefill before it, or a stream of prompts would starve the encoder.
        return max(turn, self._prefill_seconds)

    def _collect_requests(self, timeout: float | None) -> None:
        """Waits until the inbox holds something, and empties it."""
        while True:
            try:
                requests = self._inbox.get(timeout=timeout)
            except queue.Empty:
                return
            for request in requests:
                if isinstance(request, Encoding):
                    self._encodings.append(request)
                else:
                    self.scheduler.waiting.append(request)
            timeout = 0

    def _advance(self, runner: Runner, encoder: EncoderStage) -> bool:
        """Gives the encoder its next work and runs a step. Returns whether there was a step to run."""
        encoder.collect()
        self.scheduler.retire()
        # A free encoder goes to whichever came first, an encoding or a waiting request.
        oldest = self.scheduler.waiting[0].queued_at if self.scheduler.waiting else math.inf
        self._deliver_encodings(encoder, queued_before=oldest)
        chunks = self.scheduler.schedule(encoder.has_features)
        self._deliver_encodings(encoder, queued_before=math.inf)
        encoder.start()
        if not chunks:
            return False

        with encoder.paused():
            # A forward pass uses the int16 GEMM for all of its chunks or for none.
            for use_int16 in (False, True):
                group = [chunk for chunk in chunks if runner.uses_int16(chunk) == use_int16]
                if not group:
                    continue
                if self._speculates:
                    group = self.scheduler.with_drafts(group, self._row_cost)
                self._step(runner, group, encoding=bool(encoder.requests))
        self.scheduler.retire()
        return True

    def _deliver_encodings(self, encoder: EncoderStage, queued_before: float) -> None:
        """Answers the encodings whose features are ready. The others may join the encoder's next pass."""
        self._encodings = [request for request in self._encodings if not request.finished]
        for request in self._encodings:
            with fail_on_error([request]):
                if request.queued_at < queued_before and encoder.has_features(request, request.prompt.images):
                    encoder.wait_for_features(request)
                    request.deliver()

    def _step(self, runner: Runner, planned: Sequence[Chunk], *, encoding: bool) -> None:
        """Runs the planned step. On a GPU, decoding goes on from here for as long as nothing else happens."""
        start = time.perf_counter()
        chunks, draws = _gather_draws(planned)
        if not chunks:
            return
        with fail_on_error([chunk.request for chunk in chunks]):
            runner.start(chunks, draws)
            while chunks:
                next_chunks = []
                if runner.leaves_host_free and not encoding and self._inbox.empty():
                    next_chunks = self.scheduler.plan_ahead(chunks)
                draws = [draw for chunk in next_chunks for draw in chunk.request.draws(1)]
                samples = runner.finish(next_chunks, draws)
                self._commit(chunks, iter(samples))

                now = time.perf_counter()
                self._note_time(planned, now - start)
                chunks = next_chunks
                start = now

    def _commit(self, chunks: Sequence[Chunk], samples: Iterator[Sample]) -> None:
        """Gives each chunk's samples to its request."""
        for chunk in chunks:
            request = chunk.request
            draft_token = request.draft_tokens.pop(chunk.start, None)
            if _is_obsolete(chunk, draft_token):
                next(samples)
                continue
            own_samples = [next(samples) for _ in range(chunk.logit_count)]
            self.scheduler.blocks.mark_computed(request, chunk.end)
            with fail_on_error([request]):
                for sample in own_samples:
                    if sample.ids[0] < 0:
                        raise FastDeployVLError(_NOT_FINITE)
                    request.accept(sample)
                    request.next_logits += 1

    def _note_time(self, chunks: Sequence[Chunk], seconds: float) -> None:
        if all(chunk.decoding for chunk in chunks):
            self._decode_seconds.append(seconds)
            self._prefill_seconds = 0
        else:
            self._prefill_seconds = seconds
            tokens = sum(chunk.end - chunk.start for chunk in chunks)
            self.scheduler.seconds_per_token = seconds / tokens


def _gather_draws(planned: Sequence[Chunk]) -> tuple[list[Chunk], list[Draw]]:
    """Returns the chunks and their draws. A request that cannot make its draws fails, and is left out."""
    chunks = []
    draws = []
    for chunk in planned:
        with fail_on_error([chunk.request]):
            if chunk.logit_count:
                draws += chunk.request.draws(chunk.logit_count)
            chunks.append(chunk)
    return chunks, draws


def _is_obsolete(chunk: Chunk, draft_token: int | None) -> bool:
    """Tells whether a chunk was planned ahead for a request that has since ended or gone another way."""
    request = chunk.request
    if request.answered or chunk.end > len(request.token_ids):
        return True
    return draft_token is not None and draft_token != request.token_ids[chunk.start]
