"""Choosing the part of a scene graph that is worth showing, in pictures, lists and captions."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch_geometric.data import HeteroData

from relgraph.errors import InputError, printable
from relgraph.graph import EDGE, with_edits_marked
from relgraph.graph_rows import graph_to_dict
from relgraph.recipe import Recipe

TOP = 6  # relations, unless the user asks for another number
MAX_SHOWN = 100  # of relations, and of boxes that are in none


@dataclass(frozen=True)
class Thresholds:
    """What is shown, and what is cut. Areas are shares of the photo."""

    min_worth: float = 0.7  # a relation's salience times the odds that it is true
    min_score: float = 0.12  # of a relation without a salience, and of a box that is in none
    min_taught_score: float = 0.4  # from which a box or relation that was taught is likely
    min_boxes: int = 4  # with fewer in the relations, the weightiest others are added
    min_large_area: float = 0.04  # a large box is shown if it is surer than one that is
    area_power: float = 0.2  # a box weighs its score times this power of its area


THRESHOLDS = Thresholds()


class Relation(NamedTuple):
    subject: int
    predicate: str
    object: int
    score: float
    stated: bool = False
    salience: float | None = None

    @property
    def certainty(self) -> float:
        """The score, or 1 if stated: an edited relation keeps that of the guess it replaced."""
        return 1 if self.stated else self.score


@dataclass
class Summary:
    """The boxes and relations to show. ``triplets`` number the boxes as the lists here do."""

    names: list[str]
    """Objects of one class are numbered from left to right: "person 1", "person 2"."""
    attributes: list[list[str]]
    boxes: list[list[float]]
    triplets: list[Relation]
    complete: bool
    numbers: list[int]
    """Each object's box in the graph."""

    def lines(self) -> list[str]:
        """A line for each triplet, then one for the objects that are in none."""
        names = [
            f"{name} ({', '.join(words)})" if words else name
            for name, words in zip(self.names, self.attributes, strict=True)
        ]
        if not self.triplets:
            return [f"no relations; objects: {', '.join(names) or 'none'}"]
        lines = [
            f"{t.certainty:.2f}  {names[t.subject]} -- {t.predicate} -> {names[t.object]}"
            for t in self.triplets
        ]
        related = {end for t in self.triplets for end in (t.subject, t.object)}
        others = [name for box, name in enumerate(names) if box not in related]
        return [*lines, f"also: {', '.join(others)}"] if others else lines


class _Box(NamedTuple):
    label: str
    attributes: list[str]
    xyxy: list[float]
    certainty: float
    area: float
    taught: bool
    """Whether it has a name that the model was taught. Each such thing is worth showing."""

    @property
    def weight(self) -> float:
        return self.certainty * self.area**THRESHOLDS.area_power


def _is_taught(relation: Relation) -> bool:
    """Whether a taught model's user would mark this relation wherever it is true."""
    return relation.salience == 1


def _is_likely_taught(relation: Relation) -> bool:
    return _is_taught(relation) and relation.score >= THRESHOLDS.min_taught_score


def _read(graph: HeteroData, min_score: float | None) -> tuple[list[_Box], list[Relation]]:
    if min_score is not None and not 0 <= min_score <= 1:
        raise InputError(f"the lowest score must be from 0 to 1, not {min_score}")
    content, boxes, taught = graph_to_dict(graph), [], Recipe(graph.recipe).taught
    for row, area in zip(content["boxes"], graph["box"].pos[:, 4:].prod(-1).tolist(), strict=True):
        certainty = 1 if row["stated"] else row["score"]
        name, words = row["label"], row.get("attributes", [])
        boxes.append(_Box(name, words, row["xyxy"], certainty, area, name in taught))
    relations = (Relation(**row) for row in content["relations"])
    return boxes, [r for r in relations if r.stated or not min_score or r.score >= min_score]


def all_relations(graph: HeteroData, min_score: float | None = None) -> list[Relation]:
    """List the relations by falling score, without the guesses under ``min_score``."""
    return _read(graph, min_score)[1]


def is_vetted(graph: HeteroData) -> bool:
    """Whether a person has been through the graph, and has stated what they found true of it."""
    reviewed = bool(getattr(graph, "reviewed", False))
    return reviewed and bool(
        (graph := with_edits_marked(graph))["box"].stated.any() or graph[EDGE].stated.any()
    )


