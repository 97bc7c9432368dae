import pytest
import torch
from torch_geometric.data import Data

from relgraph.nn import Motifs
from relgraph.nn.relation_head import FeatureReranker
from relgraph.relations.config import RelationStageConfig
from relgraph.relations.data import load_batch
from relgraph.relations.train import RelationObjective


def test_a_predicate_that_no_training_photo_had_adds_nothing_to_the_rerankers_loss():
    network = Motifs(2, 3)
    network.reranker = FeatureReranker(4, 3)
    network.reranker.in_photos[2] = False
    objective = RelationObjective(network, ["on", "in", "by"], RelationStageConfig()).eval()

    def loss(predicate):
        graph = Data(
            label=torch.tensor([0, 1]),
            xyxy=torch.tensor([[0.0, 0, 9, 9], [5, 5, 20, 20]]),
            edge_index=torch.tensor([[0], [1]]),
            predicate=torch.tensor([predicate]),
            x=torch.ones(2, 4),
            scene=torch.ones(1, 10, 4),
        )
        return objective(load_batch([graph], 9, [0]))["features"].total.item()

    assert loss(0) > 0
    assert loss(2) == pytest.approx(0)
