"""A tab whose studio stops or refuses says what to do, and loses nothing."""

import json
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from captioning import open_studio

from .driving import enter, labels, press, rename, settled

pytestmark = [pytest.mark.slow, pytest.mark.hub]


@pytest.mark.parametrize("edited", ["while stopped", "after the restart"])
def test_an_unsaved_change_outlasts_a_restart_of_the_studio(browser, root, tmp_path, edited):
    def start(port=0):
        return open_studio(root / "photos", tmp_path, browser=False, port=port)

    def edit():
        page.locator("#objects button").first.click()
        enter(page, "Name", "photographer")
        expect(page.locator("#saved")).to_have_text("Not saved")
        assert page.locator("#notices button").all_inner_texts() == ["Discard my changes"]

    with browser.new_page() as page:
        with start() as studio:
            page.goto(studio.url)
            settled(page)
        port = urlsplit(studio.url).port
        if edited == "while stopped":
            edit()
            assert f"start it with --port {port}" in page.inner_text("#notices")
        with start(port) as studio:
            expect(page.locator("#notices")).to_contain_text("Paste the new address")
            if edited == "after the restart":
                edit()
            page.goto(studio.url)
            expect(page.locator("#saved")).to_have_text("Saved")
            assert not settled(page).inner_text("#notices")
    assert "photographer" in labels(json.loads((tmp_path / "a.jpg.json").read_text()))


def test_a_save_that_the_studio_refused_can_be_tried_again(page, saved):
    def refuse(route):
        route.fulfill(status=400, json={"error": "the disk is full"})

    page.route("**/graph?photo=a.jpg&token=*", refuse, times=1)
    rename(page, "camera", "kite")
    expect(page.locator("#notices")).to_contain_text("the disk is full")
    press(page, "Try again")
    assert labels(saved(page))[1] == "kite"
