"""A sentence as the Gated GCN's condition: in its messages, and with an instruction a layer."""

import pytest
import torch
from torch_geometric.nn import to_hetero

from relgraph import InputError
from relgraph.nn import GatedGCN, GatedGCNConv, gated_gcn_conv

BATCH = torch.tensor([0, 0, 0, 1, 1, 1])  # no edge reaches node 5
EDGES = torch.tensor([[0, 1, 2, 2, 3, 5, 4], [1, 0, 0, 2, 4, 4, 3]])
LABEL, DIRECTION = torch.tensor([0, 1, 2, 0, 1, 1, 2]), torch.tensor([0, 1, 0, 2, 0, 1, 0])


def plain_layer(conv, v, condition):
    rows = []
    for i in range(len(v)):
        c, gates, messages = condition[BATCH[i]], [], []
        for (j, target), label, direction in zip(EDGES.T, LABEL, DIRECTION, strict=True):
            if target != i:
                continue
            label = conv.num_predicates if direction == 2 else label
            subject, obj = (i, j) if direction == 1 else (j, i)
            inner = conv.lin_subject(v[subject]) + conv.lin_object(v[obj]) + conv.lin_condition(c)
            inner = inner + conv.lin_label(conv.label_embedding.weight[label])
            inner = inner + conv.lin_direction(conv.direction_embedding.weight[direction])
            gates.append(conv.lin_gate(inner.tanh()).exp())
            message = conv.lin_message(v[j]).chunk(3)[direction] + conv.label_bias.weight[label]
            messages.append((1 + conv.lin_message_scale(c)) * message + conv.lin_message_shift(c))
        weighted = (g / sum(gates) * m for g, m in zip(gates, messages, strict=True))
        rows.append(sum(weighted, v.new_zeros(conv.out_channels)).relu())
    return torch.stack(rows)


def plain_instruction(reader, sentences):
    rows = []
    for words in sentences:
        weights = [reader.lin_score(reader.lin_word(word).tanh()).exp() for word in words]
        rows.append(sum(a / sum(weights) * word for a, word in zip(weights, words, strict=True)))
    return torch.stack(rows)


@pytest.mark.parametrize("chunked", [False, True])
def test_the_stack_and_its_gradients_equal_the_equations(chunked, monkeypatch):
    monkeypatch.setattr(gated_gcn_conv, "worth_chunking", lambda *_: chunked)
    gcn = GatedGCN(4, 6, 3, num_layers=3, condition_dim=5, instructions=True).double()
    x, words = torch.randn(6, 4).double(), torch.randn(2, 4, 5).double()
    mask = torch.tensor([[True] * 4, [True, True, False, False]])
    plain = gcn.project(x)
    for conv, norm, reader in zip(gcn.convs, gcn.norms, gcn.instructions, strict=True):
        told = plain_instruction(reader, [words[0], words[1, :2]])
        plain = norm(plain + plain_layer(conv, plain, told))
    ours = gcn(x, EDGES, LABEL, DIRECTION, condition=words, batch=BATCH, condition_mask=mask)
    torch.testing.assert_close(ours, plain)
    weight = torch.randn_like(ours)
    gradients = [
        torch.autograd.grad((y * weight).sum(), [*gcn.parameters()]) for y in (ours, plain)
    ]
    torch.testing.assert_close(*gradients)
    zeros = words * mask[..., None]
    torch.testing.assert_close(gcn(x, EDGES, LABEL, DIRECTION, None, zeros, BATCH), plain)


def test_only_instructions_reach_a_node_that_hears_itself_alone():
    x, loop, sentences = torch.randn(1, 4), torch.zeros(2, 1).long(), torch.randn(2, 1, 5)
    for instructions in (False, True):
        gcn = GatedGCN(4, 16, 1, condition_dim=5, instructions=instructions)
        first, second = (gcn(x, loop, condition=sentence) for sentence in sentences)
        assert torch.allclose(first, second) != instructions


def test_the_papers_layer_gains_no_weight():
    keys = GatedGCN(4, 6, 3, condition_dim=5).state_dict()
    assert not [key for key in keys if "instruction" in key or "message_s" in key]


def test_lazy_sizes_and_to_hetero():
    gcn = GatedGCN(-1, 6, 3, condition_dim=-1, instructions=True)
    kind = ("box", "to", "box")
    hetero = to_hetero(gcn, (["box"], [kind]))
    given = {"box": torch.randn(6, 4)}, {kind: EDGES}, {kind: LABEL}, {kind: DIRECTION}, None
    assert hetero(*given, {kind: torch.randn(2, 3, 5)}, {"box": BATCH})["box"].shape == (6, 6)


def test_mistakes_are_named():
    x, words = torch.randn(6, 4), torch.randn(2, 3, 5)
    with pytest.raises(InputError, match="give condition_dim"):
        GatedGCN(4, 6, 3, instructions=True)
    with pytest.raises(InputError, match="give condition_dim"):
        GatedGCN(4, 6, 3, instructions=True, condition_messages=False)
    with pytest.raises(InputError, match="instructions=True"):
        GatedGCNConv(4, 6, 3, condition_dim=5)(x, EDGES, condition=words, batch=BATCH)
    with pytest.raises(InputError, match="only if the GCN was built with instructions"):
        GatedGCN(4, 6, 3, condition_dim=5)(x, EDGES, condition=words, condition_mask=words[..., 0])
    gcn = GatedGCN(4, 6, 3, condition_dim=5, instructions=True)
    with pytest.raises(InputError, match=r"condition_mask needs \[2, 3\]"):
        gcn(x, EDGES, condition=words, batch=BATCH, condition_mask=torch.ones(2, 1))
    with pytest.raises(InputError, match="pass condition"):
        gcn(x, EDGES)
