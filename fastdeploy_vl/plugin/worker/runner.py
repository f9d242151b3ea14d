"""Extends FastDeploy's GPU runner with our images and each request's rules."""

import contextlib
from typing import Any

import numpy as np
import paddle
from fastdeploy.engine.request import RequestType
from fastdeploy.model_executor.ops import gpu as fastdeploy_ops
from fastdeploy.worker.gpu_model_runner import GPUModelRunner
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.inputs.builder import PromptBuilder
from fastdeploy_vl.inputs.prompt import Prompt, PromptImage
from fastdeploy_vl.models.encoder import ImageEncoder, unsplit
from fastdeploy_vl.models.features import FEATURE_CACHE_BYTES, ImageFeatures
from fastdeploy_vl.plugin.installation import installed_release
from fastdeploy_vl.plugin.overrides import overridden
from fastdeploy_vl.plugin.tasks import ENCODING_KEY, IMAGES_KEY, closing_token
from fastdeploy_vl.plugin.worker.images import Chunk, ImageRows, StepImages
from fastdeploy_vl.plugin.worker.model_setup import ModelSetup
from fastdeploy_vl.plugin.worker.reporting import TokenReports
from fastdeploy_vl.plugin.worker.seeds import Seeds
from fastdeploy_vl.plugin.worker.steering import Steering
from fastdeploy_vl.plugin.worker.top_k import install_top_k
from fastdeploy_vl.plugin.worker.towers import RankSplit
from fastdeploy_vl.protocol.limits import ServerLimits


class Runner(GPUModelRunner):
    """The part of the runner that all families share."""

    image_encoder: ImageEncoder

    def __init__(self, setup: ModelSetup, **options: Any) -> None:
        super().__init__(**options)
        self._setup = setup
        self._release = installed_release()
        self._processor = setup.family.processor()
        self._steering = Steering(self._processor, self.share_inputs)
        self.share_inputs["logits_processors"].append(self._steering)
        slots = self.scheduler_config.max_num_seqs
        self._reports = TokenReports(self._steering, slots, closing_token(setup.decoder.vocab_size))
        self.sampler.register_forward_post_hook(self._reports.keep_sampled)
        self._seeds = Seeds(slots)
        self.sampler.register_forward_pre_hook(self._seeds.set_for_step)
        if not self._release.applies_top_k:
            install_top_k()

    def _use_encoder(self, encoder: ImageEncoder) -> None:
        placement = self._setup.placement
        split = unsplit
        if self.parallel_config.tensor_parallel_size > 1:
            split = RankSplit(self.parallel_config, self._setup.decoder.hidden, placement.activations.name)
        features = ImageFeatures(encoder, placement, split)
        self.image_encoder = encoder
        self._images = StepImages(features, self.scheduler_config.max_num_batched_tokens)

    def _for_encoder(self, image: PromptImage) -> PromptImage:
        """Gives the image with the inputs that this runner's encoder takes."""
        return image

    def _take_images(self) -> ImageRows | None:
        """Gives the indices of the image tokens in the step that is about to run, and their features."""
        return self._images.take(self.share_inputs["cu_seqlens_q"])

    def profile_run(self) -> None:
        """Runs FastDeploy's measurement of peak memory, from which it sizes the KV cache.

        The peak is made to include the image encoder's largest batch, and the image features that are kept.
        """
        context = self.model_config.max_model_len
        builder = PromptBuilder(self._processor, self._processor.options, context)
        max_pixels = ServerLimits.from_environment().max_image_pixels
        largest = self._for_encoder(builder.largest_image(max_pixels))
        # A row is one image token's features. Room is needed for a request's own rows, a step's, and those
        # of images that are encoded together.
        rows = context + 3 * self.scheduler_config.max_num_batched_tokens
        row_bytes = self._setup.decoder.hidden * self._setup.placement.activations.itemsize
        room_for_features = paddle.empty([FEATURE_CACHE_BYTES + rows * row_bytes], "uint8")
        random = np.random.default_rng(0)
        images = [_with_noise(largest, random)]
        for _ in range(1, self.image_encoder.images_per_pass(images[0])):
            images.append(_with_noise(largest, random))
        self.image_encoder.encode(images)
        super().profile_run()
        del room_for_features

    def _dummy_prefill_inputs(
        self, input_length_list: list[int], max_dec_len_list: list[int], block_num: int
    ) -> None:
        """Keeps the dummy prompts inside the cache. FastDeploy gives each blocks of its own, however few."""
        super()._dummy_prefill_inputs(input_length_list, max_dec_len_list, block_num)
        count = len(input_length_list)
        blocks = np.arange(count * block_num, dtype=np.int32).reshape(count, block_num)
        self.share_inputs["block_tables"][:count, :block_num] = blocks % self.num_gpu_blocks

    def _process_mm_features(self, request_list: list[Any]) -> None:
        """Takes in the scheduler's tasks. FastDeploy calls this once it has put them into its slots."""
        chunks = []
        for request in request_list:
            kind = request.task_type.value
            if kind == RequestType.PREFILL.value:
                chunks.append(self._begin_chunk(request))
            elif kind not in (RequestType.DECODE.value, RequestType.EXTEND.value):
                # The request was preempted or aborted, perhaps with a chunk earlier in this list.
                chunks = [chunk for chunk in chunks if chunk.slot != request.idx]
                self._empty_slot(request.idx)
        self._images.add(chunks)

    def _begin_chunk(self, request: Any) -> Chunk:
        """Prepares a slot for a chunk of its prompt, and for its reply if that chunk is the last."""
        self._steering.forget(request.idx)
        # Below a slot's minimum the sampler would ban the closing token, which has no logit to write to.
        self.share_inputs["min_dec_len"].zero_()
        if request.prefill_end_index >= request.num_total_tokens:
            self._steering.follow(request)
            self._seeds.follow(request)
            self._restore_history(request)
        encoding = request.multimodal_inputs.get(ENCODING_KEY)
        if encoding:
            images_to_encode, file = encoding
            self._write_features(images_to_encode, file)
        images = tuple(map(self._for_encoder, request.multimodal_inputs.get(IMAGES_KEY, ())))
        return Chunk(request.idx, Prompt([], images), request.prefill_start_index, request.prefill_end_index)

    def _empty_slot(self, slot: int) -> None:
        self._steering.forget(slot)
        self._images.forget(slot)
        if not self._release.reports_preemption_when_idle:
            # The scheduler waits to hear that the slot is empty, and only a step tells it so.
            fastdeploy_ops.set_stop(self.share_inputs["not_need_stop"], True)

    def _write_features(self, images: list[PromptImage], file: str) -> None:
        """Writes the images' features to a file.

        All ranks encode, and the first one writes, since it shares a machine with the API server.
        """
        features = self._images.features_of(list(map(self._for_encoder, images)))
        if self.parallel_config.tensor_parallel_rank == 0:
            # If this fails, the client has left, or the server will miss the file and say so.
            with contextlib.suppress(OSError):
                np.savez(file, *features)

    def _restore_history(self, request: Any) -> None:
        """Puts a resumed request's reply so far where the sampler's penalties look for generated tokens.

        After a preemption FastDeploy would count those tokens as part of the prompt.
        """
        reply = request.output_token_ids
        if not reply:
            return
        slot = slice(request.idx, request.idx + 1)
        prompt_length = len(request.prompt_token_ids)
        self.share_inputs["prompt_lens"][slot] = prompt_length
        # FastDeploy counts a reply's tokens from 1.
        if self._release.history_has_prompt:
            history = self.share_inputs["token_ids_all"]
            start = prompt_length + 1
        else:
            history = self.share_inputs["pre_ids"]
            start = 1
        history[slot, start : start + len(reply)] = np.array(reply, np.int64)

    def _save_model_output(self, model_output_data: Any, sampler_output: Any, *events: Any) -> None:
        """Sends a step's tokens to the scheduler, and then a second message if closing tokens must follow.

        A release of FastDeploy that has not yet waited for the tokens passes an event to wait for.
        """
        for event in events:
            event.synchronize()
        # Rows beyond the sampler's can still hold an earlier step's tokens.
        rows = sampler_output.sampled_token_ids.shape[0]
        step_tokens = self.share_inputs["sampled_token_ids"].numpy().ravel()[:rows]
        preempted = self.share_inputs["last_preempted_idx"].numpy().ravel()[:rows] == 1
        messages = self._reports.messages(step_tokens, preempted)
        if self.scheduler_config.splitwise_role == "prefill":
            # A disaggregated prefill instance ends every request at its first token, without a closing one.
            messages = messages[:1]
        for tokens in messages:
            on_host = to_tensor(tokens.reshape(-1, 1), "cpu")
            with (
                overridden(self.share_inputs, sampled_token_ids=on_host),
                overridden(sampler_output, sampled_token_ids=on_host),
            ):
                super()._save_model_output(model_output_data, sampler_output, *events)


