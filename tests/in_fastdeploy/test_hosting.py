"""How the plugin fits into FastDeploy: its other models, errors, settings and offline API."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import fastdeploy
import pytest
import yaml
from fastdeploy.entrypoints.openai.utils import make_arg_parser
from fastdeploy.input.preprocess import InputPreprocessor
from fastdeploy.utils import FlexibleArgumentParser
from fastdeploy.worker.gpu_model_runner import GPUModelRunner
from fastdeploy.worker.gpu_worker import GpuWorker
from packaging.requirements import Requirement

from fastdeploy_vl.core.errors import CheckpointError, InputError
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.models.flat_config import QUERY_RATIOS
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin import choice
from fastdeploy_vl.plugin.folder import prepare_folder
from fastdeploy_vl.plugin.launch.command import plan_launch
from fastdeploy_vl.plugin.worker.model_setup import set_up
from tests.in_fastdeploy.harness import Engine, configure, ready_signal
from tests.in_fastdeploy.messages import inlined
from tests.in_fastdeploy.sandbox import ROOT
from tests.in_fastdeploy.shim import attention, experts, source
from tests.support import chat_cases, checkpoint_of, copy_checkpoint, edit_json

OFFLINE = """
import json, os, sys
import psutil
from fastdeploy import LLM, SamplingParams

if __name__ == "__main__":
    try:
        llm = LLM(sys.argv[1], max_model_len=2048)
        chats, params = json.load(sys.stdin), SamplingParams(max_tokens=16)
        outputs = [output.outputs for output in llm.chat(chats, params)]
        streamed = [step[0].outputs for step in llm.chat(chats[:1], params, stream=True) if step[0]]
        replies = [[output.token_ids, output.text] for output in outputs]
        ids = [token for each in streamed for token in each.token_ids]
        replies.append([ids, "".join(each.text for each in streamed)])
        with open("tokens.json", "w") as file:
            json.dump(replies, file)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    for child in psutil.Process().children(recursive=True):
        child.kill()
    os._exit(0)
