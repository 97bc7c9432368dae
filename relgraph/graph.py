"""The scene graph: one ``HeteroData`` per image.

=====================  ===============================================================
``graph["box"]``       ``x`` [k, D], ``xyxy`` [k, 4], ``pos`` [k, 6], ``label``, ``score``,
                       ``stated``, ``attributes`` [k, 16], padded with -1
``graph["cell"]``      ``x`` [c, D], ``xyxy`` [c, 4], ``pos`` [c, 6]
``graph["image"]``     ``x`` [1, D], ``wh`` [1, 2]
``graph[EDGE]``        ``edge_index`` [2, E], ``predicate``, ``direction``, ``score``, ``stated``,
                       ``salience``
``graph.image_id``     the image's name or number
``graph.names``        what ``label``, ``attributes`` and ``predicate`` stand for
``graph.recipe``       how the boxes and features were made, as JSON
``graph.photo``        the photo's file, for computing features; empty if unknown
``graph.fingerprint``  what that photo looks like; empty if unknown
``graph.reviewed``     whether a person has gone through the graph
``graph.terms``        the licence terms of the models that made it, one a line
``graph.file``         the graph file that it was read from, if any
``graph.baseline``     its rows as they were made or read, by which edits are noticed
=====================  ===============================================================

``stated`` says that a person stated or accepted a row; the others are a model's guesses. Read it
through :func:`with_edits_marked`, which also notices what has been edited since.

A relation's ``salience`` is the chance that a person who describes the photo would mention it. It
is -1 unless its model tells that apart from ``score``, which is then the chance that it is true.

Every attribute is always there, if need be empty: when PyG batches graphs, it silently drops an
attribute that the first one lacks, and misplaces edges after one that lacks the edge type.
"""

import copy
import json
import logging
import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from functools import cache
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.storage import EdgeStorage, NodeStorage

from relgraph.errors import InputError
from relgraph.geometry import position_code
from relgraph.numbering import UNKNOWN, Names, require_same_numbering
from relgraph.recipe import Recipe
from relgraph.snapshot import NO_SALIENCE, Snapshot, UserKeys

log = logging.getLogger(__name__)

T = TypeVar("T")
EDGE = ("box", "to", "box")
"""The one edge type between boxes: ``graph[EDGE]`` holds a graph's relations."""
MAX_ATTRIBUTES = 16  # of one box. Graphs batch only if their tensors are equally wide


class Direction(IntEnum):
    """The direction types of eq. 3. A forward edge runs from subject to object."""

    FORWARD = 0
    BACKWARD = 1
    SELF = 2


class _OneNumbering:
    """Lets a PyG graph be batched only with graphs that number their names as it does."""

    stores: Any

    def __setattr__(self, key: str, value: Any) -> None:
        # PyG has no hook that sees a whole batch, but it sets this once the batch is collated.
        if key == "_num_graphs" and "names" in (about := self.stores[0]):
            ids = about.get("image_id", count())
            graphs = zip(
                ids.tolist() if isinstance(ids, Tensor) else ids, about.names, strict=False
            )
            require_same_numbering(graph for graph in graphs if isinstance(graph[1], Names))
        super().__setattr__(key, value)


class HomogeneousGraph(_OneNumbering, Data):
    """What a scene graph's ``to_homogeneous`` returns."""


class SceneGraph(_OneNumbering, HeteroData):
    """A ``HeteroData`` that prints what it shows, in a few lines, and batches only with
    graphs that number their names as it does.
    """

    def to_homogeneous(self, *args: Any, **kwargs: Any) -> Data:
        data = super().to_homogeneous(*args, **kwargs)
        object.__setattr__(data, "__class__", HomogeneousGraph)
        return data

    def __repr__(self) -> str:
        whole = {"image", "box", "cell"} <= set(self.node_types) and EDGE in self.edge_types
        if whole and not isinstance(self, Batch):
            with suppress(AttributeError, IndexError, ValueError):  # a user may have changed it
                return self._in_words()
        return super().__repr__()

    def _in_words(self) -> str:
        names, edges, x = box_names(self), self[EDGE], self["box"].x
        forward = edges.direction == Direction.FORWARD
        columns = (*edges.edge_index, edges.predicate, edges.score)
        rows = zip(*(column[forward].tolist() for column in columns), strict=True)
        relations = [
            f"{names[a]} {self.names.predicates[predicate]} {names[b]}"
            for a, b, predicate, _ in sorted(rows, key=lambda row: -row[-1])
        ]
        width, height = self["image"].wh[0].tolist()
        features = f"x {list(x.shape)} in {x.dtype}, and {len(self['cell'].x)} grid cells"
        lines = [
            f"SceneGraph {self.image_id!r}, {width:g} x {height:g}",
            f"boxes ({len(names)}): {', '.join(names)}",
            f"relations ({len(relations)}): {', '.join(relations)}",
            f"features: {features if x.size(1) else 'none'}",
        ]
        return "\n  ".join(textwrap.shorten(line, 96, placeholder=" ...") for line in lines)


