"""Edges from geometry alone."""

import math

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.geometry import centres, intersection, iou, prune_edges, sides
from relgraph.graph import set_edges
from relgraph.recipe import Recipe

CONTAINED = 0.9  # of a box's area: detected boxes are seldom wholly inside one another
OVERLAPPING = 0.5
PREDICATES = (
    *("above left of", "above", "above right of"),
    *("left of", "overlaps", "right of"),
    *("below left of", "below", "below right of"),
    *("inside", "covers"),
)


class SpatialLabeller:
    """Names each pair that survives pruning by how its subject lies to its object.

    The subject is "inside" the object or "covers" it if just one of them lies within the other.
    Failing that, it "overlaps" from an IoU of 0.5, and else gets the nearest of eight directions
    between the centres. Regions that were imported without boxes get no edges.
    """

    name = "spatial"
    predicates: tuple[str, ...] = PREDICATES

    def __call__(self, graph: HeteroData) -> HeteroData:
        xyxy = graph["box"].xyxy.cpu()[: None if Recipe(graph.recipe).has_boxes else 0]
        pairs = prune_edges(xyxy)
        predicate = spatial_predicates(xyxy[pairs[0]], xyxy[pairs[1]])
        return set_edges(graph, pairs, predicate, PREDICATES, stated=False)


def spatial_predicates(subject: Tensor, obj: Tensor) -> Tensor:
    """For pairs of boxes, each one's number among ``PREDICATES``."""
    offset = centres(subject) - centres(obj)
    counts = offset.abs() > math.tan(math.pi / 8) * offset.abs().flip(-1)
    column, row = (offset.sign() * counts + 1).long().unbind(-1)
    predicate = 3 * row + column  # the first nine predicates are laid out as they lie
    predicate.masked_fill_(iou(subject, obj) >= OVERLAPPING, PREDICATES.index("overlaps"))
    shared = intersection(subject, obj)
    inside, covers = (shared > CONTAINED * sides(box).prod(-1) for box in (subject, obj))
    predicate = torch.where(inside & ~covers, PREDICATES.index("inside"), predicate)
    return torch.where(covers & ~inside, PREDICATES.index("covers"), predicate)
