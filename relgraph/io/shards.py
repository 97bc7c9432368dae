"""The HDF5 files of a region store. ``docs/features.md`` describes their layout."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.geometry import position_code
from relgraph.graph import EDGE, MAX_ATTRIBUTES, Direction, assemble, no_edges, with_edits_marked
from relgraph.io.arrays import ArrayFile, Spans, text_array, write_arrays
from relgraph.numbering import KINDS, UNKNOWN, Names, joined_names, renumbering
from relgraph.runs.migrate import stated_in_old_shard
from relgraph.runs.terms import edge_terms, joined_terms
from relgraph.snapshot import NO_SALIENCE

# The arrays that have a row for each box or for each edge, and the shape of a row.
_BOX_ARRAYS = {
    "boxes": (4,),
    "labels": (),
    "scores": (),
    "attributes": (MAX_ATTRIBUTES,),
    "stated": (),
}
_EDGE_ARRAYS = {"pairs": (2,), "predicates": (), "scores": (), "stated": (), "salience": ()}
_OPTIONAL = ("attributes", "stated", "image_features", "salience")
# The arrays whose numbers stand for names: the kind of name, and the lowest number.
_NUMBERED = {
    "labels": ("classes", UNKNOWN),
    "attributes": ("attributes", UNKNOWN),
    "predicates": ("predicates", 0),
}
_POSITION = position_code(torch.eye(4), torch.ones(2)).numpy()  # the code is a linear map


def write_regions(
    path: Path,
    graphs: Sequence[HeteroData],
    hashes: Sequence[str],
    recipe: Mapping[str, Any],
    weights: Sequence[str] = (),
) -> None:
    """Write the graphs' boxes, cells and features. ``hashes`` identify their photos."""
    graphs = list(map(with_edits_marked, graphs))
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
        "stated": torch.cat([graph["box"].stated for graph in graphs]),
    }
    if recipe.get("backbone"):  # once more, side by side, so that a search reads nothing else
        arrays["image_features"] = torch.cat([graph["image"].x for graph in graphs]).half()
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
    first, names = parts[0][1], joined_names(listed for _, listed in parts)
    joined = [
        numbers if listed == first else renumbering(listed, names)[numbers]
        for numbers, listed in parts
    ]
    return torch.cat(joined).int(), names


def write_edges(path: Path, graphs: Iterable[HeteroData], source: str | None = None) -> None:
    """Write the graphs' edges, holding on to nothing else. ``source`` identifies their file."""
    edges, about = [], dict[str, Any]({"source": source} if source else {})
    for graph in map(with_edits_marked, graphs):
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
    if ((salience := torch.cat([edge.salience for edge in edges])) >= 0).any():
        arrays["salience"] = salience
    spans = (_edge_spans(arrays["offsets"], row) for row in range(len(edges)))
    write_arrays(path, arrays, about, spans)


def _span(offsets: np.ndarray, row: int) -> tuple[int, int]:
    start = offsets.item(row)
    return start, offsets.item(row + 1) - start


def _region_spans(offsets: Mapping[str, np.ndarray], row: int) -> Spans:
    """Locate an image's rows. Its checksum covers them in this order."""
    boxes, cells = _span(offsets["box_offsets"], row), _span(offsets["cell_offsets"], row)
    features = row + boxes[0] + cells[0], 1 + boxes[1] + cells[1]
    of_image = dict.fromkeys(("sizes", "fingerprints"), (row, 1))
    return {**of_image, "features": features, **dict.fromkeys(_BOX_ARRAYS, boxes), "cells": cells}


def _edge_spans(offsets: np.ndarray, row: int) -> Spans:
    return dict.fromkeys(_EDGE_ARRAYS, _span(offsets, row))


