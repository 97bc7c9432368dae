"""A scene graph as the content of a graph file, and back. ``docs/scene-graphs.md`` has the keys."""

import base64
import json
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.files import WRONG_CONTENT
from relgraph.geometry import as_boxes
from relgraph.graph import (
    EDGE,
    make_graph,
    moved_boxes,
    set_attributes,
    set_edges,
    take_snapshot,
)
from relgraph.graph_rows import decimals, edges_by_score, graph_to_dict, one_graph
from relgraph.io.fingerprint import checked_fingerprint
from relgraph.language.names import default_numbering
from relgraph.numbering import KINDS, numbered
from relgraph.recipe import STALE
from relgraph.runs.migrate import upgraded_graph_record
from relgraph.runs.terms import edge_terms
from relgraph.snapshot import NO_SALIENCE, Rows, UserKeys

log = logging.getLogger(__name__)

VERSION = 2  # of graph files

Record = dict[str, Any]
Described = tuple[str, list[str]]
"""A box's name and attributes."""
Relation = tuple[Described, str, Described, float]
DTYPES = {"float16": "<f2", "float32": "<f4"}
BEYOND = "beyond_default"
ROW_KINDS = {"boxes": "box", "relations": EDGE}  # a file's key, and the graph's
BOX_KEYS = {"label", "score", "stated", "xyxy", "attributes"}
RELATION_KEYS = {"subject", "predicate", "object", "score", "stated", "salience"}
TOP_KEYS = {"version", "image_id", "width", "height", "reviewed", "boxes", "relations", *KINDS}
TOP_KEYS |= {"fingerprint", "written", "edge_order", "cells", "recipe", "features", "terms"}


def graph_record(graph: HeteroData) -> Record:
    """Return what ``relgraph graph --json`` prints: a graph file without features and numbering."""
    graph = one_graph(graph)
    record: Record = {"version": VERSION} | graph_to_dict(graph)
    keys = graph.baseline.keys
    order, rows = edges_by_score(graph).tolist(), graph.baseline.rows()
    for number, box in enumerate(record["boxes"]):
        box.update(keys.boxes.get(number, {}))
    for number, relation in zip(order, record["relations"], strict=True):
        relation.update(keys.relations.get(number, {}))
    record["fingerprint"] = getattr(graph, "fingerprint", "")
    record["written"] = Rows(rows.boxes, [rows.relations[number] for number in order]).to_json()
    record["terms"] = getattr(graph, "terms", "").splitlines()
    return record | dict(keys.top)


def whole_record(graph: HeteroData) -> Record:
    """Return the whole content of a graph's file."""
    record = graph_record(graph)
    for kind in KINDS:
        names, default = getattr(graph.names, kind), getattr(default_numbering(), kind)
        short = tuple(names[: len(default)]) == default
        record[kind] = {BEYOND: names[len(default) :]} if short else names
    record["edge_order"] = edges_by_score(graph).argsort().tolist()
    record |= {"cells": decimals(graph["cell"].xyxy), "recipe": json.loads(graph.recipe)}
    rows = torch.cat([graph[kind].x for kind in ("image", "box", "cell")]).detach().cpu()
    if rows.numel() and len(graph["box"].x) == len(graph["box"].xyxy):
        dtype = "float16" if rows.dtype == torch.float16 else "float32"
        data = base64.b64encode(rows.float().numpy().astype(DTYPES[dtype]).tobytes()).decode()
        record["features"] = {"dtype": dtype, "shape": list(rows.shape), "base64": data}
        record["features"]["xyxy"] = decimals(graph["box"].xyxy)
        if moved_boxes(graph).any():
            record["recipe"][STALE] = True
    return record


