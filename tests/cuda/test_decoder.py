"""Whole models with the GPU's types and layouts, against the float32 CPU path.

Paddle's matmul, tile and scatter take bfloat16 only on a GPU, so they have stand-ins.
"""

import contextlib
import dataclasses

import numpy as np
import paddle
import pytest

from fastdeploy_vl import Predictor, SamplingParams
from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.core.dtypes import BFLOAT16
from fastdeploy_vl.engine import buffers
from fastdeploy_vl.engine.loop import Loop
from fastdeploy_vl.engine.replays import Replays
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.ops import dense, moe
from tests.adapting import merged_checkpoint, random_adapter
from tests.support import cases_of, checkpoint_of, greedy

SHARED_OPS = {"embed", "linear", "sample", "add_norm", "varlen_attention", "moe_route", "moe_experts"}
OPTIONS = {"max_model_len": 512, "max_num_seqs": 2}


class GpuPlacement(Placement):
    on_gpu = True


def like_cublas(linear):
    """Sums in float32, then rounds."""

    def widened(x, weight, bias, activation, residual):
        assert residual is None or residual.dtype == x.dtype
        residual = None if residual is None else residual.astype("float32")
        return linear(x.astype("float32"), weight, bias, activation, residual).astype(x.dtype)

    return widened


def tile_any_type(x, counts):
    return paddle.tile(x.astype("float32"), counts).astype(x.dtype)


def scatter_any_type(x, rows, updates):
    assert updates.dtype == x.dtype
    paddle.index_put_(x, (rows,), updates)


@contextlib.contextmanager
def in_bfloat16(emulator, fixture, **options):
    with emulator.as_gpu(), pytest.MonkeyPatch.context() as patch:
        placement = GpuPlacement("cpu", BFLOAT16, BFLOAT16)
        patch.setattr(
            "fastdeploy_vl.engine.pipeline.choose_placement",
            lambda device, dtype, stored: dataclasses.replace(placement, stored=stored),
        )
        patch.setattr(dense, "linear_reference", like_cublas(dense.linear_reference))
        patch.setattr(paddle.Tensor, "tile", tile_any_type)
        patch.setattr(paddle, "scatter_", scatter_any_type)
        patch.setattr(buffers, "to_tensor", lambda array, _device: to_tensor(array.copy()))  # as on a GPU
        with Predictor(checkpoint_of(fixture), max_num_batched_tokens=150, **OPTIONS | options) as predictor:
            yield predictor


def chat_in_bfloat16(emulator, fixture, cases, **options):
    with in_bfloat16(emulator, fixture, **options) as predictor:
        return predictor.chat_batch([case["messages"] for case in cases], list(map(greedy, cases)))


def assert_float32_agrees(fixture, cases, replies, **options):
    source = checkpoint_of(fixture) if isinstance(fixture, str) else fixture
    with Predictor(source, device="cpu", dtype="float32", **OPTIONS, **options) as predictor:
        for case, reply in zip(cases, replies, strict=True):
            found = [step[token] for step, token in zip(reply.logprobs, reply.token_ids, strict=True)]
            errors = np.abs(np.subtract(found, predictor.score(case["messages"], reply.token_ids)))
            assert len(errors) == 16
            assert errors.max() < 0.1  # bfloat16 logits from 8 to 16 lie 0.06 apart
            assert errors.mean() < 0.03


@pytest.mark.parametrize(
    ("fixture", "attention_ops"),
    [
        ("deepseek-vl2-mha", {"rope_cache", "paged_attention"}),
        ("deepseek-vl2-mla", {"mla_rope_cache", "mla_attention", "shared_key_attention"}),
    ],
)
def test_bfloat16_agrees_with_float32(emulator, caplog, fixture, attention_ops):
    """Text and an image share steps: chunked prefill, prefill beside decode, then decode alone."""
    cases = [cases_of(fixture)[name] for name in ("text", "tiny")]
    replies = chat_in_bfloat16(emulator, fixture, cases)
    assert set(+emulator.ran) == SHARED_OPS | attention_ops
    assert emulator.controls.replays >= 14
    assert not caplog.messages
    assert_float32_agrees(fixture, cases, replies)


