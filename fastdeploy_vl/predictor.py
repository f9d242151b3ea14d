"""The Python interface to the embedded engine."""

import gc
import itertools
import os
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import CheckpointError, FastDeployVLError, InputError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.quantization import check_scheme
from fastdeploy_vl.core.reply import Piece, Reply
from fastdeploy_vl.core.runtime import collection_paused, release_free_memory
from fastdeploy_vl.core.validation import boolean, brief, listed, whole_number
from fastdeploy_vl.engine.blocks import BlockManager
from fastdeploy_vl.engine.engine import Engine
from fastdeploy_vl.engine.memory import Limits, plan_cache
from fastdeploy_vl.engine.request import Output, Request
from fastdeploy_vl.engine.scheduler import Scheduler
from fastdeploy_vl.engine.tasks import Encoding, Generation, Scoring
from fastdeploy_vl.inputs.embedding import ImageEmbedding
from fastdeploy_vl.inputs.images import ImageSource
from fastdeploy_vl.inputs.messages import Messages
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.layers.loading import check_tensors, load_weights
from fastdeploy_vl.layers.placement import choose_placement
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.registry import open_family

ProcessorKwargs = Mapping[str, Any] | None

_Self = TypeVar("_Self", bound="Predictor")
_GREEDY = SamplingParams(temperature=0)
_MAX_THREADS = 1024
_IMAGES_AT_ONCE = 8  # in `encode_images`: bounds the pixels held, and the pause for other requests


