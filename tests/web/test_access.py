"""The page's policy, and the API key."""

import pytest

from tests.server.serving import NAME, serving
from tests.web.browsing import expect, expect_read, hand_over

KEY = "sésame"


def test_the_policy_allows_nothing_inline_or_foreign(server):
    rules = [rule.split() for rule in server.http.get("/").headers["content-security-policy"].split(";")]
    assert ["default-src", "'none'"] in rules
    assert {source for rule in rules for source in rule[1:]} == {"'none'", "'self'", "data:", "'script'"}
    assert server.http.get("/static/%2e%2e/app.py").status_code == 404


@pytest.fixture
def locked():
    with serving("deepseek-vl2-mha", api_keys=["other", KEY]) as served:
        yield served


def test_a_key_is_asked_for_first_and_once(page, locked):
    field = page.get_by_label("API key")
    expect(field).to_be_hidden()
    page.goto(locked.url)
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
