import itertools
import math

import pytest
import torch

from relgraph.nn import edge_contrastive_loss, laplacian_loss

EDGES = [(0, 1), (2, 0), (0, 3), (4, 5)]


def plain_term(x, i, j, negatives, temperature):
    def similarity(k):
        return math.exp(x[i] @ x[k] / x[i].norm() / x[k].norm() / temperature)

    return -math.log(similarity(j) / (similarity(j) + sum(map(similarity, negatives))))


def test_laplacian_equals_a_plain_loop():
    x = torch.randn(7, 5)
    plain = sum((a - b) ** 2 for i, j in EDGES for a, b in zip(x[i], x[j], strict=True)) / 4
    torch.testing.assert_close(laplacian_loss(x, torch.tensor(EDGES).t()), plain)


def test_contrastive_equals_a_plain_loop():
    x, total = torch.randn(7, 5), 0
    for i, j in EDGES:
        others = [k for k in range(7) if k != i and (i, k) not in EDGES and (k, i) not in EDGES]
        total += plain_term(x, i, j, others, 0.3)
    loss = edge_contrastive_loss(x, torch.tensor(EDGES).t(), temperature=0.3, num_negatives=7)
    assert loss.item() == pytest.approx(total / 4, rel=1e-5)


def test_sampled_negatives_are_every_choice_of_non_neighbours():
    x, edge = torch.randn(5, 3), torch.tensor([[0], [1]])
    losses = {
        edge_contrastive_loss(x, edge, temperature=1, num_negatives=2).item() for _ in range(60)
    }
    expected = [plain_term(x, 0, 1, pair, 1) for pair in itertools.combinations([2, 3, 4], 2)]
    assert sorted({round(loss, 4) for loss in losses}) == pytest.approx(sorted(expected), abs=1e-4)


@pytest.mark.parametrize("loss", [laplacian_loss, edge_contrastive_loss])
@pytest.mark.parametrize("nodes", [0, 1, 3])
def test_no_edges_cost_nothing(loss, nodes):
    x = torch.randn(nodes, 4, requires_grad=True)
    value = loss(x, torch.empty(2, 0, dtype=torch.long))
    value.backward()
    assert value == 0
    assert (x.grad == 0).all()


def test_contrastive_without_any_negative():
    x = torch.randn(2, 4, requires_grad=True)
    value = edge_contrastive_loss(x, torch.tensor([[0], [1]]))
    value.backward()
    assert value == 0
    assert x.grad.isfinite().all()
