"""The web page, in headless Chromium against a real server."""

import base64
import io
import json
import shutil

import pytest
from PIL import ExifTags, Image

from fastdeploy_vl import find_boxes
from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.inputs.images import load_image
from fastdeploy_vl.server import upload as uploads
from tests.documents.replaying import write_pdf
from tests.documents.scripted import script_replies
from tests.server.serving import NAME, PATIENCE, Gate, png, serving, wait_until

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE / 3)

KEY = "sésame"
FIND = "<|ref|>cat<|/ref|><|det|>[[100, 200, 600, 900], [1, 2]]<|/det|>"
HAND_OVER = """([kind, named]) => {
    const files = new DataTransfer();
    for (const [name, data] of named) {
        files.items.add(new File([Uint8Array.from(atob(data), (letter) => letter.charCodeAt(0))], name));
    }
    document.dispatchEvent(kind === "drop"
        ? new DragEvent(kind, {dataTransfer: files}) : new ClipboardEvent(kind, {clipboardData: files}));
}"""
ELEMENTS = [
    Element("Title", "# Tides <b onclick=a()>", (10, 10, 90, 30)),
    Element("Table", "<table><tr><td>Gauge</td><td>High</td></tr></table>", (10, 40, 90, 60)),
    Element("Formula", r"\frac{a}{b}", (10, 70, 90, 90), doubt="the model was unsure of it"),
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def server():
    with serving("deepseek-vl2-mha", any_name=False) as served:
        yield served


@pytest.fixture
def page(browser, server, monkeypatch):
    """Fails a test in which a script throws, the policy is broken, or a request leaves the server.

    Pages are read as ELEMENTS, so that scripted replies go to the questions.
    """
    monkeypatch.setattr(
        uploads, "read_page", lambda page, *_, **__: PageResult(page.number, page.image.size, ELEMENTS)
    )
    faults, own = [], ("http://127.0.0.1:", "data:", "blob:")
    with browser.new_context(reduced_motion="reduce", viewport={"width": 1100, "height": 700}) as context:
        tab = context.new_page()
        tab.on("pageerror", lambda error: faults.append(error))
        tab.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        tab.on("request", lambda sent: sent.url.startswith(own) or faults.append(sent))
        tab.goto(server.url)
        expect(tab.locator("#model")).to_have_text(NAME)
        yield tab
    assert faults == []


def ask(page, question):
    """Gives the messages that were sent."""
    page.get_by_label("Question").fill(question)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json["messages"]


def expect_answers(page, *texts):
    expect(page.locator(".answer:not([aria-busy]) .text")).to_have_text(list(texts))


def hand_over(page, kind="drop", **files):
    named = (files or {"photo": png(0, (100, 100))}).items()
    page.evaluate(HAND_OVER, [kind, [[name, base64.b64encode(data).decode()] for name, data in named]])


def expect_read(page, status="1 of 1 page read"):
    expect(page.locator("#status")).to_have_text(status)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).press("Enter")


@pytest.fixture
def pdf(tmp_path):
    return write_pdf(tmp_path / "a.pdf", [100, 101, 102]).read_bytes()


def test_the_policy_allows_nothing_inline_or_foreign(server):
    rules = [rule.split() for rule in server.http.get("/").headers["content-security-policy"].split(";")]
    assert ["default-src", "'none'"] in rules
    assert {source for rule in rules for source in rule[1:]} == {"'none'", "'self'", "data:", "'script'"}
    assert server.http.get("/static/%2e%2e/app.py").status_code == 404


