"""Print all that users may rely on, a line for each name, argument, flag, config key and choice.

    python tools/list_public.py > tests/fixtures/public.txt

The tests compare the two. Lines may be added to that file, and an argument may gain a default;
nothing that was released may leave it.
"""

import argparse
import dataclasses
import inspect
import typing
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any
from unittest import mock

from captioning.config import CaptionConfig
from relgraph.relations.config import RelationConfig
from relgraph.settings import shipped_configs

PACKAGES = ("relgraph", "captioning")
# Only PyG calls these, and it adds most of them to a layer's class when the first one is built.
PYGS_OWN = ("message", "collect", "propagate", "edge_collect", "edge_updater")


def public() -> list[str]:
    lines: list[str] = []
    for package, config in zip(PACKAGES, (RelationConfig, CaptionConfig), strict=True):
        lines += _names(package, import_module(package))
        lines += _commands(package)
        lines += (f"{package} train --config {name}" for name in shipped_configs(package))
        lines += _keys(f"{package} config ", config)
    return sorted(set(lines))


def _names(name: str, thing: Any) -> Iterator[str]:
    yield name
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from _names(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing):
        for cls in (cls for cls in thing.__mro__ if cls.__module__.startswith(PACKAGES)):
            for member in vars(cls):
                hidden = member.startswith("_") or member in PYGS_OWN
                if member in ("__init__", "__call__") or not hidden:
                    yield from _names(f"{name}.{member}", getattr(thing, member))
    elif inspect.isroutine(thing):
        arguments = inspect.signature(thing).parameters.values()
        for place, argument in enumerate(a for a in arguments if a.name != "self"):
            default = "" if argument.default is argument.empty else f"={argument.default!r}"
            where = "" if argument.kind is argument.KEYWORD_ONLY else f"{place}: "
            if not argument.name.startswith("_"):
                yield f"{name}({where}{argument.name}{default})"
            if argument.kind is argument.VAR_KEYWORD:  # a new keyword before it only adds a line
                keywords = sum(a.kind is a.KEYWORD_ONLY for a in arguments)
                yield from (f"{name}({place - n}: {argument.name})" for n in range(keywords + 1))


def _commands(program: str) -> Iterator[str]:
    spy = mock.patch.object(
        argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit
    )
    with spy as parse, suppress(SystemExit):
        import_module(f"{program}.cli").main([])
    for command, parser in parse.call_args.args[0]._actions[-1].choices.items():
        for place, action in enumerate(parser._get_positional_actions()):
            yield f"{program} {command} {place}: {action.metavar or action.dest}"
        for action in parser._get_optional_actions():
            for flag in set(action.option_strings) - {"-h", "--help"}:
                yield f"{program} {command} {flag}"
                yield from (f"{program} {command} {flag} {c}" for c in action.choices or ())


def _keys(prefix: str, kind: Any) -> Iterator[str]:
    if dataclasses.is_dataclass(kind):
        for key, hint in typing.get_type_hints(kind).items():
            yield prefix + key
            yield from _keys(f"{prefix}{key}.", hint)
    elif typing.get_origin(kind) is typing.Literal:
        yield from (f"{prefix[:-1]}: {choice}" for choice in typing.get_args(kind))
    else:
        for part in typing.get_args(kind):
            yield from _keys(prefix, part)


if __name__ == "__main__":
    print(*public(), sep="\n")
