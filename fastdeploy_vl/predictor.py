"""The Python interface to the embedded engine."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TypeVar

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.reply import Piece, Reply
from fastdeploy_vl.core.validation import brief, listed
from fastdeploy_vl.engine.engine import Engine, EngineOptions, Job
from fastdeploy_vl.inputs.builder import Overrides
from fastdeploy_vl.inputs.embedding import ImageEmbedding
from fastdeploy_vl.inputs.images import ImageSource
from fastdeploy_vl.inputs.messages import Messages
from fastdeploy_vl.inputs.prompt import Prompt

_Self = TypeVar("_Self", bound="Predictor")


class Predictor:
    """A loaded model. Threads may share it, and their requests then batch together.

    docs/api.md describes the options.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        dtype: str = "auto",
        quantization: str | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = EngineOptions.max_num_seqs,
        max_num_batched_tokens: int = EngineOptions.max_num_batched_tokens,
        enable_prefix_caching: bool = True,
        kv_cache_bytes: int | None = None,
        mm_processor_kwargs: Overrides = None,
        num_threads: int | None = None,
    ) -> None:
        given = locals()
        self.engine = Engine(
            model, EngineOptions(**{name: given[name] for name in EngineOptions.__annotations__})
        )

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self.engine.max_model_len

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        mm_processor_kwargs: Overrides = None,
    ) -> Reply:
        return self._start(self.engine.prepare(messages, mm_processor_kwargs), params).wait()

    def stream(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        mm_processor_kwargs: Overrides = None,
    ) -> "Stream":
        """One piece per token. Closing or dropping the iterator cancels the request."""
        return self._start(self.engine.prepare(messages, mm_processor_kwargs), params)

    def chat_batch(
        self,
        conversations: Sequence[Messages],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        mm_processor_kwargs: Overrides = None,
    ) -> list[Reply]:
        """Replies in order. All conversations are checked before any runs. `params` may be one each."""
        if not isinstance(conversations, list | tuple):
            raise InputError(f"conversations must be a list of lists of messages, not {brief(conversations)}")
        each = list(
            map(_checked, params if isinstance(params, list | tuple) else [params] * len(conversations))
        )
        if len(each) != len(conversations):
            raise InputError(f"there are {len(conversations)} conversations but {len(each)} params")

        sound: set[bytes] = set()

        def prepare(index: int) -> Prompt:
            try:
                prompt = self.engine.prepare(conversations[index], mm_processor_kwargs)
                self.engine.check_images(prompt, sound)
            except InputError as error:
                raise InputError(f"conversations[{index}]: {error}") from None
            return prompt

        # Only a window of prompts holds its images; later ones are prepared again in their turn.
        window = 2 * self.engine.max_num_seqs
        prompts = map(prepare, range(len(each)))
        ready = {index: prompt for index, prompt in enumerate(prompts) if index < window or not prompt.images}
        replies: list[Reply] = []
        streams: deque[Stream] = deque()
        try:
            for index, own_params in enumerate(each):
                if len(streams) == window:
                    replies.append(streams.popleft().wait())
                streams.append(
                    self._start(ready.pop(index) if index in ready else prepare(index), own_params)
                )
            return replies + [stream.wait() for stream in streams]
        finally:
            for stream in streams:
                stream.close()

    def generate(
        self,
        prompt: str | Sequence[int],
        images: Sequence[ImageSource | ImageEmbedding] | None = None,
        params: SamplingParams | None = None,
        *,
        mm_processor_kwargs: Overrides = None,
    ) -> Reply:
        """Continues text already in the model's format, or token ids, with a placeholder per image."""
        images = () if images is None else listed("images", images)
        return self._start(self.engine.prepare_formatted(prompt, images, mm_processor_kwargs), params).wait()

    def score(
        self, messages: Messages, token_ids: Sequence[int], *, mm_processor_kwargs: Overrides = None
    ) -> list[float]:
        """The log-probability of each of `token_ids`, taken as the reply to `messages`."""
        return self.engine.score(self.engine.prepare(messages, mm_processor_kwargs), token_ids)

    def encode_images(
        self, images: Sequence[ImageSource], *, mm_processor_kwargs: Overrides = None
    ) -> list[ImageEmbedding]:
        """One embedding per image. A later request that passes it instead gets the same answer."""
        return self.engine.encode(listed("images", images), mm_processor_kwargs)

    def close(self) -> None:
        """Frees the model. Requests that are still open fail."""
        self.engine.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _start(self, prompt: Prompt, params: SamplingParams | None) -> "Stream":
        return Stream(self.engine.submit(prompt, _checked(params)), self.engine)


class Stream(Iterator[Piece]):
    """The pieces of one reply. `close` may be called from any thread, and ends the iteration."""

    def __init__(self, job: Job[Piece], engine: Engine) -> None:
        self._job: Job[Piece] | None = job
        self._engine: Engine | None = engine  # kept alive while the stream is open

    def __next__(self) -> Piece:
        if (job := self._job) is None:
            raise StopIteration
        try:
            _, piece = job.receive()
        except BaseException as error:
            if self._job is None and isinstance(error, FastDeployVLError):
                raise StopIteration from None  # closed during the wait
            self.close()
            raise
        if piece.reply:
            self.close()
        return piece

    def wait(self) -> Reply:
        for piece in self:
            if piece.reply:
                return piece.reply
        raise FastDeployVLError("the stream is closed")

    def close(self) -> None:
        job, self._job = self._job, None
        if job:
            job.cancel()
        self._engine = None

    __del__ = close


def _checked(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise InputError(f"params must be a SamplingParams, not {brief(params)}")
    return params or SamplingParams()
