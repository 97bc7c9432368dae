"""The part of a scene graph that is worth showing."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.io.export import graph_to_dict, printable

TOP = 6
MAX_SHOWN = 100  # of relations, and of boxes that are in none
SIZE_POWER = 0.2
MIN_OBJECTS = 4  # with fewer in the relations, the weightiest other boxes are shown too


class Triplet(NamedTuple):
    subject: int
    predicate: str
    object: int
    score: float


@dataclass
class Summary:
    names: list[str]
    """Objects of one class are numbered from left to right: "person 1", "person 2"."""
    boxes: list[list[float]]
    triplets: list[Triplet]
    complete: bool

    def lines(self) -> list[str]:
        lines = [
            f"{t.score:.2f}  {self.names[t.subject]} -- {t.predicate} -> {self.names[t.object]}"
            for t in self.triplets
        ]
        return lines or [f"no relations; objects: {', '.join(self.names) or 'none'}"]


def summarise(graph: HeteroData, top: int | None) -> Summary:
    """Keep the ``top`` strongest relations, at most one for any two boxes.

    Strength is a relation's score times its boxes' weights, which grow with their score and size.
    Each repeat of the same classes and predicate halves it, so a crowd does not push out the rest.
    With ``top=None``, keep every relation and box, up to ``MAX_SHOWN``.
    """
    if top is not None and top < 0:
        raise InputError(f"top must be 0 or more, not {top}")
    content = graph_to_dict(graph)
    boxes, candidates = content["boxes"], [Triplet(**relation) for relation in content["relations"]]
    areas = graph["box"].pos[:, 4:].prod(-1)
    weights = (graph["box"].score * areas**SIZE_POWER).tolist()
    repeats: Counter[tuple[str, ...]] = Counter()

    def words(t: Triplet) -> tuple[str, ...]:
        return boxes[t.subject]["label"], t.predicate, boxes[t.object]["label"]

    def strength(t: Triplet) -> float:
        return t.score * weights[t.subject] * weights[t.object] / 2 ** repeats[words(t)]

    chosen: list[Triplet] = candidates[:MAX_SHOWN] if top is None else []
    while candidates and len(chosen) < min(top or 0, MAX_SHOWN):
        chosen.append(best := max(candidates, key=strength))
        repeats[words(best)] += 1
        candidates = [t for t in candidates if {t.subject, t.object} != {best.subject, best.object}]

    chosen.sort(key=lambda t: -t.score)
    shown = {end for t in chosen for end in (t.subject, t.object)}
    others = sorted(set(range(len(boxes))) - shown, key=lambda box: -weights[box])
    order = [*shown, *others[: MAX_SHOWN if top is None else max(MIN_OBJECTS - len(shown), 0)]]
    order.sort(key=lambda box: sum(boxes[box]["xyxy"][::2]))
    labels = [printable(boxes[box]["label"]) for box in order]
    return Summary(
        [
            f"{label} {labels[: i + 1].count(label)}" if labels.count(label) > 1 else label
            for i, label in enumerate(labels)
        ],
        [boxes[box]["xyxy"] for box in order],
        [
            Triplet(order.index(t.subject), printable(t.predicate), order.index(t.object), t.score)
            for t in chosen
        ],
        len(chosen) == len(content["relations"]) and len(order) == len(boxes),
    )
