"""A scene graph's boxes and relations as plain rows, which files and the selection both read."""

from typing import Any

from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.graph import EDGE, Direction, attribute_words, with_edits_marked


def graph_to_dict(graph: HeteroData) -> dict[str, Any]:
    """Return a graph's id, size, boxes and relations, the last with the highest score first."""
    graph = one_graph(graph)
    boxes, edges = graph["box"], graph[EDGE]
    width, height = (int(n) if n.is_integer() else n for n in decimals(graph["image"].wh)[0])
    order = edges_by_score(graph)
    return {
        "image_id": graph.image_id,
        "width": width,
        "height": height,
        "reviewed": bool(getattr(graph, "reviewed", False)),
        "boxes": [
            {"label": graph.names.of_class(label), "score": score, "stated": stated, "xyxy": xyxy}
            | ({"attributes": words} if words else {})
            for label, score, stated, xyxy, words in zip(
                boxes.label.tolist(),
                decimals(boxes.score),
                boxes.stated.tolist(),
                decimals(boxes.xyxy),
                attribute_words(graph),
                strict=True,
            )
        ],
        "relations": [
            {"subject": a, "predicate": graph.names.predicates[name], "object": b, "score": score}
            | {"stated": stated}
            | ({"salience": salience} if salience >= 0 else {})
            for (a, b), name, score, stated, salience in zip(
                edges.edge_index[:, order].t().tolist(),
                edges.predicate[order].tolist(),
                decimals(edges.score[order]),
                edges.stated[order].tolist(),
                decimals(edges.salience[order]),
                strict=True,
            )
        ],
    }


def one_graph(graph: HeteroData) -> HeteroData:
    """Refuse a batch, and return a copy of the graph in which edited rows are stated."""
    if len(graph["image"].wh) != 1:
        raise InputError("this is a batch of graphs; give one, such as batch[0]")
    return with_edits_marked(graph)


def edges_by_score(graph: HeteroData) -> Tensor:
    """Return the numbers of the forward edges, with the highest score first."""
    forward = (graph[EDGE].direction == Direction.FORWARD).nonzero()[:, 0]
    return forward[graph[EDGE].score[forward].argsort(descending=True, stable=True)]


def decimals(values: Tensor) -> list[Any]:
    """Round to the shortest decimals that give the same fp32 numbers: 0.1, not 0.10000000149."""
    return values.detach().float().cpu().numpy().astype(str).astype(float).tolist()
