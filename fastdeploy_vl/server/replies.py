"""Replies and pieces in OpenAI's shapes."""

import itertools
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from fastdeploy_vl.core.reply import Piece, Reply
from fastdeploy_vl.inputs.processor import Processor
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.server.requests import CompletionRequest, GenerationRequest

Json = dict[str, Any]

_MIN_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Completion(ABC):
    """The answer to one request, whole or in chunks. Choices are numbered through all its prompts."""

    prefix: ClassVar[str]
    kinds: ClassVar[tuple[str, str]]  # the `object` of the whole, and of a chunk

    def __init__(
        self, request: GenerationRequest, model: str, request_id: str, processor: Processor[Any]
    ) -> None:
        self._request, self._processor = request, processor
        self._head = {"id": f"{self.prefix}-{request_id}", "created": int(time.time()), "model": model}

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            {"index": index, **self._content(index, replies), "finish_reason": reply.finish_reason}
            for index, reply in enumerate(replies)
        ]
        return self._head | {"object": self.kinds[0], "choices": choices, "usage": self.usage(replies)}

    def openings(self, prompts: Sequence[Prompt]) -> list[Json]:
        return []

    def step(self, index: int, piece: Piece) -> Json:
        return self._chunk(
            index, self._delta(index, piece), piece.reply.finish_reason if piece.reply else None
        )

    def closing(self, replies: Sequence[Reply]) -> Json:
        return self._head | {"object": self.kinds[1], "choices": [], "usage": self.usage(replies)}

    def usage(self, replies: Sequence[Reply]) -> Json:
        firsts = replies[:: self._request.n]
        prompt, cached = (
            sum(len(r.prompt_token_ids) for r in firsts),
            sum(r.num_cached_tokens for r in firsts),
        )
        return counts(prompt, sum(len(r.token_ids) for r in replies)) | {
            "prompt_tokens_details": {"cached_tokens": cached}
        }

    @abstractmethod
    def _content(self, index: int, replies: Sequence[Reply]) -> Json: ...

    @abstractmethod
    def _delta(self, index: int, piece: Piece) -> Json: ...

    def _chunk(self, index: int, content: Json, reason: str | None = None) -> Json:
        choice = {"index": index, "logprobs": None, **content, "finish_reason": reason}
        return self._head | {"object": self.kinds[1], "choices": [choice]}

    def _name(self, token: int) -> str:
        return self._processor.token_bytes(token).decode(errors="replace")

    def _prompt_logprobs(self, reply: Reply) -> Json:
        """In vLLM's shape. A token that is not among the best has no rank."""
        if (top := self._request.prompt_logprobs) is None or not reply.prompt_logprobs:
            return {}
        entries = [
            None
            if logprobs is None
            else {
                str(token): {
                    "logprob": max(logprob, _MIN_LOGPROB),
                    "rank": rank if rank <= top else None,
                    "decoded_token": self._name(token),
                }
                for rank, (token, logprob) in enumerate(logprobs.items(), 1)
                if rank <= top or token == own
            }
            for own, logprobs in zip(reply.prompt_token_ids, reply.prompt_logprobs, strict=True)
        ]
        return {"prompt_logprobs": entries}


class ChatCompletion(Completion):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def whole(self, replies: Sequence[Reply]) -> Json:
        return super().whole(replies) | self._prompt_logprobs(replies[0])

    def openings(self, prompts: Sequence[Prompt]) -> list[Json]:
        return [
            self._chunk(index, {"delta": {"role": "assistant", "content": ""}})
            for index in range(self._request.n)
        ]

    def _content(self, index: int, replies: Sequence[Reply]) -> Json:
        return {
            "message": {"role": "assistant", "content": replies[index].text},
            "logprobs": self._logprobs(replies[index]),
        }

    def _delta(self, index: int, piece: Piece) -> Json:
        return {"delta": {"content": piece.text}, "logprobs": self._logprobs(piece)}

    def _logprobs(self, steps: Reply | Piece) -> Json | None:
        if steps.logprobs is None or steps.token_logprobs is None:
            return None
        content = [
            self._token(token, logprob) | {"top_logprobs": list(itertools.starmap(self._token, best.items()))}
            for token, logprob, best in zip(
                steps.token_ids, steps.token_logprobs, steps.logprobs, strict=True
            )
        ]
        return {"content": content, "refusal": None}

    def _token(self, token: int, logprob: float) -> Json:
        data = self._processor.token_bytes(token)
        return {
            "token": data.decode(errors="replace"),
            "logprob": max(logprob, _MIN_LOGPROB),
            "bytes": list(data),
        }


