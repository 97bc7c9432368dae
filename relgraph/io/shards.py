"""The HDF5 files of a region store. ``docs/features.md`` describes their layout."""

import json
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.geometry import position_code
from relgraph.graph import EDGE, MAX_ATTRIBUTES, UNKNOWN, Direction, Names, assemble, settled
from relgraph.io.arrays import VERSION as VERSION
from relgraph.io.arrays import ArrayFile, Spans, text_array, whole, write_arrays
from relgraph.io.terms import edge_terms, joined_terms
from relgraph.numbering import KINDS, numbered
from relgraph.recipe import OWN_BOXES, SYNTHETIC

_POSITION = position_code(torch.eye(4), torch.ones(2)).numpy()  # the code is a linear map


def write_regions(
    path: Path,
    graphs: Sequence[HeteroData],
    hashes: Sequence[str],
    recipe: Mapping[str, Any],
    weights: Sequence[str] = (),
) -> None:
    graphs = list(map(settled, graphs))
    labels, classes = _joined([(g["box"].label, g.names.classes) for g in graphs])
    table, attributes = _joined([(g["box"].attributes, g.names.attributes) for g in graphs])
    arrays: dict[str, Any] = {
        "ids": text_array(str(graph.image_id) for graph in graphs),
        "integer_ids": np.array([isinstance(graph.image_id, int) for graph in graphs]),
        "hashes": text_array(hashes),
        "sizes": torch.cat([graph["image"].wh for graph in graphs]),
        "features": torch.cat(
            [graph[kind].x for graph in graphs for kind in ("image", "box", "cell")]
        ).half(),
        "box_offsets": np.cumsum([0] + [graph["box"].num_nodes for graph in graphs]),
        "boxes": torch.cat([graph["box"].xyxy for graph in graphs]),
        "labels": labels,
        "scores": torch.cat([graph["box"].score for graph in graphs]),
        "cell_offsets": np.cumsum([0] + [graph["cell"].num_nodes for graph in graphs]),
        "cells": torch.cat([graph["cell"].xyxy for graph in graphs]),
    }
    arrays["stated"] = torch.cat([graph["box"].stated for graph in graphs])
    if any(fingerprints := [getattr(graph, "fingerprint", "") for graph in graphs]):
        arrays["fingerprints"] = text_array(fingerprints)
    about = {"recipe": recipe, "classes": classes}
    if weights:
        about["weights"] = weights
    if attributes:
        arrays["attributes"], about["attributes"] = table, attributes
    write_arrays(path, arrays, about, (_region_spans(arrays, row) for row in range(len(graphs))))


def _joined(parts: Sequence[tuple[Tensor, tuple[str, ...]]]) -> tuple[Tensor, tuple[str, ...]]:
    """Join graphs' numbers under one list of names: the first graph's, then any that it lacks."""
    names, joined = parts[0][1], []
    for numbers, listed in parts:
        if listed != parts[0][1]:
            places, names = numbered(listed, names)
            numbers = torch.tensor([*places.tolist(), UNKNOWN])[numbers]
        joined.append(numbers)
    return torch.cat(joined).int(), names


def write_edges(path: Path, graphs: Iterable[HeteroData], source: str | None = None) -> None:
    """Write the graphs' edges, holding on to nothing else. ``source`` identifies their file."""
    edges, about = [], dict[str, Any]({"source": source} if source else {})
    for graph in map(settled, graphs):
        edges.append(graph[EDGE])
        terms = getattr(graph, "terms", "").splitlines()
        about["terms"] = joined_terms(about.get("terms", ()), terms)
        about.setdefault("predicates", graph.names.predicates)
    arrays: dict[str, Any] = {
        "offsets": np.cumsum([0] + [len(edge.predicate) for edge in edges]),
        "pairs": torch.cat([edge.edge_index.t() for edge in edges]).int(),
        "predicates": torch.cat([edge.predicate for edge in edges]).int(),
        "scores": torch.cat([edge.score for edge in edges]),
        "stated": torch.cat([edge.stated for edge in edges]),
    }
    write_arrays(path, arrays, about, (_edge_spans(arrays, row) for row in range(len(edges))))


