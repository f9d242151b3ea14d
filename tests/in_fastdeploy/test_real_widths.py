"""Every shipped YAML, on a model of its real widths: what the docs offer runs, and the rest is refused."""

import copy
import os
import pickle
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.in_fastdeploy.deployments import STEPPED, Settings
from tests.in_fastdeploy.sandbox import ROOT
from tests.plugin.offered import offered, shape_of
from tools.random_checkpoint import write_checkpoint

pytestmark = pytest.mark.slow


def two_layers(settings, experts):
    """And fewer words, and `experts` if given, to load sooner."""
    for key, value in settings.items():
        if isinstance(value, dict):
            two_layers(value, experts)
        elif key in ("num_hidden_layers", "layers", "select_layer"):
            settings[key] = 2
        elif key == "global_attn_indexes":
            settings[key] = [1]
        elif key == "vocab_size":
            settings[key] = 1024
        elif key == "n_routed_experts":
            settings[key] = experts or value
    return settings


def following(advice, settings):
    for step in advice.split(" and "):
        if size := re.fullmatch(r"with --tensor-parallel-size (\d)", step):
            settings = settings._replace(tensor_parallel_size=int(size[1]))
        else:
            changes = {
                "without --enable-expert-parallel": {"enable_expert_parallel": False},
                "without --quantization": {"quantization": None},
            }
            settings = settings._replace(**changes[step])
    return settings


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_each_deployment_takes_steps_or_names_one_that_does(path, architecture, tmp_path):
    shape = shape_of(path.stem)
    experts = None if offered(path.stem, architecture, 2, True, None) else 8  # it matters only between ranks
    config = two_layers(copy.deepcopy(shape.config), experts)
    write_checkpoint(replace(shape, config=config), tmp_path / "model")
    run = subprocess.run(
        [sys.executable, "-m", "tests.in_fastdeploy.deployments", tmp_path / "model", path, tmp_path / "out"],
        env=os.environ | {"STAND_IN_SM": str(architecture)},
        capture_output=True,
        text=True,
    )
    for weights in tmp_path.glob("model/*.safetensors"):
        weights.unlink()
    assert run.returncode == 0, run.stderr[-3000:]
    outcomes = pickle.loads((tmp_path / "out").read_bytes())
    assert len(outcomes) == 21
    for settings, outcome in outcomes.items():
        if offered(path.stem, architecture, *settings):
            assert outcome == STEPPED, f"{settings}: {outcome}"
        else:
            reason, _, advice = outcome.partition(". It works ")
            assert advice, f"{settings}: {reason}"
            assert outcomes[following(advice, Settings(*settings))] == STEPPED
