"""Images are encoded between the decoder's steps."""

import ctypes
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from fastdeploy_vl import FastDeployVLError, Predictor, SamplingParams
from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.engine.encoder_stage import EncoderStage
from fastdeploy_vl.engine.loop import Loop
from fastdeploy_vl.engine.runner import Runner
from fastdeploy_vl.inputs import images, pending
from fastdeploy_vl.models.dots_ocr.model import DotsBlock, DotsOcrEncoder
from fastdeploy_vl.ops import attention, native
from tests.server.serving import PATIENCE, Gate, png
from tests.support import IMAGES, ask, checkpoint_of

SHORT = SamplingParams(max_tokens=6, ignore_eos=True, logprobs=2)
PAGE, OTHER = (ask("?", IMAGES / name) for name in ("page.png", "landscape.png"))


@pytest.fixture
def predictor():
    with Predictor(checkpoint_of("dots-ocr"), device="cpu", dtype="float32") as predictor:
        yield predictor


@pytest.fixture
def tower(predictor, monkeypatch):
    """Holds up the tower, from the time that it is called."""
    with Gate() as gate:
        yield (
            lambda: (
                monkeypatch.setattr(DotsOcrEncoder, "forward", gate.before(DotsOcrEncoder.forward)) or gate
            )
        )


def test_only_new_images_wait_for_the_tower(predictor, tower):
    expected = [predictor.chat(chat, SHORT).logprobs for chat in (ask("Hi"), OTHER)]
    gate = tower()
    pages = [predictor.stream(chat, SHORT) for chat in (PAGE, ask("?", IMAGES / "tiny.png"))]
    gate.wait_until_reached()
    assert [predictor.chat(chat, SHORT).logprobs for chat in (ask("Hi"), OTHER)] == expected
    assert predictor.encode_images([IMAGES / "landscape.png"])
    gate.open()
    assert [len(page.wait().token_ids) for page in pages] == [6, 6]


def test_a_page_gets_the_same_reply_beside_a_stream(predictor):
    stream = predictor.stream(ask("Hi"), SamplingParams(ignore_eos=True))
    next(stream)
    beside = predictor.chat(PAGE, SHORT, mm_processor_kwargs={"min_pixels": 500_000, "max_pixels": 600_000})
    stream.close()
    with Predictor(checkpoint_of("dots-ocr"), device="cpu", dtype="float32") as idle:
        alone = idle.chat(PAGE, SHORT, mm_processor_kwargs={"min_pixels": 500_000, "max_pixels": 600_000})
    assert beside.logprobs == alone.logprobs


def test_an_abandoned_pass_leaves_nothing_in_the_cache(predictor, monkeypatch):
    with Predictor(checkpoint_of("dots-ocr"), device="cpu", dtype="float32") as fresh:
        expected = fresh.chat(PAGE, SHORT).logprobs
    forward = DotsOcrEncoder.forward
    with Gate() as gate, monkeypatch.context() as patch:
        patch.setattr(
            DotsOcrEncoder, "forward", lambda *a, **k: gate.before(lambda x: x * 0)(forward(*a, **k))
        )
        stream = predictor.stream(PAGE, SHORT)
        gate.wait_until_reached()
        stream.close()
        predictor.chat(ask("Hi"), SHORT)  # by its end the engine has noticed
    assert predictor.chat(PAGE, SHORT).logprobs == expected


def test_the_tower_s_kernels_stand_still_during_a_step(predictor, tower, monkeypatch):
    gate = tower()
    page = predictor.stream(ask("?", Image.new("RGB", (56, 56))), SHORT)
    gate.wait_until_reached()
    ended = threading.Event()
    with Gate() as step:
        monkeypatch.setattr(Runner, "start", step.before(Runner.start))
        text = predictor.stream(ask("Hi"), SHORT)
        step.wait_until_reached()
        call = native.call
        monkeypatch.setattr(native, "call", lambda *given: (call(*given), ended.set())[0])
        gate.open()
        assert not ended.wait(0.3)
    assert [len(stream.wait().token_ids) for stream in (page, text)] == [6, 6]


