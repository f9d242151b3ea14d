"""Pipeline parallelism: on the CPU, where stages share the device, and its plans for several GPUs."""

import itertools
import random

import pytest
from typer.testing import CliRunner

from fastdeploy_vl import FastDeployVLError, InputError, Predictor, SamplingParams
from fastdeploy_vl.cli.main import app
from fastdeploy_vl.core.dtypes import BFLOAT16, FLOAT16
from fastdeploy_vl.engine import memory, pipeline
from fastdeploy_vl.engine.options import EngineOptions
from fastdeploy_vl.engine.runner import Runner
from fastdeploy_vl.layers.loading import weight_bytes
from fastdeploy_vl.layers.placement import Placement
from fastdeploy_vl.models.embedded import EmbeddedModel
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.ops import native
from fastdeploy_vl.ops.recording import Recording
from tests.adapting import random_adapter
from tests.models.test_golden import check_together, load
from tests.support import (
    IMAGES,
    ask,
    assert_recorded,
    cases_of,
    chat_cases,
    checkpoint_of,
    copy_checkpoint,
    edit_json,
    greedy,
)
from tests.tying import tied_checkpoint

# Between them: experts, MLA, three-axis positions, and a stage in the middle.
STAGES = {"deepseek-vl2-mha": 3, "deepseek-vl2-mla": 2, "paddleocr-vl": 2}
GB = 10**9


def short_cases(fixture):
    """A text, and the shortest prompt with an image that fills a block."""
    cases = chat_cases(fixture)
    return cases["text"], cases["tiny" if fixture.startswith("deepseek") else "portrait"]


@pytest.mark.parametrize("fixture", STAGES)
def test_stages_match_the_recordings_alone_and_from_the_prefix_cache(fixture):
    _, case = short_cases(fixture)
    with load(fixture, pipeline_parallel_size=STAGES[fixture]) as predictor:
        first, second = (predictor.chat(case["messages"], greedy(case)) for _ in range(2))
    assert_recorded(first, case)
    assert_recorded(second, case)
    assert second.num_cached_tokens > 0


@pytest.mark.parametrize("fixture", STAGES)
def test_stages_match_the_recordings_batched_and_chunked(fixture):
    with load(fixture, pipeline_parallel_size=STAGES[fixture], max_num_batched_tokens=37) as predictor:
        check_together(predictor, short_cases(fixture))


@pytest.mark.parametrize("planning_ahead", [False, True])
def test_stages_match_the_recordings_when_preempted(monkeypatch, planning_ahead):
    if planning_ahead:
        monkeypatch.setattr(Runner, "leaves_host_free", property(lambda runner: runner._replay is not None))
    case = cases_of("smolvlm")["strip"]  # It has 51 tokens, so each reply grows into a second block.
    block_bytes = 2 * 2 * 2 * 64 * 64 * 4
    with load("smolvlm", pipeline_parallel_size=2, kv_cache_bytes=3 * block_bytes) as predictor:
        check_together(predictor, [case] * 6)
        usage = predictor.engine.usage()
    assert usage.blocks == 3
    assert usage.preemptions > 0


def replies_of(checkpoint, stages, lora=None, **options):
    """In the default types, with and without logprobs, since a plain greedy step has a head of its own."""
    chat = ask("What is it?", IMAGES / "tiny.png")
    params = [SamplingParams(max_tokens=6, ignore_eos=True, logprobs=count) for count in (None, 3)]
    with Predictor(checkpoint, device="cpu", pipeline_parallel_size=stages, **options) as predictor:
        replies = [predictor.chat(chat, own, lora=lora) for own in params]
    return [(reply.token_ids, reply.logprobs) for reply in replies]


@pytest.mark.parametrize("quantization", [None, "wint4"])
def test_stages_change_no_bit_with_a_tied_head(tmp_path, quantization):
    checkpoint = tied_checkpoint(tmp_path)
    expected = replies_of(checkpoint, 1, quantization=quantization)
    assert replies_of(checkpoint, 2, quantization=quantization) == expected


