"""What is shown of a graph."""

import pytest

from relgraph import triplets
from relgraph.io.graph_records import graph_from_dict
from relgraph.selection import summarise

MEAL = {"pizza": [20, 20, 80, 80], "broccoli": [40, 40, 50, 50], "table": [0, 0, 100, 100]}
MEAL |= {"fork": [85, 20, 95, 80], "cup": [0, 0, 15, 15]}


def scene(boxes, *relations, main=None):
    """Relations are (subject, predicate, object, score) and any salience, with boxes by name."""
    names = list(boxes)
    rows = [{"label": n, "xyxy": boxes[n], "score": 0.9 if n == main else 0.3} for n in names]
    keys = "subject", "predicate", "object", "score", "salience"
    edges = [
        dict(zip(keys, (names.index(s), p, names.index(o), *rest), strict=False))
        for s, p, o, *rest in relations
    ]
    size = {"width": 100, "height": 100}
    return graph_from_dict({"image_id": 1, "boxes": rows, "relations": edges} | size)


def shown(graph, **options):
    return [" ".join(triplet[:3]) for triplet in triplets(graph, **options)]


def test_the_main_subject_leads_and_the_rest_go_by_salience_and_not_by_score():
    relations = ("cup", "near", "fork", 0.99, 0.4), ("fork", "beside", "table", 0.75, 0.7)
    graph = scene(MEAL, *relations, ("pizza", "with", "broccoli", 0.9, 0.5), main="pizza")
    assert shown(graph) == ["pizza with broccoli", "fork beside table", "cup near fork"]
    assert shown(graph, top=None) == ["cup near fork", "pizza with broccoli", "fork beside table"]


def test_the_less_salient_a_relation_the_surer_it_must_be():
    graph = scene(MEAL, ("pizza", "on", "table", 0.6, 0.8), ("cup", "near", "fork", 0.9, 0.05))
    assert shown(graph) == ["pizza on table"]
    assert shown(graph, min_score=0) == ["pizza on table", "cup near fork"]


@pytest.mark.parametrize("doubtful", [(0.3, 0.9), (0.04,)])
def test_where_nothing_is_likely_nothing_is_shown_unless_asked_for(doubtful):
    graph = scene(MEAL, ("pizza", "on", "table", *doubtful))
    assert summarise(graph, 6).lines()[0].startswith("no relations; objects: ")
    assert shown(graph, min_score=0.01) == shown(graph, top=None) == ["pizza on table"]


def test_scores_without_a_salience_keep_their_lower_bar():
    assert shown(scene(MEAL, ("pizza", "on", "table", 0.2))) == ["pizza on table"]


def test_a_thing_is_on_its_nearest_support():
    far, near = ("broccoli", "on", "table", 0.9, 0.9), ("broccoli", "on", "pizza", 0.9, 0.5)
    assert shown(scene(MEAL, far, near)) == ["broccoli on pizza"]
    assert shown(scene(MEAL, far, (*near[:3], 0.3, 0.5))) == ["broccoli on table"]
    assert len(shown(scene(MEAL, (*far[:3], 1), near))) == 2  # stated


def test_a_hat_has_one_wearer_unless_two_are_stated():
    boxes = {"man": [0, 0, 50, 90], "woman": [40, 0, 90, 90], "hat": [40, 0, 50, 10]}
    first, second = ("man", "wearing", "hat"), ("woman", "holding", "hat")
    assert shown(scene(boxes, (*first, 0.9), (*second, 0.3))) == ["man wearing hat"]
    assert len(shown(scene(boxes, (*first, 1), (*second, 1)))) == 2


def test_what_is_stated_comes_before_any_guess():
    graph = scene(
        MEAL, ("pizza", "on", "table", 0.99, 0.99), ("cup", "near", "fork", 1), main="pizza"
    )
    assert shown(graph, top=1) == ["cup near fork"]
