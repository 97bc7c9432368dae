"""Lines and JSON lists, read a piece at a time."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import ijson

from relgraph.errors import InputError

MAX_LINE = 1_000_000  # characters in a line of a table, or in one JSON value
_MAX_DEPTH = 12_000
_QUOTE = re.compile(r'(?<!\\)"')


def _pieces(path: Path, size: int) -> Iterator[tuple[int, str]]:
    """Numbered lines, in pieces of at most ``size`` characters."""
    number = 1
    try:
        with path.open(encoding="utf-8-sig") as file:
            while piece := file.readline(size):
                yield number, piece
                number += piece.endswith("\n")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def _too_long(path: Path, line: int) -> InputError:
    return InputError(f"{path}, line {line}: runs past the limit of {MAX_LINE:,} characters")


def lines(path: Path) -> Iterator[tuple[int, str]]:
    for number, line in _pieces(path, MAX_LINE + 1):
        if len(line) > MAX_LINE:
            raise _too_long(path, number)
        yield number, line


def head(path: Path) -> list[tuple[int, str]]:
    """The first lines that are not blank, long ones in pieces: enough to tell the format by."""
    return list(islice((pair for pair in _pieces(path, 2**16) if pair[1].strip()), 50))


class _Feed:
    """Gives the parser at most a line at a time, so that its place in the file is known."""

    def __init__(self, path: Path) -> None:
        self.path, self.pieces = path, _pieces(path, 2**16)
        self.line, self.unquoted, self.depth = 1, 0, 0

    def read(self, size: int) -> bytes:
        if not size:
            return b""
        self.line, piece = next(self.pieces, (self.line, ""))
        # The parser takes quadratic time over one endless string, or endless nesting.
        self.unquoted = 0 if _QUOTE.search(piece) else self.unquoted + len(piece)
        if self.unquoted > MAX_LINE:
            raise _too_long(self.path, self.line)
        self.depth += sum(map(piece.count, "[{")) - sum(map(piece.count, "]}"))
        if self.depth > _MAX_DEPTH:
            raise InputError(f"{self.path}, line {self.line}: has too many open brackets")
        return piece.encode()


def json_items(path: Path, key: str = "") -> Iterator[tuple[str, Any]]:
    """The entries of the list under ``key``, or of the file itself, each after its place."""
    feed = _Feed(path)
    try:
        for number, row in enumerate(ijson.items(feed, f"{key}.item".lstrip(".")), 1):
            yield f"line {feed.line} ({key or 'list'} entry {number})", row
    except (ijson.JSONError, UnicodeDecodeError) as error:
        cause = error.args[0].decode(errors="replace") if type(error.args[0]) is bytes else error
        words = " ".join(str(cause).split("(right here)")[0].split())
        raise InputError(f"{path}, line {feed.line}: not valid JSON: {words}") from error
