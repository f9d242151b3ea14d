"""Defines a job as its caller sees it, and each of its requests as the scheduler does."""

import contextlib
import logging
import queue
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.ops.sampling import RowSettings

logger = logging.getLogger(__name__)
Output = TypeVar("Output")


def _ignore_output(_is_last: bool) -> None:
    pass


class Job(Generic[Output]):
    """The handle on submitted work, for any thread. Outputs come with the number of their choice."""

    def __init__(self, listener: Callable[[bool], object] = _ignore_output) -> None:
        """`listener` is told of each output, and whether it is a choice's last."""
        self.failed = False  # Cancelling sets this too.
        self._listener = listener
        self._outputs: queue.SimpleQueue[tuple[int, Output] | FastDeployVLError] = queue.SimpleQueue()

    def receive(self) -> tuple[int, Output]:
        """Waits for the next output."""
        output = self._outputs.get()
        if isinstance(output, FastDeployVLError):
            # This raises a copy, since this frame would keep the original in a reference cycle.
            raise type(output)(*output.args)
        return output

    def received(self) -> Iterator[tuple[int, Output]]:
        """Yields the outputs that are there already."""
        while not self._outputs.empty():
            yield self.receive()

    def cancel(self) -> None:
        self.fail("the request was cancelled")

    def fail(self, reason: str, kind: type[FastDeployVLError] = FastDeployVLError) -> None:
        self.failed = True
        self.put(kind(reason), last=True)

    def put(self, output: tuple[int, Output] | FastDeployVLError, *, last: bool) -> None:
        self._outputs.put(output)
        self._listener(last)


class Draw(NamedTuple):
    """A request's instructions for sampling from one row of logits."""

    settings: RowSettings
    adjustments: Array | None = None  # These are penalties and biases, as `ops.sampling.ADJUSTMENT`.
    allowed: Array | None = None  # This is a mask over the vocabulary.


class Sample(NamedTuple):
    """The outcome of a draw: the sampled token, and then as many top tokens as the draw asked for."""

    ids: list[int]
    logprobs: list[float]


class Request(Generic[Output]):
    """A sequence of tokens with its state in the scheduler. It belongs to the engine's thread."""

    def __init__(self, prompt: Prompt, job: Job[Output]) -> None:
        self.prompt = prompt
        self.job = job
        self.token_ids = list(prompt.token_ids)  # These are all tokens that the model is to read.
        self.next_logits = len(prompt.token_ids) - 1  # `accept` wants the sample of this position next.
        self.prefill_length = len(prompt.token_ids)  # This many tokens are known from the start.
        self.answered = False
        self.exact = False  # An exact request's prefill does without the int16 GEMM.
        self.queued_at = 0.0

        self.num_computed = 0  # This many tokens have their keys and values in `blocks`.
        self.num_cached: int | None = None  # The prefix cache supplied this many of them at the start.
        self.blocks: list[int] = []
        self.block_hashes: list[bytes] = []
        # This holds each image's features by its key, until the image's last row has been read.
        self.features: dict[bytes, Any] = {}
        self.encoding_seconds = 0.0
        self.draft_tokens: dict[int, int] = {}  # The current step verifies these. The keys are positions.

    @property
    def finished(self) -> bool:
        """Tells whether the request is answered or has failed. That never changes back."""
        return self.answered or self.job.failed

    @property
    def plans_ahead(self) -> bool:
        """Tells whether another draw follows the pending one, and does not depend on its outcome."""
        return False

    def propose_drafts(self, max_tokens: int) -> list[tuple[int, float]]:
        """Returns draft tokens, each with the probability that it and those before it are accepted."""
        return []

    def draws(self, count: int) -> list[Draw]:
        """Returns the draws for `count` rows of logits, from `next_logits` on."""
        raise NotImplementedError

    def accept(self, sample: Sample) -> None:
        """Takes the sample at `next_logits`. It may extend `token_ids`, put output, and finish."""
        raise NotImplementedError


class Chunk(NamedTuple):
    """The tokens of one request that a step computes."""

    request: Request[Any]
    start: int
    end: int

    @property
    def decoding(self) -> bool:
        """Tells whether the chunk is a single token after the prompt. Any other chunk is a prefill."""
        return self.end - self.start == 1 and self.start >= len(self.request.prompt.token_ids)

    @property
    def logit_count(self) -> int:
        """Counts the tokens at the chunk's end whose logits the request wants."""
        first_wanted = max(self.request.next_logits, self.start)
        return max(self.end - first_wanted, 0)


@contextlib.contextmanager
def fail_on_error(
    requests: Iterable[Request[Any]], caught: type[BaseException] = Exception
) -> Iterator[None]:
    """Catches an error, and fails these requests' jobs with it. Other jobs go on."""
    try:
        yield
    except caught as error:
        # Callers get only the message, since the traceback would keep the weights alive.
        logger.debug("A request failed", exc_info=True)
        reason = str(error) if isinstance(error, FastDeployVLError) else f"the model failed: {error!r}"
        kind = InputError if isinstance(error, InputError) else FastDeployVLError
        for request in requests:
            request.job.fail(reason, kind)