def _span(offsets: np.ndarray, row: int) -> tuple[int, int]:
    start = offsets.item(row)
    return start, offsets.item(row + 1) - start


def _region_spans(offsets: Mapping[str, np.ndarray], row: int) -> Spans:
    """An image's checksum covers these rows, in this order."""
    boxes, cells = _span(offsets["box_offsets"], row), _span(offsets["cell_offsets"], row)
    features = row + boxes[0] + cells[0], 1 + boxes[1] + cells[1]
    of_boxes = dict.fromkeys(("boxes", "labels", "scores", "attributes", "stated"), boxes)
    of_image = dict.fromkeys(("sizes", "fingerprints"), (row, 1))
    return {**of_image, "features": features, **of_boxes, "cells": cells}


def _edge_spans(offsets: Mapping[str, np.ndarray], row: int) -> Spans:
    span = _span(offsets["offsets"], row)
    return dict.fromkeys(("pairs", "predicates", "scores", "stated"), span)


class Shard(ArrayFile):
    """A file of regions or of edges."""

    def _opened(self, file: h5py.File, about: str) -> None:
        self.about, self.names, self.recipe = _parse(about)
        self._offsets = {name: whole(file, name) for name in file if name.endswith("offsets")}
        _check_layout(file, self._offsets)
        self._joint_names, self._numbers = self.names, dict[str, np.ndarray]()

    @cached_property
    def terms(self) -> list[str]:
        """Those of the models that made these edges."""
        return edge_terms(self.about.get("terms"), self.names.predicates)

    @cached_property
    def _from_user(self) -> bool:
        """Whether its boxes or edges were given, and are no model's."""
        if "offsets" in self._offsets:
            return "source" in self.about or self.path.parent.name == SYNTHETIC
        return self.about.get("recipe", {}).get("detector") == OWN_BOXES

    def number_as(self, names: Names) -> None:
        """Give graphs these lists, which have all of this shard's names, in place of its own."""
        for kind in KINDS:
            listed, joint = getattr(self.names, kind), getattr(names, kind)
            if listed != joint[: len(listed)]:
                self._numbers[kind] = np.append(numbered(listed, joint)[0].numpy(), UNKNOWN)
        self._joint_names = names

    def ids(self) -> list[str | int]:
        with self._hdf5() as file:
            ids = [text.decode() for text in whole(file, "ids")]
            integer = whole(file, "integer_ids") if "integer_ids" in file else [False] * len(ids)
            return [int(key) if flag else key for key, flag in zip(ids, integer, strict=True)]

    def graph(self, row: int, image_id: str | int, edges: "Shard | None" = None) -> HeteroData:
        """What ``make_graph`` and ``set_edges`` would build, at a fraction of their cost.

        ``edges`` must have been numbered as this shard is.
        """
        rows = self._read(row, image_id, _region_spans(self._offsets, row))
        wh, x, boxes = rows["sizes"], rows["features"], len(rows["boxes"])
        with np.errstate(all="ignore"):  # whoever uses a row with NaN names it
            xyxy = np.concatenate([rows["boxes"], rows["cells"]])
            pos = (xyxy / np.concatenate([wh, wh], axis=1)) @ _POSITION
        box = {"x": x[1 : 1 + boxes], "xyxy": rows["boxes"], "pos": pos[:boxes]}
        cell = {"x": x[1 + boxes :], "xyxy": rows["cells"], "pos": pos[boxes:]}
        if "attributes" in rows:
            box["attributes"] = self._labels(image_id, rows["attributes"], "attributes", UNKNOWN)
        else:
            box["attributes"] = np.full((boxes, MAX_ATTRIBUTES), UNKNOWN, np.int64)
        box["label"] = self._labels(image_id, rows["labels"], "classes", UNKNOWN)
        box |= {"score": rows["scores"], "stated": _stated(rows, self._from_user)}
        parts: dict[Any, dict[str, np.ndarray]] = {
            "image": {"x": x[:1], "wh": wh},
            "box": box,
            "cell": cell,
            EDGE: edges._edges(row, image_id, boxes) if edges else _no_edges(),
        }
        tensors = {
            kind: {name: torch.from_numpy(array) for name, array in arrays.items()}
            for kind, arrays in parts.items()
        }
        fingerprint = rows["fingerprints"][0].decode() if "fingerprints" in rows else ""
        terms = "\n".join(edges.terms) if edges else ""
        return assemble(image_id, self._joint_names, self.recipe, tensors, fingerprint, terms)

    def _edges(self, row: int, image_id: str | int, boxes: int) -> dict[str, np.ndarray]:
        if row + 1 >= len(self._offsets["offsets"]):
            raise self._damaged("it has too few rows")
        rows = self._read(row, image_id, _edge_spans(self._offsets, row))
        self._check(image_id, rows["pairs"], 0, boxes)
        return {
            "edge_index": rows["pairs"].T.astype(np.int64, order="C"),
            "predicate": self._labels(image_id, rows["predicates"], "predicates", 0),
            "direction": np.full(len(rows["pairs"]), Direction.FORWARD.value, np.int64),
            "score": rows["scores"],
            "stated": _stated(rows, self._from_user),
        }

    def _labels(self, image_id: str | int, stored: np.ndarray, kind: str, low: int) -> np.ndarray:
        """Stored classes, attributes or predicates, as the graph numbers them."""
        self._check(image_id, stored, low, len(getattr(self.names, kind)))
        return self._numbers[kind][stored] if kind in self._numbers else stored.astype(np.int64)

    def _check(self, image_id: str | int, numbers: np.ndarray, low: int, stop: int) -> None:
        if numbers.size and not low <= numbers.min() <= numbers.max() < stop:
            raise self._damaged(f"the row of image {image_id} is damaged")


