import pytest
import torch
from torch_geometric.data import Batch

from relgraph import EDGE, AddDirections, InputError, graph_from_boxes
from relgraph.graph_rows import graph_to_dict


def edge_list(graph, offset=0):
    edges = graph[EDGE]
    rows = torch.cat([edges.edge_index + offset, edges.predicate[None], edges.direction[None]])
    return sorted(rows.t().tolist())


def test_add_directions(random_graph):
    graph = random_graph(2, edges=1)
    [[s, o, p, _]] = edge_list(graph)
    expected = sorted([[s, o, p, 0], [o, s, p, 1], [0, 0, -1, 2], [1, 1, -1, 2]])
    assert edge_list(AddDirections()(graph)) == expected
    assert edge_list(AddDirections()(AddDirections()(graph))) == expected
    assert graph[EDGE].num_edges == 1
    assert graph_to_dict(AddDirections()(graph)) == graph_to_dict(graph)


def test_directions_are_added_to_a_graph_that_was_cut_down_for_a_network(random_graph):
    graph = random_graph(4, edges=5)
    expected, boxes_only = edge_list(AddDirections()(graph)), graph.node_type_subgraph(["box"])
    assert edge_list(AddDirections()(boxes_only)) == expected
    del graph["box"].xyxy, graph.names
    assert edge_list(AddDirections()(graph)) == expected


def test_directions_are_added_to_a_batch_whose_edges_were_filtered_by_hand(random_graph):
    graph = random_graph(4, edges=5)
    for key in ("edge_index", "predicate", "direction", "score"):
        graph[EDGE][key] = graph[EDGE][key][..., :2]
    directed = AddDirections()(Batch.from_data_list([graph]))
    assert edge_list(directed) == edge_list(AddDirections()(graph))
    assert "stated" not in directed[EDGE]


@pytest.mark.parametrize("turn", range(4))
def test_edges_stay_in_their_image_wherever_the_empty_ones_are(random_graph, turn):
    graphs = [random_graph(0), random_graph(1), random_graph(3), random_graph(4, edges=5, cells=2)]
    graphs = graphs[turn:] + graphs[:turn]
    batch = Batch.from_data_list(graphs)
    offsets = batch["box"].ptr.tolist()
    alone = [
        edge for i, g in enumerate(graphs) for edge in edge_list(AddDirections()(g), offsets[i])
    ]
    assert edge_list(AddDirections()(batch)) == sorted(alone)


def test_graph_from_boxes_prunes_and_labels(relation_run, caplog, table_run):
    boxes = [[20, 0, 40, 40], [10, 25, 50, 65], [900, 900, 920, 940]]
    graph = graph_from_boxes(boxes, ["PERSON", "horse", "yeti"], (1000, 1000), model=relation_run)
    assert "yeti" not in caplog.text
    graph_from_boxes(boxes, ["PERSON", "horse", "yeti"], (1000, 1000), model=table_run)
    assert "no class 'yeti'" in caplog.text
    content = graph_to_dict(graph)
    assert [box["label"] for box in content["boxes"]] == ["PERSON", "horse", "yeti"]
    assert all(2 not in (r["subject"], r["object"]) for r in content["relations"])
    content = graph_to_dict(
        graph_from_boxes(boxes[:2], ["PERSON", "horse"], (99, 99), model=relation_run)
    )
    assert list(content["relations"][0].values())[:3] == [0, "riding", 1]


@pytest.mark.parametrize("count", [0, 1])
def test_graph_from_too_few_boxes(relation_run, count):
    graph = graph_from_boxes([[0, 0, 5, 5]] * count, ["person"] * count, (9, 9), model=relation_run)
    assert (graph["box"].num_nodes, graph[EDGE].num_edges) == (count, 0)


def test_labels_must_match_boxes():
    with pytest.raises(InputError, match="1 boxes but 2 labels"):
        graph_from_boxes([[0, 0, 5, 5]], ["a", "b"], (9, 9))