class Shard(ArrayFile):
    """A file of regions or of edges. Its arrays are checked when the first of them is needed."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with self.reporting_damage():
            self.about, self.names, self.recipe = _parse(self.description)
        self._joint_names, self._renumberings = self.names, dict[str, np.ndarray]()

    def number_as(self, names: Names) -> None:
        """Give graphs these lists, which have all of this shard's names, in place of its own."""
        for kind in KINDS:
            listed, joint = getattr(self.names, kind), getattr(names, kind)
            if listed != joint[: len(listed)]:
                self._renumberings[kind] = renumbering(listed, joint).numpy()
        self._joint_names = names

    def ids(self) -> list[str | int]:
        ids = self.strings("ids")
        if "integer_ids" not in self.layouts or not (flags := self.array("integer_ids")).any():
            return list(ids)
        with self.reporting_damage():
            return [int(key) if flag else key for key, flag in zip(ids, flags, strict=True)]

    @cached_property
    def terms(self) -> list[str]:
        """The terms of the models that made these edges."""
        return edge_terms(self.about.get("terms"), self.names.predicates)

    @cached_property
    def region_offsets(self) -> dict[str, np.ndarray]:
        """Where each image's boxes and cells begin, under the names of those two arrays."""
        boxes = self._offsets("box_offsets", _BOX_ARRAYS)
        cells = self._offsets("cell_offsets", {"cells": (4,)})
        with self.reporting_damage():
            images, channels = self.layouts["ids"].shape[0], self.layouts["features"].shape[1]
            if not len(boxes) == len(cells) == images + 1:
                raise ValueError("its offsets are damaged")
            self._check_shapes(images, {"sizes": (2,), "image_features": (channels,)})
            self._check_shapes(images + boxes[-1] + cells[-1], {"features": (channels,)})
        return {"box_offsets": boxes, "cell_offsets": cells}

    @cached_property
    def edge_offsets(self) -> np.ndarray:
        """Where each image's edges begin."""
        return self._offsets("offsets", _EDGE_ARRAYS)

    def _offsets(self, name: str, arrays: Mapping[str, tuple[int, ...]]) -> np.ndarray:
        """Read offsets, and check that they fit the ``arrays`` that they divide among images."""
        offsets = self.array(name)
        with self.reporting_damage():
            if offsets.dtype.kind not in "iu" or offsets[0] or (offsets[1:] < offsets[:-1]).any():
                raise ValueError("its offsets are damaged")
            self._check_shapes(offsets[-1], arrays)
        return offsets

    def _check_shapes(self, rows: int, arrays: Mapping[str, tuple[int, ...]]) -> None:
        for name, row_shape in arrays.items():
            if name in self.layouts or name not in _OPTIONAL:
                dtype, shape = np.dtype(self.layouts[name].dtype), self.layouts[name].shape
                numeric = dtype.kind in "fiub" and dtype.isnative and dtype.itemsize <= 8
                if not numeric or tuple(shape) != (rows, *row_shape):
                    raise self.damaged_array(name)

    def column(self, name: str) -> np.ndarray:
        """Read all the labels, attributes or predicates, as this shard alone numbers them."""
        if not self._are_listed(name, numbers := self.array(name)):
            raise self.damaged_array(name)
        return numbers

    def _are_listed(self, name: str, numbers: np.ndarray) -> bool:
        kind, lowest = _NUMBERED[name]
        return _within(numbers, lowest, len(getattr(self.names, kind)))

    def image_features(self) -> np.ndarray:
        """Read the feature of each whole image: ``[images, channels]``."""
        boxes, cells = self.region_offsets.values()
        if self.has_checksums and "image_features" in self.layouts:
            return self.array("image_features")
        starts = np.arange(len(boxes)) + boxes + cells
        return self.scattered_rows("features", starts[:-1])

    def graphs(self, edges: "Shard | None" = None) -> Iterator[HeteroData]:
        """Yield the graph of every row, also of those that a newer shard replaces."""
        for row, image_id in enumerate(self.ids()):
            yield self.graph(row, image_id, edges)

    def graph(self, row: int, image_id: str | int, edges: "Shard | None" = None) -> HeteroData:
        """Build what ``make_graph`` and ``set_edges`` would, at a fraction of their cost.

        ``edges`` must have been numbered as this shard is.
        """
        rows = self._image(row, image_id, _region_spans(self.region_offsets, row))
        wh, x, boxes = rows["sizes"], rows["features"], len(rows["boxes"])
        with np.errstate(all="ignore"):  # whoever uses a row with NaN names it
            xyxy = np.concatenate([rows["boxes"], rows["cells"]])
            pos = (xyxy / np.concatenate([wh, wh], axis=1)) @ _POSITION
        if "attributes" not in rows:
            rows["attributes"] = np.full((boxes, MAX_ATTRIBUTES), UNKNOWN, np.int64)
        box = _tensors(x=x[1 : 1 + boxes], xyxy=rows["boxes"], pos=pos[:boxes])
        box |= _tensors(attributes=rows["attributes"], label=rows["labels"])
        box |= _tensors(score=rows["scores"], stated=rows["stated"])
        parts: dict[Any, dict[str, Tensor]] = {
            "image": _tensors(x=x[:1], wh=wh),
            "box": box,
            "cell": _tensors(x=x[1 + boxes :], xyxy=rows["cells"], pos=pos[boxes:]),
            EDGE: edges._edges(row, image_id, boxes) if edges else no_edges(),
        }
        fingerprint = rows["fingerprints"][0].decode() if "fingerprints" in rows else ""
        terms = "\n".join(edges.terms) if edges else ""
        return assemble(image_id, self._joint_names, self.recipe, parts, fingerprint, terms)

    def _edges(self, row: int, image_id: str | int, boxes: int) -> dict[str, Tensor]:
        if row + 1 >= len(self.edge_offsets):
            raise self.damaged("it has too few rows")
        rows = self._image(row, image_id, _edge_spans(self.edge_offsets, row))
        if not _within(rows["pairs"], 0, boxes):
            raise self.damaged(f"the row of image {image_id} is damaged")
        if "salience" not in rows:
            rows["salience"] = np.full(len(rows["pairs"]), NO_SALIENCE, np.float32)
        return _tensors(
            edge_index=rows["pairs"].T.astype(np.int64, order="C"),
            predicate=rows["predicates"],
            direction=np.full(len(rows["pairs"]), Direction.FORWARD.value, np.int64),
            score=rows["scores"],
            salience=rows["salience"],
            stated=rows["stated"],
        )

    def _image(self, row: int, image_id: str | int, spans: Spans) -> dict[str, np.ndarray]:
        """Read an image's rows, with names numbered as its graph is to have them."""
        rows = self.image_rows(row, image_id, spans)
        for name in rows.keys() & _NUMBERED.keys():
            if not self._are_listed(name, rows[name]):
                raise self.damaged(f"the row of image {image_id} is damaged")
            table = self._renumberings.get(_NUMBERED[name][0])
            rows[name] = rows[name].astype(np.int64) if table is None else table[rows[name]]
        if "stated" not in rows:
            rows["stated"] = stated_in_old_shard(self.path, self.about, rows["scores"])
        return rows


