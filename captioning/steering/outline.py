"""A scene graph in words, as a steerable model reads it; made from a graph or from a caption."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from torch_geometric.data import HeteroData

from captioning.data.tokenizer import caption_words, tokenize, words_of
from captioning.data.vocabulary import SLOTS
from relgraph.graph import EDGE, UNKNOWN, Direction, attribute_words, edge_salience
from relgraph.language.english import FUNCTION_WORDS, Words, takes_plural_verb
from relgraph.language.parsing import MARKED, mark_up, name_and_attributes, parse

NAME, ATTRIBUTE, PREDICATE = range(3)  # the roles of words
PLURAL_SLOTS = SLOTS[-2:]


class Object(NamedTuple):
    name: Words
    attributes: tuple[Words, ...] = ()
    box: int | None = None
    """Its number in the graph; ``None`` if it has no pixels."""
    score: float = 1.0
    wanted: bool = True
    """Whether the caption is to say it."""
    article: str = ""
    """It is "the" if an earlier sentence has said it, and "another" after a namesake."""
    stated: bool = False

    @property
    def label(self) -> str:
        return " ".join(self.name)

    @property
    def wording(self) -> tuple[Words, tuple[Words, ...]]:
        return self.name, self.attributes


class Relation(NamedTuple):
    subject: int
    predicate: Words
    object: int
    score: float = 1.0
    """The chance that a caption says it: its salience or, without one, its score."""
    wanted: bool = True
    stated: bool = False

    @property
    def triple(self) -> tuple[int, Words, int]:
        return self.subject, self.predicate, self.object

    @property
    def ends(self) -> set[int]:
        return {self.subject, self.object}


class Outline(NamedTuple):
    """Objects, and relations between them, from which one sentence is written."""

    objects: tuple[Object, ...]
    relations: tuple[Relation, ...] = ()
    closed: bool = False
    """Whether the sentence is to say just these. The photo's features are then left out."""

    @classmethod
    def of_graph(cls, graph: HeteroData) -> Self:
        """Make an object of each box and a relation of each forward edge, none of them wanted."""
        boxes, edges, names = graph["box"], graph[EDGE], graph.names
        rows = zip(boxes.label.tolist(), attribute_words(graph), boxes.score.tolist(), strict=True)
        objects = tuple(
            Object(
                () if label == UNKNOWN else words_of(names.classes[label]),
                tuple(filter(None, map(words_of, attributes))),
                *(box, min(max(score, 0), 1), False),
            )
            for box, (label, attributes, score) in enumerate(rows)
        )
        salience = edge_salience(graph)
        mentioned = salience.where(salience >= 0, edges.score)
        columns = (*edges.edge_index, edges.predicate, mentioned, edges.direction)
        relations = tuple(
            Relation(a, words_of(names.predicates[label]), b, min(max(score, 0), 1), False)
            for a, b, label, score, way in zip(*(c.tolist() for c in columns), strict=True)
            if way == Direction.FORWARD
        )
        return cls(objects, relations)

    def labels(self) -> set[str]:
        return {obj.label for obj in self.objects}

    def phrases(self) -> Iterator[tuple[int, Words]]:
        """Yield each name, attribute and predicate that is wanted, after its role."""
        for obj in (obj for obj in self.objects if obj.wanted):
            yield NAME, obj.name
            yield from ((ATTRIBUTE, words) for words in obj.attributes)
        yield from ((PREDICATE, r.predicate) for r in self.relations if r.wanted)

    def words(self) -> list[str]:
        """List the words that are wanted."""
        return [word for _, phrase in self.phrases() for word in phrase]

    def with_objects(self, objects: Iterable[Object]) -> Self:
        return self._replace(objects=tuple(objects))

    def without_attributes(self) -> Self:
        return self.with_objects(obj._replace(attributes=()) for obj in self.objects)

    def renamed(self, old: Words, new: Words) -> Self:
        return self.with_objects(o._replace(name=new) if o.name == old else o for o in self.objects)

    def reworded(self, changes: Mapping[str, Words]) -> Self:
        """Replace the words in ``changes``, in whatever is wanted."""
        objects, relations = list(self.objects), list(self.relations)
        for number, obj in enumerate(objects):
            if changes and obj.wanted:
                name, *attributes = (reword(w, changes) for w in (obj.name, *obj.attributes))
                objects[number] = obj._replace(name=name, attributes=tuple(attributes))
        for number, relation in enumerate(relations):
            if changes and relation.wanted:
                relations[number] = relation._replace(predicate=reword(relation.predicate, changes))
        return self._replace(objects=tuple(objects), relations=tuple(relations))


class ParsedCaption(NamedTuple):
    """A caption, and the closed outline that it says. Predicates are its very words."""

    words: Words
    outline: Outline
    chains: tuple[str, ...]
    """Each object's number in Entities' markup."""

    @property
    def is_covered(self) -> bool:
        """Whether the outline has every word that carries meaning."""
        return set(self.words) <= FUNCTION_WORDS.union(self.outline.words())

    @classmethod
    def of_text(cls, text: str, names: Collection[str] = ()) -> Self:
        """Read a caption with Entities' markup, or find the phrases of one without.

        ``names`` are nouns to know beside the default names.
        """
        marked = text if MARKED.search(text) else mark_up(caption_words(text, names), names)
        phrases, triples = parse(marked, literal=True)
        objects = {
            phrase: phrase_object(words, names)
            for phrase in phrases
            if (words := caption_words(" ".join(phrase.words), names, commas=False))
        }
        number = {phrase: place for place, phrase in enumerate(objects)}
        relations = (
            Relation(number[a], tuple(predicate.split()), number[b])
            for a, predicate, b in triples
            if a in number and b in number
        )
        outline = Outline(tuple(objects.values()), tuple(dict.fromkeys(relations)), closed=True)
        return cls(tuple(plain_words(text)), outline, tuple(phrase.chain for phrase in objects))


def phrase_object(phrase: Sequence[str], names: Collection[str]) -> Object:
    name, attributes = name_and_attributes(phrase, names)
    return Object(name, tuple((word,) for word in attributes))


def into_slots(words: Sequence[str], slots: Sequence[str] = SLOTS) -> dict[str, Words]:
    """Give ``words`` the ``slots`` while they last. Plurals have their own, as they take no "a"."""
    found: dict[str, Words] = {}
    for many in (False, True):
        fitting = [w for w in dict.fromkeys(words) if takes_plural_verb(w) == many]
        free = [(slot,) for slot in slots if (slot in PLURAL_SLOTS) == many]
        found |= zip(fitting, free, strict=False)
    return found


def plain_words(text: str) -> list[str]:
    """Tokenize a caption, without any of Entities' markup."""
    return tokenize(MARKED.sub(r"\3", text))


def reword(words: Sequence[str], changes: Mapping[str, Words]) -> Words:
    return tuple(new for word in words for new in changes.get(word, (word,)))


def in_phrases(words: Sequence[str], phrases: Collection[Words]) -> Iterator[Words]:
    """Cut ``words`` into the longest of ``phrases`` that fit, and single words."""
    place = 0
    while place < len(words):
        fitting = (phrase for phrase in phrases if tuple(words[place:][: len(phrase)]) == phrase)
        yield (part := max(fitting, key=len, default=(words[place],)))
        place += len(part)
