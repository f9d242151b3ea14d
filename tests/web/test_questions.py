"""Questions about a page."""

import io

import pytest
from PIL import ExifTags, Image

from fastdeploy_vl import find_boxes
from fastdeploy_vl.inputs.images import load_image
from fastdeploy_vl.server import upload as uploads
from tests.documents.scripted import script_replies
from tests.server.serving import Gate, png, wait_until
from tests.web.browsing import (
    DESKTOP,
    PHONE,
    ask,
    expect,
    expect_answers,
    expect_read,
    hand_over,
    images_in,
    press,
)

FIND = "<|ref|>cat<|/ref|><|det|>[[100, 200, 600, 900], [1, 2]]<|/det|>"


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


def test_a_double_click_asks_once_and_a_selection_stays(page, server, monkeypatch):
    sent = []
    page.on("request", lambda request: "chat/completions" in request.url and sent.append(request))
    hand_over(page)
    with Gate() as gate:
        script_replies(
            monkeypatch, "one two three four", before_token=lambda index: index == 3 and gate.hold()
        )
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
        left = server.metric('requests_total{status="499"}')
        script_replies(
            monkeypatch, "one two three four", before_token=lambda index: index == 2 and gate.hold()
        )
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
    script_replies(monkeypatch, "Hello", "A photo")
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
    expect(page.locator(".about")).to_have_text("Without an image")
    [only] = ask(page, "And now?")
    assert len(images_in([only])) == 1
    expect_answers(page, "Hello", "A photo")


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


def test_the_model_sees_only_the_chosen_page_and_the_turns_about_it(page, pdf, monkeypatch):
    answers = ["One", "Two", "Two again", "One again"]
    script_replies(monkeypatch, *answers)
    hand_over(page, report=pdf)
    expect_read(page, "3 of 3 pages read")
    widths = {1: 278, 2: 281}
    for index, (number, history) in enumerate([(1, []), (2, []), (2, ["Two"]), (1, ["One"])]):
        page.locator(f'[data-page="{number}"] > h2').click()
        messages = ask(page, "Which page?")
        assert [image.width for image in images_in(messages)] == [widths[number]]
        assert [message["content"] for message in messages if message["role"] == "assistant"] == history
        expect_answers(page, *answers[: index + 1])
    expect(page.locator(".about")).to_have_text(["Page 1", "Page 2", "Page 2", "Page 1"])


def test_a_question_that_is_too_long_costs_no_earlier_turn(page, server, monkeypatch):
    script_replies(monkeypatch, "One", "Two")
    hand_over(page)
    ask(page, "First")
    expect_answers(page, "One")
    ask(page, "sea " * server.model.max_model_len)
    expect(page.locator(".broken .note")).to_contain_text("too long for the model")
    assert [message["role"] for message in ask(page, "Second")] == ["user", "assistant", "user"]
    expect_answers(page, "One", "", "Two")


def test_the_reason_why_a_question_waits_goes_with_its_cause(page, pdf, monkeypatch):
    with Gate() as gate:
        monkeypatch.setattr(uploads, "read_page", gate.before(uploads.read_page))
        hand_over(page, report=pdf)
        page.get_by_label("Question").fill("What is it?")
        page.keyboard.press("Enter")
        expect(page.locator("#not-asked")).to_contain_text("Page 1 has not been read yet")
    expect_read(page, "3 of 3 pages read")
    expect(page.get_by_text("has not been read")).to_have_count(0)
    expect(page.get_by_label("Question")).to_have_value("What is it?")


def test_another_file_is_asked_while_an_answer_runs(page, monkeypatch):
    hand_over(page, a=png(1), b=png(2))
    with Gate() as gate:
        script_replies(monkeypatch, "One", "Two", before_token=gate.before(lambda _index: None))
        ask(page, "About a")
        gate.wait_until_reached()
        page.get_by_label("Question").fill("More about a")
        page.keyboard.press("Enter")
        expect(page.locator("#not-asked")).to_contain_text("Wait for this answer")
        page.locator("#files button").last.click()
        assert [image.getpixel((0, 0)) for image in images_in(ask(page, "About b"))] == [(2, 0, 99)]
    expect_answers(page, "Two")
    page.locator("#files button").first.click()
    expect_answers(page, "One")


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_question_is_about_a_page_in_view(page, pdf, viewport):
    page.set_viewport_size(viewport)
    hand_over(page, report=pdf)
    expect_read(page, "3 of 3 pages read")
    page.locator('[data-page="3"]').evaluate("node => node.scrollIntoView()")
    expect(page.locator("#subject")).to_contain_text("About page 3")
