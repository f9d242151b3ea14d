import numpy as np
import pytest
from PIL import Image

from fastdeploy_vl import InputError, Predictor, SamplingParams
from tests.documents.scripted import script_replies
from tests.support import IMAGES, TOLERANCE, ask, assert_recorded, cases_of, checkpoint_of, greedy, images_of

FIXTURE = "deepseek-vl2-mha"
CASES = cases_of(FIXTURE)
EOS = "<｜end▁of▁sentence｜>"
CUT_OFF = (IMAGES / "page.png").read_bytes()[:2000]
SHORT = SamplingParams(temperature=0, max_tokens=4, logprobs=0)


def load(**options):
    return Predictor(checkpoint_of(FIXTURE), **{"device": "cpu", "dtype": "float32", **options})


@pytest.fixture(scope="module")
def predictor():
    with load() as predictor:
        yield predictor


@pytest.fixture
def say(predictor, monkeypatch):
    """Streams a reply from a model that is bent on saying `text`."""

    def say(text, **params):
        script_replies(monkeypatch, text)
        *pieces, last = predictor.stream(ask("Hi"), SamplingParams(temperature=0, **params))
        assert not any(piece.reply for piece in pieces)
        assert "".join(piece.text for piece in (*pieces, last)) == last.reply.text
        assert [piece.token_ids for piece in (*pieces, last)] == [[token] for token in last.reply.token_ids]
        return last.reply

    return say


@pytest.mark.parametrize(
    ("script", "params", "text", "spoken", "reason"),
    [
        (f"é😀{EOS}b", {}, "é😀", f"é😀{EOS}", "stop"),
        (f"a{EOS}b", {"max_tokens": 2}, "a", f"a{EOS}", "stop"),
        (f"a{EOS}b{EOS}", {"ignore_eos": True, "max_tokens": 3}, "ab", f"a{EOS}b", "length"),
        ("a(b", {"stop_token_ids": [10], "ignore_eos": True}, "a", "a(", "stop"),
        ("a(b(c(d", {"stop": ["(c", "d"]}, "a(b", "a(b(c", "stop"),
        ("a(b", {"stop": "(b", "max_tokens": 2}, "a(", "a(", "length"),
        (f"a({EOS}", {"stop": "(b"}, "a(", f"a({EOS}", "stop"),
        ("😀", {"max_tokens": 1}, "\ufffd", "\ufffd", "length"),
    ],
)
def test_endings(predictor, say, script, params, text, spoken, reason):
    reply = say(script, **params)
    assert (reply.text, reply.finish_reason) == (text, reason)
    assert predictor.engine.processor.tokenizer.decode(reply.token_ids) == spoken


@pytest.mark.parametrize(
    ("skip", "text"), [(None, "<|ref|>a<|/ref|>"), (True, "a"), (False, "<|ref|>a<|/ref|><|User|>")]
)
def test_grounding_markers_survive_by_default(say, skip, text):
    assert say(f"<|ref|>a<|/ref|><|User|>{EOS}", skip_special_tokens=skip).text == text


@pytest.mark.parametrize("max_tokens", [None, 1000])
def test_a_reply_ends_when_the_context_is_full(max_tokens):
    params = SamplingParams(ignore_eos=True, max_tokens=max_tokens)
    with load(max_model_len=64, max_num_seqs=1) as predictor:
        for length in (50, 63):
            reply = predictor.generate([5] * length, params=params)
            assert (len(reply.token_ids), reply.finish_reason) == (64 - length, "length")
        with pytest.raises(InputError, match="too long"):
            predictor.generate([5] * 64)


def test_the_prefix_cache_tells_apart_pixels_and_options(predictor):
    red, blue = (ask("Hi", Image.new("RGB", (32, 32), colour)) for colour in ("red", "blue"))
    variants = [(red, None), (blue, None), (red, {"image_std": [0.1] * 3})]
    first, again = (
        [predictor.chat(chat, SHORT, mm_processor_kwargs=options) for chat, options in variants]
        for _ in range(2)
    )
    assert len({tuple(reply.prompt_token_ids) for reply in first}) == 1
    assert len({round(sum(reply.token_logprobs), 2) for reply in first}) == 3
    for fresh, cached in zip(first, again, strict=True):
        assert (fresh.num_cached_tokens, cached.num_cached_tokens) == (0, 384)
        assert cached.token_logprobs == pytest.approx(fresh.token_logprobs, abs=TOLERANCE)


