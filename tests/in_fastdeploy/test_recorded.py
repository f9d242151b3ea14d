"""The recorded tokens and logprobs, through FastDeploy's loader, scheduler and runner."""

import itertools

import pytest

from fastdeploy_vl.models import features
from tests.in_fastdeploy.harness import Engine, assert_recorded, configure
from tests.support import SMALL, chat_cases, checkpoint_of

DAILY = ("deepseek-vl2-mla", "paddleocr-vl", "smolvlm")
FIXTURES = [pytest.param(name, marks=[pytest.mark.slow] * (name not in DAILY)) for name in SMALL]


def longest_first(fixture):
    return sorted(chat_cases(fixture).values(), key=lambda case: -len(case["prompt_token_ids"]))


def blocks(case):
    return -(-len(case["prompt_token_ids"]) // 64)


def starts_inside_an_image(chunk, reply):
    return any(chunk.start in image[1:] for image in reply.images)


def count_encoded(engine):
    """A list that grows by every image that reaches the tower."""
    seen, encode = [], engine.runner.image_encoder.encode
    engine.runner.image_encoder.encode = lambda images, *rest: seen.extend(images) or encode(images, *rest)
    return seen


@pytest.mark.parametrize("fixture", FIXTURES)
def test_chunks_and_prefix_hits(fixture, monkeypatch):
    monkeypatch.setattr(features, "FEATURE_CACHE_BYTES", 0)  # so that only a request keeps its features
    cases = longest_first(fixture)
    engine = Engine(
        configure(checkpoint_of(fixture), max_num_batched_tokens=64 * (1 + blocks(cases[0]) // 8))
    )
    encoded = count_encoded(engine)

    (first,) = engine.answer(cases[:1])
    assert_recorded(first, cases[0])
    assert any(starts_inside_an_image(chunk, first) for chunk in first.chunks)
    assert len(encoded) == len(first.images)

    replies = engine.answer(cases)
    for reply, case in zip(replies, cases, strict=True):
        assert_recorded(reply, case)
    hit = replies[0].chunks[0].start > replies[0].images[0].start
    assert hit != fixture.startswith("paddleocr-vl")  # for which FastDeploy turns its prefix cache off


def crowded(fixture, cases):
    """Both prompts fit, but only one of them can have the blocks that it asks for to decode."""
    config = configure(
        checkpoint_of(fixture),
        max_model_len=64 * (blocks(cases[0]) + 1),
        max_num_batched_tokens=64 * blocks(cases[0]),
        enc_dec_block_num=6,
        num_gpu_blocks_override=sum(map(blocks, cases)) + 9,
    )
    config.cache_config.prealloc_dec_block_slot_num_threshold = 63
    replies = Engine(config).answer(cases)
    assert any(0 < tokens < 16 for reply in replies for tokens in reply.preempted_at)
    return replies


@pytest.mark.parametrize("fixture", FIXTURES)
def test_preemption(fixture):
    cases = longest_first(fixture)[:2]
    for reply, case in zip(crowded(fixture, cases), cases, strict=True):
        assert_recorded(reply, case)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "[a-e]{3}[0-9]{3}(x[A-Z]){20}"},
        {"frequency_penalty": -1.5},
        {"temperature": 2.0, "seed": 3},
    ],
    ids=["grammar", "penalty", "seed"],
)
def test_preemption_changes_no_reply(fields):
    cases = [case | {"fields": fields} for case in longest_first("smolvlm")[:2]]
    undisturbed = Engine(configure(checkpoint_of("smolvlm"))).answer(cases)
    assert not any(reply.preempted_at for reply in undisturbed)
    for reply, expected, case in zip(crowded("smolvlm", cases), undisturbed, cases, strict=True):
        assert reply.token_ids == expected.token_ids
        assert reply.token_ids != case["token_ids"]


def test_a_preempted_reply_may_fill_the_context():
    cases = longest_first("smolvlm")[:2]
    cases = [case | {"fields": {"max_tokens": 999, "ignore_eos": True}} for case in cases]
    for reply in crowded("smolvlm", cases):
        assert len(reply.prompt_token_ids) + len(reply.token_ids) == 64 * (blocks(cases[0]) + 1)


def test_waiting_for_a_block_changes_no_seeded_reply():
    """While the scheduler stalls, the reply with the longer prompt runs out of blocks first, and waits."""
    fields = {"temperature": 2.0, "seed": 3, "max_tokens": 70, "ignore_eos": True}
    cases = [
        {"messages": [], "token_ids": [], "fields": fields | {"prompt_token_ids": [5] * n}} for n in (40, 4)
    ]
    engine = Engine(configure(checkpoint_of("smolvlm")))
    undisturbed = engine.answer(cases)

    schedule, rounds, waited = engine.scheduler.schedule, itertools.count(), []

    def stalling():
        waited.append(engine.runner.share_inputs["is_block_step"].any().item())
        return ([], []) if 1 < next(rounds) < 40 else schedule()

    engine.scheduler.schedule = stalling
    replies = engine.answer(cases)
    assert any(waited)
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in undisturbed]


def test_a_request_that_is_preempted_as_it_finishes_does_not_run_again():
    engine = Engine(configure(checkpoint_of("smolvlm")))
    scheduler, finished = engine.scheduler, []
    scheduler.finish_requests_async = finished.append  # The thread that removes it is late.
    engine.answer([chat_cases("smolvlm")["text"]])
    scheduler.to_be_rescheduled_request_id_set.update(finished)
    scheduler.reschedule_preempt_task(*finished)
    assert not scheduler.waiting
