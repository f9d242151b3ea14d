"""What makes a reply faster does not change it."""

import random

import pytest
from PIL import Image

from fastdeploy_vl import InputError, Predictor, SamplingParams
from fastdeploy_vl.engine.drafts import NgramProposer, Source, choose_draft_counts
from fastdeploy_vl.engine.runner import Runner
from fastdeploy_vl.engine.tasks import ReplyPlan
from fastdeploy_vl.models.smolvlm.model import SmolVlmEncoder
from fastdeploy_vl.ops import builder, native
from tests.support import IMAGES, ask, cases_of, checkpoint_of

FIXTURES = ["smolvlm", "deepseek-vl2-mla", "paddleocr-vl"]
QUESTION = ask("What is it?", IMAGES / "tiny.png")


@pytest.fixture(scope="module", params=FIXTURES)
def predictor(request):
    with Predictor(checkpoint_of(request.param), device="cpu", enable_prefix_caching=False) as opened:
        yield opened


@pytest.fixture
def steps(monkeypatch):
    """Each one's chunks."""
    taken, start = [], Runner.start
    monkeypatch.setattr(
        Runner, "start", lambda self, chunks, draws: (taken.append(chunks), start(self, chunks, draws))
    )
    return taken


def long(**options):
    return SamplingParams(**{"max_tokens": 150, "ignore_eos": True} | options)


@pytest.mark.parametrize(("wrong", "max_steps"), [(0, 45), (0.1, 120), (1, 150)])
@pytest.mark.parametrize("logprobs", [None, 3])
def test_draft_tokens_save_steps_and_change_no_bit(predictor, steps, monkeypatch, wrong, max_steps, logprobs):
    monkeypatch.setattr(ReplyPlan, "source", lambda *_: None)
    expected, chance = predictor.chat(QUESTION, long(logprobs=logprobs)), random.Random(0)
    drafted = [token + 1 if chance.random() < wrong else token for token in expected.token_ids]
    monkeypatch.setattr(ReplyPlan, "source", lambda *_: Source([*drafted, 5, 6, 7]))
    steps.clear()
    found = predictor.chat(QUESTION, long(logprobs=logprobs))
    assert (found.token_ids, found.logprobs) == (expected.token_ids, expected.logprobs)
    assert len(steps) <= max_steps


def test_draft_tokens_end_with_the_reply_and_leave_a_sound_prefix_cache(monkeypatch):
    with Predictor(checkpoint_of("smolvlm"), device="cpu", dtype="float32", max_model_len=200) as predictor:
        prompt = list(range(20, 60))
        whole = predictor.generate(prompt[1:], params=long(max_tokens=None)).token_ids
        monkeypatch.setattr(ReplyPlan, "source", lambda *_: Source([*whole[:70], 9, 9, *whole[72:], 9, 9, 9]))
        assert predictor.generate(prompt[1:], params=long(max_tokens=None)).token_ids == whole
        stopped = predictor.generate(prompt[1:], params=long(stop_token_ids=[whole[30]]))
        assert stopped.token_ids == whole[: whole.index(whole[30]) + 1]
        again = predictor.generate(prompt[1:] + whole[:100], params=long(max_tokens=20))
        assert (again.num_cached_tokens, again.token_ids) == (128, whole[100:120])
        assert predictor.engine.usage().running == 0


def test_the_source_is_the_prediction_and_the_prompts_text(predictor):
    engine, text = predictor.engine, "The tide rose at dawn."

    def source(**options):
        return ReplyPlan(SamplingParams(**options), 1, engine.processor, 999, 9999).source(
            engine.prepare(QUESTION)
        )

    ids, predicted = source(prediction=text).ids, engine.processor.tokenizer.encode(text)
    assert ids == predicted + source().ids
    assert engine.processor.placeholder_id not in ids
    assert source(temperature=1) is source(repetition_penalty=1.1) is None
    with pytest.raises(InputError, match="prediction"):
        SamplingParams(prediction=["a"])


def test_a_proposer_follows_the_sources_order_and_learns_to_doubt_it():
    proposer, reply = NgramProposer(Source([1, 2, 3, 4, 9, 1, 2, 5, 6])), [0]
    for token, expected in [(1, []), (2, [3, 4]), (3, [4, 9]), (8, []), (1, []), (2, [5, 6])]:
        proposer.advance(reply := [*reply, token])
        assert [draft for draft, _ in proposer.propose(2)] == expected
    for token in [7, 1, 2] * 60:
        proposer.advance(reply := [*reply, token])
    assert choose_draft_counts([[chance for _, chance in proposer.propose(7)]], 8, 0.15) == [0]
    assert choose_draft_counts([[0.9] * 7], 8, 0.15) == [7]
    assert choose_draft_counts([[0.9, 0.8, 0.7], [0.1]], 8, 0.15) == [3, 0]
    assert choose_draft_counts([[0.4, 0.3, 0.2]], 8, 0.45) == [0]


def test_greedy_replies_are_the_same_with_the_whole_head(predictor):
    assert predictor.chat(QUESTION, long()).token_ids == predictor.chat(QUESTION, long(logprobs=0)).token_ids


def test_a_reply_is_the_same_while_other_prompts_are_read(predictor):
    expected, stream = (
        predictor.chat(QUESTION, long(logprobs=1)),
        predictor.stream(QUESTION, long(logprobs=1)),
    )
    for length in range(3, 90, 9):
        predictor.generate(list(range(20, 20 + length)), params=long(max_tokens=2))
    assert list(stream)[-1].reply.logprobs == expected.logprobs


@pytest.mark.parametrize("fixture", FIXTURES)
def test_int16_products_are_the_default_and_stay_close(fixture):
    has_int16 = builder.has_fast_int16(native.library().instruction_set)
    text, with_image = list(cases_of(fixture).values())[:2]
    with Predictor(checkpoint_of(fixture), device="cpu") as predictor:
        # The text is too short for int16 to pay in a model with experts.
        has_experts = fixture == "deepseek-vl2-mla"
        for case, uses_int16 in [(text, has_int16 and not has_experts), (with_image, has_int16)]:
            steps = zip(case["logprobs"], case["token_ids"], strict=True)
            recorded = [dict(map(tuple, step))[token] for step, token in steps]
            prompt = predictor.engine.prepare(case["messages"], case.get("processor_kwargs"))
            default = predictor.engine.score(prompt, case["token_ids"])
            exact = predictor.engine.score(prompt, case["token_ids"], exact=True)
            assert default == pytest.approx(recorded, abs=0.02)
            assert (default != exact) == uses_int16


def test_equal_tiles_are_encoded_once(monkeypatch):
    tiles, embed = [], SmolVlmEncoder.embed_tiles
    monkeypatch.setattr(
        SmolVlmEncoder, "embed_tiles", lambda self, pixels: (tiles.append(1), embed(self, pixels))[1]
    )
    with Predictor(checkpoint_of("smolvlm"), device="cpu") as predictor:
        side = predictor.engine.image_options.max_image_size.longest_edge
        image, options = Image.new("RGB", (3 * side, side), "white"), {"do_resize": False}
        image.paste("red", (side + 9, 9, side + 20, 20))
        [embedding] = predictor.encode_images([image], mm_processor_kwargs=options)
    first, second, third, _ = embedding.features.reshape(4, -1).tolist()
    assert (len(tiles), first == third, first == second) == (3, True, False)
