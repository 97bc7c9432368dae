import math

import pytest
import torch

from relgraph.geometry import prune_edges
from relgraph.nn.open_motifs import OpenMotifs


@pytest.fixture
def network():
    network = OpenMotifs(4, 3, 6, hidden_channels=8, word_channels=5).eval()
    for buffer in (network.predicate_vectors, network.calibration, network.words):
        buffer.normal_()
    network.log_prior.copy_(torch.randn(3).log_softmax(0))
    return network.requires_grad_(False)


@pytest.fixture
def scene():
    corner = torch.rand(4, 2)
    xyxy = torch.cat([corner, corner + 1], -1)
    return torch.arange(4), xyxy, prune_edges(xyxy)


def test_calibrated_chances_equal_a_plain_loop(network, scene):
    states, scores = network.states(*scene), torch.rand(4)[scene[2]].clamp(min=0.02)
    vectors, log_prior = torch.randn(2, 6), torch.tensor([-4.0, -1.0])
    evidence = network.evidence(states, vectors, log_prior, scores)
    found = network.calibrated(evidence, states, vectors)

    def logit(state, vector, part):
        bias, *weights = network.keys(vector).view(2, -1)[part].tolist()
        return bias + sum(w * h for w, h in zip(weights, state.tolist(), strict=True))

    for pair, state in enumerate(states):
        own = zip(network.predicate_vectors, network.log_prior.tolist(), strict=True)
        total = sum(math.exp(logit(state, vector, 0) + prior) for vector, prior in own)
        related = math.log(network.related(state).sigmoid())
        boxes = sorted(map(math.log, scores[:, pair].tolist()))
        for word, vector in enumerate(vectors):
            share = min(logit(state, vector, 0) + float(log_prior[word]) - math.log(total), 0)
            row = [logit(state, vector, 1), share, related, *boxes, *state, *vector, 1]
            wanted = network.calibration @ torch.tensor(row)
            torch.testing.assert_close(found[pair, word], wanted, atol=1e-4, rtol=1e-4)


def test_as_a_relation_head_it_shares_out_the_chance_of_being_related(network, scene):
    states, shares = network.states(*scene), network(*scene).softmax(-1)
    own = network.predicate_vectors, network.log_prior
    _, share, related, *_ = network.evidence(states, *own, torch.ones(2, len(states))).unbind(-1)
    torch.testing.assert_close(shares[:, :-1], (share + related).exp())


def test_an_image_without_boxes_has_no_pairs(network, scene):
    label, xyxy, pairs = scene
    assert network(label[:0], xyxy[:0], pairs[:, :0]).shape == (0, 4)
