"""Requests' fields, and replies under their rules. tests/in_fastdeploy has them in the server."""

import json
from dataclasses import asdict

import numpy as np
import pytest

from fastdeploy_vl import FastDeployVLError, InputError
from fastdeploy_vl.decoding.rules import CompiledRules, ReplyRules, RuledReply
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.frontend.fields import reply_length, reply_rules, sampling_fields
from fastdeploy_vl.plugin.frontend.replies import FollowedReply
from fastdeploy_vl.plugin.tasks import closing_token
from tests.support import checkpoint_of

FAMILY = open_family(checkpoint_of("smolvlm"))
PROCESSOR, VOCABULARY = FAMILY.processor(), FAMILY.decoder.vocab_size
ENDS = sorted(PROCESSOR.stop_ids)


def ruled(**fields):
    """By rules that have travelled as JSON."""
    rules = reply_rules(fields, PROCESSOR, VOCABULARY)
    rules = ReplyRules(**json.loads(json.dumps(asdict(rules))))
    return RuledReply(CompiledRules(rules, PROCESSOR), max_tokens=1000)


def may_say(text, **fields):
    reply = ruled(**fields)
    for token in [*PROCESSOR.tokenizer.encode(text), ENDS[-1]]:
        allowed = reply.allowed(VOCABULARY)
        if allowed is not None and not allowed[token]:
            return False
        reply.add(token)
    return True


@pytest.mark.parametrize(
    ("fields", "right", "wrong"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": 1}', "[1]"),
        ({"guided_json": '{"type": "string"}'}, '"a     b"', '"a"   '),
        ({"guided_regex": "a/[0-9]+"}, "a/12", "a/"),
        ({"guided_regex": r"a\\"}, "a\\", "a"),
        ({"guided_choice": ['"a"\n', "b|.*"]}, "b|.*", "b"),
        ({"guided_grammar": 'root ::= "a" [0-9]'}, "a1", "a12"),
        ({"guided_grammar": 'start: "a" /[0-9]/'}, "a1", "1"),
        ({"bad_words": ["qzq"]}, "a qz", "a qzq"),
        ({"min_tokens": 3}, "qzq", "qz"),
        ({"ngram_size": 2, "window_size": 10**30}, "qzzq", "qzqz"),
        ({"ngram_size": 2, "guided_regex": "qqqq|zz+q?"}, "qqqq", "zzz"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_a_reply_may_say(fields, right, wrong):
    assert may_say(right, **fields)
    assert not may_say(wrong, **fields)


def output_of(tokens, finished, **more):
    rows = [[[token] for token in tokens] for _ in range(3)]
    return {"outputs": {"token_ids": list(tokens), "top_logprobs": rows}, "finished": finished, **more}


def followed(**fields):
    return FollowedReply(ruled(**fields), VOCABULARY, ENDS[0])


def test_what_follows_a_replys_end_is_cut_off():
    tokens = PROCESSOR.tokenizer.encode("a qzq")
    output = output_of([*tokens, 5, closing_token(VOCABULARY)], True)
    followed(stop="zq").read(output, stream=False)
    assert (output["outputs"]["token_ids"], output["outputs"]["text"]) == (tokens, "a q")
    assert [len(column) for column in output["outputs"]["top_logprobs"]] == [len(tokens)] * 3


def test_a_reply_that_the_engine_closes_early_is_an_error():
    with pytest.raises(FastDeployVLError, match="before it was complete"):
        followed().read(output_of([5, closing_token(VOCABULARY)], True), stream=True)


def test_an_aborted_reply_ends_in_the_models_end_token():
    output = output_of([closing_token(VOCABULARY)], True, error_msg="Aborted")
    followed().read(output, stream=True)
    assert output["outputs"]["token_ids"] == ENDS[:1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_json": "{"}, "not valid JSON"),
        ({"guided_regex": "("}, "guided_regex has a pattern that cannot be enforced"),
        ({"guided_choice": []}, "at least one"),
        ({"guided_grammar": "start: " + "(" * 20000 + '"a"' + ")" * 20000}, "guided_grammar"),
        ({"guided_regex": "a", "ignore_eos": True}, "decides where the reply ends"),
        ({"bad_words_token_ids": [VOCABULARY]}, "bad_words_token_ids"),
        ({"logit_bias": {"-1": 1}}, "logit_bias's keys"),
        ({"logit_bias": {"1": 101}}, "each value of logit_bias"),
        ({"bad_words": [" "]}, "bad_words"),
        ({"min_tokens": -1}, "min_tokens"),
        ({"guided_regex": "a\\"}, "middle of an escape"),
        ({"logit_bias": {"1": 1}, "logits_processors_args": {"logit_bias": {"2": 1}}}, "once"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_refusals(fields, message):
    with pytest.raises(InputError, match=message):
        ruled(**fields)


@pytest.mark.parametrize("temperature", [0, 1e-45, 1, 1e300])
def test_the_sampler_gets_numbers_that_it_can_divide_by(temperature):
    fields = sampling_fields({"temperature": temperature, "top_p": 0, "top_k": 10**9}, VOCABULARY)
    assert 1e-6 < np.float32(fields["temperature"]) < np.inf
    assert fields["top_p"] > 0
    assert fields["top_k"] < VOCABULARY


def test_the_length_of_a_reply():
    assert reply_length({}, 50) == reply_length({"max_tokens": 10**9}, 50) == 50
    assert reply_length({"max_tokens": 5, "max_completion_tokens": 9}, 50) == 9
    assert reply_length({"max_tokens": 5, "response_max_tokens": 3}, 50) == 3
