"""What each field of a request does, on a model of ours and on FastDeploy's own PaddleOCR-VL."""

import contextlib
import json
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest
from fastdeploy.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest

from fastdeploy_vl.core.params import NO_REPEAT_FIELDS
from fastdeploy_vl.models.registry import open_family
from fastdeploy_vl.plugin.frontend import admission
from tests.in_fastdeploy.messages import inlined
from tests.in_fastdeploy.sandbox import ROOT
from tests.in_fastdeploy.serving import CHAT, COMPLETIONS, events, saying, serving
from tests.reply_cases import DEAD_END, DEAD_END_MESSAGE, reply_cases
from tests.server.serving import wait_until
from tests.support import IMAGES, cases_of, checkpoint_of

SCHEMA = {
    "type": "object",
    "properties": {"paid": {"type": "boolean"}, "unit": {"enum": ["kg", "€"]}},
    "required": ["paid", "unit"],
    "additionalProperties": False,
}
KEY = "a-key-from-the-environment"
PIXELS, PLACES, CONTEXT = 2_000_000, 8, 2048
PREDICT = """
import json, sys
from fastdeploy_vl import Predictor, SamplingParams

model, messages, overrides, params = json.loads(sys.argv[1])
with Predictor(model, dtype="float32", mm_processor_kwargs=overrides) as predictor:
    reply = predictor.chat(messages, SamplingParams(temperature=0, max_tokens=16, **params))
print(json.dumps({"prompt_token_ids": reply.prompt_token_ids, "token_ids": reply.token_ids}))
"""


def predicted(fixture, case, overrides=None, **params):
    """In another process, since in this one the CPU passes for a GPU."""
    request = json.dumps([str(checkpoint_of(fixture)), case["messages"], overrides, params])
    return json.loads(subprocess.check_output([sys.executable, "-c", PREDICT, request]))


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("smolvlm", marks=pytest.mark.xdist_group("smolvlm server")),
        pytest.param("paddleocr-vl", marks=[pytest.mark.xdist_group("paddleocr server"), pytest.mark.slow]),
    ],
)
def fixture(request):
    return request.param


@pytest.fixture(scope="module")
def server(fixture, tmp_path_factory):
    flags = "--enable-logprob", f"--max-image-pixels={PIXELS}", f"--max-model-len={CONTEXT}"
    flags += (f"--max-concurrency={PLACES}", "--workers=1")
    with serving(checkpoint_of(fixture), tmp_path_factory.mktemp("server"), *flags, FD_API_KEY=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def case(fixture):
    return cases_of(fixture)["landscape"]


@pytest.fixture(scope="module")
def processor(fixture):
    return open_family(checkpoint_of(fixture)).processor()


def test_the_manual_gives_every_field_its_fate():
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("fastdeploy", "server", "api"))
    fields = {*ChatCompletionRequest.model_fields, *CompletionRequest.model_fields, *admission.ADDED}
    fields |= set(NO_REPEAT_FIELDS)
    assert sorted(fields - set(re.findall(r"`(\w+)`", manual))) == []


def test_recorded_logprobs(server, fixture):
    with ThreadPoolExecutor(7) as pool:
        list(pool.map(lambda case: server.assert_recorded(case, logprobs=True), cases_of(fixture).values()))


def test_top_logprobs(server, case):
    first = server.choices(case, logprobs=True, top_logprobs=5)[0]["logprobs"]["content"][0]
    found = [entry["logprob"] for entry in first["top_logprobs"]]
    assert found == pytest.approx([logprob for _, logprob in case["logprobs"][0]], abs=5e-4)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA), "temperature": 1.5, "n": 3, "seed": 1},
    ],
    ids=["response_format", "guided_json", "sampled"],
)
def test_a_schema_is_enforced_and_binds_no_other_request(server, case, fields):
    with ThreadPoolExecutor(1) as pool:
        guided = pool.submit(server.choices, case, max_tokens=400, **fields)
        server.assert_recorded(case, logprobs=True)
    assert len(guided.result()) == fields.get("n", 1)
    for choice in guided.result():
        jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)
        assert choice["finish_reason"] == "stop"


