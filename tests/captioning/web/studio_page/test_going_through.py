"""Going through a folder: the list of photos, and a photo that is still loading."""

import pytest
from playwright.sync_api import expect

from .driving import ODD_PHOTO, press, settled

pytestmark = [pytest.mark.slow, pytest.mark.hub]


def test_the_list_opens_at_the_open_photo(page, monkeypatch):
    monkeypatch.setattr("captioning.web.routes.PAGE", 2)
    for key in "nn":
        page.keyboard.press(key)
    press(page, ODD_PHOTO)
    expect(page.locator("#pages")).to_contain_text("of 4")
    assert page.locator("#thumbnails button").all_inner_texts() == [ODD_PHOTO, "d.jpg"]
    press(page, "Earlier photos")
    expect(page.locator("#thumbnails button")).to_have_text(["a.jpg", "b.jpg"])
    press(page, "Close")
    settled(page)


def test_enter_in_the_filter_opens_the_first_match(page):
    press(page, "a.jpg")
    page.keyboard.type("nothing\n")
    expect(page.locator("#thumbnails")).to_have_text("No such photos.")
    page.get_by_label("Part of a name").fill("")
    page.keyboard.type("b.j\n")
    expect(page.locator(".current")).to_have_text("b.jpg")
    assert not settled(page).locator("#gallery").is_visible()


@pytest.mark.parametrize(
    "accept",
    [lambda page: page.keyboard.press("a"), lambda page: press(page, "Accept")],
    ids=["key", "button"],
)
def test_accept_says_that_a_loading_draft_is_not_accepted(page, saved, accept):
    held = []
    page.route("**/graph?photo=b.jpg&token=*", lambda route: held.append(route), times=1)
    press(page, "Next photo")
    expect(page.locator(".current")).to_have_text("b.jpg")
    accept(page)
    expect(page.locator("#notices")).to_contain_text("Not accepted")
    held.pop().continue_()
    assert settled(page).inner_text("#review") == "To review"
    accept(page)
    assert saved(page, "b.jpg")["reviewed"] and not page.inner_text("#notices")
