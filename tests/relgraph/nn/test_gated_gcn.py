import copy

import pytest
import torch
from torch_geometric.nn import MessagePassing

from relgraph import EDGE, AddDirections, InputError
from relgraph.nn import GatedGCN, GatedGCNConv


def plain_layer(conv, v, triples):
    """Eq. 3-6, one node and one neighbour at a time, from (subject, object, label) triples."""
    w_dir = conv.lin_message.weight.chunk(3)
    rows = []
    for i in range(len(v)):
        incoming = [(i, i, i, conv.num_predicates, 2)]  # sender, subject, object, label, direction
        incoming += [(s, s, o, label, 0) for s, o, label in triples if o == i]
        incoming += [(o, s, o, label, 1) for s, o, label in triples if s == i]
        gates, messages = [], []
        for j, subject, obj, label, direction in incoming:
            inner = (
                conv.lin_subject.weight @ v[subject]
                + conv.lin_object.weight @ v[obj]
                + conv.lin_label.weight @ conv.label_embedding.weight[label]
                + conv.lin_direction.weight @ conv.direction_embedding.weight[direction]
            )
            gates.append((conv.lin_gate.weight[0] @ inner.tanh()).exp())
            messages.append(w_dir[direction] @ v[j] + conv.label_bias.weight[label])
        rows.append(sum(g / sum(gates) * m for g, m in zip(gates, messages, strict=True)).relu())
    return torch.stack(rows)


def inputs(graph):
    triples = torch.cat([graph[EDGE].edge_index, graph[EDGE].predicate[None]]).t().tolist()
    edges = AddDirections()(graph)[EDGE]
    return graph["box"].x.double(), (edges.edge_index, edges.predicate, edges.direction), triples


@pytest.mark.parametrize(("boxes", "edges"), [(1, 0), (4, 0), (4, 5), (4, 12), (9, 20)])
def test_layer_and_gradients_equal_the_equations(random_graph, boxes, edges):
    x, edges, triples = inputs(random_graph(boxes, edges))
    conv = GatedGCNConv(8, 6, num_predicates=4).double()
    assert isinstance(conv, MessagePassing)
    ours, plain = conv(x, *edges), plain_layer(conv, x, triples)
    torch.testing.assert_close(ours, plain)
    gradients = [
        torch.autograd.grad(y.square().sum(), list(conv.parameters())) for y in (ours, plain)
    ]
    torch.testing.assert_close(*gradients)


def test_stack_equals_the_equations(random_graph):
    x, edges, triples = inputs(random_graph(5, 7))
    stack = GatedGCN(8, 6, num_predicates=4, num_layers=3, dropout=0.5).double().eval()
    v = stack.project(x)
    for conv in stack.convs:
        v = v + plain_layer(conv, v, triples)
        v = (v - v.mean(-1, keepdim=True)) / (v.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()
    torch.testing.assert_close(stack(x, *edges), v)


def test_no_boxes(random_graph):
    x, edges, _ = inputs(random_graph(0))
    assert GatedGCN(8, 6, 4).double()(x, *edges).shape == (0, 6)


def test_reset_parameters_reaches_every_weight():
    stack = GatedGCN(8, 6, 4)
    for parameter in stack.parameters():
        parameter.data.fill_(7)
    fresh = copy.deepcopy(stack)
    fresh.reset_parameters()
    assert not any((parameter == 7).any() for parameter in fresh.parameters())


@pytest.mark.parametrize("layer", [GatedGCN, GatedGCNConv])
def test_graphs_without_features_are_refused(layer):
    with pytest.raises(InputError, match="have no features"):
        layer(0, 6, 4)
