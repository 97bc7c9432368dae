"""The studio's controls can be seen and reached in a small window."""

import pytest
from playwright.sync_api import expect

from captioning.web.advisor import Advisor

from .driving import GRAPH, enter, node

pytestmark = [pytest.mark.slow, pytest.mark.hub]

ON_TOP = """element => {
  const { x, y, width, height } = element.getBoundingClientRect();
  return element.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""
SPILLED = """rows => rows.filter((row) => row.scrollHeight > row.clientHeight + 1).length"""


@pytest.mark.parametrize("height", [650, 560])
def test_suggestions_lie_on_no_other_control(open_graph, saved, monkeypatch, height):
    words = {kind: [f"{kind} {n}" for n in range(6)] for kind in ("names", "attributes")}
    monkeypatch.setattr(Advisor, "suggestions", lambda *_: words)
    man, *others = GRAPH["boxes"]
    page = open_graph(boxes=[man | {"attributes": ["tall", "old", "thin"]}, *others])
    page.set_viewport_size({"width": 1366, "height": height})
    node(page, "man").click()
    expect(page.locator("#editor .chip")).to_have_count(12)
    assert page.locator("#editor .chips").evaluate_all(SPILLED) == 0
    for control in page.locator("#editor :is(button, input)").all():
        control.scroll_into_view_if_needed()
        assert control.evaluate(ON_TOP)
    page.get_by_role("button", name="names 5").click()
    assert saved(page)["boxes"][0]["label"] == "names 5"


@pytest.mark.parametrize("width", [950, 600])
def test_the_editor_is_in_sight_of_the_photo_and_of_the_graph(page, width):
    page.set_viewport_size({"width": width, "height": 700})
    for part in (".tag", ".node"):
        page.locator(part, has_text="camera").click()
        expect(name := page.get_by_label("Name", exact=True)).to_have_value("camera")
        assert name.evaluate(ON_TOP)
        page.keyboard.press("Escape")


def test_a_new_relation_is_scrolled_into_view(open_graph):
    stated = {"subject": 0, "object": 1, "stated": True}
    page = open_graph(relations=[stated | {"predicate": f"p{n}"} for n in range(20)])
    page.locator("#objects button", has_text="camera").click()
    page.locator("#objects button", has_text="tripod").click(modifiers=["Shift"])
    enter(page, "Predicate", "atop")
    assert page.locator(".row", has_text="atop").evaluate(ON_TOP)
