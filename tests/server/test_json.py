import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from tests.server.serving import body, refusal


class Place(BaseModel):
    row: int = Field(ge=0, le=9)


class Finding(BaseModel):
    kind: Literal["猫", "dog"]
    place: Place
    sure: bool | None


def asking(schema):
    return {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}


def test_the_openai_package_parses_each_choice(served):
    fields = body(response_format=Finding, max_tokens=400, temperature=1, seed=0, n=2)
    choices = served.client.chat.completions.parse(**fields).choices
    assert [type(choice.message.parsed) for choice in choices] == [Finding] * 2


def test_json_object_asks_for_any_object(served):
    loose = served.create(response_format={"type": "json_object"}, max_tokens=12).choices[0]
    assert loose.message.content.startswith("{")
    assert loose == served.create(response_format=asking({"type": "object"}), max_tokens=12).choices[0]


def test_streamed_logprob_bytes_add_up_to_the_json(served):
    chunks = served.create(
        response_format=asking({"const": "猫 é🙂"}), max_tokens=99, logprobs=True, stream=True
    )
    choices = [chunk.choices[0] for chunk in chunks]
    text = "".join(choice.delta.content or "" for choice in choices)
    *tokens, _stop = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert json.loads(text) == "猫 é🙂"
    assert b"".join(bytes(entry.bytes) for entry in tokens) == text.encode()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "wanted",
    [
        {"type": "xml"},
        {"type": "json_schema"},
        asking({"not": {}}),
        asking({"type": "string", "minLength": 2, "maxLength": 1}),
        asking({"properties": {str(i): {} for i in range(9000)}}),
    ],
    ids=["type", "no schema", "unsupported", "unsatisfiable", "huge"],
)
def test_a_bad_format_is_refused_before_the_reply_starts(served, wanted, stream):
    assert "response_format" in refusal(served.post(response_format=wanted, stream=stream))["message"]


def test_a_schema_that_fails_midway_fails_alone(served):
    arrays = [{"type": "array", "items": {"$ref": "#"}, "minItems": 1, "maxItems": i + 1} for i in range(300)]
    response = served.post(response_format=asking({"anyOf": arrays}), max_tokens=200)
    assert "cannot be followed" in refusal(response)["message"]
    assert served.post().status_code == 200
    served.wait_until_idle()
