"""The web page, in headless Chromium against a real server."""

import base64
import io
import shutil

import pytest
from PIL import ExifTags, Image

from fastdeploy_vl import find_boxes
from fastdeploy_vl.inputs.images import load_image
from tests.documents.scripted import script_replies
from tests.server.serving import NAME, PATIENCE, Gate, png, serving, wait_until

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE)

KEY = "sésame"
FIND = "<|ref|>cat<|/ref|><|det|>[[100, 200, 600, 900], [1, 2]]<|/det|>"
HAND_OVER = """([kind, data]) => {
    const files = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
    files.items.add(new File([bytes], `${kind}.png`, {type: "image/png"}));
    document.dispatchEvent(kind === "drop"
        ? new DragEvent(kind, {dataTransfer: files}) : new ClipboardEvent(kind, {clipboardData: files}));
}"""


@pytest.fixture(scope="module")
def tab():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        yield browser.new_page(reduced_motion="reduce")
        browser.close()


@pytest.fixture(scope="module")
def server():
    with serving("deepseek-vl2-mha", any_name=False) as served:
        yield served


@pytest.fixture
def page(tab, server):
    """Fails a test in which a script throws, the policy is broken, or a request leaves the server."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda line: "Content Security Policy" in line.text and faults.append(line.text),
        "request": lambda sent: sent.url.startswith(("http://127.0.0.1:", "data:")) or faults.append(sent),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 900, "height": 600})
    tab.goto(server.url)
    expect(tab.locator("#model")).to_have_text(NAME)
    yield tab
    tab.unroute_all()
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []


def ask(page, question):
    """Gives the messages that were sent."""
    page.get_by_label("Question").fill(question)
    with page.expect_request("**/chat/completions") as sent:
        page.keyboard.press("Enter")
    return sent.value.post_data_json["messages"]


def expect_answers(page, *texts):
    expect(page.locator(".answer:not([aria-busy]) .text")).to_have_text(list(texts))


def choose(page, data, name="photo", kind="image/png"):
    with page.expect_file_chooser() as chooser:
        page.get_by_text("Choose an image").press("Enter")
    chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})


def test_the_policy_allows_nothing_inline_or_foreign(server):
    rules = [rule.split() for rule in server.http.get("/").headers["content-security-policy"].split(";")]
    assert ["default-src", "'none'"] in rules
    assert {source for rule in rules for source in rule[1:]} == {"'none'", "'self'", "data:", "'script'"}
    assert server.http.get("/static/%2e%2e/app.py").status_code == 404


@pytest.mark.parametrize("kind", ["JPEG", "WEBP"])
def test_boxes_lie_on_the_picture_that_the_model_saw(page, monkeypatch, kind):
    script_replies(monkeypatch, FIND)
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (80, 40)).save(file, kind, exif=exif)
    choose(page, file.getvalue(), kind=f"image/{kind.lower()}")
    expect(page.locator("#picture")).to_be_visible()
    seen = load_image(ask(page, "Find it")[0]["content"][0]["image_url"]["url"])
    expect_answers(page, "cat")
    expect(page.locator(".note")).to_have_text("cat: [1, 2] is not a valid box")
    assert kind != "JPEG" or seen.size == (40, 80)
    for width, height in [(1200, 500), (340, 700)]:
        page.set_viewport_size({"width": width, "height": height})
        picture, box = page.locator("#picture").bounding_box(), page.locator(".box").bounding_box()
        across, down = picture["width"] / 999, picture["height"] / 999
        assert across / down == pytest.approx(seen.width / seen.height, rel=0.01)
        expected = [picture["x"] + 100 * across, picture["y"] + 200 * down, 500 * across, 700 * down]
        assert [box[name] for name in ("x", "y", "width", "height")] == pytest.approx(expected, abs=0.5)
        assert page.evaluate("document.documentElement.scrollWidth") == width


def test_follow_ups_keep_the_history_until_another_image_comes(page, monkeypatch):
    markup = "<img src=x><b>"
    script_replies(monkeypatch, f"{markup}<|ref|><b><|/ref|><|det|>[[1,1,9,9]]", "Two", "Three")
    page.evaluate(HAND_OVER, ["drop", base64.b64encode(png()).decode()])
    [first] = ask(page, markup)
    expect_answers(page, f"{markup}<b>")
    expect(page.locator(".tag")).to_have_text("<b>")
    assert page.locator("#turns img, b").count() == 0
    again, answer, question = ask(page, "More")
    assert (again, answer["content"][:14]) == (first, markup)
    assert question["content"] == [{"type": "text", "text": "More"}]
    expect_answers(page, f"{markup}<b>", "Two")
    page.evaluate(HAND_OVER, ["paste", base64.b64encode(png(7)).decode()])
    [only] = ask(page, "And this?")
    assert load_image(only["content"][0]["image_url"]["url"]).getpixel((0, 0)) == (7, 0, 99)
    expect_answers(page, "Three")


def test_an_answer_streams_and_stopping_cancels_it(page, server, monkeypatch):
    with Gate() as gate:
        hold = gate.before(lambda: None)
        script_replies(monkeypatch, "one two three four", before_token=lambda index: index == 2 and hold())
        ask(page, "Count")
        expect(page.locator("[aria-busy] .text")).to_contain_text("o")
        page.get_by_role("button", name="Stop").press("Enter")
        expect(page.locator(".note")).to_have_text("Stopped.")
        expect(page.get_by_label("Question")).to_be_focused()
        wait_until(lambda: server.metric('requests_total{status="499"}') == 1)
    server.wait_until_idle()


def test_errors_are_shown_and_the_question_comes_back(page):
    alert = page.get_by_role("alert")
    choose(page, b"no image", "notes.png")
    expect(alert).to_contain_text("cannot open notes.png")
    for reply, shown in [
        ({"status": 429, "json": {"error": {"message": "the <queue> is full"}}}, "the <queue> is full"),
        ({"status": 502, "body": "<html>"}, "The server answered 502."),
        ({"body": 'data: {"error": {"message": "it died"}}\n\n'}, "it died"),
        ({"body": 'data: {"cho'}, "The connection was lost before the answer ended."),
    ]:
        page.route("**/chat/completions", lambda route, _, reply=reply: route.fulfill(**reply))
        assert len(ask(page, "Hi")) == 1
        expect(alert).to_have_text(shown)
        expect(page.get_by_label("Question")).to_have_value("Hi")


def test_a_key_is_asked_for_only_when_needed(page, serve, monkeypatch):
    script_replies(monkeypatch, "Yes")
    field = page.get_by_label("API key")
    expect(field).to_be_hidden()
    page.goto(serve("deepseek-vl2-mha", api_keys=["other", KEY]).url)
    expect(field).to_be_focused()
    field.fill("wrong")
    field.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The server refused this API key.")
    field.fill(KEY)
    field.press("Enter")
    expect(field).to_be_hidden()
    ask(page, "Hi")
    expect_answers(page, "Yes")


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