def graph_from_dict(record: Record) -> HeteroData:
    """Build a graph. It needs only the id, the size, boxes' labels and places, and triples."""
    record = upgraded_graph_record(record)
    boxes, relations = record["boxes"], record["relations"]
    size = float(record["width"]), float(record["height"])
    if not all(1e-9 < side < 2**31 for side in size):
        raise InputError(f"width and height must be above 0 and below 2^31, not {size}")
    order = list(map(int, record.get("edge_order", [])))
    if sorted(order) == list(range(len(relations))):  # else relations were added or taken out
        relations = [relations[number] for number in order]
    ends = [float(relation[end]) for relation in relations for end in ("subject", "object")]
    if strays := [end for end in ends if not (end.is_integer() and 0 <= end < len(boxes))]:
        raise InputError(f"a relation names box {strays[0]:g} of {len(boxes)}; they count from 0")
    label, classes = _numbered(record, "classes", [box["label"] for box in boxes])
    predicate, predicates = _numbered(record, "predicates", [r["predicate"] for r in relations])
    cells = _boxes(record.get("cells", []))
    xyxy = _boxes(box["xyxy"] for box in boxes)
    features, stale = _features(record, xyxy, len(cells))
    recipe = record.get("recipe") or {}
    if not isinstance(recipe, dict):
        raise InputError(f"its recipe must be a JSON object, not {recipe!r:.60}")
    image_id = record["image_id"]
    is_number = type(image_id) is float and math.isfinite(image_id)
    if not (is_number or isinstance(image_id, str | int)):
        raise InputError(f"image_id must be a name or a number, not {image_id!r:.60}")
    graph = make_graph(
        image_id,
        size,
        xyxy,
        label,
        classes,
        score=_scores(boxes),
        stated=_stated(boxes),
        cells=cells,
        features=features,
        recipe=recipe | {STALE: True} if stale else recipe,
    )
    words = list(map(_attributes, boxes))
    set_attributes(graph, words, _listed(record, "attributes", any(words)))
    pairs = torch.tensor(ends, dtype=torch.long).reshape(-1, 2).t().contiguous()
    columns = _scores(relations), _stated(relations), torch.tensor(list(map(_salience, relations)))
    set_edges(graph, pairs, predicate, predicates, *columns)
    if record.get("written"):
        _mark_edited_rows(graph, record | {"relations": relations})
    stated = torch.cat([graph["box"].stated, graph[EDGE].stated])
    graph.reviewed = _flag(record, "reviewed", bool(len(stated) and stated.all()))
    graph.fingerprint = checked_fingerprint(record.get("fingerprint"))
    graph.terms = "\n".join(recorded_terms(record))
    top = {key: value for key, value in record.items() if key not in TOP_KEYS}
    keys = UserKeys(top, _user_keys(boxes, BOX_KEYS), _user_keys(relations, RELATION_KEYS))
    return take_snapshot(graph, keys)


def with_stated(content: Record) -> Record:
    """Make every row of a file's content say whether it is ``stated``, with edits noticed.

    The rows keep their order and the user's keys.
    """
    content = upgraded_graph_record(content)
    graph = graph_from_dict({key: value for key, value in content.items() if key != "edge_order"})
    result = content | {"reviewed": graph.reviewed, "terms": graph.terms.splitlines()}
    for key, kind in ROW_KINDS.items():
        rows = zip(content[key], graph[kind].stated.tolist(), strict=True)
        result[key] = [row | {"stated": stated} for row, stated in rows]
    return result | {"version": VERSION, "written": graph.baseline.rows().to_json()}


def with_edits(content: Record, boxes: list[Any], relations: list[Any]) -> Record:
    """Replace the rows of a file's content by others, each of which says if it is ``stated``."""
    rows = {"version": VERSION, "boxes": boxes, "relations": relations}
    edited = upgraded_graph_record(content) | rows
    return with_stated({k: v for k, v in edited.items() if k not in ("edge_order", "written")})


def relations_in_words(record: Record) -> list[Relation]:
    """List a record's relations, without building its graph, and so with fewer checks."""
    boxes = [(box["label"], _attributes(box)) for box in record["boxes"]]
    _texts([label for label, _ in boxes], "label")
    _texts([relation["predicate"] for relation in record["relations"]], "predicate")
    scores = np.array([_score(relation) for relation in record["relations"]], np.float32).tolist()
    return [
        (boxes[int(float(r["subject"]))], r["predicate"], boxes[int(float(r["object"]))], score)
        for r, score in zip(record["relations"], scores, strict=True)
    ]


def _mark_edited_rows(graph: HeteroData, record: Record) -> None:
    """Mark as stated the rows that are not as relgraph wrote them, each with a score."""
    try:
        earlier = Rows.from_json(record["written"])
    except WRONG_CONTENT as error:
        raise InputError("its `written` is damaged; delete that key") from error
    matches = graph.baseline.rows().compare(earlier, graph["image"].wh[0].tolist())
    for (key, kind), found in zip(ROW_KINDS.items(), matches, strict=True):
        rows = zip(found, record[key], strict=True)
        edited = [match.edited or row.get("score") is None for match, row in rows]
        graph[kind].stated |= torch.tensor(edited, dtype=torch.bool)


