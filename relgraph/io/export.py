"""Scene graphs as plain data, and in other programs' formats. Only forward edges are exported."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.graph import EDGE, Direction, attribute_words, settled
from relgraph.text import printable

if TYPE_CHECKING:
    import networkx as nx

VERSION = 2  # of graph files


def graph_to_dict(graph: HeteroData) -> dict[str, Any]:
    """What people read of a graph. Relations come with the highest score first."""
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
            for (a, b), name, score, stated in zip(
                edges.edge_index[:, order].t().tolist(),
                edges.predicate[order].tolist(),
                decimals(edges.score[order]),
                edges.stated[order].tolist(),
                strict=True,
            )
        ],
    }


def one_graph(graph: HeteroData) -> HeteroData:
    """Refuse a batch, and return a copy of the graph in which edited rows are stated."""
    if len(graph["image"].wh) != 1:
        raise InputError("this is a batch of graphs; give one, such as batch[0]")
    return settled(graph)


def edges_by_score(graph: HeteroData) -> Tensor:
    """The numbers of the forward edges, with the highest score first."""
    forward = (graph[EDGE].direction == Direction.FORWARD).nonzero()[:, 0]
    return forward[graph[EDGE].score[forward].argsort(descending=True, stable=True)]


def decimals(values: Tensor) -> list[Any]:
    """The shortest decimals that give the same fp32 numbers back: 0.1, not 0.10000000149."""
    return values.detach().float().cpu().numpy().astype(str).astype(float).tolist()


def to_networkx(graph: HeteroData) -> "nx.MultiDiGraph":
    """Return a scene graph's boxes and relations as a ``networkx.MultiDiGraph``.

    Nodes are box numbers, with ``label``, ``score``, ``stated``, ``x1``, ``y1``, ``x2``, ``y2``
    and, if they have any, ``attributes``: one string, with commas between them, so that every
    writer of networkx takes it. Edges run from subject to object, with ``predicate``, ``score``
    and ``stated``.
    """
    import networkx as nx

    content = graph_to_dict(graph)
    boxes, relations = content.pop("boxes"), content.pop("relations")
    result = nx.MultiDiGraph(**content)
    for number, box in enumerate(boxes):
        corners = dict(zip(("x1", "y1", "x2", "y2"), box.pop("xyxy"), strict=True))
        if "attributes" in box:
            box["attributes"] = ", ".join(box["attributes"])
        result.add_node(number, **box, **corners)
    for number, relation in enumerate(relations):  # GraphML wants each edge's key to be unique
        result.add_edge(relation.pop("subject"), relation.pop("object"), number, **relation)
    return result


def to_graphml(graph: HeteroData) -> str:
    import networkx as nx

    result = to_networkx(graph)
    for values in (result.graph, *result.nodes.values(), *result.edges.values()):
        values.update({k: printable(v) for k, v in values.items() if isinstance(v, str)})
    return "\n".join(['<?xml version="1.0" encoding="UTF-8"?>', *nx.generate_graphml(result), ""])


def to_dot(graph: HeteroData) -> str:
    content = graph_to_dict(graph)
    nodes = [
        f'  {number} [label={_quoted(box["label"])}, score="{box["score"]}"'
        + (f", attributes={_quoted(', '.join(box['attributes']))}" if "attributes" in box else "")
        + f", stated={str(box['stated']).lower()}];"
        for number, box in enumerate(content["boxes"])
    ]
    edges = [
        f"  {r['subject']} -> {r['object']} [label={_quoted(r['predicate'])}, "
        f'score="{r["score"]}", stated={str(r["stated"]).lower()}];'
        for r in content["relations"]
    ]
    head = [f"digraph {_quoted(str(graph.image_id))} {{", "  node [shape=box, style=rounded];"]
    return "\n".join([*head, *nodes, *edges, "}", ""])


def _quoted(text: str) -> str:
    """Graphviz expands backslash codes and HTML entities even inside quotes."""
    escaped = printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return f'"{escaped}"'
