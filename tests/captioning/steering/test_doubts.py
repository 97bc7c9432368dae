"""Confidence, and the choice among free captions."""

import pytest

from captioning.steering.doubts import Doubts, Evidence
from relgraph.io.graph_records import graph_from_dict


@pytest.fixture(scope="module")
def evidence():
    rows = [("man", [], 0.9), ("horse", ["brown"], 0.8), ("sign", ["blue"], 0.5)]
    boxes = [{"label": n, "attributes": a, "score": s, "xyxy": [0, 0, 5, 5]} for n, a, s in rows]
    relations = [{"subject": 0, "predicate": "riding", "object": 1, "score": 0.7, "salience": 0.5}]
    size = {"width": 9, "height": 9}
    return Evidence(
        graph_from_dict({"image_id": 1, **size, "boxes": boxes, "relations": relations})
    )


def test_each_doubt_is_counted(evidence):
    caption = "a man rides a horse by a red sign"
    expected = Doubts(repeats=0, names=0.8, verbs=0.3, attributes=1, words=9, obscurity=0.65)
    assert evidence.doubts(caption.split()) == pytest.approx(expected)


@pytest.mark.parametrize(
    "worse",
    [
        "a man riding a white horse",
        "a man riding a brown cow",
        "a man feeding a brown horse",
        "a brown horse riding a man",
        "a man riding a brown man",
    ],
)
def test_what_the_graph_does_not_bear_out_costs_score_and_confidence(evidence, worse):
    true, false = (caption.split() for caption in ("a man riding a brown horse", worse))
    assert evidence.penalty(true) < evidence.penalty(false)
    assert 1 > evidence.confidence(true) > evidence.confidence(false) > 0
