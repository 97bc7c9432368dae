"""The default names and their kinds, and the one rule for whether two names mean one thing."""

from enum import IntEnum, auto
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import yaml

from relgraph.files import read_json, read_text
from relgraph.language.english import singular_name
from relgraph.numbering import Names

ATTRIBUTE_GROUPS = {
    "size": "large small",
    "age": "young old",
    "colour": "black white gray brown tan red orange yellow green blue purple pink blond",
    "material": "wooden metal plastic glass stone brick concrete leather wicker denim",
    "action": "standing sitting lying sleeping walking running jumping flying swimming grazing "
    "eating cooking skiing snowboarding surfing skateboarding parked docked",
}
ATTRIBUTES = tuple(word for words in ATTRIBUTE_GROUPS.values() for word in words.split())
ACTORS, WORN = ("people", "animals"), ("clothing", "parts")  # kinds
KIND_WORDS = {
    "person": "people",
    "animal": "animals",
    "clothing": "clothing",
    "clothes": "clothing",
}
MIN_ALIKE_COSINE = 0.58
_PACKAGE = Path(__file__).parent.parent


class NameList(NamedTuple):
    names: tuple[str, ...]
    kinds: tuple[str, ...]
    """Each name's: people, animals, clothing, parts, scenery or things."""
    numbers: dict[str, int]
    """The place of each name, and of each other word for it."""


@cache
def default_names() -> NameList:
    listed = yaml.safe_load(read_text(_PACKAGE / "starter_objects" / "names.yaml"))
    rows = [(entry.split("/"), kind) for kind, entries in listed.items() for entry in entries]
    return NameList(
        tuple(words[0] for words, _ in rows),
        tuple(kind for _, kind in rows),
        {word: number for number, (words, _) in enumerate(rows) for word in words},
    )


@cache
def default_numbering() -> Names:
    """The lists of a graph that the default models make."""
    predicates = read_json(_PACKAGE / "starter" / "labels.json")["predicates"]
    return Names(default_names().names, tuple(predicates), ATTRIBUTES)


@lru_cache(maxsize=2**16)
def listed_number(name: str) -> int | None:
    """The place among the default names of a noun or another word for it, singular or plural."""
    numbers = default_names().numbers
    return numbers.get(name, numbers.get(singular_name(name)))


def kind_of(name: str, unlisted: str = "things") -> str:
    number = listed_number(name)
    return unlisted if number is None else default_names().kinds[number]


class Match(IntEnum):
    """How well a word suits a thing of some name, from worst to best."""

    NONE = auto()
    RELATED = auto()  # "soccer ball" for a tennis ball, "man" for a person
    BROADER = auto()  # "ball" for a tennis ball, "surfer" for a man
    ALIKE = auto()  # a detector may give both to one thing: "van" for a truck, "boy" for a man
    KIND = auto()  # "animal" for a dog
    SYNONYM = auto()  # "bike" for a bicycle
    SAME = auto()  # "dogs" for a dog


def match(said: str, name: str, cosine: float | None = None) -> Match:
    """Judge whether ``said`` means a thing called ``name``. Both are in lower case.

    Each caller compares the result with the worst match that it accepts. Names are only found
    ``ALIKE`` if the ``cosine`` of their text vectors is given.
    """
    if not (said and name):
        return Match.NONE
    first, second = listed_number(said), listed_number(name)
    kind, same_kind = kind_of(name), kind_of(said) == kind_of(name)
    said, name = singular_name(said), singular_name(name)
    if said == name:
        return Match.SAME
    if first is not None and first == second:
        return Match.SYNONYM
    if KIND_WORDS.get(said) == kind:
        return Match.KIND
    if cosine is not None and same_kind and (kind == "people" or cosine > MIN_ALIKE_COSINE):
        return Match.ALIKE
    if same_kind and (name.endswith(f" {said}") or first == listed_number("person")):
        return Match.BROADER  # the kind keeps a hot dog from being a dog
    anyone = {first, second} & {listed_number("person"), listed_number("child")}
    if (same_kind and anyone) or said.rpartition(" ")[2] == name.rpartition(" ")[2]:
        return Match.RELATED
    return Match.NONE


def may_mean(said: str, name: str) -> bool:
    """Whether two names are related at all. Any person may go by any word for one."""
    people = kind_of(said) == kind_of(name) == "people"
    return people or max(match(said, name), match(name, said)) > Match.NONE
