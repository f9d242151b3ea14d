"""`fastdeploy-vl batch`."""

import base64
import fcntl
import gc
import json
import shutil
import sqlite3
import tracemalloc
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fastdeploy_vl import FastDeployVLError, InputError
from fastdeploy_vl.cli.main import app
from fastdeploy_vl.engine.engine import Engine
from fastdeploy_vl.server import upload
from fastdeploy_vl.server.batch_results import Results
from tests.adapting import random_adapter
from tests.documents.replaying import write_pdf
from tests.full_disk import file_size_limit
from tests.server.serving import CHAT_PATH, body, data_url, png, user
from tests.support import checkpoint_of

FORMATS = Path(__file__).parents[1] / "formats"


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

    def run(lines, *flags, fixture="dots-ocr", model=None, encoding="utf-8", status=0):
        run.asked = 0
        (tmp_path / "in.jsonl").write_text("\r\n".join(lines), encoding, "surrogateescape")
        command = ["batch", model or checkpoint_of(fixture), tmp_path / "in.jsonl", "-o", run.output, *flags]
        assert CliRunner().invoke(app, list(map(str, command)), catch_exceptions=False).exit_code == status
        return list(map(json.loads, run.output.read_bytes().splitlines()))

    monkeypatch.setattr(Engine, "submit", counted)
    run.output = tmp_path / "out.jsonl"
    return run


def texts(results):
    return [result["response"]["body"]["choices"][0]["message"]["content"] for result in results]


def test_a_line_may_have_vllm_xargs(batch, ocr):
    letter, other = (ocr.model.tokenizer.encode(each, add_special_tokens=False)[-1] for each in "qz")
    looping = {"max_tokens": 4, "logit_bias": {letter: 100, other: 50}}
    lines = [line("free", **looping), line("ruled", vllm_xargs={"ngram_size": 3}, **looping)]
    assert texts(batch(lines)) == ["qqqq", "qqqz"]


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


def changed(text, **fields):
    return json.dumps(json.loads(text) | fields)


TYPOS = {
    "method": changed(line("a"), method="post"),
    "url": changed(line("a"), url="/v1/chat/completion"),
    "another route": changed(line("a"), url="/v1/completions"),
    "body": changed(line("a"), body="Hello"),
    "key of the body": line("a").replace('"body"', '"bdy"'),
    "unknown field": line("a", max_token=3),
    "bad value": line("a", n=0),
    "model": line("a", lora_path="absent"),
    "missing image": changed(line("a"), body=body(user("?", "absent.png"))),
    "too large": line("a", user="x" * 9000),
    "broken JSON": line("a")[:-1],
    "custom_id": changed(line("a"), custom_id=None),
}


@pytest.mark.parametrize("typo", TYPOS)
def test_a_mistyped_line_keeps_its_earlier_answer(batch, typo):
    first = batch([line("a"), line("b")])
    for _ in range(2):
        results = batch([TYPOS[typo], line("b")], "--max-body-bytes=2000", status=1)
        assert results.count(first[0]) == 1
        if typo != "method":  # That leaves the question as it was, so its answer stays in its place.
            assert results[0]["error"]["line"] == 1
    assert batch([line("a"), line("b")]) == first
    assert batch.asked == 0


def test_a_line_that_takes_anothers_custom_id_deletes_no_answer(batch):
    first = batch([line("a"), line("b")])
    batch([changed(line("a"), custom_id="b"), line("b")], status=1)
    assert batch([line("a"), line("b")]) == first
    assert batch.asked == 0


@pytest.fixture
def read_document(batch, tmp_path, monkeypatch):
    """Runs one line with a document of three pages, of which the given ones fail, and gives its result."""
    file = base64.b64encode(write_pdf(tmp_path / "a.pdf", [30, 40, 50], height=30).read_bytes()).decode()
    read_page = upload.read_page

    def run(failing, *flags, status=1, **fields):
        def read_or_fail(page, **options):
            if page.number in failing:
                raise FastDeployVLError("no luck")
            return read_page(page, **options)

        monkeypatch.setattr(upload, "read_page", read_or_fail)
        lines = [line("a", "/v1/documents", file=file, **fields)]
        [result] = batch(lines, "--max-model-len=80", *flags, model=FORMATS / "v2-plain", status=status)
        return result

    return run


def failed_numbers(result):
    return [page["page"] for page in result["response"]["body"]["pages"] if "error" in page]