def test_pages_stand_beside_their_text_and_pointing_marks_both(page, pdf):
    hand_over(page, **{"report.pdf": pdf})
    expect_read(page, "3 of 3 pages read")
    first = page.locator(".page").first
    expect(first.locator("h1")).to_have_text("Tides <b onclick=a()>")
    expect(first.locator("th")).to_have_text(["Gauge", "High"])
    expect(first.locator(".element.doubtful mfrac")).to_be_visible()
    picture, text = (first.locator(part).bounding_box() for part in (".frame", ".page-text"))
    assert picture["x"] + picture["width"] < text["x"]
    first.locator(".region.doubtful").hover()
    expect(page.locator(".element.pointed")).to_contain_text("unsure")
    first.locator(".element").first.hover()
    marked = page.locator(".region.pointed").bounding_box()
    assert marked["x"] - picture["x"] == pytest.approx(10 / 278 * picture["width"], abs=0.5)
    page.mouse.move(0, 0)
    page.get_by_role("button", name="Remove").press("Tab")
    page.keyboard.press("ArrowDown")
    expect(page.locator(".element.pointed")).to_contain_text("Gauge")
    page.set_viewport_size({"width": 340, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 340


def test_the_result_is_copied_and_downloaded(page):
    page.context.grant_permissions(["clipboard-read"])
    hand_over(page, **{"scan.png": png()})
    expect_read(page)
    saved = {}
    for kind in ("Markdown", "JSON"):
        with page.expect_download() as download:
            press(page, f"Download {kind}")
        saved[download.value.suggested_filename] = download.value.path().read_text()
    press(page, "Copy")
    assert page.evaluate("navigator.clipboard.readText()") == saved["scan.md"]
    assert "| Gauge | High |" in saved["scan.md"]
    assert json.loads(saved["scan.json"])["pages"][0]["elements"][0]["box"] == [10, 10, 90, 30]


def test_all_files_are_taken_and_a_bad_one_spoils_none(page, pdf):
    tiff, frame = io.BytesIO(), Image.new("L", (100, 100))
    frame.save(tiff, "TIFF", save_all=True, append_images=[frame])
    hand_over(page, notes=b"no image", fax=tiff.getvalue(), report=pdf)
    expect(page.locator("#files [data-state=read]")).to_have_text(["fax", "report"])
    expect(page.locator("#status.failed")).to_contain_text("the image")
    press(page, "fax")
    expect(page.locator(".page")).to_have_count(2)


def test_a_reading_is_cancelled_and_goes_on_from_there(page, server, pdf, monkeypatch):
    read, widths = uploads.read_page, []
    with Gate() as gate:
        held = gate.before(read)

        def slow(one, *arguments, **options):
            widths.append(one.image.width)
            return (read if one.image.width == 278 else held)(one, *arguments, **options)

        monkeypatch.setattr(uploads, "read_page", slow)
        hand_over(page, report=pdf)
        expect_read(page, "Reading · 1 of 3 pages read")
        left = server.metric('requests_total{status="499"}')
        press(page, "Cancel")
        expect_read(page, "Stopped · 1 of 3 pages read")
        wait_until(lambda: server.metric('requests_total{status="499"}') > left)
    press(page, "Read the rest")
    expect_read(page, "3 of 3 pages read")
    assert widths.count(278) == 1


@pytest.mark.parametrize("kind", ["JPEG", "WEBP"])
def test_boxes_lie_on_the_picture_that_the_model_saw(page, monkeypatch, kind):
    script_replies(monkeypatch, FIND)
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (80, 40)).save(file, kind, exif=exif)
    with page.expect_file_chooser() as chooser:
        press(page, "Add files")
    chooser.value.set_files({"name": "photo", "mimeType": f"image/{kind.lower()}", "buffer": file.getvalue()})
    expect_read(page)
    seen = load_image(ask(page, "Find it")[0]["content"][0]["image_url"]["url"])
    expect_answers(page, "cat")
    expect(page.locator(".answer .note")).to_have_text("cat: [1, 2] is not a valid box")
    assert kind != "JPEG" or seen.size == (40, 80)
    for width, height in [(1200, 500), (340, 700)]:
        page.set_viewport_size({"width": width, "height": height})
        picture, box = page.locator(".frame img").bounding_box(), page.locator(".box").bounding_box()
        across, down = picture["width"] / 999, picture["height"] / 999
        assert across / down == pytest.approx(seen.width / seen.height, rel=0.01)
        expected = [picture["x"] + 100 * across, picture["y"] + 200 * down, 500 * across, 700 * down]
        assert [box[name] for name in ("x", "y", "width", "height")] == pytest.approx(expected, abs=0.5)


def test_work_is_kept_through_another_image_and_a_reload_but_not_for_another_tab(page, server, monkeypatch):
    markup = "<img src=x><b>"
    script_replies(monkeypatch, markup, "Two", "Three")
    hand_over(page, first=png())
    [first] = ask(page, markup)
    expect_answers(page, markup)
    hand_over(page, "paste", second=png(7))
    [only] = ask(page, "And this?")
    assert load_image(only["content"][0]["image_url"]["url"]).getpixel((0, 0)) == (7, 0, 99)
    expect_answers(page, "Two")
    expect_read(page)
    monkeypatch.delattr(uploads, "read_page")
    page.reload()
    expect_answers(page, "Two")
    press(page, "first")
    expect(page.locator(".element")).to_have_count(3)
    again, answer, question = ask(page, "More")
    assert (again, answer["content"], question["content"]) == (
        first,
        markup,
        [{"type": "text", "text": "More"}],
    )
    expect_answers(page, markup, "Three")
    assert page.locator("#turns img, b").count() == 0
    (other := page.context.new_page()).goto(server.url)
    expect(other.locator("#invitation")).to_be_visible()


def test_a_double_click_asks_once_and_a_selection_stays(page, server, monkeypatch):
    sent = []
    page.on("request", lambda request: "chat/completions" in request.url and sent.append(request))
    hand_over(page)
    with Gate() as gate:
        hold = gate.before(lambda: None)
        script_replies(monkeypatch, "one two three four", before_token=lambda index: index == 3 and hold())
        page.get_by_label("Question").fill("Count")
        page.locator("#send").dblclick(delay=60)
        expect(page.locator("[aria-busy] .text")).to_contain_text("on")
        page.evaluate(
            "(text => getSelection().setBaseAndExtent(text, 0, text, 2))"
            "(document.querySelector('.text').firstChild)"
        )
    expect_answers(page, "one two three four")
    assert (page.evaluate("`${getSelection()}`"), len(sent)) == ("on", 1)


def test_stopping_cancels_an_answer(page, server, monkeypatch):
    hand_over(page)
    expect_read(page)
    with Gate() as gate:
        hold, left = gate.before(lambda: None), server.metric('requests_total{status="499"}')
        script_replies(monkeypatch, "one two three four", before_token=lambda index: index == 2 and hold())
        ask(page, "Count")
        expect(page.locator("[aria-busy] .text")).to_contain_text("o")
        press(page, "Stop")
        expect(page.locator(".answer .note")).to_have_text("Stopped.")
        expect(page.get_by_label("Question")).to_be_focused()
        wait_until(lambda: server.metric('requests_total{status="499"}') > left)
    server.wait_until_idle()


def test_a_broken_answer_is_marked_can_be_retried_and_is_never_history(page, monkeypatch):
    hand_over(page)
    half = 'data: {"choices": [{"delta": {"content": "Half"}}]}\n\n'
    for reply, shown in [
        ({"status": 429, "json": {"error": {"message": "the <queue> is full"}}}, "the <queue> is full"),
        ({"status": 502, "body": "<html>"}, "The server answered 502."),
        ({"body": half + 'data: {"error": {"message": "it died"}}\n\n'}, "it died"),
        ({"body": half + 'data: {"cho'}, "The connection was lost before the end."),
    ]:
        page.route("**/chat/completions", lambda route, _, reply=reply: route.fulfill(**reply))
        assert len(ask(page, "Hi")) == 1
        expect(page.locator(".broken .note").last).to_have_text(f"Not finished: {shown}")
    page.unroute_all()
    script_replies(monkeypatch, "Whole")
    page.get_by_role("button", name="Retry").last.click()
    expect_answers(page, "", "", "Half", "Whole")


def test_a_question_without_an_image_prompts_for_one(page, monkeypatch):
    script_replies(monkeypatch, "Hello")
    page.get_by_label("Question").fill("What is in this image?")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Add an image")).to_be_visible()
    expect(page.locator(".question")).to_have_count(0)
    press(page, "Go on without")
    expect_answers(page, "Hello")
    page.get_by_label("Question").fill("And in this picture?")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Add an image")).to_be_visible()
    hand_over(page)
    expect_read(page)
    expect_answers(page, "Hello")


def test_the_chosen_page_and_the_question_outlast_tabbing_and_a_reload(page, pdf):
    hand_over(page, report=pdf)
    expect_read(page, "3 of 3 pages read")
    page.locator('[data-page="2"] .element').first.press("Enter")
    page.keyboard.press("Tab")
    page.get_by_label("Question").fill("Half a")
    page.reload()
    expect(page.locator("#subject")).to_contain_text("About page 2")
    expect(page.get_by_label("Question")).to_have_value("Half a")


def test_a_double_click_removes_one_file(page):
    hand_over(page, a=png(1), b=png(2), c=png(3))
    expect(page.locator("#files [data-state=read]")).to_have_count(3)
    page.locator("#remove").dblclick()
    expect(page.locator("#files button")).to_have_text(["b", "c"])


def test_a_full_context_makes_room(page, server, monkeypatch):
    script_replies(monkeypatch, "One", "Two")
    hand_over(page)
    long = "sea " * int(
        0.6 * server.model.max_model_len / len(server.model.tokenizer.encode("sea " * 100)) * 100
    )
    ask(page, long)
    expect_answers(page, "One")
    ask(page, long)
    expect_answers(page, "One", "Two")
    expect(page.locator(".answer .note")).to_contain_text("oldest turns")


def test_a_key_is_asked_for_first_and_once(page, serve):
    field = page.get_by_label("API key")
    expect(field).to_be_hidden()
    page.goto(serve("deepseek-vl2-mha", api_keys=["other", KEY]).url)
    expect(field).to_be_focused()
    expect(page.get_by_label("Question")).to_be_hidden()
    field.fill("wrong")
    field.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The server refused this API key.")
    field.fill(KEY)
    field.press("Enter")
    expect(field).to_be_hidden()
    page.reload()
    expect(page.locator("#model")).to_have_text(NAME)
    hand_over(page)
    expect_read(page)


def test_the_page_reads_replies_as_python_does(page):
    text = (
        f"<|ref|>a<|/ref|> or <|det|>[[1,1,2,2], x, [9,1,2,2], [1,1,2,1000]]{FIND}<|ref|>b\n<|det|>[3,3,4,4]"
    )
    cuts = [text[:end] for end in range(len(text) + 1)]
    script = "async (cuts) => cuts.map((await import('/static/grounding.js')).readReply)"
    for cut, read in zip(cuts, page.evaluate(script, cuts), strict=True):
        finds = [part for part in read["parts"] if isinstance(part, dict)]
        boxes = [(one["label"], tuple(round(999 * v) for v in box)) for one in finds for box in one["boxes"]]
        expected = find_boxes(cut, (999, 999))
        assert (boxes, len(read["problems"])) == (expected.boxes, len(expected.problems))
