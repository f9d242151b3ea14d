"""What vLLM's and SGLang's clients send, through the `openai` package and the same in Python."""

import json
import re

import openai
import pytest

from fastdeploy_vl import SamplingParams
from tests.server.serving import NAME, refusal, user

QUESTION = user("Describe the harbour.")
PROMPT = "<|im_start|>User: Describe the harbour.<end_of_utterance>\nAssistant:"
SCHEMA = {
    "type": "object",
    "properties": {"paid": {"type": "boolean"}},
    "required": ["paid"],
    "additionalProperties": False,
}
PAID = r'\s*\{\s*"paid"\s*:\s*(true|false)\s*\}\s*'


def both(served, max_tokens=16, **fields):
    """The predictor's reply, which the server's must equal."""
    reply = served.model.chat(QUESTION, SamplingParams(max_tokens=max_tokens, **fields))
    found = served.create(QUESTION, max_tokens=max_tokens, extra_body=fields)
    assert (found.choices[0].message.content, found.usage.completion_tokens) == (
        reply.text,
        len(reply.token_ids),
    )
    return reply


def complete(served, prompt=PROMPT, **fields):
    return served.client.completions.create(model=NAME, prompt=prompt, **fields)


def test_min_tokens_holds_back_stop_tokens_and_strings(served):
    free = both(served)
    for stop in ({"stop_token_ids": free.token_ids[2:3]}, {"stop": [free.text[0]]}):
        assert (
            len(both(served, **stop).token_ids) <= 3 < 9 <= len(both(served, min_tokens=9, **stop).token_ids)
        )
    assert "min_tokens" in refusal(served.post(min_tokens=5))["message"]


def test_logit_bias(served):
    first = both(served).token_ids[0]
    assert set(both(served, logit_bias={"77": 100}).token_ids) == {77}
    assert first not in both(served, logit_bias={str(first): -100}, repetition_penalty=1.1).token_ids
    for bias in ({"99999": 1}, {"a": 1}, {"5": 101}, {"5": "1"}):
        assert "logit_bias" in refusal(served.post(logit_bias=bias))["message"]


def test_the_rule_against_repeats_comes_in_vllm_xargs(served):
    letter, other = (served.model.tokenizer.encode(each, add_special_tokens=False)[-1] for each in "qz")
    looping = {"max_tokens": 8, "logit_bias": {str(letter): 100, str(other): 50}}

    def texts(**vllm_xargs):
        extra = {"vllm_xargs": vllm_xargs}
        chat = served.create(QUESTION, n=2, seed=1, extra_body=extra, **looping)
        completion = complete(served, extra_body=extra, **looping)
        return {*(choice.message.content for choice in chat.choices), completion.choices[0].text}

    assert texts(ngram_size=3, window_size=5) == {"qqqzqqqz"}
    assert texts(ngram_size=3, whitelist_token_ids=[letter]) == texts(window_size=5) == {"q" * 8}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"vllm_xargs": {"ngram_size": 3, "top_k": 1}}, "'vllm_xargs.top_k' is not supported"),
        ({"vllm_xargs": [3]}, "vllm_xargs must be an object"),
        ({"vllm_xargs": {"ngram_size": 0}}, "ngram_size"),
        ({"vllm_xargs": {"ngram_size": 10**9}}, "1024"),
        ({"vllm_xargs": {"ngram_size": 3, "whitelist_token_ids": ["<td>"]}}, "whitelist_token_ids"),
        ({"vllm_xargs": {"ngram_size": 3}, "ngram_size": 4}, "give ngram_size once"),
    ],
    ids=str,
)
def test_wrong_vllm_xargs_are_refused_by_name(served, fields, message):
    assert message in refusal(served.post(**fields))["message"]


