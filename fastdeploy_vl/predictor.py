"""The Python interface to the embedded engine."""

import os
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.reply import Piece, Reply
from fastdeploy_vl.core.validation import brief, listed
from fastdeploy_vl.engine.engine import Engine, EngineOptions, Job
from fastdeploy_vl.inputs.builder import Overrides
from fastdeploy_vl.inputs.embedding import ImageEmbedding
from fastdeploy_vl.inputs.features import split_features
from fastdeploy_vl.inputs.images import ImageSource
from fastdeploy_vl.inputs.messages import Messages, with_images
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.inputs.public_tokenizer import PublicTokenizer

_Self = TypeVar("_Self", bound="Predictor")


class Predictor:
    """A loaded model. Threads may share it, and their requests then batch together.

    docs/api.md describes the options.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        revision: str | None = None,
        lora_modules: Mapping[str, str | os.PathLike[str]] | None = None,
        device: str = "auto",
        pipeline_parallel_size: int = EngineOptions.pipeline_parallel_size,
        dtype: str = "auto",
        quantization: str | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = EngineOptions.max_num_seqs,
        max_num_batched_tokens: int = EngineOptions.max_num_batched_tokens,
        enable_prefix_caching: bool = True,
        kv_cache_bytes: int | None = None,
        gpu_memory_utilization: float = EngineOptions.gpu_memory_utilization,
        mm_processor_kwargs: Overrides = None,
        num_threads: int | None = None,
    ) -> None:
        arguments = locals()  # Each field of `EngineOptions` is a keyword argument of the same name.
        options = EngineOptions(**{name: arguments[name] for name in EngineOptions.__annotations__})
        self.engine = Engine(model, options)
        self.tokenizer = PublicTokenizer(self.engine.processor)

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self.engine.max_model_len

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        images: Sequence[ImageSource | ImageEmbedding] | None = None,
        mm_processor_kwargs: Overrides = None,
        lora: str | None = None,
    ) -> Reply:
        """Returns the reply to `messages`. `images` fill their empty parts `{"type": "image"}`, in order."""
        return self._start(self._prepare(messages, images, mm_processor_kwargs, lora), params).wait()

    def stream(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        images: Sequence[ImageSource | ImageEmbedding] | None = None,
        mm_processor_kwargs: Overrides = None,
        lora: str | None = None,
    ) -> "Stream":
        """Streams the reply, one piece per token. Closing or dropping the iterator cancels the request."""
        return self._start(self._prepare(messages, images, mm_processor_kwargs, lora), params)

    def chat_batch(
        self,
        conversations: Sequence[Messages],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        mm_processor_kwargs: Overrides = None,
        lora: str | Sequence[str | None] | None = None,
    ) -> list[Reply]:
        """Returns a reply for each conversation, in order. All are checked before any runs.

        `params` and `lora` may each be one value for all conversations, or a list with one for each.
        """
        if not isinstance(conversations, list | tuple):
            raise InputError(f"conversations must be a list of lists of messages, not {brief(conversations)}")
        count = len(conversations)
        all_params = [_checked_params(each) for each in _one_each("params", params, count)]
        adapters = _one_each("adapters in lora", lora, count)
        checked_image_keys: set[bytes] = set()

        def prepare(index: int) -> Prompt:
            try:
                prompt = self.engine.prepare(conversations[index], mm_processor_kwargs, adapters[index])
                self.engine.check_images(prompt, checked_image_keys)
            except InputError as error:
                raise InputError(f"conversations[{index}]: {error}") from None
            return prompt

        # Only a window of prompts holds its images. Later ones are prepared again in their turn.
        window = 2 * self.engine.max_num_seqs
        prompts = map(prepare, range(count))
        ready = {index: prompt for index, prompt in enumerate(prompts) if index < window or not prompt.images}

        def take_prompt(index: int) -> Prompt:
            return ready.pop(index) if index in ready else prepare(index)

        replies: list[Reply] = []
        streams: deque[Stream] = deque()
        try:
            for index, own_params in enumerate(all_params):
                if len(streams) == window:
                    replies.append(streams.popleft().wait())
                streams.append(self._start(take_prompt(index), own_params))
            return replies + [stream.wait() for stream in streams]
        finally:
            for stream in streams:
                stream.close()

    def generate(
        self,
        prompt: str | Sequence[int],
        images: Sequence[Any] | Mapping[str, Any] | None = None,
        params: SamplingParams | None = None,
        *,
        mm_processor_kwargs: Overrides = None,
        lora: str | None = None,
    ) -> Reply:
        """Continues text already in the model's format, or token ids, with a placeholder per image.

        An image may also be an `ImageEmbedding`, or just the array of features that the image encoder gives
        for it. One array may hold the features of all images.
        """
        if images is None:
            images = ()
        else:
            images = listed("images", split_features(images, self.engine.processor.grid_unit))
        stream = self._start(self.engine.prepare_formatted(prompt, images, mm_processor_kwargs, lora), params)
        return stream.wait()

    def score(
        self,
        messages: Messages,
        token_ids: Sequence[int],
        *,
        images: Sequence[ImageSource | ImageEmbedding] | None = None,
        mm_processor_kwargs: Overrides = None,
        lora: str | None = None,
    ) -> list[float]:
        """Returns the log-probability of each of `token_ids`, taken as the reply to `messages`."""
        return self.engine.score(self._prepare(messages, images, mm_processor_kwargs, lora), token_ids)

    def encode_images(
        self, images: Sequence[ImageSource], *, mm_processor_kwargs: Overrides = None, lora: str | None = None
    ) -> list[ImageEmbedding]:
        """Returns an embedding for each image. A request gets the same answer with it as with the image."""
        sources = listed("images", images)
        builder = self.engine.prompts(mm_processor_kwargs, lora=lora)
        return self.engine.encode(sources, builder)

    def close(self) -> None:
        """Frees the model. Requests that are still open fail."""
        self.engine.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _prepare(self, messages: Messages, images: object, overrides: Overrides, lora: str | None) -> Prompt:
        if images is not None:
            messages = with_images(messages, listed("images", images))
        return self.engine.prepare(messages, overrides, lora)

    def _start(self, prompt: Prompt, params: SamplingParams | None) -> "Stream":
        job = self.engine.submit([prompt], _checked_params(params))
        return Stream(job, self.engine)


class Stream(Iterator[Piece]):
    """The pieces of one reply. `close` may be called from any thread, and ends the iteration."""

    def __init__(self, job: Job[Piece], engine: Engine) -> None:
        self._job: Job[Piece] | None = job
        self._engine: Engine | None = engine  # This keeps the engine alive while the stream is open.

    def __next__(self) -> Piece:
        job = self._job
        if job is None:
            raise StopIteration
        try:
            _, piece = job.receive()
        except BaseException as error:
            if self._job is None and isinstance(error, FastDeployVLError):
                raise StopIteration from None  # The stream was closed during the wait.
            self.close()
            raise
        if piece.reply:
            self.close()
        return piece

    def wait(self) -> Reply:
        """Reads the remaining pieces, and returns the whole reply."""
        for piece in self:
            if piece.reply:
                return piece.reply
        raise FastDeployVLError("the stream is closed")

    def close(self) -> None:
        job = self._job
        self._job = None
        if job:
            job.cancel()
        self._engine = None

    __del__ = close


def _one_each(name: str, value: object, conversations: int) -> Sequence[Any]:
    """Returns a value for each conversation. A single value serves them all."""
    values = value if isinstance(value, list | tuple) else [value] * conversations
    if len(values) != conversations:
        raise InputError(f"there are {conversations} conversations but {len(values)} {name}")
    return values


def _checked_params(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise InputError(f"params must be a SamplingParams, not {brief(params)}")
    return params or SamplingParams()
