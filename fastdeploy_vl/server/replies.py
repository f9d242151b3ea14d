"""Turns the engine's output into OpenAI's JSON.

A `Reply` is one finished choice, and a `Piece` is one step of a streamed choice. Their logprobs map token ids
to values, likeliest first.
"""

import itertools
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from fastdeploy_vl.core.reply import Piece, Reply
from fastdeploy_vl.inputs.processor import Processor
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.server.requests import CompletionRequest, GenerationRequest

Json = dict[str, Any]
# This is a token with the logprobs at its position, by token id. A prompt's first token has none.
_ScoredToken = tuple[int, Mapping[int, float] | None]

_MIN_LOGPROB = -9999.0  # This is OpenAI's stand-in for minus infinity, which JSON lacks.


class Completion(ABC):
    """The answer to one request, whole or in chunks.

    Each prompt has `n` choices in a row, so the choice `index` belongs to the prompt `index // n`.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]  # This is the `object` field of a whole answer.
    chunk_object: ClassVar[str]  # This is the `object` field of a chunk.

    def __init__(
        self, request: GenerationRequest, model: str, request_id: str, processor: Processor[Any]
    ) -> None:
        self._request = request
        self._processor = processor
        self._header = {"id": f"{self.id_prefix}-{request_id}", "created": int(time.time()), "model": model}

    def whole(self, replies: Sequence[Reply]) -> Json:
        """Returns the answer to a request that does not stream."""
        choices = [
            {"index": index, **self._content(index, replies), "finish_reason": reply.finish_reason}
            for index, reply in enumerate(replies)
        ]
        return self._header | {"object": self.whole_object, "choices": choices, "usage": self.usage(replies)}

    def opening_chunks(self, prompts: Sequence[Prompt]) -> list[Json]:
        """Returns the chunks that a stream begins with, before any token is generated."""
        return []

    def chunk_of(self, index: int, piece: Piece) -> Json:
        """Returns the chunk that streams a piece of the choice `index`."""
        finish_reason = piece.reply.finish_reason if piece.reply else None
        return self._chunk(index, self._delta(index, piece), finish_reason)

    def usage_chunk(self, replies: Sequence[Reply]) -> Json:
        """Returns the chunk that ends a stream with its usage."""
        return self._header | {"object": self.chunk_object, "choices": [], "usage": self.usage(replies)}

    def usage(self, replies: Sequence[Reply]) -> Json:
        """Counts the tokens. A prompt counts once, however many choices it has."""
        first_choices = replies[:: self._request.n]
        prompt_tokens = sum(len(reply.prompt_token_ids) for reply in first_choices)
        cached_tokens = sum(reply.num_cached_tokens for reply in first_choices)
        completion_tokens = sum(len(reply.token_ids) for reply in replies)
        usage = token_counts(prompt_tokens, completion_tokens)
        usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
        return usage

    @abstractmethod
    def _content(self, index: int, replies: Sequence[Reply]) -> Json:
        """Returns the fields of the choice `index` in a whole answer."""

    @abstractmethod
    def _delta(self, index: int, piece: Piece) -> Json:
        """Returns the fields of the choice `index` in a chunk."""

    def _chunk(self, index: int, content: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": index, "logprobs": None, **content, "finish_reason": finish_reason}
        return self._header | {"object": self.chunk_object, "choices": [choice]}

    def _token_text(self, token: int) -> str:
        return self._processor.token_bytes(token).decode(errors="replace")

    def _prompt_logprobs(self, reply: Reply) -> Json:
        """Returns the field `prompt_logprobs` in vLLM's shape, or no field if it was not asked for."""
        top_count = self._request.prompt_logprobs
        if top_count is None or not reply.prompt_logprobs:
            return {}
        entries = []
        for token, logprobs in zip(reply.prompt_token_ids, reply.prompt_logprobs, strict=True):
            entries.append(None if logprobs is None else self._ranked(logprobs, token, top_count))
        return {"prompt_logprobs": entries}

    def _ranked(self, logprobs: Mapping[int, float], prompt_token: int, top_count: int) -> Json:
        """Lists the likeliest tokens and the prompt's own, which has no rank unless it is among them."""
        ranked = {}
        for rank, (token, logprob) in enumerate(logprobs.items(), 1):
            is_top = rank <= top_count
            if is_top or token == prompt_token:
                ranked[str(token)] = {
                    "logprob": max(logprob, _MIN_LOGPROB),
                    "rank": rank if is_top else None,
                    "decoded_token": self._token_text(token),
                }
        return ranked


