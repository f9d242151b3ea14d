"""Describes what an engine's process must do. Peers import this, so it needs only the standard library."""

from dataclasses import dataclass, field
from typing import Any, Protocol

OURS = "fastdeploy-vl"
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Point:
    """One measurement: `requests` at once, each with `images` or else `prompt_tokens` random ids."""

    requests: int = 1
    images: int = 1
    prompt_tokens: int = 0


@dataclass(frozen=True)
class Job:
    engine: str
    program: str  # an interpreter, or llama-server
    model: str
    dtype: str
    threads: int
    tokens: int  # in each reply
    repeats: int
    requests: int  # at once, when the throughput of a batch is measured
    prompt_tokens: int  # 0 for the image workload
    image: str
    vocab_size: int
    context: int  # enough for the longest request
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    scaling: dict[str, list[int]] = field(default_factory=dict)  # the values to measure on each axis
    quantization: str | None = None
    gguf: str | None = None  # the folder of llama.cpp's model files
    eager: bool = False  # vLLM runs without torch.compile.
    random_weights: bool = False  # The model is one of `tools.shapes`.

    @property
    def max_requests(self) -> int:
        return max([self.requests, *self.scaling.get("requests", [])])

    @property
    def max_images(self) -> int:
        return max(self.scaling.get("tiles", [1]))

    @property
    def has_images(self) -> bool:
        return not self.prompt_tokens or "tiles" in self.scaling

    def point(self, axis: str = "requests", value: int = 1) -> Point:
        """Returns the measurement at `value` along an axis of scaling."""
        if axis == "context":
            return Point(images=0, prompt_tokens=value)
        if axis == "tiles":
            return Point(images=value)
        images = 0 if self.prompt_tokens else 1
        return Point(requests=value, images=images, prompt_tokens=self.prompt_tokens)


@dataclass(frozen=True)
class Request:
    """PNG files and a question, or token ids alone."""

    images: list[bytes]
    question: str
    token_ids: list[int]


@dataclass(frozen=True)
class Served:
    """The token counts and times of one finished request."""

    prompt_tokens: int
    tokens: int
    first: float  # `time.perf_counter` at the first token
    last: float  # and at the last token


class Engine(Protocol):
    pid: int  # of the process that holds the weights
    version: str

    def serve(self, requests: list[Request], tokens: int) -> list[Served]:
        """Runs the requests together, for exactly `tokens` greedy tokens each."""

    def close(self) -> None: ...
