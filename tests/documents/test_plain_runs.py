"""Runs in which some pages need no model: the option, the saved pages, the workers and the weights."""

import os
import shutil
import signal
import subprocess
import sys
import threading

import psutil
import pytest
from typer.testing import CliRunner

from fastdeploy_vl import parse, read_pages
from fastdeploy_vl.cli.main import app
from fastdeploy_vl.core import host
from fastdeploy_vl.core.errors import CheckpointError, InputError
from fastdeploy_vl.documents.run import Job, QuickJob, Scheduler
from fastdeploy_vl.engine import engine
from tests.documents.replaying import by_width, pages_of, replaying, shaded, write_pdf
from tests.support import checkpoint_of

SMALL = {"max_model_len": 2048, "num_threads": 1}


@pytest.fixture(autouse=True)
def default_reading(monkeypatch):
    monkeypatch.delenv("FASTDEPLOY_VL_READ")


@pytest.fixture
def server():
    with replaying() as replay:
        yield replay


def sentence(number):
    return f"The ferry made {number + 100} trips."


def plain_pdf(path, page_count=1):
    """Gives a PDF whose pages have one sentence each."""
    return write_pdf(
        path, [400] * page_count, 400, [["", "", sentence(number)] for number in range(page_count)]
    )


def scan(path):
    shaded((120, 160)).save(path)
    return path


def workers():
    children = [child for child in psutil.Process().children() if child.status() != "zombie"]
    return [child for child in children if "child_process" in " ".join(child.cmdline())]


def test_the_json_and_the_summary_say_who_read(server, tmp_path):
    files = [plain_pdf(tmp_path / "a.pdf", 2), scan(tmp_path / "b.png")]
    command = ["parse", "model", *map(str, files), "-o", str(tmp_path / "out"), "--server", server.url]
    result = CliRunner().invoke(app, command)
    assert result.stderr.splitlines()[-1].endswith("; pages: 2 from the PDF alone, 1 with the model")
    documents = parse("model", files, tmp_path / "out", server=server.url)
    assert [[page["read_by"] for page in pages_of(each)] for each in documents] == [["pdf", "pdf"], ["model"]]
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("variable", "option", "reader"), [("model", None, "model"), ("model", "auto", "pdf"), ("", None, "pdf")]
)
def test_the_variable_sets_the_default(server, tmp_path, monkeypatch, variable, option, reader):
    monkeypatch.setenv("FASTDEPLOY_VL_READ", variable)
    [page] = read_pages("model", plain_pdf(tmp_path / "a.pdf"), server=server.url, read=option)
    assert page.read_by == reader


def test_another_value_is_refused_by_its_name(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="read must be one of auto, model"):
        read_pages("model", [], read="pdf")
    monkeypatch.setenv("FASTDEPLOY_VL_READ", "fast")
    with pytest.raises(InputError, match="FASTDEPLOY_VL_READ must be one of auto, model"):
        read_pages("model", [])


def test_the_models_pages_are_reused_but_plain_ones_not_when_the_model_is_wanted(server, tmp_path):
    source = plain_pdf(tmp_path / "a.pdf")
    server.answer = lambda _: sentence(0)
    history = []
    for read in ("auto", "model", "auto", "model"):
        [document] = parse("model", source, tmp_path / "out", server=server.url, read=read)
        history.append((document.read_by[1], len(server.widths())))
    assert history == [("pdf", 0), ("model", 1), ("model", 0), ("model", 0)]


def test_plain_pages_do_not_wait_behind_scans(server, tmp_path):
    scans = [scan(tmp_path / f"{number}.png") for number in range(5)]
    last = plain_pdf(tmp_path / "z.pdf", 3)
    was_written_first = []

    def after_the_plain_file(request):
        for _ in range(3000):
            if (tmp_path / "out/z.md").exists():
                break
            threading.Event().wait(0.01)
        was_written_first.append((tmp_path / "out/z.md").exists())
        return by_width(request)

    server.answer = after_the_plain_file
    documents = parse("model", [*scans, last], tmp_path / "out", server=server.url, batch_size=2)
    assert (was_written_first, [each.errors for each in documents]) == ([True] * 5, [[]] * 6)