def test_json_object(server, case, processor):
    closing = {str(processor.tokenizer.encode(mark)[-1]): 50 for mark in '"}'}  # the model talks noise
    text = server.text(case, response_format={"type": "json_object"}, logit_bias=closing, max_tokens=400)
    assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_regex": "[0-9]{3}/[a-c]"}, "[0-9]{3}/[a-c]"),
        ({"guided_choice": ['a "b"', "猫|.*"]}, r'a "b"|猫\|\.\*'),
        ({"guided_grammar": 'root ::= "x" ("1" | "2") "y"'}, "x[12]y"),
        ({"guided_grammar": 'start: "x" /[12]/ "y"'}, "x[12]y"),
    ],
    ids=["regex", "choice", "GBNF", "Lark"],
)
def test_guided_fields(server, case, fields, pattern):
    assert re.fullmatch(pattern, text := server.text(case, max_tokens=40, **fields))
    assert server.streamed(case, max_tokens=40, **fields) == text
    reply = server.http.post(COMPLETIONS, json={"prompt": "Hi", "max_tokens": 40} | fields).json()
    assert re.fullmatch(pattern, reply["choices"][0]["text"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"guided_json": {"type": "nothing"}}, "guided_json"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_grammar": "start: " + "(" * 20000 + '"a"' + ")" * 20000}, "guided_grammar"),
        ({"response_format": {"type": "json_object"}, "guided_choice": ["a"]}, "only one of"),
        ({"structural_tag": "{}"}, "not supported"),
        ({"prompt_logprobs": 1}, "not supported"),
        ({"no_such_field": 1}, "not supported"),
        ({"vllm_xargs": {"no_such_key": 1}}, "vllm_xargs.no_such_key"),
        ({"vllm_xargs": {"ngram_size": "30"}}, "ngram_size"),
        ({"chat_template": "{{ messages }}"}, "own format"),
        ({"prompt_token_ids": [10**6]}, "token ids"),
        ({"bad_words_token_ids": [10**6]}, "bad_words_token_ids"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"n": 10**6}, "n must be"),
        ({"messages": saying("one two three " * 2000)}, "too long"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_refusals(server, case, fields, message):
    server.assert_refused(case, message, **fields)
    server.assert_recorded(case)


def test_a_file_is_not_opened(server, case):
    """FastDeploy's own processor for PaddleOCR-VL would open it."""
    image = {"type": "image_url", "image_url": {"url": (IMAGES / "tiny.png").as_uri()}}
    server.assert_refused(case, "opens no files", messages=saying([image]))


def test_the_shared_cases_of_a_replys_rules(server, fixture, case):
    for name, (fields, *expected) in reply_cases(fixture).items():
        whole = server.post(case, logprobs=True, **fields).json()
        (choice,) = whole["choices"]
        ids, text = choice["message"]["completion_token_ids"], choice["message"]["content"]
        assert [ids, text, choice["finish_reason"]] == expected, name
        assert whole["usage"]["completion_tokens"] == len(choice["logprobs"]["content"]) == len(ids), name

        pieces = [event["choices"][0] for event in events(server.post(case, stream=True, **fields))]
        ids = [token for piece in pieces for token in piece["delta"].get("completion_token_ids") or ()]
        text = "".join(piece["delta"]["content"] for piece in pieces)
        assert [ids, text, pieces[-1]["finish_reason"]] == expected, name


def test_vllms_rule_against_repeats_follows_each_choice(server, case, processor):
    letter, other = (processor.tokenizer.encode(each)[-1] for each in "qz")
    rule = {"ngram_size": 3, "window_size": 5, "whitelist_token_ids": [other]}
    choices = server.choices(case, n=2, max_tokens=8, vllm_xargs=rule, logit_bias={letter: 100, other: 50})
    assert [choice["message"]["content"] for choice in choices] == ["qqqzqqqz"] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_completions_end_as_chats_do(server, processor, stream):
    end = max(processor.stop_ids)
    body = {"prompt": ["a", "b"], "n": 2, "max_tokens": 1, "logit_bias": {end: 100}, "stream": stream}
    for ignore_eos, reason in ((False, "stop"), (True, "length")):
        response = server.http.post(COMPLETIONS, json=body | {"ignore_eos": ignore_eos})
        replies = events(response) if stream else [response.json()]
        assert [choice["finish_reason"] for reply in replies for choice in reply["choices"]] == [reason] * 4


def test_a_reply_with_no_token_left_is_an_error(server, case):
    for route, prompt in ((CHAT, {"messages": saying("a")}), (COMPLETIONS, {"prompt": "a"})):
        response = server.http.post(route, json=prompt | DEAD_END)
        assert response.status_code == 400
        assert DEAD_END_MESSAGE in response.json()["error"]["message"]
        (event,) = events(server.http.post(route, json=prompt | DEAD_END | {"stream": True}))
        assert DEAD_END_MESSAGE in event["error"]["message"]
    server.assert_recorded(case)


@pytest.mark.parametrize("room", [1, 3])
def test_a_reply_may_fill_the_context(server, case, processor, room):
    letter = processor.tokenizer.encode("q")[-1]
    body = {"prompt": [5] * (CONTEXT - room), "logit_bias": {letter: 100}}
    (choice,) = server.http.post(COMPLETIONS, json=body).json()["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("q" * room, "length")
    server.assert_recorded(case)


def test_tokens_that_stop_or_are_banned(server, case, processor):
    recorded, second_best = case["token_ids"], case["logprobs"][0][1][0]
    assert server.tokens(case, stop_token_ids=[recorded[4]]) == recorded[: recorded.index(recorded[4]) + 1]
    assert server.tokens(case, bad_words_token_ids=recorded[:1])[0] == second_best
    assert server.tokens(case, logit_bias={recorded[0]: -100})[0] == second_best
    assert (
        server.tokens(case, logits_processors_args={"logit_bias": {second_best: 100}}) == [second_best] * 16
    )
    letter = processor.tokenizer.encode("q")[-1]
    assert server.text(case, logit_bias={letter: 100}) == "q" * 16
    assert "qqq" not in server.text(case, logit_bias={letter: 100}, bad_words=["qqq"])


def test_each_name_of_the_limit(server, case):
    for name in ("max_tokens", "max_completion_tokens", "response_max_tokens"):
        assert server.tokens(case, **{name: 4}) == case["token_ids"][:4]


def test_a_generated_image_token_is_only_a_token(server, case):
    image_token = max(case["prompt_token_ids"], key=case["prompt_token_ids"].count)
    assert server.tokens(case, logit_bias={image_token: 100}) == [image_token] * 16


def test_sampling(server, case):
    def choices(**fields):
        replies = server.choices(case, temperature=1.5, **fields)
        return [tuple(reply["message"]["completion_token_ids"]) for reply in replies]

    assert len({*choices(n=3, seed=7), *choices(n=3, seed=7), *choices(seed=8)}) == 4
    for seed in (-1, 2**63 - 1):
        assert choices(seed=seed) == choices(seed=seed)
    best = [token for token, _ in case["logprobs"][0][:2]]
    assert set(choices(n=24, top_k=2, max_tokens=1, seed=1)) == {(token,) for token in best}
    for narrow in ({"top_k": 1}, {"top_p": 0}, {"min_p": 1}):
        assert choices(**narrow) == [tuple(case["token_ids"])]


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 3}, {"frequency_penalty": -2}, {"presence_penalty": -2}], ids=str
)
def test_penalties_are_the_predictors(server, fixture, case, penalty):
    assert (
        server.tokens(case, **penalty)
        == predicted(fixture, case, **penalty)["token_ids"]
        != case["token_ids"]
    )