def test_stages_change_no_bit_with_an_adapter_of_every_layer(tmp_path):
    checkpoint, adapters = checkpoint_of("dots-ocr"), {"tuned": random_adapter("dots-ocr", tmp_path / "it")}
    staged = replies_of(checkpoint, 2, "tuned", lora_modules=adapters)
    assert staged == replies_of(checkpoint, 1, "tuned", lora_modules=adapters)
    assert staged != replies_of(checkpoint, 2)


@pytest.mark.parametrize("stages", [1, 3])
def test_a_decode_step_is_one_native_call_for_each_stage(monkeypatch, stages):
    if native.library() is None:
        pytest.skip("only the kernels are replayed")
    replay, call, calls = Recording.replay, native.call, []
    monkeypatch.setattr(Recording, "replay", lambda recording: calls.append("replay") or replay(recording))
    monkeypatch.setattr(native, "call", lambda name, *rest: calls.append(name) or call(name, *rest))
    with load("deepseek-vl2-mha", pipeline_parallel_size=stages) as predictor:
        predictor.chat(ask("Hi"), SamplingParams(max_tokens=7, ignore_eos=True))
    # The prompt gives the first token, and the step that is recorded gives the second.
    assert calls[calls.index("replay") :] == ["replay"] * 5 * stages


@pytest.mark.parametrize(
    ("command", "flag"), [("chat", "-pp"), ("parse", "--pipeline-parallel-size"), ("batch", "-pp")]
)
def test_commands_pass_the_flag_on_and_more_stages_than_layers_are_refused(tmp_path, command, flag):
    (requests := tmp_path / "in.jsonl").write_text('{"custom_id": "a", "body": {}}\n')
    arguments = {
        "chat": ["Hi"],
        "parse": [IMAGES / "tiny.png", "-o", tmp_path / "out"],
        "batch": [requests, "-o", tmp_path / "out.jsonl"],
    }
    words = [command, checkpoint_of("paddleocr-vl"), *arguments[command], flag, 3]
    with pytest.raises(InputError, match=r"pipeline_parallel_size is 3, .* this decoder has 2"):
        CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


@pytest.mark.parametrize("size", [0, -1, 1.5, True, "2", None])
def test_a_bad_size_is_refused_by_name(size):
    with pytest.raises(InputError, match="pipeline_parallel_size"):
        EngineOptions(pipeline_parallel_size=size)


def test_without_a_gpu_the_default_device_warns_that_nothing_is_gained(monkeypatch, caplog):
    monkeypatch.setattr(native, "gpus", list)
    placements = pipeline.choose_placements(EngineOptions(pipeline_parallel_size=2), 2, {})
    assert [placement.device for placement in placements] == ["cpu", "cpu"]
    assert "gain no memory" in caplog.text
    with pytest.raises(InputError, match="no GPU"):
        pipeline.choose_placements(EngineOptions(pipeline_parallel_size=2, device="gpu"), 2, {})


@pytest.fixture
def three_gpus(monkeypatch):
    """The last one has no bfloat16."""
    types = {"gpu:0": BFLOAT16, "gpu:1": BFLOAT16, "gpu:2": FLOAT16}
    monkeypatch.setattr(native, "gpus", lambda: list(types))
    monkeypatch.setattr(pipeline, "choose_placement", lambda gpu, *_: Placement(gpu, types[gpu], types[gpu]))


@pytest.mark.parametrize(
    ("device", "gpus", "dtype"),
    [("auto", [0, 1], BFLOAT16), ("gpu", [0, 1], BFLOAT16), ("gpu:1", [1, 2], FLOAT16)],
)
def test_stages_take_consecutive_gpus_and_a_type_that_all_have(three_gpus, device, gpus, dtype):
    placements = pipeline.choose_placements(EngineOptions(device=device, pipeline_parallel_size=2), 9, {})
    assert placements == [Placement(f"gpu:{index}", dtype, dtype) for index in gpus]


@pytest.mark.parametrize(
    ("device", "size", "wanted"), [("auto", 4, "gpu:0 to gpu:3"), ("gpu:2", 2, "2 to gpu:3")]
)
def test_more_stages_than_gpus_are_refused(three_gpus, device, size, wanted):
    with pytest.raises(InputError, match=f"{wanted}, but Paddle finds only gpu:0, gpu:1, gpu:2"):
        pipeline.choose_placements(EngineOptions(device=device, pipeline_parallel_size=size), 9, {})