def _stated(rows: Mapping[str, np.ndarray], from_user: bool) -> np.ndarray:
    """A shard that does not record it has a score of 1 for what a user's file stated."""
    return rows["stated"] if "stated" in rows else (rows["scores"] == 1) & from_user


def _no_edges() -> dict[str, np.ndarray]:
    return {
        "edge_index": np.empty((2, 0), np.int64),
        "predicate": np.empty(0, np.int64),
        "direction": np.empty(0, np.int64),
        "score": np.empty(0, np.float32),
        "stated": np.empty(0, bool),
    }


def _check_layout(file: h5py.File, offsets: Mapping[str, np.ndarray]) -> None:
    """Rows are read by their offsets, so those must fit the arrays."""
    if any(ends[0] or (np.diff(ends) < 0).any() for ends in offsets.values()):
        raise ValueError("its offsets are damaged")
    if "offsets" in offsets:
        edges = offsets["offsets"][-1]
        shapes = {"pairs": (edges, 2), "predicates": (edges,), "scores": (edges,)}
    else:
        images = len(file["ids"])
        boxes, cells = (offsets[f"{kind}_offsets"][images] for kind in ("box", "cell"))
        shapes = {"sizes": (images, 2), "boxes": (boxes, 4), "cells": (cells, 4)}
        shapes |= {"labels": (boxes,), "scores": (boxes,)}
        shapes["features"] = images + boxes + cells, file["features"].shape[1]
        shapes |= {"attributes": (boxes, MAX_ATTRIBUTES)} if "attributes" in file else {}
    shapes |= {"stated": shapes["scores"]} if "stated" in file else {}
    for name, shape in shapes.items():
        array = file[name]
        number = array.dtype.kind in "fiub" and array.dtype.isnative and array.dtype.itemsize <= 8
        beyond = (array.id.get_offset() or 0) + array.id.get_storage_size() > file.id.get_filesize()
        if array.shape != shape or not number or beyond:
            raise ValueError(f"its array `{name}` is damaged")


@lru_cache(maxsize=16)
def _parse(text: str) -> tuple[dict[str, Any], Names, str]:
    """A store's shards say the same, so they share one copy of it."""
    about = json.loads(text)
    names = Names(*(tuple(about.get(key, ())) for key in ("classes", "predicates", "attributes")))
    return about, names, json.dumps(about.get("recipe", {}))