def choose_relations(
    graph: HeteroData, top: int | None = TOP, min_score: float | None = None
) -> list[Relation]:
    """Return up to ``top`` relations that are likely and worth saying, in the order to say them.

    What is stated comes first, whatever its score. A guess must score ``min_score`` or, without
    that, pass ``THRESHOLDS``: the less salient it is, the surer it must be. Guesses go by their
    salience, and those of the photo's main subject lead. One without a salience goes by its score,
    times its boxes' weights.

    Two boxes get one relation, and no triplet is kept twice in the same words. Each repeat of a
    predicate halves its rank, so that neither a crowd nor its clothes push out the rest. A small
    object has one subject, as a hat has one wearer, and a thing is on its nearest support alone.
    Only the first of those rules holds for taught relations, which go by their scores.
    A reviewed graph gives no guesses: one that was deleted must not make room for a weaker one.

    With ``top=None``, only ``min_score`` and ``MAX_SHOWN`` leave any out, and the surest is first.
    """
    return _choose_relations(*_read(graph, min_score), is_vetted(graph), top, min_score)


def exported_relations(
    graph: HeteroData, top: int | None, min_score: float | None
) -> list[Relation]:
    """Return :func:`choose_relations`' relations; with ``top=None``, more than a picture holds."""
    if top is None:
        return _surest_first(all_relations(graph, min_score))
    return choose_relations(graph, top, min_score)


def _surest_first(relations: list[Relation]) -> list[Relation]:
    return sorted(relations, key=lambda r: (not r.stated, -r.certainty))


def weak_taught(graph: HeteroData) -> tuple[set[int], set[tuple[int, int]]]:
    """Find the taught boxes, and the pairs with a taught relation, that are probably not there.

    A graph keeps them for those who want recall. No draft has them, and no caption follows them.
    """
    if not Recipe(graph.recipe).taught:
        return set(), set()
    boxes, relations = _read(graph, None)
    taught = [r for r in relations if _is_taught(r) and not r.stated]
    firm = (r for r in relations if r.stated or _is_likely_taught(r))
    needed, least = (
        {end for r in firm for end in (r.subject, r.object)},
        THRESHOLDS.min_taught_score,
    )
    weak = {number for number, box in enumerate(boxes) if box.taught and box.certainty < least}
    return weak - needed, {(r.subject, r.object) for r in taught if r.score < least}


def drafted_relations(graph: HeteroData) -> list[Relation]:
    """Return what a person is asked to review: those chosen, and all likely taught ones."""
    taught = filter(_is_likely_taught, all_relations(graph))
    return list(dict.fromkeys([*choose_relations(graph), *taught]))


def _choose_relations(
    boxes: list[_Box], every: list[Relation], vetted: bool, top: int | None, min_score: float | None
) -> list[Relation]:
    if top is not None and top < 0:
        raise InputError(f"top must be 0 or more, not {top}")
    if top is None:
        return _surest_first(every)[:MAX_SHOWN]

    def is_worth_showing(r: Relation) -> bool:
        if r.salience is None:
            return r.score >= THRESHOLDS.min_score
        if _is_taught(r):
            return _is_likely_taught(r)
        return r.salience * r.score >= THRESHOLDS.min_worth * (1 - r.score)

    def passes(r: Relation) -> bool:
        return r.stated or (not vetted and (min_score is not None or is_worth_showing(r)))

    candidates = _on_nearest_supports(list(filter(passes, every)), boxes)
    return _most_salient(candidates, boxes, min(top, MAX_SHOWN))


def _on_nearest_supports(relations: list[Relation], boxes: list[_Box]) -> list[Relation]:
    """Leave out "broccoli on table" where the broccoli is on a pizza that lies within the table."""
    supports = defaultdict[tuple[int, str], list[int]](list)
    for r in relations:
        if r.predicate.rpartition(" ")[2] == "on":
            supports[r.subject, r.predicate].append(r.object)

    def between(nearer: _Box, support: _Box) -> bool:
        x1, y1, x2, y2 = support.xyxy
        x, y = (sum(nearer.xyxy[axis::2]) / 2 for axis in (0, 1))
        return nearer.area < support.area and x1 <= x <= x2 and y1 <= y <= y2

    def is_nearest(r: Relation) -> bool:
        return not any(between(boxes[o], boxes[r.object]) for o in supports[r.subject, r.predicate])

    return [r for r in relations if r.stated or _is_taught(r) or is_nearest(r)]


