"""A graph's relations in words, and finding graphs by them."""

import heapq
import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from torch_geometric.data import HeteroData

from relgraph.drawing.sources import drawables
from relgraph.drawing.summary import TOP, relations_of, summarise
from relgraph.errors import InputError
from relgraph.files import as_path
from relgraph.graph import attribute_words, box_names, with_numbers
from relgraph.io.export import graph_to_dict
from relgraph.io.relations.phrases import PREPOSITIONS, participle, singular, word_set
from relgraph.regions.words import default_names
from relgraph.runtime import progress

log = logging.getLogger(__name__)

GAP = "?"
MAX_WORDS = 20
IDLE = word_set("a an the is are")
KINDS = {"person": "people", "animal": "animals", "clothing": "clothing", "clothes": "clothing"}

Words = tuple[str, ...]


class Triplet(NamedTuple):
    """A relation in words. It prints as ``man riding horse (0.83)``."""

    subject: str
    predicate: str
    object: str
    score: float
    boxes: tuple[int, int]
    """The numbers of the subject's box and the object's."""
    image_id: str | int

    def __str__(self) -> str:
        return f"{self.subject} {self.predicate} {self.object} ({self.score:.2f})"


def triplets(
    graph: HeteroData, *, top: int | None = TOP, min_score: float | None = None
) -> list[Triplet]:
    """List a graph's relations, the highest score first.

    Args:
        graph: One scene graph.
        top: How many to choose, as ``relgraph graph`` does; ``None`` for every relation.
        min_score: Leave out the guesses that score less; see :func:`draw_graph`.
    """
    if top is None:
        rows = relations_of(graph_to_dict(graph), min_score)
    else:
        shown = summarise(graph, top, min_score)
        box = shown.numbers
        rows = [t._replace(subject=box[t.subject], object=box[t.object]) for t in shown.triplets]
    names = box_names(graph)
    return [
        Triplet(names[a], predicate, names[b], score, (a, b), graph.image_id)
        for a, predicate, b, score, _ in rows
    ]


def find_triplets(
    pattern: str, graphs: str | Path | Iterable[HeteroData], *, top: int | None = 10
) -> list[Triplet]:
    """Find the graphs that have a relation, and return each one's best, the highest score first.

    Args:
        pattern: Subject, predicate and object, with ``?`` for a gap: ``"person riding ?"``. A name
            may follow attributes, as in ``"? wearing red shirt"``. "Person", "animal" and
            "clothing" stand for any of their kind, and "sitting" for "sitting on" too.
        graphs: Scene graphs, or the path of a store, of graph files or of a relation file.
        top: How many graphs; ``None`` for all.
    """
    readings, seen = _readings(pattern), Counter[str]()
    if isinstance(graphs, str | Path):
        listed = drawables(as_path(graphs), "auto", None)
        graphs = with_numbers(item.graph(None) for item in progress(listed, "searching", "graph"))
    elif isinstance(graphs, HeteroData):
        graphs = [graphs]

    def best_of_each() -> Iterator[Triplet]:
        for graph in graphs:
            own, attributes = triplets(graph, top=None), attribute_words(graph)
            seen.update(triplet.predicate for triplet in own)
            for triplet in own:
                subject, obj = (attributes[box] for box in triplet.boxes)
                if any(
                    _is_predicate(between, triplet.predicate)
                    and _is_object(before, triplet.subject, subject)
                    and _is_object(after, triplet.object, obj)
                    for before, between, after in readings
                ):
                    yield triplet
                    break

    found = list(best_of_each())
    if seen and not any(_is_predicate(r[1], predicate) for r in readings for predicate in seen):
        common = ", ".join(predicate for predicate, _ in seen.most_common(12))
        tried = " or ".join(dict.fromkeys(repr(" ".join(reading[1])) for reading in readings))
        log.warning("no relation's predicate is %s; the commonest here are: %s", tried, common)
    return heapq.nlargest(len(found) if top is None else top, found, key=lambda t: t.score)


def has_gap(query: str) -> bool:
    """Whether this is a pattern, and no sentence: a question mark stands by itself."""
    return GAP in query.replace(",", " ").split()


def _readings(pattern: str) -> list[tuple[Words, Words, Words]]:
    """Each way to cut the words in three. A gap is a whole part."""
    words = _words(pattern.strip(" .!").replace(",", " ").replace(GAP, f" {GAP} "))
    if len(words) > MAX_WORDS:
        raise InputError(f"the triplet has {len(words)} words; the limit is {MAX_WORDS}")
    cuts = ((words[:i], words[i:j], words[j:]) for i, j in combinations(range(1, len(words)), 2))
    readings = [cut for cut in cuts if all(GAP not in part or len(part) == 1 for part in cut)]
    if not readings:
        raise InputError(
            f"{pattern!r} is not a triplet; give a subject, a predicate and an object, with ? for "
            'any that you leave open, as in "person riding ?"'
        )
    return readings


@cache
def _words(text: str) -> Words:
    return tuple(word for word in text.lower().replace("_", " ").split() if word not in IDLE)


@cache
def _is_predicate(wanted: Words, predicate: str) -> bool:
    own = _words(predicate)
    own = own if wanted[0] in PREPOSITIONS else own[: len(wanted)]  # "in" is not "in front of"
    if wanted == (GAP,) or not own:
        return wanted == (GAP,)
    return (participle(wanted[0]), wanted[1:]) == (participle(own[0]), own[1:])


def _is_object(wanted: Words, name: str, attributes: list[str]) -> bool:
    has = {word for attribute in attributes for word in _words(attribute)}
    return wanted == (GAP,) or any(
        has.issuperset(wanted[:start]) and _is_name(wanted[start:], name)
        for start in range(len(wanted))
    )


@cache
def _is_name(wanted: Words, name: str) -> bool:
    """The same word, another word for it, or the word for its kind."""
    listed = default_names()
    ours, theirs = (" ".join([*w[:-1], *map(singular, w[-1:])]) for w in (wanted, _words(name)))
    number = listed.numbers.get(theirs)
    if ours == theirs or number is None:
        return ours == theirs
    return listed.numbers.get(ours) == number or KINDS.get(ours) == listed.kinds[number]
