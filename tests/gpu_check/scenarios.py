"""Uses of the package on a GPU that is not the current one. Each runs in a child process."""

from functools import partial

import numpy as np
from PIL import Image

from tests.adapting import random_adapter
from tests.support import ask, checkpoint_of
from tools.gpu_check import models
from tools.gpu_check.run import Outcome

FAMILIES = ("deepseek-vl-hybrid", "deepseek-vl2-mla", "dots-ocr", "paddleocr-vl", "smolvlm")
CHAT = ask("What is it?", Image.new("RGB", (56, 56), "red"))


def scenarios(run):
    found = {"one adapter": partial(_one_adapter, run), "layers": partial(_layers, run)}
    for fixture in FAMILIES:
        found[f"{fixture}, kernels"] = partial(_chat, run, fixture, kernels=True)
        found[f"{fixture}, references"] = partial(_chat, run, fixture, kernels=False)
    found["tower"] = partial(_tower, run)
    return found


def _predictor(fixture, gpu, **options):
    from fastdeploy_vl import Predictor

    return Predictor(checkpoint_of(fixture), device=gpu, max_model_len=2048, max_num_seqs=2, **options)


def _two_tokens(predictor, **options):
    from fastdeploy_vl import SamplingParams

    return predictor.chat(CHAT, SamplingParams(max_tokens=2, ignore_eos=True), **options).token_ids


def _one_adapter(run):
    gpu, _ = models.use_a_gpu(run)
    adapter = random_adapter("dots-ocr", run.scratch / "adapter")
    with _predictor("dots-ocr", gpu, lora_modules={"tuned": adapter}) as predictor:
        return Outcome("", {"tokens": len(_two_tokens(predictor, lora="tuned"))})


def _layers(run):
    gpu, _ = models.use_a_gpu(run)
    from fastdeploy_vl import load_layers

    layers = load_layers(checkpoint_of("dots-ocr"), device=gpu)
    [image] = layers.prepare(CHAT).images
    features = layers.projector(layers.tower(image), image)
    logits = layers.head(layers.decoder(layers.embed(np.array([7]))))
    return Outcome("", {"places": [features.place.name, logits.place.name]})


def _chat(run, fixture, *, kernels):
    gpu, _ = models.use_a_gpu(run)
    from fastdeploy_vl.ops import native
    from tools.gpu_check.stand_in.tensor import machine

    with _predictor(fixture, gpu) as predictor:
        if not kernels:
            native.library().trusted[gpu] = set()
        machine.uploads_with_the_gil = 0
        tokens = len(_two_tokens(predictor))
    return Outcome("", {"tokens": tokens, "uploads with the GIL": machine.uploads_with_the_gil})


def _tower(run):
    gpu, _ = models.use_a_gpu(run)
    from tools.gpu_check.stand_in.tensor import machine

    with _predictor("dots-ocr", gpu) as predictor:
        machine.max_queued_ops = 0
        predictor.encode_images([Image.new("RGB", (56, 56))])
    return Outcome("", {"queued ops": machine.max_queued_ops})
