"""Runs PaddleOCR-VL on FastDeploy's own tower, projector and decoder, with our prompts."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import paddle
from einops import rearrange
from fastdeploy.engine.request import RequestType
from fastdeploy.model_executor.model_loader import default_loader_v1
from paddle import Tensor

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import BFLOAT16, Array
from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.inputs.prompt import Prompt, PromptImage
from fastdeploy_vl.layers.loading import check_tensors, expected_shapes
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.encoder import Inputs, scale_pixels
from fastdeploy_vl.models.native_resolution import PackingEncoder
from fastdeploy_vl.plugin.folder import check_requantization, is_prequantized
from fastdeploy_vl.plugin.overrides import overridden
from fastdeploy_vl.plugin.tasks import IMAGES_KEY
from fastdeploy_vl.plugin.worker.runner import Runner
from fastdeploy_vl.plugin.worker.sources import schemes_of


class NativeEncoder(PackingEncoder):
    """Feeds FastDeploy's tower from our `patches`, `scaling` and `grid`, the rows and columns of tokens."""

    def __init__(
        self, placement: Placement, vision: Any, extract: Callable[[dict[str, Any]], Tensor]
    ) -> None:
        super().__init__(
            placement, vision.hidden_size, vision.intermediate_size, vision.spatial_merge_size**2
        )
        self._extract = extract
        self._merge_size = vision.spatial_merge_size
        self._patch_size = vision.patch_size

    def _encode_pack(self, pack: list[Inputs]) -> list[Tensor]:
        patch_grids = [self._patch_grid(image) for image in pack]
        patch_counts = [rows * columns for rows, columns in patch_grids]
        features = self._extract(
            {
                "images_lst": [self._in_raster_order(image) for image in pack],
                "grid_thw_lst": [[1, rows, columns] for rows, columns in patch_grids],
                "vit_position_ids_lst": [np.arange(count) for count in patch_counts],
                "cu_seqlens": [0, *patch_counts],
            }
        )
        token_counts = [count // self.merged for count in patch_counts]
        return list(features.split(token_counts))

    def _patch_grid(self, image: Inputs) -> tuple[int, int]:
        """Returns the image's rows and columns of patches."""
        token_rows, token_columns = image["grid"].tolist()
        return token_rows * self._merge_size, token_columns * self._merge_size

    def _in_raster_order(self, image: Inputs) -> Tensor:
        """Returns [patches, 3, height, width], row by row. In our order, patches that merge are adjacent."""
        sizes = {"h": int(image["grid"][0]), "dy": self._merge_size, "dx": self._merge_size}
        pixels = rearrange(
            scale_pixels(image["patches"], image["scaling"]), "(h w dy dx) p c -> (h dy w dx) c p", **sizes
        )
        return pixels.reshape([-1, 3, self._patch_size, self._patch_size])


class PaddleOcrVlRunner(Runner):
    """The runner for PaddleOCR-VL, which runs on FastDeploy's model with 3D positions."""

    def load_model(self) -> None:
        """Checks the checkpoint's tensors, lets FastDeploy load them, and hooks our images into its model.

        FastDeploy would leave a missing weight uninitialized, and skip one that is too many.
        """
        family = self._setup.family
        read_weights = default_loader_v1.get_weight_iterator
        if family.decoder.head != "lm_head" or family.decoder.qkv_bias:
            raise CheckpointError("FastDeploy's PaddleOCR-VL has neither tied embeddings nor biases")
        check_requantization(family, schemes_of(self.fd_config))
        network = EmbeddedModel(family, Placement())
        tensors = family.tensors()
        check_tensors(network, tensors)

        def used_weights(folder: str) -> Iterator[tuple[str, Tensor]]:
            return ((name, weight) for name, weight in read_weights(folder) if name in tensors)

        def decoded_weights(_folder: str) -> Iterator[tuple[str, Tensor]]:
            # In this order a layer's fused parts come together, so FastDeploy can quantize it at once.
            for name in sorted(expected_shapes(network)):
                yield name, to_tensor(tensors[name].floats(BFLOAT16).astype(BFLOAT16, order="C"))

        weights = decoded_weights if is_prequantized(family.checkpoint) else used_weights
        with overridden(default_loader_v1, get_weight_iterator=weights):
            super().load_model()
        vision = self.model_config.vision_config
        self._use_encoder(NativeEncoder(self._setup.placement, vision, self.extract_vision_features))
        self.model.get_input_embeddings = self._embed
        self._forward = self.model.forward
        self.model.forward = self._forward_unless_empty

    def _forward_unless_empty(self, *arguments: Any) -> Tensor:
        """Skips a step that only reports an emptied slot. FastDeploy's kernels may not take zero tokens."""
        if self.share_inputs["ids_remove_padding"].shape[0]:
            return self._forward(*arguments)
        return paddle.zeros([0, self._setup.decoder.hidden], self._setup.placement.activations.name)

    def _embed(self, ids_remove_padding: Tensor, image_features: object, forward_meta: Any) -> Tensor:
        """Puts in our images' rows. FastDeploy looks for the image token, and dies if one was generated."""
        x = self.model.model.get_input_embeddings(ids_remove_padding, forward_meta)
        images = self._take_images()
        if images:
            rows, features = images
            paddle.scatter_(x, rows, features.astype(x.dtype))
        return x

    def _for_encoder(self, image: PromptImage) -> PromptImage:
        if image.features is not None:
            return image
        assert image.expansion.positions is not None
        inputs = {name: image.inputs[name] for name in ("patches", "scaling")}
        # The last token stands in the last row and column.
        inputs["grid"] = image.expansion.positions[1:, -1] + 1
        return replace(image, inputs=inputs)

    def insert_tasks_v1(self, req_dicts: list[Any], num_running_requests: int) -> None:
        """Gives each prompt the 3D positions that FastDeploy's own processor would have made."""
        for request in req_dicts:
            if request.task_type.value != RequestType.PREFILL.value:
                continue
            prompt = Prompt(request.prompt_token_ids, request.multimodal_inputs.get(IMAGES_KEY, ()))
            positions = prompt.positions(0, len(prompt.token_ids)).T
            request.multimodal_inputs = request.multimodal_inputs | {"position_ids": positions}
            if not self._release.fills_rope_tables:
                self._fill_rope_table(request, positions)
        super().insert_tasks_v1(req_dicts, num_running_requests)

    def _fill_rope_table(self, request: Any, positions: Array) -> None:
        on_device = to_tensor(positions.astype(np.int64), paddle.get_device())
        (table,) = self.prepare_rope3d(on_device, [request.get("max_tokens")], [0, len(positions)])
        self.share_inputs["rope_emb"][request.idx : request.idx + 1, :] = table
