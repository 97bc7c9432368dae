"""The names behind a graph's numbers, and the default lists by which graphs number them alike."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import yaml
from torch import Tensor

from relgraph.errors import InputError
from relgraph.files import read_json, read_text

UNKNOWN = -1
ATTRIBUTE_GROUPS = {
    "size": "large small",
    "age": "young old",
    "colour": "black white gray brown tan red orange yellow green blue purple pink blond",
    "material": "wooden metal plastic glass stone brick concrete leather wicker denim",
}
ATTRIBUTES = tuple(word for words in ATTRIBUTE_GROUPS.values() for word in words.split())
KINDS = ("classes", "predicates", "attributes")
_PACKAGE = Path(__file__).parent


@dataclass(frozen=True)
class Names:
    """The names behind a graph's integer labels."""

    classes: tuple[str, ...] = ()
    predicates: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()

    def of_class(self, label: int) -> str:
        return "unknown" if label == UNKNOWN else self.classes[label]

    def __repr__(self) -> str:
        return f"Names({', '.join(f'{len(names)} {kind}' for kind, names in vars(self).items())})"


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


def numbered(
    words: Sequence[str], known: Sequence[str], unknown: str | None = None
) -> tuple[Tensor, tuple[str, ...]]:
    """Number each word by its place in ``known``, and return that list with the new words added.

    The word ``unknown`` gets -1, unless it is listed.
    """
    names = list(known)
    numbers = {} if unknown is None else {unknown: UNKNOWN}
    numbers.update(zip(reversed(names), reversed(range(len(names))), strict=True))
    for word in words:
        if word not in numbers:
            numbers[word] = len(names)
            names.append(word)
    return torch.tensor([numbers[word] for word in words], dtype=torch.long), tuple(names)


def require_same_numbering(graphs: Iterable[tuple[object, Names]]) -> None:
    """Refuse to batch graphs, given by id and names, in which one number may mean two things.

    Numbering them anew would not do: the next batch would get other numbers. A list that only
    adds to another is refused too, since a graph in another batch may add something else.
    """
    first: dict[str, tuple[object, tuple[str, ...]]] = {}
    for image_id, names in graphs:
        for kind in KINDS:
            if not (listed := getattr(names, kind)):
                continue
            other_id, other = first.setdefault(kind, (image_id, listed))
            if listed is not other and listed != other:
                odd = sorted({*listed} ^ {*other})
                example = f" (only one lists {odd[0]!r})" if odd else ""
                raise InputError(
                    f"graphs {other_id} and {image_id} number their {kind} differently{example}, "
                    "so they cannot be batched; first call `graphs = relgraph.share_names(graphs)` "
                    "on all the graphs that you will use"
                )
