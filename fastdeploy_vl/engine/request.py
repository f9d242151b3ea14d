"""A request as the scheduler sees it."""

import queue
import time
from typing import Any, Generic, NamedTuple, TypeVar

from fastdeploy_vl.dtypes import Array
from fastdeploy_vl.errors import FastDeployVLError
from fastdeploy_vl.inputs.prompt import Prompt

Output = TypeVar("Output")


class Request(Generic[Output]):
    """Only `fail`, `cancel` and `receive` may be called from outside the engine's thread."""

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
        self._outputs: queue.SimpleQueue[Output | str] = queue.SimpleQueue()  # a str is why it failed

    def accept(self, logits: Array) -> None:
        """Takes the logits at `next_logits`; may extend `token_ids`, emit output, and finish."""
        raise NotImplementedError

    def is_finished(self) -> bool:
        return self.finished

    def emit(self, output: Output) -> None:
        self._outputs.put(output)

    def fail(self, reason: str) -> None:
        self.finished = True
        self._outputs.put(reason)

    def cancel(self) -> None:
        self.fail("the request was cancelled")

    def receive(self) -> Output:
        """Waits for the next output."""
        output = self._outputs.get()
        if isinstance(output, str):
            raise FastDeployVLError(output)
        return output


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
