"""In a stock PyG batch a number means one name, and the same in every batch."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader

from relgraph import EDGE, AddDirections, InputError, load_graph, save_graph, share_names
from relgraph.graph_rows import graph_to_dict
from relgraph.io import graph_records
from relgraph.language.names import default_numbering
from relgraph.numbering import Names

CASE = Path(__file__).parents[1] / "fixtures" / "cases" / "pyg-batch-label-numbers"


def scene(subject, predicate, obj, *attributes, **more):
    boxes = [{"label": name, "xyxy": [1, 1, 5, 5 + n]} for n, name in enumerate((subject, obj))]
    boxes[0]["attributes"] = list(attributes)
    relations = [{"subject": 0, "predicate": predicate, "object": 1, "score": 0.5}]
    head = {"image_id": subject, "width": 9, "height": 9}
    return graph_records.graph_from_dict(head | {"boxes": boxes, "relations": relations} | more)


def test_files_without_lists_are_numbered_alike():
    graphs = [load_graph(CASE / name) for name in ("a.json", "b.json")]
    [batch] = DataLoader(graphs, batch_size=2)
    labels, predicates = batch["box"].label.tolist(), batch[EDGE].predicate.tolist()
    assert (len(set(labels)), len(set(predicates))) == (4, 2)
    assert [batch.names[0].predicates[number] for number in predicates] == ["riding", "on"]
    assert [n for one in DataLoader(graphs) for n in one["box"].label.tolist()] == labels
    assert graph_to_dict(batch[1]) == graph_to_dict(graphs[1])


@pytest.mark.parametrize(
    ("other", "kind"),
    [
        (lambda: scene("flange", "on", "table"), "classes"),
        (lambda: scene("cup", "bolted to", "table"), "predicates"),
        (lambda: scene("cup", "on", "table", "rusty"), "attributes"),
        (lambda: scene("cup", "on", "table", classes=["table", "cup"]), "classes"),
    ],
)
def test_other_lists_are_refused_and_the_remedy_works(other, kind):
    graphs = [scene("man", "riding", "horse", "tan"), other()]
    with pytest.raises(InputError, match=rf"their {kind} differently.*share_names"):
        list(DataLoader(graphs, batch_size=2))
    batch = Batch.from_data_list(share_names(graphs))
    assert list(map(graph_to_dict, batch.to_data_list())) == list(map(graph_to_dict, graphs))


def test_homogeneous_graphs_are_refused_too():
    graphs = [scene("flange", "on", "table"), scene("gasket", "on", "table")]
    with pytest.raises(InputError, match="share_names"):
        Batch.from_data_list([graph.to_homogeneous() for graph in graphs])
    shared = share_names(graphs)
    batch = Batch.from_data_list([graph.to_homogeneous() for graph in shared])
    back = pickle.loads(pickle.dumps(batch))[1]
    assert back.label[back.node_type == 1].tolist() == shared[1]["box"].label.tolist()
    assert shared[1].to_homogeneous().to_heterogeneous().node_types == shared[1].node_types


def test_a_graph_that_lists_no_names_batches_with_any():
    empty = scene("unknown", "on", "unknown", relations=[])
    assert Batch.from_data_list([empty, scene("flange", "bolted to", "pump", "rusty")]).num_graphs


def test_shared_numbers_depend_on_no_order_and_can_be_kept():
    graphs = [scene(name, f"{name}ing", "unknown") for name in ("zorb", "flange", "gasket")]
    graphs[0] = AddDirections()(graphs[0])
    before = graphs[1].names
    shared = share_names(graphs)
    assert shared[0].names == share_names(graphs[::-1])[0].names and graphs[1].names == before
    assert shared[0]["box"].label[1] == -1 and shared[0][EDGE].predicate[-1] == -1
    assert not any(graph[EDGE].stated.any() for graph in shared)
    [later] = share_names([scene("anvil", "on", "zorb")], shared[0].names)
    assert later["box"].label.tolist() == [len(shared[0].names.classes), shared[0]["box"].label[0]]


def test_a_file_leaves_out_the_default_names_and_outlives_them(tmp_path, monkeypatch):
    graph = scene("man", "bolted to", "flange", "red", "rusty")
    save_graph(graph, path := tmp_path / "a.json")
    assert path.stat().st_size < 1500
    assert json.loads(path.read_text())["classes"] == {"beyond_default": ["flange"]}
    assert load_graph(path).names == graph.names
    assert torch.equal(load_graph(path)["box"].label, graph["box"].label)
    later = Names(("flange", *default_numbering().classes[:1:-1]), ("on",), ("rusty",))
    monkeypatch.setattr(graph_records, "default_numbering", lambda: later)
    assert graph_to_dict(load_graph(path)) == graph_to_dict(graph)
