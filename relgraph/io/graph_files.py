"""Saving one scene graph as a file, and reading the JSON ones back."""

import base64
import hashlib
import json
import logging
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.files import as_path, check_version, expecting, read_json, write_json, write_text
from relgraph.geometry import as_boxes
from relgraph.graph import UNKNOWN, make_graph, moved_boxes, set_attributes, set_edges
from relgraph.io.export import (
    VERSION,
    decimals,
    edges_by_score,
    graph_to_dict,
    to_dot,
    to_graphml,
)
from relgraph.io.outputs import digest
from relgraph.io.photos import Photo, photo_path
from relgraph.io.units import warn_of_misfit
from relgraph.recipe import STALE
from relgraph.text import printable

log = logging.getLogger(__name__)

DTYPES = {"float16": "<f2", "float32": "<f4"}
LONGEST_NAME = 240  # bytes; file systems allow 255, and a suffix follows


def save_graph(graph: HeteroData, path: str | Path) -> None:
    """Write a scene graph as ``.json``, ``.graphml`` or ``.dot``; the suffix picks the format.

    JSON keeps everything, features included, and :func:`load_graph` reads it back. For a picture,
    use :func:`draw_graph`. A changed graph that is saved over its file counts as edited, so no
    command replaces it without ``--overwrite``.
    """
    path, before = as_path(path), None
    with suppress(InputError, AttributeError):
        if path.suffix.lower() == ".json" and path.is_file():
            before = (content := read_json(path)).get("digest") or digest(content)
    write_graph(graph, path, before)


def write_graph(graph: HeteroData, path: Path, before: str | None = None) -> None:
    """``before`` is the digest of the file that this graph is an edit of."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        content = {"version": VERSION} | graph_to_dict(graph) | _extras(graph)
        write_json(path, content | {"digest": before or digest(content)})
    elif write := {".graphml": to_graphml, ".dot": to_dot, ".gv": to_dot}.get(suffix):
        write_text(path, write(graph))
    else:
        raise InputError(f"{path}: use .json, .graphml or .dot, or draw_graph for a picture")


def _extras(graph: HeteroData) -> dict[str, Any]:
    """What the tensors hold beyond the boxes and relations that people read."""
    extras = {
        "classes": graph.names.classes,
        "predicates": graph.names.predicates,
        "attributes": graph.names.attributes,
        "edge_order": edges_by_score(graph).argsort().tolist(),
        "cells": decimals(graph["cell"].xyxy),
        "recipe": json.loads(graph.recipe),
    }
    rows = torch.cat([graph[kind].x for kind in ("image", "box", "cell")]).detach().cpu()
    if rows.numel() and len(graph["box"].x) == len(graph["box"].xyxy):
        dtype = "float16" if rows.dtype == torch.float16 else "float32"
        data = base64.b64encode(rows.float().numpy().astype(DTYPES[dtype]).tobytes()).decode()
        extras["features"] = {"dtype": dtype, "shape": list(rows.shape), "base64": data}
        extras["features"]["xyxy"] = decimals(graph["box"].xyxy)
        if moved_boxes(graph).any():
            extras["recipe"][STALE] = True
    return extras


def load_graph(path: str | Path, *, photo: Photo | None = None) -> HeteroData:
    """Read a JSON file made by :func:`save_graph` or by ``relgraph graph``.

    Name the graph's ``photo`` so that a captioner can compute the features that the file lacks.
    """
    graphs = read_graphs(as_path(path))
    if len(graphs) != 1:
        raise InputError(f"{path}: holds {len(graphs)} graphs, not one")
    graphs[0].photo = photo_path(photo) or photo or ""
    return graphs[0]


def read_graphs(path: Path) -> list[HeteroData]:
    """Read a graph file, or the list that ``relgraph graph --json`` prints."""
    content = read_json(path)
    records = content if isinstance(content, list) else [content]
    graphs = [checked_graph(path, record) for record in records]
    for graph in graphs:
        boxes, size = graph["box"].xyxy.tolist(), graph["image"].wh[0].tolist()
        warn_of_misfit(f"{path}, image {graph.image_id}", boxes, size)
    return graphs


def checked_graph(path: Path, record: Any) -> HeteroData:
    """The graph of a record that is, or is to be, in the file at ``path``."""
    with expecting(path, "a graph file"):
        check_version(path, int(record.get("version", VERSION)), VERSION)
        try:
            return graph_from_dict(record)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error


def with_edits(content: dict[str, Any], boxes: list[Any], relations: list[Any]) -> dict[str, Any]:
    """A file's content with other boxes and relations. It keeps the rest, and counts as edited."""
    edited = content | {"boxes": boxes, "relations": relations}
    edited.pop("edge_order", None)
    if features := content.get("features"):  # they belong to the boxes where those were
        edited["features"] = {"xyxy": [box["xyxy"] for box in content["boxes"]]} | features
    return edited | {"digest": content.get("digest") or digest(content)}


def names_graph_file(path: str | Path) -> bool:
    """Whether a path that is given in place of a photo's is a graph file's."""
    return Path(path).suffix.lower() == ".json" and not Path(path).is_dir()


