"""What a user does on the web page, and what the tests look at."""

import base64

import pytest

from fastdeploy_vl.core.elements import Element
from fastdeploy_vl.documents.records import PageResult
from fastdeploy_vl.inputs.images import load_image
from fastdeploy_vl.server import upload as uploads
from tests.server.serving import PATIENCE, png

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=1000 * PATIENCE / 3)

DESKTOP = {"width": 1280, "height": 800}
PHONE = {"width": 390, "height": 740}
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
IS_IN_SIGHT = """node => {
    const {left, right, top, bottom} = node.getBoundingClientRect();
    const isOnTop = (y) => node.contains(document.elementFromPoint((left + right) / 2, y));
    return isOnTop(top + 2) && isOnTop(bottom - 2);
}"""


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


def read_as(monkeypatch, elements_of, **details):
    """Has each page read as the elements that the function gives for its number."""

    def read(page, *_, **__):
        return PageResult(page.number, page.image.size, elements_of(page.number), **details)

    monkeypatch.setattr(uploads, "read_page", read)


def is_in_sight(locator):
    """Tells whether a node is on screen from its top to its foot, with nothing over it."""
    return locator.evaluate(IS_IN_SIGHT)


def images_in(messages):
    parts = [part for message in messages if message["role"] == "user" for part in message["content"]]
    return [load_image(part["image_url"]["url"]) for part in parts if part["type"] == "image_url"]


def download(page, button):
    """Gives the file's name and its text."""
    with page.expect_download() as event:
        press(page, button)
    return event.value.suggested_filename, event.value.path().read_text(encoding="utf-8-sig")


def copied(page):
    page.context.grant_permissions(["clipboard-read"])
    page.locator("#notice").evaluate("node => node.replaceChildren()")
    press(page, "Copy")
    expect(page.locator("#notice")).to_contain_text("The Markdown is copied.")
    return page.evaluate("navigator.clipboard.readText()")
