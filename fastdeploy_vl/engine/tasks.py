"""What a request can ask for: a reply, the likelihood of a given one, or images' features."""

import time
from collections.abc import Sequence
from typing import Any

from fastdeploy_vl.core.arrays import to_array
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.params import SamplingParams, json_schema
from fastdeploy_vl.core.reply import FinishReason, Piece, Reply, Timings
from fastdeploy_vl.decoding.grammar import Grammar, schema_grammar
from fastdeploy_vl.decoding.text import TextStream
from fastdeploy_vl.engine.request import Request
from fastdeploy_vl.engine.sampler import Sampler, best_entries, log_softmax
from fastdeploy_vl.inputs.processor import Processor
from fastdeploy_vl.inputs.prompt import Prompt


class Generation(Request[Piece]):
    """Emits a piece per token."""

    def __init__(
        self, prompt: Prompt, params: SamplingParams, processor: Processor[Any], context: int
    ) -> None:
        super().__init__(prompt)
        self._top = params.logprobs
        self._max_length = min(context, len(prompt.token_ids) + (params.max_tokens or context))
        self._stop_ids = {*(params.stop_token_ids or ()), *(() if params.ignore_eos else processor.stop_ids)}
        self._hidden_ids = processor.hidden_ids(params.skip_special_tokens)
        schema = json_schema(params.response_format)
        self._grammar = (
            None if schema is None else Grammar(schema_grammar(schema), processor, self._hidden_ids)
        )
        self._sampler = Sampler(params, prompt.token_ids)
        self._text = TextStream(processor.tokenizer.decode, params.stop or ())
        self._logprobs: list[dict[int, float]] = []
        self._token_logprobs: list[float] = []
        self._first_token = 0.0

    def accept(self, logits: Array) -> None:
        token = self._sampler.sample(logits, self._grammar.allowed(len(logits)) if self._grammar else None)
        self.token_ids.append(token)
        self._first_token = self._first_token or time.perf_counter() - self.queued_at
        if self._top is not None:
            logprobs = log_softmax(logits)
            self._logprobs.append(best_entries(logprobs, self._top))
            self._token_logprobs.append(float(logprobs[token]))

        is_stop = token in self._stop_ids
        text = "" if is_stop or token in self._hidden_ids else self._text.add(token)
        if not (is_stop or self._text.stopped or len(self.token_ids) >= self._max_length):
            if self._grammar:
                self._grammar.advance(token)
            return self._emit_piece(text)
        self.finished = True
        text += self._text.flush()
        return self._emit_piece(text, self._reply("stop" if is_stop or self._text.stopped else "length"))

    def _emit_piece(self, text: str, reply: Reply | None = None) -> None:
        self.emit(
            Piece(
                text,
                self.token_ids[-1:],
                reply,
                self._logprobs[-1:] or None,
                self._token_logprobs[-1:] or None,
            )
        )

    def _reply(self, finish_reason: FinishReason) -> Reply:
        return Reply(
            text=self._text.text,
            token_ids=self.token_ids[len(self.prompt.token_ids) :],
            prompt_token_ids=self.prompt.token_ids,
            finish_reason=finish_reason,
            logprobs=None if self._top is None else self._logprobs,
            token_logprobs=None if self._top is None else self._token_logprobs,
            num_cached_tokens=self.num_cached or 0,
            timings=Timings(self._first_token, time.perf_counter() - self.queued_at),
        )


class Scoring(Request[list[float]]):
    """Emits, once, the log-probability of each target token."""

    def __init__(self, prompt: Prompt, targets: Sequence[int]) -> None:
        super().__init__(prompt)
        self.token_ids += targets[:-1]
        self._targets = targets
        self._scores: list[float] = []

    def accept(self, logits: Array) -> None:
        self._scores.append(float(log_softmax(logits)[self._targets[len(self._scores)]]))
        if len(self._scores) == len(self._targets):
            self.finished = True
            self.emit(self._scores)


class Encoding(Request[list[Array]]):
    """Emits, once, the float32 features of each of its prompt's images. The decoder never sees it."""

    def deliver(self) -> None:
        self.finished = True
        self.emit([to_array(self.features[image.key].astype("float32")) for image in self.prompt.images])