def test_prompts_as_tokens_and_as_text(server, fixture):
    case = cases_of(fixture)["text"]
    ids, recorded = case["prompt_token_ids"], case["token_ids"]
    assert server.tokens(case, prompt_token_ids=ids, messages=saying("unread")) == recorded
    assert server.tokens(case, completion_token_ids=recorded[:6], max_tokens=10) == recorded[6:]
    assert server.tokens(case, disable_chat_template=True, messages=saying(case["prompt"])) == recorded
    body = {"prompt": [ids, ids + recorded[:6]], "n": 2, "temperature": 0, "max_tokens": 10}
    choices = server.http.post(COMPLETIONS, json=body | {"return_token_ids": True}).json()["choices"]
    assert [choice["completion_token_ids"] for choice in choices] == [recorded[:10]] * 2 + [recorded[6:]] * 2


def test_usage_in_a_stream(server, case):
    usage = events(server.post(case, stream=True, stream_options={"include_usage": True}))[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(case["prompt_token_ids"]), 16)


@pytest.mark.parametrize(("prompt", "choices"), [("a b", 1), ("a b", 3), (["a b c", "d"], 2)])
def test_a_streamed_completion_has_one_usage(server, prompt, choices):
    body = {"prompt": prompt, "n": choices, "max_tokens": 4, "ignore_eos": True}
    expected = server.http.post(COMPLETIONS, json=body).json()["usage"]
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *pieces, last = events(server.http.post(COMPLETIONS, json=body))
    assert all(piece["choices"] for piece in pieces)
    for count in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert last["usage"][count] == expected[count]


