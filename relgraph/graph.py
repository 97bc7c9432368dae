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
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData
from torch_geometric.data.storage import EdgeStorage, NodeStorage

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

    score = torch.ones(len(xyxy)) if score is None else score
    box = {"x": box_x, "xyxy": xyxy, "pos": position_code(xyxy, wh), "label": label, "score": score}
    cell = {"x": cell_x, "xyxy": cells, "pos": position_code(cells, wh)}
    parts = {"image": {"x": image_x, "wh": wh[None]}, "box": box, "cell": cell}
    graph = assemble(image_id, Names(classes), json.dumps(recipe or {}), parts)
    no_edges = torch.empty(2, 0, dtype=torch.long)
    return set_edges(graph, no_edges, no_edges[0], ())


def assemble(
    image_id: str | int, names: Names, recipe: str, parts: Mapping[Any, dict[str, Tensor]]
) -> HeteroData:
    """Put each node or edge type's tensors in a graph.

    PyG's storages are restored as pickle would restore them: setting their attributes one by one
    costs as much as reading the image from disk.
    """
    graph = HeteroData()
    graph._global_store._mapping.update(image_id=image_id, names=names, recipe=recipe)
    for kind, tensors in parts.items():
        cls = EdgeStorage if kind == EDGE else NodeStorage
        storage = cls.__new__(cls)
        storage.__setstate__({"_mapping": tensors, "_key": kind, "_parent": graph})
        (graph._edge_store_dict if kind == EDGE else graph._node_store_dict)[kind] = storage
    return graph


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
