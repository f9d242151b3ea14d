"""Where a page is sent. Here is the embedded engine; `remote` and `pool` have servers."""

from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.reply import Piece
from fastdeploy_vl.models.recipe import Question

if TYPE_CHECKING:
    from fastdeploy_vl.engine.engine import Engine, Job
    from fastdeploy_vl.inputs.builder import Caller


class Chunk(NamedTuple):
    text: str
    finish_reason: str | None = None
    logprobs: Sequence[float] = ()


Chunks: TypeAlias = Generator[Chunk, None, None]
Stream: TypeAlias = Callable[[Question], Chunks]  # a greedy reply; closing it stops the decoding
Result = TypeVar("Result")

_MOST_CROP_TOKENS = 2000


class Backend(Protocol):
    identity: object  # JSON that changes with the model
    context: int  # in tokens
    crops_at_once: int  # of one page's second readings

    def identity_v1(self) -> object:
        """As the keys of saved pages of version 1 have it."""

    def attempt(self, work: Callable[[Stream], Result]) -> Result:
        """If `work` fails, it may be begun again on another server."""


class Embedded:
    crops_at_once = 16

    def __init__(
        self,
        engine: "Engine",
        max_tokens: int | None,
        lora: str | None = None,
        caller: "Caller | None" = None,
    ) -> None:
        self._engine, self._max_tokens, self._lora, self._caller = engine, max_tokens, lora, caller
        self._limits = [engine.image_options.model_dump(mode="json"), engine.max_model_len]
        self.identity: object = [engine.identity(lora), engine.dtype, *self._limits]
        self.context, self._closed = engine.max_model_len, False
        self._jobs: set[Job[Piece]] = set()

    def identity_v1(self) -> object:
        if self._lora:  # those pages were read without one
            return self.identity
        engine = self._engine  # the scores tell decoders apart
        scores = engine.score(
            engine.prepare([{"role": "user", "content": "Hi"}]), [10, 20, 30, 40], exact=True
        )
        return [engine.fingerprint_v1.hex(), [round(score, 3) for score in scores], *self._limits]

    def attempt(self, work: Callable[[Stream], Result]) -> Result:
        return work(self.stream)

    def stream(self, question: Question) -> Chunks:
        messages = messages_of({"type": "image", "image": question.image}, question.prompt)
        params = SamplingParams(
            max_tokens=token_limit(self._max_tokens, question),
            logprobs=0,
            skip_special_tokens=False if question.special_tokens else None,
            prediction=question.prediction,
            response_format=response_format(question),
        )
        prompt = self._engine.prompts(question.options, self._caller, self._lora).from_messages(messages)
        job, reply = self._engine.submit([prompt], params), None
        self._jobs.add(job)
        try:
            while not reply:
                if self._closed:
                    raise FastDeployVLError("the reading was cancelled")
                _, piece = job.receive()
                reason = reply.finish_reason if (reply := piece.reply) else None
                yield Chunk(piece.text, reason, piece.token_logprobs or ())
        finally:
            self._jobs.discard(job)
            job.cancel()

    def close(self) -> None:
        """Cancels its own requests, from any thread. The engine stays."""
        self._closed = True
        for job in list(self._jobs):
            job.cancel()


def token_limit(max_tokens: int | None, question: Question) -> int | None:
    """A server may refuse a limit that its context has no room for, so a crop's large one is not sent."""
    own = question.most_tokens if (question.most_tokens or 0) <= _MOST_CROP_TOKENS else None
    return min(filter(None, (None if question.about_fields else max_tokens, own)), default=None)


def messages_of(image: dict[str, Any], prompt: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [image, {"type": "text", "text": prompt}]}]


def response_format(question: Question) -> dict[str, Any] | None:
    if not question.schema:
        return None
    return {"type": "json_schema", "json_schema": {"name": "fields", "schema": dict(question.schema)}}
