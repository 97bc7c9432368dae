"""The grammar of a whole English caption: its clauses, its verb, and what it says twice."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from itertools import combinations, pairwise, takewhile

from relgraph.language.english import (
    DETERMINERS,
    FUNCTION_WORDS,
    ONE,
    UNCOUNTED,
    countable,
    is_participle,
    is_plural,
    singular,
    singular_name,
    takes_plural_verb,
    word_set,
)
from relgraph.language.names import ACTORS, WORN
from relgraph.language.parsing import FILLERS, PLACES, name_and_attributes, noun_phrases

AUXILIARIES = word_set("is are was were has have can does do")
RELATIVES = word_set("that who which")
_BETWEEN_REPEATS = DETERMINERS | word_set("and of with")
ALSO_COUNTED = word_set("fruit cheese soup ground sky")  # "a blue sky"
ALSO_UNCOUNTED = word_set(
    "beer cake candy cereal chicken chocolate coffee corn cream fabric fish ham juice ketchup milk "
    "laundry mustard paper pie pizza popcorn salad sauce soap soda spinach sushi tea toast wine"
)


def be(noun: str) -> str:
    return "are" if takes_plural_verb(noun) else "is"


def has_verb(words: Sequence[str], names: Collection[str] = ()) -> bool:
    """Whether a finite verb is there: "a dog runs" has one, and "a dog running" has none."""
    phrases = noun_phrases(words, names)
    in_phrases = {place for start, stop, _ in phrases for place in range(start, stop)}
    after_phrases = {phrase.stop for phrase in phrases} - in_phrases - {len(words)}
    main = (word for before, word in pairwise(["", *words]) if before not in RELATIVES)
    return not AUXILIARIES.isdisjoint(main) or any(_is_verb(words[n]) for n in after_phrases)


def _is_verb(word: str) -> bool:
    other = word in FUNCTION_WORDS or word in FILLERS or word in PLACES or word.endswith("ly")
    return not (other or is_participle(word))


def with_verb(words: Sequence[str], names: Collection[str] = ()) -> list[str]:
    """Make a fragment a sentence: "a dog is running", "there is a dog with a ball"."""
    phrases = noun_phrases(words, names)
    if not phrases or has_verb(words, names):
        return list(words)
    subject, rest = words[: phrases[0].stop], words[phrases[0].stop :]
    verb = be(subject[-1])
    clothes = list(takewhile(lambda phrase: phrase.kind in WORN, phrases[1:]))
    if clothes and "".join(words[(end := clothes[-1].stop) :][:1]).endswith("ing"):
        return [*words[:end], verb, *words[end:]]  # "a man in a hat is running"
    if not phrases[0].start and rest[1:] and rest[0] in RELATIVES:
        return [*subject, *rest[1:]]
    if not phrases[0].start and rest and (rest[0].endswith("ing") or words[0] == "the"):
        if rest[0] == "with" and phrases[1:] and phrases[1].kind not in ACTORS:
            return [*subject, "has" if verb == "is" else "have", *rest[1:]]
        if rest[0] not in ("and", "of"):
            return [*subject, verb, *rest]
    return ["there", "is" if words[0] in ONE else verb, *words]


def clauses(words: Sequence[str], names: Collection[str] = ()) -> Iterator[Sequence[str]]:
    """Cut "a dog is on a bed and a cat is under it" where a new subject gets its own verb."""
    stops, start = {phrase.start: phrase.stop for phrase in noun_phrases(words, names)}, 0
    for place, word in enumerate(words[:-1]):
        if word in ("and", "while") and has_verb(words[start:place], names):
            subject_and_next = words[place + 1 : stops.get(place + 1, place) + 1]
            if words[place + 1] == "there" or has_verb(subject_and_next, names):
                yield words[start:place]
                start = place + 1
    yield words[start:]


def agrees(words: Sequence[str], names: Collection[str] = ()) -> bool:
    """Whether a clause's nouns have fitting articles, and its subject the right "is" or "are"."""
    phrases = noun_phrases(words, names)
    for start, stop, _ in phrases:
        noun, opener = words[stop - 1], words[start]
        mass = noun in UNCOUNTED and noun not in ALSO_COUNTED
        if opener in ONE and "of" not in words[start:stop] and (mass or takes_plural_verb(noun)):
            return False
        if opener == "the" and start == 2 and words[0] == "there":
            return False
        bare = opener not in DETERMINERS and "and" not in words[start - 1 : start]
        if bare and countable(noun) and noun not in ALSO_UNCOUNTED:
            return False
    if not phrases or "of" in words[: (stop := phrases[0].stop)]:
        return True
    first, second, *_ = *(word for word in words[stop:] if word not in RELATIVES), "", ""
    verb = second if first in ("is", "are") else first
    in_s = is_plural(verb) and verb not in FUNCTION_WORDS
    if in_s and (verb != first or takes_plural_verb(words[stop - 1])):  # "two dogs chases"
        return False
    return {"is", "are"} & {*words[:stop], first} <= {be(words[stop - 1])}


def count_repeats(words: Sequence[str]) -> int:
    """Count stutters: "pizza and pizza", "a fridge is open in the fridge".

    Two phrases with one name are none if attributes tell them apart, or the second is "another".
    """
    kept = [singular(word) for word in words if word not in _BETWEEN_REPEATS]
    doubled = {a for a, b in pairwise(kept) if a == b}
    phrases = (words[start:stop] for start, stop, _ in noun_phrases(words))
    named = [name_and_attributes(p) for p in phrases if {"another", "other"}.isdisjoint(p)]
    for (name, attributes), (other, others) in combinations(named, 2):
        same = singular_name(" ".join(name)) == singular_name(" ".join(other))
        if same and (attributes == others or not (attributes and others)):
            doubled.add(singular(name[-1]))
    return len(doubled)


def as_sentences(caption: str) -> str:
    """Give a caption a full stop, and capitals, but not to a word that has its own: "iPhone"."""

    def capitalised(word: re.Match[str]) -> str:
        return word[0].capitalize() if word[0].islower() else word[0]

    text = re.sub(r"(?:^|(?<=\. ))\S+", capitalised, caption)
    stop = "。" if text and unicodedata.east_asian_width(text[-1]) == "W" else "."
    return text if text.endswith((stop, "!", "?")) else text + stop