def test_a_document_with_failed_pages_fails_and_is_read_again(batch, read_document):
    partial = read_document({2})
    assert partial["error"] == {
        "code": "pages_failed",
        "message": "1 of 3 pages failed; page 2: no luck",
        "line": 1,
    }
    assert failed_numbers(partial) == [2]
    whole = read_document((), status=0)
    assert (whole["error"], failed_numbers(whole)) == (None, [])
    assert read_document({1, 2, 3}, status=0) == whole
    assert batch.asked == 0


def test_a_page_that_was_read_once_is_never_lost(batch, read_document):
    whole = read_document((), status=0)
    batch.output.unlink()
    first = read_document({2, 3})
    assert read_document({1, 2, 3}) == first
    assert failed_numbers(read_document({1, 3})) == [3]
    assert read_document({1, 2}, status=0) == whole


def test_pages_of_two_versions_of_an_adapter_are_not_mixed(read_document, tmp_path):
    results = []
    for seed, failing in enumerate([{2}, {1}]):
        adapter = random_adapter(FORMATS / "v2-plain", tmp_path / str(seed), seed=seed)
        results.append(read_document(failing, "--lora-modules", f"sql={adapter}", model="sql"))
    assert results[1] == results[0]


def test_an_earlier_releases_results_are_reused_but_for_failed_pages(batch):
    sample = FORMATS / "batch-v1"
    lines = (sample / "requests.jsonl").read_text().splitlines()
    shutil.copyfile(sample / "results.jsonl", batch.output)
    *others, partial = map(json.loads, batch.output.read_bytes().splitlines())
    assert (partial["error"], failed_numbers(partial)) == (None, [2])

    def run(context):
        flags = ["--dtype=float32", "--device=cpu", "--served-model-name=tiny", f"--max-model-len={context}"]
        return batch(lines, *flags, model=FORMATS / "v2-plain", status=1)  # One line is always refused.

    *reused, document = run(context=58)  # The sample was made with this, and its second page needs more.
    assert reused == others
    assert (document["error"]["code"], failed_numbers(document)) == ("pages_failed", [2])
    *_, document = run(context=128)
    assert (document["error"], failed_numbers(document)) == (None, [])


def test_a_full_disk_is_one_error_and_the_run_resumes(batch, caplog):
    lines = [line(str(number), "/tokenize", prompt="many words " * 40) for number in range(100)]
    earlier = batch(lines[:10])
    before = batch.output.read_bytes()
    room = 6 * len(before) + 100  # That is more than the input, and ends within a result.
    with file_size_limit(room), pytest.raises(FastDeployVLError, match=r"out\.jsonl: File too large"):
        batch(lines)
    gc.collect()  # asyncio logs a task's error as the task is freed.
    assert not [record for record in caplog.records if record.exc_info]
    saved = batch.output.read_bytes()
    assert saved.startswith(before)
    assert saved.endswith(b"\n")
    assert len(saved) > len(before)
    results = batch(lines)
    assert [result["custom_id"] for result in results] == list(map(str, range(100)))
    assert results[:10] == earlier


def test_no_room_for_ordering_the_results_loses_none(batch, tmp_path):
    lines = [line(str(number), "/tokenize", prompt="many words " * 40) for number in range(10)]
    batch(lines)
    before = batch.output.read_bytes()
    with file_size_limit(len(before) - 1), pytest.raises(FastDeployVLError, match="File too large"):
        batch(lines[::-1])
    assert batch.output.read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("table", ["earlier", "claimed", "results"])
def test_no_room_for_the_index_ends_the_run_and_loses_nothing(batch, monkeypatch, table):
    class FullIndex(sqlite3.Connection):
        def execute(self, statement, *values):
            if f"INTO {table}" in statement:
                raise sqlite3.OperationalError("database or disk is full")
            return super().execute(statement, *values)

    batch([line("a")])
    before = batch.output.read_bytes().rstrip()
    batch.output.write_bytes(before)
    monkeypatch.setattr(sqlite3, "connect", FullIndex)
    with pytest.raises(FastDeployVLError, match=r"index .* disk is full"):
        batch([line("a")])
    assert batch.output.read_bytes().rstrip() == before


def test_a_document_whose_fields_fail_is_a_failed_line_with_its_pages(batch, read_document, monkeypatch):
    def fail(*_):
        raise FastDeployVLError("no luck")

    monkeypatch.setattr(upload, "extract", fail)
    for _ in range(2):
        result = read_document((), schema={"properties": {"total": {"type": "number"}}})
        assert (result["error"]["code"], batch.asked) == ("fields_failed", 3)
        assert len(result["response"]["body"]["pages"]) == 3
