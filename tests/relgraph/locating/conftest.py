import pytest
import torch
import torch.nn.functional as F

from relgraph.locating.scene import COLOUR_CHANNELS, scene_of


@pytest.fixture
def random_scene(random_graph):
    """A graph's scene with some more proposals, as if the frozen networks had seen a photo."""

    def make(boxes, edges=0, proposals=0):
        count = boxes + proposals
        graph = random_graph(count, channels=768)
        scene = scene_of(graph, graph["box"].x)
        related = scene_of(random_graph(boxes, edges), None)
        return scene._replace(
            colours=torch.rand(count, COLOUR_CHANNELS).half(),
            embedding=F.normalize(torch.randn(count, 512)).half(),
            calibration=torch.tensor([-0.6, 10.0]).repeat(count, 1),
            graph_boxes=boxes,
            pairs=related.pairs,
            predicates=related.predicates,
            pair_score=related.pair_score,
        )

    return make
