"""The engine's whole interface: build a prompt, and `submit` it. Any thread may use it."""

import gc
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastdeploy_vl.checkpoint.identity import model_identity, with_adapter
from fastdeploy_vl.checkpoint.tensors import StoredTensor
from fastdeploy_vl.core import host
from fastdeploy_vl.core.dtypes import Array
from fastdeploy_vl.core.errors import CheckpointError, FastDeployVLError, InputError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.reply import Piece
from fastdeploy_vl.core.runtime import collection_paused, release_free_memory
from fastdeploy_vl.core.validation import brief, whole_number
from fastdeploy_vl.engine.adapters import load_adapters
from fastdeploy_vl.engine.blocks import BlockManager
from fastdeploy_vl.engine.loop import Loop
from fastdeploy_vl.engine.memory import MemoryPlan, plan_memory
from fastdeploy_vl.engine.options import EngineOptions
from fastdeploy_vl.engine.pipeline import choose_placements, plan_stages
from fastdeploy_vl.engine.request import Job, Request
from fastdeploy_vl.engine.scheduler import Scheduler
from fastdeploy_vl.engine.tasks import Encoding, Generation, ReplyPlan, Scoring
from fastdeploy_vl.inputs.builder import Caller, Overrides, PromptBuilder
from fastdeploy_vl.inputs.embedding import ImageEmbedding
from fastdeploy_vl.inputs.features import FeatureRules
from fastdeploy_vl.inputs.messages import Messages
from fastdeploy_vl.inputs.pending import PendingImage
from fastdeploy_vl.inputs.prompt import Adapter, Prompt
from fastdeploy_vl.layers.loading import check_tensors, load_weights
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.registry import open_family

__all__ = ["Engine", "EngineOptions", "Job", "Usage"]

_IMAGES_AT_ONCE = 8  # `encode` queues this many images at a time, which bounds the files that are held.


class Usage(NamedTuple):
    """The engine's load at one moment."""

    running: int  # These requests hold blocks of the KV cache.
    waiting: int
    blocks: int
    free_blocks: int
    preemptions: int


class _Unloaded(NamedTuple):
    """A model that has been checked, and whose weights are still on disk."""

    family: Family
    network: EmbeddedModel
    tensors: Mapping[str, StoredTensor]
    plan: MemoryPlan
    options: EngineOptions


