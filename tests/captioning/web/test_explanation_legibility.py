"""The explanation page can be read: its contrast, and the cells' tags."""

import io

import numpy as np
import pytest
from PIL import Image

from captioning.web.explanation import write_page
from relgraph.drawing.figure import COLOURS

pytestmark = pytest.mark.slow

CELLS = [[x, y, x + 100, y + 150] for y in (0, 150, 300) for x in (0, 100, 200)]
OUTSIDE = """tags => tags.map((tag) => {
  const cell = tag.closest(".frame").querySelectorAll(".region")[tag.dataset.region];
  const [a, b] = [tag.querySelector("rect"), cell].map((part) => part.getBoundingClientRect());
  return Math.max(b.left - a.left, b.top - a.top, a.right - b.right, a.bottom - b.bottom);
})"""


def explanation(cells):
    """Each of three words attends to a row of cells, and a little to the first of many boxes."""
    gates, count = {"forward": [0.5], "backward": [0.5]}, len(COLOURS)
    boxes = [{"label": "HHH", "xyxy": [n, 0, n + 9, 9], "self_gate": [0.5]} for n in range(count)]
    relations = [
        {"subject": n, "predicate": "HHH", "object": n + 1, "gates": gates} for n in (0, 2)
    ]
    words = []
    for row in range(3):
        own = [0.32 * (cell // 3 == row) for cell in range(len(cells))]
        weights = {"image": 0, "boxes": [0.04] + [0] * (count - 1), "cells": own}
        attention = {"explicit": weights, "implicit": weights}
        words.append({"word": "a", "probability": 0.5, "attention": attention})
    about = {"image_id": "a", "width": 300, "height": 450, "caption": "a a a"}
    return about | {"boxes": boxes, "relations": relations, "cells": cells, "words": words}


@pytest.fixture
def show(browser, tmp_path):
    pages = []

    def open_page(cells=CELLS, **options):
        write_page(file := tmp_path / f"{len(pages)}.html", [(explanation(cells), None)], "")
        pages.append(browser.new_page(offline=True, reduced_motion="reduce", **options))
        pages[-1].goto(file.as_uri())
        return pages[-1]

    yield open_page
    for page in pages:
        page.close()


def contrast(pixels):
    """WCAG's ratio between the lightest and the darkest of the pixels."""
    rgb = pixels / 255
    linear = np.where(rgb <= 0.04045, rgb / 12.92, ((rgb + 0.055) / 1.055) ** 2.4)
    luminance = linear @ [0.2126, 0.7152, 0.0722]
    return (luminance.max() + 0.05) / (luminance.min() + 0.05)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_faded_names_and_predicates_reach_wcag_aa(show, scheme):
    page = show(color_scheme=scheme, device_scale_factor=3)
    page.locator(".word").first.click()
    page.locator(".diagram").scroll_into_view_if_needed()
    screen = np.array(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))
    ratios = []
    for text in page.locator(".diagram.lit text").all():
        x, y, width, height = (3 * text.bounding_box()[k] for k in ("x", "y", "width", "height"))
        middle = screen[round(y + height / 2), round(x + 3) : round(x + width - 3)]
        ratios.append(contrast(middle))
    assert len(ratios) == len(COLOURS) + 2
    assert min(ratios) >= 4.5


@pytest.mark.parametrize("width", [900, 1400])
def test_a_cells_tag_lies_in_its_cell(show, width):
    page = show(viewport={"width": width, "height": 800})
    for word in page.locator(".word").all():
        word.click()
        outside = page.locator(".tag").evaluate_all(OUTSIDE)
        assert len(outside) == 6
        assert max(outside) < 1.5


def test_a_cell_is_explained_where_there_are_any(show):
    assert "that grid is a cell" in show().inner_text("header")
    assert "that grid" not in show(cells=[]).inner_text("header")
