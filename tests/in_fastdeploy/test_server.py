"""FastDeploy's API server, started by `serve`, and the stock OpenAI client."""

import contextlib
import http.server
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import openai
import psutil
import pytest

from fastdeploy_vl.models.registry import open_family
from tests.in_fastdeploy.messages import data_url, inlined
from tests.in_fastdeploy.sandbox import SERVER_FLAGS
from tests.support import IMAGES, REAL_SMOLVLM, TOLERANCE, cases_of, checkpoint_of

FIXTURE = "deepseek-vl2-mla"
CASES = cases_of(FIXTURE)


@contextlib.contextmanager
def serving(model, folder, *flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    logs = Path(os.environ["FD_LOG_DIR"]) / f"server-{port}"
    command = [sys.executable, "-m", "fastdeploy_vl", "serve", str(model), "--port", str(port)]
    with (folder / "output").open("w") as output:
        server = psutil.Popen(
            [*command, *SERVER_FLAGS, *flags],
            cwd=folder,
            env=os.environ | {"FD_LOG_DIR": str(logs)},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0, timeout=60)
    try:
        for _ in range(600):
            with contextlib.suppress(openai.APIError):
                client.models.list()
                break
            assert server.poll() is None, f"see {logs}\n{(folder / 'output').read_text()[-3000:]}"
            time.sleep(1)
        yield client
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        server.wait()


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    flags = "--enable-logprob", "--max-num-batched-tokens", "256"
    with serving(checkpoint_of(FIXTURE), tmp_path_factory.mktemp("server"), *flags) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer():
    return open_family(checkpoint_of(FIXTURE)).processor().tokenizer


def complete(client, case, **options):
    """FastDeploy counts an end token among `max_tokens`."""
    limit = len(case["token_ids"]) + 1
    return client.chat.completions.create(
        model="default", messages=inlined(case), temperature=0, max_tokens=limit, **options
    )


def streamed(client, case):
    chunks = complete(client, case, stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def assert_answers(client, case):
    reply = complete(client, case, logprobs=True, top_logprobs=1, extra_body={"return_token_ids": True})
    (choice,) = reply.choices
    assert choice.message.prompt_token_ids == case["prompt_token_ids"]
    assert choice.message.completion_token_ids[:-1] == case["token_ids"]
    found = [entry.logprob for entry in choice.logprobs.content[:-1]]
    assert found == pytest.approx([top[0][1] for top in case["logprobs"]], abs=TOLERANCE)


def assert_refused(client, content, message):
    messages = [{"role": "user", "content": content}]
    with pytest.raises(openai.APIError, match=message):
        client.chat.completions.create(model="default", messages=messages)
    with pytest.raises(openai.APIError, match=message):
        list(client.chat.completions.create(model="default", messages=messages, stream=True))
    assert_answers(client, CASES["tiny"])


def showing(url):
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Describe it."}]


@pytest.mark.parametrize("name", ["text", "landscape", "two_images", "chat"])
def test_recorded_replies(client, name):
    assert_answers(client, CASES[name])
    text = complete(client, CASES[name]).choices[0].message.content
    assert text
    assert streamed(client, CASES[name]) == text


def test_a_bad_image_is_refused(client):
    assert_refused(client, showing(data_url(b"not a picture")), "image")


@pytest.mark.parametrize(
    "url", [str(IMAGES / "tiny.png"), (IMAGES / "tiny.png").as_uri()], ids=["path", "url"]
)
def test_a_file_is_refused(client, url):
    assert_refused(client, showing(url), "opens no files")


def test_nothing_is_downloaded(client):
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        try:
            assert_refused(client, showing(f"http://127.0.0.1:{site.server_port}/a.png"), "downloads nothing")
        finally:
            site.shutdown()
    assert not asked


def test_a_long_prompt_is_refused(client):
    assert_refused(client, "one two three " * 2000, "4096|4,096")


def test_grounding_markers_survive(client, tokenizer):
    """The model is random, so every other token is banned."""
    (marker,) = tokenizer.backend.encode("<|ref|>", add_special_tokens=False).ids
    banned = [
        token for token in range(open_family(checkpoint_of(FIXTURE)).decoder.vocab_size) if token != marker
    ]
    case = CASES["text"] | {"token_ids": [marker] * 2}
    reply = complete(client, case, extra_body={"bad_words_token_ids": banned})
    assert reply.choices[0].message.content == "<|ref|><|ref|>"


@pytest.mark.download
def test_real_smolvlm(tmp_path):
    cases = cases_of("smolvlm-256m")
    with serving(REAL_SMOLVLM, tmp_path, "--mm-processor-kwargs", '{"do_image_splitting": false}') as client:
        assert complete(client, cases["shape"]).choices[0].message.content == cases["shape"]["text"]
        assert streamed(client, cases["page"]) == cases["page"]["text"]
