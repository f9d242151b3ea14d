"""Requests with any of FastDeploy's fields, set to values at their edges and beyond."""

from fastdeploy.entrypoints.openai.protocol import ChatCompletionRequest, CompletionRequest

from fastdeploy_vl.plugin.frontend.admission import ADDED
from tests.in_fastdeploy.serving import CHAT, COMPLETIONS, saying

_WHOLE = [0, 1, 2, 3, -1, -2, 21, 600, 4096, 10**6, 2**31, 2**63, 10**30]
_REAL = [0, 1e-45, 1e-6, 0.5, 1, 2, -0.5, -2, 1e38, 1e300]
_TEXTS = ["", " ", "a", "default", "é猫🙂", "\0", "<image>", "{{ x", "[a-z]{2}", "(", "a_1", "x" * 5000]
_IDS = [[], [0], [5, 6, 7], [-1], [10**6], [[5], [6, 7]], [[]], list(range(500)), [5] * 5000]
_SCHEMAS = [{}, {"type": "string"}, {"enum": []}, {"$ref": "#"}, {"type": "nothing"}, {"const": "\0"}, False]
_ANYTHING = [*_WHOLE, *_REAL, *_TEXTS, *_IDS, *_SCHEMAS, None, True, [None], [""], _TEXTS, {"a": {"b": []}}]
_BY_TYPE = {"int]]": _IDS, "str]]": [[], ["a"], _TEXTS[1:-1], ["ab cd"] * 300], "bool": [True, False]}
_BY_TYPE |= {"int": _WHOLE, "float": _REAL, "str": _TEXTS}
_BY_NAME = {
    "response_format": [
        *({"type": kind} for kind in ("text", "json_object", "json_schema", "structural_tag")),
        *({"type": "json_schema", "json_schema": {"name": "a", "schema": schema}} for schema in _SCHEMAS),
    ],
    "guided_json": [*_SCHEMAS, '{"type": "integer"}'],
    "guided_grammar": [
        'root ::= "a" | "b"',
        'start: "a"+',
        "root ::= root",
        "start: other",
        "start: <[99999]>",
    ],
    "stream_options": [{"include_usage": True}, {"continuous_usage_stats": True}],
    "logit_bias": [{"5": 100}, {"5": -100, "6": 1e9}, {"99999": 1}, {"-1": 1}],
    "logits_processors_args": [{"logit_bias": {"5": 1}}, {"logit_bias": [5]}, {"fastdeploy_vl": {"a": 1}}],
    "chat_template_kwargs": [{"enable_thinking": True}, {"add_generation_prompt": False}],
    "metadata": [{"max_tokens": -1, "prompt_token_ids": [10**6]}],
    "suffix": [{"prompt_token_ids": [10**6]}],
    "disaggregate_info": [{"role": "prefill"}],
    "mm_processor_kwargs": [{}, {"size": 1}],
    "messages": [[{"role": "tool"}], saying(None), saying([{"type": "video_url"}]), saying([{}]), saying("")],
}


def random_body(random):
    route, model = random.choice([(CHAT, ChatCompletionRequest), (COMPLETIONS, CompletionRequest)])
    body = {"messages": saying("Hi")} if route == CHAT else {"prompt": "Hi"}
    body |= {"max_tokens": 6, "stream": random.random() < 0.5}
    for name in random.sample(sorted({*model.model_fields, *ADDED}), random.randint(1, 3)):
        declared = str(model.model_fields[name].annotation) if name in model.model_fields else "bool"
        fitting = _BY_NAME.get(name) or next((v for key, v in _BY_TYPE.items() if key in declared), _ANYTHING)
        body[name] = random.choice(fitting if random.random() < 0.8 else _ANYTHING)
    if body["max_tokens"] != 6 or "max_completion_tokens" in body:
        body.setdefault("stop_token_ids", list(range(500)))  # or the reply would fill the context
    return route, body
