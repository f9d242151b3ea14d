"""A model in two pipeline stages, on two emulated GPUs that refuse each other's memory."""

import threading

import numpy as np
import pytest

from fastdeploy_vl import FastDeployVLError, Predictor, SamplingParams
from fastdeploy_vl.core import devices
from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT32
from fastdeploy_vl.engine.buffers import StepBuffers
from fastdeploy_vl.engine.replays import Replays
from fastdeploy_vl.engine.stage_runner import StageRunner
from fastdeploy_vl.models.deepseek_vl2.model import DeepseekVl2Encoder
from fastdeploy_vl.ops import dense
from fastdeploy_vl.ops.recording import Recording
from tests.adapting import random_adapter
from tests.cuda.test_decoder import OPTIONS, assert_float32_agrees, submit_together
from tests.cuda.two_gpus import GPUS, two_gpus
from tests.support import cases_of, checkpoint_of, greedy

FIXTURE = "deepseek-vl2-mla"
SHORT = SamplingParams(max_tokens=5, ignore_eos=True, logprobs=2)
PATIENCE = 60  # seconds, after which a wait counts as a deadlock


def load(stages, **options):
    return Predictor(checkpoint_of(FIXTURE), pipeline_parallel_size=stages, **OPTIONS | options)


def short_reply(predictor, **options):
    reply = predictor.generate([20, 21, 22], None, SHORT, **options)
    return reply.token_ids, reply.logprobs


@pytest.fixture
def gpus(emulator):
    with two_gpus(emulator):
        yield emulator


def test_a_kernel_and_a_copy_refuse_the_other_gpu_s_memory(gpus):
    rows, weight = np.ones((1, 64), BFLOAT16), np.ones(64, FLOAT32)
    x, other_x = (to_tensor(rows, gpu) for gpu in GPUS)
    own_weight, other_weight = (to_tensor(weight, gpu) for gpu in GPUS)
    gpus.library.trusted["gpu:0"] = {"add_norm"}
    with pytest.raises(OSError, match="device 0 was given memory of device 1"):
        dense.add_norm(x, None, other_weight, None, 1e-6)
    recording = Recording(gpus.library, lambda: dense.add_norm(x, None, own_weight, None, 1e-6), None)
    recording.upload(x, rows)
    with pytest.raises(FastDeployVLError, match="device 0 was given memory of device 1"):
        recording.upload(other_x, rows)


def test_two_gpus_agree_with_float32(emulator, caplog):
    """Text and an image share steps: chunked and expanded prefill, prefill beside decode, then graphs."""
    cases = [cases_of(FIXTURE)[name] for name in ("text", "tiny")]
    with two_gpus(emulator), load(2, max_num_batched_tokens=150) as predictor:
        replies = predictor.chat_batch([case["messages"] for case in cases], list(map(greedy, cases)))
        assert list(emulator.library.trusted) == GPUS
    assert emulator.ran["shared_key_attention"]
    assert emulator.controls.replays >= 2 * 14
    assert not caplog.messages
    assert_float32_agrees(FIXTURE, cases, replies)


def test_two_gpus_give_the_bits_of_one_when_quantized_adapted_and_padded(gpus, caplog, monkeypatch, tmp_path):
    """Three requests are padded to four, and one has a mask that only the last stage gets."""
    adapters = {"tuned": random_adapter(FIXTURE, tmp_path / "it", r"attn|experts|lm_head")}
    constrained = SamplingParams(max_tokens=4, logprobs=2, response_format={"type": "json_object"})
    requests = [(SHORT, None), (SHORT, "tuned"), (constrained, None)]

    def replies(stages):
        with load(stages, quantization="wint4", lora_modules=adapters, max_num_seqs=4) as predictor:
            submit_together(monkeypatch, len(requests))
            streams = [
                predictor._start(predictor.engine.prepare_formatted([20, 21], (), None, lora), params)
                for params, lora in requests
            ]
            return [(reply.token_ids, reply.logprobs) for reply in (stream.wait() for stream in streams)]

    staged = replies(2)
    assert gpus.controls.replays >= 2 * 2
    assert staged == replies(1)
    assert staged[0] != staged[1]
    assert not caplog.messages


def test_a_missing_copy_between_stages_is_an_error(gpus, monkeypatch):
    forward, handed = StageRunner.forward, []

    def without_a_copy(runner, shape, tensors, chunks=()):
        handed[:] = forward(runner, shape, tensors._replace(tokens=handed or tensors.tokens), chunks)
        return list(handed)

    monkeypatch.setattr(StageRunner, "forward", without_a_copy)
    with (
        load(2) as predictor,
        pytest.raises(FastDeployVLError, match="device 0 was given memory of device 1"),
    ):
        short_reply(predictor)


def test_a_missing_copy_between_graphs_changes_the_reply(gpus, monkeypatch):
    launch = Replays.launch

    def without_a_copy(replays, replay):
        with monkeypatch.context() as patch:
            patch.setattr(StepBuffers, "hand_over", lambda *_: None)
            launch(replays, replay)

    with load(2) as predictor:
        expected = short_reply(predictor)
        assert short_reply(predictor) == expected
        monkeypatch.setattr(Replays, "launch", without_a_copy)
        assert short_reply(predictor) != expected


def test_a_step_gets_the_second_gpu_while_the_tower_stands_still_on_the_first(gpus, monkeypatch):
    """The tower's pass has begun, and cannot end before the text's reply has."""
    in_the_tower, answered = threading.Event(), threading.Event()

    def endless_tower(encoder, *_):
        norm = next(layer for layer in encoder.sublayers() if layer._forward_pre_hooks)
        x = to_tensor(np.ones((1, norm.weight.shape[0]), BFLOAT16), GPUS[0])
        in_the_tower.set()
        while not answered.wait(0.001):
            norm(x)
            assert devices.paddle.get_device() == GPUS[0]
        raise FastDeployVLError("the tower has ended")

    monkeypatch.setattr(DeepseekVl2Encoder, "embed_tiles", endless_tower)
    predictor = load(2)  # It is not closed on a failure, since closing a deadlocked engine would hang.
    image = predictor.stream(cases_of(FIXTURE)["tiny"]["messages"], SHORT)
    assert in_the_tower.wait(PATIENCE)
    threading.Thread(target=lambda: (short_reply(predictor), answered.set()), daemon=True).start()
    assert answered.wait(PATIENCE)
    with predictor, pytest.raises(FastDeployVLError, match="the tower has ended"):
        image.wait()
