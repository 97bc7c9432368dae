"""Finding the noun phrases of an English caption, by word lists and with no tagger."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from relgraph.io.relations.phrases import (
    ACTORS,
    BE,
    NEW_CLAUSE,
    PLURAL_ONLY,
    PREPOSITIONS,
    SINGULAR,
    singular,
    word_set,
)
from relgraph.regions.words import default_names

Words = tuple[str, ...]

ONE = word_set("a an one another this each")
NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
ARTICLES = word_set("a an the his her its their some another this these those each")
DETERMINERS = ARTICLES | ONE | {*NUMBERS, "several", "many"}
LINKING = PREPOSITIONS | BE | NEW_CLAUSE
LINKING |= word_set(
    "who that which there it they he she them him or has have had with without during together "
    "away all both also not n't can does do other's full close ready than like upon within"
)
COLOURS = word_set(
    "black white gray grey brown tan red orange yellow green blue purple pink silver gold"
)
PLACES = word_set("front top side middle back edge end bottom center corner rear")  # before "of"
AMOUNTS = word_set(
    "group couple pair bunch herd flock crowd pile stack row piece slice lot lots number variety "
    "set body line team assortment collection"
)
UNCOUNTED = word_set(
    "water grass snow ice sand dirt mud gravel hay smoke fog sky ground hair food meat bread rice "
    "broccoli lettuce cheese pasta soup fruit luggage graffiti clothing"
)
_KINDS = {"parts": "bodyparts", "scenery": "scene", "things": "other"}  # as Entities calls them
_TAKES_A = re.compile("uni(?!nt|mp|d)|us[beu]|ut[ei]|uri|uk|eu|ewe|one$|one-|once")
_TAKES_AN = re.compile("hour|hon[eo][sr]|heir")


class NounPhrase(NamedTuple):
    start: int
    stop: int
    kind: str


def listed_number(name: str) -> int | None:
    """The place among the default names of a noun or another word for it, singular or plural."""
    numbers = default_names().numbers
    return numbers.get(name, numbers.get(singular_name(name)))


def singular_name(name: str) -> str:
    rest, space, last = name.rpartition(" ")
    return rest + space + singular(last)


def kind_of(name: str) -> str:
    number = listed_number(name)
    kind = "things" if number is None else default_names().kinds[number]
    return _KINDS.get(kind, kind)


def is_plural(noun: str) -> bool:
    return singular(noun) != noun


def countable(noun: str) -> bool:
    return noun.isascii() and not (noun in PLURAL_ONLY or noun in UNCOUNTED or is_plural(noun))


def plural(noun: str) -> str:
    if not countable(noun) or noun in ("sheep", "fish", "deer"):
        return noun
    irregular = {one: many for many, one in SINGULAR.items()}
    regular = re.sub("(?<=[^aeiou])y$", "ie", re.sub("(s|sh|ch|x)$", r"\1e", noun)) + "s"
    return irregular.get(noun, regular)


def with_right_articles(words: Sequence[str]) -> list[str]:
    """Choose between "a" and "an" by the next word, unless that may be spelt out, as "suv" is."""
    result = list(words)
    for place, (word, after) in enumerate(pairwise(words)):
        if word in ("a", "an") and after not in LINKING and re.match("[a-z]{3}|ox$", after):
            vowel = (after[0] in "aeiou" and not _TAKES_A.match(after)) or _TAKES_AN.match(after)
            if vowel or len(after) > 3 or (after[1] in "aeiouy" and after != "suv"):
                result[place] = "an" if vowel else "a"
    return result


def name_and_attributes(phrase: Sequence[str], names: Collection[str] = ()) -> tuple[Words, Words]:
    """Split a noun phrase: "a red fire hydrant" is a "fire hydrant" that is "red"."""
    size = next((n for n in (3, 2) if len(phrase) >= n and _is_name(phrase[-n:], names)), 1)
    rest = (word for word in phrase[:-size] if word not in ARTICLES and word not in LINKING)
    return tuple(phrase[-size:]), tuple(dict.fromkeys(rest))


def noun_phrases(words: Sequence[str], names: Collection[str] = ()) -> list[NounPhrase]:
    """The phrases that end in a default name or one of ``names``, or start with a determiner."""
    phrases: list[NounPhrase] = []
    start = 0
    while start < len(words):
        stop = _phrase_end(words, start, names, bool(phrases) and phrases[-1].stop == start)
        if stop == start:
            start += 1
            continue
        if words[stop - 1] in PLACES and list(words[stop : stop + 1]) == ["of"]:
            start = stop
            continue
        first = start
        if phrases and phrases[-1].stop == start - 1 and words[start - 1] == "of":
            first = phrases.pop().start if words[start - 2] in AMOUNTS else start
        name, _ = name_and_attributes(words[start:stop], names)
        phrases.append(NounPhrase(first, stop, kind_of(" ".join(name))))
        start = stop
    return phrases


def _phrase_end(words: Sequence[str], start: int, names: Collection[str], after_noun: bool) -> int:
    """Where the phrase that begins at ``start`` ends; ``start`` if none begins there."""
    first = start
    while first < len(words) and words[first] in DETERMINERS:
        first += 1
    if first == len(words) or words[first] in LINKING:
        return start
    bare, noun = first == start, _is_name(words[first : first + 1], names)
    if bare and not _is_name(words[first : first + 2], names, 2):
        before, after = words[start - 1] if start else "", "".join(words[first + 1 : first + 2])
        verb = words[first].endswith(("ing", "s", "ly")) and not noun
        gerund = words[first].endswith("ing") and before in BE
        acts = after in ARTICLES and before in ("and", "to")
        if after_noun or verb or gerund or acts:
            return start
    stop = first + 1
    while stop < len(words) and _goes_on(words, start, stop, names):
        stop += 1
    while bare and stop > start and words[stop - 1] not in AMOUNTS:  # it must end in a name
        if _is_name(words[stop - 1 : stop], names) or _is_name(words[first:stop][-2:], names):
            break
        stop -= 1
    return stop


def _goes_on(words: Sequence[str], start: int, place: int, names: Collection[str]) -> bool:
    """Whether the word at ``place`` belongs to the phrase before it."""
    last, word, after = words[place - 1], words[place], "".join(words[place + 1 : place + 2])
    if last in ("and", ",") or _is_name((last, word), names):
        return True
    if word in ("and", ","):
        return last in COLOURS and after in COLOURS
    if word in LINKING or word in DETERMINERS or is_plural(last):
        return False
    follows_noun, noun = _is_name((last,), names) and last not in COLOURS, _is_name((word,), names)
    acts = follows_noun and kind_of(last) in ACTORS
    if is_plural(word):  # "a dog drinks", but "two water bottles"
        verb = words[start] in ONE and words[start + 1] not in ("few", "couple")
        return (noun and not follows_noun) or not (verb or (acts and not noun) or after in ARTICLES)
    if follows_noun and word in ("very", "taken", "just"):
        return False
    if word.endswith(("ing", "ed", "ly")) and (acts or not noun):  # "a snow covered hill"
        modifies = after not in LINKING | DETERMINERS and _is_name((after,), names)
        return modifies and not acts and not (follows_noun and word.endswith("ing"))
    return noun or not acts


def _is_name(words: Sequence[str], names: Collection[str], least: int = 1) -> bool:
    name = " ".join(words)
    return len(words) >= least and (
        _is_listed(name) or name in names or singular_name(name) in names
    )


@lru_cache(maxsize=2**16)
def _is_listed(name: str) -> bool:
    return listed_number(name) is not None
