"""Reading a JSON file a record at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import ijson

from relgraph.errors import InputError


def events(path: Path) -> Iterator[tuple[str, Any]]:
    return _stream(path, ijson.basic_parse)


def entries(path: Path) -> Iterator[tuple[str, Any]]:
    """The keys and values of a file that holds one object."""
    return _stream(path, ijson.kvitems, "")


def section(path: Path, key: str) -> Any:
    """The whole value of a top-level key, or None."""
    return next(_stream(path, ijson.items, key), None)


def rows(path: Path, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each row of the list under ``key``, or of a file that is a list, with its place in words."""
    number = 0
    for number, row in enumerate(_stream(path, ijson.items, f"{key}.item".lstrip(".")), start=1):
        yield f"record {number}" + (f" of {key}" if key else ""), row
    if not number and section(path, key) != []:
        raise ValueError(f"{key!r} is missing, or is not a list" if key else "it is not a list")


def _stream(path: Path, parse: Callable[..., Iterator[Any]], *prefix: str) -> Iterator[Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            source = SimpleNamespace(read=lambda size: file.read(size).encode())
            yield from parse(source, *prefix, use_float=True)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except ijson.JSONError as error:
        cause = " ".join(str(error).split("(right here)")[0].split())
        raise InputError(f"{path}: not valid JSON: {cause}") from error