class Engine:
    """A model, with the thread that runs its requests."""

    @collection_paused()
    def __init__(self, model: str | os.PathLike[str], options: EngineOptions, *, load: bool = True) -> None:
        """Checks the model and plans its memory. Without `load`, call `load` before building a prompt."""
        family = open_family(model, options.revision)
        self.processor = family.processor()
        tensors = family.tensors()
        self.image_options = self.processor.options.overridden(options.mm_processor_kwargs)
        scheme = _quantization_scheme(model, family.checkpoint.quantization, options.quantization)

        placements = choose_placements(options, family.decoder.layers, tensors)
        network = EmbeddedModel(family, placements[0], scheme)
        # This comes before any planning, or a wrong size in config.json would read as a lack of memory.
        check_tensors(network, tensors)
        if len(placements) > 1:
            stages = plan_stages(network, placements, options, self.image_options)
            network = EmbeddedModel(family, placements[0], scheme, stages)
        self._adapters = load_adapters(network, family, options.lora_modules or {}, os.fspath(model))
        plan = plan_memory(network, options, self.image_options)

        self._identity = model_identity(family.checkpoint, scheme)
        self.dtype = options.dtype
        self.checkpoint = replace(family.checkpoint, tensors={})
        self.max_model_len = plan.context
        self.max_num_seqs = options.max_num_seqs
        self.adapter_names = list(self._adapters)
        self.vocab_size = family.decoder.vocab_size
        self._hidden_size = family.decoder.hidden

        self._unloaded: _Unloaded | None = _Unloaded(family, network, tensors, plan, options)
        self._loading = threading.Lock()
        self._closed = False
        self._stop_loop: Callable[[], object] | None = None
        if load:
            self.load()

    def load(self) -> None:
        """Loads the weights and starts the engine, unless that has been done."""
        with self._loading:
            if self._unloaded and not self._closed:
                self._start(self._unloaded)
                self._unloaded = None
        if self._closed:
            self.close()  # It may have been closed while it was loading.
            if self._stop_loop is None:
                raise FastDeployVLError("the engine was closed")

    def close(self) -> None:
        """Makes open jobs fail, and frees the model."""
        self._closed = True
        if self._stop_loop:
            self._stop_loop()

    @collection_paused()
    def _start(self, unloaded: _Unloaded) -> None:
        family, network, tensors, plan, options = unloaded
        self._encoder_identity = family.encoder_identity()
        load_weights(network, tensors)
        # Embeddings and saved pages of version 1 identify the image encoder by this hash instead.
        self.fingerprint_v1 = network.image_encoder.fingerprint_v1()
        gc.collect(1)  # Errors that the hub's client caught leave young cycles, which hold the model.
        release_free_memory()  # Parsing the tokenizer leaves tens of megabytes.

        blocks = BlockManager(plan.blocks, prefix_caching=options.enable_prefix_caching)
        scheduler = Scheduler(blocks, options.max_num_seqs, plan.step_tokens, on_gpu=network.placement.on_gpu)
        threads = options.num_threads or host.usable_cores()
        self._loop = Loop(network, plan, scheduler, threads)
        self._stop_loop = weakref.finalize(self, self._loop.close)

    @property
    def stopped(self) -> str:
        """Says why the engine has stopped. It is empty while the engine runs."""
        return self._loop.stopped

    def usage(self) -> Usage:
        scheduler = self._loop.scheduler
        return Usage(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            blocks=scheduler.blocks.count,
            free_blocks=scheduler.blocks.free,
            preemptions=scheduler.preemptions,
        )

    def identity(self, lora: str | None = None) -> str:
        """Returns what identifies the model together with this adapter."""
        return with_adapter(self._identity, self._adapter(lora).digest)

    def prompts(
        self, overrides: Overrides = None, caller: Caller | None = None, lora: str | None = None
    ) -> PromptBuilder:
        """Returns a builder of prompts, which checks their cost from their text and their images' headers."""
        adapter = self._adapter(lora)
        options = self.image_options.overridden(overrides)
        # An `ImageEmbedding` is accepted only if it names one of these as the encoder that made it.
        accepted_encoders = [self._encoder_with(adapter)]
        if not adapter.tower_digest:  # The adapter leaves the image encoder unchanged.
            accepted_encoders.append(self.fingerprint_v1)
        features = FeatureRules(self._hidden_size, accepted_encoders.__contains__)
        return PromptBuilder(
            self.processor, options, self.max_model_len, caller or Caller(), features, adapter
        )

    def prepare(self, messages: Messages, overrides: Overrides = None, lora: str | None = None) -> Prompt:
        """Builds a prompt from chat messages."""
        return self.prompts(overrides, lora=lora).from_messages(messages)

    def prepare_formatted(
        self,
        prompt: str | Sequence[int],
        images: Sequence[Any],
        overrides: Overrides,
        lora: str | None = None,
    ) -> Prompt:
        """Builds a prompt from text in the model's format, or from token ids."""
        builder = self.prompts(overrides, lora=lora)
        if isinstance(prompt, str):
            return builder.from_text([prompt], images)
        return builder.from_ids(self.token_ids("prompt", prompt), images)

    def check_images(self, prompt: Prompt, passed_keys: set[bytes]) -> None:
        """Rejects a damaged image, as `submit` would, but keeps no pixels.

        The keys of good images are added to `passed_keys`. One whose key is there is not decoded again.
        """
        for image in prompt.images:
            if image.pending and image.key not in self._loop.encoded:
                image.pending.check(keep=False, passed=image.key in passed_keys)
                passed_keys.add(image.key)

    def submit(
        self,
        prompts: Sequence[Prompt],
        params: SamplingParams,
        choices: int = 1,
        job: Job[Piece] | None = None,
    ) -> Job[Piece]:
        """Queues `choices` replies to each prompt. The job numbers the choices of all prompts in a row.

        It waits until the schema is compiled and the images are checked. A caller that may leave meanwhile
        brings its own `job`.
        """
        if job is None:
            job = Job()
        plan = ReplyPlan(params, choices, self.processor, self.max_model_len, self.vocab_size)
        requests: list[Generation] = []
        for prompt, choice in itertools.product(prompts, range(choices)):
            requests.append(Generation(prompt, job, plan, choice, len(requests)))
        for first in range(0, len(requests), choices):
            self._queue(requests[first : first + choices])
        return job

    def score(self, prompt: Prompt, token_ids: Sequence[int], *, exact: bool = False) -> list[float]:
        """Waits for the log-probability of each token, taken as the reply. `exact` computes in float32."""
        targets = self.token_ids("token_ids", token_ids)
        length = len(prompt.token_ids) + len(targets)
        if length > self.max_model_len:
            raise self._too_long("the prompt with token_ids", length)
        if not targets:
            return []
        request = Scoring(prompt, targets, exact)
        try:
            self._queue([request])
            _, scores = request.job.receive()
            return scores
        finally:
            request.job.cancel()

    def encode(
        self, images: Sequence[Any], builder: PromptBuilder, job: Job[list[Array]] | None = None
    ) -> list[ImageEmbedding]:
        """Waits for each image's embedding, unless `job` is cancelled. `builder` comes from `prompts`."""
        if job is None:
            job = Job()
        embeddings = []
        try:
            for first in range(0, len(images), _IMAGES_AT_ONCE):
                embeddings += self._encode_group(images[first : first + _IMAGES_AT_ONCE], first, builder, job)
        finally:
            job.cancel()
        return embeddings

    def _encode_group(
        self, images: Sequence[Any], first_index: int, builder: PromptBuilder, job: Job[list[Array]]
    ) -> list[ImageEmbedding]:
        """Encodes images in one request.

        Some models process an image differently in a prompt that has many. Then both forms are encoded.
        """
        forms_by_image = [
            builder.image_forms(image, f"image {number}")
            for number, image in enumerate(images, first_index + 1)
        ]
        prompt = Prompt([], tuple(itertools.chain(*forms_by_image)))
        self._queue([Encoding(prompt, job)])
        _, all_features = job.receive()

        features = iter(all_features)
        encoder = self._encoder_with(builder.adapter)
        embeddings = []
        for forms in forms_by_image:
            encoded_forms = [(next(features), form.expansion) for form in forms]
            embeddings.append(ImageEmbedding.of(encoded_forms, encoder))
        return embeddings

    def token_ids(self, name: str, ids: object) -> list[int]:
        """Checks a caller's token ids, and returns them as a list. Errors call them `name`."""
        if isinstance(ids, np.ndarray):
            ids = ids.tolist()
        if not isinstance(ids, list | tuple | range):
            raise InputError(f"{name} must be a list of token ids, not {brief(ids)}")
        if len(ids) > self.max_model_len:
            raise self._too_long(name, len(ids))
        return [whole_number(f"each token id of {name}", token, 0, self.vocab_size - 1) for token in ids]

    def _too_long(self, subject: str, tokens: int) -> InputError:
        return InputError(f"{subject} is too long: {tokens} tokens, in a context of {self.max_model_len}")

    def _adapter(self, name: str | None) -> Adapter:
        if name is None:
            return Adapter()
        if not isinstance(name, str) or name not in self._adapters:
            known = ", ".join(self._adapters) or "none"
            raise InputError(f"there is no adapter {brief(name)}; lora_modules has {known}")
        return self._adapters[name]

    def _encoder_with(self, adapter: Adapter) -> bytes:
        """Returns what identifies the image encoder together with the adapter's changes to it."""
        return bytes.fromhex(with_adapter(self._encoder_identity.hex(), adapter.tower_digest))

    def _queue(self, requests: Sequence[Request[Any]]) -> None:
        """Checks the prompt that these requests share, and hands them to the engine's thread."""
        prompt = requests[0].prompt
        job = requests[0].job
        largest_id = max(prompt.token_ids, default=0)
        if largest_id >= self.vocab_size:  # The kernels trust the ids.
            raise CheckpointError(
                f"the tokenizer gave id {largest_id}, but the model has {self.vocab_size} embeddings"
            )
        for image in self._new_images(prompt):
            image.check(cancelled=lambda: job.failed)
        self._loop.submit(requests)

    def _new_images(self, prompt: Prompt) -> list[PendingImage]:
        """Returns each image of the prompt whose features are not cached, once."""
        pending = {image.key: image.pending for image in prompt.images if image.pending}
        return [image for key, image in pending.items() if key not in self._loop.encoded]


def _quantization_scheme(model: str | os.PathLike[str], stored: str | None, wanted: str | None) -> str | None:
    """Returns the checkpoint's own scheme if it has one, and rejects a request for another."""
    if not stored:
        return wanted
    if wanted not in (None, stored):
        raise InputError(f"{model} is already quantized to {stored}: for {wanted}, use the original")
    return stored
