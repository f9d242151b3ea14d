"""FastDeploy's GPU runner, with our images and requests' rules."""

import contextlib
from typing import Any

import numpy as np
import paddle
from fastdeploy.engine.request import RequestType
from fastdeploy.model_executor.pre_and_post_process import async_set_value
from fastdeploy.worker.gpu_model_runner import GPUModelRunner
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.inputs.builder import PromptBuilder
from fastdeploy_vl.inputs.prompt import Prompt, PromptImage
from fastdeploy_vl.models.encoder import ImageEncoder, unsplit
from fastdeploy_vl.models.features import FEATURE_CACHE_BYTES, ImageFeatures
from fastdeploy_vl.plugin.folder import ENCODING_KEY, IMAGES_KEY
from fastdeploy_vl.plugin.overrides import overridden
from fastdeploy_vl.plugin.worker.images import Chunk, StepImages
from fastdeploy_vl.plugin.worker.model_setup import ModelSetup
from fastdeploy_vl.plugin.worker.steering import Steering
from fastdeploy_vl.plugin.worker.towers import RankSplit
from fastdeploy_vl.protocol.limits import ServerLimits


class Runner(GPUModelRunner):
    """What all families need."""

    image_encoder: ImageEncoder

    def __init__(self, setup: ModelSetup, **options: Any) -> None:
        super().__init__(**options)
        self._setup, self._processor = setup, setup.family.processor()
        self._steering = Steering(self._processor)
        self.share_inputs["logits_processors"].append(self._steering)

    def _use_encoder(self, encoder: ImageEncoder) -> None:
        placement, parallel = self._setup.placement, self.parallel_config
        split = RankSplit(parallel, self._setup.decoder.hidden, placement.activations.name)
        features = ImageFeatures(encoder, placement, split if parallel.tensor_parallel_size > 1 else unsplit)
        self.image_encoder = encoder
        self._images = StepImages(features, self.scheduler_config.max_num_batched_tokens)

    def _for_encoder(self, image: PromptImage) -> PromptImage:
        return image

    def profile_run(self) -> None:
        """Makes the peak of memory include the encoder's fullest pass, and the features that are kept."""
        context, pixels = self.model_config.max_model_len, ServerLimits.from_environment().max_image_pixels
        builder = PromptBuilder(self._processor, self._processor.options, context)
        largest = self._for_encoder(builder.largest_image(pixels))
        # A request's own, a step's, and those of the images that are encoded together.
        rows = context + 3 * self.scheduler_config.max_num_batched_tokens
        row_bytes = self._setup.decoder.hidden * self._setup.placement.activations.itemsize
        features = paddle.empty([FEATURE_CACHE_BYTES + rows * row_bytes], "uint8")
        inputs = {name: to_tensor(array, paddle.get_device()) for name, array in largest.inputs.items()}
        self.image_encoder.encode([inputs] * self.image_encoder.images_per_pass(inputs))
        super().profile_run()
        del features

    def _dummy_prefill_inputs(
        self, input_length_list: list[int], max_dec_len_list: list[int], block_num: int
    ) -> None:
        """FastDeploy gives each dummy prompt blocks of its own, even where the cache has fewer."""
        super()._dummy_prefill_inputs(input_length_list, max_dec_len_list, block_num)
        count = len(input_length_list)
        blocks = np.arange(count * block_num, dtype=np.int32).reshape(count, block_num) % self.num_gpu_blocks
        self.share_inputs["block_tables"][:count, :block_num] = blocks

    def _process_mm_features(self, request_list: list[Any]) -> None:
        """FastDeploy calls this once it has put the scheduler's tasks into its slots."""
        chunks = []
        for request in request_list:
            kind = request.task_type.value
            if kind in (RequestType.DECODE.value, RequestType.EXTEND.value):
                continue
            self._steering.forget(request.idx)
            if kind != RequestType.PREFILL.value:  # preempted or aborted: it holds little but the slot
                self._images.forget(request.idx)
                continue
            if request.prefill_end_index >= request.num_total_tokens:
                self._begin_decoding(request)
            if wanted := (request.multimodal_inputs or {}).get(ENCODING_KEY):
                self._write_features(*wanted)
            images = tuple(map(self._for_encoder, (request.multimodal_inputs or {}).get(IMAGES_KEY, ())))
            chunks.append(
                Chunk(request.idx, Prompt([], images), request.prefill_start_index, request.prefill_end_index)
            )
        self._images.add(chunks)

    def _write_features(self, images: list[PromptImage], file: str) -> None:
        """All ranks encode. The first one shares a machine with the API server."""
        features = self._images.features_of(list(map(self._for_encoder, images)))
        if self.parallel_config.tensor_parallel_rank == 0:
            with contextlib.suppress(
                OSError
            ):  # its client has left, or the server will miss the file and say so
                np.savez(file, *features)

    def _begin_decoding(self, request: Any) -> None:
        self._steering.follow(request)
        slot, reply, prompt = (
            slice(request.idx, request.idx + 1),
            request.output_token_ids,
            len(request.prompt_token_ids),
        )
        # FastDeploy gives all of a request's choices one seed, and restarts it after a preemption.
        number = request.request_id.rpartition("_")[2]
        choice = int(number) % request.get("n") if number.isdecimal() else 0
        seed = request.get("seed") + (choice << 32) + len(reply) * self.increment_value
        async_set_value(self.share_inputs["infer_seed"][slot], [seed])
        if reply:
            # It also counts a preempted reply twice, and so writes later tokens past the slot's history.
            async_set_value(self.share_inputs["prompt_lens"][slot], [prompt])
            async_set_value(
                self.share_inputs["token_ids_all"][slot, prompt + 1 : prompt + 1 + len(reply)], reply
            )

    def _execute(self, model_inputs: dict[str, Any] | None) -> Any:
        if model_inputs:
            model_inputs["image_features"] = self._images.take(self.share_inputs["cu_seqlens_q"])
        return super()._execute(model_inputs)

    def _save_model_output(self, model_output_data: Any, sampler_output: Any) -> None:
        self._steering.advance(self.share_inputs["sampled_token_ids"])
        super()._save_model_output(model_output_data, sampler_output)


class OwnModelRunner(Runner):
    """For the families that run on our model, with 1D positions."""

    def __init__(self, setup: ModelSetup, fd_config: Any, **options: Any) -> None:
        fd_config.fastdeploy_vl_setup = setup
        # As a text runner: the multimodal one knows only FastDeploy's towers, and wants 3D positions.
        with overridden(fd_config.model_config, enable_mm=False):
            super().__init__(setup, fd_config=fd_config, **options)
        self.share_inputs["rope_emb"] = self._rope_table()

    def _rope_table(self) -> Tensor:
        """[2, 1, positions, 1, head_dim], for rotating halves. The default is made for pairs."""
        table = self._setup.decoder.rope.cos_sin(np.arange(self.model_config.max_model_len)[None])
        cos_sin = np.tile(np.stack(np.hsplit(table, 2)), 2)
        return to_tensor(cos_sin[:, None, :, None], paddle.get_device())

    def load_model(self) -> None:
        super().load_model()
        self._use_encoder(self.model.image_encoder)
