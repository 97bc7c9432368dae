"""Editing photos' whole graphs as a user might, to measure whether their captions follow."""

import copy
import random
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_geometric.data import HeteroData

from captioning.steering.planning import Request, plan
from captioning.steering.reading import is_faithful
from captioning.steering.writer import Sentence, Writer
from relgraph.graph import (
    EDGE,
    MAX_ATTRIBUTES,
    attribute_words,
    box_names,
    set_attributes,
    with_edits_marked,
)
from relgraph.language.names import ACTORS, ATTRIBUTE_GROUPS, kind_of
from relgraph.selection import Relation, choose_relations

ADDED = " ".join(ATTRIBUTE_GROUPS[group] for group in ("size", "colour", "material")).split()

# Each changes a graph in place, and returns the boxes to write about; none if it cannot.
Change = Callable[[HeteroData, Relation, random.Random], list[int]]


class Edit(NamedTuple):
    kind: str
    sentence: Sentence

    @property
    def is_faithful(self) -> bool:
        assert self.sentence.outline
        return is_faithful(self.sentence.words, self.sentence.outline)


def caption_edits(writer: Writer, graphs: Sequence[HeteroData], rng: random.Random) -> list[Edit]:
    """Make one edit at each graph's first relation, and write about its boxes."""
    edits = []
    for graph in graphs:
        for relation in choose_relations(graph, 1):
            kind, change = rng.choice(list(CHANGES.items()))
            graph = copy.deepcopy(with_edits_marked(graph))
            if boxes := change(graph, relation, rng):
                [outline] = plan(graph, Request(about=boxes), writer.search.max_words)
                edits.append(Edit(kind, Sentence(graph, outline)))
    writer.decode_unconstrained(sentences := [edit.sentence for edit in edits])
    writer.finish(sentences)
    return edits


def _moved(graph: HeteroData, relation: Relation, subject: int, target: int) -> list[int]:
    pairs = graph[EDGE].edge_index
    rows = (pairs[0] == relation.subject) & (pairs[1] == relation.object)
    pairs[:, rows] = pairs.new_tensor([[subject], [target]])
    graph[EDGE].stated[rows] = True
    return [subject, target]


def _reverse(graph: HeteroData, relation: Relation, rng: random.Random) -> list[int]:
    return _moved(graph, relation, relation.object, relation.subject)


def _unlikely_subject(graph: HeteroData, relation: Relation, rng: random.Random) -> list[int]:
    """Give the relation to another box, which is neither a person nor an animal."""
    ends, names = (relation.subject, relation.object), box_names(graph)
    things = [n for n, name in enumerate(names) if n not in ends and kind_of(name) not in ACTORS]
    return _moved(graph, relation, rng.choice(things), relation.object) if things else []


def _add_attribute(graph: HeteroData, relation: Relation, rng: random.Random) -> list[int]:
    ends, words = [relation.subject, relation.object], attribute_words(graph)
    own = words[box := rng.choice(ends)]
    words[box] = [rng.choice([word for word in ADDED if word not in own]), *own][:MAX_ATTRIBUTES]
    return _with_attributes(graph, words, box, ends)


def _delete_attribute(graph: HeteroData, relation: Relation, rng: random.Random) -> list[int]:
    ends, words = [relation.subject, relation.object], attribute_words(graph)
    if not (described := [box for box in ends if words[box]]):
        return []
    box = rng.choice(described)
    words[box].remove(rng.choice(words[box]))
    return _with_attributes(graph, words, box, ends)


def _with_attributes(
    graph: HeteroData, words: list[list[str]], box: int, ends: list[int]
) -> list[int]:
    set_attributes(graph, words, graph.names.attributes)
    graph["box"].stated[box] = True
    return ends


CHANGES: dict[str, Change] = {
    "reversal": _reverse,
    "unlikely subject": _unlikely_subject,
    "added attribute": _add_attribute,
    "deleted attribute": _delete_attribute,
}
