"""A job as its caller sees it, and each of its requests as the scheduler does."""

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


class Job(Generic[Output]):
    """The handle on submitted work, for any thread. Outputs come with the number of their choice."""

    def __init__(self, listener: Callable[[bool], object] = bool) -> None:
        """`listener` is told of each output, and whether it is a choice's last."""
        self.failed = False  # or cancelled
        self._listener = listener
        self._outputs: queue.SimpleQueue[tuple[int, Output] | FastDeployVLError] = queue.SimpleQueue()

    def receive(self) -> tuple[int, Output]:
        """Waits for the next output."""
        output = self._outputs.get()
        if isinstance(output, FastDeployVLError):
            raise type(output)(*output.args)  # a new one: this frame would keep the old one in a cycle
        return output

    def received(self) -> Iterator[tuple[int, Output]]:
        """The outputs that are there already."""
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
    """What a request wants of one row of logits."""

    settings: RowSettings
    adjustments: Array | None = None  # of `ops.sampling.ADJUSTMENT`
    allowed: Array | None = None  # for each token


class Sample(NamedTuple):
    """The draw's token and then the best ones, as many as it asked for."""

    ids: list[int]
    logprobs: list[float]


class Request(Generic[Output]):
    """One sequence. It belongs to the engine's thread."""

    def __init__(self, prompt: Prompt, job: Job[Output]) -> None:
        self.prompt, self.job = prompt, job
        self.token_ids = list(prompt.token_ids)  # all that the model is to read
        self.next_logits = len(prompt.token_ids) - 1  # the position whose sample `accept` wants next
        self.prefill_length = len(prompt.token_ids)  # the tokens that are known from the start
        self.answered = False
        self.exact = False  # its prompt is read without int16 products
        self.queued_at = 0.0

        self.num_computed = 0  # tokens whose keys and values are in `blocks`
        self.num_cached: int | None = None  # of those, how many the prefix cache supplied at the start
        self.blocks: list[int] = []
        self.block_hashes: list[bytes] = []
        self.features: dict[bytes, Any] = {}  # by image key, until the image's last row has been read
        self.encoding_seconds = 0.0
        self.guessed: dict[int, int] = {}  # by position, the tokens that this step tries out

    @property
    def finished(self) -> bool:
        """Once it is, it stays so."""
        return self.answered or self.job.failed

    @property
    def plans_ahead(self) -> bool:
        """Whether a draw follows the one that is awaited, and does not depend on its outcome."""
        return False

    def guesses(self, most: int) -> list[tuple[int, float]]:
        """Tokens that may come next, each with the chance that it and those before it are right."""
        return []

    def draws(self, count: int) -> list[Draw]:
        """For the logits from `next_logits` on."""
        raise NotImplementedError

    def accept(self, sample: Sample) -> None:
        """May extend `token_ids`, put output, and finish."""
        raise NotImplementedError


class Chunk(NamedTuple):
    """The tokens of one request that a step computes."""

    request: Request[Any]
    start: int
    end: int

    @property
    def decoding(self) -> bool:
        return self.end - self.start == 1 and self.start >= len(self.request.prompt.token_ids)

    @property
    def logit_count(self) -> int:
        """For how many of its last tokens the request wants logits."""
        return max(self.end - max(self.request.next_logits, self.start), 0)


@contextlib.contextmanager
def failing(requests: Iterable[Request[Any]], caught: type[BaseException] = Exception) -> Iterator[None]:
    """An error ends these requests' jobs, and no others."""
    try:
        yield
    except caught as error:
        # Callers get only the message, since the traceback would keep the weights alive.
        logger.debug("A request failed", exc_info=True)
        reason = str(error) if isinstance(error, FastDeployVLError) else f"the model failed: {error!r}"
        for request in requests:
            request.job.fail(reason, InputError if isinstance(error, InputError) else FastDeployVLError)
