import asyncio

import openai
import pytest

from fastdeploy_vl import SamplingParams
from fastdeploy_vl.engine.tasks import ReplyPlan
from tests.server.serving import NAME, body, data_url, png, refusal, user

HELLO = user("Hello")


def text_of(completion):
    return completion.choices[0].message.content


def test_200_requests_at_once_get_the_predictors_text_and_the_bad_ones_fail_alone(ocr):
    good = [user(f"Page {n}", *[data_url(png(n * 20))] * (n % 3)) for n in range(9)]
    expected = [
        reply.text for reply in ocr.model.chat_batch(good, SamplingParams(temperature=0, max_tokens=4))
    ]
    assert len(set(expected)) > 1
    bad = [user("?", data_url(b"no image")), [{"role": "king", "content": "?"}]]

    async def one(client, n):
        messages = bad[n // 10 % 2] if n % 10 == 9 else good[n % 10]
        try:
            if n // 20 % 2:
                return text_of(await client.chat.completions.create(**body(messages)))
            chunks = await client.chat.completions.create(**body(messages, stream=True))
            return "".join([chunk.choices[0].delta.content async for chunk in chunks])
        except openai.BadRequestError:
            return 400

    async def everyone():
        transport = openai.DefaultAsyncHttpxClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{ocr.url}/v1", api_key="none", max_retries=0, http_client=transport
        ) as client:
            return await asyncio.gather(*(one(client, n) for n in range(200)))

    assert asyncio.run(everyone()) == [*expected, 400] * 20
    ocr.wait_until_idle()


def test_a_completion_has_the_predictors_usage_and_logprobs(ocr):
    reply = ocr.model.chat(HELLO, SamplingParams(temperature=0, max_tokens=6, logprobs=3))
    completion = ocr.create(max_completion_tokens=6, logprobs=True, top_logprobs=3)
    [choice], usage, prompt = completion.choices, completion.usage, len(reply.prompt_token_ids)
    assert (completion.model, choice.message.content, choice.finish_reason) == (NAME, reply.text, "length")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 6, prompt + 6)
    steps = choice.logprobs.content
    assert [step.logprob for step in steps] == pytest.approx(reply.token_logprobs, abs=1e-5)
    assert b"".join(bytes(step.bytes) for step in steps).decode(errors="replace") == reply.text
    for step, best in zip(steps, reply.logprobs, strict=True):
        assert [top.logprob for top in step.top_logprobs] == pytest.approx([*best.values()], abs=1e-5)


