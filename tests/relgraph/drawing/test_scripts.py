"""A figure with Chinese, Japanese, Korean and Hebrew names, with and without a font for them."""

import io
from pathlib import Path

import numpy as np
import pytest
from matplotlib.font_manager import findSystemFonts, fontManager, get_font
from PIL import Image

from relgraph import draw_graph
from relgraph.drawing import text
from relgraph.drawing.figure import Look, matching_picture
from relgraph.io.graph_records import graph_from_dict

pytestmark = pytest.mark.slow

HORSE, WHITE, CJK = "סוס", "לבן", "猫ね말"  # noqa: RUF001


def graph_of(name):
    boxes = [{"label": name, "xyxy": [0, 0, 4, 9]}, {"label": HORSE, "xyxy": [5, 0, 9, 9]}]
    relations = [{"subject": 0, "predicate": "on", "object": 1}]
    size = {"image_id": "a", "width": 9, "height": 9}
    return graph_from_dict(size | {"boxes": boxes, "relations": relations})


def picture(name):
    look = Look([0, 1], np.array([[0.0, 0], [3, 0]]))
    file, missing = matching_picture(graph_of(name), Image.new("RGB", (9, 9)), Path("a.png"), look)
    return Image.open(io.BytesIO(file)).tobytes(), missing


@pytest.fixture(autouse=True)
def fonts_are_looked_for_again():
    caches = text.font, text._fallbacks
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.fixture
def cjk_font(monkeypatch):
    """One is installed, but after Matplotlib made its list of fonts."""
    files = [file for file in findSystemFonts() if file.endswith(".ttc")]
    if not any(get_font(file).family_name in text.FONTS for file in files):
        pytest.skip(f"no CJK font: none of {', '.join(text.FONTS)} is installed")
    known = [entry for entry in fontManager.ttflist if entry.fname not in files]
    monkeypatch.setattr(fontManager, "ttflist", known)


def test_each_letter_has_its_own_glyph_where_a_font_is_installed(cjk_font, caplog):
    drawn = [picture(name) for name in (CJK, "犬ね말", "猫こ말", "猫ね개")]
    assert [missing for _, missing in drawn] == [""] * 4
    assert len({pixels for pixels, _ in drawn}) == 4
    assert not caplog.messages


def test_without_a_font_only_the_cjk_letters_are_reported(monkeypatch, caplog):
    monkeypatch.setattr(text, "_fallbacks", list)
    pixels, missing = picture(CJK)
    assert missing == CJK
    assert [CJK in message for message in caplog.messages] == [True]
    assert pixels == picture("犬こ개")[0]  # a stand-in is the same for all letters of a script


@pytest.mark.parametrize(
    ("words", "order"),
    [(["猫", HORSE, WHITE, "犬"], [0, 2, 1, 3]), ([HORSE, "猫", "犬", WHITE], [3, 1, 2, 0])],
)
def test_a_mixed_caption_reads_in_order(words, order):
    mentions = [{"span": (0, len(words[0])), "box": 0}]
    figure = draw_graph(graph_of("a"), caption=" ".join(words), mentions=mentions)
    caption = sorted(figure.axes[1].texts[-4:], key=lambda word: word.get_position()[0])
    assert [word.get_text() for word in caption] == [words[number] for number in order]


def test_a_stop_stays_with_its_phrase():
    placed, _ = text.place_caption("a man. a dog, too", [(0, 5, "red"), (7, 12, "blue")], 9)
    pieces = [(label.text, colour) for label, _, colour in placed]
    assert pieces == [("a man.", "red"), ("a dog,", "blue"), ("too", "none")]
    placed, _ = text.place_caption(f"a {HORSE}.", [(2, 5, "red")], 9)  # which ends on the left
    assert [colour for *_, colour in placed] == ["none", "red", "none"]