def make_graph(
    image_id: str | int,
    size: tuple[float, float],
    xyxy: Tensor,
    label: Tensor,
    classes: tuple[str, ...],
    *,
    score: Tensor | None = None,
    stated: Tensor | bool | None = None,
    cells: Tensor | None = None,
    features: Tensor | None = None,
    recipe: Mapping[str, object] | None = None,
) -> HeteroData:
    """Build a graph that has no edges yet.

    ``features`` has a row for the whole image, then one for each box, then one for each cell.
    Unless ``stated`` says otherwise, boxes with a ``score`` are guesses and those without are not.
    """
    wh = torch.tensor(size, dtype=torch.float32)
    cells = torch.empty(0, 4) if cells is None else cells
    counts = [1, len(xyxy), len(cells)]
    features = torch.empty(sum(counts), 0) if features is None else features
    image_x, box_x, cell_x = features.split(counts)

    box = {"x": box_x, "xyxy": xyxy, "pos": position_code(xyxy, wh), "label": label}
    box |= _score_and_stated(label, score, stated)
    cell = {"x": cell_x, "xyxy": cells, "pos": position_code(cells, wh)}
    box["attributes"] = torch.full((len(xyxy), MAX_ATTRIBUTES), UNKNOWN)
    parts = {"image": {"x": image_x, "wh": wh[None]}, "box": box, "cell": cell, EDGE: no_edges()}
    return assemble(image_id, Names(classes), json.dumps(recipe or {}), parts)


def no_edges() -> dict[str, Tensor]:
    """Make the tensors of ``graph[EDGE]`` for a graph without relations."""
    none = torch.empty(0, dtype=torch.long)
    edges = {"edge_index": none.view(2, 0), "predicate": none, "direction": none}
    edges |= {"score": torch.empty(0), "salience": torch.empty(0)}
    return edges | {"stated": torch.empty(0, dtype=torch.bool)}


def _score_and_stated(
    rows: Tensor, score: Tensor | None, stated: Tensor | bool | None
) -> dict[str, Tensor]:
    stated = score is None if stated is None else stated
    if not isinstance(stated, Tensor):
        stated = torch.full_like(rows, stated, dtype=torch.bool)
    return {"score": torch.ones(len(rows)) if score is None else score, "stated": stated}


def assemble(
    image_id: str | int,
    names: Names,
    recipe: str,
    parts: Mapping[Any, dict[str, Tensor]],
    fingerprint: str = "",
    terms: str = "",
) -> HeteroData:
    """Put each node or edge type's tensors in a graph."""
    about: dict[str, Any] = {"image_id": image_id, "names": names, "recipe": recipe, "photo": ""}
    about |= {"fingerprint": fingerprint, "reviewed": False, "terms": terms, "file": ""}
    about["baseline"] = _snapshot(names, parts)
    return _restore(about, parts) if _can_restore() else _build(about, parts)


def _build(about: dict[str, Any], parts: Mapping[Any, dict[str, Tensor]]) -> HeteroData:
    graph = SceneGraph(**about)
    for kind, tensors in parts.items():
        graph[kind].update(tensors)
    return graph


def _restore(about: dict[str, Any], parts: Mapping[Any, dict[str, Tensor]]) -> HeteroData:
    """Fill PyG's private storages as pickle would; ``_build`` costs as much as reading the disk."""
    graph = SceneGraph()
    graph._global_store._mapping.update(about)
    for kind, tensors in parts.items():
        cls = EdgeStorage if kind == EDGE else NodeStorage
        storage = cls.__new__(cls)
        storage.__setstate__({"_mapping": tensors, "_key": kind, "_parent": graph})
        (graph._edge_store_dict if kind == EDGE else graph._node_store_dict)[kind] = storage
    return graph


