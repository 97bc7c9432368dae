"""What a caption says, in the default names, attributes and predicates."""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from relgraph.io.annotations import Box
from relgraph.language.english import BE, is_plural, participle, word_set
from relgraph.language.names import ACTORS, ATTRIBUTES, default_names, listed_number
from relgraph.language.names import ATTRIBUTE_GROUPS as GROUPS
from relgraph.language.parsing import MARKED, Phrase, mark_up, parse
from relgraph.relations.predicates import starter_wordings

SAME = {"big": "large", "huge": "large", "giant": "large", "little": "small", "tiny": "small"}
SAME |= {"older": "old", "elderly": "old", "grey": "gray", "blonde": "blond", "wood": "wooden"}
SAME |= {"steel": "metal", "cement": "concrete", "asleep": "sleeping", "napping": "sleeping"}
ACTIONS = word_set(GROUPS["action"])
POSTURES = word_set("sitting standing lying resting setting")  # said of things, they mean nothing
PATHS = word_set("down along through across into up past")  # which go with the subject's verb
# These imply a listed predicate without meaning the same, so only training takes them for it.
IMPLIED = dict.fromkeys(("down", "along", "onto", "on side of", "on the side of"), "on")
IMPLIED |= {"through": "in", "sleep next to": "next to", "posing in front of": "in front of"}
PLURALS = word_set("people group couple crowd herd flock cattle")
# A caption's "picture" is mostly the photo itself, or one that is being taken.
THE_PHOTO = re.compile(
    r"^.{0,35}?\b(picture|photo|photograph|image|view|shot|close.?up) (of|shows|showing) "
    r"|\b(picture|photo|photograph)s?\b(?! (on|hanging|frame|above))"
)


class Mention(NamedTuple):
    name: int
    attributes: list[int]
    plural: bool
    boxes: Sequence[Box]
    """Where it is, in shares of the photo, if Entities says."""


class Caption(NamedTuple):
    mentions: list[Mention]
    triples: list[tuple[int, str, int]]
    """Between mentions."""


@cache
def training_wordings() -> dict[str, str]:
    """Map a data set's wording to the predicate that it teaches."""
    return starter_wordings() | IMPLIED


def read_caption(
    text: str, predicates: Collection[str] = (), boxes: Mapping[str, Sequence[Box]] | None = None
) -> Caption:
    """Parse a caption. With Entities' markup, ``boxes`` has those of each chain.

    A path without a verb, as in "riding a bike down a road", takes its subject's last verb if that
    gives one of the ``predicates``.
    """
    if not MARKED.search(text):
        text = mark_up(re.findall("[a-z]+(?:-[a-z]+)*|'s|,", THE_PHOTO.sub(" ", text.lower())))
    phrases, said = parse(text)
    names = {phrase: name for phrase in phrases if (name := name_of(phrase.words)) is not None}
    places, verbs = {phrase: place for place, phrase in enumerate(names)}, _next_verbs(text)
    triples = []
    for subject, predicate, obj in said:
        first, _, rest = predicate.partition(" ")
        if subject.kind not in ACTORS and first in POSTURES and rest:
            predicate = rest
        elif predicate in PATHS:
            joined = (f"{verb} {predicate}" for verb in reversed(verbs[subject.chain]))
            predicate = next((words for words in joined if words in predicates), predicate)
        verbs[subject.chain].append(predicate.partition(" ")[0])
        if subject in places and obj in places:
            triples.append((places[subject], predicate, places[obj]))
    mentions = [
        Mention(
            name,
            _attributes(phrase, name, verbs[phrase.chain]),
            is_plural(phrase.words[-1]) or not PLURALS.isdisjoint(phrase.words),
            (boxes or {}).get(phrase.chain, ()),
        )
        for phrase, name in names.items()
    ]
    return Caption(mentions, triples)


def name_of(words: Sequence[str]) -> int | None:
    """Find the default name in which a phrase ends, but for a participle: "a pizza cut"."""
    for stop in (len(words), len(words) - 1):
        for start in range(max(stop - 3, 0), stop):
            if (number := listed_number(" ".join(words[start:stop]))) is not None:
                return number
        if not re.fullmatch(".+(ed|ing)|cut|taken|made|lit|full", words[-1]):
            break
    return None


def _next_verbs(marked: str) -> dict[str, list[str]]:
    """List, for each chain, the word that follows its phrase, in the form of a participle."""
    verbs: dict[str, list[str]] = {}
    for match in MARKED.finditer(marked):
        after = (w for w in marked[match.end() :].lower().split() if w not in BE | {"that", "who"})
        word = next(after, "")
        verbs.setdefault(match[1], []).extend([participle(word)] if word.isalpha() else [])
    return verbs


def _attributes(phrase: Phrase, name: int, verbs: Sequence[str]) -> list[int]:
    listed = default_names()
    words = {SAME.get(word, word) for word in phrase.words[:-1]} - set(listed.names[name].split())
    words |= ACTIONS & {SAME.get(verb, verb) for verb in verbs}
    if listed.kinds[name] not in ACTORS:
        words -= ACTIONS - {"flying", "parked", "docked"}
    return [number for number, word in enumerate(ATTRIBUTES) if word in words]
