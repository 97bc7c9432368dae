"""Attributes, from the readers through graphs and stores to every export."""

import json

import networkx as nx
import pytest
import torch
from torch_geometric.data import Batch

from relgraph import InputError, RegionStore, load_graph, save_graph, to_networkx
from relgraph.graph import Names, attribute_words, box_names, set_attributes
from relgraph.io.relations import read_relations
from relgraph.io.store import add_shard

WORDS = [["red", 'a "<b>" & co'], [], ["old"]]


@pytest.fixture
def graph(random_graph):
    return set_attributes(random_graph(3, 2), WORDS)


def test_every_export_has_them(graph, tmp_path):
    for suffix in ("json", "graphml", "dot"):
        save_graph(graph, tmp_path / f"a.{suffix}")
    boxes = json.loads((tmp_path / "a.json").read_text())["boxes"]
    assert [box.get("attributes", []) for box in boxes] == WORDS
    assert load_graph(tmp_path / "a.json")["box"].attributes.equal(graph["box"].attributes)
    for network in (to_networkx(graph), nx.read_graphml(tmp_path / "a.graphml")):
        found = [node.get("attributes", "") for node in network.nodes.values()]
        assert found == [", ".join(words) for words in WORDS]
    assert r'attributes="red, a \"<b>\" &amp; co"' in (tmp_path / "a.dot").read_text()


def test_they_batch_with_a_graph_that_has_none_and_follow_a_subgraph(graph, random_graph):
    assert attribute_words(Batch.from_data_list([random_graph(2), graph])[1]) == WORDS
    assert attribute_words(graph.subgraph({"box": torch.tensor([0, 2])})) == WORDS[::2]


def test_a_store_keeps_names_that_differ_from_image_to_image(graph, random_graph, tmp_path):
    graphs = [random_graph(2, image_id="a"), graph, random_graph(2, image_id="z")]
    graphs[2].names = Names(("dog", "kite", "person"))
    graphs[2]["box"].label = torch.tensor([1, -1])
    set_attributes(graphs[2], [["blue"], ["old", "red"]])
    add_shard(tmp_path, graphs, ["", "", ""], {})
    for given, stored in zip(graphs, RegionStore(tmp_path), strict=True):
        assert box_names(stored) == box_names(given)
        assert attribute_words(stored) == attribute_words(given)


def typed(tmp_path, attributes):
    box = {"label": "cup", "xyxy": [0, 0, 1, 1], "attributes": attributes}
    content = {"image_id": "a", "width": 2, "height": 2, "boxes": [box], "relations": []}
    (tmp_path / "a.json").write_text(json.dumps(content))
    return attribute_words(load_graph(tmp_path / "a.json"))[0]


def test_as_people_type_them(tmp_path, caplog):
    assert typed(tmp_path, "red") == typed(tmp_path, ["red", "red", " "]) == ["red"]
    assert typed(tmp_path, None) == [] and not caplog.text
    assert typed(tmp_path, {"occluded": True}) == [] and "not a list of words" in caplog.text
    with pytest.raises(InputError, match="box 0 has 17 attributes; the limit is 16"):
        typed(tmp_path, list("abcdefghijklmnopq"))


PLACE = {"x": 0, "y": 0, "w": 5, "h": 5}
CUP = {"object_id": 1, "name": "cup", **PLACE}


@pytest.mark.parametrize(
    "files",
    [
        {"a.json": {"7": {"objects": {"1": CUP | {"attributes": ["Red", "old"]}}}}},
        {
            "a.json": [
                {
                    "image_id": 7,
                    "relationships": [],
                    "objects": [CUP | {"attributes": ["red ", "old", "red"]}],
                }
            ]
        },
        {
            "a.json": [{"image_id": 7, "relationships": [], "objects": [CUP]}],
            "attributes.json": [
                {
                    "image_id": 7,
                    "attributes": [CUP | {"attributes": ["red", "old"]}, {"object_id": 2}],
                }
            ],
        },
    ],
    ids=["gqa", "visual genome", "its attributes file"],
)
def test_readers_keep_them_and_draw_shows_them(cli, tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    assert read_relations(tmp_path / "a.json")[0].attributes == {0: ["red", "old"]}
    flags = ["--out", tmp_path / "out", "--format", "json"]
    assert "cup (red, old)" in cli("relgraph", "draw", tmp_path / "a.json", *flags).out
