"""The recorded tokens and logprobs, through FastDeploy's loader, scheduler and runner."""

import pytest

from fastdeploy_vl.models import features
from tests.in_fastdeploy.harness import Engine, assert_recorded, configure
from tests.support import SMALL, chat_cases, checkpoint_of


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


@pytest.mark.parametrize("fixture", SMALL)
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


@pytest.mark.parametrize("fixture", SMALL)
def test_preemption(fixture):
    """Both prompts fit, but only one of them can have the blocks that it asks for to decode."""
    cases = longest_first(fixture)[:2]
    config = configure(
        checkpoint_of(fixture),
        max_model_len=64 * (blocks(cases[0]) + 1),
        max_num_batched_tokens=64 * blocks(cases[0]),
        enc_dec_block_num=6,
        num_gpu_blocks_override=sum(map(blocks, cases)) + 9,
    )
    config.cache_config.prealloc_dec_block_slot_num_threshold = 63
    replies = Engine(config).answer(cases)
    for reply, case in zip(replies, cases, strict=True):
        assert_recorded(reply, case)
    assert any(0 < tokens < 16 for reply in replies for tokens in reply.preempted_at)