def _most_salient(candidates: list[Relation], boxes: list[_Box], top: int) -> list[Relation]:
    def salience(r: Relation) -> float:
        if r.stated or r.salience is None:
            return r.certainty * boxes[r.subject].weight * boxes[r.object].weight
        return r.score if _is_taught(r) else r.salience

    def claims(r: Relation) -> set[object]:
        """List what no other relation may have once this one is kept."""
        subject, obj = boxes[r.subject], boxes[r.object]
        if _is_taught(r):
            return {frozenset((r.subject, r.object))}
        owned = [("object", r.object)] if obj.area < subject.area and not r.stated else []
        return {frozenset((r.subject, r.object)), (subject.label, r.predicate, obj.label), *owned}

    def rank(r: Relation) -> tuple[bool, bool, float]:
        repeats = sum(other.predicate == r.predicate for other in chosen)
        return r.stated, not chosen and main in (r.subject, r.object), salience(r) / 2**repeats

    main = max(range(len(boxes)), key=lambda box: boxes[box].weight, default=None)
    chosen: list[Relation] = []
    while candidates and len(chosen) < top:
        chosen.append(best := max(candidates, key=rank))
        taken = claims(best)
        candidates = [r for r in candidates if taken.isdisjoint(claims(r))]
    return chosen


def _choose_boxes(boxes: list[_Box], relations: list[Relation], every: bool) -> list[int]:
    """Return the boxes of ``relations``, and ``every`` other or those that ``THRESHOLDS`` add."""
    related = {end for r in relations for end in (r.subject, r.object)}
    others = sorted(set(range(len(boxes))) - related, key=lambda box: -boxes[box].weight)
    if every:
        shown = [*related, *others[:MAX_SHOWN]]
    else:
        least = {False: THRESHOLDS.min_score, True: THRESHOLDS.min_taught_score}
        likely = [box for box in others if boxes[box].certainty >= least[boxes[box].taught]]
        shown = [*related, *likely[: max(THRESHOLDS.min_boxes - len(related), 0)]] or others[:1]
        shown += [box for box in likely if boxes[box].taught][:MAX_SHOWN]
    least_sure = min((boxes[box].certainty for box in shown), default=0)
    large = (box for box in others if boxes[box].area >= THRESHOLDS.min_large_area)
    surer = [box for box in large if boxes[box].certainty > least_sure]
    return list(dict.fromkeys(shown + surer[:MAX_SHOWN]))


def summarise(
    graph: HeteroData, top: int | None, min_score: float | None = None, also: Sequence[int] = ()
) -> Summary:
    """Name the boxes to show with :func:`choose_relations`' relations, and those in ``also``."""
    boxes, every = _read(graph, min_score)
    relations = _choose_relations(boxes, every, is_vetted(graph), top, min_score)
    order = _choose_boxes(boxes, relations, every=top is None)
    order.sort(key=lambda box: sum(boxes[box].xyxy[::2]))
    labels, counts, ranks = [printable(box.label) for box in boxes], Counter[str](), {}
    for box in dict.fromkeys([*order, *range(len(boxes))]):  # so that `also` changes no number
        counts[labels[box]] += 1
        ranks[box] = counts[labels[box]]
    order = list(dict.fromkeys([*order, *also]))
    several = {labels[box] for box in order if ranks[box] > 1}
    verbs = {(r.subject, r.predicate.partition(" ")[0]) for r in relations}  # need no attribute
    return Summary(
        [f"{labels[box]} {ranks[box]}" if labels[box] in several else labels[box] for box in order],
        [
            [printable(word) for word in boxes[box].attributes if (box, word) not in verbs]
            for box in order
        ],
        [boxes[box].xyxy for box in order],
        [
            Relation(order.index(r.subject), printable(r.predicate), order.index(r.object), *r[3:])
            for r in relations
        ],
        len(relations) == len(every) and len(order) == len(boxes),
        order,
    )
