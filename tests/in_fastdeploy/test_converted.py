"""FastDeploy, pointed straight at a folder that `convert` wrote."""

import pytest
from fastdeploy.input.preprocess import InputPreprocessor

from fastdeploy_vl import CheckpointError, convert
from fastdeploy_vl.plugin.worker.model_setup import set_up
from tests.in_fastdeploy.harness import Engine, assert_recorded, configure
from tests.support import chat_cases, checkpoint_of


def configured(fixture, folder, **options):
    convert(checkpoint_of(fixture), folder, **options)
    return configure(folder, model=folder)


@pytest.mark.parametrize("fixture", ["deepseek-vl2-mla", "smolvlm"])
def test_the_recorded_answers(fixture, tmp_path):
    config, cases = configured(fixture, tmp_path), list(chat_cases(fixture).values())
    assert config.model_config.model_format == "paddle"
    for reply, case in zip(Engine(config).answer(cases), cases, strict=True):
        assert_recorded(reply, case)


@pytest.mark.parametrize(("fixture", "scheme"), [("deepseek-vl2-mha", "wint8"), ("paddleocr-vl", None)])
def test_the_engine_and_the_worker_ask_for_the_original(fixture, scheme, tmp_path):
    config = configured(fixture, tmp_path, quantization=scheme)
    with pytest.raises(SystemExit, match="give it the original checkpoint"):
        InputPreprocessor(config.model_config).create_processor().get_mm_max_tokens_per_item(1)
    with pytest.raises(CheckpointError, match="give it the original checkpoint"):
        set_up(config)
