"""FastDeploy's GPU runner, with our images and 1D positions."""

from typing import Any

import numpy as np
import paddle
from fastdeploy.engine.request import RequestType
from fastdeploy.worker.gpu_model_runner import GPUModelRunner
from paddle import Tensor

from fastdeploy_vl.arrays import to_tensor
from fastdeploy_vl.dtypes import Array
from fastdeploy_vl.inputs.prompt import Prompt
from fastdeploy_vl.models.encoder import alone
from fastdeploy_vl.models.features import FEATURE_CACHE_BYTES, ImageFeatures
from fastdeploy_vl.plugin.folder import IMAGES_KEY
from fastdeploy_vl.plugin.model_setup import set_up
from fastdeploy_vl.plugin.overrides import overridden
from fastdeploy_vl.plugin.towers import RankShare


class Runner(GPUModelRunner):
    def __init__(self, fd_config: Any, **options: Any) -> None:
        self._setup = fd_config.fastdeploy_vl_setup = set_up(fd_config)
        # As a text runner: the multimodal one knows only FastDeploy's towers, and wants 3D positions.
        with overridden(fd_config.model_config, enable_mm=False):
            super().__init__(fd_config=fd_config, **options)
        self.share_inputs["rope_emb"] = self._rope_table()
        self._held: dict[int, dict[bytes, Tensor]] = {}  # by slot: features that later chunks need
        self._pending: dict[int, list[tuple[Array, Tensor]]] = {}  # by slot: the next step's

    def _rope_table(self) -> Tensor:
        """[2, 1, positions, 1, head_dim], for rotating halves. The default is made for pairs."""
        table = self._setup.decoder.rope.cos_sin(np.arange(self.model_config.max_model_len)[None])
        cos_sin = np.tile(np.stack(np.hsplit(table, 2)), 2)
        return to_tensor(cos_sin[:, None, :, None], paddle.get_device())

    def load_model(self) -> None:
        super().load_model()
        placement, parallel = self._setup.placement, self.parallel_config
        share = RankShare(parallel, self._setup.decoder.hidden, placement.activations.name)
        self._images = ImageFeatures(
            self.model.image_encoder, placement, share if parallel.tensor_parallel_size > 1 else alone
        )

    def profile_run(self) -> None:
        """Makes the peak of memory include the largest image, and full caches of features."""
        largest = self._setup.family.processor().largest_image(self.model_config.max_model_len)
        caches = paddle.empty([2 * FEATURE_CACHE_BYTES], "uint8")  # the shared one, and as much for requests
        inputs = {name: to_tensor(array, paddle.get_device()) for name, array in largest.items()}
        self.model.image_encoder.encode([inputs])
        super().profile_run()
        del caches

    def _process_mm_features(self, request_list: list[Any]) -> None:
        for request in request_list:
            if request.task_type.value in (RequestType.DECODE.value, RequestType.EXTEND.value):
                continue
            held = self._held.pop(request.idx, {})
            self._pending.pop(request.idx, None)
            if request.task_type.value != RequestType.PREFILL.value:
                continue  # preempted or aborted: such a task holds little more than the slot
            if images := (request.multimodal_inputs or {}).get(IMAGES_KEY):
                prompt = Prompt([], images)
                start, end = request.prefill_start_index, request.prefill_end_index
                self._images.provide(held, prompt.images_in(start, end))
                self._pending[request.idx] = [
                    (rows - start, part) for rows, part in prompt.take_features(held, start, end)
                ]
                self._held[request.idx] = held

    def _execute(self, model_inputs: dict[str, Any] | None) -> Any:
        if model_inputs and any(self._pending.values()):
            starts, rows, features = self.share_inputs["cu_seqlens_q"].flatten(), [], []
            for slot, parts in self._pending.items():
                start = starts[self.share_inputs.get_index_by_batch_id(slot)]
                rows += [to_tensor(own.astype(np.int32), paddle.get_device()) + start for own, _ in parts]
                features += [part for _, part in parts]
            model_inputs["image_rows"] = paddle.concat(rows), paddle.concat(features)
        self._pending = {}
        return super()._execute(model_inputs)
