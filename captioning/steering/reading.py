"""Reading a sentence back into a graph, to tell whether it says what its outline wants."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, islice, product
from string import ascii_lowercase

from captioning.steering.outline import (
    ATTRIBUTE,
    NAME,
    PREDICATE,
    Object,
    Outline,
    ParsedCaption,
    Relation,
    in_phrases,
)
from relgraph.language.english import (
    NUMBERS,
    PREPOSITIONS,
    Words,
    is_plural,
    participle,
    says,
    takes_plural_verb,
    word_set,
)
from relgraph.language.names import Match, match
from relgraph.language.sentences import agrees, clauses, count_repeats

GLUE = word_set("a an the some another is are and while that which who there")  # claims nothing
MAX_READINGS = 2000  # ways to give a sentence's phrases their boxes; in a crowd there are more


def is_faithful(words: Sequence[str], outline: Outline, required: Sequence[Words] = ()) -> bool:
    """Whether a sentence says all that is wanted, and nothing that the outline lacks.

    Each noun phrase must be another of its objects, so there is no twin. Each relation must be one
    of its relations, in the same direction, and each attribute that of its own object. Any
    ``required`` phrases may come in anywhere, but then no other word that is not wanted.
    """
    spare = Counter(words) - Counter([*outline.words(), *chain(*required)])
    words, outline = _with_stand_ins(words, outline)
    names, strict = outline.labels(), not required
    parts = [ParsedCaption.of_text(" ".join(part), names) for part in clauses(words, names)]
    if strict:
        spare = Counter(words) - Counter(word for part in parts for word in part.outline.words())
    if not (GLUE if strict else GLUE | PREPOSITIONS).issuperset(spare) or words[-1] in GLUE:
        return False
    if not all(agrees(part.words, names) for part in parts):
        return False
    if not outline.closed and len(parts) == 1 and count_repeats(words):
        return False
    said = _joined(parts)
    read = [r.triple for r in said.relations]
    wanted = {number for number, obj in enumerate(outline.objects) if obj.wanted and obj.name}
    options = [_boxes_for(phrase, outline, strict) for phrase in said.objects]
    for boxes in islice(product(*options), MAX_READINGS):
        real = [box for box in boxes if box >= 0]
        if len(set(real)) == len(real) and wanted.issubset(real):
            triples = {(boxes[a], _stem(predicate), boxes[b]) for a, predicate, b in read}
            if _relations_hold(triples, outline.relations):
                return True
    return False


def _boxes_for(phrase: Object, outline: Outline, strict: bool) -> list[int]:
    """List the objects that a phrase may mean, the wanted first; -1 stands for none of them."""
    objects, said = outline.objects, set(phrase.attributes)
    alike = [n for n, obj in enumerate(objects) if match(phrase.label, obj.label) >= Match.BROADER]
    counts = {(word,) for word in NUMBERS[: max(len(alike) - 1, 0)]}  # "two" of three dogs

    def fits(obj: Object) -> bool:
        own = {(word,) for attribute in obj.attributes for word in attribute}
        if obj.wanted:
            return phrase.name == obj.name and own <= said and (said == own or not strict)
        several = is_plural(phrase.name[-1]) and phrase.name != obj.name
        return said <= own | counts and (len(alike) > 1 or not several)

    boxes = sorted((n for n in alike if fits(objects[n])), key=lambda n: not objects[n].wanted)
    twin = any(objects[n].wanted and objects[n].name == phrase.name for n in alike)
    return boxes if strict or twin else [*boxes, -1]


def _relations_hold(said: set[tuple[int, Words, int]], relations: Sequence[Relation]) -> bool:
    """Whether the wanted relations are said, and no others but the outline's.

    A guess may lose its verb, and gives way to what is wanted or stated of its two boxes.
    """
    wanted = {(r.subject, _stem(r.predicate), r.object) for r in relations if r.wanted}
    settled, allowed = [r.ends for r in relations if r.stated or r.wanted], set(wanted)
    for r in relations:
        if r.stated or r.ends not in settled:
            allowed.add((r.subject, _stem(r.predicate), r.object))
        if r.ends not in settled:
            allowed.add((r.subject, r.predicate[1:], r.object))
    return wanted <= said and all(-1 in (a, b) for a, _, b in said - allowed)


def _stem(predicate: Words) -> Words:
    return (participle(predicate[0]), *predicate[1:]) if predicate else ()


def _joined(parts: Iterable[ParsedCaption]) -> Outline:
    """Join the clauses' outlines. A later clause may speak of "the horse" of an earlier one."""
    objects, relations = list[Object](), list[Relation]()
    for words, outline, _ in parts:
        earlier, numbers = {obj.name: number for number, obj in enumerate(objects)}, []
        for obj in outline.objects:
            if obj.name in earlier and says(words, ("the", *obj.name)) and outline.relations:
                numbers.append(earlier[obj.name])
            else:
                numbers.append(len(objects))
                objects.append(obj)
        for subject, predicate, target in (r.triple for r in outline.relations):
            relations.append(Relation(numbers[subject], predicate, numbers[target]))
    return Outline(tuple(objects), tuple(relations))


def _with_stand_ins(words: Sequence[str], outline: Outline) -> tuple[list[str], Outline]:
    """Put one plain word for each wanted phrase that the parser would misread: "cup of tea"."""
    roles, new = {phrase: role for role, phrase in outline.phrases() if phrase}, {}
    odd = (phrase for phrase, role in roles.items() if not _is_readable(role, phrase))
    for phrase, letter in zip(odd, ascii_lowercase, strict=False):
        endings = {NAME: "s" if takes_plural_verb(phrase[-1]) else "", PREDICATE: "aing"}
        new[phrase] = (f"q{letter}q{endings.get(roles[phrase], '')}",)

    def changed(phrase: Words) -> Words:
        return new.get(phrase, phrase)

    objects = (
        obj._replace(name=changed(obj.name), attributes=tuple(map(changed, obj.attributes)))
        for obj in outline.objects
    )
    relations = tuple(r._replace(predicate=changed(r.predicate)) for r in outline.relations)
    words = [word for part in in_phrases(words, roles) for word in changed(part)]
    return words, outline.with_objects(objects)._replace(relations=relations)


@lru_cache(maxsize=2**12)
def _is_readable(role: int, phrase: Words) -> bool:
    """Whether the parser gives a phrase back as it is, from a short sentence around it."""
    parts = {ATTRIBUTE: ("red",), NAME: ("cart",), PREDICATE: ("on",), role: phrase}
    attribute, name, predicate = parts.values()
    subject = Object(name, tuple((word,) for word in attribute))
    expected = Outline((subject, Object(("box",))), (Relation(0, predicate, 1),), closed=True)
    text = " ".join(("a", *attribute, *name, *predicate, "a", "box"))
    return ParsedCaption.of_text(text, {" ".join(name)}).outline == expected
