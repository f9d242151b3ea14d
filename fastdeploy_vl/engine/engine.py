"""The engine's whole interface: `prepare` a prompt, and `submit` it. Any thread may use it."""

import gc
import itertools
import os
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastdeploy_vl.checkpoint.identity import encoder_identity, model_identity
from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import CheckpointError, InputError
from fastdeploy_vl.core.params import SamplingParams
from fastdeploy_vl.core.reply import Piece
from fastdeploy_vl.core.runtime import collection_paused, release_free_memory
from fastdeploy_vl.core.validation import brief, whole_number
from fastdeploy_vl.engine.blocks import BlockManager
from fastdeploy_vl.engine.loop import Loop
from fastdeploy_vl.engine.memory import plan_memory
from fastdeploy_vl.engine.options import EngineOptions
from fastdeploy_vl.engine.request import Job, Output, Request
from fastdeploy_vl.engine.scheduler import Scheduler
from fastdeploy_vl.engine.tasks import Encoding, Generation, ReplyPlan, Scoring
from fastdeploy_vl.inputs.builder import Caller, Overrides, PromptBuilder
from fastdeploy_vl.inputs.embedding import ImageEmbedding
from fastdeploy_vl.inputs.messages import Messages
from fastdeploy_vl.inputs.pending import PendingImage
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.layers.loading import check_tensors, expected_shapes, load_weights
from fastdeploy_vl.layers.placement import choose_placement
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.registry import open_family

__all__ = ["Engine", "EngineOptions", "Job", "Usage"]

_IMAGES_AT_ONCE = 8  # in `encode`: bounds the files that are held


class Usage(NamedTuple):
    running: int  # requests that hold blocks
    waiting: int
    blocks: int
    free_blocks: int
    preemptions: int


