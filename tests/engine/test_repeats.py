"""The rule against repeated n-grams: its meaning, and that the engine's shortcuts keep to it."""

import random

import pytest

from fastdeploy_vl import Predictor, SamplingParams
from fastdeploy_vl.decoding.repeats import RepeatWatcher
from fastdeploy_vl.engine.blocks import BlockManager
from fastdeploy_vl.engine.drafts import Source
from fastdeploy_vl.engine.runner import Runner
from fastdeploy_vl.engine.tasks import ReplyPlan
from tests.support import ask, checkpoint_of

OPTIONS = {"device": "cpu", "dtype": "float32", "max_model_len": 256}
NGRAM_SIZE, WINDOW_SIZE = 6, 80


def banned_by_definition(reply, ngram_size, window_size, exempt=frozenset()):
    window = reply[-window_size:]
    ngrams = [window[start : start + ngram_size] for start in range(len(window) - ngram_size + 1)]
    return sorted({ngram[-1] for ngram in ngrams if ngram[:-1] == reply[1 - ngram_size :]} - exempt)


@pytest.mark.parametrize("seed", range(40))
def test_the_watcher_agrees_with_the_definition_however_seldom_it_looks(seed):
    chance = random.Random(seed)
    ngram_size = chance.randint(2, 7)
    window_size = ngram_size + chance.choice([0, 1, 5, 30, 10**9])
    exempt = frozenset(chance.sample(range(3), chance.randint(0, 1)))
    tokens = chance.choices(range(3), weights=[6, 2, 1], k=120)
    bans = [banned_by_definition(tokens[:length], ngram_size, window_size, exempt) for length in range(121)]

    watcher = RepeatWatcher(ngram_size, window_size, exempt, len(tokens))
    length = 0
    while length <= len(tokens):
        watcher.follow(tokens[:length])
        assert watcher.banned() == bans[length]
        assert not any(bans[length : length + watcher.free_steps()])
        length += chance.choice([0, 1, 1, 1, 2, 9])


def test_resuming_a_long_reply_looks_only_at_its_last_ngram(monkeypatch):
    places = []
    extend = RepeatWatcher._extend_matches
    monkeypatch.setattr(
        RepeatWatcher, "_extend_matches", lambda self, place: (places.append(place), extend(self, place))
    )
    watcher = RepeatWatcher(30, 2**31 - 1, frozenset(), 131_072)
    watcher.follow([7] * 131_000)
    assert (watcher.banned(), len(places)) == ([7], 29)


@pytest.fixture(scope="module")
def predictor():
    with Predictor(checkpoint_of("smolvlm"), **OPTIONS) as opened:
        yield opened


def long(**options):
    return SamplingParams(**{"max_tokens": 150, "ignore_eos": True} | options)


def ruled(**options):
    return long(ngram_size=NGRAM_SIZE, window_size=WINDOW_SIZE, **options)


@pytest.fixture(scope="module")
def looping(predictor):
    """A question whose reply repeats itself, and the reply that the rule must give in its place."""
    for count in range(1, 30):
        question = ask("word " * count)
        reply = predictor.chat(question, ruled(logprobs=8, min_tokens=1))  # This takes no shortcut.
        overruled = 0
        for length, (token, best) in enumerate(zip(reply.token_ids, reply.logprobs, strict=True)):
            banned = banned_by_definition(reply.token_ids[:length], NGRAM_SIZE, WINDOW_SIZE)
            assert token == next(each for each in best if each not in banned)
            overruled += next(iter(best)) in banned
        if overruled >= 3:
            return question, reply.token_ids
    raise AssertionError("no reply repeats itself")


@pytest.mark.parametrize("sizes", [{"ngram_size": 1}, {"ngram_size": 9, "window_size": 8}], ids=str)
def test_sizes_that_ban_nothing_in_vllm_ban_nothing(predictor, looping, sizes):
    question, _ = looping
    assert predictor.chat(question, long(**sizes)).token_ids == predictor.chat(question, long()).token_ids


def test_draft_tokens_and_the_4_bit_head_serve_the_steps_without_a_ban(predictor, looping, monkeypatch):
    question, expected = looping
    free = predictor.chat(question, long()).token_ids
    steps, start = [], Runner.start
    monkeypatch.setattr(
        Runner, "start", lambda self, chunks, draws: (steps.append(draws), start(self, chunks, draws))
    )
    assert ReplyPlan(ruled(), 1, predictor.engine.processor, 256, 999).source(
        predictor.engine.prepare(question)
    )

    # The free reply is a draft that runs straight into the ban.
    for drafted in (free, expected):
        monkeypatch.setattr(ReplyPlan, "source", lambda *_, drafted=drafted: Source(drafted))
        steps.clear()
        assert predictor.chat(question, ruled()).token_ids == expected
    assert len(steps) < 0.7 * len(expected)
    bans = [
        banned_by_definition(expected[:length], NGRAM_SIZE, WINDOW_SIZE) for length in range(len(expected))
    ]
    assert sum(
        draw.adjustments is not None or draw.allowed is not None for draws in steps for draw in draws
    ) == sum(map(bool, bans))


def test_planning_ahead_and_preemption_keep_to_the_rule(looping, monkeypatch):
    question, expected = looping
    finish, ahead = Runner.finish, []
    monkeypatch.setattr(Runner, "leaves_host_free", property(lambda runner: runner._replay is not None))
    monkeypatch.setattr(Runner, "finish", lambda *given: ahead.append(bool(given[1])) or finish(*given))
    monkeypatch.setattr(ReplyPlan, "source", lambda *_: None)
    monkeypatch.setattr("fastdeploy_vl.engine.engine.BlockManager", lambda _, **rest: BlockManager(4, **rest))
    with Predictor(checkpoint_of("smolvlm"), **OPTIONS) as crowded:
        assert [reply.token_ids for reply in crowded.chat_batch([question] * 2, ruled())] == [expected] * 2
        assert crowded.engine.usage().preemptions
    assert sum(ahead) > len(ahead) / 2
