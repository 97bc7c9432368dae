import pytest
import torch
from torch_geometric.data import Batch

from relgraph import EDGE
from relgraph.nn import Motifs


@pytest.fixture
def model():
    return Motifs(num_classes=3, num_predicates=4, hidden_channels=16).eval()


def logits(model, graph):
    boxes = graph["box"]
    return model(boxes.label, boxes.xyxy, graph[EDGE].edge_index, boxes.get("batch"))


def test_alone_equals_in_a_batch(model, random_graph):
    graphs = [random_graph(*size) for size in [(0, 0), (5, 9), (1, 0), (0, 0), (3, 6), (0, 0)]]
    alone = torch.cat([logits(model, graph) for graph in graphs])
    assert alone.shape == (15, 5)
    torch.testing.assert_close(logits(model, Batch.from_data_list(graphs)), alone)


def test_the_order_of_boxes_does_not_matter(model, random_graph):
    graph, order = random_graph(6, 12), torch.randperm(6)
    boxes = graph["box"]
    shuffled = model(boxes.label[order], boxes.xyxy[order], order.argsort()[graph[EDGE].edge_index])
    torch.testing.assert_close(shuffled, logits(model, graph))


def test_squashing_the_image_changes_nothing(model, random_graph):
    graph = random_graph(6, 12)
    before = logits(model, graph)
    graph["box"].xyxy = graph["box"].xyxy * torch.tensor([3, 0.5, 3, 0.5]) + 7
    torch.testing.assert_close(logits(model, graph), before, atol=1e-4, rtol=0)


def test_a_third_box_is_context_even_if_unknown(model, random_graph):
    graph = random_graph(3)
    graph[EDGE].edge_index = torch.tensor([[0], [1]])
    before = logits(model, graph)
    graph["box"].label[2] = -1
    assert not torch.allclose(logits(model, graph), before)


def test_a_label_past_the_last_class_is_an_error(model, random_graph):
    graph = random_graph(2, 1)
    graph["box"].label[0] = 7
    with pytest.raises(IndexError):
        logits(model, graph)
