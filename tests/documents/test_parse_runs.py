"""Sources, names, failures, resuming and memory."""

import subprocess
import sys
import threading

import psutil
import pytest
from typer.testing import CliRunner

from fastdeploy_vl import FastDeployVLError, InputError, parse
from fastdeploy_vl.cli.main import app
from fastdeploy_vl.documents.backends import remote
from fastdeploy_vl.documents.sources import opening as sources
from tests.documents.replaying import by_width, pages_of, replaying, shaded, write_pdf

WITHOUT_PADDLE = "import sys; sys.modules['paddle'] = None; from fastdeploy_vl.cli.main import main; main()"


@pytest.fixture
def server():
    with replaying() as replay:
        yield replay


@pytest.fixture
def run(server, tmp_path):
    defaults = {"server": server.url, "dpi": 72}
    return lambda files, **options: parse("model", files, tmp_path / "out", **defaults | options)


def command(server, tmp_path, *more):
    return [
        "parse",
        "model",
        "-o",
        str(tmp_path / "out"),
        "--server",
        server.url,
        "--dpi=72",
        *map(str, more),
    ]


def test_pages_run_together_and_come_out_in_order(server, run, tmp_path):
    together = threading.Barrier(4, timeout=30)
    server.answer = lambda request: (together.wait(), by_width(request))[1]
    [document] = run(write_pdf(tmp_path / "a.pdf", range(101, 108)), pages="6-,1-2,2,9", batch_size=4)
    assert document.markdown.read_text() == "Width 101.\n\nWidth 102.\n\nWidth 106.\n\nWidth 107.\n"
    assert document.pages == [page["page"] for page in pages_of(document)] == [1, 2, 6, 7]
    assert document.warnings == ["it ends at page 7, before some that were asked for"]


@pytest.mark.parametrize(
    "options",
    [
        *({"pages": pages} for pages in ("", "0", "3-1", "1,,2", "a", [], [0], 3)),
        *({"server": url} for url in ("localhost:1", "file:///a", "http://127.0.0.1:port")),
        {"task": "table"},
        {"family": "dots"},
        {"dpi": 0},
        {"batch_size": 0},
        {"prompt": " "},
        {"prompt_file": "missing.txt"},
        {"predictor_options": {"device": "cpu"}},
    ],
)
def test_bad_options_are_refused(run, options):
    with pytest.raises(InputError):
        run("a.pdf", **options)


def test_options_that_are_not_json_are_not_blamed_on_the_server(run, tmp_path):
    [document] = run(write_pdf(tmp_path / "a.pdf", [101]), mm_processor_kwargs={"size": {1, 2}})
    assert "mm_processor_kwargs cannot be sent as JSON" in document.errors[0]


def test_a_run_with_draw_none_resumes(run, tmp_path):
    source = write_pdf(tmp_path / "a.pdf", [101])
    assert [run(source, draw=None)[0].errors for _ in range(2)] == [[], []]


def test_folders_tiffs_and_equal_stems(run, tmp_path):
    write_pdf(tmp_path / "in/scan.PDF", [101])
    frames = [shaded((102, 50)), shaded((103, 60), "1"), shaded((104, 70), "RGB")]
    frames[0].save(tmp_path / "in/scan.TIF", save_all=True, append_images=frames[1:])
    (tmp_path / "in/sub").mkdir()
    shaded((105, 9)).save(tmp_path / "in/sub/scan.bmp")
    (tmp_path / "in/notes.txt").write_text("not a document")
    for _ in range(2):  # the second finds our own drawings in the folder too
        documents = run([tmp_path, tmp_path / "in/scan.PDF"], draw=True)
        assert {document.markdown.name: document.markdown.read_text() for document in documents} == {
            "scan.md": "Width 101.\n",
            "scan-2.md": "Width 102.\n\nWidth 103.\n\nWidth 104.\n",
            "scan-3.md": "Width 105.\n",
        }
    assert run(tmp_path / "in/sub")[0].markdown.name == "scan-3.md"


def test_the_users_files_and_edits_are_kept(run, tmp_path):
    source = write_pdf(tmp_path / "out/a.pdf", [101])
    (own := tmp_path / "out/a.json").write_text("mine")
    (edited := run(source)[0].markdown).write_text("corrected")
    assert (edited.name, run(source)[0].markdown.name) == ("a-2.md", "a-3.md")
    assert (own.read_text(), edited.read_text()) == ("mine", "corrected")