class Predictor:
    """A loaded model. Threads may share it, and their requests then batch together.

    docs/api.md describes the options. Without `params`, decoding is greedy.
    """

    @collection_paused()
    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: str = "auto",
        dtype: str = "auto",
        quantization: str | None = None,
        max_model_len: int | None = None,
        max_num_seqs: int = 32,
        max_num_batched_tokens: int = 2048,
        enable_prefix_caching: bool = True,
        kv_cache_bytes: int | None = None,
        mm_processor_kwargs: ProcessorKwargs = None,
        num_threads: int | None = None,
    ) -> None:
        check_scheme(quantization)
        boolean("enable_prefix_caching", enable_prefix_caching)
        limits = Limits(
            None if max_model_len is None else whole_number("max_model_len", max_model_len, 2),
            whole_number("max_num_seqs", max_num_seqs, 1),
            whole_number("max_num_batched_tokens", max_num_batched_tokens, 1),
            None if kv_cache_bytes is None else whole_number("kv_cache_bytes", kv_cache_bytes, 1),
        )
        threads = (
            host.usable_cores()
            if num_threads is None
            else whole_number("num_threads", num_threads, 1, _MAX_THREADS)
        )

        family = open_family(model)
        self._processor = family.processor()
        self._processor.options = self._processor.with_overrides(mm_processor_kwargs)
        tensors = family.tensors()
        if (stored := family.checkpoint.quantization) and quantization not in (None, stored):
            raise InputError(
                f"{model} is already quantized to {stored}: for {quantization}, use the original"
            )
        network = EmbeddedModel(family, choose_placement(device, dtype, tensors), stored or quantization)
        check_tensors(network, tensors)  # first, or a wrong size in config.json would read as short memory
        plan = plan_cache(network, limits)
        load_weights(network, tensors)
        self._processor.encoder_fingerprint = network.image_encoder.fingerprint()
        gc.collect(1)  # errors that the hub's client caught leave young cycles, which hold the model
        release_free_memory()  # parsing the tokenizer leaves tens of megabytes

        self._vocab_size, self._context = family.decoder.vocab_size, plan.context
        self._max_num_seqs = limits.max_num_seqs
        blocks = BlockManager(plan.blocks, prefix_caching=enable_prefix_caching)
        self._engine = Engine(
            network, plan, Scheduler(blocks, limits.max_num_seqs, limits.max_num_batched_tokens), threads
        )
        self._close = weakref.finalize(self, self._engine.close)

    @property
    def max_model_len(self) -> int:
        """The most tokens that a prompt and its reply can have together."""
        return self._context

    def chat(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        mm_processor_kwargs: ProcessorKwargs = None,
    ) -> Reply:
        return self._start(self._chat_prompt(messages, mm_processor_kwargs), params).wait()

    def stream(
        self,
        messages: Messages,
        params: SamplingParams | None = None,
        *,
        mm_processor_kwargs: ProcessorKwargs = None,
    ) -> "Stream":
        """One piece per token. Closing or dropping the iterator cancels the request."""
        return self._start(self._chat_prompt(messages, mm_processor_kwargs), params)

    def chat_batch(
        self,
        conversations: Sequence[Messages],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        mm_processor_kwargs: ProcessorKwargs = None,
    ) -> list[Reply]:
        """Replies in order. All conversations are checked before any runs. `params` may be one each."""
        if not isinstance(conversations, list | tuple):
            raise InputError(f"conversations must be a list of lists of messages, not {brief(conversations)}")
        each = list(
            map(_checked, params if isinstance(params, list | tuple) else [params] * len(conversations))
        )
        if len(each) != len(conversations):
            raise InputError(f"there are {len(conversations)} conversations but {len(each)} params")

        def prepare(index: int) -> Prompt:
            try:
                return self._chat_prompt(conversations[index], mm_processor_kwargs)
            except InputError as error:
                raise InputError(f"conversations[{index}]: {error}") from None

        # Only a window of prompts holds its pixels; later ones are prepared again in their turn.
        window = 2 * self._max_num_seqs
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
        mm_processor_kwargs: ProcessorKwargs = None,
    ) -> Reply:
        """Continues text already in the model's format, or token ids, with a placeholder per image."""
        arguments = () if images is None else listed("images", images), mm_processor_kwargs, self._context
        if isinstance(prompt, str):
            return self._start(self._processor.from_text([prompt], *arguments), params).wait()
        return self._start(
            self._processor.from_ids(self._token_ids("prompt", prompt), *arguments), params
        ).wait()

    def score(
        self, messages: Messages, token_ids: Sequence[int], *, mm_processor_kwargs: ProcessorKwargs = None
    ) -> list[float]:
        """The log-probability of each of `token_ids`, taken as the reply to `messages`."""
        targets = self._token_ids("token_ids", token_ids)
        prompt = self._chat_prompt(messages, mm_processor_kwargs)
        if (length := len(prompt.token_ids) + len(targets)) > self._context:
            raise InputError(
                f"the prompt and token_ids are too long: {length} tokens, in a context of {self._context}"
            )
        if not targets:
            return []
        return self._result(Scoring(self._within_vocabulary(prompt), targets))

    def encode_images(
        self, images: Sequence[ImageSource], *, mm_processor_kwargs: ProcessorKwargs = None
    ) -> list[ImageEmbedding]:
        """One embedding per image. A later request that passes it instead gets the same answer."""
        listed("images", images)
        processor, embeddings = self._processor, []
        options = processor.with_overrides(mm_processor_kwargs)
        for first in range(0, len(images), _IMAGES_AT_ONCE):
            numbered = enumerate(images[first : first + _IMAGES_AT_ONCE], first + 1)
            forms = [processor.alone(image, f"image {n}", options, self._context) for n, image in numbered]
            features = iter(self._result(Encoding(Prompt([], tuple(itertools.chain(*forms))))))
            for own in forms:
                embeddings.append(
                    ImageEmbedding.of(
                        [(next(features), f.expansion) for f in own], processor.encoder_fingerprint
                    )
                )
        return embeddings

    def close(self) -> None:
        """Frees the model. Requests that are still open fail."""
        self._close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def _result(self, request: Request[Output]) -> Output:
        try:
            self._engine.submit(request)
            return request.receive()
        finally:
            request.cancel()

    def _chat_prompt(self, messages: Messages, overrides: ProcessorKwargs) -> Prompt:
        return self._processor.from_messages(messages, overrides, self._context)

    def _token_ids(self, name: str, ids: object) -> list[int]:
        ids = ids.tolist() if isinstance(ids, np.ndarray) else ids
        if not isinstance(ids, list | tuple | range):
            raise InputError(f"{name} must be a list of token ids, not {brief(ids)}")
        if len(ids) > self._context:
            raise InputError(f"{name} is too long: {len(ids)} tokens, in a context of {self._context}")
        return [whole_number(f"each token id of {name}", token, 0, self._vocab_size - 1) for token in ids]

    def _within_vocabulary(self, prompt: Prompt) -> Prompt:
        """The kernels trust token ids."""
        if (largest := max(prompt.token_ids)) >= self._vocab_size:
            raise CheckpointError(
                f"the tokenizer gave id {largest}, but the model has {self._vocab_size} embeddings"
            )
        return prompt

    def _generation(self, prompt: Prompt, params: SamplingParams | None) -> Generation:
        return Generation(self._within_vocabulary(prompt), _checked(params), self._processor, self._context)

    def _start(self, prompt: Prompt, params: SamplingParams | None) -> "Stream":
        request = self._generation(prompt, params)
        self._engine.submit(request)
        return Stream(request, self)


class Stream(Iterator[Piece]):
    """The pieces of one reply. `close` may be called from any thread, and ends the iteration."""

    def __init__(self, request: Generation, owner: Predictor) -> None:
        self._request: Generation | None = request
        self._owner: Predictor | None = owner  # kept alive while the stream is open

    def __next__(self) -> Piece:
        if (request := self._request) is None:
            raise StopIteration
        try:
            piece = request.receive()
        except BaseException as error:
            if self._request is None and isinstance(error, FastDeployVLError):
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
        request, self._request = self._request, None
        if request:
            request.cancel()
        self._owner = None

    __del__ = close


def _checked(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams | None):
        raise InputError(f"params must be a SamplingParams, not {brief(params)}")
    return params or _GREEDY
