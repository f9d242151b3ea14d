"""The rules of sampling hold for the CUDA kernel too."""

import numpy as np
import pytest

from fastdeploy_vl.ops import sampling
from fastdeploy_vl.ops.sampling import RowSettings
from fastdeploy_vl.ops.selfcheck import TOLERANCE, SelfCheck
from tests.ops.test_sampling import (  # noqa: F401
    drawing,
    sampler,
    test_adjustments_and_masks_choose_but_leave_the_logprobs,
    test_broken_logits_give_no_token,
    test_the_best_come_in_order_and_of_equals_the_lowest,
)


@pytest.fixture
def sample(gpu):
    yield sampler(sampling.sample)
    assert gpu.ran["sample"]


@pytest.mark.parametrize(
    ("rows", "vocabulary", "top"), [(3, 5, 5), (16, 1001, 0), (8, 4099, 20), (3, 129_280, 2)]
)
def test_it_agrees_with_the_reference_in_both_orders(gpu, rows, vocabulary, top):
    for gpu.controls.descending in (False, True):
        assert SelfCheck(gpu.controls.descending).sample(rows, vocabulary, top) <= TOLERANCE
    assert gpu.ran == {"sample": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {"top_k": 1},
        {"top_k": 3},
        {"top_k": 5000},
        {"top_p": 1e-9},
        {"top_p": 0.6},
        {"top_k": 9, "top_p": 0.5},
        {"min_p": 1},
        {"temperature": 1e30},
        {"temperature": 1e-30},
    ],
    ids=str,
)
def test_ties_and_extremes(sample, settings):
    logits, rows = (
        np.round(2 * np.sin(np.arange(1500) ** 2)) * (np.arange(1500) % 97 == 0),
        drawing(4, **settings),
    )
    np.testing.assert_array_equal(
        sample(logits, rows)[0], sampler(sampling.sample_reference)(logits, rows)[0]
    )


def test_the_best_may_all_be_one_thread_s_or_impossible(sample):
    logits = np.full(3100, -np.inf)
    logits[[7, 1031, 2055, 3079]] = 1, 3, 2, 3
    assert sample(logits, [RowSettings(top=6)])[0].tolist() == [[1031, 1031, 3079, 2055, 7, 0, 1]]