def test_a_huge_page_gets_fewer_dpi(tmp_path):
    with sources.open_pages(write_pdf(tmp_path / "a.pdf", [14400], 14400), 200) as pages:
        assert pages.render(1).image.size == (4000, 4000)
    with sources.open_pages(write_pdf(tmp_path / "a.pdf", [612], 792), 200) as pages:
        assert pages.render(1).image.size == (1700, 2200)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_failures_are_named_spoil_nothing_and_are_retried(server, tmp_path):
    good = write_pdf(tmp_path / "good.pdf", [101, 102, 103, 104, 105])
    lock = b"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O(%s)/U(%s)>>/Root" % (b"o" * 32, b"u" * 32)
    (tmp_path / "locked.pdf").write_bytes(good.read_bytes().replace(b"/Root", lock))
    (tmp_path / "torn.pdf").write_bytes(good.read_bytes()[:60])
    (tmp_path / "torn.tif").write_bytes(b"II*\0torn")
    (tmp_path / "text.png").write_text("words")
    (tmp_path / "empty").mkdir()
    causes = {"locked.pdf": "encrypted", "torn.pdf": "damaged", "torn.tif": "damaged"}
    causes |= {"text.png": "not an image", "gone.pdf": "No such file", "empty": "no PDF or image"}
    broken = {102: 500, 103: ["Half a"], 104: ["Half a", {"error": {"message": "no memory"}}]}
    server.answer = lambda request: broken.get(request.image.width) or by_width(request)
    result = CliRunner().invoke(app, command(server, tmp_path, *(tmp_path / name for name in causes), good))
    assert result.exit_code == 1
    expected = [*causes.items(), ("good.pdf: page 2", "500: out of order")]
    expected += [("good.pdf: page 3", "broke off"), ("good.pdf: page 4", "no memory")]
    for line, (name, cause) in zip(
        result.stderr.splitlines()[-len(expected) - 1 : -1], expected, strict=True
    ):
        assert line.startswith(f"error: {tmp_path / name}: ")
        assert cause in line
    assert "Width 101.\n\n<!-- page 2 could not be read -->" in (tmp_path / "out/good.md").read_text()
    server.answer, server.requests = by_width, []
    assert CliRunner().invoke(app, command(server, tmp_path, good)).exit_code == 0
    assert server.widths() == [102, 103, 104]


def test_a_key_is_sent_and_a_busy_server_is_asked_again(server, run, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_SECONDS", [0])
    answers, source = iter([429, "Done."]), write_pdf(tmp_path / "a.pdf", [101])
    server.key, server.answer = "sesame", lambda _: next(answers)
    with pytest.raises(FastDeployVLError, match="401: wrong key"):
        run(source)
    assert run(source, api_key="sesame")[0].markdown.read_text() == "Done.\n"


def test_a_killed_run_resumes_and_needs_no_paddle(server, run, tmp_path):
    source, reached, killed = (
        write_pdf(tmp_path / "a.pdf", range(101, 105)),
        threading.Event(),
        threading.Event(),
    )

    def answer(request):
        if request.image.width == 103:
            reached.set()
            killed.wait(60)
        return by_width(request)

    server.answer = answer
    arguments = command(server, tmp_path, source, "--batch-size=1")
    with subprocess.Popen([sys.executable, "-c", WITHOUT_PADDLE, *arguments]) as process:
        try:
            assert reached.wait(60)
            with pytest.raises(InputError, match="another run"):
                run(source)
        finally:
            process.kill()
            killed.set()
    assert server.widths() == [101, 102, 103]
    assert run(source)[0].markdown.read_text().split()[1::2] == ["101.", "102.", "103.", "104."]
    assert server.widths() == [103, 104]


def test_pages_of_another_file_or_other_settings_are_not_reused(server, run, tmp_path):
    source, options = write_pdf(tmp_path / "a.pdf", [101]), {}
    changes = {"prompt": "Go.", "dpi": 73, "max_tokens": 9, "mm_processor_kwargs": {"max_pixels": 9}}
    run(source)
    for name, value in changes.items():
        options[name], server.requests = value, []
        run(source, **options)
        run(source, **options)
        assert len(server.requests) == 1, name
    [document] = run(write_pdf(source, [144]), **options)
    assert (document.markdown.name, document.markdown.read_text()) == ("a.md", "Width 146.\n")


@pytest.mark.own_process
def test_memory_is_flat_from_30_pages_to_300(server, run, tmp_path):
    process, used = psutil.Process(), []

    def answer(_request):
        server.requests.clear()
        used.append(process.memory_info().rss)
        return "Text."

    server.answer = answer
    [document] = run(write_pdf(tmp_path / "a.pdf", [400] * 300, 400), batch_size=2)
    assert len(document.pages) == 300
    assert max(used) - max(used[:30]) < 30 << 20  # holding the pages would take 170 MB


def test_a_full_stdout_does_not_say_that_nothing_ran(server, tmp_path):
    arguments = command(server, tmp_path, write_pdf(tmp_path / "a.pdf", [101]))
    with open("/dev/full", "w") as full:
        done = subprocess.run(
            [sys.executable, "-c", WITHOUT_PADDLE, *arguments], stdout=full, stderr=subprocess.PIPE, text=True
        )
    assert (done.returncode, (tmp_path / "out/a.md").read_text()) == (1, "Width 101.\n")
    assert done.stderr.splitlines()[-2] == "error: cannot write to stdout: No space left on device"
