"""FastDeploy's API server, started by `serve`, with the stock OpenAI client."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import pytest

from fastdeploy_vl.cli.trial_server import trial_server
from tests.in_fastdeploy.messages import inlined
from tests.support import TOLERANCE

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@dataclass
class Server:
    http: httpx.Client
    logs: Path

    @property
    def key(self):
        return self.http.headers["Authorization"].removeprefix("Bearer ")

    @property
    def openai(self):
        return openai.OpenAI(base_url=f"{self.http.base_url}/v1", api_key=self.key, max_retries=0)

    def post(self, case, **fields):
        """Greedy, and as long as the recording."""
        body = {"temperature": 0, "max_tokens": len(case["token_ids"]), "return_token_ids": True}
        return self.http.post(CHAT, json=body | {"messages": inlined(case)} | fields)

    def choices(self, case, **fields):
        response = self.post(case, **fields)
        assert response.status_code == 200, response.text
        return response.json()["choices"]

    def text(self, case, **fields):
        return self.choices(case, **fields)[0]["message"]["content"]

    def tokens(self, case, **fields):
        return self.choices(case, **fields)[0]["message"]["completion_token_ids"]

    def streamed(self, case, **fields):
        chunks = events(self.post(case, stream=True, **fields))
        return "".join(choice["delta"]["content"] or "" for chunk in chunks for choice in chunk["choices"])

    def assert_recorded(self, case, **fields):
        (choice,) = self.choices(case, **fields)
        assert choice["message"]["prompt_token_ids"] == case["prompt_token_ids"]
        assert choice["message"]["completion_token_ids"] == case["token_ids"]
        if fields.get("logprobs"):
            found = [entry["logprob"] for entry in choice["logprobs"]["content"]]
            assert found == pytest.approx([top[0][1] for top in case["logprobs"]], abs=TOLERANCE)

    def assert_refused(self, case, message, **fields):
        for stream in (False, True):
            response = self.post(case, stream=stream, **fields)
            assert response.status_code == 400, response.text
            assert message in response.json()["error"]["message"]


def events(response):
    assert response.status_code == 200, response.text
    *lines, last = (line.removeprefix("data: ") for line in response.text.split("\n\n") if line)
    assert last == "[DONE]"
    return list(map(json.loads, lines))


def saying(content):
    return [{"role": "user", "content": content}]


@contextlib.contextmanager
def serving(model, logs, *flags, **variables):
    """Apart from `flags`, only the address and a key are given."""
    with trial_server(str(model), flags, os.environ | variables, logs) as client:
        client.timeout = 120
        yield Server(client, logs)
