"""Preparing graphs for a network: the three directions of edges, and one numbering of names."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.transforms import BaseTransform

from relgraph.graph import (
    EDGE,
    Direction,
    edge_salience,
    is_whole,
    mark_edits,
    take_snapshot,
    with_edits_marked,
)
from relgraph.numbering import KINDS, Names, numbered, renumbering
from relgraph.snapshot import NO_SALIENCE


class AddDirections(BaseTransform):
    """Add a backward copy of each edge and a self-loop for each box, as the Gated GCN expects.

    Works on one graph or on a batch, where it is cheaper; such a batch cannot be split up again.
    Self-loops get predicate -1 and score 1, and are not stated. Applying it twice changes
    nothing more.
    """

    def forward(self, data: HeteroData) -> HeteroData:
        edges, single = data[EDGE], "baseline" in data and is_whole(data)
        if single:
            mark_edits(data)
        forward = edges.direction == Direction.FORWARD
        score, boxes = edges.score[forward], data["box"].num_nodes
        salience = edge_salience(data)[forward]
        edges.salience = torch.cat([salience, salience, salience.new_full((boxes,), NO_SALIENCE)])
        edges.edge_index, edges.predicate, edges.direction = with_directions(
            edges.edge_index[:, forward], edges.predicate[forward], boxes
        )
        edges.score = torch.cat([score, score, score.new_ones(boxes)])
        if "stated" in edges and len(edges.stated) != len(forward):
            del edges.stated  # edges were added or removed without it, so it says nothing of them
        if "stated" in edges:
            stated = edges.stated[forward]
            edges.stated = torch.cat([stated, stated, stated.new_zeros(boxes)])
        return take_snapshot(data, data.baseline.keys) if single else data


def with_directions(pairs: Tensor, predicate: Tensor, nodes: int) -> tuple[Tensor, Tensor, Tensor]:
    """Forward edges to the ``edge_index``, ``predicate`` and ``direction`` of all three kinds."""
    loops = torch.arange(nodes, device=pairs.device)
    kinds = zip((predicate, predicate, loops), Direction, strict=True)
    return (
        torch.cat([pairs, pairs.flip(0), loops.expand(2, -1)], dim=1),
        torch.cat([predicate, predicate, torch.full_like(loops, -1)]),
        torch.cat([torch.full_like(like, kind) for like, kind in kinds]),
    )


def share_names(graphs: Iterable[HeteroData], names: Names | None = None) -> list[HeteroData]:
    """Return copies of the graphs that number their names alike, so that they can be batched.

    Each copy's ``names`` lists the classes, predicates and attributes of them all. The numbers do
    not depend on the order of the graphs.

    Args:
        graphs: All the graphs that a network is to see, for training and for validation.
        names: The ``names`` of graphs that were numbered before, such as those that a network was
            trained on. Their numbers stay, and any new names come after them.
    """
    graphs, lists = list(map(with_edits_marked, graphs)), {}
    for kind in KINDS:
        distinct = sorted({getattr(graph.names, kind) for graph in graphs})
        distinct.sort(key=len, reverse=True)  # so the default names keep their numbers
        every = [name for listed in distinct for name in listed]
        lists[kind] = numbered(every, getattr(names, kind) if names else ())[1]
    shared, tables = Names(**lists), {}
    for graph in graphs:
        columns = (graph["box"], "label"), (graph[EDGE], "predicate"), (graph["box"], "attributes")
        for kind, (part, key) in zip(KINDS, columns, strict=True):
            if (listed := (kind, getattr(graph.names, kind))) not in tables:
                tables[listed] = renumbering(listed[1], lists[kind])
            part[key] = tables[listed].to(part[key].device)[part[key]]
        graph.names = shared
        take_snapshot(graph, graph.baseline.keys)
    return graphs
