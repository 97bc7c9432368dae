"""Noticing edits: a graph remembers the rows that it was made with, and compares its rows to them.

Rows are matched by their content, so deleting or reordering some is no edit of the others.
"""

import hashlib
import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from relgraph.numbering import UNKNOWN, Names

SCALE = 10_000  # a box's sides are remembered in these parts of the image's width and height
NO_SALIENCE = -1.0
MAX_ROUNDING = 0.02  # of the image; a shift by more is a move, even if it is less than a pixel


class BoxRow(NamedTuple):
    place: tuple[int, ...]
    words: str
    """A hash of its label and attributes."""
    score: str


class RelationRow(NamedTuple):
    subject: int
    object: int
    predicate: str
    """A hash, which an editor's search and replace leaves alone."""


class Match(NamedTuple):
    row: int | None
    """The earlier row that this one was; ``None`` if it has been added."""
    edited: bool


@dataclass(frozen=True)
class Rows:
    """What is needed to know boxes and relations again. A graph file keeps it as ``written``."""

    boxes: list[BoxRow]
    relations: list[RelationRow]

    def to_json(self) -> dict[str, str]:
        boxes = ((*box.place, box.words, box.score) for box in self.boxes)
        tables = {"boxes": boxes, "relations": self.relations}
        return {k: " ".join(",".join(map(str, row)) for row in rows) for k, rows in tables.items()}

    @classmethod
    def from_json(cls, content: Mapping[str, str]) -> Self:
        boxes, relations = (
            [row.split(",") for row in content[kind].split()] for kind in ("boxes", "relations")
        )
        return cls(
            [BoxRow(tuple(map(int, (a, b, c, d))), *rest) for a, b, c, d, *rest in boxes],
            [RelationRow(int(a), int(b), predicate) for a, b, predicate in relations],
        )

    def compare(self, earlier: "Rows", size: Sequence[float]) -> tuple[list[Match], list[Match]]:
        """Match each box and each relation to an earlier one. Rounding to pixels is no edit."""
        slack = 1 + SCALE * np.minimum(1 / np.tile(size, 2), MAX_ROUNDING)
        places = np.array([box.place for box in earlier.boxes], float).reshape(-1, 4)
        spots = [(abs(places - box.place) <= slack).all(-1) for box in self.boxes]

        def same_spot(now: int, then: int) -> bool:
            return bool(spots[now][then])

        scores = Counter(box.score for box in earlier.boxes)
        boxes = _Matcher(self.boxes, earlier.boxes)
        boxes.pair(lambda box: box, edited=False)
        boxes.pair(lambda box: (box.words, box.score), same_spot, edited=False)
        boxes.pair(lambda box: box.words, same_spot, edited=False)
        boxes.pair(lambda box: None, same_spot)  # renamed
        boxes.pair(lambda box: (box.words, box.score))  # moved
        boxes.pair(lambda box: box.score, lambda now, _: scores[self.boxes[now].score] == 1)  # both

        was = {now: match.row for now, match in enumerate(boxes.matches) if match.row is not None}
        renumbered = [
            RelationRow(was.get(a, -1), was.get(b, -1), predicate)
            for a, b, predicate in self.relations
        ]
        relations = _Matcher(renumbered, earlier.relations)
        relations.pair(lambda relation: relation, edited=False)
        relations.pair(lambda relation: relation[:2])
        relations.pair(lambda relation: frozenset(relation[:2]))
        return boxes.matches, relations.matches


class _Matcher:
    """Pairs rows with earlier ones, one to one, by one key after another."""

    def __init__(self, rows: Sequence[Any], earlier: Sequence[Any]) -> None:
        self.rows, self.free = rows, dict(enumerate(earlier))
        self.matches = [Match(None, edited=True)] * len(rows)

    def pair(
        self,
        key: Callable[[Any], Hashable],
        allowed: Callable[[int, int], bool] = lambda now, then: True,
        edited: bool = True,
    ) -> None:
        waiting = defaultdict[Hashable, deque[int]](deque)
        for then, row in self.free.items():
            waiting[key(row)].append(then)
        for now, row in enumerate(self.rows):
            if self.matches[now].row is None:
                candidates = waiting[key(row)]
                found = next((then for then in candidates if allowed(now, then)), None)
                if found is not None:
                    candidates.remove(found)
                    del self.free[found]
                    self.matches[now] = Match(found, edited)


