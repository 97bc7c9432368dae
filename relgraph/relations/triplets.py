"""A graph's relations in words, and finding graphs by them."""

import heapq
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, lru_cache, partial
from itertools import combinations
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.files import as_path
from relgraph.graph import attribute_words, box_names, skip_non_finite
from relgraph.io.graph_records import Described
from relgraph.io.relations.sources import Drawable, drawables
from relgraph.io.shards import EdgeColumns
from relgraph.io.store import NO_MATCH, Part, RegionStore, best_of, list_shards, score_images
from relgraph.language.english import PREPOSITIONS, Words, participle, word_set
from relgraph.language.names import Match, match
from relgraph.numbering import UNKNOWN, Names
from relgraph.relations.predicates import nearest_predicate
from relgraph.runtime import progress
from relgraph.selection import TOP, all_relations, choose_relations

log = logging.getLogger(__name__)

GAP = "?"
MAX_WORDS = 20
STOP_WORDS = word_set("a an the is are")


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
    """List the relations that are worth saying, the photo's main subject first.

    Args:
        graph: One scene graph.
        top: How many to choose, as ``relgraph graph`` does; ``None`` for every relation, the
            highest score first.
        min_score: Leave out the guesses that score less; see :func:`draw_graph`.
    """
    if top is None:
        rows = all_relations(graph, min_score)
    else:
        rows = choose_relations(graph, top, min_score)
    names = box_names(graph)
    return [
        Triplet(names[a], predicate, names[b], score, (a, b), graph.image_id)
        for a, predicate, b, score, *_ in rows
    ]


def find_triplets(
    pattern: str, graphs: str | Path | Iterable[HeteroData], *, top: int | None = 10
) -> list[Triplet]:
    """Find the graphs that have a relation, and return each one's best, the highest score first.

    Args:
        pattern: Subject, predicate and object, with ``?`` for a gap: ``"person riding ?"``. A name
            may follow attributes, as in ``"? wearing red shirt"``. "Person", "animal" and
            "clothing" stand for any of their kind, and "sitting" for "sitting on" too. If no
            relation has the predicate, one that means the same is looked for, with a warning.
        graphs: Scene graphs, or the path of a store, of graph files or of a relation file.
        top: How many graphs; ``None`` for all.
    """
    search = _Search(pattern)
    if isinstance(graphs, str | Path) and list_shards(as_path(graphs)):
        graphs = RegionStore(graphs)
    if isinstance(graphs, str | Path):
        find = partial(search.in_files, drawables(as_path(graphs), "auto", None))
    elif type(graphs) is RegionStore and graphs.transform is None:  # its graphs are as stored
        find = partial(search.in_store, graphs)
    else:
        each = [graphs] if isinstance(graphs, HeteroData) else graphs
        find = partial(search.in_graphs, list(map(_in_words, each)))
    found = find(top)
    return find(top) if search.try_synonym() else found


class _InWords(NamedTuple):
    """All that a search reads of a graph."""

    triplets: list[Triplet]
    boxes: list[Described]


def _in_words(graph: HeteroData) -> _InWords:
    boxes = zip(box_names(graph), attribute_words(graph), strict=True)
    return _InWords(triplets(graph, top=None), list(boxes))


