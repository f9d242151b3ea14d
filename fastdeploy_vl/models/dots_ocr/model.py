"""Builds dots.ocr's image encoder, and joins it with the processor and the decoder."""

import re
from dataclasses import replace

from paddle import Tensor, nn

from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.layers.dense import Linear, Norm, PatchProjection
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.dots_ocr.config import Settings, VisionSettings
from fastdeploy_vl.models.dots_ocr.processor import DotsOcrProcessor
from fastdeploy_vl.models.encoder import Inputs, scale_pixels
from fastdeploy_vl.models.family import Family
from fastdeploy_vl.models.native_resolution import PackingEncoder, PatchMerger
from fastdeploy_vl.models.vit import VitBlock
from fastdeploy_vl.ops.dense import Activation

# Some checkpoints call the tower's `qkv` and `proj` by the names `qkv_proj` and `out_proj`.
_OTHER_SPELLINGS = re.compile(r"^(vision_tower\.blocks\.\d+\.attn\.)(?:(qkv)_proj|out_(proj))\.")
_MERGER_EPSILON = 1e-6


class DotsBlock(VitBlock):
    """A block of the tower, with RMSNorm and a gated MLP (SwiGLU)."""

    def __init__(self, placement: Placement, prefix: str, vision: VisionSettings) -> None:
        width = vision.embed_dim
        inner = vision.intermediate_size
        bias = vision.use_bias
        super().__init__(width, vision.num_attention_heads)
        self.attention_norm = Norm(placement, f"{prefix}.norm1", width, vision.rms_norm_eps)
        self.qkv = Linear(placement, width, {f"{prefix}.attn.qkv": 3 * width}, bias=bias)
        self.out = Linear(placement, width, {f"{prefix}.attn.proj": width}, bias=bias)
        self.mlp_norm = Norm(placement, f"{prefix}.norm2", width, vision.rms_norm_eps)
        gate_and_up = {f"{prefix}.mlp.fc1": inner, f"{prefix}.mlp.fc3": inner}
        self.up = Linear(placement, width, gate_and_up, bias=bias, activation=Activation.SILU, gated=True)
        self.down = Linear(placement, inner, {f"{prefix}.mlp.fc2": width}, bias=bias)


class DotsOcrEncoder(PackingEncoder):
    """Encodes whole images at their own resolution, and merges neighbouring patches into tokens."""

    def __init__(self, placement: Placement, vision: VisionSettings, hidden: int) -> None:
        width = vision.embed_dim
        epsilon = vision.rms_norm_eps
        super().__init__(placement, width, vision.intermediate_size, vision.spatial_merge_size**2)
        self.patch_size = vision.patch_size
        patchifier = "vision_tower.patch_embed.patchifier"
        self.patches = PatchProjection(placement, f"{patchifier}.proj", 3, vision.patch_size, width)
        self.first_norm = Norm(placement, f"{patchifier}.norm", width, epsilon)
        prefixes = [f"vision_tower.blocks.{index}" for index in range(vision.num_hidden_layers)]
        self.blocks = nn.LayerList([DotsBlock(placement, prefix, vision) for prefix in prefixes])
        self.last_norm = (
            Norm(placement, "vision_tower.post_trunk_norm", width, epsilon) if vision.post_norm else None
        )
        names = [f"vision_tower.merger.{name}" for name in ("ln_q", "mlp.0", "mlp.2")]
        self.projector = PatchMerger(placement, names, width, self.merged, hidden, _MERGER_EPSILON)

    def forward(self, patches: Tensor, scaling: Tensor, cos_sin: Tensor, cu_seqlens: Tensor) -> Tensor:
        """Turns the patches of one or more images into their tokens' embeddings.

        `cos_sin` has each patch's rotary position embedding, and `cu_seqlens` the bounds between the images.
        """
        inputs = {"patches": patches, "scaling": scaling, "cos_sin": cos_sin, "cu_seqlens": cu_seqlens}
        return self.projector(self.run_tower(inputs))

    def run_tower(self, inputs: Inputs) -> Tensor:
        pixels = scale_pixels(inputs["patches"], inputs["scaling"]).flatten(1).astype(self.activations)
        x = self.first_norm(self.patches(pixels))[0]
        for block in self.blocks:
            x = block(x, inputs["cu_seqlens"], inputs["cos_sin"])
        return x if self.last_norm is None else self.last_norm(x)[0]


class DotsOcr(Family):
    """Supplies the processor, the image encoder and the decoder's config of a dots.ocr checkpoint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        settings = checkpoint.settings(Settings)
        self.vision = settings.vision_config
        # Qwen2 has biases on q, k and v alone, and the authors use stored ones whatever the config says.
        qkv_bias = settings.attention_bias or "model.layers.0.self_attn.q_proj.bias" in checkpoint.tensors
        decoder = settings.decoder("model", "lm_head", checkpoint.tensors)
        self.decoder = replace(decoder, qkv_bias=qkv_bias, out_bias=False)

    def processor(self) -> DotsOcrProcessor:
        return DotsOcrProcessor(self.checkpoint, self.vision.patching())

    def image_encoder(self, placement: Placement) -> DotsOcrEncoder:
        return DotsOcrEncoder(placement, self.vision, self.decoder.hidden)

    def canonical_name(self, name: str) -> str:
        """Spells the tower's `qkv_proj` as `qkv`, and its `out_proj` as `proj`."""
        return _OTHER_SPELLINGS.sub(r"\1\2\3.", name)
