import gc
import json
import select
import socket
import weakref

import jsonschema
import numpy as np
import pytest

from fastdeploy_vl import InputError, Predictor, SamplingParams
from fastdeploy_vl.decoding.grammar import Grammar, schema_grammar
from tests.support import ask, checkpoint_of

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 4},
        "kind": {"enum": ["猫", "é b"]},
        "box": {"type": "array", "items": {"$ref": "#/$defs/side"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "kind", "box"],
    "additionalProperties": False,
    "$defs": {"side": {"type": "integer", "minimum": -3, "maximum": 40}},
}


def load(fixture):
    return Predictor(checkpoint_of(fixture), device="cpu", num_threads=1, kv_cache_bytes=16 << 20)


def following(schema, **params):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    return SamplingParams(**{"response_format": wanted, "max_tokens": 500, "seed": 0} | params)


def chain(length, link):
    links = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.fixture(scope="module")
def predictor():
    """Sentencepiece with byte fallback, and added tokens that are not special."""
    with load("paddleocr-vl") as loaded:
        yield loaded


@pytest.fixture(scope="module", params=["paddleocr-vl", "dots-ocr", "smolvlm", "deepseek-vl2-mha"])
def each(request):
    with load(request.param) as loaded:
        yield loaded


def test_greedy_and_sampled_replies_are_valid(each):
    ways = [{"temperature": 0}, {"top_p": 0.5}, {"temperature": 9}, {"skip_special_tokens": False, "seed": 1}]
    for reply in each.chat_batch([ask("Hi")] * len(ways), [following(SCHEMA, **way) for way in ways]):
        assert reply.finish_reason == "stop"
        jsonschema.validate(json.loads(reply.text), SCHEMA)


def test_fixed_text_may_spell_an_added_token(each):
    text = "<fcel></s><tool_call><|endoftext|><image>\u2581"
    assert json.loads(each.chat(ask("Hi"), following({"const": text})).text) == text


def test_every_stop_token_ends_the_json_and_none_comes_early(each):
    processor = each.engine.processor
    size = processor.tokenizer.backend.get_vocab_size()
    grammar = Grammar(schema_grammar({"type": "string"}, "it"), processor, frozenset(), "it")
    quote = processor.tokenizer.encode('"')[0]
    grammar.advance(quote)
    inside = grammar.allowed(size + 100)
    assert inside[quote]
    assert not inside[[*processor.tokenizer.special_ids, *range(size, size + 100)]].any()
    grammar.advance(quote)
    assert set(np.flatnonzero(grammar.allowed(size + 100))) == processor.stop_ids


def test_token_bytes_add_up_to_the_text(each):
    tokenizer = each.engine.processor.tokenizer
    bytes_of, size = each.engine.processor.token_bytes, tokenizer.backend.get_vocab_size()
    text = "".join(map(chr, range(300))) + " the 猫🙂<fcel><tool_call>"
    assert b"".join(map(bytes_of, tokenizer.encode(text))) == text.encode()
    for token in range(size):
        assert bytes_of(token).decode(errors="replace") == tokenizer.decode([token])
    assert bytes_of(size) == b""


@pytest.mark.parametrize(
    ("space", "most"),
    [(" ", 1), ("\n", 1), ("\n" + " " * 99, 21), ("\t", 0)],
    ids=["spaces", "lines", "indent", "tabs"],
)
def test_white_space_is_bounded(predictor, space, most):
    processor = predictor.engine.processor
    grammar = Grammar(schema_grammar({"type": "object"}, "it"), processor, frozenset(), "it")
    grammar.advance(processor.tokenizer.encode("{")[0])
    tokens = [processor.tokenizer.id_of(f"<0x{byte:02X}>") for byte in (space * 99).encode()[:99]]
    taken = 0
    while taken < len(tokens) and grammar.allowed(1000)[tokens[taken]]:
        grammar.advance(tokens[taken])
        taken += 1
    assert taken == most


REFUSED = {
    "bad type": ({"type": "text"}, "cannot be enforced"),
    "bad pattern": ({"type": "string", "pattern": "("}, "regex"),
    "unsupported": ({"uniqueItems": True}, r'enforced: Unimplemented keys: \["uniqueItems"\]$'),
    "lenient": ({"uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
    "unknown format": ({"type": "string", "format": "colour"}, "Unknown format"),
    "unsatisfiable": ({"type": "integer", "minimum": 2, "maximum": 1}, "Unsatisfiable"),
    "only itself": ({"$ref": "#"}, "cannot be enforced"),
    "dangling": ({"$ref": "#/$defs/none"}, "cannot be enforced"),
    "vast integer": ({"const": 10**40 + 1}, "bad schema"),
    "surrogate": ({"const": "\ud800"}, "bad schema"),
    "nan": ({"const": float("nan")}, "not JSON"),
    "exponential": (
        {"allOf": [{"anyOf": [{"required": [f"a{i}"]}, {"required": [f"b{i}"]}]} for i in range(30)]},
        "too large",
    ),
    "long": ({"const": "x" * 2**17}, "131,072 characters"),
    "many values": ({"required": [f"p{i}" for i in range(4000)]}, "4,000 JSON values"),
    "long chain": (chain(500, lambda next_: {"items": next_}), "1,000 objects"),
    "many patterns": ({"allOf": [{"pattern": "a"}] * 11}, "10 patterns"),
    "long pattern": ({"patternProperties": {"a" * 2001: {}}}, "2,000 characters"),
}


@pytest.mark.parametrize(("schema", "cause"), REFUSED.values(), ids=REFUSED)
def test_refused_schemas(predictor, schema, cause):
    with pytest.raises(InputError, match=cause):
        predictor.chat(ask("Hi"), following(schema))


@pytest.mark.parametrize(
    "schema",
    [chain(990, lambda next_: next_), {"enum": list(range(5000))}],
    ids=["references", "enum"],
)
def test_large_schemas_within_the_limits(predictor, schema):
    assert json.loads(predictor.chat(ask("Hi"), following(schema)).text) in schema.get("enum", [None])


def test_a_recursive_schema(predictor):
    schema = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "maxItems": 1}
    jsonschema.validate(json.loads(predictor.chat(ask("Hi"), following(schema)).text), schema)


def test_a_remote_reference_is_not_fetched(predictor, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with pytest.raises(InputError, match="cannot be enforced"):
            predictor.chat(ask("Hi"), following({"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/s"}))
        assert not select.select([listener], [], [], 0)[0]


def test_the_vocabulary_does_not_keep_the_tokenizer_alive():
    with load("smolvlm") as predictor:
        predictor.chat(ask("Hi"), following({"type": "null"}))
        tokenizer = weakref.ref(predictor.engine.processor.tokenizer)
    del predictor
    gc.collect()
    assert tokenizer() is None