def test_a_stream_adds_up_to_the_completion(ocr):
    fields = {"n": 2, "seed": 5, "temperature": 1.5, "logprobs": True, "max_tokens": 8}
    whole = ocr.create(**fields)
    *chunks, last = ocr.create(**fields, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert {(chunk.id, chunk.usage) for chunk in chunks} == {(last.id, None)}
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        streamed = [step.bytes for part in own[1:] for step in part.logprobs.content]
        assert streamed == [step.bytes for step in choice.logprobs.content]


def test_a_stream_is_server_sent_events_and_can_count_as_it_goes(ocr):
    response = ocr.post(stream=True, stream_options={"include_usage": True, "continuous_usage_stats": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("}\n\ndata: [DONE]\n\n")
    assert '"completion_tokens":1,' in response.text


def test_the_choices_seeds_count_up(ocr):
    texts = [choice.message.content for choice in ocr.create(n=3, seed=7, temperature=2).choices]
    each = [SamplingParams(temperature=2, max_tokens=4, seed=seed) for seed in (7, 8, 9)]
    assert texts == [reply.text for reply in ocr.model.chat_batch([HELLO] * 3, each)]
    assert len(set(texts)) == 3


@pytest.mark.parametrize("form", [str, lambda stop: ["never", stop]])
def test_stop(ocr, form):
    text = text_of(ocr.create(max_tokens=8))
    [choice] = ocr.create(max_tokens=8, stop=form(text[-3:])).choices
    assert (choice.message.content, choice.finish_reason) == (text.partition(text[-3:])[0], "stop")


@pytest.mark.parametrize(
    "fields",
    [
        {"top_k": 2},
        {"top_p": 0},
        {"min_p": 0.9},
        {"repetition_penalty": 50, "temperature": 0},
        {"frequency_penalty": 2, "temperature": 0},
        {"presence_penalty": 2, "temperature": 0},
    ],
    ids=str,
)
def test_sampling_fields_have_their_effect(ocr, fields):
    usual = {"temperature": fields.get("temperature", 2), "seed": 1, "max_tokens": 12}
    text = text_of(ocr.create(**usual, extra_body=fields))
    assert text == ocr.model.chat(HELLO, SamplingParams(**usual | fields)).text
    assert text != text_of(ocr.create(**usual))


def test_fields_for_special_tokens_have_their_effect(ocr, monkeypatch):
    first, second = ocr.model.chat(HELLO, SamplingParams(temperature=0, max_tokens=2)).token_ids
    assert ocr.post(stop_token_ids=[second]).json()["usage"]["completion_tokens"] == 2
    processor = ocr.model.engine.processor
    monkeypatch.setattr(processor.tokenizer, "special_ids", frozenset([first]))
    shown = [text_of(ocr.create(max_tokens=1, extra_body={"skip_special_tokens": s})) for s in (True, False)]
    assert shown == ["", processor.tokenizer.decode([first])]
    monkeypatch.setitem(vars(processor), "stop_ids", [second])
    assert [ocr.post(ignore_eos=on).json()["usage"]["completion_tokens"] for on in (False, True)] == [2, 4]


def test_mm_processor_kwargs_apply_to_one_request(ocr):
    messages = user("?", data_url(png()))
    sizes = [
        ocr.post(messages, mm_processor_kwargs=options).json()["usage"]["prompt_tokens"]
        for options in ({"min_pixels": 112 * 112}, None)
    ]
    assert sizes[0] - sizes[1] == 4 * 4 - 2 * 2


def test_fields_that_ask_for_nothing_are_accepted(ocr):
    neutral = {"tools": [], "tool_choice": "auto", "logit_bias": {}, "best_of": 1, "echo": False}
    neutral |= {"user": "me", "store": True, "seed": None, "audio": None, "response_format": {"type": "text"}}
    assert text_of(ocr.create(extra_body=neutral)) == text_of(ocr.create())


@pytest.mark.parametrize(
    ("field", "value"),
    [("tools", [{}]), ("tool_choice", "required"), ("best_of", 2), ("echo", True), ("novel", 0)],
)
def test_unsupported_fields_are_refused(ocr, field, value):
    error = refusal(ocr.post(**{field: value}))
    assert (error["code"], error["param"]) == ("unsupported_parameter", field)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("n", 0), ("n", 33), ("n", True), ("temperature", -1), ("temperature", "1"), ("top_p", 2)],
        *[("max_tokens", 0), ("top_logprobs", 21), ("top_logprobs", 1), ("stop", 5), ("stop", [[]])],
        *[("repetition_penalty", 0), ("stop_token_ids", [-1]), ("response_format", {"type": "song"})],
        *[("seed", -(10**30)), ("mm_processor_kwargs", {"novel": 1}), ("messages", [{}])],
    ],
    ids=str,
)
def test_a_bad_value_is_named_before_any_stream_starts(ocr, field, value):
    assert field in refusal(ocr.post(stream=True, **{field: value}))["message"]


def test_a_request_is_greedy_unless_it_asks_for_sampling(ocr):
    def texts(**fields):
        reply = ocr.post(**{"temperature": None, "max_tokens": 24, "ignore_eos": True} | fields).json()
        return [choice["message"]["content"] for choice in reply["choices"]]

    assert texts() == texts(temperature=0) != texts(seed=1) == texts(seed=1, temperature=1)
    assert texts(seed=1, n=2) == texts(seed=1) + texts(seed=2)
    assert len(set(texts(n=4))) > 1 == len(set(texts(n=4, temperature=0)))


def test_the_models_route_shows_the_identity(ocr, served):
    shown = [server.http.get("/v1/models").json()["data"][0]["identity"] for server in (ocr, served)]
    assert ocr.model.engine.identity() == shown[0] != shown[1]


@pytest.mark.parametrize(
    "content", ["Low tide", [{"type": "text", "text": "Low"}, {"type": "text", "text": " tide"}]]
)
def test_a_prediction_reaches_the_engine_and_changes_no_reply(ocr, monkeypatch, content):
    expected, source, seen = text_of(ocr.create()), ReplyPlan.source, []
    monkeypatch.setattr(
        ReplyPlan, "source", lambda plan, prompt: seen.append(plan.params) or source(plan, prompt)
    )
    assert text_of(ocr.create(prediction={"type": "content", "content": content})) == expected
    assert [params.prediction for params in seen] == ["Low tide"]
    with pytest.raises(openai.BadRequestError, match="prediction"):
        ocr.create(prediction={"type": "content", "content": 7})
