"""The noun phrases of an English caption and the triples between them, by word lists alone."""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from relgraph.language.english import (
    ARTICLES,
    BE,
    COLOURS,
    DETERMINERS,
    FUNCTION_WORDS,
    INFLECTION,
    LINKING,
    NEW_CLAUSE,
    ONE,
    PREPOSITIONS,
    Words,
    is_plural,
    singular_name,
    word_set,
)
from relgraph.language.names import ACTORS, WORN, kind_of, listed_number

MARKED = re.compile(r"\[/EN#(\d+)/(\w+)[^\s\]]*([^\]]*)\]")  # Flickr30k Entities' markup
ENTITIES_KINDS = {"bodyparts": "parts", "scene": "scenery"}  # those that we call otherwise
MAX_PREDICATE_WORDS = 4
FILLERS = word_set("who that which there also all both just very together high fast he she it they")
PLACES = word_set("front top side middle back edge end bottom center corner rear")  # before "of"
SIDES = word_set(
    "left right middle leftmost rightmost nearest closest furthest farthest biggest largest "
    "smallest tallest shortest"
)
AMOUNTS = word_set(
    "group couple pair bunch herd flock crowd pile stack row piece slice lot lots number variety "
    "set body line team assortment collection"
)


class NounPhrase(NamedTuple):
    start: int
    stop: int
    kind: str


def name_and_attributes(phrase: Sequence[str], names: Collection[str] = ()) -> tuple[Words, Words]:
    """Split a noun phrase: "a red fire hydrant" is a "fire hydrant" that is "red"."""
    size = next((n for n in (3, 2) if len(phrase) >= n and _is_name(phrase[-n:], names)), 1)
    rest = (word for word in phrase[:-size] if word not in ARTICLES and word not in LINKING)
    return tuple(phrase[-size:]), tuple(dict.fromkeys(rest))


def noun_phrases(words: Sequence[str], names: Collection[str] = ()) -> list[NounPhrase]:
    """Find the phrases that end in a default name or one of ``names``, or have a determiner."""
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


def said_names(words: Sequence[str], names: Collection[str] = ()) -> list[str]:
    """List the last default name, or one of ``names``, in each noun phrase that has any.

    So "a baby elephant at a train station" has neither a baby nor a train.
    """
    found = []
    for start, stop, _ in noun_phrases(words, names):
        heads = (name_and_attributes(words[start:end], names)[0] for end in range(stop, start, -1))
        if head := next((head for head in heads if _is_name(head, names)), None):
            found.append(" ".join(head))
    return found


def is_description(words: Sequence[str]) -> bool:
    """Whether the words pick out one object, as "left dog" and "man holding bat" do."""
    first, *rest = words or [""]
    placed = any(word in SIDES | PREPOSITIONS - {"of"} for word in words)
    acts = any(word.endswith("ing") for word in rest[:-1]) and not _is_name(rest, ())
    return bool(rest) and not _is_name(words, ()) and (first == "the" or placed or acts)


def _phrase_end(words: Sequence[str], start: int, names: Collection[str], after_noun: bool) -> int:
    """Find where the phrase that begins at ``start`` ends; ``start`` if none begins there."""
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
    if word in FUNCTION_WORDS or is_plural(last):
        return False
    if _is_name(words[place : place + 2], names, 2):  # "a glass cutting board"
        return True
    follows_noun, noun = _is_name((last,), names) and last not in COLOURS, _is_name((word,), names)
    acts = follows_noun and kind_of(last) in ACTORS
    if is_plural(word):  # "a dog drinks", but "two water bottles"
        verb = words[start] in ONE and words[start + 1] not in ("few", "couple")
        return (noun and not follows_noun) or not (verb or (acts and not noun) or after in ARTICLES)
    if follows_noun and word in ("very", "taken", "just"):
        return False
    if word.endswith(("ing", "ed", "ly")) and (acts or not noun):  # "a snow covered hill"
        modifies = after not in FUNCTION_WORDS and _is_name((after,), names)
        return modifies and not acts and not (follows_noun and word.endswith("ing"))
    return noun or not acts


def _is_name(words: Sequence[str], names: Collection[str], min_words: int = 1) -> bool:
    name = " ".join(words)
    return len(words) >= min_words and (
        listed_number(name) is not None or name in names or singular_name(name) in names
    )