"""


@pytest.mark.slow
def test_llm_on_the_same_folder(tmp_path):
    cases = [chat_cases("deepseek-vl2-mha")[name] for name in ("landscape", "text")]
    family = open_family(checkpoint_of("deepseek-vl2-mha"))
    folder, processor = prepare_folder(family), family.processor()
    variables = plan_launch(str(folder), [], ImageAccess()).variables
    result = subprocess.run(
        [sys.executable, "-c", OFFLINE, folder],
        input=json.dumps(list(map(inlined, cases))),
        cwd=tmp_path,
        env=os.environ | variables | {"FD_LOG_DIR": str(tmp_path / "log")},
        capture_output=True,
        text=True,
    )
    assert (tmp_path / "tokens.json").exists(), result.stderr[-3000:]
    replies = json.loads((tmp_path / "tokens.json").read_text())
    for (ids, text), case in zip(replies, [*cases, cases[0]], strict=True):
        assert ids == case["token_ids"]
        assert text == processor.tokenizer.decode(
            [each for each in ids if each not in processor.hidden_ids(None)]
        )


def test_fastdeploys_own_models_are_left_alone(tmp_path):
    folder = copy_checkpoint("dots-ocr", tmp_path)  # whose decoder is Qwen2

    def make_qwen(config):
        config.update(architectures=["Qwen2ForCausalLM"], model_type="qwen2")
        del config["vision_config"]
        config.pop("auto_map", None)

    edit_json(folder / "config.json", make_qwen)
    config = configure(checkpoint_of("dots-ocr"), model=folder)
    assert InputPreprocessor(config.model_config).create_processor().__module__.startswith("fastdeploy.input")
    signal, worker = ready_signal(config), GpuWorker(config, 0, 0)
    try:
        worker.init_device()
    finally:
        signal.clear()
    assert type(worker.model_runner) is GPUModelRunner


def test_a_processor_error_is_shown():
    preprocessor = InputPreprocessor(
        configure(checkpoint_of("smolvlm")).model_config, mm_processor_kwargs={"no_such_option": 1}
    )
    with pytest.raises(SystemExit, match="no_such_option"):
        preprocessor.create_processor().get_mm_max_tokens_per_item(1)


def test_a_runner_error_is_shown(monkeypatch):
    config = configure(checkpoint_of("deepseek-vl2-mla"))
    monkeypatch.setenv("FD_ATTENTION_BACKEND", "APPEND_ATTN")
    with pytest.raises(InputError, match="FD_ATTENTION_BACKEND=MLA_ATTN"):
        Engine(config)


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_shipped_config_is_accepted(path):
    """The parser drops unknown keys without a word."""
    parser, settings = make_arg_parser(FlexibleArgumentParser()), yaml.safe_load(path.read_text())
    assert settings.keys() <= vars(parser.parse_args([])).keys()
    parsed = vars(parser.parse_args(["--config", str(path)]))
    assert {key: parsed[key] for key in settings} == settings


@pytest.mark.parametrize(
    ("change", "message"),
    [({"num_hidden_layers": 3}, "lacks model.layers.2"), ({"use_bias": True}, "nor biases")],
    ids=["missing weights", "biases"],
)
def test_paddleocr_vl_is_not_run_on_weights_that_were_never_loaded(change, message, tmp_path):
    folder = copy_checkpoint("paddleocr-vl", tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(change))
    with pytest.raises(CheckpointError, match=message):
        Engine(configure(folder))


def test_logprobs_that_the_default_queue_would_drop_are_refused(monkeypatch):
    config = configure(checkpoint_of("smolvlm"))
    monkeypatch.setenv("FD_USE_GET_SAVE_OUTPUT_V1", "0")
    if int(Path("/proc/sys/kernel/msgmax").read_text()) > 8192:
        pytest.skip("this system's limit on messages has been raised")
    with pytest.raises(InputError, match="FD_USE_GET_SAVE_OUTPUT_V1=1"):
        Engine(config)


def test_early_stopping_is_refused():
    config = configure(checkpoint_of("smolvlm"), early_stop_config='{"enable_early_stop": true}')
    with pytest.raises(InputError, match="early stopping"):
        set_up(config)


def test_a_token_queue_that_two_servers_could_share_is_refused(monkeypatch):
    config = configure(checkpoint_of("smolvlm"), enable_logprob=False)
    monkeypatch.setenv("FD_USE_GET_SAVE_OUTPUT_V1", "0")
    if "custom_ftok" in source.text_of("save_with_output_msg.cc"):
        assert set_up(config).decoder
    else:
        with pytest.raises(InputError, match="needs FD_USE_GET_SAVE_OUTPUT_V1=1"):
            set_up(config)


def test_the_limits_that_we_assume_are_this_releases():
    assert sorted(QUERY_RATIOS) == sorted(attention.QUERY_RATIOS)
    assert sorted(choice._HEAD_SIZES) == sorted(attention.HEAD_SIZES)
    assert sorted(choice._EXPERTS_PER_RANK) == sorted(experts.EXPERTS_PER_RANK)
    assert set(choice._LATENT_HEADS) <= set(attention.LATENT_HEADS)


def test_we_install_beside_fastdeploys_pins():
    """This environment satisfies both sides, for every package that both name."""
    folder = Path(fastdeploy.__file__).resolve().parents[1]
    lines = [
        line
        for name in ("requirements.txt", "requirements_guided_decoding.txt")
        for line in (folder / name).read_text().splitlines()
    ]
    ours = [wanted for wanted in map(Requirement, metadata.requires("fastdeploy-vl")) if not wanted.marker]
    theirs = [
        wanted for wanted in map(Requirement, filter(None, lines)) if wanted.name in {o.name for o in ours}
    ]
    assert "llguidance" in {wanted.name for wanted in theirs}
    for wanted in ours + theirs:
        assert metadata.version(wanted.name) in wanted.specifier, wanted


def test_schemas_hold_under_fastdeploys_pin_of_llguidance():
    command = [sys.executable, "-m", "pytest", "--quiet", "tests/engine/test_grammar.py"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-3000:]