class TextCompletion(Completion):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")
    _request: CompletionRequest

    def __init__(self, request: CompletionRequest, texts: Sequence[Any], *others: Any) -> None:
        """`texts` are the request's prompts, as they were sent."""
        super().__init__(request, *others)
        self._prompts, self._offsets = texts, Counter[int]()

    def whole(self, replies: Sequence[Reply]) -> Json:
        whole = super().whole(replies)
        for choice in whole["choices"] if not self._request.max_tokens else ():
            choice["finish_reason"] = "length"
        return whole

    def openings(self, prompts: Sequence[Prompt]) -> list[Json]:
        indices = range(len(prompts) * self._request.n) if self._request.echo else ()
        return [self._chunk(index, {"text": self._echo(index)}) for index in indices]

    def usage(self, replies: Sequence[Reply]) -> Json:
        usage = super().usage(replies)
        return usage if self._request.max_tokens else usage | counts(usage["prompt_tokens"], 0)

    def _echo(self, index: int) -> str:
        prompt = self._prompts[index // self._request.n] if self._request.echo else ""
        return prompt if isinstance(prompt, str) else self._processor.tokenizer.decode(prompt)

    def _content(self, index: int, replies: Sequence[Reply]) -> Json:
        first = replies[index - index % self._request.n]  # which alone has the prompt's logprobs
        echoed = (
            zip(first.prompt_token_ids, first.prompt_logprobs or (), strict=False)
            if self._request.echo
            else ()
        )
        content = self._delta(index, replies[index], echoed)
        return content | {"text": self._echo(index) + content["text"]} | self._prompt_logprobs(first)

    def _delta(
        self, index: int, piece: Piece | Reply, echoed: Iterable[tuple[int, Mapping[int, float] | None]] = ()
    ) -> Json:
        steps, wanted = list(echoed), bool(self._request.max_tokens)
        echoing = bool(steps)
        if wanted and piece.logprobs and piece.token_logprobs:
            own = zip(piece.token_ids, piece.token_logprobs, piece.logprobs, strict=True)
            steps += [(token, best | {token: logprob}) for token, logprob, best in own]
        logprobs = None if self._request.logprobs is None else self._logprobs(index, steps, echoing)
        return {"text": piece.text if wanted else "", "logprobs": logprobs}

    def _logprobs(
        self, index: int, steps: Sequence[tuple[int, Mapping[int, float] | None]], echoing: bool
    ) -> Json:
        names = [self._name(token) for token, _ in steps]
        bos, widths = self._processor.bos_ids, []
        added = len(bos) if echoing and not self._echo(index).startswith("".join(map(self._name, bos))) else 0
        for place, (token, _) in enumerate(steps):
            starts = (byte & 0xC0 != 0x80 for byte in self._processor.token_bytes(token))  # of characters
            widths.append(0 if place < added and token == bos[place] else sum(starts))
        *offsets, self._offsets[index] = itertools.accumulate(widths, initial=self._offsets[index])
        return {
            "tokens": names,
            "token_logprobs": [best and max(best[token], _MIN_LOGPROB) for token, best in steps],
            "top_logprobs": [best and self._by_name(best, token) for token, best in steps],
            "text_offset": offsets,
        }

    def _by_name(self, logprobs: Mapping[int, float], own: int) -> dict[str, float]:
        """Parts of characters share a name, which the likeliest keeps."""
        named: dict[str, float] = {}
        for rank, (token, logprob) in enumerate(logprobs.items()):
            if rank < (self._request.logprobs or 0) or token == own:
                named.setdefault(self._name(token), max(logprob, _MIN_LOGPROB))
        return named


def counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
