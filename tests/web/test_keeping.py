"""Work outlasts reloads, other tabs and slips of the hand."""

from fastdeploy_vl.inputs.images import load_image
from fastdeploy_vl.server import upload as uploads
from tests.documents.scripted import script_replies
from tests.server.serving import Gate, png
from tests.web.browsing import ask, expect, expect_answers, expect_read, hand_over, press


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


def test_removals_are_undone_in_turn_even_after_a_reload(page, monkeypatch):
    script_replies(monkeypatch, "One")
    hand_over(page, a=png(1), b=png(2))
    ask(page, "What is it?")
    expect_answers(page, "One")
    expect(page.locator("#files [data-state=read]")).to_have_count(2)
    files = page.locator("#files button")
    press(page, "Remove")
    expect(files).to_have_text(["b"])
    page.keyboard.press("Enter")
    expect(files).to_have_text(["a", "b"])

    press(page, "Remove")
    press(page, "Start over")
    page.reload()
    press(page, "Undo")
    press(page, "Undo")
    expect(files).to_have_text(["a", "b"])
    expect(page.locator(".element")).to_have_count(3)
    expect_answers(page, "One")


def test_a_copy_of_the_tab_deletes_only_its_own_files(page):
    hand_over(page)
    expect_read(page)
    with page.expect_popup() as opened:
        page.evaluate("open(location.href)")  # Like "Duplicate tab", this copies sessionStorage.
    copy = opened.value
    expect(copy.locator(".element")).to_have_count(3)
    press(copy, "Start over")
    press(copy, "Delete for good")
    copy.evaluate("async () => (await import('/static/vault.js')).recall('')")  # This waits for the deletion.
    copy.reload()
    expect(copy.locator("#invitation")).to_be_visible()
    expect(copy.locator("#removed")).to_be_hidden()

    page.reload()
    expect(page.locator(".element")).to_have_count(3)
    assert page.evaluate("async () => (await indexedDB.databases()).length") == 2


def test_all_files_go_on_after_an_outage_and_after_an_undo(page, monkeypatch):
    page.route("**/documents", lambda route: route.abort())
    hand_over(page, a=png(1), b=png(2))
    expect(page.locator("#files [data-state=failed]")).to_have_count(2)
    page.unroute_all()
    with Gate() as gate:
        monkeypatch.setattr(uploads, "read_page", gate.before(uploads.read_page))
        press(page, "Read")
        press(page, "Start over")
        press(page, "Undo")
    expect(page.locator("#files [data-state=read]")).to_have_count(2)
