"""What a reply asks of the sampling op."""

import pytest

from fastdeploy_vl import Predictor, SamplingParams
from fastdeploy_vl.engine.replays import Replays
from fastdeploy_vl.ops import sampling
from tests.support import ask, checkpoint_of


@pytest.fixture(scope="module")
def predictor():
    with Predictor(checkpoint_of("smolvlm"), device="cpu", dtype="float32") as predictor:
        yield predictor


def tokens(predictor, **params):
    return predictor.chat(ask("Hi"), SamplingParams(max_tokens=24, ignore_eos=True, **params)).token_ids


def test_only_a_request_that_asks_is_sampled(predictor):
    assert tokens(predictor) == tokens(predictor, temperature=0) != tokens(predictor, seed=3)
    assert tokens(predictor, seed=-3) == tokens(predictor, seed=-3) != tokens(predictor, seed=3)
    assert tokens(predictor, temperature=9) != tokens(predictor, temperature=9)


def test_a_seed_gives_its_tokens_among_any_other_requests(predictor):
    schema = {"response_format": {"type": "json_object"}}
    kinds = [
        {"top_p": 0.8},
        {"top_k": 9, "logprobs": 4},
        {"repetition_penalty": 2},
        {"presence_penalty": 2},
        schema,
    ]
    each = [SamplingParams(seed=n, max_tokens=9 + 3 * n, **kind) for n, kind in enumerate(kinds * 2)]
    alone = [predictor.chat(ask("Hi"), params) for params in each]
    for one, together in zip(alone, predictor.chat_batch([ask("Hi")] * len(each), each), strict=True):
        assert (one.token_ids, one.logprobs) == (together.token_ids, together.logprobs)


@pytest.mark.parametrize(
    ("repetition", "frequency", "presence"), [(3, 0, 0), (1, 2, 0), (1, 0, -2), (0.5, 1, 1)]
)
def test_penalties_follow_their_definitions(predictor, repetition, frequency, presence):
    penalties = {
        "repetition_penalty": repetition,
        "frequency_penalty": frequency,
        "presence_penalty": presence,
    }
    logits = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Replays, "start", lambda *_, masked: None)
        sample = sampling.sample
        patch.setattr(
            sampling, "sample", lambda rows, *rest: logits.append(rows.numpy()[0]) or sample(rows, *rest)
        )
        reply = predictor.chat(ask("Hi"), SamplingParams(max_tokens=24, ignore_eos=True, **penalties))
    assert reply.token_ids != tokens(predictor)
    for step, (row, token) in enumerate(zip(logits, reply.token_ids, strict=True)):
        for seen in {*reply.prompt_token_ids, *reply.token_ids[:step]}:
            row[seen] *= 1 / repetition if row[seen] > 0 else repetition
            uses = reply.token_ids[:step].count(seen)
            row[seen] -= frequency * uses + presence * bool(uses)
        assert row.argmax() == token