def test_quantized_bfloat16_agrees_with_float32(emulator, caplog, monkeypatch):
    """4-bit layers and experts, and an 8-bit head.

    Float32 is given the same routes, since the two types can settle a near tie between experts differently.
    """
    fixture, route, routes = "deepseek-vl2-mla", moe.route, []
    cases = [cases_of(fixture)["text"]]
    monkeypatch.setattr(Replays, "start", lambda *_, masked: None)
    monkeypatch.setattr(moe, "route", lambda *arguments: routes.append(route(*arguments)) or routes[-1])
    replies = chat_in_bfloat16(emulator, fixture, cases, quantization="wint4")
    assert set(+emulator.ran) == SHARED_OPS - {"varlen_attention"} | {
        "mla_rope_cache",
        "mla_attention",
    }
    assert not caplog.messages

    layers = len(routes) // len(replies[0].token_ids)
    whole = (tuple(map(paddle.concat, zip(*routes[layer::layers], strict=True))) for layer in range(layers))
    monkeypatch.setattr(moe, "route", lambda *_: next(whole))
    assert_float32_agrees(fixture, cases, replies, quantization="wint4")


@pytest.mark.parametrize("fixture", ["deepseek-vl2-mha", "deepseek-vl2-mla"])
def test_graphs_give_the_replies_of_plain_steps(emulator, caplog, monkeypatch, fixture):
    """Three requests are padded to four. They end one by one, and one crosses into a new block."""
    kinds = [
        {"max_tokens": 5, "repetition_penalty": 1.5, "logprobs": 2},
        {"max_tokens": 9, "response_format": {"type": "json_object"}},
        {"max_tokens": 14, "seed": 1, "top_p": 0.9, "logprobs": 0},
        {"max_tokens": 20, "ignore_eos": True},
    ]

    def replies():
        with in_bfloat16(emulator, fixture, max_num_seqs=4) as predictor:
            prompts = [list(range(20, 20 + count)) for count in (5, 3, 9, 55)]
            jobs = [
                predictor._start(predictor.engine.prepare_formatted(prompt, (), None), SamplingParams(**kind))
                for prompt, kind in zip(prompts, kinds, strict=True)
            ]
            return [(reply.token_ids, reply.logprobs) for reply in (job.wait() for job in jobs)]

    graphed, replays = replies(), emulator.controls.replays
    assert replays >= 12
    assert not caplog.messages
    monkeypatch.setattr(Replays, "start", lambda *_, masked: None)
    assert replies() == graphed


def submit_together(monkeypatch, count):
    """Makes requests reach the engine at once. One that came a step later would need a graph of its own."""
    submit, held = Loop.submit, []

    def hold(loop, requests):
        held.extend(requests)
        if len(held) == count:
            submit(loop, held.copy())
            monkeypatch.setattr(Loop, "submit", submit)

    monkeypatch.setattr(Loop, "submit", hold)


def test_adapters_and_the_base_share_graphs(emulator, caplog, tmp_path, monkeypatch):
    fixture, names = "deepseek-vl2-mla", [None, "tuned"]
    case, adapters = (
        cases_of(fixture)["text"],
        {"tuned": random_adapter(fixture, tmp_path / "it", r"attn|experts|lm_head")},
    )
    with in_bfloat16(emulator, fixture, lora_modules=adapters) as predictor:
        submit_together(monkeypatch, len(names))
        replies = predictor.chat_batch([case["messages"]] * 2, greedy(case), lora=names)
    assert {"adapted_linear", "adapted_experts"} <= set(+emulator.ran)
    assert emulator.controls.replays >= 14
    assert not caplog.messages
    assert_float32_agrees(fixture, [case], replies[:1])
    merged = merged_checkpoint(fixture, adapters["tuned"], tmp_path)
    assert_float32_agrees(merged, [case], replies[1:])
    assert replies[0].token_ids != replies[1].token_ids