def mark_up(words: Sequence[str], names: Collection[str] = ()) -> str:
    """Join a caption's words, with its noun phrases marked up for :func:`parse`."""
    marked = list(words)
    for chain, (start, stop, kind) in enumerate(noun_phrases(words, names), start=1):
        marked[start] = f"[/EN#{chain}/{kind} {marked[start]}"
        marked[stop - 1] += "]"
    return " ".join(marked)


class Phrase(NamedTuple):
    """A marked-up noun phrase."""

    chain: str
    """The same number in every phrase, of any of a photo's captions, that means the same thing."""
    kind: str
    words: tuple[str, ...]

    @property
    def head(self) -> str:
        """Its last word, in the singular."""
        singular, _ = INFLECTION.get()
        return singular(self.words[-1])


def parse(
    caption: str, literal: bool = False
) -> tuple[list[Phrase], list[tuple[Phrase, str, Phrase]]]:
    """Return a marked-up caption's phrases, and the (subject, predicate, object) triples in it.

    The predicate is what stands between two phrases. The hard part is its subject: in "a man in a
    red shirt is riding a bike", the man rides and the shirt does not.

    A ``literal`` predicate keeps the caption's own words: "rides" for "riding", "in" for "wearing".
    """
    phrases: list[Phrase] = []
    triples: list[tuple[Phrase, str, Phrase]] = []
    actors: list[Phrase] = []  # the subjects of the clause
    wearer, end = None, 0
    for match in MARKED.finditer(caption):
        chain, kind, text = map(str.lower, match.groups())
        phrase = Phrase(chain, ENTITIES_KINDS.get(kind, kind), tuple(text.split()))
        between, end = caption[end : match.start()].lower().split(), match.end()
        if phrase.kind == "notvisual" or not phrase.words:
            continue
        predicate = _predicate(between, phrase.kind)
        if not phrases:
            actors = [phrase]
        elif predicate:
            before, verb = phrases[-1], predicate.split()[0] not in PREPOSITIONS
            acts = verb or phrase.kind == "scenery" != before.kind  # "throws a ball in a park"
            new_clause = BE.union(NEW_CLAUSE).intersection(between) and "who" not in between
            if before.kind in WORN and (not verb or predicate == "wearing") and wearer:
                subjects = [wearer]
            elif new_clause or _is_finite(between) or (acts and before.kind not in ACTORS):
                subjects = actors
            else:
                subjects = actors if before in actors else [before]
            if phrase.kind in WORN:
                subjects = subjects[-1:]
            said = " ".join(_last_clause(between)) if literal else predicate
            triples += [(subject, said, phrase) for subject in subjects]
        elif set(between) <= {"and", ","} and triples and triples[-1][2] == phrases[-1]:
            if phrase.kind in ACTORS and phrases[-1].kind not in ACTORS:
                actors = [phrase] if phrases[-1].kind not in WORN else [*actors, phrase]
            else:  # "in a shirt and a hat"
                triples.append((*triples[-1][:2], phrase))
        elif phrase.kind in ACTORS:
            actors = [*actors, phrase] if set(between) <= {"and", ","} else [phrase]
        wearer = phrase if phrase.kind in ACTORS else wearer
        phrases.append(phrase)
    return phrases, [triple for triple in triples if triple[0].chain != triple[2].chain]


def _is_finite(between: list[str]) -> bool:
    """Whether the words begin with a verb of the clause's subject: "a man with a dog rides"."""
    first = between[0]
    return first not in PREPOSITIONS | FILLERS and not first.endswith(("ing", "ed"))


def _last_clause(between: list[str]) -> list[str]:
    start = max((i + 1 for i, word in enumerate(between) if word in NEW_CLAUSE), default=0)
    words = [w for w in between[start:] if w not in BE | FILLERS and not re.fullmatch("...+ly", w)]
    if "to" in words[:-1] and words[-1] not in PREPOSITIONS:  # "jumps to catch"
        words = words[len(words) - words[::-1].index("to") :]
    return words


def _predicate(between: list[str], kind: str) -> str | None:
    """Take the last clause before a phrase of this ``kind``, and put its verb in "-ing"."""
    words = _last_clause(between)
    if not 0 < len(words) <= MAX_PREDICATE_WORDS or not all(word.isalpha() for word in words):
        return None
    _, participle = INFLECTION.get()
    text = " ".join([participle(words[0]), *words[1:]])
    return "wearing" if kind == "clothing" and text in ("in", "with", "dressed in") else text
