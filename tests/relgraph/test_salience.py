"""A relation's salience stays with it, wherever the graph goes."""

import pytest
import torch
from torch_geometric.data import Batch

import relgraph
from relgraph import EDGE, AddDirections, InputError, RegionStore
from relgraph.graph import set_edges
from relgraph.graph_rows import graph_to_dict
from relgraph.io.graph_records import graph_from_dict, whole_record, with_edits
from relgraph.io.store import add_shard


@pytest.fixture
def graph(random_graph):
    edges = (graph := random_graph(5, 8))[EDGE]
    columns = edges.edge_index, edges.predicate, graph.names.predicates, edges.score
    return set_edges(graph, *columns, salience=torch.rand(8))


def by_pair(graph):
    rows = graph_to_dict(graph)["relations"]
    return {(row["subject"], row["object"]): row.get("salience") for row in rows}


def test_files_stores_and_exports_keep_it(graph, tmp_path):
    assert None not in (wanted := by_pair(graph)).values()
    relgraph.save_graph(graph, file := tmp_path / "image.json")
    assert torch.equal(relgraph.load_graph(file)[EDGE].salience, graph[EDGE].salience)
    add_shard(tmp_path / "store", [graph], [""], {})
    relgraph.label(tmp_path / "store", edges=file)
    assert by_pair(RegionStore(tmp_path / "store")[0]) == wanted
    assert {(a, b): s for a, b, s in relgraph.to_networkx(graph).edges(data="salience")} == wanted
    record = whole_record(graph)
    edited = with_edits(record, record["boxes"], record["relations"][::-1])
    assert by_pair(graph_from_dict(edited)) == by_pair(AddDirections()(graph)) == wanted


def test_a_program_that_does_not_know_it_may_remove_reorder_and_add_edges(graph):
    wanted, edges, rows = by_pair(graph), graph[EDGE], [5, 0, 3]
    edges.edge_index = torch.cat([edges.edge_index[:, rows], torch.tensor([[4], [4]])], 1)
    for key in ("predicate", "direction", "score"):
        edges[key] = edges[key][[*rows, 0]]
    kept = {pair: wanted[pair] for pair in map(tuple, edges.edge_index.T.tolist()[:3])}
    assert by_pair(graph) == kept | {(4, 4): None}
    both = AddDirections()(Batch.from_data_list([graph, graph]))[EDGE]
    assert len(both.salience) == len(both.score)


def test_graphs_with_and_without_it_batch(graph, random_graph):
    plain = random_graph(3, 2)
    assert set(by_pair(plain).values()) == {None}
    salience = Batch.from_data_list([plain, graph])[EDGE].salience
    assert salience.tolist() == [-1, -1, *graph[EDGE].salience.tolist()]


@pytest.mark.parametrize("value", [2, -0.5, float("nan")])
def test_a_value_that_is_no_chance_is_refused_but_a_version_1_files_own_key_is_kept(graph, value):
    record = graph_to_dict(graph)
    record["relations"][0]["salience"] = value
    with pytest.raises(InputError, match="`salience` must be from 0 to 1"):
        graph_from_dict(record)
    [first, *_] = whole_record(graph_from_dict(record | {"version": 1}))["relations"]
    assert "salience" not in first and first["my_salience"] is value
