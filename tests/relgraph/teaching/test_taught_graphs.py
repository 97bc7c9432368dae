"""What is done with a taught model's boxes and relations, without running one."""

import json

import pytest
import torch

from captioning.steering.planning import Request, plan
from captioning.web.folders import Folders, for_page
from relgraph.io.graph_records import graph_from_dict
from relgraph.regions.detectors import Detections
from relgraph.regions.taught import joined, looks_like
from relgraph.selection import drafted_relations, summarise


def taught_graph(valves=8):
    """A weak valve, a pump, and likely valves. Each valve feeds the pump, the last one weakly."""
    boxes = [{"label": "valve", "score": 0.1}, {"label": "pump", "score": 0.9}]
    boxes += [{"label": "valve", "score": 0.6}] * valves
    boxes = [box | {"xyxy": [3 * n, 0, 3 * n + 2, 2]} for n, box in enumerate(boxes)]
    scores = {0: 0.15} | dict.fromkeys(range(2, len(boxes)), 0.7) | {len(boxes) - 1: 0.2}
    relations = [
        {"subject": box, "predicate": "feeds", "object": 1, "score": score, "salience": 1}
        for box, score in scores.items()
    ]
    head = {"version": 2, "image_id": "00.png", "width": 40, "height": 30}
    return head | {"boxes": boxes, "relations": relations, "recipe": {"taught": ["valve", "pump"]}}


def test_every_likely_thing_is_shown_and_every_likely_relation_drafted():
    graph = graph_from_dict(taught_graph())
    assert sorted(summarise(graph, 6).numbers) == list(range(1, 10))
    assert len(summarise(graph, 6).triplets) == 6
    assert sorted(r.subject for r in drafted_relations(graph)) == list(range(2, 9))


def test_a_caption_follows_nothing_weak():
    outlines = plan(graph_from_dict(taught_graph(valves=2)), Request(follow=True), 40)
    assert [outline.words() for outline in outlines] == [["pump", "valve", "feeds"]]


def test_the_studio_leaves_out_weak_boxes_and_undo_brings_the_file_back(tmp_path, write_photos):
    (out := tmp_path / "out").mkdir()
    (file := out / "00.png.json").write_text(before := json.dumps(taught_graph(valves=2)))
    folders = Folders(write_photos(tmp_path / "photos", 1), out)
    graph, version = folders.read("00.png")
    assert [box["label"] for box in graph["boxes"]] == ["pump", "valve", "valve"]
    assert [(r["subject"], r["object"]) for r in graph["relations"]] == [(1, 0), (2, 0)]
    seen = folders.fingerprint("00.png")
    accepted = graph | {"boxes": [box | {"stated": True} for box in graph["boxes"]]}
    version = folders.save("00.png", accepted, version, seen, {})
    assert len(json.loads(file.read_text())["boxes"]) == 3
    folders.save("00.png", graph, version, seen, {})
    assert file.read_text() == before

    (content := taught_graph(valves=2))["boxes"][0]["note"] = "mine"
    assert len(for_page(file, content)["boxes"]) == 4


@pytest.mark.parametrize(
    ("score", "name", "taught_wins"),
    [(0.5, "boy", True), (0.3, "boy", False), (0.5, "dog", False), (0.9, "dog", True)],
)
def test_a_taught_box_replaces_its_like_if_likely_and_another_if_surer(score, name, taught_wins):
    xyxy = torch.tensor([[0.0, 0, 9, 9], [20, 20, 29, 29]])
    taught = Detections(xyxy[:1], torch.tensor([7]), torch.tensor([score]))
    others = Detections(xyxy, torch.tensor([0, 1]), torch.tensor([0.8, 0.1]))
    found = joined(taught, others, looks_like([["man"]], [name, "tree"]))
    assert found.label.tolist() == [7 if taught_wins else 0, 1]