@cache
def _can_restore() -> bool:
    """Whether this PyG's graphs still have just the fields that ``_restore`` fills."""

    def fields(graph: HeteroData) -> object:
        return HeteroData.__repr__(graph), [sorted(vars(part)) for part in (graph, *graph.stores)]

    sample: Any = {"image_id": 0}, {"box": {"x": torch.zeros(1)}, EDGE: {"score": torch.zeros(2)}}
    try:
        return fields(_restore(*sample)) == fields(_build(*sample))
    except (AttributeError, KeyError, TypeError):
        return False


def set_attributes(
    graph: HeteroData, words: Sequence[Sequence[str]], known: Sequence[str] = ()
) -> HeteroData:
    """Give each box its ``words``, in place. They are numbered as in ``known``, then as met."""
    names = tuple(dict.fromkeys([*known, *(word for of_box in words for word in of_box)]))
    numbers = {name: number for number, name in enumerate(names)}
    table = torch.full((len(words), MAX_ATTRIBUTES), UNKNOWN)
    for box, of_box in enumerate(words):
        row = [numbers[word] for word in dict.fromkeys(of_box)]
        if len(row) > MAX_ATTRIBUTES:
            raise InputError(f"box {box} has {len(row)} attributes; the limit is {MAX_ATTRIBUTES}")
        table[box, : len(row)] = torch.tensor(row, dtype=torch.long)
    mark_edits(graph)["box"].attributes = table
    graph.names = replace(graph.names, attributes=names)
    return take_snapshot(graph, user_keys=graph.baseline.keys)


def is_finite_graph(graph: HeteroData) -> bool:
    """Whether a graph is free of NaN and infinity, which in a batch could reach other images."""
    stores = (graph[kind] for kind in ("image", "box", "cell", EDGE))
    parts = (store.get(key) for store in stores for key in ("x", "xyxy", "pos", "score", "wh"))
    return all(is_finite(part) for part in parts if part is not None)


def is_finite(values: Tensor) -> bool:
    if values.dtype == torch.half and values.is_cpu:  # by the exponent: five times as fast
        return (values.numpy(force=True).view("u2") & 0x7C00).max(initial=0) < 0x7C00
    return math.isfinite(values.detach().sum(dtype=torch.float32))


def require_finite(graph: HeteroData) -> HeteroData:
    if not is_finite_graph(graph):
        raise InputError(
            f"image {graph.image_id}: its features or boxes hold NaN or infinity; "
            "extract or import it again, into a new store"
        )
    return graph


def skip_non_finite(
    items: Iterable[T], graph_of: Callable[[T], HeteroData] | None = None
) -> Iterator[T]:
    """Leave out, with a warning, what :func:`require_finite` refuses."""
    for item in items:
        graph = graph_of(item) if graph_of else item
        try:
            require_finite(graph)
        except InputError as error:
            log.warning("skipping %s", error)
        else:
            yield item


def box_names(graph: HeteroData) -> list[str]:
    return [graph.names.of_class(label) for label in graph["box"].label.tolist()]


def used_predicates(graph: HeteroData) -> set[str]:
    return {graph.names.predicates[n] for n in graph[EDGE].predicate.tolist() if n != UNKNOWN}


def without_features(graph: HeteroData) -> HeteroData:
    """Drop the features and the grid, in place. Boxes can then be edited without going stale."""
    for kind in ("image", "box", "cell"):
        graph[kind].x = torch.empty(len(graph[kind].x), 0)
    graph["cell"].update({key: value[:0] for key, value in graph["cell"].items()})
    graph.recipe = Recipe(graph.recipe).without_features().text
    return graph


def moved_boxes(graph: HeteroData) -> Tensor:
    """Tell which boxes have a changed ``xyxy``: ``pos``, like ``x``, is still the old place's.

    Rounding to whole pixels is no move.
    """
    boxes = graph["box"]
    wh = graph["image"].wh[0]
    place = position_code(boxes.xyxy, wh)
    if place.shape != boxes.pos.shape:
        return place.new_ones(len(place), dtype=torch.bool)
    pixel = (1 / wh).clamp(max=0.02)[[1, 1, 0, 0]]
    return ((place - boxes.pos)[:, :4].abs() > pixel).any(-1)


