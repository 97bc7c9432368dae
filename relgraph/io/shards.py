"""The HDF5 files of a region store. ``docs/formats.md`` describes their layout."""

import json
import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.graph import EDGE, make_graph, set_edges
from relgraph.io.files import atomic, check_version

VERSION = 1


def write_regions(
    path: Path, graphs: Sequence[HeteroData], hashes: Sequence[str], recipe: Mapping[str, Any]
) -> None:
    arrays = {
        "ids": np.array([graph.image_id for graph in graphs], dtype=h5py.string_dtype()),
        "hashes": np.array(hashes, dtype=h5py.string_dtype()),
        "sizes": torch.cat([graph["image"].wh for graph in graphs]),
        "features": torch.cat(
            [graph[kind].x for graph in graphs for kind in ("image", "box", "cell")]
        ).half(),
        "box_offsets": np.cumsum([0] + [graph["box"].num_nodes for graph in graphs]),
        "boxes": torch.cat([graph["box"].xyxy for graph in graphs]),
        "labels": torch.cat([graph["box"].label for graph in graphs]).int(),
        "scores": torch.cat([graph["box"].score for graph in graphs]),
        "cell_offsets": np.cumsum([0] + [graph["cell"].num_nodes for graph in graphs]),
        "cells": torch.cat([graph["cell"].xyxy for graph in graphs]),
    }
    _write(path, arrays, {"recipe": recipe, "classes": graphs[0].names.classes})


def write_edges(path: Path, graphs: Sequence[HeteroData]) -> None:
    edges = [graph[EDGE] for graph in graphs]
    arrays = {
        "offsets": np.cumsum([0] + [edge.num_edges for edge in edges]),
        "pairs": torch.cat([edge.edge_index.t() for edge in edges]).int(),
        "predicates": torch.cat([edge.predicate for edge in edges]).int(),
        "scores": torch.cat([edge.score for edge in edges]),
    }
    _write(path, arrays, {"predicates": graphs[0].names.predicates})


def _write(path: Path, arrays: Mapping[str, Any], about: Mapping[str, Any]) -> None:
    with atomic(path) as temporary, h5py.File(temporary, "w") as file:
        file.attrs["version"] = VERSION
        file.attrs["about"] = json.dumps(about)
        for name, array in arrays.items():
            file[name] = array.numpy() if isinstance(array, Tensor) else array


class Shard:
    """An open file of regions or of edges."""

    def __init__(self, path: Path) -> None:
        try:
            self.file = h5py.File(path, "r", locking=False)
            check_version(path, int(self.file.attrs["version"]), VERSION)
            self.about = json.loads(self.file.attrs["about"])
        except (OSError, KeyError) as error:
            raise InputError(f"{path}: not a readable part of a region store: {error}") from error
        self.arrays = dict(self.file)  # looking a data set up by name costs more than reading a row

    def strings(self, name: str) -> list[str]:
        return list(self.arrays[name].asstr()[:])

    def read_regions(self, row: int) -> HeteroData:
        boxes, cells = self._span("box_offsets", row), self._span("cell_offsets", row)
        features = slice(row + boxes.start + cells.start, row + 1 + boxes.stop + cells.stop)
        return make_graph(
            self.arrays["ids"][row].decode(),
            tuple(self.arrays["sizes"][row].tolist()),
            self._read("boxes", boxes),
            self._read("labels", boxes).long(),
            tuple(self.about["classes"]),
            score=self._read("scores", boxes),
            cells=self._read("cells", cells),
            features=self._read("features", features),
            recipe=self.about["recipe"],
        )

    def read_edges(self, row: int, graph: HeteroData) -> HeteroData:
        edges = self._span("offsets", row)
        return set_edges(
            graph,
            self._read("pairs", edges).long().t().contiguous(),
            self._read("predicates", edges).long(),
            tuple(self.about["predicates"]),
            self._read("scores", edges),
        )

    def _span(self, offsets: str, row: int) -> slice:
        return slice(*self.arrays[offsets][row : row + 2].tolist())

    def _read(self, name: str, rows: slice) -> Tensor:
        return torch.from_numpy(self.arrays[name][rows])


@lru_cache(maxsize=200)  # below the smallest common limit on open files, 256
def open_shard(path: Path) -> Shard:
    """Open a shard once per process. A shard never changes, and its name is never used again."""
    return Shard(path)


if hasattr(os, "register_at_fork"):  # HDF5 handles do not survive a fork
    os.register_at_fork(after_in_child=open_shard.cache_clear)