def test_a_tower_whose_kernels_cannot_pause_stops_at_its_next_norm_during_a_step(monkeypatch):
    """This is how a GPU's tower gives way."""
    monkeypatch.setattr(native.library().functions, "fdvl_cpu_obey", lambda _signal: None)
    block_ended, forward = threading.Event(), DotsBlock.forward

    def noting_its_end(*arguments):
        result = forward(*arguments)
        block_ended.set()
        return result

    monkeypatch.setattr(DotsBlock, "forward", noting_its_end)
    with Predictor(checkpoint_of("dots-ocr"), device="cpu") as predictor, Gate() as tower:
        monkeypatch.setattr(DotsOcrEncoder, "forward", tower.before(DotsOcrEncoder.forward))
        page = predictor.stream(ask("?", Image.new("RGB", (56, 56))), SHORT)
        tower.wait_until_reached()
        with Gate() as step:
            monkeypatch.setattr(Runner, "start", step.before(Runner.start))
            text = predictor.stream(ask("Hi"), SHORT)
            step.wait_until_reached()
            tower.open()
            assert not block_ended.wait(0.3)
        assert [len(stream.wait().token_ids) for stream in (page, text)] == [6, 6]
    assert block_ended.is_set()


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("then", [0, 2], ids=["proceed", "abandon"])
def test_a_kernel_can_be_paused_and_abandoned_in_its_middle(threads, then):
    signal, begun = ctypes.c_int32(0), threading.Event()
    # The kernel must still be running when the signal comes, even if this thread wakes late.
    qkv = to_tensor(np.ones((40_000 if then else 16_000, 3 * 128), np.float32))
    starts = to_tensor(np.array([0, qkv.shape[0]], np.int32))

    def attend():
        native.set_threads(threads)
        native.library().functions.fdvl_cpu_obey(ctypes.byref(signal))
        begun.set()
        return attention.varlen_attention(qkv, starts, 1, 1.0).numpy()

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(attend)
        begun.wait()
        threading.Event().wait(0.01)
        signal.value = 1
        try:
            with pytest.raises(TimeoutError):
                running.result(1)
        finally:
            signal.value = then
        assert np.allclose(running.result(PATIENCE)[-1], 1) != bool(then)


def test_a_prompt_s_step_is_followed_by_as_long_a_turn(predictor, tower, monkeypatch):
    gate, turns, wait_seconds, start = tower(), [], Loop._wait_seconds, Runner.start
    page = predictor.stream(PAGE, SHORT)
    gate.wait_until_reached()
    monkeypatch.setattr(
        Loop, "_wait_seconds", lambda *a, **k: turns.append(wait_seconds(*a, **k)) or turns[-1]
    )
    monkeypatch.setattr(Runner, "start", lambda *given: (time.sleep(0.2), start(*given)))
    for _ in range(2):
        predictor.chat(ask("Hi"), SamplingParams(max_tokens=1))
    assert max(turns) >= 0.2
    page.close()


def test_a_cancelled_request_s_other_images_are_not_decoded(predictor, monkeypatch):
    monkeypatch.setattr(pending, "READY_PIXELS", 0)
    monkeypatch.setattr(pending.PendingImage, "check", lambda *_, **__: None)
    decoded, decode = [], images.ImageFile.decode
    with Gate() as gate:
        monkeypatch.setattr(images.ImageFile, "decode", gate.before(lambda f: decoded.append(f) or decode(f)))
        stream = predictor.stream(ask("?", *map(png, range(9))), SHORT)
        gate.wait_until_reached()
        stream.close()
    predictor.chat(PAGE, SHORT)
    assert len(decoded) == 2


def test_equal_images_are_checked_once(predictor, monkeypatch):
    decoded, decode = [], images.ImageFile.decode
    monkeypatch.setattr(images.ImageFile, "decode", lambda file: decoded.append(file) or decode(file))
    predictor.chat(ask("?", *[IMAGES / "tiny.png"] * 4), SHORT)
    assert len(decoded) == 1


def test_one_spoilt_request_does_not_fail_a_shared_pass(monkeypatch):
    initialize, encode, passes = EncoderStage.__init__, DotsOcrEncoder.encode, []

    def sharing(stage, *arguments):
        initialize(stage, *arguments)
        stage._shares_passes = True

    def failing_on_black(encoder, inputs, split):
        passes.append(len(inputs))
        assert all(image["patches"].numpy().any() for image in inputs), "black"
        return encode(encoder, inputs, split)

    chats = [ask("?", Image.new("L", (56, 56), shade)) for shade in (9, 0, 200, 200)]
    overrides = [None, None, None, {"image_std": [1, 1, 1]}]
    with Predictor(checkpoint_of("dots-ocr"), device="cpu", dtype="float32") as predictor:
        expected = [
            predictor.chat(chats[n], SHORT, mm_processor_kwargs=overrides[n]).logprobs for n in (0, 2, 3)
        ]
    monkeypatch.setattr(EncoderStage, "__init__", sharing)
    monkeypatch.setattr(DotsOcrEncoder, "encode", failing_on_black)
    with Predictor(checkpoint_of("dots-ocr"), device="cpu", dtype="float32") as predictor:
        with Gate() as gate:
            monkeypatch.setattr(Runner, "start", gate.before(Runner.start))
            busy = predictor.stream(ask("Hi"), SHORT)
            gate.wait_until_reached()
            streams = [
                predictor.stream(c, SHORT, mm_processor_kwargs=o)
                for c, o in zip(chats, overrides, strict=True)
            ]
        with pytest.raises(FastDeployVLError, match="black"):
            streams.pop(1).wait()
        assert [stream.wait().logprobs for stream in streams] == expected
        busy.close()
    assert passes == [3, 1, 1, 1, 1]