class _Search:
    """Scores graphs by their best relation that fits a pattern, and counts the predicates met."""

    def __init__(self, pattern: str) -> None:
        self.readings, self.seen = _readings(pattern), Counter[str]()

    def in_files(self, listed: Sequence[Drawable], top: int | None) -> list[Triplet]:
        scores = np.array(list(map(self.score, progress(listed, "searching", "graph"))))
        return self.best(scores, lambda number: listed[number].graph(None), top)

    def in_store(self, store: RegionStore, top: int | None) -> list[Triplet]:
        return self.best(score_images(store, self.score_shard), store.__getitem__, top)

    def in_graphs(self, graphs: Sequence[_InWords], top: int | None) -> list[Triplet]:
        found = list(filter(None, map(self.in_graph, graphs)))
        return heapq.nlargest(len(found) if top is None else top, found, key=lambda t: t.score)

    def best(
        self, scores: np.ndarray, graph: Callable[[int], HeteroData], top: int | None
    ) -> list[Triplet]:
        """Build the graphs of the images with the best ``scores``, and search those."""

        def results(numbers: list[int]) -> Iterator[tuple[int, float, Triplet]]:
            for number, built in skip_non_finite(((n, graph(n)) for n in numbers), itemgetter(1)):
                if triplet := self.in_graph(_in_words(built)):
                    yield number, triplet.score, triplet

        return best_of(scores, results, top)

    def in_graph(self, graph: _InWords) -> Triplet | None:
        """Find the graph's best relation that fits."""
        listed, boxes = graph
        self.seen.update(triplet.predicate for triplet in listed)
        for t in listed:
            if self._fits(boxes[t.boxes[0]], t.predicate, boxes[t.boxes[1]]):
                return t
        return None

    def try_synonym(self) -> bool:
        """If no relation had the predicate, say so, and change to any that means the same."""
        wanted = {" ".join(between): between for _, between, _ in self.readings}
        if not self.seen or any(_is_predicate(w, p) for w in wanted.values() for p in self.seen):
            return False
        try:
            synonym = nearest_predicate(list(wanted), list(self.seen))
        except InputError as error:
            log.warning("cannot look for a predicate that means the same: %s", error)
            synonym = None
        if not synonym:
            common = ", ".join(predicate for predicate, _ in self.seen.most_common(12))
            tried = " or ".join(map(repr, wanted))
            log.warning("no relation's predicate is %s; the commonest here are: %s", tried, common)
            return False
        log.warning("no relation's predicate is %r, so looking for %r", *synonym)
        old, new = wanted[synonym[0]], _words(synonym[1])
        self.readings = [(s, new, o) for s, between, o in self.readings if between == old]
        return True

    def _fits(self, subject: Described, predicate: str, obj: Described) -> bool:
        return any(
            _is_predicate(between, predicate)
            and _is_object(before, *subject)
            and _is_object(after, *obj)
            for before, between, after in self.readings
        )

    def score(self, item: Drawable) -> float:
        relations = item.relations()
        self.seen.update(relation[1] for relation in relations)
        return max((r[3] for r in relations if self._fits(*r[:3])), default=NO_MATCH)

    def score_shard(self, part: Part) -> np.ndarray:
        """Do :meth:`score` for all the rows of a shard at once."""
        regions, edges, live = part
        best = np.full(len(live), NO_MATCH, np.float32)
        if not edges:
            return best
        rows, predicates = EdgeColumns.read(regions, edges), edges.names.predicates
        counts = np.bincount(rows.predicate[live[rows.image]]).tolist()
        self.seen.update({predicates[n]: count for n, count in enumerate(counts) if count})
        attributes = cache(lambda: regions.column("attributes"))

        def is_object(wanted: Words, boxes: np.ndarray) -> np.ndarray:
            found = np.full(len(boxes), wanted == (GAP,))
            for named, needed in _object_masks(wanted, regions.names):
                fits = named[rows.label[boxes]]
                for having in needed if fits.any() else ():
                    fits &= having[attributes()[boxes]].any(1)
                found |= fits
            return found

        for before, between, after in self.readings:
            chosen = np.flatnonzero(_predicate_mask(between, predicates)[rows.predicate])
            for end, wanted in enumerate((before, after)):
                chosen = chosen[is_object(wanted, rows.pairs[chosen, end])]
            with np.errstate(invalid="ignore"):  # an image with NaN is named when it is built
                np.maximum.at(best, rows.image[chosen], rows.score[chosen])
        return best


@lru_cache(maxsize=512)
def _predicate_mask(wanted: Words, predicates: tuple[str, ...]) -> np.ndarray:
    return np.array([_is_predicate(wanted, predicate) for predicate in predicates], bool)


@lru_cache(maxsize=512)
def _object_masks(wanted: Words, names: Names) -> list[tuple[np.ndarray, list[np.ndarray]]]:
    """List the ways in which ``_is_object`` can hold, as masks whose last entry is for -1.

    Each way has a mask of the classes that fit and, for each word before the name, a mask of the
    attributes that have it.
    """
    classes = [*names.classes, names.of_class(UNKNOWN)]
    having = [np.array([word in _words(a) for a in [*names.attributes, ""]]) for word in wanted]
    return [
        (np.array([_is_name(wanted[start:], name) for name in classes]), having[:start])
        for start in range(len(wanted))
        if all(mask.any() for mask in having[:start])
    ]


def has_gap(query: str) -> bool:
    """Whether this is a pattern, and no sentence: a question mark stands by itself."""
    return GAP in query.replace(",", " ").split()


def _readings(pattern: str) -> list[tuple[Words, Words, Words]]:
    """List each way to cut the words in three. A gap is a whole part."""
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
    return tuple(word for word in text.lower().replace("_", " ").split() if word not in STOP_WORDS)


@cache
def _is_predicate(wanted: Words, predicate: str) -> bool:
    words = _words(predicate)
    if wanted[0] not in PREPOSITIONS:  # "sitting" is "sitting on", but "in" is not "in front of"
        words = words[: len(wanted)]
    if wanted == (GAP,) or not words:
        return wanted == (GAP,)
    return (participle(wanted[0]), wanted[1:]) == (participle(words[0]), words[1:])


def _is_object(wanted: Words, name: str, attributes: list[str]) -> bool:
    has = {word for attribute in attributes for word in _words(attribute)}
    return wanted == (GAP,) or any(
        has.issuperset(wanted[:start]) and _is_name(wanted[start:], name)
        for start in range(len(wanted))
    )


@cache
def _is_name(wanted: Words, name: str) -> bool:
    return match(" ".join(wanted), " ".join(_words(name))) >= Match.KIND
