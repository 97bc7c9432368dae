"""The scene graph: one ``HeteroData`` per image.

==================  ===============================================================
``graph["box"]``    ``x`` [k, D], ``xyxy`` [k, 4], ``pos`` [k, 6], ``label``, ``score``
``graph["cell"]``   ``x`` [c, D], ``xyxy`` [c, 4], ``pos`` [c, 6]
``graph["image"]``  ``x`` [1, D], ``wh`` [1, 2]
``graph[EDGE]``     ``edge_index`` [2, E], ``predicate``, ``direction``, ``score``
``graph.image_id``  the image's name or number
``graph.names``     what ``label`` and ``predicate`` stand for
``graph.recipe``    how the boxes and features were made, as JSON
==================  ===============================================================

Every attribute is always there, if need be empty: when PyG batches graphs, it silently drops an
attribute that the first one lacks, and misplaces edges after one that lacks the edge type.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.geometry import position_code

EDGE = ("box", "to", "box")
UNKNOWN = -1


class Direction(IntEnum):
    """The direction types of eq. 3. A forward edge runs from subject to object."""

    FORWARD = 0
    BACKWARD = 1
    SELF = 2


@dataclass(frozen=True)
class Names:
    """The names behind a graph's integer labels."""

    classes: tuple[str, ...] = ()
    predicates: tuple[str, ...] = ()

    def of_class(self, label: int) -> str:
        return "unknown" if label == UNKNOWN else self.classes[label]


def make_graph(
    image_id: str | int,
    size: tuple[float, float],
    xyxy: Tensor,
    label: Tensor,
    classes: tuple[str, ...],
    *,
    score: Tensor | None = None,
    cells: Tensor | None = None,
    features: Tensor | None = None,
    recipe: Mapping[str, object] | None = None,
) -> HeteroData:
    """Build a graph that has no edges yet.

    ``features`` has a row for the whole image, then one for each box, then one for each cell.
    """
    wh = torch.tensor(size, dtype=torch.float32)
    cells = torch.empty(0, 4) if cells is None else cells
    counts = [1, len(xyxy), len(cells)]
    features = torch.empty(sum(counts), 0) if features is None else features
    image_x, box_x, cell_x = features.split(counts)

    graph = HeteroData(image_id=image_id, names=Names(classes), recipe=json.dumps(recipe or {}))
    graph["image"].update({"x": image_x, "wh": wh[None]})
    graph["box"].update({"x": box_x, "xyxy": xyxy, "pos": position_code(xyxy, wh), "label": label})
    graph["box"].score = torch.ones(len(xyxy)) if score is None else score
    graph["cell"].update({"x": cell_x, "xyxy": cells, "pos": position_code(cells, wh)})
    no_edges = torch.empty(2, 0, dtype=torch.long)
    return set_edges(graph, no_edges, no_edges[0], ())


def set_edges(
    graph: HeteroData,
    edge_index: Tensor,
    predicate: Tensor,
    predicates: tuple[str, ...],
    score: Tensor | None = None,
) -> HeteroData:
    """Replace the graph's edges, in place, with forward edges from subject to object."""
    edges = graph[EDGE]
    edges.edge_index = edge_index
    edges.predicate = predicate
    edges.direction = torch.full_like(predicate, Direction.FORWARD)
    edges.score = torch.ones(len(predicate)) if score is None else score
    graph.names = replace(graph.names, predicates=predicates)
    return graph