def _stated(rows: Sequence[Record]) -> Tensor:
    """Tell which rows are stated. One that does not say is, if its score is 1 or missing."""
    flags = [_flag(row, "stated", _score(row) >= 1) for row in rows]
    return torch.tensor(flags, dtype=torch.bool)


def _flag(row: Record, key: str, default: bool) -> bool:
    if (value := row.get(key, default)) not in (True, False):
        raise InputError(f"`{key}` must be true or false, without quotes, not {value!r:.60}")
    return bool(value)


def recorded_terms(record: Record) -> Sequence[str]:
    """Return the file's terms or, without any, those of the shipped model with its predicates."""
    if "terms" in record:
        return _texts(record["terms"], "terms")
    return edge_terms(None, listed) if isinstance(listed := record.get("predicates"), list) else ()


def _user_keys(rows: Sequence[Record], ours: set[str]) -> dict[int, Record]:
    return {
        number: {key: value for key, value in row.items() if key not in ours}
        for number, row in enumerate(rows)
        if row.keys() - ours
    }


def _listed(record: Record, kind: str, used: bool) -> Sequence[str]:
    """Return the file's list of names or, if it has none and one is ``used``, the default list."""
    listed, start = record.get(kind), ()
    if listed is None:
        return getattr(default_numbering(), kind) if used else ()
    if isinstance(listed, dict) and listed.keys() == {BEYOND}:
        listed, start = listed[BEYOND], getattr(default_numbering(), kind)
    if kind == "attributes":
        listed = _attributes({kind: listed})
    listed = _texts(listed, kind)
    return numbered(listed, start)[1] if start else listed


def _texts(value: object, key: str) -> Sequence[str]:
    if not (isinstance(value, list | tuple) and all(isinstance(text, str) for text in value)):
        raise InputError(f"`{key}` must be a list of texts, not {value!r:.60}")
    return value


def _numbered(record: Record, kind: str, words: list[Any]) -> tuple[Tensor, tuple[str, ...]]:
    noun, unknown = ("label", "unknown") if kind == "classes" else ("predicate", None)
    if strays := [word for word in words if not isinstance(word, str)]:
        raise InputError(f"a {noun} must be a name, not {strays[0]!r}")
    return numbered(words, _listed(record, kind, bool({*words} - {unknown})), unknown)


def _attributes(row: Record) -> list[str]:
    """Return a box's attributes. One word may stand without its brackets."""
    words = row.get("attributes") or []
    words = [words] if isinstance(words, str) else words
    if isinstance(words, list) and all(isinstance(word, str) for word in words):
        return [word for word in words if word.strip()]
    log.warning('leaving out attributes that are not a list of words, like ["red"]: %.60r', words)
    return []


def _boxes(rows: Iterable[Any]) -> Tensor:
    return as_boxes([list(map(float, row)) for row in rows])


def _score(row: Record) -> float:
    return 1.0 if row.get("score") is None else float(row["score"])


def _salience(row: Record) -> float:
    if (value := row.get("salience")) is None:
        return NO_SALIENCE
    if not 0 <= float(value) <= 1:
        raise InputError(f"`salience` must be from 0 to 1, not {value!r:.60}")
    return float(value)


def _scores(rows: list[Any]) -> Tensor:
    scores = torch.tensor([_score(row) for row in rows])
    if not scores.isfinite().all():
        raise InputError("a score is NaN or infinite")
    return scores


def _features(record: Record, xyxy: Tensor, cells: int) -> tuple[Tensor | None, bool]:
    """Return the features of the boxes that the file now has, and whether one of those moved."""
    if (packed := record.get("features")) is None:
        return None, False
    described = _boxes(packed["xyxy"])
    values = np.frombuffer(base64.b64decode(packed["base64"]), DTYPES[packed["dtype"]])
    features = torch.tensor(values.reshape(list(map(int, packed["shape"]))))
    if features.dim() != 2 or len(features) != 1 + len(described) + cells:
        raise InputError("its features do not fit its boxes; if you edit boxes, delete `features`")
    if not features.isfinite().all():
        raise InputError("a feature is NaN or infinite")
    places, boxes = described.tolist(), xyxy.tolist()
    moved = any(box not in places for box in boxes)
    if places == boxes or (moved and len(places) == len(boxes)):
        return features, moved
    if moved:
        log.warning("%s: its features do not fit its boxes, and are left out", record["image_id"])
        return None, False
    rows = [1 + places.index(box) for box in boxes]
    return features[[0, *rows, *range(1 + len(places), len(features))]], False