def _within(numbers: np.ndarray, low: int, stop: int) -> bool:
    return not numbers.size or bool(low <= numbers.min() <= numbers.max() < stop)


def _tensors(**arrays: np.ndarray) -> dict[str, Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


@lru_cache(maxsize=16)
def _parse(text: str) -> tuple[dict[str, Any], Names, str]:
    """Parse a shard's description. A store's shards say the same, so they share the result."""
    about = json.loads(text)
    names = Names(*(tuple(about.get(key, ())) for key in KINDS))
    return about, names, json.dumps(about.get("recipe", {}))


class EdgeColumns(NamedTuple):
    """All the edges of a shard. Boxes are numbered through the whole shard."""

    image: np.ndarray  # [edges]; its row in the shard
    pairs: np.ndarray  # [edges, 2]
    predicate: np.ndarray  # [edges]
    score: np.ndarray  # [edges]
    label: np.ndarray  # [boxes]

    @classmethod
    def read(cls, regions: Shard, edges: Shard) -> Self:
        first_box, first_edge = regions.region_offsets["box_offsets"], edges.edge_offsets
        if len(first_edge) != len(first_box):
            raise edges.damaged_array("offsets")
        image = np.repeat(np.arange(len(first_edge) - 1), np.diff(first_edge))
        pairs = edges.array("pairs")
        if ((pairs < 0) | (pairs >= np.diff(first_box)[image, None])).any():
            raise edges.damaged_array("pairs")
        columns = edges.column("predicates"), edges.array("scores"), regions.column("labels")
        return cls(image, pairs + first_box[image, None], *columns)