class UserKeys(NamedTuple):
    """The keys of a graph file that are not relgraph's: at its top, and in its rows by number."""

    top: Mapping[str, Any] = {}
    boxes: Mapping[int, Mapping[str, Any]] = {}
    relations: Mapping[int, Mapping[str, Any]] = {}

    def following(self, boxes: Sequence[Match], relations: Sequence[Match]) -> "UserKeys":
        """Return the same keys, by the numbers that their rows have now."""

        def moved(keys: Mapping[Any, Any], matches: Sequence[Match]) -> dict[int, Any]:
            return {now: keys[row] for now, (row, _) in enumerate(matches) if row in keys}

        return UserKeys(self.top, moved(self.boxes, boxes), moved(self.relations, relations))


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """A copy of a graph's boxes and edges. It holds arrays: a batch has one for each graph, and
    each tensor that leaves a loader's worker would take a file descriptor.
    """

    names: Names
    arrays: Mapping[str, np.ndarray]
    keys: UserKeys = field(default_factory=UserKeys)

    @classmethod
    def of(cls, names: Names, boxes: Any, edges: Any, wh: Tensor) -> Self:
        tensors = {"wh": wh, "edge_index": edges["edge_index"], "predicate": edges["predicate"]}
        tensors |= {k: boxes[k] for k in ("xyxy", "label", "score", "attributes") if k in boxes}
        if "salience" in edges:
            tensors["salience"] = edges["salience"]
        for key, rows in (("box_stated", boxes), ("edge_stated", edges)):
            if "stated" in rows:
                tensors[key] = rows["stated"]
        return cls(names, {key: _array(tensor) for key, tensor in tensors.items()})

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Snapshot)
            and self.names == other.names
            and self.arrays.keys() == other.arrays.keys()
            and all(np.array_equal(other.arrays[key], array) for key, array in self.arrays.items())
        )

    def __repr__(self) -> str:
        return "Snapshot()"

    def rows(self) -> Rows:
        arrays, names = self.arrays, self.names
        shares = np.nan_to_num(arrays["xyxy"].reshape(-1, 4) / np.tile(arrays["wh"][0], 2))
        places = np.rint(SCALE * shares.astype(float)).tolist()
        labels, scores = arrays["label"].tolist(), arrays["score"].tolist()
        attributes = arrays["attributes"].tolist() if "attributes" in arrays else []
        boxes = []
        for box, (place, label, score) in enumerate(zip(places, labels, scores, strict=False)):
            numbers = attributes[box] if box < len(attributes) else ()
            words = sorted(_name(names.attributes, n) for n in numbers if n != UNKNOWN)
            hashed = _hash(_name(names.classes, label), *words)
            boxes.append(BoxRow(tuple(map(int, place)), hashed, f"{score:.4g}"))
        predicates = arrays["predicate"].tolist()
        hashes = {number: _hash(_name(names.predicates, number)) for number in set(predicates)}
        edges = zip(*arrays["edge_index"].tolist(), predicates, strict=False)
        return Rows(boxes, [RelationRow(a, b, hashes[number]) for a, b, number in edges])

    def since(self, earlier: "Snapshot") -> tuple[list[bool], list[bool], list[float], UserKeys]:
        """Return which boxes and edges are now stated, the edges' salience, and the user's keys."""
        boxes, edges = self.rows().compare(earlier.rows(), self.arrays["wh"][0])

        def following(key: str, matches: Sequence[Match], default: object) -> list[Any]:
            """Return a column, which code that adds or removes rows may have left out of step."""
            now, then = (list(part.arrays.get(key, ())) for part in (self, earlier))
            if len(now) == len(matches) and now != then:
                return now
            return [default if row is None or not then else then[row] for row, _ in matches]

        def stated(key: str, matches: Sequence[Match]) -> list[bool]:
            flags = zip(matches, following(key, matches, True), strict=True)
            return [match.edited or bool(flag) for match, flag in flags]

        return (
            stated("box_stated", boxes),
            stated("edge_stated", edges),
            list(map(float, following("salience", edges, NO_SALIENCE))),
            earlier.keys.following(boxes, edges),
        )


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True).copy()


def _name(names: Sequence[str], number: int) -> str:
    return names[number] if 0 <= number < len(names) else "unknown"


def _hash(*words: str) -> str:
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:6]
