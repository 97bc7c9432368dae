"""The plain sentence, which is written from an outline by rule, and so says just what it has."""

from collections.abc import Sequence
from itertools import chain

from captioning.steering.outline import Object, Outline, Relation
from relgraph.language.english import (
    COLOURS,
    DETERMINERS,
    UNCOUNTED,
    Words,
    is_plural,
    participle,
    says,
    takes_plural_verb,
    with_right_articles,
)
from relgraph.language.names import ACTORS, kind_of, listed_number
from relgraph.language.sentences import AUXILIARIES, be


def plain_sentence(outline: Outline, required: Sequence[Words] = ()) -> list[str]:
    """Say a closed outline with a clause for each subject: "a man is riding a brown horse".

    Objects in no relation come last, after "there is", and with them any ``required`` phrases.
    """
    objects, told, clauses = outline.objects, set[int](), list[list[str]]()

    def phrase(number: int) -> list[str]:
        obj = objects[number]
        if number in told and sum(other.name == obj.name for other in objects) == 1:
            return ["the", *obj.name]
        if number in told or obj.article == "the":
            return ["the", *chain(*obj.attributes, obj.name)]
        twin = bool(obj.article) or any(objects[other].name == obj.name for other in told)
        told.add(number)
        return _introduced(obj, twin)

    for subject in dict.fromkeys(r.subject for r in outline.relations):
        words, last = phrase(subject), None
        for r in (r for r in outline.relations if r.subject == subject):
            verb = _verb_phrase(r, outline)
            words += ["and"] if last else []
            words += verb if verb != last else ()
            words += ["itself"] if r.object == subject else phrase(r.object)
            last = verb
        clauses.append(words)
    related = {end for r in outline.relations for end in r.ends}
    alone = [number for number in range(len(objects)) if number not in related]
    unsaid = (words for words in required if not says([*chain(*clauses)], words))
    if rest := [*map(phrase, alone), *map(_required_phrase, unsaid)]:
        noun = objects[alone[0]].name[-1] if alone else rest[0][-1]
        clauses += [["there", be(noun), *rest[0]], *rest[1:]]
    return [word for clause in clauses for word in ("and", *clause)][1:]


def _required_phrase(words: Words) -> list[str]:
    is_noun = listed_number(words[-1]) is not None and words[-1] not in COLOURS
    return _introduced(Object(words), twin=False) if is_noun else list(words)


def _introduced(obj: Object, twin: bool) -> list[str]:
    words = [*chain(*obj.attributes, obj.name)]
    if words[0] in DETERMINERS or takes_plural_verb(noun := words[-1]):
        return words
    if noun in UNCOUNTED:
        return ["the", *words] if kind_of(obj.label) == "scenery" else words
    return ["another", *words] if twin else [with_right_articles(["a", words[0]])[0], *words]


def _verb_phrase(relation: Relation, outline: Outline) -> Words:
    """Give a predicate a finite verb, unless it has one that agrees with its subject."""
    verb, *rest = predicate = relation.predicate
    noun = outline.objects[relation.subject].name[-1]
    if verb in AUXILIARIES:
        plurals = {"is": "are", "has": "have"} if takes_plural_verb(noun) else {}
        return plurals.get(verb, verb), *rest
    if predicate == ("with",) and kind_of(outline.objects[relation.object].label) not in ACTORS:
        return ("have",) if takes_plural_verb(noun) else ("has",)
    if is_plural(verb) and verb not in ("towards", "across"):  # "rides"
        return ("are", participle(verb), *rest) if takes_plural_verb(noun) else predicate
    return be(noun), *predicate
