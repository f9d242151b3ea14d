"""The web page is tested in headless Chromium, against a real server."""

import shutil

import pytest

from tests.documents.replaying import write_pdf
from tests.server.serving import NAME, serving
from tests.web.browsing import ELEMENTS, expect, playwright, read_as


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture(scope="session")
def server():
    with serving("deepseek-vl2-mha", any_name=False) as served:
        yield served


@pytest.fixture
def page(browser, server, monkeypatch):
    """Fails a test in which a script throws, the policy is broken, or a request leaves the server.

    Pages are read as ELEMENTS, so that scripted replies go to the questions.
    """
    read_as(monkeypatch, lambda _number: ELEMENTS)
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


@pytest.fixture
def pdf(tmp_path):
    return write_pdf(tmp_path / "a.pdf", [100, 101, 102]).read_bytes()
