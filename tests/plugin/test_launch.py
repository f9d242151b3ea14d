import json
import os
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import yaml

from fastdeploy_vl import InputError
from fastdeploy_vl.checkpoint.source import Checkpoint
from fastdeploy_vl.cli import serve
from fastdeploy_vl.cli.main import app
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.models.registry import family_of
from fastdeploy_vl.plugin.installation import SERVER
from fastdeploy_vl.plugin.launch import command as launch
from fastdeploy_vl.plugin.launch.command import plan_launch
from fastdeploy_vl.plugin.launch.settings import CONFIG_NAMES, configs_folder, shipped_config
from fastdeploy_vl.plugin.releases import RELEASES
from fastdeploy_vl.protocol.limits import ServerLimits
from tests.plugin.offered import shape_of
from tests.support import checkpoint_of, copy_checkpoint, edit_json

MLA, MHA = (str(checkpoint_of(f"deepseek-vl2-{kind}")) for kind in ("mla", "mha"))


def plan(model, *flags, dtype="auto"):
    """The flags by name, each of which must be given once, and the variables."""
    planned = plan_launch(str(model), flags, ImageAccess(), dtype)
    assert planned.command[:3] == [sys.executable, "-m", SERVER]
    words = [part for word in planned.command[3:] for part in word.split("=")]
    named = dict(zip(words[::2], words[1::2], strict=True))
    assert 2 * len(named) == len(words)
    return named, planned.variables


def run(*arguments):
    app(["serve", *map(str, arguments)], standalone_mode=False)


def with_real_sizes(fixture, name, folder, **changes):
    """A checkpoint in a folder of no telling name. Planning reads no weights, so the fixture's will do."""
    folder = copy_checkpoint(fixture, folder)
    (folder / "config.json").write_text(json.dumps(shape_of(name).config | changes))
    return folder


@pytest.fixture
def published(tmp_path):
    return with_real_sizes("deepseek-vl2-mha", "deepseek-vl2-tiny", tmp_path)


def test_defaults(cache, monkeypatch):
    monkeypatch.delenv("FD_PLUGINS", raising=False)
    flags, variables = plan(MHA)
    assert Path(flags.pop("--model")).parent == cache
    assert flags == {"--host": "127.0.0.1", "--served-model-name": MHA, "--max-model-len": "4096"}
    assert variables == {
        "FD_PLUGINS": "fastdeploy_vl",
        "DO_NOT_TRACK": "1",
        "FD_USE_GET_SAVE_OUTPUT_V1": "1",
        "FASTDEPLOY_VL_MEDIA_PATH": "",
        "FASTDEPLOY_VL_MEDIA_DOMAINS": "",
        "FASTDEPLOY_VL_ALLOWED_HOSTS": "",
    }
    assert plan(MLA)[1] == variables | {"FD_ATTENTION_BACKEND": "MLA_ATTN"}


@pytest.mark.parametrize("named", ["other", "other,", "other,fastdeploy_vl"])
def test_other_plugins_stay(named, monkeypatch):
    monkeypatch.setenv("FD_PLUGINS", named)
    assert plan(MHA)[1]["FD_PLUGINS"] == "other,fastdeploy_vl"


@pytest.mark.parametrize(("context", "length"), [(2000, "1984"), (131072, "32768")])
def test_the_default_length_is_whole_blocks_within_the_context(context, length, tmp_path):
    folder = copy_checkpoint("dots-ocr", tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(max_position_embeddings=context))
    assert plan(folder)[0]["--max-model-len"] == length


def test_a_published_model_gets_its_yaml(published):
    flags, _ = plan(published)
    assert Path(flags["--config"]).name == "deepseek-vl2-tiny.yaml"
    assert "--max-model-len" not in flags
    assert plan(published, "--max-model-len=128")[0]["--max-model-len"] == "128"


def test_defaults_do_not_override_the_users_yaml(published, tmp_path):
    (config := tmp_path / "own.yaml").write_text("host: localhost\nserved_model_name: own\n")
    flags, _ = plan(published, "--config", str(config))
    assert set(flags) == {"--model", "--config", "--max-model-len"}
    assert flags["--config"] == str(config)


@pytest.mark.parametrize("name", CONFIG_NAMES.values())
def test_the_yaml_follows_from_the_family_and_the_sizes(name, tmp_path):
    assert shipped_config(family_of(Checkpoint(tmp_path, shape_of(name).config, {}))).stem == name


def test_a_shorter_context_than_the_yamls_wins(tmp_path):
    flags, _ = plan(with_real_sizes("dots-ocr", "dots.ocr", tmp_path, max_position_embeddings=8192))
    assert (Path(flags["--config"]).stem, flags["--max-model-len"]) == ("dots.ocr", "8192")