def test_generate_takes_text_and_ids(predictor):
    case = CASES["tiny"]
    ids, images = case["prompt_token_ids"], images_of(case)
    placeholder = predictor.engine.processor.placeholder_id
    first = ids.index(placeholder)
    collapsed = ids[:first] + ids[first + ids.count(placeholder) - 1 :]
    for prompt in (ids, np.array(collapsed), predictor.engine.processor.tokenizer.decode(collapsed)):
        assert_recorded(predictor.generate(prompt, images, greedy(case)), case)


def test_score_gives_the_recorded_logprobs(predictor):
    case = CASES["tiny"]
    recorded = [dict(step)[token] for step, token in zip(case["logprobs"], case["token_ids"], strict=True)]
    assert predictor.score(case["messages"], case["token_ids"]) == pytest.approx(recorded, abs=TOLERANCE)
    assert predictor.score(case["messages"], []) == []


@pytest.mark.parametrize("budget", [1, 17, 2048])
def test_a_long_score_agrees_with_generation_although_its_tokens_are_cached(budget):
    chat = ask("word " * 40)
    params = SamplingParams(seed=1, temperature=2, max_tokens=150, ignore_eos=True, logprobs=0)
    with load(max_num_batched_tokens=budget) as predictor:
        reply = predictor.chat(chat, params)
        assert predictor.score(chat, reply.token_ids) == pytest.approx(reply.token_logprobs, abs=TOLERANCE)


def test_chat_batch_keeps_the_order_and_a_bounded_window(monkeypatch):
    chats = [ask(f"No. {n}", *[Image.new("RGB", (8, 8), (40 * n, 0, 0))] * (n % 2)) for n in range(7)]
    params = [SamplingParams(temperature=0, max_tokens=9 - n, ignore_eos=True) for n in range(7)]
    with load(max_num_seqs=1) as predictor:
        alone = [predictor.chat(*pair).token_ids for pair in zip(chats, params, strict=True)]
        submit, requests = predictor.engine._loop.submit, []

        def submit_within_window(choices):
            assert all(earlier.finished for earlier in requests[:-1])
            requests.extend(choices)
            submit(choices)

        monkeypatch.setattr(predictor.engine._loop, "submit", submit_within_window)
        assert [reply.token_ids for reply in predictor.chat_batch(chats, params)] == alone
        assert predictor.chat_batch([]) == []


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("chat", (ask("Hi"), {"temperature": 0}), "params must be a SamplingParams"),
        ("chat_batch", ("Hi",), "conversations must be a list"),
        ("chat_batch", ([ask("Hi")] * 70 + [ask("Hi", b"text")],), r"conversations\[70\]: .*image"),
        ("chat_batch", ([ask("Hi"), ask("Hi", CUT_OFF)],), r"conversations\[1\]: image 1: .*truncated"),
        ("stream", (ask("Hi", CUT_OFF),), "image 1: .*truncated"),
        ("chat_batch", ([ask("Hi")], [SHORT, SHORT]), "1 conversations but 2 params"),
        ("chat_batch", ([ask("Hi")] * 2, [SHORT, 5]), "params must be a SamplingParams"),
        ("generate", ([],), "empty"),
        ("generate", (b"Hi",), "list of token ids"),
        ("generate", ([640],), "from 0 to 639"),
        ("generate", ("Hi", "cat.png"), "images must be a list"),
        ("generate", ("<image>",), "1 <image> placeholder"),
        ("score", (ask("Hi"), [-1]), "from 0 to 639"),
        ("score", (ask("Hi"), [5] * 4090), "too long"),
    ],
)
def test_a_bad_call_runs_nothing(predictor, monkeypatch, method, arguments, message):
    monkeypatch.setattr(predictor.engine._loop, "submit", lambda _: pytest.fail("submitted"))
    with pytest.raises(InputError, match=message):
        getattr(predictor, method)(*arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("device", "tpu"),
        ("dtype", "int8"),
        ("quantization", "fp8"),
        ("max_model_len", 1),
        ("max_num_seqs", 0),
        ("max_num_batched_tokens", 1.5),
        ("enable_prefix_caching", "false"),
        ("kv_cache_bytes", 1),
        ("mm_processor_kwargs", {"colour": 1}),
        ("num_threads", 0),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=name):
        load(**{name: value})
