"""The backend that asks our own engine, within this process."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.reply import Piece
from fastdeploy_vl.documents.backends.interface import (
    Chunk,
    Chunks,
    Result,
    Stream,
    messages_of,
    no_repeat_fields,
    response_format,
    token_limit,
)
from fastdeploy_vl.models.recipe import Question

if TYPE_CHECKING:
    from fastdeploy_vl.engine.engine import Engine, Job
    from fastdeploy_vl.inputs.builder import Caller


class Embedded:
    crops_at_once = 16  # The engine batches them, and queues what does not fit.

    def __init__(
        self,
        engine: "Engine",
        max_tokens: int | None,
        lora: str | None = None,
        caller: "Caller | None" = None,
    ) -> None:
        self.engine = engine
        self.lora = lora
        self.context = engine.max_model_len
        image_options = engine.image_options.model_dump(mode="json")
        # This JSON changes with anything about the model that may change a reply.
        self.identity: object = [engine.identity(lora), engine.dtype, image_options, engine.max_model_len]
        self._max_tokens = max_tokens
        self._caller = caller
        self._jobs: set[Job[Piece]] = set()
        self._closed = False

    def attempt(self, work: Callable[[Stream], Result]) -> Result:
        return work(self.stream)

    def stream(self, question: Question) -> Chunks:
        job = self._submit(question)
        self._jobs.add(job)
        try:
            while not self._closed:
                _, piece = job.receive()
                finish_reason = piece.reply.finish_reason if piece.reply else None
                yield Chunk(piece.text, finish_reason, piece.token_logprobs or ())
                if piece.reply:
                    return
            raise FastDeployVLError("the reading was cancelled")
        finally:
            self._jobs.discard(job)
            job.cancel()

    def close(self) -> None:
        """Cancels this backend's requests, from any thread. The engine keeps running."""
        self._closed = True
        for job in list(self._jobs):
            job.cancel()

    def _submit(self, question: Question) -> "Job[Piece]":
        self.engine.load()
        params = SamplingParams(
            max_tokens=token_limit(self._max_tokens, question),
            logprobs=0,
            skip_special_tokens=False if question.special_tokens else None,
            prediction=question.prediction,
            response_format=response_format(question),
            **no_repeat_fields(question, self.engine.processor.tokenizer.id_of),
        )
        image = {"type": "image", "image": question.image} if question.image else None
        messages = messages_of(image, question.prompt)
        prompt = self.engine.prompts(question.options, self._caller, self.lora).from_messages(messages)
        return self.engine.submit([prompt], params)
