"""The HDF5 files of a region store. ``docs/features.md`` describes their layout."""

import json
import re
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.files import buffered, check_version
from relgraph.geometry import position_code
from relgraph.graph import EDGE, MAX_ATTRIBUTES, UNKNOWN, Direction, Names, assemble

VERSION = 1
_IDENTITY = ("ids", "integer_ids", "hashes")
_UNREADABLE = "not a readable part of a region store"
_DAMAGE = (OSError, RuntimeError, LookupError, ValueError, TypeError, AttributeError, struct.error)
_POSITION = position_code(torch.eye(4), torch.ones(2)).numpy()  # the code is a linear map


def write_regions(
    path: Path, graphs: Sequence[HeteroData], hashes: Sequence[str], recipe: Mapping[str, Any]
) -> None:
    labels, classes = _joined([(g["box"].label, g.names.classes) for g in graphs])
    table, attributes = _joined([(g["box"].attributes, g.names.attributes) for g in graphs])
    arrays = {
        "ids": np.array([str(graph.image_id) for graph in graphs], dtype=h5py.string_dtype()),
        "integer_ids": np.array([isinstance(graph.image_id, int) for graph in graphs]),
        "hashes": np.array(hashes, dtype=h5py.string_dtype()),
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
    about = {"recipe": recipe, "classes": classes}
    if attributes:
        arrays["attributes"], about["attributes"] = table, attributes
    _write(path, arrays, about)


def _joined(parts: Sequence[tuple[Tensor, tuple[str, ...]]]) -> tuple[Tensor, tuple[str, ...]]:
    """Join graphs' numbers under one list of names: the first graph's, then any that it lacks."""
    names, joined = list(parts[0][1]), []
    for numbers, own in parts:
        if own != parts[0][1]:
            known = set(names)
            names += [name for name in dict.fromkeys(own) if name not in known]
            places = {name: place for place, name in enumerate(names)}
            numbers = torch.tensor([*map(places.get, own), UNKNOWN])[numbers]
        joined.append(numbers)
    return torch.cat(joined).int(), tuple(names)


def write_edges(path: Path, graphs: Iterable[HeteroData], source: str | None = None) -> None:
    """Write the graphs' edges, holding on to nothing else. ``source`` identifies their file."""
    edges, about = [], dict[str, Any]({"source": source} if source else {})
    for graph in graphs:
        edges.append(graph[EDGE])
        about.setdefault("predicates", graph.names.predicates)
    arrays = {
        "offsets": np.cumsum([0] + [len(edge.predicate) for edge in edges]),
        "pairs": torch.cat([edge.edge_index.t() for edge in edges]).int(),
        "predicates": torch.cat([edge.predicate for edge in edges]).int(),
        "scores": torch.cat([edge.score for edge in edges]),
    }
    _write(path, arrays, about)


def _write(path: Path, arrays: Mapping[str, Any], about: Mapping[str, Any]) -> None:
    with buffered(path) as content, h5py.File(content, "w") as file:
        file.attrs["version"] = VERSION
        file.attrs["about"] = json.dumps(about)
        for name, array in arrays.items():
            file[name] = array.numpy() if isinstance(array, Tensor) else array


class Shard:
    """A file of regions or of edges.

    HDF5 is asked once where each array lies, and rows are then read as plain bytes, which is many
    times faster. No file stays open, so any number of shards can be kept, pickled and forked.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._hdf5() as file:
            check_version(path, int(file.attrs["version"]), VERSION)
            if any(_lies_elsewhere(file, name) for name in file):
                raise InputError(f"{path}: {_UNREADABLE}: it refers to another file")
            _check_heaps(path, file)
            self.about, self.names, self.recipe = _parse(file.attrs["about"])
            arrays = {name: array for name, array in file.items() if name not in _IDENTITY}
            self._offsets = {name: arrays[name][:] for name in arrays if name.endswith("offsets")}
            self._places = {
                name: (array.id.get_offset(), array.dtype, array.shape[1:])
                for name, array in arrays.items()
            }
            _check_layout(file, self._offsets)

    def strings(self, name: str) -> list[str]:
        with self._hdf5() as file:
            return list(file[name].asstr()[:])

    def ids(self) -> list[str | int]:
        with self._hdf5() as file:
            ids = file["ids"].asstr()[:]
            integer = file["integer_ids"][:] if "integer_ids" in file else [False] * len(ids)
            return [int(key) if flag else key for key, flag in zip(ids, integer, strict=True)]

    def graph(self, row: int, image_id: str | int, edges: "Shard | None" = None) -> HeteroData:
        """What ``make_graph`` and ``set_edges`` would build, at a fraction of their cost."""
        first_box, boxes = self._span("box_offsets", row)
        first_cell, cells = self._span("cell_offsets", row)
        wh, x, box_xyxy, label, score, cell_xyxy = self._read(
            sizes=(row, 1),
            features=(row + first_box + first_cell, 1 + boxes + cells),
            boxes=(first_box, boxes),
            labels=(first_box, boxes),
            scores=(first_box, boxes),
            cells=(first_cell, cells),
        )
        self._check(image_id, label, UNKNOWN, len(self.names.classes))
        scale = np.concatenate([wh, wh], axis=1)
        with np.errstate(all="ignore"):  # whoever uses a damaged row names it
            box, cell = (
                {"x": features, "xyxy": xyxy, "pos": (xyxy / scale) @ _POSITION}
                for features, xyxy in ((x[1 : 1 + boxes], box_xyxy), (x[1 + boxes :], cell_xyxy))
            )
        if "attributes" in self._places:
            [attributes] = self._read(attributes=(first_box, boxes))
            self._check(image_id, attributes, UNKNOWN, len(self.names.attributes))
            box["attributes"] = attributes.astype(np.int64)
        else:
            box["attributes"] = np.full((boxes, MAX_ATTRIBUTES), UNKNOWN, np.int64)
        if edges is None:
            pairs, predicate, certainty = np.empty((0, 2)), np.empty(0), np.empty(0, np.float32)
        else:
            span = edges._span("offsets", row)
            pairs, predicate, certainty = edges._read(pairs=span, predicates=span, scores=span)
            edges._check(image_id, pairs, 0, boxes)
            edges._check(image_id, predicate, 0, len(edges.names.predicates))
        parts: dict[Any, dict[str, np.ndarray]] = {
            "image": {"x": x[:1], "wh": wh},
            "box": box | {"label": label.astype(np.int64), "score": score},
            "cell": cell,
            EDGE: {
                "edge_index": pairs.T.astype(np.int64, order="C"),
                "predicate": predicate.astype(np.int64),
                "direction": np.full(len(predicate), Direction.FORWARD.value, np.int64),
                "score": certainty,
            },
        }
        names = replace(self.names, predicates=edges.names.predicates if edges else ())
        tensors = {
            kind: {name: torch.from_numpy(array) for name, array in arrays.items()}
            for kind, arrays in parts.items()
        }
        return assemble(image_id, names, self.recipe, tensors)

    def _check(self, image_id: str | int, numbers: np.ndarray, low: int, stop: int) -> None:
        if numbers.size and not low <= numbers.min() <= numbers.max() < stop:
            raise InputError(f"{self.path}: {_UNREADABLE}: the row of image {image_id} is damaged")

    def _span(self, offsets: str, row: int) -> tuple[int, int]:
        if row + 1 >= len(self._offsets[offsets]):
            raise InputError(f"{self.path}: {_UNREADABLE}: it has too few rows")
        start, stop = self._offsets[offsets][row : row + 2].tolist()
        return start, stop - start

    def _read(self, **spans: tuple[int, int]) -> Iterator[np.ndarray]:
        """Read each named array's ``(first row, number of rows)``."""
        with self.path.open("rb", buffering=0) as file:
            for name, (start, count) in spans.items():
                offset, dtype, shape = self._places[name]
                rows = np.empty((count, *shape), dtype)
                if rows.size and offset is None:  # another tool has chunked or compressed it
                    with self._hdf5() as packed:
                        rows = packed[name][start : start + count]
                elif rows.size:
                    file.seek(offset + start * rows.strides[0])
                    if file.readinto(rows.data) != rows.nbytes:
                        raise InputError(f"{self.path}: {_UNREADABLE}: it is cut short")
                yield rows

    @contextmanager
    def _hdf5(self) -> Iterator[h5py.File]:
        try:
            with h5py.File(self.path, "r", locking=False) as file:
                yield file
        except InputError:
            raise
        except _DAMAGE as error:
            raise InputError(f"{self.path}: {_UNREADABLE}: {error}") from error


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
    for name, shape in shapes.items():
        array = file[name]
        number = array.dtype.kind in "fiu" and array.dtype.isnative and array.dtype.itemsize <= 8
        beyond = (array.id.get_offset() or 0) + array.id.get_storage_size() > file.id.get_filesize()
        if array.shape != shape or not number or beyond:
            raise ValueError(f"its array `{name}` is damaged")


def _check_heaps(path: Path, file: h5py.File) -> None:
    """HDF5 keeps text in heaps, and never returns from reading one that has been zeroed."""
    with path.open("rb") as raw:
        starts = {found.start() for found in re.finditer(b"GCOL\1", raw.read(2**13))}  # `about`
        for array in (file[name] for name in ("ids", "hashes") if name in file):
            if array.dtype.kind == "O" and (offset := array.id.get_offset()):
                raw.seek(offset)
                starts |= {
                    start for [start] in struct.iter_unpack("<4xQ4x", raw.read(16 * len(array)))
                }
        for start in filter(None, starts):
            raw.seek(start)
            [size], place = struct.unpack("<8xQ", raw.read(16)), 0
            heap = raw.read(min(size, file.id.get_filesize()))[: size - 16]
            while place + 16 <= len(heap):
                number, length = struct.unpack_from("<H6xQ", heap, place)
                if not 0 < (step := 16 + -(-length // 8) * 8 if number else length) <= size:
                    raise ValueError("its text is damaged")
                place += step


def _lies_elsewhere(file: h5py.File, name: str) -> bool:
    """HDF5 lets an array be a link, or a view of any file on the reader's disk."""
    if not isinstance(file.get(name, getlink=True), h5py.HardLink):
        return True
    return bool(file[name].external or file[name].is_virtual)


@lru_cache(maxsize=16)
def _parse(text: str) -> tuple[dict[str, Any], Names, str]:
    """A store's shards say the same, so they share one copy of it."""
    about = json.loads(text)
    names = Names(*(tuple(about.get(key, ())) for key in ("classes", "predicates", "attributes")))
    return about, names, json.dumps(about.get("recipe", {}))
