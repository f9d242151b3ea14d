"""/v1/documents, and the HTML that it gives."""

import base64
import json
import re
import subprocess
import sys

import psutil
import pypdf
import pytest

from fastdeploy_vl import parse
from fastdeploy_vl.core.elements import Element, Typeset
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.documents.sources import isolated
from fastdeploy_vl.server import upload as uploads
from fastdeploy_vl.server.rendering import html_of
from tests.documents.replaying import write_pdf
from tests.documents.scripted import script_replies
from tests.documents.sighted import raw_pdf
from tests.server.serving import png, refusal, wait_until

ROUTE = "/v1/documents"


def upload(data, **fields):
    return {"file": base64.b64encode(data).decode(), **fields}


def renderers():
    return [
        child
        for child in psutil.Process().children()
        if child.status() != "zombie" and "child_process" in " ".join(child.cmdline())
    ]


def test_it_gives_what_parse_gives(server, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "_PAGES_AT_ONCE", 1)
    source = write_pdf(tmp_path / "a.pdf", [100, 101, 102])
    script_replies(monkeypatch, *["It *rose* and", "fell."] * 3)
    [parsed] = parse(server.model, source, tmp_path / "out", pages="2-", batch_size=1)
    whole = server.http.post(ROUTE, json=upload(source.read_bytes(), pages="2-")).json()
    assert whole["markdown"] == parsed.markdown.read_text() == "It *rose* and fell.\n"
    assert (whole["page_count"], whole["pages"][0]["elements"][0]["html"]) == (
        3,
        "<p>It <em>rose</em> and</p>\n",
    )
    stream = server.http.post(
        ROUTE, json=upload(source.read_bytes(), pages="2-", stream=True, images=True)
    ).text
    start, *pages, end = map(json.loads, re.findall(r"^data: (\{.*)", stream, re.MULTILINE))
    assert (start["numbers"], end["markdown"]) == ([2, 3], whole["markdown"])
    assert all(page.pop("image").startswith("data:image/jpeg") for page in pages)
    assert pages == whole["pages"]
    wait_until(lambda: not renderers())


def test_a_plain_page_needs_no_model(server, tmp_path, monkeypatch):
    data = write_pdf(tmp_path / "a.pdf", [300], texts=[["", "The tide rose."]]).read_bytes()
    script_replies(monkeypatch, *["The tide rose."] * 2)
    ways = [{"read": "auto"}, {"read": "model"}, {"read": "auto", "prompt": "Copy it."}]
    replies = [server.http.post(ROUTE, json=upload(data, **fields)).json() for fields in ways]
    assert [reply["pages"][0]["read_by"] for reply in replies] == ["pdf", "model", "model"]
    assert {reply["markdown"] for reply in replies} == {"The tide rose.\n"}
    assert server.http.post(ROUTE, json=upload(data, read="fast")).status_code == 400


def test_pages_are_structured_and_keep_their_typeset_private(server, monkeypatch):
    elements = [
        Element("Section-header", "## Tides", (0, 0, 9, 4), typeset=Typeset(14)),
        Element("Section-header", "## March", (0, 5, 9, 9), typeset=Typeset(10)),
    ]
    monkeypatch.setattr(uploads, "read_page", lambda page, **_: PageResult(1, (9, 9), elements))
    reply = server.http.post(ROUTE, json=upload(png())).json()
    [page] = reply["pages"]
    assert reply["markdown"] == page["markdown"] + "\n" == "# Tides\n\n## March\n"
    assert set(page["elements"][0]) == {"category", "text", "box", "picture", "confidence", "doubt", "html"}
    assert page["elements"][0]["html"] == "<h1>Tides</h1>\n"