class ChatCompletion(Completion):
    """The answer of /v1/chat/completions."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def whole(self, replies: Sequence[Reply]) -> Json:
        return super().whole(replies) | self._prompt_logprobs(replies[0])

    def opening_chunks(self, prompts: Sequence[Prompt]) -> list[Json]:
        return [
            self._chunk(index, {"delta": {"role": "assistant", "content": ""}})
            for index in range(self._request.n)
        ]

    def _content(self, index: int, replies: Sequence[Reply]) -> Json:
        reply = replies[index]
        return {"message": {"role": "assistant", "content": reply.text}, "logprobs": self._logprobs(reply)}

    def _delta(self, index: int, piece: Piece) -> Json:
        return {"delta": {"content": piece.text}, "logprobs": self._logprobs(piece)}

    def _logprobs(self, output: Reply | Piece) -> Json | None:
        if output.logprobs is None or output.token_logprobs is None:
            return None
        content = []
        for token, logprob, top in zip(output.token_ids, output.token_logprobs, output.logprobs, strict=True):
            entry = self._logprob_entry(token, logprob)
            entry["top_logprobs"] = [self._logprob_entry(other, value) for other, value in top.items()]
            content.append(entry)
        return {"content": content, "refusal": None}

    def _logprob_entry(self, token: int, logprob: float) -> Json:
        data = self._processor.token_bytes(token)
        return {
            "token": data.decode(errors="replace"),
            "logprob": max(logprob, _MIN_LOGPROB),
            "bytes": list(data),
        }


class TextCompletion(Completion):
    """The answer of /v1/completions.

    A request whose `max_tokens` is 0 only echoes. The engine still samples one token, which is left out.
    """

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    _request: CompletionRequest

    def __init__(self, request: CompletionRequest, sent_prompts: Sequence[Any], *others: Any) -> None:
        """`sent_prompts` are the request's prompts as the client sent them: texts or token ids.

        `others` are the base class's `model`, `request_id` and `processor`.
        """
        super().__init__(request, *others)
        self._sent_prompts = sent_prompts
        self._only_echoes = not request.max_tokens
        self._next_offsets = Counter[int]()  # This counts each choice's characters so far.

    def whole(self, replies: Sequence[Reply]) -> Json:
        whole = super().whole(replies)
        if self._only_echoes:
            for choice in whole["choices"]:
                choice["finish_reason"] = "length"
        return whole

    def opening_chunks(self, prompts: Sequence[Prompt]) -> list[Json]:
        if not self._request.echo:
            return []
        choices = len(prompts) * self._request.n
        return [self._chunk(index, {"text": self._echoed_text(index)}) for index in range(choices)]

    def usage(self, replies: Sequence[Reply]) -> Json:
        usage = super().usage(replies)
        if self._only_echoes:
            usage |= token_counts(usage["prompt_tokens"], 0)
        return usage

    def _echoed_text(self, index: int) -> str:
        if not self._request.echo:
            return ""
        prompt = self._sent_prompts[index // self._request.n]
        return prompt if isinstance(prompt, str) else self._processor.tokenizer.decode(prompt)

    def _content(self, index: int, replies: Sequence[Reply]) -> Json:
        # Only a prompt's first choice has the prompt's logprobs.
        first_choice = replies[index - index % self._request.n]
        echoed: list[_ScoredToken] = []
        if self._request.echo:
            prompt_logprobs = first_choice.prompt_logprobs or ()
            echoed = list(zip(first_choice.prompt_token_ids, prompt_logprobs, strict=False))
        content = self._delta(index, replies[index], echoed)
        content["text"] = self._echoed_text(index) + content["text"]
        return content | self._prompt_logprobs(first_choice)

    def _delta(self, index: int, piece: Piece | Reply, echoed: Sequence[_ScoredToken] = ()) -> Json:
        scored = list(echoed)
        if not self._only_echoes and piece.logprobs and piece.token_logprobs:
            generated = zip(piece.token_ids, piece.token_logprobs, piece.logprobs, strict=True)
            for token, logprob, top in generated:
                scored.append((token, top | {token: logprob}))
        logprobs = None
        if self._request.logprobs is not None:
            logprobs = self._logprobs(index, scored, echoing=bool(echoed))
        return {"text": "" if self._only_echoes else piece.text, "logprobs": logprobs}

    def _logprobs(self, index: int, scored: Sequence[_ScoredToken], *, echoing: bool) -> Json:
        tokens = [token for token, _ in scored]
        token_logprobs: list[float | None] = []
        top_logprobs: list[dict[str, float] | None] = []
        for token, logprobs in scored:
            if logprobs is None:
                token_logprobs.append(None)
                top_logprobs.append(None)
            else:
                token_logprobs.append(max(logprobs[token], _MIN_LOGPROB))
                top_logprobs.append(self._by_token_text(logprobs, token))
        return {
            "tokens": [self._token_text(token) for token in tokens],
            "token_logprobs": token_logprobs,
            "top_logprobs": top_logprobs,
            "text_offset": self._advance_offsets(index, tokens, echoing=echoing),
        }

    def _advance_offsets(self, index: int, tokens: Sequence[int], *, echoing: bool) -> list[int]:
        """Returns where each of a choice's next tokens begins in its text, in characters."""
        added_bos = self._added_bos(index) if echoing else ()
        widths = []
        for position, token in enumerate(tokens):
            if position < len(added_bos) and token == added_bos[position]:
                widths.append(0)
            else:
                widths.append(_count_characters(self._processor.token_bytes(token)))
        offsets = list(itertools.accumulate(widths, initial=self._next_offsets[index]))
        self._next_offsets[index] = offsets.pop()
        return offsets

    def _added_bos(self, index: int) -> Sequence[int]:
        """Returns the model's BOS tokens, unless the echoed text spells them out."""
        bos_ids = self._processor.bos_ids
        bos_text = "".join(self._token_text(token) for token in bos_ids)
        return () if self._echoed_text(index).startswith(bos_text) else bos_ids

    def _by_token_text(self, logprobs: Mapping[int, float], own_token: int) -> dict[str, float]:
        """Returns the logprobs of the likeliest tokens and of `own_token`, by the tokens' text.

        Tokens that are parts of characters can decode to the same text. The likeliest of them is kept.
        """
        top_count = self._request.logprobs or 0
        by_text: dict[str, float] = {}
        for rank, (token, logprob) in enumerate(logprobs.items()):
            if rank < top_count or token == own_token:
                by_text.setdefault(self._token_text(token), max(logprob, _MIN_LOGPROB))
        return by_text


def token_counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def _count_characters(utf8: bytes) -> int:
    """Counts the characters that begin in these bytes. A continuation byte has the form 0b10xxxxxx."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)
