import json
import logging
import os
import shlex

import pytest

from fastdeploy_vl import FastDeployVLError, InputError
from fastdeploy_vl.cli import serve
from fastdeploy_vl.cli.main import app
from fastdeploy_vl.plugin.launch import command as launch
from fastdeploy_vl.protocol.limits import ServerLimits
from fastdeploy_vl.server import run as run_module
from tests.prequantizing import CONFIGS


@pytest.fixture
def start(monkeypatch):
    """Runs `serve` up to where an engine would start; gives that engine and its arguments."""
    calls = []
    for name in (serve.API_KEY_VARIABLE, "FD_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(serve, "check_fastdeploy", lambda: None)
    monkeypatch.setattr(serve, "_has_gpu", lambda: True)
    monkeypatch.setattr(run_module, "serve", lambda *given, **named: calls.append(("embedded", given, named)))
    monkeypatch.setattr(
        launch, "plan_launch", lambda _, flags, *rest, **limits: launch.Launch({}, ["python", *flags])
    )
    monkeypatch.setattr(
        os, "execve", lambda _, words, variables: calls.append(("fastdeploy", words[1:], variables))
    )

    def run(line=""):
        app(["serve", "model", *shlex.split(line)], standalone_mode=False)
        return calls.pop() if calls else None

    return run


def absent():
    raise FastDeployVLError("FastDeploy is not installed: see the docs")


@pytest.mark.parametrize(
    ("installed", "gpu", "line", "engine", "reason"),
    [
        (True, True, "", "fastdeploy", "it and a GPU are present"),
        (True, False, "", "embedded", "there is no GPU"),
        (False, True, "", "embedded", "FastDeploy is not installed"),
        (True, True, "--num-threads 2", "embedded", "--num-threads was given"),
        (True, True, "--max-images 2", "fastdeploy", "it and a GPU are present"),
        (True, True, "--served-model-name a b", "embedded", "a second adapter or name was given"),
        (True, False, "--workers 2", "fastdeploy", "--workers was given"),
    ],
)
def test_auto_says_what_it_chose(start, monkeypatch, caplog, installed, gpu, line, engine, reason):
    monkeypatch.setattr(serve, "_has_gpu", lambda: gpu)
    if not installed:
        monkeypatch.setattr(serve, "check_fastdeploy", absent)
    with caplog.at_level(logging.INFO, "fastdeploy_vl"):
        assert start(line)[0] == engine
    assert caplog.messages == [f"Engine: {engine}, since {reason}"]


def test_shared_flags_reach_fastdeploy(start):
    line = "--port 0 --served-model-name=-m --quantization wint8 --max-model-len 64 "
    line += "--no-enable-prefix-caching --mm-processor-kwargs {} --max-concurrency 3 "
    line += "--api-key a --api-key b"
    assert start(line)[1] == line.split()


def test_flags_reach_the_embedded_engine(start, monkeypatch):
    monkeypatch.setenv(serve.API_KEY_VARIABLE, "secret")
    _, (_, _, limits, tuning, keys, hosts), address = start(
        '--engine embedded --port 0 --max-images 2 --allowed-hosts a.test --mm-processor-kwargs {\\"a\\":1}'
    )
    assert (limits, keys, address) == (
        ServerLimits(max_images=2),
        ["secret"],
        {"port": 0, "served_model_name": [], "origins": []},
    )
    assert (tuning, hosts) == ({"mm_processor_kwargs": {"a": 1}}, ["a.test"])


@pytest.mark.parametrize(
    ("theirs", "ours", "line", "keys"),
    [
        ("a", None, "", ["a"]),
        ("a,,b,", None, "", ["a", "b"]),
        ("", None, "", []),
        ("a", "own", "", ["own"]),
        ("a", "own", "--api-key given", ["given"]),
    ],
)
def test_the_embedded_engine_falls_back_on_fastdeploys_keys(start, monkeypatch, theirs, ours, line, keys):
    monkeypatch.setattr(serve, "_has_gpu", lambda: False)
    monkeypatch.setenv("FD_API_KEY", theirs)
    if ours:
        monkeypatch.setenv(serve.API_KEY_VARIABLE, ours)
    engine, (*_, found, _), _ = start(line)
    assert (engine, found) == ("embedded", keys)


def test_the_environments_key_stays_out_of_fastdeploys_command(start, monkeypatch, capsys):
    monkeypatch.setenv(serve.API_KEY_VARIABLE, "secret")
    _, flags, variables = start()
    assert (flags, variables["FD_API_KEY"]) == ([], "secret")
    assert "FD_API_KEY" not in start("--api-key other")[2]
    start("--dry-run")
    assert capsys.readouterr().out == 'FD_API_KEY="${FASTDEPLOY_VL_API_KEY:?}" python\n'


@pytest.mark.parametrize(
    ("line", "key", "message"),
    [
        ("--engine fastdeploy --device cpu", "k", "--device is for --engine embedded"),
        ("--engine embedded --workers 2", "k", "has no --workers"),
        ("--engine embedded --dry-run", "k", "has no --dry-run"),
        ("--served-model-name=", "k", "--served-model-name is empty"),
        ("--api-key=", "k", "--api-key is empty"),
        ("", " ", "--api-key is empty"),
        ("", "a,b", "has a comma"),
        ("--engine fastdeploy --lora-modules a=x b=y", "k", "takes one adapter"),
        ("--lora-modules a", "k", "NAME=PATH"),
        ("--lora-modules a=x a=y", "k", "two adapters named"),
        ("--engine embedded -tp 2", "k", "has no --tensor-parallel-size 2"),
        ("--engine embedded --chat-template mine.jinja", "k", "has no --chat-template"),
        ("--engine embedded --hf-overrides '{\"rope_theta\": 1}'", "k", "has no --hf-overrides"),
        ("--limit-mm-per-prompt many", "k", "takes a limit"),
    ],
)
def test_mistakes(start, monkeypatch, line, key, message):
    monkeypatch.setenv(serve.API_KEY_VARIABLE, key)
    with pytest.raises(InputError, match=message):
        start(line)


PUBLISHED_LINES = {
    "dots.ocr": "--tensor-parallel-size 1 --gpu-memory-utilization 0.95 "
    "--chat-template-content-format string --served-model-name model --trust-remote-code --async-scheduling",
    "PaddleOCR-VL": "--trust-remote-code --max-num-batched-tokens 16384 --no-enable-prefix-caching "
    "--mm-processor-cache-gb 0",
    "DeepSeek-OCR": "--logits_processors vllm.model_executor.models.deepseek_ocr:NGramPerReqLogitsProcessor "
    "--no-enable-prefix-caching --mm-processor-cache-gb 0",
    "granite-docling": "--max-num-seqs 512 --max-num-batched-tokens 8192 --enable-chunked-prefill "
    "--gpu-memory-utilization 0.9",
    "DeepSeek-VL2": """--hf_overrides '{"architectures": ["DeepseekVLV2ForCausalLM"]}' --dtype half """
    "--chat-template examples/template_deepseek_vl2.jinja --limit_mm_per_prompt image=2",
}


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        (
            "dots.ocr",
            "--served-model-name model --gpu-memory-utilization 0.95 --tensor-parallel-size 1",
            {"gpu_memory_utilization": 0.95},
        ),
        (
            "PaddleOCR-VL",
            "--max-num-batched-tokens 16384 --no-enable-prefix-caching",
            {"enable_prefix_caching": False},
        ),
        (
            "granite-docling",
            "--max-num-seqs 512 --max-num-batched-tokens 8192 --gpu-memory-utilization 0.9 "
            "--enable-chunked-prefill",
            {"max_num_seqs": 512},
        ),
        ("DeepSeek-OCR", "--no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("DeepSeek-VL2", """'--limit-mm-per-prompt={"image": 2}'""", {"dtype": "float16"}),
    ],
)
def test_the_authors_vllm_lines(start, name, theirs, ours):
    assert start(PUBLISHED_LINES[name])[1] == shlex.split(theirs)
    assert start(f"{PUBLISHED_LINES[name]} --engine embedded")[1][3].items() >= ours.items()


def test_vllms_lists_and_key(start, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    _, (_, _, limits, tuning, keys, _), named = start(
        """--lora-modules a=x '{"name": "b", "path": "y=z"}' --served-model-name m n --engine embedded """
        """--allowed-origins '["http://a.test"]' --limit-mm-per-prompt.image 3 --revision untied"""
    )
    assert (tuning["lora_modules"], tuning["revision"], limits.max_images) == (
        {"a": "x", "b": "y=z"},
        "untied",
        3,
    )
    assert (keys, named) == (["theirs"], {"served_model_name": ["m", "n"], "origins": ["http://a.test"]})


def test_vllms_sizes_and_idle_values(start):
    line = "--engine embedded --task generate --seed 0 --block-size 16 --max-model-len 8K "
    _, (_, _, limits, tuning, *_), _ = start(line + """--limit-mm-per-prompt '{"image": {"count": 3}}'""")
    assert (limits.max_images, tuning["max_model_len"]) == (3, 8192)


@pytest.mark.parametrize("engine", ["embedded", "fastdeploy"])
@pytest.mark.parametrize(
    ("stored", "line", "error"),
    [
        ("gptq", "-q gptq_marlin", None),
        ("nf4", "--quantization bitsandbytes --load-format bitsandbytes", None),
        ("gptq", "--quantization awq", "quantized with GPTQ, not awq"),
        (None, "--quantization bitsandbytes", "use --quantization wint8 or wint4"),
        (None, "--load-format bitsandbytes", "use --quantization wint8 or wint4"),
    ],
)
def test_vllm_s_flags_for_quantized_checkpoints(start, tmp_path, monkeypatch, engine, stored, line, error):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    config = {"model_type": "dots_ocr", "quantization_config": CONFIGS.get(stored)}
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    if error:
        with pytest.raises(InputError, match=error):
            start(f"--engine {engine} {line}")
        return
    started, arguments, _ = start(f"--engine {engine} {line}")
    assert started == engine
    assert "quantization" not in str(arguments)
    assert "load-format" not in str(arguments)
