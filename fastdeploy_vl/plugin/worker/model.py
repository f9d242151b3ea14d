"""Presents any of our families to FastDeploy as one of its models."""

from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import paddle
from fastdeploy.model_executor.graph_optimization.decorator import support_graph_optimization
from fastdeploy.model_executor.models.model_base import ModelCategory, ModelForCasualLM, ModelRegistry
from paddle import Tensor, nn

from fastdeploy_vl.core.errors import FastDeployVLError
from fastdeploy_vl.layers.dense import Embedding
from fastdeploy_vl.layers.kit import LatentHeads
from fastdeploy_vl.layers.loading import check_shapes, expected_shapes, load_weights
from fastdeploy_vl.models.decoder import Decoder, MixtureOfExperts
from fastdeploy_vl.models.flat_config import ARCHITECTURE, PLUGIN_NAME
from fastdeploy_vl.ops import trust
from fastdeploy_vl.plugin.folder import check_requantization
from fastdeploy_vl.plugin.worker.attention import PluginStep, StepBuffers
from fastdeploy_vl.plugin.worker.images import ImageRows
from fastdeploy_vl.plugin.worker.kit import FastDeployKit, keep_group_sizes_apart
from fastdeploy_vl.plugin.worker.latent import LatentPositions
from fastdeploy_vl.plugin.worker.model_setup import ModelSetup
from fastdeploy_vl.plugin.worker.sources import schemes_of
from fastdeploy_vl.plugin.worker.towers import use_paddle_flash_attention


@support_graph_optimization
class Trunk(nn.Layer):
    """The embedding and the decoder, which a CUDA graph captures.

    Only decode steps are captured, and those have no images.
    """

    def __init__(self, fd_config: Any, kit: FastDeployKit, setup: ModelSetup) -> None:
        super().__init__()
        config = setup.decoder
        self.embed = Embedding(
            setup.placement, f"{config.prefix}.embed_tokens", config.vocab_size, config.hidden
        )
        self.decoder = Decoder(kit, config)
        self.step_buffers: StepBuffers | None = None
        if setup.choice.own_attention:
            slots = fd_config.scheduler_config.max_num_seqs
            self.step_buffers = StepBuffers(config, slots, fd_config.model_config.max_model_len)

    def forward(
        self,
        ids_remove_padding: Tensor,
        forward_meta: Any,
        images: ImageRows | None,
        latent_positions: tuple[Tensor, ...],
    ) -> Tensor:
        x = self.embed(ids_remove_padding.astype("int32").clip(min=0))  # Padding may be -1.
        if images:
            rows, features = images
            paddle.scatter_(x, rows, features)
        own = self.step_buffers.context(forward_meta, x.shape[0]) if self.step_buffers else None
        return self.decoder(x, PluginStep(forward_meta, own, latent_positions))


class VisionLanguageModel(ModelForCasualLM):
    """The model that FastDeploy loads: the trunk, the LM head and the image encoder."""

    take_images: Callable[[], ImageRows | None]  # The runner sets this once the model is loaded.

    def __init__(self, fd_config: Any) -> None:
        super().__init__(fd_config)
        setup: ModelSetup | None = getattr(fd_config, "fastdeploy_vl_setup", None)
        if setup is None:
            raise FastDeployVLError(
                f"this model needs its own runner: FD_PLUGINS must name {PLUGIN_NAME} and no other runner"
            )
        self.setup = setup
        config = setup.decoder
        check_requantization(setup.family, schemes_of(fd_config))
        kit = FastDeployKit(fd_config, setup)
        self.trunk = Trunk(fd_config=fd_config, kit=kit, setup=setup)
        self.head = kit.column_linear(config.head, config.hidden, config.vocab_size, quantize=False)
        self.image_encoder = setup.family.image_encoder(setup.placement)
        self.sources = kit.sources
        self._latent_positions = None
        if isinstance(config.attention, LatentHeads) and not setup.choice.own_attention:
            scheduler = fd_config.scheduler_config
            # A decode step's tokens come on top of those that the scheduler has counted.
            max_tokens = scheduler.max_num_batched_tokens + scheduler.max_num_seqs
            self._latent_positions = LatentPositions(max_tokens)
        keep_group_sizes_apart(self)
        verdicts = trust.vet(setup.placement.device)
        if not verdicts.get("varlen_attention"):
            use_paddle_flash_attention(self.image_encoder)

    @classmethod
    def name(cls) -> str:
        return ARCHITECTURE

    def load_weights(self, _stream: Iterator[tuple[str, Tensor]]) -> None:
        """Reads the checkpoint itself, so that it is checked first, and a rank reads only its own experts."""
        tensors = self.setup.family.tensors()
        our_shapes = expected_shapes(self)
        fastdeploy_shapes = {source.name: source.shape for source in self.sources}
        check_shapes(our_shapes | fastdeploy_shapes, tensors)
        load_weights(self, {name: tensors[name] for name in our_shapes})
        with paddle.no_grad():
            for source in self.sources:
                source.load(tensors[source.name], self.fd_config)

    def set_state_dict(self, _state: object) -> NoReturn:
        raise FastDeployVLError("this model needs --load-choices default_v1")

    def forward(self, ids_remove_padding: object, forward_meta: Any) -> Tensor:
        """Runs one step. The ids come from `forward_meta`, as the first argument differs between releases."""
        ids = forward_meta.ids_remove_padding
        if not ids.shape[0]:
            self.empty_input_forward(forward_meta)
            return self._zero_rows(0)
        if self.trunk.step_buffers:
            self.trunk.step_buffers.update(forward_meta)
        return self.trunk(
            ids_remove_padding=ids,
            forward_meta=forward_meta,
            images=self.take_images(),
            latent_positions=self._latent_positions.of(forward_meta) if self._latent_positions else (),
        )

    def compute_logits(self, hidden_states: Tensor, forward_meta: Any = None) -> Tensor:
        """Returns float32 logits. Rows that pad the vocabulary stay unmasked, as in the authors' softmax."""
        logits = self.head(hidden_states)
        parallel = self.fd_config.parallel_config
        if parallel.tensor_parallel_size > 1:
            parts: list[Tensor] = []
            paddle.distributed.all_gather(parts, logits, group=parallel.tp_group)
            logits = paddle.concat(parts, axis=-1)
        return logits.astype("float32")

    def empty_input_forward(self, forward_meta: Any) -> None:
        """Runs only the experts, since under expert parallelism an idle rank serves the others' tokens."""
        x = self._zero_rows(1)
        for layer in self.trunk.sublayers():
            if isinstance(layer, MixtureOfExperts):
                layer.experts(x, layer.router, None)

    def _zero_rows(self, count: int) -> Tensor:
        return paddle.zeros([count, self.setup.decoder.hidden], self.setup.placement.activations.name)


def register() -> None:
    package, _, module = __name__.rpartition(".")
    ModelRegistry.register_model_class(
        VisionLanguageModel,
        architecture=ARCHITECTURE,
        module_path=package,
        module_name=module,
        category=ModelCategory.MULTIMODAL,
        primary_use=ModelCategory.MULTIMODAL,
    )
