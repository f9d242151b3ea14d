"""Uses of two pipeline stages on the stand-in's two GPUs. Each runs in a child process."""

from functools import partial
from types import SimpleNamespace

from PIL import Image

from tests.adapting import random_adapter
from tests.gpu_check.scenarios import CHAT
from tests.support import checkpoint_of
from tests.tying import tied_checkpoint
from tools.gpu_check import models, pipeline
from tools.gpu_check.run import Outcome


def scenarios(run):
    return {
        "tied head": partial(_beside_one_gpu, run, _tied),
        "adapter": partial(_beside_one_gpu, run, _adapted),
        "old card": partial(_old_card, run),
        "features": partial(_features_after_a_step, run, waiting=True),
        "features without a wait": partial(_features_after_a_step, run, waiting=False),
        "stale hidden states": partial(_stale_hidden_states, run),
    }


def _predictor(checkpoint, stages, **options):
    from fastdeploy_vl import Predictor

    return Predictor(checkpoint, pipeline_parallel_size=stages, max_model_len=512, max_num_seqs=2, **options)


def _reply(predictor, **options):
    from fastdeploy_vl import SamplingParams

    return predictor.chat(CHAT, SamplingParams(max_tokens=4, ignore_eos=True, logprobs=2), **options)


def _tied(run):
    return tied_checkpoint(run.scratch / "tied"), None


def _adapted(run):
    return checkpoint_of("dots-ocr"), {"tuned": random_adapter("dots-ocr", run.scratch / "staged adapter")}


def _beside_one_gpu(run, make_model):
    models.use_a_gpu(run)
    from fastdeploy_vl.ops import native

    checkpoint, adapters = make_model(run)
    logprobs = []
    for stages in (2, 1):
        with _predictor(checkpoint, stages, lora_modules=adapters) as predictor:
            logprobs.append(_reply(predictor, lora="tuned" if adapters else None).logprobs)
    return Outcome("", {"equal": logprobs[0] == logprobs[1], "vetted": sorted(native.library().verdicts)})


def _old_card(run):
    """The second GPU has neither bfloat16 nor our kernels."""
    models.use_a_gpu(run)
    import paddle

    from tools.gpu_check.model_answers import watching

    properties = paddle.device.cuda.get_device_properties
    old = SimpleNamespace(name="old", major=7)
    paddle.device.cuda.get_device_properties = lambda gpu: old if gpu == "gpu:1" else properties(gpu)
    with watching() as watch, _predictor(checkpoint_of("dots-ocr"), 2) as predictor:
        reply = _reply(predictor)
    with _predictor(checkpoint_of("dots-ocr"), 1, dtype="float16") as predictor:
        expected = predictor.score(CHAT, reply.token_ids)
    error = max(abs(one - other) for one, other in zip(reply.token_logprobs, expected, strict=True))
    return Outcome("", {"error": error, "warnings": "; ".join(watch.warnings)})


def _features_after_a_step(run, *, waiting):
    models.use_a_gpu(run)
    from fastdeploy_vl.engine.encoder_stage import EncoderStage

    if not waiting:
        EncoderStage.wait_for_features = lambda *_: None
    with _predictor(checkpoint_of("dots-ocr"), 2) as predictor:
        _reply(predictor)
        return Outcome("", {"embeddings": len(predictor.encode_images([Image.new("RGB", (56, 56))]))})


def _stale_hidden_states(run):
    gpu = models.use_a_gpu(run)
    from fastdeploy_vl.engine.replays import Replays

    models.use_a_gpu = lambda _run: gpu
    Replays._hand_over = lambda *_: None
    return pipeline.check(run, "deepseek-vl2-mha")
