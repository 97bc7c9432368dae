"""Find, with the real detector."""

import pytest
from playwright.sync_api import expect

from .driving import enter, labels, press, rename

pytestmark = [pytest.mark.slow, pytest.mark.hub]


def find(page, name):
    enter(page, "Look for a name or phrase", name)
    expect(page.locator("#found")).to_contain_text(name)
    expect(page.locator("#found")).not_to_contain_text("Looking")
    assert not page.inner_text("#notices")
    return page.locator("#found button")


def test_a_faint_place_is_not_offered(page):
    assert find(page, "piano").count() == 0  # whose best place scores between 2% and 5%
    assert "Nothing found" in page.inner_text("#found")


def test_a_box_that_is_there_is_selected(page):
    assert find(page, "tripod").first.inner_text().endswith("select tripod")
    page.locator(".tag[data-place='0']").click()
    assert page.locator("#objects [data-selected]").all_inner_texts() == ["tripod"]
    assert (page.locator("#objects button").count(), page.inner_text("#saved")) == (3, "Draft")


def test_a_box_of_another_name_is_renamed_or_else_doubled_on_request(page, saved):
    rename(page, "tripod", "easel")
    assert find(page, "tripod").first.inner_text().endswith("rename easel")
    page.locator(".tag[data-place='0']").click()
    assert labels(saved(page)) == ["man", "camera", "tripod"]
    press(page, "Undo")
    find(page, "tripod")
    press(page, "Add place 1 as another box")
    assert labels(saved(page)) == ["man", "camera", "easel", "tripod"]


@pytest.mark.usefixtures("real_vectors")
def test_a_phrase_selects_its_box_or_adds_it_under_a_name(page, saved):
    assert find(page, "the man behind the camera").first.inner_text().endswith("select man")
    find(page, "the tripod on the grass").first.click()
    page.keyboard.press("Delete")
    assert labels(saved(page)) == ["man", "camera"]
    assert find(page, "the tripod on the grass").first.inner_text().endswith("add")
    page.locator(".tag[data-place='0']").click()
    assert labels(saved(page)) == ["man", "camera", "tripod"]