def test_there_is_a_yaml_for_each_published_model_and_no_other():
    paths = {configs_folder() / f"{name}.yaml" for name in CONFIG_NAMES.values()}
    assert paths == set((Path(__file__).parents[2] / "configs").iterdir())
    for path in paths:
        settings = yaml.safe_load(path.read_text())
        # FastDeploy drops a key that it does not know without a word.
        assert set(settings) <= {
            "max_model_len",
            "max_num_seqs",
            "max_num_batched_tokens",
            "gpu_memory_utilization",
        }
        assert settings["max_model_len"] % 64 == 0


def test_paddleocr_vl_is_served_from_its_checkpoint():
    flags, variables = plan(checkpoint_of("paddleocr-vl"))
    assert flags["--model"] == str(checkpoint_of("paddleocr-vl"))
    assert "fastdeploy_vl" in variables["FD_PLUGINS"]  # for the rule on URLs


def test_a_prepared_folder_keeps_its_dtype():
    folder = plan(MHA, dtype="float16")[0]["--model"]
    assert json.loads(Path(folder, "config.json").read_text())["dtype"] == "float16"
    assert plan(folder)[0]["--model"] == folder


def test_control_routes_are_opened_by_the_flag_alone(capsys, monkeypatch):
    monkeypatch.setenv("FASTDEPLOY_VL_CONTROL_ROUTES", "1")
    for flags, value in (([], ""), (["--enable-control-routes"], "1")):
        run(MHA, "--dry-run", *flags)
        assert f"FASTDEPLOY_VL_CONTROL_ROUTES={value}" in shlex.split(capsys.readouterr().out)


def test_limits_and_logprobs_reach_the_server_as_variables(capsys, monkeypatch):
    monkeypatch.setattr(launch, "expected_release", lambda: RELEASES["2.6"])
    assert "FD_USE_GET_SAVE_OUTPUT_V1" not in plan(MHA)[1]
    run(MHA, "--dry-run", "--max-images=3", "--max-image-pixels=70000", "--enable-logprob")
    variables = dict(word.split("=", 1) for word in shlex.split(capsys.readouterr().out) if "=" in word)
    assert variables["FD_USE_GET_SAVE_OUTPUT_V1"] == "1"
    with mock.patch.dict(os.environ, variables):
        assert ServerLimits.from_environment() == ServerLimits(max_images=3, max_image_pixels=70000)


def test_serve_runs_the_command_that_dry_run_prints(tmp_path, monkeypatch, capsys):
    passed = ["--no-enable-prefix-caching", "--graph-optimization-config", '{"use_cudagraph": false}']
    hosts = ["--allowed-media-domains", "b.test", "--allowed-media-domains=a.test"]
    (media := tmp_path / "it's here").mkdir()
    arguments = [MLA, *passed, "--port=8123", "--host=localhost", *hosts, "--allowed-local-media-path", media]
    monkeypatch.setitem(sys.modules, "fastdeploy", None)
    run(*arguments, "--dry-run")
    [line] = capsys.readouterr().out.splitlines()
    words = shlex.split(line)
    start = words.index(sys.executable)
    variables, command = dict(word.split("=", 1) for word in words[:start]), words[start:]
    assert command[-7:] == ["--host", "localhost", "--port", "8123", *passed]
    assert "127.0.0.1" not in command
    assert variables["FASTDEPLOY_VL_MEDIA_PATH"] == str(media)
    assert variables["FASTDEPLOY_VL_MEDIA_DOMAINS"] == "a.test,b.test"

    calls = []
    monkeypatch.setattr(serve, "check_fastdeploy", lambda: calls.append("checked"))
    monkeypatch.setattr(os, "execve", lambda *call: calls.append(call))
    run(*arguments, "--engine", "fastdeploy")
    assert calls == ["checked", (sys.executable, command, {**os.environ, **variables})]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tensor-parallel-size", "2", MHA], "MODEL must come before"),
        ([MHA, "--model", MLA], "without --model"),
        ([MHA, "--dtype", "int8"], "--dtype must be one of"),
        ([MHA, "--host", ""], "--host is empty"),
        ([MHA, "--config", "missing.yaml"], "cannot read --config"),
        ([MHA, "--config", os.devnull], "must hold lines"),
        ([MHA, "--allowed-local-media-path", "missing"], "is not a folder"),
        ([checkpoint_of("paddleocr-vl"), "--dtype", "float16"], "It works with --dtype bfloat16"),
        ([checkpoint_of("paddleocr-vl"), "--tensor-parallel-size=2"], "with --tensor-parallel-size 1"),
        ([MHA, "--dtype", "float32"], "compiled for float32. It works with --dtype bfloat16"),
        ([MHA, "--tensor-parallel-size=2", "--enable-expert-parallel"], "without --enable-expert-parallel"),
        ([MHA, "--tensor-parallel-size=two"], "must be whole numbers"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(InputError, match=message):
        run(*arguments, "--dry-run")