def test_mm_processor_kwargs_within_the_limit_on_pixels(server, fixture, case):
    smaller, larger = {
        "smolvlm": ({"do_image_splitting": False}, {"size": {"longest_edge": 4096}}),
        "paddleocr-vl": (
            {"min_pixels": 784, "max_pixels": 9000},
            {"min_pixels": 3 * PIXELS, "max_pixels": 3 * PIXELS},
        ),
    }[fixture]
    expected = predicted(fixture, case, smaller)
    assert len(expected["prompt_token_ids"]) < len(case["prompt_token_ids"])
    server.assert_recorded(case | expected, mm_processor_kwargs=smaller)
    server.assert_refused(case, f"{PIXELS:,}", mm_processor_kwargs=larger)
    server.assert_refused(case, "no_such_option", mm_processor_kwargs={"no_such_option": 1})
    server.assert_recorded(case)


def test_logprobs_have_the_bytes_of_parts_of_characters(server, case):
    entries = server.choices(case, guided_choice=["猫"], logprobs=True)[0]["logprobs"]["content"][:-1]
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == "猫"
    reply = server.http.post(COMPLETIONS, json={"prompt": "a", "guided_choice": ["猫"], "logprobs": 0}).json()
    assert reply["choices"][0]["logprobs"]["tokens"][:-1] == [entry["token"] for entry in entries]
    assert entries[0]["token"] == r"bytes:\xe7"


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_at_any_moment_keep_no_place_and_no_slot(server, case, stream):
    body = json.dumps({"messages": inlined(case), "stream": stream, "ignore_eos": True, "n": 4})
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {server.key}\r\n"
    for step in range(5 * PLACES):
        with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as client:
            client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
            time.sleep(0.001 * step)
        time.sleep(0.05)
    server.assert_recorded(case)
    generated = re.compile(r"^fastdeploy:generation_tokens_total (.*)", re.M)
    before = generated.search(server.http.get("/metrics").text)[1]
    with ThreadPoolExecutor(PLACES) as pool:
        list(pool.map(server.assert_recorded, [case] * PLACES))
    assert float(generated.search(server.http.get("/metrics").text)[1]) - float(before) <= 17 * (PLACES + 1)


def test_a_full_server_refuses_in_openais_shape(server, case):
    body = {"messages": saying("a"), "stream": True, "ignore_eos": True}
    with contextlib.ExitStack() as streams:
        for _ in range(PLACES):
            assert streams.enter_context(server.http.stream("POST", CHAT, json=body)).is_success
        with pytest.raises(openai.RateLimitError, match="--max-concurrency") as refusal:
            server.openai.completions.create(model="default", prompt="a")
    assert (refusal.value.type, refusal.value.code) == ("rate_limit_error", "queue_full")
    assert refusal.value.response.headers["Retry-After"]
    wait_until(lambda: server.post(case).is_success)


def test_the_key_is_not_among_the_settings_that_anyone_may_read(server):
    response = server.http.get("/config-info")
    assert response.is_success
    assert KEY not in response.text
