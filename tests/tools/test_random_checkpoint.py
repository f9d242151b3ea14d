import copy
from dataclasses import replace

import pytest

from fastdeploy_vl import Predictor, SamplingParams
from tests.support import IMAGES, ask
from tools.random_checkpoint import write_checkpoint
from tools.shapes import SHAPES


@pytest.fixture
def shrunk():
    config = copy.deepcopy(SHAPES["deepseek-vl2"].config)
    config["vision_config"] |= {"width": 32, "layers": 1}
    config["projector_config"] = {"input_dim": 32, "n_embed": 64}
    sizes = {"hidden_size": 64, "intermediate_size": 48, "moe_intermediate_size": 24, "vocab_size": 300}
    config["language_config"] |= sizes | {"num_hidden_layers": 2}
    return replace(SHAPES["deepseek-vl2"], config=config)


def test_a_random_checkpoint_answers_about_an_image(shrunk, tmp_path):
    write_checkpoint(shrunk, tmp_path)
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    with Predictor(tmp_path) as predictor:
        reply = predictor.chat(ask("What is it?", IMAGES / "tiny.png"), params)
    assert len(reply.prompt_token_ids) > 421
    assert len(set(reply.token_ids)) > 1


def test_a_folder_in_use_is_left_alone(shrunk, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(SystemExit, match="not empty"):
        write_checkpoint(shrunk, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
