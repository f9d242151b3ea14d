"""Defines the SigLIP vision tower, under timm's or transformers' tensor names."""

from dataclasses import dataclass
from typing import Literal

from paddle import Tensor, nn
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from fastdeploy_vl.core.errors import CheckpointError
from fastdeploy_vl.layers.dense import Linear, Norm, PatchProjection
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.layers.weights import table_parameter
from fastdeploy_vl.models.decoder_config import MAX_LAYERS
from fastdeploy_vl.models.vit import VitBlock, gpu_values_per_patch, patchify
from fastdeploy_vl.ops.constants import equal_sequences, first_axis
from fastdeploy_vl.ops.dense import Activation


@dataclass(frozen=True)
class SiglipNames:
    """The names of SigLIP's tensors, under the tower's prefix."""

    patches: str
    positions: str
    blocks: str
    norms: tuple[str, str]
    qkv: tuple[str, ...]  # The projection is stored fused, or as three matrices.
    out: str
    final_norm: str
    batched_positions: bool  # The position table is stored with a leading axis of 1.


TIMM_NAMES = SiglipNames(
    patches="patch_embed.proj",
    positions="pos_embed",
    blocks="blocks",
    norms=("norm1", "norm2"),
    qkv=("attn.qkv",),
    out="attn.proj",
    final_norm="norm",
    batched_positions=True,
)
TRANSFORMERS_NAMES = SiglipNames(
    patches="embeddings.patch_embedding",
    positions="embeddings.position_embedding.weight",
    blocks="encoder.layers",
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    final_norm="post_layernorm",
    batched_positions=False,
)


@dataclass(frozen=True)
class SiglipConfig:
    prefix: str
    names: SiglipNames
    image_size: int
    patch_size: int
    width: int
    inner: int
    layers: int
    heads: int
    activation: Activation
    epsilon: float = 1e-6

    def __post_init__(self) -> None:
        if self.width % self.heads or self.image_size < self.patch_size:
            raise CheckpointError(
                "the tower's width must be a multiple of its heads, and its patch fit its image"
            )

    @property
    def grid(self) -> int:
        """Returns the number of patches along a side. Pixels left over are dropped."""
        return self.image_size // self.patch_size


class SiglipSettings(BaseModel):
    """Holds a `vision_config` of transformers, with SigLIP's defaults."""

    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: int = Field(default=12, gt=0, le=MAX_LAYERS)
    num_attention_heads: PositiveInt = 12
    num_channels: Literal[3] = 3
    image_size: PositiveInt = 224
    patch_size: PositiveInt = 16
    hidden_act: Literal["gelu", "gelu_pytorch_tanh", "gelu_new"] = "gelu_pytorch_tanh"
    layer_norm_eps: PositiveFloat = 1e-6

    def tower(self, prefix: str) -> SiglipConfig:
        return SiglipConfig(
            prefix=prefix,
            names=TRANSFORMERS_NAMES,
            image_size=self.image_size,
            patch_size=self.patch_size,
            width=self.hidden_size,
            inner=self.intermediate_size,
            layers=self.num_hidden_layers,
            heads=self.num_attention_heads,
            activation=Activation.GELU if self.hidden_act == "gelu" else Activation.GELU_TANH,
            epsilon=self.layer_norm_eps,
        )


class SiglipBlock(VitBlock):
    def __init__(self, placement: Placement, config: SiglipConfig, index: int) -> None:
        super().__init__(config.width, config.heads)
        names = config.names
        width = config.width
        prefix = f"{config.prefix}.{names.blocks}.{index}"
        attention_norm, mlp_norm = names.norms
        self.attention_norm = Norm(
            placement, f"{prefix}.{attention_norm}", width, config.epsilon, centred=True
        )
        self.mlp_norm = Norm(placement, f"{prefix}.{mlp_norm}", width, config.epsilon, centred=True)
        part_width = 3 * width // len(names.qkv)
        self.qkv = Linear(placement, width, {f"{prefix}.{name}": part_width for name in names.qkv}, bias=True)
        self.out = Linear(placement, width, {f"{prefix}.{names.out}": width}, bias=True)
        self.up = Linear(
            placement, width, {f"{prefix}.mlp.fc1": config.inner}, bias=True, activation=config.activation
        )
        self.down = Linear(placement, config.inner, {f"{prefix}.mlp.fc2": width}, bias=True)


class SiglipTower(nn.Layer):
    """Turns scaled pixels [tiles, size, size, 3] into features [tiles * grid * grid, width]."""

    def __init__(self, placement: Placement, config: SiglipConfig) -> None:
        super().__init__()
        prefix = config.prefix
        names = config.names
        width = config.width
        self.config = config
        values_per_tile = config.grid**2 * gpu_values_per_patch(width, config.inner)
        self.gpu_bytes_per_tile = values_per_tile * placement.activations.itemsize
        self.patches = PatchProjection(placement, f"{prefix}.{names.patches}", 3, config.patch_size, width)
        shape = [config.grid**2, width]
        if names.batched_positions:
            shape = [1, *shape]
        self.positions = table_parameter(
            placement, f"{prefix}.{names.positions}", shape, placement.activations
        )
        self.blocks = nn.LayerList([SiglipBlock(placement, config, index) for index in range(config.layers)])
        self.norm = Norm(placement, f"{prefix}.{names.final_norm}", width, config.epsilon, centred=True)

    def forward(self, pixels: Tensor) -> Tensor:
        grid = self.config.grid
        patch_size = self.config.patch_size
        used_side = grid * patch_size
        patches = patchify(pixels[:, :used_side, :used_side], patch_size)
        positions = self.positions.reshape([grid * grid, -1]).tile([first_axis(pixels), 1])
        return self.encode_patches(patches, positions, equal_sequences(patches, grid**2))

    def encode_patches(
        self, patches: Tensor, positions: Tensor, cu_seqlens: Tensor, cos_sin: Tensor | None = None
    ) -> Tensor:
        """Encodes [patches, pixels * 3] of any grids, with their position embeddings, to [patches, width]."""
        dtype = self.positions.dtype
        x = self.patches(patches.astype(dtype), positions.astype(dtype))
        for block in self.blocks:
            x = block(x, cu_seqlens, cos_sin)
        return self.norm(x)[0]
