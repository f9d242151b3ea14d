from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from fastdeploy_vl import InputError, SamplingParams

BAD = {
    "temperature": [-0.1, float("inf"), float("nan"), 10**400, "1", True],
    "top_p": [-0.1, 1.1],
    "top_k": [-2, 1.5],
    "min_p": [-0.1, 1.1],
    "seed": [1.5, "7", True],
    "max_tokens": [0, 2.0],
    "logprobs": [-1, True],
    "repetition_penalty": [0, 101, None],
    "frequency_penalty": [2.1],
    "presence_penalty": [-2.1],
    "stop": ["", [""], [1], 5, ["a"] * 257, "a" * 4097],
    "stop_token_ids": [5, "12", [-1], [1.0]],
    "ngram_size": [0, 1025, 2.0, "30", True],
    "window_size": [0, 1.5, None],
    "whitelist_token_ids": [5, "12", [-1], [1.0]],
    "ignore_eos": ["no", np.zeros(2)],
    "skip_special_tokens": ["no"],
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_value_is_refused_by_name(name):
    for value in BAD[name]:
        with pytest.raises(InputError, match=name):
            SamplingParams(**{name: value})


def test_values_become_plain_and_immutable():
    params = SamplingParams(
        top_k=np.uint8(3), presence_penalty=Fraction(1, 2), stop="ab", stop_token_ids=[np.int64(4)]
    )
    assert repr((params.top_k, params.presence_penalty, params.stop, params.stop_token_ids)) == (
        "(3, 0.5, ('ab',), (4,))"
    )
    assert len({params, replace(params)}) == 1


@pytest.mark.parametrize(
    ("given", "choices", "temperature"),
    [
        ({}, 1, 0),
        ({"max_tokens": 9, "repetition_penalty": 1.1, "logprobs": 2}, 1, 0),
        *(({name: value}, 1, 1) for name, value in {"top_p": 1, "top_k": 0, "min_p": 0, "seed": 0}.items()),
        ({}, 2, 1),
        ({"temperature": 0.5}, 1, 0.5),
        ({"temperature": 1e300}, 1, 1e30),
        *(
            ({name: value, "seed": 1}, 2, 0)
            for name, value in {"temperature": 0, "top_p": 0, "top_k": 1}.items()
        ),
    ],
)
def test_a_request_is_greedy_unless_it_asks_for_sampling(given, choices, temperature):
    assert replace(SamplingParams(), **given).effective_temperature(choices) == temperature
