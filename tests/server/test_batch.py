"""`fastdeploy-vl batch`."""

import fcntl
import json
import tracemalloc

import pytest
from typer.testing import CliRunner

from fastdeploy_vl import InputError
from fastdeploy_vl.cli.main import app
from fastdeploy_vl.engine.engine import Engine
from fastdeploy_vl.server.batch_results import Results
from tests.adapting import random_adapter
from tests.server.serving import CHAT_PATH, body, data_url, png, user
from tests.support import checkpoint_of


def line(name, url=CHAT_PATH, **fields):
    fields = body(user(f"Café {name}"), **fields) if url == CHAT_PATH else fields
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": fields}, ensure_ascii=False)


@pytest.fixture
def batch(tmp_path, monkeypatch):
    """Runs the lines, and gives the results. `batch.asked` counts the requests that the model got."""
    submit = Engine.submit

    def counted(*arguments):
        run.asked += 1
        return submit(*arguments)

    def run(lines, *flags, fixture="dots-ocr", encoding="utf-8", status=0):
        run.asked = 0
        (tmp_path / "in.jsonl").write_text("\r\n".join(lines), encoding, "surrogateescape")
        command = ["batch", checkpoint_of(fixture), tmp_path / "in.jsonl", "-o", run.output, *flags]
        assert CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False).exit_code == status
        return list(map(json.loads, run.output.read_bytes().splitlines()))

    monkeypatch.setattr(Engine, "submit", counted)
    run.output = tmp_path / "out.jsonl"
    return run


def texts(results):
    return [result["response"]["body"]["choices"][0]["message"]["content"] for result in results]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_results_are_the_servers_in_the_inputs_order(batch, ocr, encoding):
    requests = [body(user("Café", data_url(png())), max_tokens=30), body(max_tokens=1), body(n=2, seed=1)]
    lines = [
        json.dumps({"custom_id": str(n), "url": CHAT_PATH, "body": b}, ensure_ascii=False)
        for n, b in enumerate(requests)
    ]
    *chats, completion = batch([*lines, "", line("3", "/v1/completions", prompt="A")], encoding=encoding)
    for number, (result, request) in enumerate(zip(chats, requests, strict=True)):
        assert (result["custom_id"], result["error"], result["response"]["status_code"]) == (
            str(number),
            None,
            200,
        )
        assert (
            result["response"]["body"]["choices"] == ocr.http.post(CHAT_PATH, json=request).json()["choices"]
        )
    assert completion["response"]["body"]["object"] == "text_completion"


def test_a_bad_line_fails_alone(batch):
    local = json.dumps({"custom_id": "f", "url": CHAT_PATH, "body": body(user("?", "/etc/hostname"))})
    bad = [
        "{",
        "[]",
        '"\udcff"',
        line("a"),
        line(5),
        line("b", "/v1/x"),
        line("c", stream=True),
        line("d", n=0),
        line("e", user="x" * 9000),
        local,
    ]
    first, *failed, last = batch([line("a"), *bad, line("z")], "--max-body-bytes=2000", status=1)
    assert (first["error"], last["error"], last["custom_id"]) == (None, None, "z")
    assert [result["error"]["line"] for result in failed] == list(range(2, 2 + len(bad)))
    assert [result["response"]["status_code"] for result in failed] == [400] * 5 + [404, 400, 400, 413, 400]
    assert [result["custom_id"] for result in failed[3:8]] == ["a", None, "b", "c", "d"]


def test_resuming_answers_only_what_is_missing_failed_or_changed(batch):
    whole = batch([line("a"), line("b"), line("c"), line("d", n=0), line("e")], status=1)
    *saved, cut = batch.output.read_bytes().splitlines(keepends=True)
    batch.output.write_bytes(b"".join(saved[::-1]) + cut[:40])
    results = batch([line("a"), line("c", max_tokens=1), line("d"), line("e")])
    assert ([result["custom_id"] for result in results], batch.asked) == (list("acdeb"), 3)
    assert (results[0], results[4]) == (whole[0], whole[1])
    assert results[1]["response"]["body"]["usage"]["completion_tokens"] == 1
    assert texts(results[3:4]) == texts(whole[4:])


def test_other_files_and_other_models_results_are_left_alone(batch):
    batch([line("a")])
    for content, message in (
        (batch.output.read_bytes(), "another model"),
        (b"my notes", "no result"),
        (b'{"id": 1}\n', "no result"),
    ):
        batch.output.write_bytes(content)
        with pytest.raises(InputError, match=message):
            batch([line("a")], fixture="smolvlm")
        assert batch.output.read_bytes() == content
    with batch.output.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with pytest.raises(InputError, match="another run"):
            batch([line("a")])
    batch.output = batch.output.with_name("in.jsonl")
    with pytest.raises(InputError, match="is the input"):
        batch([line("a")])


def test_a_changed_adapter_is_asked_again(batch, tmp_path):
    lines, answers = [line("a", model="base"), line("b", model="sql")], []
    for seed in (0, 1):
        adapter = random_adapter("dots-ocr", tmp_path / str(seed), seed=seed, strength=1)
        answers.append(texts(batch(lines, "--served-model-name=base", "--lora-modules", f"sql={adapter}")))
    assert batch.asked == 1
    assert [one == other for one, other in zip(*answers, strict=True)] == [True, False]


def test_memory_does_not_grow_with_the_file(batch, monkeypatch):
    add, held = Results.add, []

    def measured(*arguments):
        if not tracemalloc.is_tracing():
            tracemalloc.start()
        held.append(tracemalloc.get_traced_memory()[0])
        add(*arguments)

    monkeypatch.setattr(Results, "add", measured)
    try:
        batch(
            [line(str(n), "/detokenize", tokens=[40], user="x" * 20_000) for n in range(1000)],
            "--max-num-seqs=4",
        )
    finally:
        tracemalloc.stop()
    assert max(held) < 2e6  # of a file of 20 MB


def test_an_adapters_answer_outlives_a_run_without_it(batch, tmp_path):
    adapter, lines = random_adapter("dots-ocr", tmp_path / "it", strength=1), [line("a", model="sql")]
    first = batch(lines, "--lora-modules", f"sql={adapter}", "-tp", "1")
    assert batch(lines, status=1) == batch(lines, "--lora-modules", f"sq={adapter}", status=1) == first


def test_a_changed_image_and_a_reply_that_the_context_cut_are_asked_again(batch, tmp_path):
    parts = [{"type": "image_url", "image_url": {"url": (tmp_path / "a.png").as_uri()}}]
    lines = [line("a", "/tokenize", messages=[{"role": "user", "content": parts}])]
    for size, expected in ((56, True), (56, False), (112, True)):
        (tmp_path / "a.png").write_bytes(png(0, (size, size)))
        before = batch.output.read_bytes() if batch.output.exists() else b""
        batch(lines, "--allowed-local-media-path", tmp_path)
        assert (batch.output.read_bytes() != before) == expected
    for context, asked in ((40, 1), (40, 0), (256, 1)):
        batch([line("b", max_tokens=80, ignore_eos=True)], "--max-model-len", context)
        assert batch.asked == asked