class Engine:
    @collection_paused()
    def __init__(self, model: str | os.PathLike[str], options: EngineOptions) -> None:
        family = open_family(model)
        self.processor, tensors = family.processor(), family.tensors()
        self.image_options = self.processor.options.overridden(options.mm_processor_kwargs)
        checkpoint, stored = family.checkpoint, family.checkpoint.quantization
        if stored and options.quantization not in (None, stored):
            raise InputError(
                f"{model} is already quantized to {stored}: for {options.quantization}, use the original"
            )
        scheme = stored or options.quantization
        network = EmbeddedModel(family, choose_placement(options.device, options.dtype, tensors), scheme)
        check_tensors(network, tensors)  # first, or a wrong size in config.json would read as short memory
        plan = plan_memory(network, options)
        self.identity, self.dtype = model_identity(checkpoint, scheme), options.dtype
        tower = {name: tensors[name] for name in expected_shapes(network.image_encoder)}
        self._encoder = encoder_identity(checkpoint, tower)
        load_weights(network, tensors)
        self.fingerprint_v1 = network.image_encoder.fingerprint_v1()
        gc.collect(1)  # errors that the hub's client caught leave young cycles, which hold the model
        release_free_memory()  # parsing the tokenizer leaves tens of megabytes

        self.checkpoint = replace(checkpoint, tensors={})
        self.max_model_len, self.max_num_seqs = plan.context, options.max_num_seqs
        self._vocab_size = family.decoder.vocab_size
        encoders = self._encoder, self.fingerprint_v1
        self._prompts = PromptBuilder(self.processor, self.image_options, plan.context, Caller(), encoders)
        blocks = BlockManager(plan.blocks, prefix_caching=options.enable_prefix_caching)
        scheduler = Scheduler(blocks, options.max_num_seqs, plan.step_tokens, on_gpu=network.placement.on_gpu)
        self._loop = Loop(network, plan, scheduler, options.num_threads or host.usable_cores())
        self.close = weakref.finalize(self, self._loop.close)  # open jobs fail, and the model is freed

    @property
    def stopped(self) -> str:
        """Why, once it has."""
        return self._loop.stopped

    def usage(self) -> Usage:
        scheduler = self._loop.scheduler
        counts = len(scheduler.running), len(scheduler.waiting), scheduler.blocks.count, scheduler.blocks.free
        return Usage(*counts, scheduler.preemptions)

    def prepare(
        self, messages: Messages, overrides: Overrides = None, caller: Caller | None = None
    ) -> Prompt:
        """Checks a prompt's cost, from its text and its images' headers."""
        return replace(self._prompts, caller=caller or Caller()).overridden(overrides).from_messages(messages)

    def prepare_formatted(
        self, prompt: str | Sequence[int], images: Sequence[Any], overrides: Overrides
    ) -> Prompt:
        """The same for text in the model's format, or token ids."""
        builder = self._prompts.overridden(overrides)
        if isinstance(prompt, str):
            return builder.from_text([prompt], images)
        return builder.from_ids(self._token_ids("prompt", prompt), images)

    def check_images(self, prompt: Prompt, sound: set[bytes]) -> None:
        """Raises for a damaged one, as submitting would. `sound` gathers the keys of those that passed."""
        for image in prompt.images:
            if image.pending and image.key not in self._loop.encoded:
                image.pending.check(keep=False, passed=image.key in sound)
                sound.add(image.key)

    def submit(
        self, prompt: Prompt, params: SamplingParams, choices: int = 1, job: Job[Piece] | None = None
    ) -> Job[Piece]:
        """Waits for the schema and the images. A caller that may leave meanwhile brings its own `job`."""
        job, plan = (
            job or Job(),
            ReplyPlan(params, choices, self.processor, self.max_model_len, self._vocab_size),
        )
        self._queue([Generation(prompt, job, plan, choice) for choice in range(choices)])
        return job

    def score(self, prompt: Prompt, token_ids: Sequence[int], *, exact: bool = False) -> list[float]:
        """Waits for the log-probability of each token, taken as the reply. `exact` is in float32."""
        targets = self._token_ids("token_ids", token_ids)
        if (length := len(prompt.token_ids) + len(targets)) > self.max_model_len:
            raise self._too_long("the prompt with token_ids", length)
        return self._result(Scoring(prompt, targets, exact)) if targets else []

    def encode(self, images: Sequence[Any], overrides: Overrides) -> list[ImageEmbedding]:
        """Waits for an embedding of each."""
        builder, embeddings = self._prompts.overridden(overrides), []
        for first in range(0, len(images), _IMAGES_AT_ONCE):
            numbered = enumerate(images[first : first + _IMAGES_AT_ONCE], first + 1)
            forms = [builder.without_prompt(image, f"image {number}") for number, image in numbered]
            features = iter(self._result(Encoding(Prompt([], tuple(itertools.chain(*forms))), Job())))
            pairs = ([(next(features), form.expansion) for form in own] for own in forms)
            embeddings += [ImageEmbedding.of(own, self._encoder) for own in pairs]
        return embeddings

    def _queue(self, requests: Sequence[Request[Any]]) -> None:
        prompt = requests[0].prompt
        if (largest := max(prompt.token_ids, default=0)) >= self._vocab_size:  # the kernels trust ids
            raise CheckpointError(
                f"the tokenizer gave id {largest}, but the model has {self._vocab_size} embeddings"
            )
        for image in self._new_images(prompt):
            image.check(lambda: requests[0].job.failed)
        self._loop.submit(requests)

    def _new_images(self, prompt: Prompt) -> list[PendingImage]:
        pending = {image.key: image.pending for image in prompt.images if image.pending}
        return [image for key, image in pending.items() if key not in self._loop.encoded]

    def _result(self, request: Request[Output]) -> Output:
        try:
            self._queue([request])
            return request.job.receive()[1]
        finally:
            request.job.cancel()

    def _token_ids(self, name: str, ids: object) -> list[int]:
        ids = ids.tolist() if isinstance(ids, np.ndarray) else ids
        if not isinstance(ids, list | tuple | range):
            raise InputError(f"{name} must be a list of token ids, not {brief(ids)}")
        if len(ids) > self.max_model_len:
            raise self._too_long(name, len(ids))
        return [whole_number(f"each token id of {name}", token, 0, self._vocab_size - 1) for token in ids]

    def _too_long(self, subject: str, tokens: int) -> InputError:
        return InputError(f"{subject} is too long: {tokens} tokens, in a context of {self.max_model_len}")
