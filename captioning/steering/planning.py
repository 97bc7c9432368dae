"""What the user asks of a caption, and the outlines of the sentences that will say it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from torch_geometric.data import HeteroData

from captioning.data.tokenizer import words_of
from captioning.steering.mentions import match_boxes
from captioning.steering.outline import Object, Outline, ParsedCaption, Relation
from captioning.steering.wording import attribute_rank, inflected, with_actions_as_verbs
from relgraph import selection
from relgraph.errors import InputError
from relgraph.graph import EDGE, Direction, with_edits_marked
from relgraph.language.english import ARTICLES, NUMBERS, Words, countable, is_plural, plural, says
from relgraph.language.names import ACTORS, WORN, Match, kind_of, listed_number, match, may_mean
from relgraph.language.parsing import is_description, said_names
from relgraph.selection import (
    MAX_SHOWN,
    THRESHOLDS,
    TOP,
    all_relations,
    choose_relations,
    is_vetted,
    summarise,
    weak_taught,
)

Phrases = str | Sequence[str]  # one string has commas between them
Objects = str | int | Sequence[str | int]

MAX_RELATIONS, MAX_ALONE = 2, 3  # in one sentence; the second is of objects in none
SURE_LOCATION = 0.7  # the score from which "the left pigeon" may mean a box called "bird"
FEW_RELATIONS = 4  # a graph with no more has all of them said
MAX_GRAPH_SHARE = 0.65  # of a sentence's words, which leaves room for "a" and "is"
MIN_ADDED_RELATION, MIN_ADDED_BOX = 0.8, 0.6  # the scores of what is said without being asked for


@dataclass(frozen=True)
class Request:
    """The arguments of :meth:`Captioner.caption`, which describes them."""

    require: Phrases = ()
    about: Objects = ()
    follow: bool = False
    sentences: int | None = None

    def __post_init__(self) -> None:
        if self.sentences is not None and self.sentences < 1:
            raise InputError(f"sentences must be 1 or more, not {self.sentences}")

    @property
    def required(self) -> list[str]:
        texts = self.require.split(",") if isinstance(self.require, str) else self.require or ()
        return [text for text in texts if text.strip()]

    @property
    def objects(self) -> list[str]:
        about = [self.about] if isinstance(self.about, str | int) else self.about
        texts = (str(one) for one in (() if about is None else about))
        return [name.strip() for text in texts for name in text.split(",") if name.strip()]


def plan(graph: HeteroData, request: Request, max_words: int) -> list[Outline]:
    """Outline each sentence that can be planned before any is written."""
    chosen = chosen_boxes(graph, request.objects)
    if unnamed := [box for box, name in chosen.items() if not name and request.follow]:
        raise InputError(f"{graph.image_id}: box {unnamed[0]} has no name to say")
    whole = whole_outline(graph)
    objects = enumerate(whole.objects)
    whole = whole.with_objects(obj._replace(name=chosen.get(box, obj.name)) for box, obj in objects)
    if request.follow:
        outlines = _follow(graph, whole, chosen, max_words)[: request.sentences]
    else:
        outlines = [with_actions_as_verbs(_about(whole, chosen))]
    if (longest := max(len(outline.words()) for outline in outlines)) > max_words:
        raise InputError(
            f"{graph.image_id}: one sentence would have to say {longest} words of the graph, but "
            f"search.max_words is {max_words}"
        )
    return outlines


def whole_outline(graph: HeteroData) -> Outline:
    """Outline a graph, with what is stated as certain, and no guessed relations after a review.

    A taught box that is probably not there has no name.
    """
    whole = Outline.of_graph(graph := with_edits_marked(graph))
    edges, vetted = graph[EDGE], is_vetted(graph)
    forward = edges.stated[edges.direction == Direction.FORWARD]
    weak_boxes, weak_pairs = weak_taught(graph)
    named = (o._replace(name=()) if o.box in weak_boxes else o for o in whole.objects)
    objects = zip(named, graph["box"].stated.tolist(), strict=True)
    relations = zip(whole.relations, forward.tolist(), strict=True)
    kept = (
        (r._replace(predicate=inflected(r.predicate)), stated)
        for r, stated in relations
        if stated or not (vetted or (r.subject, r.object) in weak_pairs)
    )
    return Outline(
        tuple(o._replace(score=1.0, stated=True) if stated else o for o, stated in objects),
        tuple(r._replace(score=1.0, stated=True) if stated else r for r, stated in kept),
    )


def closed_part(graph: HeteroData, outline: Outline) -> Outline:
    """Keep only what an open outline wants. A lone box gets its best drawn or likely relation."""
    boxes = [obj.box for obj in outline.objects if obj.wanted and obj.name and obj.box is not None]
    relations, whole = [r for r in outline.relations if r.wanted], whole_outline(graph)
    objects = list(outline.objects)
    if len(boxes) == 1 and not relations:
        likely = _drawn(graph, whole)
        likely += _among_relations(whole, all_relations(graph, MIN_ADDED_RELATION))
        named = (r for r in likely if all(objects[end].name for end in r.ends))
        relations = [r for r in named if boxes[0] in r.ends][:1]
        objects[boxes[0]] = whole.objects[boxes[0]]._replace(name=objects[boxes[0]].name)
    return _closed(_merged(whole.with_objects(objects), relations, boxes), relations)


def chosen_boxes(graph: HeteroData, texts: Sequence[str]) -> dict[int, Words]:
    """Find the box that each name, number or phrase means, and what to call it."""
    objects, chosen = Outline.of_graph(graph).objects if texts else (), dict[int, Words]()
    for text in texts:
        name = words_of(text)
        if len(name) == 2 and name[0] in ARTICLES and name not in (o.name for o in objects):
            name = name[1:]  # "the dog", but not a class that is called "a frame"
        fits = [(match(" ".join(name), obj.label), obj.score) for obj in objects]
        fitting = [box for box, (fit, _) in enumerate(fits) if fit >= Match.BROADER]
        if text.isdecimal() and len(text) < 10 and int(text) < len(objects):
            chosen[int(text)] = objects[int(text)].name
        elif fitting:
            chosen[max(fitting, key=lambda box: (box not in chosen, fits[box]))] = name
        else:
            shown = summarise(graph, TOP, also=range(len(objects)))  # as in "person 2"
            numbered = dict(zip(map(words_of, shown.names), shown.numbers, strict=True))
            if (box := numbered.get(name)) is None and (box := _located(graph, name)) is None:
                known = ", ".join(f"{obj.box} {obj.label}" for obj in objects[:30])
                raise InputError(
                    f"{graph.image_id}: has no object {text!r:.60}; it has: {known or 'none'}"
                )
            chosen[box] = objects[box].name
    return chosen


def _located(graph: HeteroData, phrase: Words) -> int | None:
    """Find the box that a phrase means. "person 9", "a wombat" and other names are no phrases."""
    subject, words = next(iter(said_names(phrase)), ""), [w for w in phrase if w not in ARTICLES]
    if len(words) < 2 or words[-1].isdecimal() or listed_number(" ".join(words)) is not None:
        return None
    if not (subject or is_description(phrase)):
        return None
    from relgraph.locating.locator import locate  # other captions do without it

    for box, _, score, name in locate(" ".join(phrase), graph, new_boxes=False)[:1]:
        named = not subject or kind_of(subject) in WORN or may_mean(subject, name.lower())
        if named or (score >= SURE_LOCATION and kind_of(subject) == kind_of(name.lower())):
            return box
    return None


def _about(whole: Outline, chosen: Collection[int]) -> Outline:
    """Mark the chosen boxes as wanted, with the strongest relations that connect them.

    So is whoever wears a chosen hat, or the model may have the hat ride the bike.
    """
    kinds = [kind_of(obj.label) for obj in whole.objects]
    loose = {*chosen} - _ends([r for r in whole.relations if r.stated and r.ends <= {*chosen}])
    wearers = {
        r.object: r.subject
        for r in sorted(whole.relations, key=lambda r: r.score)
        if r.object in loose and kinds[r.object] in WORN and kinds[r.subject] in ACTORS
    }
    chosen, wanted = {*chosen, *wearers.values()}, list[Relation]()
    for r in _by_score(whole.relations):
        new = r.stated or (r.score >= THRESHOLDS.min_score and not r.ends <= _ends(wanted))
        if new and r.predicate and r.ends <= chosen and all(whole.objects[e].name for e in r.ends):
            wanted.append(r)
    return Outline(
        tuple(o._replace(score=1.0, wanted=True) if o.box in chosen else o for o in whole.objects),
        tuple(r._replace(score=1.0, wanted=True) if r in wanted else r for r in whole.relations),
    )


def _follow(
    graph: HeteroData, whole: Outline, chosen: Collection[int], max_words: int
) -> list[Outline]:
    """Outline every named box, with its stated or drawn relations, or else with its best one."""
    named = [box for box, obj in enumerate(whole.objects) if obj.name]
    if not 0 < len(named) <= MAX_SHOWN or sum(r.stated for r in whole.relations) > MAX_SHOWN:
        raise InputError(
            f"{graph.image_id}: has {len(named)} named boxes; a graph to follow needs 1 to "
            f"{MAX_SHOWN}, and at most as many stated relations"
        )
    relations = [r for r in _by_score(whole.relations) if r.predicate and r.ends.issubset(named)]
    few, drawn = len(relations) <= FEW_RELATIONS, _drawn(graph, whole)
    relations = [r for r in relations if not chosen or r.ends.intersection(chosen)]
    said = [r for r in relations if r.stated or r in drawn or few]
    for relation in relations:
        if chosen and {*chosen} <= _ends(said):
            break
        known = {whole.objects[end].wording for end in _ends(said)}
        if not {whole.objects[end].wording for end in relation.ends} <= known:
            said.append(relation)
    return _sentences(whole, said, list(chosen) or named, max_words)


def further(graph: HeteroData, caption: str, count: int, max_words: int) -> list[Outline]:
    """Make up to ``count`` outlines of what ``caption`` left out, and the graph is sure of."""
    whole = whole_outline(graph)
    phrases = ParsedCaption.of_text(caption, whole.labels()).outline
    found = match_boxes(phrases, whole)
    told, objects = {box for boxes in found for box in boxes}, list(whole.objects)
    for obj, boxes in zip(phrases.objects, found, strict=True):  # "a man" stays "the man"
        if boxes and not is_plural(obj.name[-1]) and _among(objects[boxes[0]].name, [obj.name]):
            objects[boxes[0]] = objects[boxes[0]]._replace(name=obj.name)
    words, relations = words_of(caption), []
    names = {obj.name for obj in whole.objects if obj.box in told or says(words, obj.name)} | {()}
    for relation in _drawn(graph, whole, MIN_ADDED_RELATION):
        ends = {whole.objects[end].name for end in relation.ends}
        if ends - names and () not in ends:
            relations.append(relation)
            names |= ends
    shown = {whole.objects[box].name: box for box in summarise(graph, TOP).numbers}
    said = {*names, *map(words_of, said_names(words, whole.labels()))}
    alone = [
        box
        for name, box in shown.items()
        if name and whole.objects[box].score >= MIN_ADDED_BOX and not _among(name, said)
    ]
    outlines = _sentences(whole.with_objects(objects), relations, alone, max_words, told)
    return [outline for outline in outlines if len(outline.words()) <= max_words][:count]


def _among(name: Words, names: Collection[Words]) -> bool:
    return any(match(" ".join(other), " ".join(name)) >= Match.RELATED for other in names)


def _drawn(graph: HeteroData, whole: Outline, min_score: float = 0) -> list[Relation]:
    return _among_relations(whole, [r for r in choose_relations(graph) if r.certainty >= min_score])


def _among_relations(whole: Outline, chosen: Sequence[selection.Relation]) -> list[Relation]:
    triples = {(r.subject, inflected(words_of(r.predicate)), r.object) for r in chosen}
    return [r for r in _by_score(whole.relations) if r.predicate and r.triple in triples]


def _by_score(relations: Sequence[Relation]) -> list[Relation]:
    return sorted(relations, key=lambda r: -r.score)


def _ends(relations: Sequence[Relation]) -> set[int]:
    return {end for relation in relations for end in relation.ends}


def _sentences(
    whole: Outline,
    relations: Sequence[Relation],
    boxes: Sequence[int],
    max_words: int,
    told: Collection[int] = (),
) -> list[Outline]:
    """Share ``relations``, and the ``boxes`` that are in none, among closed outlines.

    A box has its attributes only where it is first ``told``, unless it has a namesake.
    """
    objects = _merged(whole, relations, boxes)
    relations, alone = _without_repeats(whole, relations, objects)
    told, outlines = set(told), list[Outline]()

    def after_the_told(box: int) -> Object:
        obj = objects[box]
        namesakes = {other for other in objects if other != box and objects[other].name == obj.name}
        if box in told:
            return obj._replace(attributes=obj.attributes if namesakes else (), article="the")
        return obj._replace(article="another" if namesakes & told else "")

    def outline(group: Sequence[Relation], others: Sequence[int]) -> Outline:
        order = [*sorted(_ends(group)), *others]
        return _closed({box: after_the_told(box) for box in order}, group)

    def fits(group: Sequence[Relation], others: Sequence[int]) -> bool:
        part = outline(group, others)
        room = len(part.words()) <= MAX_GRAPH_SHARE * max_words
        kinds = {(r.predicate, frozenset(objects[end].name for end in r.ends)) for r in group}
        return room and len(kinds) == len(group)  # a model would say like relations only once

    while relations:
        group = relations[:1]
        for r in relations[1:]:  # one subject's relations, and those of its objects
            continues = r.subject in _ends(group) and r.object not in _ends(group)
            if continues and len(group) < MAX_RELATIONS and fits([*group, r], []):
                group.append(r)
        outlines.append(outline(group, []))
        told |= _ends(group)
        relations = [r for r in relations if r not in group]
    while alone:
        others = alone[:1]
        for box in alone[1:MAX_ALONE]:
            if fits([], [*others, box]):
                others.append(box)
        outlines.append(outline([], others))
        alone = [box for box in alone if box not in others]
    return outlines


def _closed(objects: Mapping[int, Object], relations: Sequence[Relation]) -> Outline:
    """Outline these boxes, and those of the ``relations`` that lie among them."""
    place = list(objects).index
    ordered = (
        o._replace(attributes=(*sorted(o.attributes, key=attribute_rank),))
        for o in objects.values()
    )
    inside = (r for r in relations if r.ends.issubset(objects))
    renumbered = {Relation(place(r.subject), r.predicate, place(r.object)): None for r in inside}
    return with_actions_as_verbs(Outline((*ordered,), (*renumbered,), closed=True))


def _merged(
    whole: Outline, relations: Sequence[Relation], boxes: Sequence[int]
) -> dict[int, Object]:
    """Make one plural of boxes that have the same words and relations: "two dogs"."""
    groups: dict[object, list[int]] = {}
    for box in dict.fromkeys([*sorted(_ends(relations)), *boxes]):
        neighbours = frozenset(
            (r.subject == box, r.predicate, r.object if r.subject == box else r.subject)
            for r in relations
            if box in r.ends
        )
        groups.setdefault((whole.objects[box].wording, neighbours), []).append(box)
    objects = {}
    for first, *others in groups.values():
        name, attributes = whole.objects[first].wording
        if others and name and countable(name[-1]):
            count = NUMBERS[len(others) - 1] if len(others) <= len(NUMBERS) else "many"
            name, attributes = plural(name), ((count,), *attributes)
        objects[first] = Object(name, attributes, first, stated=whole.objects[first].stated)
    return objects


def _without_repeats(
    whole: Outline, relations: Sequence[Relation], boxes: Collection[int]
) -> tuple[list[Relation], list[int]]:
    """List the relations among ``boxes``, and the boxes in none, less guesses that add no word."""
    alone = [box for box in boxes if box not in _ends(relations)]
    alone.sort(key=lambda box: -whole.objects[box].score)
    relations = [r for r in relations if r.ends.issubset(boxes)]
    said, kept, kept_alone = set[object](), dict[object, Relation](), []

    def words(box: int) -> set[object]:
        name, attributes = whole.objects[box].wording
        return {name, *((name, attribute) for attribute in attributes)}

    for r in relations:
        names = whole.objects[r.subject].name, whole.objects[r.object].name
        new = {(r.predicate, *names), *words(r.subject), *words(r.object)} - said
        if r.stated or new:
            kept[r.triple] = r
            said |= new
    for box in [*alone, *sorted(_ends(relations) - _ends([*kept.values()]))]:
        if whole.objects[box].stated or words(box) - said:
            kept_alone.append(box)
            said |= words(box)
    return [*kept.values()], kept_alone
