"""Two pipeline stages on two GPUs, with a stand-in that has the pitfalls of Paddle there."""

import pytest

from tests.gpu_check.pipeline_scenarios import scenarios
from tools.gpu_check.isolation import Part, outcomes

PATIENCE = 300  # seconds


def outcome_of(run, name):
    [(_, outcome)] = outcomes(Part(scenarios, PATIENCE), run, [name], PATIENCE)
    return outcome


@pytest.mark.parametrize("name", ["tied head", "adapter"])
def test_two_vetted_gpus_give_the_bits_of_one(run, name):
    outcome = outcome_of(run, name)
    assert (outcome.fault, outcome.figures) == ("", {"equal": True, "vetted": ["gpu:0", "gpu:1"]})


def test_an_old_card_runs_the_references_in_float16_beside_a_new_one(run):
    outcome = outcome_of(run, "old card")
    assert outcome.fault == ""
    assert outcome.figures["error"] < 0.02  # float16 logits from 8 to 16 lie 0.008 apart
    assert "gpu:1 has no working kernel" in outcome.figures["warnings"]
    assert "gpu:0 has no" not in outcome.figures["warnings"]


def test_features_are_read_only_once_the_first_gpu_has_computed_them(run):
    assert outcome_of(run, "features").figures == {"embeddings": 1}
    assert "may not be computed yet" in outcome_of(run, "features without a wait").fault


def test_the_tool_finds_a_missing_copy(run):
    assert "logprobs differ from one GPU's" in outcome_of(run, "stale hidden states").fault
