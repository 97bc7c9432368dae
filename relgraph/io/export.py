"""The formats in which a scene graph is exported. Only forward edges are.

To add one, write a function from a graph to its file's text, and list it in ``EXPORTERS``.
``--help`` reads that table, so each function imports what needs PyTorch.
"""

import json
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from relgraph.errors import printable
from relgraph.io.triplet_files import to_csv, to_jsonl, to_text

if TYPE_CHECKING:
    import networkx as nx
    from torch_geometric.data import HeteroData


def to_json(graph: "HeteroData") -> str:
    from relgraph.io.graph_records import whole_record

    return json.dumps(whole_record(graph), indent=1, ensure_ascii=False) + "\n"


def to_networkx(
    graph: "HeteroData",
    *,
    top: int | Literal["auto"] | None = "auto",
    min_score: float | None = None,
) -> "nx.MultiDiGraph":
    """Return a scene graph's boxes and relations as a ``networkx.MultiDiGraph``.

    Nodes are box numbers, with ``label``, ``score``, ``stated``, ``x1``, ``y1``, ``x2``, ``y2``
    and, if they have any, ``attributes``: one string, with commas between them, so that every
    writer of networkx takes it. Edges run from subject to object, with ``predicate``, ``score``,
    ``stated``, ``shown`` and any ``salience``.

    Args:
        graph: One scene graph. All its relations become edges.
        top: How many of them are ``shown``: by default as many as ``relgraph graph`` shows, and
            with ``None`` all.
        min_score: No guess that scores less is ``shown``.
    """
    import networkx as nx

    from relgraph.graph_rows import graph_to_dict
    from relgraph.selection import TOP, Relation, exported_relations

    content = graph_to_dict(graph)
    boxes, relations = content.pop("boxes"), content.pop("relations")
    result = nx.MultiDiGraph(**content)
    for number, box in enumerate(boxes):
        corners = dict(zip(("x1", "y1", "x2", "y2"), box.pop("xyxy"), strict=True))
        if "attributes" in box:
            box["attributes"] = ", ".join(box["attributes"])
        result.add_node(number, **box, **corners)
    shown = Counter(exported_relations(graph, TOP if top == "auto" else top, min_score))
    for number, relation in enumerate(relations):  # GraphML wants each edge's key to be unique
        row = Relation(**relation)
        relation["shown"] = shown[row] > 0
        shown[row] -= 1  # annotations may repeat a relation
        result.add_edge(relation.pop("subject"), relation.pop("object"), number, **relation)
    return result


def to_graphml(graph: "HeteroData", top: int | None, min_score: float | None) -> str:
    import networkx as nx

    result = to_networkx(graph, top=top, min_score=min_score)
    for values in (result.graph, *result.nodes.values(), *result.edges.values()):
        values.update({k: printable(v) for k, v in values.items() if isinstance(v, str)})
    return "\n".join(['<?xml version="1.0" encoding="UTF-8"?>', *nx.generate_graphml(result), ""])


def to_dot(graph: "HeteroData") -> str:
    from relgraph.graph_rows import graph_to_dict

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
    """Quote text for Graphviz, which expands backslash codes and HTML entities even there."""
    escaped = printable(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    return f'"{escaped}"'


EXPORTERS: dict[str, Callable[["HeteroData", int | None, float | None], str]] = {
    "json": lambda graph, *_: to_json(graph),
    "graphml": to_graphml,
    "dot": lambda graph, *_: to_dot(graph),
    "csv": to_csv,
    "jsonl": to_jsonl,
    "txt": to_text,
}
"""By the suffix of their files. Each takes a graph, ``top`` and ``min_score``."""
WITHOUT_SELECTION = ("json", "dot")  # these are the same whatever is shown
PICTURES = ("png", "svg", "pdf")  # these are drawn, in `relgraph.drawing`
FORMATS = (*EXPORTERS, *PICTURES)
