import numpy as np
import pytest

from fastdeploy_vl import FastDeployVLError, SamplingParams
from fastdeploy_vl.engine.sampler import Sampler, best_entries, log_softmax

LOGITS = np.log(np.float32([0.1, 0.4, 0.2, 0.3]))


def draws(logits, count, prompt=(0,), **params):
    sampler = Sampler(SamplingParams(**{"seed": 0, **params}), prompt)
    return [sampler.sample(logits) for _ in range(count)]


@pytest.mark.parametrize(
    ("params", "odds"),
    [
        ({}, [1, 4, 2, 3]),
        ({"top_k": 99}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"temperature": 1e300}, [1, 1, 1, 1]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": np.uint8(2)}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0.75, "top_k": 3}, [0, 4, 0, 3]),
        ({"top_p": 0.75, "temperature": 0.5}, [0, 16, 0, 9]),
        ({"min_p": 0.4}, [0, 4, 2, 3]),
        ({"min_p": 1}, [0, 1, 0, 0]),
        ({"top_p": 1e-9}, [0, 1, 0, 0]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_distribution(params, odds):
    shares = np.bincount(draws(LOGITS, 3000, **params), minlength=4) / 3000
    assert (shares > 0).tolist() == [odd > 0 for odd in odds]
    assert shares == pytest.approx(np.divide(odds, sum(odds)), abs=0.03)


def test_hopeless_tokens_of_a_large_vocabulary_are_never_drawn():
    logits = np.full(1 << 17, -40, np.float32)
    logits[5] = 0
    assert set(draws(logits, 400)) == {5}


def test_seeds():
    assert draws(LOGITS, 50, seed=-3) == draws(LOGITS, 50, seed=-3) != draws(LOGITS, 50, seed=3)
    assert draws(LOGITS, 50, seed=None) != draws(LOGITS, 50, seed=None)


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"repetition_penalty": 2}, [2, -4, 1.5, -2, 1]),
        ({"frequency_penalty": 0.5}, [4, -2, 2, -1.5, 1]),
        ({"presence_penalty": 0.5}, [4, -2, 2.5, -1.5, 1]),
        ({"repetition_penalty": 2, "frequency_penalty": 0.5, "presence_penalty": -2}, [2, -4, 2.5, -0.5, 1]),
    ],
)
def test_penalties(params, expected):
    sampler = Sampler(SamplingParams(temperature=0, **params), [0, 0, 1, 2])
    for token in (2, 2, 3):
        assert sampler.sample(100 * np.eye(5, dtype=np.float32)[token]) == token
    logits = np.float32([4, -2, 3, -1, 1])
    assert sampler._penalized(logits).tolist() == expected
    assert sampler.sample(logits) == np.argmax(expected)
    assert logits.tolist() == [4, -2, 3, -1, 1]


@pytest.mark.parametrize("logits", [[0, np.nan, 1], [0, np.inf], [-np.inf, -np.inf]])
@pytest.mark.parametrize("use", [log_softmax, lambda logits: draws(logits, 1)])
def test_broken_logits_are_an_error(logits, use):
    with pytest.raises(FastDeployVLError, match="NaN or infinity"):
        use(np.float32(logits))


@pytest.mark.parametrize(("count", "ids"), [(0, []), (2, [1, 3]), (9, [1, 3, 2, 0])])
def test_best_entries(count, ids):
    entries = best_entries(log_softmax(LOGITS + 7), count)
    assert list(entries) == ids
    assert list(entries.values()) == pytest.approx(LOGITS[ids], abs=1e-6)
