import contextlib
import json
import shutil
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from tests.support import IMAGES, ask, checkpoint_of
from tools.benchmark import chart, costs, launch, turns, worker
from tools.benchmark.__main__ import COMMANDS, main
from tools.benchmark.engines import vllm_shapes
from tools.benchmark.engines.ours import Adapter
from tools.benchmark.job import OURS, Job, Point, Served
from tools.benchmark.report import report
from tools.benchmark.workload import Workload
from tools.shapes import SHAPES

SMOLVLM = str(checkpoint_of("smolvlm"))
WHOLE = {"do_image_splitting": False}
JOB = Job(OURS, "/env/bin/python", SMOLVLM, "auto", 1, 2, 1, 2, 0, str(IMAGES / "tiny.png"), 560, 512, WHOLE)


def test_every_axis_does_the_work_it_names():
    job = replace(JOB, scaling={"context": [40], "tiles": [3], "requests": [3]})
    engine = Adapter(job)
    (result,) = turns.measure([worker.Session(engine, job, 0)], job)
    engine.close()
    context, tiles, requests = result["scaling"]
    assert (context["prompt_tokens"], context["tower_gflop"]) == (40, 0)
    assert tiles["tower_gflop"] == pytest.approx(3 * result["tower_gflop"])
    assert tiles["prompt_tokens"] > requests["prompt_tokens"] == result["prompt_tokens"]
    assert "tiles 3" in report([{"engine": OURS, "dtype": "auto", **result}])


def test_no_two_requests_share_an_input_but_every_engine_gets_the_same():
    point = Point(requests=4, images=2, prompt_tokens=16)
    workload = Workload(JOB)
    requests = workload.requests(point) + workload.requests(point)
    assert len({png for request in requests for png in request.images}) == 16
    assert len({tuple(request.token_ids) for request in requests}) == 8
    assert Workload(JOB).requests(point) == requests[:4]


@pytest.mark.parametrize("served", [Served(16, 1, 1, 2), Served(3, 2, 1, 2)])
def test_an_engine_that_does_less_work_is_refused(served):
    class Lazy:
        def serve(self, _requests, _tokens):
            return [served]

    with pytest.raises(SystemExit, match="tokens"):
        worker.Session(Lazy(), JOB, 0).sample({"images": 0, "prompt_tokens": 16}, 2)


def test_engines_take_turns_and_outlast_one_that_fails(monkeypatch):
    monkeypatch.setattr(turns, "_SETTLE_S", 0)
    order = []

    class Counting:
        def __init__(self, name):
            self.name = name

        def call(self, method, *_arguments):
            if method != "sample":
                return {}
            order.append(self.name)
            return dict.fromkeys(["prompt_tokens", "total_s", "ttft_s", "decode_tok_s"], len(order))

    job = replace(JOB, repeats=3, requests=1)
    with contextlib.ExitStack() as stack:
        missing = launch.Process(replace(job, engine="no such engine", program=sys.executable), stack)
        first, failed, last = turns.measure([Counting("a"), missing, Counting("b")], job)
    assert "".join(order) == "abababab"
    assert (first["samples"]["ttft_s"], first["ttft_s"], last["ttft_s"]) == ([3, 5, 7], 5, 6)
    assert "no such engine" in failed["error"]


def test_the_towers_flop_match_its_dimensions():
    patches, width, inner, layers = 64, 128, 160, 2
    block = patches * (4 * width * width + 2 * width * inner) + 2 * patches * patches * width
    products = patches * 16 * 16 * 3 * width + layers * block + patches * width * 128
    assert costs.tower_flop(SMOLVLM, ask("?", IMAGES / "tiny.png"), WHOLE) == 2 * products


def test_only_the_chosen_experts_count():
    folder = checkpoint_of("deepseek-vl2-mha")
    config = json.loads((folder / "config.json").read_text())["language_config"]
    hidden, layers, dense = (
        config["hidden_size"],
        config["num_hidden_layers"],
        config["first_k_dense_replace"],
    )
    experts = config["num_experts_per_tok"] + config["n_shared_experts"]
    mixture = 3 * experts * config["moe_intermediate_size"] + config["n_routed_experts"]
    columns = 4 * hidden * layers + 3 * config["intermediate_size"] * dense + mixture * (layers - dense)
    cost = costs.DecoderCost.of(str(folder), "float32")
    assert cost.token_flop == pytest.approx(2 * hidden * columns)
    assert cost.cache_bytes == layers * 2 * hidden * 4


def test_vllm_stays_on_loopback_and_sends_nothing(monkeypatch):
    monkeypatch.setenv("VLLM_HOST_IP", "")
    variables = launch.environment(replace(JOB, engine="vllm"))
    assert (variables["VLLM_HOST_IP"], variables["VLLM_NO_USAGE_STATS"]) == ("127.0.0.1", "1")


def test_the_chart_takes_the_best_peer_for_each_figure_and_shows_losses():
    results = [
        {"engine": OURS, "dtype": "auto", "model": "a<b", "ttft_s": 1, "decode_tok_s": 10, "load_s": 1},
        {"engine": "vllm", "dtype": "float32", "ttft_s": 2, "decode_tok_s": 5},
        {"engine": "llama.cpp", "dtype": "f16", "ttft_s": 3, "decode_tok_s": 20},
        {"engine": "transformers", "dtype": "float32", "error": "no"},
    ]
    groups = chart.bars(results)
    assert groups["a<b"] == [
        chart.Bar("First token", 2, "1 vs 2 s, vllm float32"),
        chart.Bar("Decode", 0.5, "10 vs 20 tok/s, llama.cpp f16"),
    ]
    _, win, loss = ElementTree.fromstring(chart.draw(list(groups.items()))).findall("{*}rect")
    assert float(loss.get("x")) + float(loss.get("width")) == pytest.approx(float(win.get("x")))


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_is_listed_and_has_its_own_help(name, capsys):
    for arguments, expected in ((["--help"], f"\n  {name} "), ([name, "--help"], f"tools.benchmark {name} ")):
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
        assert expected in capsys.readouterr().out


def test_only_a_shape_can_be_cut(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([SMOLVLM, "--layers", "1"])
    assert "--layers needs a shape" in capsys.readouterr().err


def test_a_cut_keeps_the_towers_that_vllm_cannot_cut():
    dots = SHAPES["dots-ocr"].with_layers(30).config
    assert (dots["num_hidden_layers"], dots["vision_config"]["num_hidden_layers"]) == (28, 30)
    assert SHAPES["dots-ocr"].config["vision_config"]["num_hidden_layers"] == 42
    for name in ("deepseek-vl2-tiny", "deepseek-ocr"):
        cut = SHAPES[name].with_layers(2).config
        assert cut["language_config"]["num_hidden_layers"] == 2
        assert cut["vision_config"] == SHAPES[name].config["vision_config"]


def test_vllm_finds_the_same_shape_in_the_same_folder(tmp_path):
    def folder_for(run, layers):
        checkpoint = shutil.copytree(checkpoint_of("dots-ocr"), tmp_path / run, copy_function=shutil.copyfile)
        (checkpoint / "config.json").write_text(json.dumps(SHAPES["dots-ocr"].with_layers(layers).config))
        return vllm_shapes.write_folder(checkpoint, tmp_path / "cache")

    first = folder_for("first", 2)
    assert folder_for("again", 2) == first
    assert folder_for("deeper", 3) != first
    assert json.loads((first / "config.json").read_text())["num_hidden_layers"] == 2