def test_bad_files_and_limits(server, tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_PAGES", 2)
    pdf = write_pdf(tmp_path / "a.pdf", [100] * 3).read_bytes()
    for body, message in [
        ({"file": "/etc/hostname"}, "base64"),
        (upload(b"%PDF-1.4 and no more", stream=True), "damaged"),
        (upload(pdf), "the limit is 2"),
        (upload(png(), pages="2"), "ends at page 1"),
        (upload(png(), task="table"), "no tasks"),
    ]:
        assert message in refusal(server.http.post(ROUTE, json=body))["message"]


def test_leaving_cancels_the_reading_and_ends_the_renderer(server, tmp_path, sampling):
    body = upload(write_pdf(tmp_path / "a.pdf", [100] * 30).read_bytes(), stream=True)
    with server.http.stream("POST", ROUTE, json=body) as response:
        sampling.wait_until_reached()
        assert (response.status_code, len(renderers())) == (200, 1)
    wait_until(lambda: not renderers())
    sampling.open()
    server.wait_until_idle()


def slow_pdf(path):
    """Its one page draws a million large triangles."""
    form = "/Type/XObject/Subtype/Form/BBox[0 0 420 500]"
    forms = [f"<<{form}/Length 25>>\nstream\n0 0 m 400 500 l 9 9 l h B\nendstream"]
    for inner in range(6, 12):
        head = f"{form}/Resources<</XObject<</X {inner} 0 R>>>>/Length 60"
        forms.append(f"<<{head}>>\nstream\n{'/X Do ' * 10}\nendstream")
    annotation = "/Annots[<</Subtype/Stamp/F 4/Rect[0 0 420 500]/AP<</N 12 0 R>>>>]"
    return raw_pdf(path, "", page=annotation, more_objects=forms)


def test_a_page_that_takes_too_long_spoils_no_other(tmp_path, monkeypatch):
    writer = pypdf.PdfWriter(clone_from=write_pdf(tmp_path / "a.pdf", [100, 101]))
    writer.insert_page(pypdf.PdfReader(slow_pdf(tmp_path / "b.pdf")).pages[0], 1)
    writer.write(tmp_path / "c.pdf")
    file = isolated.IsolatedFile((tmp_path / "c.pdf").read_bytes(), 72, None)
    pages = file.pages()
    first = pages.render(1)
    with monkeypatch.context() as patch:
        patch.setattr(file._child, "_timeout", 0.5)
        with pytest.raises(ValueError, match="cannot be rendered"):
            pages.render(2)
    assert (pages.render(3).image.width, first.cut((0, 0, 10, 10), (40, 40)).size) == (101, (40, 40))
    file.close()
    with pytest.raises(ValueError, match="cannot be rendered"):
        pages.render(3)


def test_a_busy_renderer_ends_with_a_killed_server(tmp_path):
    program = (
        "import sys; from fastdeploy_vl.documents.sources.isolated import IsolatedFile;"
        "pages = IsolatedFile(open(sys.argv[1], 'rb').read(), 72, None).pages();"
        "print(flush=True); pages.render(1)"
    )
    with psutil.Popen(
        [sys.executable, "-c", program, slow_pdf(tmp_path / "a.pdf")], stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        [child] = parent.children()
        idle_seconds = child.cpu_times().user
        wait_until(lambda: child.cpu_times().user > idle_seconds + 0.3)
        parent.kill()
    _, alive = psutil.wait_procs([child], 3)
    assert [each for each in alive if each.status() != "zombie"] == []


def test_large_pages_are_read_one_at_a_time(server, tmp_path, monkeypatch):
    events = []
    page_job = uploads.page_job
    page_reply = uploads.page_reply
    monkeypatch.setattr(uploads, "read_page", lambda page, **_: PageResult(page.number, page.image.size))
    monkeypatch.setattr(uploads, "page_job", lambda *given: events.append("render") or page_job(*given))
    monkeypatch.setattr(
        uploads, "page_reply", lambda *given, **named: events.append("send") or page_reply(*given, **named)
    )
    monkeypatch.setattr(uploads, "_PIXELS_AT_ONCE", 100_000)
    server.http.post(ROUTE, json=upload(write_pdf(tmp_path / "a.pdf", [100] * 3).read_bytes()))
    assert events == ["render", "send"] * 3


@pytest.mark.parametrize(
    ("category", "text", "part"),
    [
        ("Text", "Tax ($) or ($)", "Tax ($) or ($)"),
        ("Formula", r"\frac{a}{b}", '<math display="block"><mrow><mfrac>'),
        ("Text", r"so \(x^2\) costs $5 or $9", "</math> costs $5 or $9"),
        ("Table", '<table><tr><td colspan="2">$x^2$ at $5</td></tr></table>', '<td colspan="2"><math'),
        ("Formula", r"\newcommand{\a}{\a\a}\a", "<code>"),
    ],
)
def test_rendering(category, text, part):
    assert part in html_of(Element(category, text, None))


@pytest.mark.parametrize("category", ["Text", "Formula", "Table"])
def test_a_models_markup_stays_text(category):
    text = r"<script>a()</script> ![i](http://a.test/i) [l](javascript:a()) "
    text += r"$\text{<img src=x onerror=a()>} \href{javascript:a()}{b}$"
    rendered = html_of(
        Element(
            category, f"<table><tr><td rowspan=2 onclick=a()>{text}" if category == "Table" else text, None
        )
    )
    assert not re.search(r"<script|<img|<[^>]* (on\w+|src)=|href=\"java", rendered)
