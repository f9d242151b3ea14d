"""The shared cases of a reply's rules, on the embedded engine."""

import pytest

from fastdeploy_vl import InputError, Predictor, SamplingParams
from tests.reply_cases import DEAD_END, DEAD_END_MESSAGE, recording_of, reply_cases
from tests.support import checkpoint_of


@pytest.fixture(scope="module", params=["smolvlm", "paddleocr-vl"])
def fixture(request):
    return request.param


@pytest.fixture(scope="module")
def chat(fixture):
    with Predictor(checkpoint_of(fixture), dtype="float32") as predictor:
        yield lambda fields: predictor.chat(recording_of(fixture)["messages"], SamplingParams(**fields))


def test_a_reply_follows_its_rules(fixture, chat):
    for name, (fields, *expected) in reply_cases(fixture).items():
        reply = chat(fields)
        assert [reply.token_ids, reply.text, reply.finish_reason] == expected, name


def test_a_reply_with_no_token_left_is_an_error(chat):
    with pytest.raises(InputError, match=DEAD_END_MESSAGE):
        chat(DEAD_END)
