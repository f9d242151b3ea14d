"""How the plugin fits into FastDeploy: its other models, errors, settings and offline API."""

import json
import os
import subprocess
import sys

import paddle
import pytest
import yaml
from fastdeploy.entrypoints.chat_utils import MultimodalPartParser, parse_chat_messages
from fastdeploy.entrypoints.openai.utils import make_arg_parser
from fastdeploy.input.paddleocr_vl_processor.process import DataProcessor
from fastdeploy.input.preprocess import InputPreprocessor
from fastdeploy.input.text_processor import TextProcessor
from fastdeploy.utils import FlexibleArgumentParser
from fastdeploy.worker.gpu_model_runner import GPUModelRunner
from fastdeploy.worker.gpu_worker import GpuWorker

from fastdeploy_vl.errors import InputError
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin import entry
from fastdeploy_vl.plugin.folder import prepare_folder
from tests.in_fastdeploy.harness import Engine, assert_recorded, configure, ready_signal
from tests.in_fastdeploy.messages import data_url, inlined
from tests.in_fastdeploy.sandbox import ROOT
from tests.support import IMAGES, chat_cases, checkpoint_of, copy_checkpoint, edit_json

OFFLINE = """
import json, os, sys
import psutil
from fastdeploy import LLM, SamplingParams

if __name__ == "__main__":
    try:
        llm = LLM(
            sys.argv[1], max_model_len=2048, max_num_seqs=4, num_gpu_blocks_override=64,
            graph_optimization_config={"use_cudagraph": False},
        )
        (output,) = llm.chat(json.load(sys.stdin), SamplingParams(temperature=0, max_tokens=17))
        with open("tokens.json", "w") as file:
            json.dump(output.outputs.token_ids, file)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    for child in psutil.Process().children(recursive=True):
        child.kill()
    os._exit(0)
"""


def test_llm_on_the_same_folder(tmp_path):
    case = chat_cases("deepseek-vl2-mha")["landscape"]
    folder = prepare_folder(open_family(checkpoint_of("deepseek-vl2-mha")), "float32")
    result = subprocess.run(
        [sys.executable, "-c", OFFLINE, folder],
        input=json.dumps(inlined(case)),
        cwd=tmp_path,
        env=os.environ | {"FD_LOG_DIR": str(tmp_path / "log")},
        capture_output=True,
        text=True,
    )
    assert (tmp_path / "tokens.json").exists(), result.stderr[-3000:]
    assert json.loads((tmp_path / "tokens.json").read_text())[:-1] == case["token_ids"]


@pytest.mark.parametrize("fixture", ["smolvlm", "dots-ocr", "deepseek-vl", "deepseek-vl2-mla"])
def test_the_profile_run_encodes_a_large_image(fixture):
    engine, rows = Engine(configure(checkpoint_of(fixture))), []
    encode = engine.model.image_encoder.encode

    def counted(*arguments):
        features = encode(*arguments)
        rows.extend(part.shape[0] for part in features)
        return features

    engine.model.image_encoder.encode = counted
    with paddle.no_grad():
        engine.runner.profile_run()
    engine.worker.initialize_cache(engine.config.cache_config.total_block_num)
    case = chat_cases(fixture)["landscape"]
    assert_recorded(engine.answer([case])[0], case)
    profiled, ordinary = rows
    assert profiled >= ordinary


def test_fastdeploys_own_models_are_left_alone(tmp_path):
    folder = copy_checkpoint("dots-ocr", tmp_path)  # whose decoder is Qwen2

    def make_qwen(config):
        config.update(architectures=["Qwen2ForCausalLM"], model_type="qwen2")
        del config["vision_config"]
        config.pop("auto_map", None)

    edit_json(folder / "config.json", make_qwen)
    config = configure(checkpoint_of("dots-ocr"), model=folder)
    assert type(InputPreprocessor(config.model_config).create_processor()) is TextProcessor
    signal, worker = ready_signal(config), GpuWorker(config, 0, 0)
    try:
        worker.init_device()
    finally:
        paddle.set_default_dtype("float32")
        signal.clear()
    assert type(worker.model_runner) is GPUModelRunner


def test_a_processor_error_is_shown():
    preprocessor = InputPreprocessor(
        configure(checkpoint_of("smolvlm")).model_config, mm_processor_kwargs={"no_such_option": 1}
    )
    with pytest.raises(SystemExit, match="no_such_option"):
        preprocessor.create_processor()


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


def test_paddleocr_vl_is_fastdeploys_own_under_our_rule_for_urls(monkeypatch):
    replaced = {
        MultimodalPartParser: ["load_from_url", "parse_video"],
        DataProcessor: ["_load_and_process_video"],
    }
    for owner, names in replaced.items():
        for name in names:
            monkeypatch.setattr(owner, name, getattr(owner, name))  # to have it put back
    create, picture = entry.input_processor(), IMAGES / "tiny.png"
    assert parse_chat_messages(showing(picture.as_uri()))
    with pytest.raises(LookupError):  # on which FastDeploy builds its own processor
        create(str(checkpoint_of("paddleocr-vl")))
    assert parse_chat_messages(showing(data_url(picture.read_bytes())))[0]["content"][0]["data"].size
    with pytest.raises(InputError, match="opens no files"):
        parse_chat_messages(showing(picture.as_uri()))


def showing(url):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]