def test_the_split_is_the_best_of_all_splits():
    draw = random.Random(0)
    for _ in range(100):
        layers = draw.randint(1, 8)
        stages = draw.randint(1, layers)
        sizes = [draw.randint(1, 9) for _ in range(layers)]
        free = [draw.randint(0, 40) for _ in range(stages)]

        def room(stage, run, sizes=sizes, free=free):
            return free[stage] - sum(sizes[index] for index in run)

        def least_room(runs, room=room):
            return min(itertools.starmap(room, enumerate(runs)))

        splits = [
            list(itertools.starmap(range, itertools.pairwise([0, *cuts, layers])))
            for cuts in itertools.combinations(range(1, layers), stages - 1)
        ]
        found = pipeline.split_layers(layers, stages, room)
        assert found in splits
        assert least_room(found) == max(map(least_room, splits))


@pytest.fixture(scope="module")
def large_family(tmp_path_factory):
    """It has 24 layers of 0.4 GB each, and no weights to go with them."""
    folder = copy_checkpoint("smolvlm", tmp_path_factory.mktemp("large"))
    sizes = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 24}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
    edit_json(folder / "config.json", lambda config: config["text_config"].update(sizes))
    return open_family(folder)


def planned(monkeypatch, family, free):
    """The model and its memory plan, on GPUs with these free bytes."""
    for module in (memory, pipeline):
        monkeypatch.setattr(module, "available_memory", lambda gpu, _share: free[int(gpu[-1])])
    placements = [Placement(f"gpu:{index}", BFLOAT16, BFLOAT16) for index in range(len(free))]
    options, image_options = EngineOptions(max_model_len=2048), family.processor().options
    stages = pipeline.plan_stages(EmbeddedModel(family, placements[0]), placements, options, image_options)
    model = EmbeddedModel(family, placements[0], stages=stages)
    return model, memory.plan_memory(model, options, image_options)


@pytest.mark.parametrize("free", [[8 * GB, 8 * GB], [4 * GB, 12 * GB], [12 * GB, 2 * GB, 4 * GB]], ids=str)
def test_layers_follow_the_free_memory_and_every_gpu_holds_its_share(monkeypatch, large_family, free):
    model, plan = planned(monkeypatch, large_family, free)
    layer_cache = plan.blocks * 2 * 64 * 4096 * BFLOAT16.itemsize
    for stage, own_free in zip(model.stages, free, strict=True):
        weights = sum(
            parameter.weight_loader.nbytes
            for parameter in model.parameters()
            if parameter.weight_loader.device == stage.placement.device
        )
        assert weights == sum(map(weight_bytes, model.parts_of(stage)))
        assert weights + len(stage.layers) * layer_cache < own_free
        assert len(stage.layers) == pytest.approx(24 * own_free / sum(free), abs=2)


def test_the_stage_with_least_room_sets_the_number_of_blocks(monkeypatch, large_family):
    free = [8 * GB, 8 * GB]
    model, plan = planned(monkeypatch, large_family, free)
    options, image_options = EngineOptions(max_model_len=2048), large_family.processor().options

    def blocks_with(first, second):
        free[:] = first, second
        return memory.plan_memory(model, options, image_options).blocks

    assert blocks_with(7 * GB, 80 * GB) == blocks_with(7 * GB, 8 * GB) < plan.blocks
    assert blocks_with(80 * GB, 7 * GB) == blocks_with(8 * GB, 7 * GB) < plan.blocks


@pytest.mark.parametrize(
    ("free", "message"),
    [
        ([8 * GB], "on the GPU:0: .* pipeline_parallel_size above 1"),
        (
            [4 * GB, 4 * GB],
            r"on the GPU:\d, which gets 1\d of the 24 layers: .* pipeline_parallel_size above 2",
        ),
    ],
)
def test_a_model_that_does_not_fit_is_told_of_the_option(monkeypatch, large_family, free, message):
    with pytest.raises(FastDeployVLError, match=message):
        planned(monkeypatch, large_family, free)
