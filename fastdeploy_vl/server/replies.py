"""Replies and pieces in OpenAI's shapes."""

import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastdeploy_vl.core.reply import Piece, Reply

Json = dict[str, Any]

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Completion:
    """The answer to one request, whole or in chunks."""

    def __init__(self, model: str, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            {
                "index": index,
                "message": {"role": "assistant", "content": reply.text},
                "logprobs": self._logprobs(reply),
                "finish_reason": reply.finish_reason,
            }
            for index, reply in enumerate(replies)
        ]
        return self._head | {"object": "chat.completion", "choices": choices, "usage": usage(replies)}

    def opening(self, index: int) -> Json:
        return self._chunk(index, {"role": "assistant", "content": ""})

    def step(self, index: int, piece: Piece) -> Json:
        finish_reason = piece.reply.finish_reason if piece.reply else None
        return self._chunk(index, {"content": piece.text}, self._logprobs(piece), finish_reason)

    def closing(self, replies: Sequence[Reply]) -> Json:
        return self._head | {"object": "chat.completion.chunk", "choices": [], "usage": usage(replies)}

    def _chunk(
        self, index: int, delta: Json, logprobs: Json | None = None, reason: str | None = None
    ) -> Json:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def _logprobs(self, steps: Reply | Piece) -> Json | None:
        if steps.logprobs is None or steps.token_logprobs is None:
            return None
        content = [
            self._token(token, logprob) | {"top_logprobs": self._tokens(best)}
            for token, logprob, best in zip(
                steps.token_ids, steps.token_logprobs, steps.logprobs, strict=True
            )
        ]
        return {"content": content, "refusal": None}

    def _tokens(self, logprobs: Mapping[int, float]) -> list[Json]:
        return [self._token(token, logprob) for token, logprob in logprobs.items()]

    def _token(self, token: int, logprob: float) -> Json:
        data = self._token_bytes(token)
        text = data.decode(errors="replace")
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(data)}


def usage(replies: Sequence[Reply]) -> Json:
    return counts(len(replies[0].prompt_token_ids), sum(len(reply.token_ids) for reply in replies)) | {
        "prompt_tokens_details": {"cached_tokens": replies[0].num_cached_tokens}
    }


def counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