def json_files(path: Path) -> list[Path]:
    """A file, or the JSON files in a folder and its subfolders, without the hidden ones."""
    if not path.is_dir():
        return [path]
    files = sorted(file.relative_to(path) for file in path.rglob("*.json") if file.is_file())
    return [path / file for file in files if not any(part.startswith(".") for part in file.parts)]


def is_graph_file(path: Path) -> bool:
    """Tell a graph file from an annotation file, which may be too large to parse twice."""
    with path.open("rb") as file:
        return bool(re.search(rb'"boxes"\s*:\s*\[\s*[{\]]', file.read(2**24)))


def graph_from_dict(record: dict[str, Any]) -> HeteroData:
    """Only the keys of ``graph_to_dict`` are needed, and scores may be left out."""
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
    label, classes = _numbered(boxes, "label", record.get("classes", ()))
    predicate, predicates = _numbered(relations, "predicate", record.get("predicates", ()))
    cells = as_boxes([list(map(float, cell)) for cell in record.get("cells", [])])
    xyxy = as_boxes([list(map(float, box["xyxy"])) for box in boxes])
    features, stale = _features(record, xyxy, len(cells))
    recipe = record.get("recipe") or {}
    if not isinstance(recipe, dict):
        raise InputError(f"its recipe must be a JSON object, not {recipe!r:.60}")
    image_id = record["image_id"]
    if not (
        isinstance(image_id, str | int) or (type(image_id) is float and math.isfinite(image_id))
    ):
        raise InputError(f"image_id must be a name or a number, not {image_id!r:.60}")
    graph = make_graph(
        record["image_id"],
        size,
        xyxy,
        label,
        classes,
        score=_scores(boxes),
        cells=cells,
        features=features,
        recipe=recipe | {STALE: True} if stale else recipe,
    )
    set_attributes(graph, list(map(_attributes, boxes)), _attributes(record))
    pairs = torch.tensor(ends, dtype=torch.long).reshape(-1, 2).t().contiguous()
    return set_edges(graph, pairs, predicate, predicates, _scores(relations))


def _numbered(rows: list[Any], key: str, known: list[str]) -> tuple[Tensor, tuple[str, ...]]:
    """Number each row's name by its place in ``known``, which grows by those that it lacks."""
    names = list(known)
    numbers = {"unknown": UNKNOWN} if key == "label" else {}
    numbers |= {name: number for number, name in reversed(list(enumerate(names)))}
    for row in rows:
        if not isinstance(row[key], str):
            raise InputError(f"a {key} must be a name, not {row[key]!r}")
        if row[key] not in numbers:
            numbers[row[key]] = len(names)
            names.append(row[key])
    return torch.tensor([numbers[row[key]] for row in rows], dtype=torch.long), tuple(names)


def _attributes(row: dict[str, Any]) -> list[str]:
    """One word may stand without its brackets."""
    words = row.get("attributes") or []
    words = [words] if isinstance(words, str) else words
    if isinstance(words, list) and all(isinstance(word, str) for word in words):
        return [word for word in words if word.strip()]
    log.warning('leaving out attributes that are not a list of words, like ["red"]: %.60r', words)
    return []


def _scores(rows: list[Any]) -> Tensor:
    scores = torch.tensor([float(row.get("score", 1)) for row in rows])
    if not scores.isfinite().all():
        raise InputError("a score is NaN or infinite")
    return scores


def _features(record: dict[str, Any], xyxy: Tensor, cells: int) -> tuple[Tensor | None, bool]:
    """The rows for the boxes that the file now has, and whether one of those has moved."""
    if (packed := record.get("features")) is None:
        return None, False
    described = packed.get("xyxy", xyxy.tolist())  # older files do not say
    values = np.frombuffer(base64.b64decode(packed["base64"]), DTYPES[packed["dtype"]])
    features = torch.tensor(values.reshape(list(map(int, packed["shape"]))))
    if features.dim() != 2 or len(features) != 1 + len(described) + cells:
        raise InputError("its features do not fit its boxes; if you edit boxes, delete `features`")
    if not features.isfinite().all():
        raise InputError("a feature is NaN or infinite")
    places, boxes = as_boxes([list(map(float, box)) for box in described]).tolist(), xyxy.tolist()
    moved = any(box not in places for box in boxes)
    if places == boxes or (moved and len(places) == len(boxes)):
        return features, moved
    if moved:
        log.warning("%s: its features do not fit its boxes, and are left out", record["image_id"])
        return None, False
    rows = [1 + places.index(box) for box in boxes]
    return features[[0, *rows, *range(1 + len(places), len(features))]], False


def output_path(folder: Path, image_id: str | int, suffix: str) -> Path:
    """The file for an image, inside ``folder`` whatever its id. Plain ids keep their folders."""
    name = str(image_id)
    path = Path(name)
    plain = name == path.as_posix() and path.parts and not path.anchor and ".." not in path.parts
    if not (
        plain
        and name.split() == printable(name).split()
        and "\n" not in name
        and all(len(part.encode()) <= LONGEST_NAME for part in path.parts)
    ):
        digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
        name = f"{re.sub(r'[^0-9A-Za-z]+', '_', name)[-60:]}-{digest}"
    return folder / f"{name}.{suffix}"
