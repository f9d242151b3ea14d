"""A request as the scheduler sees it."""

import queue
import time
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.inputs.prompt import Prompt

Output = TypeVar("Output")


class Request(Generic[Output]):
    """Only `fail`, `cancel`, `receive` and `received` may be called from outside the engine's thread."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.token_ids = list(prompt.token_ids)  # all that the model is to read
        self.next_logits = len(prompt.token_ids) - 1  # the position whose logits `accept` wants next
        self.finished = False  # once set, it stays set
        self.queued_at = time.perf_counter()

        self.num_computed = 0  # tokens whose keys and values are in `blocks`
        self.num_cached: int | None = None  # of those, how many the prefix cache supplied at the start
        self.blocks: list[int] = []
        self.block_hashes: list[bytes] = []
        self.features: dict[bytes, Any] = {}  # by image key, until the image's last row has been read
        self._outputs: queue.SimpleQueue[Output | FastDeployVLError] = queue.SimpleQueue()
        self.listener: Callable[[bool], object] = bool  # told of each output, and whether it is the last

    def accept(self, logits: Array) -> None:
        """Takes the logits at `next_logits`; may extend `token_ids`, emit output, and finish."""
        raise NotImplementedError

    def is_finished(self) -> bool:
        return self.finished

    def emit(self, output: Output) -> None:
        self._outputs.put(output)
        self.listener(self.finished)

    def fail(self, reason: str, kind: type[FastDeployVLError] = FastDeployVLError) -> None:
        self.finished = True
        self._outputs.put(kind(reason))
        self.listener(True)

    def cancel(self) -> None:
        self.fail("the request was cancelled")

    def receive(self) -> Output:
        """Waits for the next output."""
        output = self._outputs.get()
        if isinstance(output, FastDeployVLError):
            raise type(output)(*output.args)  # a new one: this frame would keep the old one in a cycle
        return output

    def received(self) -> Iterator[Output]:
        """The outputs that are there already."""
        while not self._outputs.empty():
            yield self.receive()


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
        return max(self.end - self.request.next_logits, 0)
