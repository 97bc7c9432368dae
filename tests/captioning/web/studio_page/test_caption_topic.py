"""What the caption is about when more is stated than fits a sentence."""

import pytest

from .driving import GRAPH, press, rename

pytestmark = [pytest.mark.slow, pytest.mark.hub]


def test_the_latest_correction_stays_in_the_caption_and_the_page_says_why(open_graph, caption):
    small = {"label": "tower", "score": 0.6, "xyxy": [410, 115, 435, 195]}
    page = open_graph(boxes=[*GRAPH["boxes"], small])
    press(page, "Accept")
    assert "tower" not in caption(page)
    assert "largest" in page.inner_text("#caption h2")

    for old, new in (("tower", "lighthouse"), ("tripod", "easel")):
        rename(page, old, new)
        page.keyboard.press("Escape")
        assert new in caption(page)
        assert f"about {new}: your latest correction" in page.inner_text("#caption h2")
    press(page, "Undo")
    assert "lighthouse" in caption(page)
