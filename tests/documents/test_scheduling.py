"""The scheduler, and what a page costs."""

import threading
import tracemalloc

import pypdfium2
import pytest
from PIL import Image, ImageDraw

from fastdeploy_vl import parse, read_pages
from fastdeploy_vl.documents.reading.ink.finding import Ink
from fastdeploy_vl.documents.run import Job, Scheduler
from fastdeploy_vl.documents.sources import pdf_file
from fastdeploy_vl.documents.sources.opening import open_pages
from fastdeploy_vl.documents.threads import map_together
from tests.documents.replaying import replaying, write_pdf


@pytest.mark.parametrize(("in_order", "expected"), [(True, [0, 1, 2]), (False, [1, 2, 0])])
def test_a_slow_job_holds_others_back_only_if_order_matters(in_order, expected):
    may_end = threading.Event()
    jobs = [(0, Job(lambda: may_end.wait(30))), (1, Job.done(True)), (2, Job.done(True))]
    if in_order:
        threading.Timer(0.1, may_end.set).start()
    owners = []
    for owner, _ in Scheduler(2, in_order=in_order).run(jobs):
        owners.append(owner)
        if owner == 2:
            may_end.set()
    assert owners == expected


@pytest.mark.parametrize(("pixels", "expected"), [(1, 4), (5, 2), (100, 1)])
def test_jobs_are_drawn_only_while_there_is_room(pixels, expected):
    drawn = []
    may_end = threading.Event()

    def jobs():
        for number in range(9):
            drawn.append(number)
            yield number, Job(lambda: may_end.wait(30), pixels)

    threading.Timer(0.2, may_end.set).start()
    next(Scheduler(4, in_order=True, max_pixels=10).run(jobs()))
    assert len(drawn) == expected


def test_a_follow_up_passes_the_jobs_that_wait():
    all_drawn = threading.Event()

    def jobs():
        yield "first", Job(lambda: all_drawn.wait(30))
        yield from ((name, Job(lambda: True)) for name in ("second", "third", "fourth"))
        all_drawn.set()

    scheduler = Scheduler(1, in_order=False, max_quick_jobs=1)
    owners = []
    for owner, _ in scheduler.run(jobs()):
        owners.append(owner)
        if owner == "first":
            scheduler.follow_up("fields", Job(lambda: True))
    # The second job may have begun before the first one's outcome was taken.
    assert owners.index("fields") < owners.index("third")


def test_no_question_starts_after_one_has_failed():
    started = []

    def work(item):
        started.append(item)
        return 1 / item

    with pytest.raises(ZeroDivisionError):
        map_together(work, [1, 0, 2], at_once=1)
    assert started == [1, 0]


@pytest.mark.parametrize(("held_bytes", "expected"), [(1 << 30, 2), (1, 30)])
def test_a_pdf_is_opened_anew_only_to_free_its_streams(tmp_path, monkeypatch, held_bytes, expected):
    source = write_pdf(tmp_path / "a.pdf", [50] * 30, 50)
    monkeypatch.setattr(pdf_file, "_MAX_HELD_BYTES", held_bytes)
    monkeypatch.setattr(pdf_file, "_MAX_LOADS", 20)
    with open_pages(source, 72) as pages:
        openings = []
        document = pypdfium2.PdfDocument
        monkeypatch.setattr(pypdfium2, "PdfDocument", lambda *given: openings.append(1) or document(*given))
        for number in range(1, 31):
            pages.render(number)
    assert len(openings) == expected


def test_a_page_looks_the_same_however_often_it_is_rendered(tmp_path):
    with open_pages(write_pdf(tmp_path / "a.pdf", [200], texts=[["High tide"]]), 72) as pages:
        first = pages.render(1)
        second = pages.render(1)
        part = first.cut((0, 0, 100, 100), (200, 200))
    assert (second.image, second.words, len(first.words)) == (first.image, first.words, 2)
    assert first.cut((0, 0, 100, 100), (200, 200)) == part  # The file is closed by now.


def test_the_ink_of_a_narrow_page_is_found_in_little_memory():
    image = Image.new("RGB", (334, 10_000), "white")
    ImageDraw.Draw(image).text((10, 250), "Receipt 1 of the day", "black", font_size=22)
    tracemalloc.start()
    lines = Ink(image).lines
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(lines) == 1
    assert peak < 150 << 20


@pytest.mark.parametrize(
    "reply",
    [
        "| a | b |\n|---|---|\n| 1 | 2 | 3 |",
        "Before.\n| a | b |\n|---|---|\n| 1 | 2 |\n\nAfter.",
        "<table><tr><td>a</td></tr><tr><td>1</td><td>2</td></tr></table> It costs $5 or $9.",
    ],
)
def test_parse_and_read_pages_give_the_same_markdown(tmp_path, reply):
    source = write_pdf(tmp_path / "a.pdf", [100])
    with replaying(lambda _: reply) as server:
        [document] = parse("it", source, tmp_path / "out", server=server.url, check=False)
        [page] = read_pages("it", source, server=server.url, check=False)
    assert document.markdown.read_text() == page.markdown + "\n"
