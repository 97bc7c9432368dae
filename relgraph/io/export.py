"""Scene graphs as plain data."""

from typing import Any

from torch_geometric.data import HeteroData

from relgraph.graph import EDGE, Direction

VERSION = 1


def graph_to_dict(graph: HeteroData) -> dict[str, Any]:
    """The layout of ``relgraph graph --json``. Relations come with the highest score first."""
    boxes, edges = graph["box"], graph[EDGE]
    width, height = map(round, graph["image"].wh[0].tolist())
    relations = [
        {
            "subject": subject,
            "predicate": graph.names.predicates[predicate],
            "object": obj,
            "score": round(score, 4),
        }
        for (subject, obj), predicate, score, direction in zip(
            edges.edge_index.t().tolist(),
            edges.predicate.tolist(),
            edges.score.tolist(),
            edges.direction.tolist(),
            strict=True,
        )
        if direction == Direction.FORWARD
    ]
    return {
        "image_id": graph.image_id,
        "width": width,
        "height": height,
        "boxes": [
            {
                "label": graph.names.of_class(label),
                "score": round(score, 4),
                "xyxy": [round(v, 2) for v in xyxy],
            }
            for label, score, xyxy in zip(
                boxes.label.tolist(), boxes.score.tolist(), boxes.xyxy.tolist(), strict=True
            )
        ],
        "relations": sorted(relations, key=lambda relation: -relation["score"]),
    }
