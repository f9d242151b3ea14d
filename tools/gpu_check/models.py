"""Implements the part `models`, which runs the unchanged predictor on random checkpoints.

Only a running case imports Paddle, since the stand-in may have to be installed first.
"""

import contextlib
import importlib.metadata
import shutil
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tools.gpu_check.run import Checks, Outcome, Run
from tools.shapes import SHAPES, Shape

_TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 328}
_VL2: dict[str, Any] = {
    "candidate_resolutions": [[56, 56], [56, 112], [112, 112]],
    "vision_config": {"width": 144, "heads": 2, "layers": 1, "image_size": 56, "mlp_ratio": 0.5},
    "projector_config": {"input_dim": 144, "n_embed": 64},
    "language_config": _TEXT
    | {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "moe_intermediate_size": 32,
        "n_routed_experts": 8,
    },
}
_TOWER = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
_OCR = _TEXT | {"num_attention_heads": 4, "num_key_value_heads": 2}
_DEEPSEEK_OCR_TEXT = _VL2["language_config"]
_SAM = {"width": 64, "layers": 2, "heads": 1, "global_attn_indexes": [1], "downsample_channels": [16, 128]}
_SAM_AND_CLIP = {"sam_vit_b": _SAM, "clip-l-14-224": {"width": 128, "layers": 1, "heads": 2}}
# Version 2 takes no view below 768 pixels, so it gets a single block.
_SAM_AND_QWEN2 = {
    "sam_vit_b": _SAM | {"width": 16, "layers": 1, "global_attn_indexes": [0]},
    "qwen2-0-5b": {"dim": 128},
}
_QWEN2_LAYER = "model.qwen2_model.model.model.layers.0"
# A small model's tensors tell these sizes, since its config.json cannot.
_TELLING_TENSORS: dict[str, tuple[int, ...]] = {
    "model.sam_model.neck.0.weight": (16,),
    f"{_QWEN2_LAYER}.input_layernorm.weight": (128,),
    f"{_QWEN2_LAYER}.self_attn.k_proj.weight": (64,),
    f"{_QWEN2_LAYER}.mlp.gate_proj.weight": (32,),
}
_SMALL_IMAGES: dict[str, dict[str, Any]] = {
    "paddleocr-vl": {"min_pixels": 3136},
    "dots-ocr": {"min_pixels": 3136},
    "deepseek-ocr": {"base_size": 128, "image_size": 64, "max_crops": 2},
    "deepseek-ocr-2": {"crop_mode": False},
}
# These changes make each model small enough for the emulator.
# The largest comes last, in case time runs out.
SMALL: dict[str, dict[str, Any]] = {
    "deepseek-vl2-tiny": _VL2,
    "paddleocr-vl": _OCR | {"vision_config": _TOWER | {"hidden_size": 144}},
    "dots-ocr": _OCR | {"vision_config": _TOWER | {"embed_dim": 64, "hidden_size": 64}},
    "deepseek-ocr": _DEEPSEEK_OCR_TEXT | {"vision_config": {"width": _SAM_AND_CLIP}},
    "deepseek-ocr-2": _DEEPSEEK_OCR_TEXT | {"vision_config": {"width": _SAM_AND_QWEN2}},
    "deepseek-vl2-small": _VL2,
}
_SCHEMES = None, "wint4"  # wint4 has 8-bit layers too.


def checks(run: Run) -> Checks:
    return {
        f"{name}, {scheme or 'plain'}": partial(check, run, name, scheme)
        for name in SMALL
        for scheme in _SCHEMES
    }


def use_a_gpu(run: Run) -> tuple[str, str]:
    """Makes Paddle importable. Returns the device, and what stands behind that name."""
    if not run.emulated:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return "gpu:0", f"paddlepaddle-gpu {importlib.metadata.version('paddlepaddle-gpu')}"
    from tools.gpu_check import stand_in

    return stand_in.install(run.library, emulated=run.emulated), "the stand-in for Paddle"


def check(run: Run, name: str, scheme: str | None, gpu: tuple[str, str] | None = None) -> Outcome:
    """Checks a model's answers, and times it. `gpu` is from `use_a_gpu`, if that has been called."""
    device, framework = gpu or use_a_gpu(run)
    start = time.monotonic()
    from fastdeploy_vl import Predictor
    from fastdeploy_vl.models.registry import open_family
    from tools.gpu_check import model_answers, model_speed

    folder = _checkpoint(run, name)
    load = model_speed.SMALL_LOAD if run.emulated else model_speed.FULL_LOAD
    with (
        model_answers.watching() as watch,
        Predictor(
            folder,
            device=device,
            quantization=scheme,
            max_model_len=load.context,
            max_num_seqs=max(*load.requests, model_answers.BATCH),
            max_num_batched_tokens=load.step_tokens,
            enable_prefix_caching=False,
            mm_processor_kwargs=_SMALL_IMAGES.get(name) if run.emulated else None,
        ) as predictor,
    ):
        figures: dict[str, Any] = {"framework": framework, "loading_seconds": time.monotonic() - start}
        fault, errors = model_answers.compare(predictor, device, load, watch, run.seed)
        if not errors:
            return Outcome(fault, figures)
        # Even a model with wrong logprobs is timed, since there may be no chance of a second run.
        first_token = model_speed.first_token_seconds(predictor, load)
        rates = {count: model_speed.decoding_rate(predictor, load, count) for count in load.requests}
    figures |= errors | {"first_token": first_token, "rates": rates}
    if "stand-in" not in framework:
        sys.modules["paddle"].device.cuda.empty_cache()  # Torch needs that memory.
    try:
        figures["decoding"] = model_speed.beside_peers(
            rates, open_family(folder).decoder, scheme, load, run.device
        )
    except RuntimeError as error:
        fault = fault or f"the peer failed: {error}"
    return Outcome(fault or "; ".join(watch.warnings), figures)


def _checkpoint(run: Run, name: str) -> Path:
    """Returns the folder of the model's random checkpoint, and writes it first unless it exists."""
    from tools.random_checkpoint import write_checkpoint

    folder = run.scratch / "models" / name
    if not (folder / "config.json").exists():
        shutil.rmtree(folder.parent, ignore_errors=True)  # The disk need hold only one.
        shape = _small(name) if run.emulated else SHAPES[name]
        write_checkpoint(shape, folder, run.seed)
    return folder


def _small(name: str) -> Shape:
    return replace(SHAPES[name].with_config(SMALL[name]), telling_tensors=_TELLING_TENSORS)
