"""The rules of sampling, for the kernel and its reference alike."""

import numpy as np
import pytest

from fastdeploy_vl.core.arrays import to_tensor
from fastdeploy_vl.ops import sampling
from fastdeploy_vl.ops.sampling import RowSettings

LOGITS = np.log(np.float32([0.1, 0.4, 0.2, 0.3]))


def sampler(op):
    def run(logits, rows, adjustments=(), allowed=None):
        masks = np.zeros((len(rows), -(-len(logits) // 32)), np.int32)
        masks[:, 0] = sum(1 << token for token in allowed or ())
        words = np.array(rows, sampling.ROW), np.array([*adjustments, (0, 1, 0)], sampling.ADJUSTMENT)
        arrays = np.tile(np.float32(logits), (len(rows), 1)), *map(sampling.as_words, words), masks
        ids, logprobs = op(*map(to_tensor, arrays), max(0, *(row.top for row in rows)))
        return ids.numpy(), logprobs.numpy()

    return run


@pytest.fixture(params=[sampling.sample, sampling.sample_reference])
def sample(request, kernels):
    return sampler(request.param)


def drawing(count, **settings):
    keys = np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64).tolist()
    return [RowSettings(**{"temperature": 1, "key": key} | settings) for key in keys]


@pytest.mark.parametrize(
    ("params", "odds"),
    [
        ({}, [1, 4, 2, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e30}, [1, 1, 1, 1]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0.75, "top_k": 3}, [0, 4, 0, 3]),
        ({"top_p": 0.75, "temperature": 0.5}, [0, 16, 0, 9]),
        ({"min_p": 0.4}, [0, 4, 2, 3]),
        ({"min_p": 1}, [0, 1, 0, 0]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_distribution(sample, params, odds):
    shares = np.bincount(sample(LOGITS, drawing(3000, **params))[0][:, 0], minlength=4) / 3000
    assert (shares > 0).tolist() == [odd > 0 for odd in odds]
    assert shares == pytest.approx(np.divide(odds, sum(odds)), abs=0.03)


def test_hopeless_tokens_of_a_large_vocabulary_are_never_drawn(sample):
    logits = np.full(1 << 17, -40, np.float32)
    logits[5] = 0
    assert set(sample(logits, drawing(100))[0][:, 0]) == {5}


def test_a_row_s_token_depends_on_its_key_alone(sample):
    logits, rows = np.sin(np.arange(500)), drawing(40, top_p=0.9)
    together = sample(logits, rows)[0][:, 0].tolist()
    assert together == [sample(logits, [RowSettings(top=3), row])[0][1, 0] for row in rows]
    assert len(set(together)) > 30


def test_adjustments_and_masks_choose_but_leave_the_logprobs(sample):
    logits, changes = [4, -2, 3, -1, 1], [(0, 2, 0), (2, 1, -1.5), (3, 3, 0), (4, 1, 9)]
    rows = [
        RowSettings(top=0, end_adjustment=end, masked=masked)
        for end, masked in [(1, 0), (2, 0), (4, 0), (2, 1), (3, 1)]
    ]
    ids, logprobs = sample(logits, [*rows, RowSettings(top=0, forced=1)], changes, allowed=[1, 3])
    assert ids[:, 0].tolist() == [2, 0, 4, 3, 1, 1]
    assert logprobs[:, 0] == pytest.approx(
        np.take(logits, ids[:, 0]) - np.log(np.exp(logits).sum()), abs=1e-6
    )


@pytest.mark.parametrize("logits", [[0, np.nan, 1], [0, np.inf], [-np.inf, -np.inf], [*[0] * 40, np.nan]])
def test_broken_logits_give_no_token(sample, logits):
    rows = [RowSettings(), RowSettings(forced=0, top=1), RowSettings(masked=True), *drawing(1)]
    assert sample(logits, rows, allowed=[0])[0][:, 0].tolist() == [-1] * 4


@pytest.mark.parametrize(("count", "best"), [(0, []), (2, [1, 3]), (5, [1, 3, 2, 0, 4])])
def test_the_best_come_in_order_and_of_equals_the_lowest(sample, count, best):
    odds = np.float32([1, 4, 2, 4, 1])
    [ids], [logprobs] = sample(np.log(odds) + 7, [RowSettings(top=count)])
    assert ids.tolist() == [1, *best]
    assert logprobs == pytest.approx(np.log(odds[ids] / 12), abs=1e-6)
