"""The shared cases of a reply's rules, on the embedded engine."""

import pytest

from fastdeploy_vl import InputError, Predictor, SamplingParams
from tests.reply_cases import DEAD_END, DEAD_END_MESSAGE, recording_of, reply_cases
from tests.support import checkpoint_of

FIXTURE = "smolvlm"
CASES = reply_cases(FIXTURE)
MESSAGES = recording_of(FIXTURE)["messages"]


@pytest.fixture(scope="module")
def predictor():
    with Predictor(checkpoint_of(FIXTURE), dtype="float32") as predictor:
        yield predictor


@pytest.mark.parametrize("name", CASES)
def test_a_reply_follows_its_rules(predictor, name):
    fields, *expected = CASES[name]
    reply = predictor.chat(MESSAGES, SamplingParams(**fields))
    assert [reply.token_ids, reply.text, reply.finish_reason] == expected


def test_a_reply_with_no_token_left_is_an_error(predictor):
    with pytest.raises(InputError, match=DEAD_END_MESSAGE):
        predictor.chat(MESSAGES, SamplingParams(**DEAD_END))
