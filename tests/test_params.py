from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from fastdeploy_vl import InputError, SamplingParams

BAD = {
    "temperature": [-0.1, float("inf"), float("nan"), 10**400, "1", None, True],
    "top_p": [-0.1, 1.1],
    "top_k": [-2, 1.5, None],
    "min_p": [-0.1, 1.1],
    "seed": [1.5, "7", True],
    "max_tokens": [0, 2.0],
    "logprobs": [-1, True],
    "repetition_penalty": [0, 101],
    "frequency_penalty": [2.1],
    "presence_penalty": [-2.1],
    "stop": ["", [""], [1], 5, ["a"] * 257, "a" * 4097],
    "stop_token_ids": [5, "12", [-1], [1.0]],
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