def stale_boxes(graph: HeteroData) -> Tensor:
    """Tell which boxes' features may be those of another place."""
    return moved_boxes(graph) | Recipe(graph.recipe).stale


def has_features(graph: HeteroData) -> bool:
    return bool(graph["image"].x.numel()) and len(graph["box"].x) == len(graph["box"].xyxy)


def attribute_words(graph: HeteroData) -> list[list[str]]:
    """List each box's attributes by name. A graph that a user put together may have no table."""
    boxes = graph["box"]
    rows = boxes.attributes.tolist() if "attributes" in boxes else [[]] * len(boxes.label)
    return [[graph.names.attributes[n] for n in row if n != UNKNOWN] for row in rows]


def set_edges(
    graph: HeteroData,
    edge_index: Tensor,
    predicate: Tensor,
    predicates: tuple[str, ...],
    score: Tensor | None = None,
    stated: Tensor | bool | None = None,
    salience: Tensor | None = None,
) -> HeteroData:
    """Replace the graph's edges, in place, with forward edges from subject to object.

    Unless ``stated`` says otherwise, edges with a ``score`` are guesses and those without are not.
    Nobody has reviewed the result.
    """
    edges = mark_edits(graph)[EDGE]
    edges.edge_index = edge_index
    edges.predicate = predicate
    edges.direction = torch.full_like(predicate, Direction.FORWARD)
    edges.update(_score_and_stated(predicate, score, stated))
    edges.salience = _no_salience(edges.score) if salience is None else salience
    graph.names, graph.reviewed = replace(graph.names, predicates=predicates), False
    return take_snapshot(graph, graph.baseline.keys._replace(relations={}))


def _no_salience(score: Tensor) -> Tensor:
    return torch.full_like(score, NO_SALIENCE, dtype=torch.float32)


def edge_salience(graph: HeteroData) -> Tensor:
    """Return each edge's salience, or -1 for all if edges were added or removed without theirs."""
    edges = graph[EDGE]
    in_step = "salience" in edges and len(edges.salience) == len(edges.score)
    return edges.salience if in_step else _no_salience(edges.score)


def _snapshot(names: Names, parts: Any) -> Snapshot:
    return Snapshot.of(names, parts["box"], parts[EDGE], parts["image"]["wh"])


def is_whole(graph: HeteroData) -> bool:
    """Whether this is a single graph, with all the attributes that a snapshot needs."""
    parts = dict([*graph.node_items(), *graph.edge_items()])
    needed = {"image": ["wh"], "box": ["xyxy", "label", "score"], EDGE: ["edge_index", "predicate"]}
    present = all(key in parts.get(kind, ()) for kind, keys in needed.items() for key in keys)
    return present and "names" in graph and not isinstance(graph, Batch)


def take_snapshot(graph: HeteroData, user_keys: UserKeys | None = None) -> HeteroData:
    """Record the graph's rows as unedited. Code that changes a model's guesses calls this."""
    graph.baseline = replace(_snapshot(graph.names, graph), keys=user_keys or UserKeys())
    return graph


def mark_edits(graph: HeteroData) -> HeteroData:
    """Record, in place, that the rows which have been edited or added are stated."""
    now, before = _snapshot(graph.names, graph), getattr(graph, "baseline", None)
    if now == before:
        return graph
    parts = graph["box"], graph[EDGE]
    if before is None:  # put together by hand, so it is read as a hand-written file is
        for part in parts:
            part.stated = part.get("stated", part.score == 1)
        graph[EDGE].salience = edge_salience(graph)
        return take_snapshot(graph)
    *flags, salience, keys = now.since(before)
    graph[EDGE].salience = torch.tensor(salience, device=graph[EDGE].score.device)
    for part, stated in zip(parts, flags, strict=True):
        part.stated = torch.tensor(stated, dtype=torch.bool, device=part.score.device)
    return take_snapshot(graph, keys)


def with_edits_marked(graph: HeteroData) -> HeteroData:
    """Return a copy of one graph, in which edited and added rows are ``stated``."""
    return mark_edits(copy.copy(graph))