def test_a_bad_word_loses_only_its_last_token(served):
    tokenizer, word = served.model.tokenizer, "zq"
    first, last = tokenizer.encode(word, add_special_tokens=False)
    pushed = {"logit_bias": {str(first): 100, str(last): 100}, "frequency_penalty": 2}
    assert word in both(served, **pushed).text
    banned = both(served, bad_words=[word], **pushed)
    assert word not in banned.text
    assert first in banned.token_ids


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": ["a (b)", 'c"\\']}, r'a \(b\)|c"\\'),
        ({"guided_regex": r"[A-C]/\d{20}"}, "[A-C]/[0-9]{20}"),
        ({"guided_grammar": '?start: "SELECT " column\ncolumn: "a" | "b"'}, "SELECT [ab]"),
        ({"guided_json": SCHEMA}, PAID),
        ({"guided_json": json.dumps(SCHEMA)}, PAID),
        ({"guided_grammar": 'root ::= "yes" | "no"'}, "yes|no"),
        ({"structured_outputs": {"choice": ["é", "猫"], "disable_fallback": False}}, "é|猫"),
        ({"structured_outputs": {"regex": "x{3}"}}, "xxx"),
        ({"structured_outputs": {"json": SCHEMA}}, PAID),
    ],
    ids=str,
)
def test_constraints(served, fields, pattern):
    assert re.fullmatch(pattern, both(served, 200, **fields).text)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "("},
        {"guided_choice": []},
        {"guided_json": "{"},
        {"structured_outputs": {"structural_tag": "x"}},
        {"guided_regex": "a", "guided_choice": ["a"]},
        {"continue_final_message": True, "add_generation_prompt": True},
        {"prompt_logprobs": 1, "stream": True},
    ],
    ids=str,
)
def test_mistakes(served, fields):
    refusal(served.post(**fields))


def test_harmless_fields_and_sglangs_names(served):
    harmless = {
        "add_generation_prompt": True,
        "add_special_tokens": False,
        "spaces_between_special_tokens": False,
        "priority": 3,
    }
    harmless |= {
        "chat_template_kwargs": {"enable_thinking": False},
        "separate_reasoning": True,
        "length_penalty": 1.0,
    }
    assert served.create(extra_body=harmless).choices == served.create().choices
    assert served.create(extra_body={"regex": "ab"}).choices[0].message.content == "ab"