class OwnModelRunner(Runner):
    """The runner for the families that run on our model, with 1D positions."""

    def __init__(self, setup: ModelSetup, fd_config: Any, **options: Any) -> None:
        fd_config.fastdeploy_vl_setup = setup
        # It is built as a text runner. The multimodal one knows only FastDeploy's towers and 3D positions.
        with overridden(fd_config.model_config, enable_mm=False):
            super().__init__(setup, fd_config=fd_config, **options)
        self.share_inputs["rope_emb"] = self._rope_table()

    def _rope_table(self) -> Tensor:
        """Gives [2, 1, positions, 1, head_dim], for rotating halves. The default is made for pairs."""
        positions = np.arange(self.model_config.max_model_len)[None]
        table = self._setup.decoder.rope.cos_sin(positions)  # [positions, head_dim]
        halves = np.stack(np.hsplit(table, 2))  # [2, positions, head_dim / 2]
        cos_sin = np.tile(halves, 2)
        return to_tensor(cos_sin[:, None, :, None], paddle.get_device())

    def load_model(self) -> None:
        super().load_model()
        self._use_encoder(self.model.image_encoder)
        self.model.take_images = self._take_images


def _with_noise(image: PromptImage, random: np.random.Generator) -> dict[str, Tensor]:
    """Returns the image's inputs with random pixels, since an encoder would take equal tiles only once."""
    inputs = {}
    for name, array in image.inputs.items():
        if array.dtype == np.uint8:
            array = random.integers(256, size=array.shape, dtype=np.uint8)
        inputs[name] = to_tensor(array, paddle.get_device())
    return inputs
