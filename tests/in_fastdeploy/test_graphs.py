"""CUDA graphs: what the stand-in refuses, and decode steps that replay under FastDeploy's capture code."""

import paddle
import pytest

from fastdeploy_vl.models.decoder import Decoder
from fastdeploy_vl.plugin.worker.attention import StepBuffers
from tests.in_fastdeploy.harness import Engine, assert_recorded, configure
from tests.in_fastdeploy.shim.graphs import CaptureError, Graph
from tests.support import chat_cases, checkpoint_of


def captured(function):
    graph = Graph()
    graph.capture_begin()
    result = function()
    graph.capture_end()
    return graph, result


def test_a_replay_reads_the_same_buffers_and_runs_no_python():
    x, factors = paddle.ones([4], "float32"), [2.0]
    graph, out = captured(lambda: x[:2] * factors.pop() + x[2:])
    x.copy_(paddle.to_tensor([1.0, 2.0, 3.0, 4.0]), False)
    graph.replay()
    assert out.tolist() == [5, 8]


def test_each_replay_copies_a_strided_view_anew():
    x = paddle.zeros([2, 2], "float32")
    graph, out = captured(lambda: x.transpose([1, 0]).contiguous() * 2)
    for value in (1.0, 2.0):
        x.copy_(paddle.to_tensor([[0.0, value], [0.0, 0.0]]), False)
        graph.replay()
        assert out.tolist() == [[0, 0], [2 * value, 0]]


@pytest.mark.parametrize(
    ("operation", "reason"),
    [
        (paddle.cumsum, "waits for the stream"),
        (lambda x: x[x.astype("bool")], "waits for the stream"),
        (lambda _: paddle.to_tensor([1]), "waits for the stream"),
        (lambda _: paddle.device.synchronize(), "waits for the stream"),
        (lambda x: x.numpy(), "read by the host"),
        (lambda x: x[0].item(), "read by the host"),
        (lambda x: bool(x[0]), "read by the host"),
        (lambda x: x.cpu(), "read by the host"),
        (paddle.median, "not known to be a plain launch"),
    ],
)
def test_what_cannot_be_captured(operation, reason):
    x = paddle.ones([4], "float32")
    with pytest.raises(CaptureError, match=reason):
        captured(lambda: operation(x))


def test_a_buffer_that_has_moved():
    buffers = {"x": paddle.ones([4], "float32")}
    graph, _ = captured(lambda: buffers["x"][:2] * 2)
    buffers["x"] = paddle.zeros([4], "float32")
    with pytest.raises(CaptureError, match="has moved"):
        graph.replay()


def test_a_wait_in_our_decoder_stops_the_start(monkeypatch):
    context = StepBuffers.context

    def waiting(self, meta, tokens):
        meta.seq_lens_this_time.cumsum()
        return context(self, meta, tokens)

    monkeypatch.setattr(StepBuffers, "context", waiting)
    with pytest.raises(CaptureError, match="cumsum"):
        Engine(configure(checkpoint_of("deepseek-vl2-mla")))


@pytest.mark.parametrize("fixture", ["deepseek-vl2-mla", "deepseek-vl2-mha", "dots-ocr-heads"])
def test_replays_at_other_lengths_and_batch_sizes(fixture, monkeypatch):
    """Replies of unequal lengths make the batch shrink, and leave gaps between its slots."""
    engine = Engine(configure(checkpoint_of(fixture), max_num_seqs=8, max_num_batched_tokens=8192))
    recorded = sorted(chat_cases(fixture).values(), key=lambda case: len(case["prompt_token_ids"]))[:3]
    forward, passes = Decoder.forward, []
    monkeypatch.setattr(Decoder, "forward", lambda *arguments: passes.append(1) or forward(*arguments))
    for lengths in ([16], [3, 16, 8], [16, 2, 9, 4, 12, 6, 14]):
        cases = [
            case | {"token_ids": case["token_ids"][:length], "logprobs": case["logprobs"][:length]}
            for case, length in zip(recorded * 3, lengths, strict=False)
        ]
        replays = Graph.replays
        for reply, case in zip(engine.answer(cases), cases, strict=True):
            assert_recorded(reply, case)
        assert Graph.replays - replays >= 15
    assert len(passes) == 3  # for the prompts
