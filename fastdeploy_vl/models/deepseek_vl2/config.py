"""Reads DeepSeek-VL2's config.json. The defaults are the authors', which the published files leave out."""

from typing import Literal

from pydantic import (
    BaseModel,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fastdeploy_vl.layers.kit import Experts, Heads, LatentHeads
from fastdeploy_vl.models.decoder_config import MAX_LAYERS, LlamaSettings, Mixture
from fastdeploy_vl.models.projector import ProjectorSettings
from fastdeploy_vl.models.siglip import TIMM_NAMES, SiglipConfig
from fastdeploy_vl.ops.dense import Activation
from fastdeploy_vl.ops.moe import Routing


class LanguageSettings(LlamaSettings):
    """Describes the decoder: Llama, with optional latent attention (MLA) and mixture of experts (MoE)."""

    vocab_size: PositiveInt = 102400
    num_hidden_layers: int = Field(default=30, gt=0, le=MAX_LAYERS)
    num_key_value_heads: PositiveInt | None = 32

    # These keys describe multi-head latent attention.
    use_mla: bool = True
    q_lora_rank: PositiveInt | None = 1536
    kv_lora_rank: NonNegativeInt | None = 512
    qk_nope_head_dim: NonNegativeInt = 128
    qk_rope_head_dim: NonNegativeInt = 64
    v_head_dim: NonNegativeInt = 128

    # These keys describe the mixture of experts.
    n_routed_experts: int | None = Field(default=None, gt=0, le=4096)
    n_shared_experts: NonNegativeInt | None = None
    num_experts_per_tok: PositiveInt | None = None
    moe_intermediate_size: PositiveInt = 1407
    moe_layer_freq: PositiveInt = 1
    first_k_dense_replace: NonNegativeInt = 0
    topk_method: Literal["greedy", "gready", "group_limited_greedy", "noaux_tc"] = "greedy"  # sic
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"
    n_group: PositiveInt | None = None
    topk_group: PositiveInt | None = None
    norm_topk_prob: bool = False
    routed_scaling_factor: PositiveFloat = 1.0

    @field_validator("head_dim", mode="before")
    @classmethod
    def _zero_is_unset(cls, head_dim: object) -> object:
        """Takes 0 for unset. transformers saves qk_rope_head_dim here too, and that is 0 without MLA."""
        return None if head_dim == 0 else head_dim

    def attention(self) -> Heads | LatentHeads:
        if not self.use_mla:
            return super().attention()
        nope_dim = self.qk_nope_head_dim
        rope_dim = self.qk_rope_head_dim
        value_dim = self.v_head_dim
        has_head_sizes = min(nope_dim, rope_dim, value_dim) > 0
        if not self.kv_lora_rank or not has_head_sizes or rope_dim % 2:
            raise ValueError(
                "use_mla needs a positive kv_lora_rank and head sizes, and an even qk_rope_head_dim"
            )
        return LatentHeads(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            rank=self.kv_lora_rank,
            nope_dim=nope_dim,
            rope_dim=rope_dim,
            value_dim=value_dim,
        )

    def mixture(self) -> Mixture | None:
        expert_count = self.n_routed_experts
        if expert_count is None:
            return None
        inner = self.moe_intermediate_size
        routing = self._routing(expert_count)
        experts = Experts(expert_count, inner, routing, corrected=self.topk_method == "noaux_tc")
        shared_inner = inner * (self.n_shared_experts or 0)
        later_layers = range(self.first_k_dense_replace, self.num_hidden_layers)
        moe_layers = frozenset(index for index in later_layers if index % self.moe_layer_freq == 0)
        return Mixture(experts, shared_inner, moe_layers)

    def _routing(self, expert_count: int) -> Routing:
        """Returns how the router chooses and weights a token's experts."""
        top_k = self.num_experts_per_tok
        if top_k is None or top_k > expert_count:
            raise ValueError("num_experts_per_tok must be between 1 and n_routed_experts")
        groups = 1
        if self.topk_method in ("group_limited_greedy", "noaux_tc"):
            groups = self.n_group or 1
        if expert_count % groups:
            raise ValueError("n_routed_experts must be a multiple of n_group")
        return Routing(
            top_k=top_k,
            groups=groups,
            top_groups=min(self.topk_group or groups, groups),
            sigmoid=self.scoring_func == "sigmoid",
            normalize=self.norm_topk_prob and top_k > 1,
            scale=self.routed_scaling_factor,
        )

    @model_validator(mode="after")
    def _check_experts(self) -> "LanguageSettings":
        self.mixture()  # This raises if the experts' keys contradict each other.
        return self


class VisionSettings(BaseModel):
    """Describes the SigLIP tower."""

    image_size: PositiveInt = 384
    patch_size: PositiveInt = 16
    width: PositiveInt = 1024
    layers: int = Field(default=24, gt=0, le=MAX_LAYERS)
    heads: PositiveInt = 16
    mlp_ratio: PositiveFloat = 4
    class_token: Literal[False] = False
    ignore_head: Literal[True] = True

    def tower(self) -> SiglipConfig:
        return SiglipConfig(
            prefix="vision",
            names=TIMM_NAMES,
            image_size=self.image_size,
            patch_size=self.patch_size,
            width=self.width,
            inner=int(self.width * self.mlp_ratio),
            layers=self.layers,
            heads=self.heads,
            activation=Activation.GELU_TANH,
        )


class Settings(BaseModel):
    """Holds the whole config.json."""

    language_config: LanguageSettings = LanguageSettings()
    vision_config: VisionSettings = VisionSettings()
    projector_config: ProjectorSettings = ProjectorSettings()
    tile_tag: Literal["2D"] = "2D"
    global_view_pos: Literal["head", "tail"] = "head"
    candidate_resolutions: list[tuple[int, int]] = [(384, 384)]

    @model_validator(mode="after")
    def _check_projector(self) -> "Settings":
        takes_tower_width = self.projector_config.input_dim == self.vision_config.width
        gives_hidden_size = self.projector_config.widths()[-1] == self.language_config.hidden_size
        if not (takes_tower_width and gives_hidden_size):
            raise ValueError("projector_config must lead from the tower's width to the decoder's hidden_size")
        return self
