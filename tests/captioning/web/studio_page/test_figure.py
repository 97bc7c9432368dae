"""A saved figure looks as the page does."""

import re
from xml.etree import ElementTree

import numpy as np
import pytest

from .driving import GRAPH, drag, enter, press, rename, settled

pytestmark = [pytest.mark.slow, pytest.mark.hub]

NODES = """nodes => nodes.map((node) => {
  const { x, y, width, height } = node.querySelector("rect").getBBox();
  return [node.textContent, node.style.getPropertyValue("--colour"), x + width / 2, y + height / 2];
})"""


def download(page, kind):
    with page.expect_download() as started:
        press(page, kind)
    return started.value.path()


def plates(file):
    """Each name's colour and centre. A node comes after the photo's tag, and takes its place."""
    found = {}
    for group in ElementTree.parse(file).iterfind(".//{*}g[{*}text]"):
        if (plate := group.find(".//{*}path")) is not None:
            points = np.array(re.findall(r"-?[\d.]+", plate.get("d")), float).reshape(-1, 2)
            colour = re.search(r"fill: ([^;]+)", plate.get("style"))[1]
            found[group.find("{*}text").text] = colour, (points.min(0) + points.max(0)) / 2
    return found


def shape(centres):
    centres = np.array(centres) - np.mean(centres, 0)
    return centres / np.linalg.norm(centres)


@pytest.mark.parametrize("relations", [GRAPH["relations"], []])
def test_the_figure_has_the_pages_colours_and_layout(open_graph, relations):
    press(page := open_graph(relations=relations), "Draw a box")
    drag(page, (10, 10), (60, 50))  # the leftmost, but the last to get a colour
    enter(page, "Name", "cloud")
    drawn = plates(download(page, "SVG"))
    shown = settled(page).locator(".node").evaluate_all(NODES)
    assert len(shown) == 4
    assert [drawn[name][0] for name, *_ in shown] == [colour for _, colour, *_ in shown]
    centres = [drawn[name][1] for name, *_ in shown]
    assert shape(centres) == pytest.approx(shape([node[2:] for node in shown]), abs=0.01)


def test_letters_without_a_font_are_named_on_the_page(page):
    download(page, "PNG")
    rename(page, "camera", "kite\U0010fffd")
    download(page, "SVG")
    assert not page.inner_text("#notices")
    download(page, "PNG")
    assert "no font here has the letters \U0010fffd; use SVG" in page.inner_text("#notices")
