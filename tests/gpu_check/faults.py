"""Parts with faults planted in them. They are in a module of their own, since child processes import it."""

import os
import signal
import time
from functools import partial

from tools.gpu_check import models
from tools.gpu_check.run import Outcome


def unruly(_run):
    return {
        "first": lambda: Outcome("", {"process": os.getpid()}),
        "killed": lambda: os.kill(os.getpid(), signal.SIGSEGV),
        "exits": lambda: os._exit(3),
        "raises": lambda: 1 / 0,
        "hangs": lambda: time.sleep(99),
        "wrong": lambda: Outcome("off"),
        "last": lambda: Outcome("", {"process": os.getpid()}),
    }


def _stale_lengths():
    from fastdeploy_vl.engine import replays

    # Of the tokens this keeps the ids, and of the description the positions.
    upload = replays._upload
    replays._upload = lambda recording, tensors, arrays: upload(recording, tensors[:1], arrays[:1])


def _stale_positions():
    from fastdeploy_vl.ops.recording import Recording

    upload = Recording.upload
    Recording.upload = lambda self, tensor, values: values.dtype.kind == "f" or upload(self, tensor, values)


def _swapped_rows():
    from fastdeploy_vl.engine import stage_runner
    from fastdeploy_vl.layers.expansion import plan_expansion

    def backwards(*arguments):
        expansion = plan_expansion(*arguments)
        if expansion:
            expansion.key_rows.data = expansion.key_rows.data.flip(0)
        return expansion

    stage_runner.plan_expansion = backwards


def _no_graph():
    from fastdeploy_vl.models.decoder import Mlp

    forward = Mlp.forward
    Mlp.forward = lambda layer, x: forward(layer, x) * 1.0


def _another_device():
    import contextlib

    from fastdeploy_vl.core import devices

    devices.using = lambda _device: contextlib.nullcontext()


def _spoilt(run, plant):
    gpu = models.use_a_gpu(run)
    plant()
    return models.check(run, "deepseek-vl2-small", None, gpu)


def spoilt_models(run):
    plants = _stale_lengths, _stale_positions, _swapped_rows, _no_graph, _another_device
    return {plant.__name__: partial(_spoilt, run, plant) for plant in plants}


def _self_check_under_tf32(run):
    gpu, _ = models.use_a_gpu(run)
    import numpy as np
    import paddle

    from fastdeploy_vl.ops import trust

    paddle.set_device(gpu)
    x = paddle.to_tensor(np.full((1, 1), 1.0001, np.float32))
    return Outcome("", {"square": paddle.matmul(x, x).tolist(), "verdicts": trust.vet(gpu, again=True)})


def self_check(run):
    return {"TF32": partial(_self_check_under_tf32, run)}
