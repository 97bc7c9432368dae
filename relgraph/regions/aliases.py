"""The user's words for things: names with their prompts, names to change, and names to drop."""

import re
from collections.abc import Mapping, Sequence

from relgraph.errors import InputError
from relgraph.language.english import plain_name

MAX_NAMES = 10_000
_PAIR = re.compile(r"([^=]*[^=\s])\s*=\s*([^=\s][^=]*)")

Aliases = Sequence[str] | Mapping[str, str]
"""Words such as ``["person", "deck=skateboard"]``, or a mapping: ``{"deck": "skateboard"}``."""


def listed(given: Sequence[str], what: str) -> list[str]:
    """Tidy a list of words. One string has commas between them."""
    words = re.split("[,;]", given) if isinstance(given, str) else list(given)
    if not all(isinstance(word, str) for word in words):
        raise InputError(f'{what} must be a list of words, such as ["cup", "lamp"], not {words!r}')
    return [plain_name(word) for word in words if word.strip()]


def _pairs(given: Aliases, what: str) -> list[tuple[str, str]]:
    """Split each entry at its ``=``. One without is paired with itself."""
    if not isinstance(given, Mapping):
        matches = ((word, _PAIR.fullmatch(word)) for word in listed(given, what))
        return [(match[1], match[2]) if match else (word, word) for word, match in matches]
    keys, values = listed(list(given), what), listed(list(given.values()), what)
    if not len(keys) == len(values) == len(given):
        raise InputError(f"{what} has a blank word: {dict(given)!r:.100}")
    return list(zip(keys, values, strict=True))


def _one_each(pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    table: dict[str, str] = {}
    for name, other in pairs:
        if table.setdefault(name, other) != other:
            raise InputError(f"{name!r} is paired with both {table[name]!r} and {other!r}")
    return table


def names_and_prompts(given: Aliases) -> tuple[list[str], list[str] | None]:
    pairs = _pairs(given, "names")
    if halves := [name for name, prompt in pairs if name == prompt and name.endswith("=")]:
        raise InputError(f"{halves[0]!r} lacks the words to look for, as in deck=skateboard")
    return tidy_names([name for name, _ in pairs], [prompt for _, prompt in pairs])


def tidy_names(names: list[str], prompts: list[str] | None) -> tuple[list[str], list[str] | None]:
    """Spell each name and prompt in one way. There are no prompts if they equal the names."""
    names = listed(names, "names")
    prompts = listed(prompts, "prompts") if prompts else names
    if len(prompts) != len(names):
        raise InputError(f"there are {len(names)} names but {len(prompts)} prompts")
    table = _one_each(list(zip(names, prompts, strict=True)))
    if not 0 < len(table) <= MAX_NAMES:
        raise InputError(f"there are {len(table):,} names to look for; give 1 to {MAX_NAMES:,}")
    names, prompts = list(table), list(table.values())
    return names, None if prompts == names else prompts


def renamings(given: Aliases) -> list[str]:
    """Spell each change as ``old=new``."""
    table = _one_each(_pairs(given, "rename"))
    for old, new in table.items():
        if old == new or "=" in old:
            raise InputError(f"rename takes an old name and a new one, as in cup=mug, not {old!r}")
    return [f"{old}={new}" for old, new in table.items()]
