"""The package on gpu:1 while gpu:0 is current, with a stand-in that has the pitfalls of Paddle on a GPU."""

import pytest

from tests.gpu_check.scenarios import FAMILIES, scenarios
from tools.gpu_check.isolation import Part, outcomes

PATIENCE = 300  # seconds


def figures_of(run, name):
    [(_, outcome)] = outcomes(Part(scenarios, PATIENCE), run, [name], PATIENCE)
    assert outcome.fault == ""
    return outcome.figures


def test_a_single_adapter_is_loaded_onto_the_predictor_s_gpu(run):
    assert figures_of(run, "one adapter") == {"tokens": 2}


def test_standalone_layers_run_on_their_own_gpu(run):
    assert figures_of(run, "layers") == {"places": ["gpu:1", "gpu:1"]}


@pytest.mark.parametrize("ops", ["kernels", "references"])
@pytest.mark.parametrize("fixture", FAMILIES)
def test_a_family_answers_without_strided_arithmetic_or_uploads_that_hold_the_gil(run, fixture, ops):
    assert figures_of(run, f"{fixture}, {ops}") == {"tokens": 2, "uploads with the GIL": 0}


def test_the_encoder_queues_at_most_half_a_block_ahead_of_the_gpu(run):
    half_a_block = "add_norm", "linear", "rotate_qk", "varlen_attention", "linear"
    assert figures_of(run, "tower") == {"queued ops": len(half_a_block)}
