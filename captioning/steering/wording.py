"""Putting a graph's predicates and attributes in the form and order that a sentence needs."""

from functools import cache

from captioning.steering.outline import Outline
from relgraph.language.english import (
    FUNCTION_WORDS,
    NUMBERS,
    PREPOSITIONS,
    Words,
    is_plural,
    participle,
    word_set,
)
from relgraph.language.names import ATTRIBUTE_GROUPS, default_numbering

ACTIONS = {(word,) for word in ATTRIBUTE_GROUPS["action"].split()}
STATIVE_VERBS = word_set(
    "belong block connect contain control face follow include join lead need own power support"
)


def inflected(predicate: Words) -> Words:
    """Inflect a common verb that is in its bare form: "sitting on", "belongs to"."""
    if predicate[:1] == ("have",):
        return "has", *predicate[1:]
    if predicate and predicate[0] in STATIVE_VERBS and "of" not in predicate:
        return f"{predicate[0]}s", *predicate[1:]
    bare = predicate and not is_plural(predicate[0]) and predicate[0] not in FUNCTION_WORDS
    known = bare and (verb := participle(predicate[0])) in _common_verbs()
    return (verb, *predicate[1:]) if known else predicate


@cache
def _common_verbs() -> set[str]:
    return {predicate.split()[0] for predicate in default_numbering().predicates}


def with_actions_as_verbs(outline: Outline) -> Outline:
    """Plan "a man standing on a rock" for "a standing man on a rock".

    An action that no preposition takes up stays an attribute if it is stated, and is else left out.
    """
    objects, relations = list(outline.objects), list(outline.relations)
    for number, obj in enumerate(outline.objects):
        for action in (words for words in obj.attributes if obj.wanted and words in ACTIONS):
            own = [n for n, r in enumerate(relations) if r.wanted and r.subject == number]
            said = any(relations[n].predicate[:1] == action for n in own)
            if own and not said and (first := relations[own[0]]).predicate[0] in PREPOSITIONS:
                relations[own[0]], said = first._replace(predicate=action + first.predicate), True
            if said or not obj.stated:
                others = tuple(words for words in objects[number].attributes if words != action)
                objects[number] = obj._replace(attributes=others)
    return outline._replace(objects=tuple(objects), relations=tuple(relations))


def attribute_rank(attribute: Words) -> int:
    """Order attributes as English does: "two large old brown wooden", and then any other."""
    groups = [NUMBERS, *map(str.split, ATTRIBUTE_GROUPS.values())]
    return next((n for n, group in enumerate(groups) if attribute[0] in group), len(groups))