@pytest.mark.parametrize("in_order", [False, True])
def test_no_more_jobs_than_allowed_are_with_the_model(in_order):
    running = threading.BoundedSemaphore(2)

    def slow(number):
        assert running.acquire(blocking=False)
        threading.Event().wait(0.005)
        running.release()
        return number

    def job(number):
        return QuickJob(lambda: number if number % 3 == 1 else None, lambda: Job(lambda: slow(number)))

    scheduler = Scheduler(2, in_order=in_order, max_quick_jobs=3)
    outcomes = list(scheduler.run((number, job(number)) for number in range(40)))
    assert (outcomes if in_order else sorted(outcomes)) == [(number, number) for number in range(40)]


@pytest.mark.parametrize("as_bytes", [False, True])
def test_children_give_the_same_pages_and_end_with_the_run(server, tmp_path, monkeypatch, as_bytes):
    monkeypatch.setattr(host, "usable_cores", lambda: 2)
    files = [plain_pdf(tmp_path / "a.pdf", 14), plain_pdf(tmp_path / "b.pdf", 3)]
    before = workers()
    texts = []
    most_workers = 0
    for page in read_pages(
        "model", [file.read_bytes() for file in files] if as_bytes else files, server=server.url
    ):
        texts.append(page.markdown)
        most_workers = max(most_workers, len(workers()) - len(before))
    assert texts == [sentence(number) for number in [*range(14), *range(3)]]
    assert (most_workers, workers()) == (2, before)


def test_a_killed_child_costs_only_its_page(server, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "usable_cores", lambda: 2)
    before = workers()
    pages = []
    for page in read_pages("model", plain_pdf(tmp_path / "a.pdf", 40), server=server.url, batch_size=1):
        pages.append(page)
        if page.number == 14:
            [child, *_] = [each for each in workers() if each not in before]
            os.kill(child.pid, signal.SIGKILL)
    wrong = [page for page in pages if page.markdown != sentence(page.number - 1)]
    assert len(wrong) <= 1
    assert all("plain pages" in page.error for page in wrong)


def test_plain_pages_need_neither_paddle_nor_weights(tmp_path):
    folder = shutil.copytree(
        checkpoint_of("smolvlm"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    program = (
        "import sys, fastdeploy_vl; [document] = fastdeploy_vl.parse(*sys.argv[1:]);"
        "print(document.markdown.read_text().strip(), 'paddle' in sys.modules)"
    )
    arguments = [folder, plain_pdf(tmp_path / "a.pdf"), tmp_path / "out"]
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.stdout == f"{sentence(0)} False\n", done.stderr

    with pytest.raises(CheckpointError):
        parse(folder, scan(tmp_path / "b.png"), tmp_path / "out")
    assert (tmp_path / "out/a.md").exists()


def test_the_weights_load_once_and_not_for_saved_pages(tmp_path, monkeypatch):
    loads = []
    load_weights = engine.load_weights
    monkeypatch.setattr(engine, "load_weights", lambda *given: loads.append(load_weights(*given)))
    files = [plain_pdf(tmp_path / "a.pdf"), scan(tmp_path / "b.png"), scan(tmp_path / "c.jpg")]
    for _ in range(2):
        documents = parse(
            checkpoint_of("smolvlm"), files, tmp_path / "out", max_tokens=4, predictor_options=SMALL
        )
        assert ([each.errors for each in documents], len(loads)) == ([[], [], []], 1)


def test_a_wrong_option_is_refused_though_the_model_is_never_loaded(tmp_path):
    with pytest.raises(InputError, match="wint3"):
        parse(
            checkpoint_of("smolvlm"),
            plain_pdf(tmp_path / "a.pdf"),
            tmp_path,
            predictor_options={"quantization": "wint3"},
        )