def test_a_salt_divides_the_cache(served):
    def cached(salt):
        reply = served.create(user("a secret " * 50), extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    assert list(map(cached, ["a", "a", "b"])) == [False, True, False]


def test_a_final_message_is_closed_or_continued(served):
    def text(messages, **fields):
        ids = served.http.post("/tokenize", json={"messages": messages, **fields}).json()["tokens"]
        assert served.create(messages, extra_body=fields).usage.prompt_tokens == len(ids)
        return served.http.post("/detokenize", json={"tokens": ids}).json()["prompt"]

    assert text(QUESTION) == PROMPT
    assert text(QUESTION, add_generation_prompt=False) == PROMPT.removesuffix("Assistant:")
    begun = [*QUESTION, {"role": "assistant", "content": [{"type": "text", "text": "It is"}]}]
    assert text(begun, continue_final_message=True) == f"{PROMPT} It is"


def test_tokenize_counts_what_does_not_fit(served):
    reply = served.http.post("/tokenize", json={"prompt": "sea " * 20_000, "return_token_strs": True}).json()
    assert reply["count"] == len(reply["token_strs"]) > reply["max_model_len"] == served.model.max_model_len
    refusal(served.http.post("/tokenize", json={}))
    refusal(served.http.post("/detokenize", json={"tokens": [-1]}))


def test_prompt_logprobs_are_the_scores_of_the_prompt(served):
    reply = served.model.chat(user("sea " * 70), SamplingParams(max_tokens=3))  # which fills the cache
    ids = reply.prompt_token_ids + reply.token_ids
    scores = served.model.score(user("sea " * 70), reply.token_ids)
    own = served.model.generate(ids, params=SamplingParams(max_tokens=1, prompt_logprobs=2)).prompt_logprobs
    assert (len(own), own[0]) == (len(ids), None)
    assert [own[place][ids[place]] for place in (-3, -2, -1)] == pytest.approx(scores, abs=0.01)
    [choice] = complete(served, ids, max_tokens=1, extra_body={"prompt_logprobs": 2}).choices
    for token, found, expected in list(zip(ids, choice.prompt_logprobs, own, strict=True))[1:]:
        assert {int(key): entry["logprob"] for key, entry in found.items()} == expected
        assert sorted(entry["rank"] for entry in found.values() if entry["rank"]) == [1, 2]
        assert str(token) in found
    chat = served.create(user("sea " * 70), extra_body={"prompt_logprobs": 2})
    assert [list(entry or ()) for entry in chat.prompt_logprobs] == [
        list(entry or ()) for entry in choice.prompt_logprobs[:-3]
    ]


def test_completions_continue_texts_and_ids_as_chat_does(served):
    reply = both(served)
    for prompt in (PROMPT, reply.prompt_token_ids):
        assert [choice.text for choice in complete(served, prompt).choices] == [reply.text]
        assert "".join(chunk.choices[0].text for chunk in complete(served, prompt, stream=True)) == reply.text


def test_null_max_tokens_is_no_limit(served):
    fields = {"prompt": PROMPT, "guided_regex": "(ab ){40}"}
    reasons = [
        served.http.post("/v1/completions", json=fields | limit).json()["choices"][0]["finish_reason"]
        for limit in ({}, {"max_tokens": None})
    ]
    assert reasons == ["length", "stop"]


def test_several_prompts_with_several_choices(served):
    prompts, fields = ["One", "Two and three"], {"n": 2, "seed": 5, "max_tokens": 3, "echo": True}
    together, apart = (
        complete(served, prompts, **fields),
        [complete(served, prompt, **fields) for prompt in prompts],
    )
    texts = [choice.text for reply in apart for choice in reply.choices]
    assert [(choice.index, choice.text) for choice in together.choices] == list(enumerate(texts))
    assert together.usage.total_tokens == sum(reply.usage.total_tokens for reply in apart)
    streamed = [chunk.choices[0] for chunk in complete(served, prompts, stream=True, **fields)]
    assert ["".join(c.text for c in streamed if c.index == index) for index in range(4)] == texts
    for prompt in ([], "", [[]], [10**6], ["a"] * 1025):
        with pytest.raises(openai.BadRequestError):
            complete(served, prompt)


def test_an_echo_with_logprobs_scores_a_text(served):
    text = "The tide comes in."
    [alone], [longer] = (
        complete(served, text, echo=True, logprobs=1, max_tokens=count).choices for count in (0, 2)
    )
    tokens, count = alone.logprobs.tokens, len(alone.logprobs.tokens)
    assert alone.text == "".join(tokens) == text
    assert alone.logprobs.text_offset == [len("".join(tokens[:place])) for place in range(count)]
    assert alone.logprobs.token_logprobs[0] is None
    assert longer.logprobs.token_logprobs[:count] == alone.logprobs.token_logprobs
    assert (
        longer.logprobs.token_logprobs[count:]
        == complete(served, text, logprobs=0, max_tokens=2).choices[0].logprobs.token_logprobs
    )
    for token, logprob, best in list(
        zip(tokens, alone.logprobs.token_logprobs, alone.logprobs.top_logprobs, strict=True)
    )[1:]:
        assert best[token] == logprob


def test_offsets_skip_an_added_start_token_and_count_characters(serve):
    text = "猫é x"
    [choice] = complete(serve("deepseek-vl2-mha"), text, echo=True, logprobs=0, max_tokens=0).choices
    offsets = choice.logprobs.text_offset
    assert (choice.text, offsets[:2], text[offsets[-1] :]) == (text, [0, 0], choice.logprobs.tokens[-1])


def test_a_continued_message_gets_no_space(serve):
    messages = [*QUESTION, {"role": "assistant", "content": '{"name": "Jo'}]
    http = serve("deepseek-vl-hf").http
    ids = http.post("/tokenize", json={"messages": messages, "continue_final_message": True}).json()["tokens"]
    assert http.post("/detokenize", json={"tokens": ids}).json()["prompt"].endswith('"Jo')
