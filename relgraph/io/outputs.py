"""Which files a command may replace: its own, others only when told to, and never an input.

A file is known for ours by its mark or, if it has none, by what earlier releases wrote into it.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from relgraph.errors import InputError
from relgraph.files import read_json, real_path

MARK = "relgraph, with Matplotlib"  # as the creator of a picture
SHEET = "relgraph contact sheet"  # the title in its file
_WRITTEN = {"version", "classes", "predicates", "edge_order", "cells", "recipe"}  # in graph files
_SIGNS = {  # Matplotlib signs its pictures; the resolution, fonts and colours are `draw_graph`'s
    ".png": [rb"\A\x89PNG.{0,60}Software\0Matplotlib.{0,200}pHYs\0\0\x18\x9b"],
    ".svg": [rb"\A<\?xml[^>]*>\s*<!DOCTYPE svg", rb"Matplotlib", rb"#ffb000|>no objects found<"],
    ".pdf": [
        rb"/Creator \(Matplotlib",
        rb"/Subtype /Image",
        rb"/CIDFontType2",
        rb"Sans-(Bold|Obl)",
    ],
    ".graphml": [rb"\A<\?xml[^>]*>\s*<graphml xmlns=", rb'for="graph" attr\.name="image_id"'],
    ".dot": [rb'\Adigraph ".*?" {\r?\n  node \[shape=box, style=rounded\];'],
    ".html": [rb"\A<!doctype html>.{0,500}<title>Captions, explained</title>"],
}
_LARGEST = 2**27  # bytes; no file of ours comes near it


def require_free(
    paths: Iterable[Path],
    inputs: Iterable[str | Path | None] = (),
    overwrite: bool = False,
    is_own: Callable[[Path], bool] | None = None,
) -> None:
    """Refuse to write ``paths`` if that would lose anything. Call it before any work is done.

    An input that is a folder stands for all the files in it that are not this command's own.
    """
    if not (taken := [path for path in paths if os.path.lexists(path)]):
        return
    read, foreign = {_identity(path) for path in inputs if path} - {None}, []
    for path in taken:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: is a folder or a device, where a file is to be written")
        if _identity(path) in read:
            raise InputError(f"{path}: is one of the files being read; write somewhere else")
        if not _passes(is_own or is_output, path):
            if folder := next((p for p in real_path(path).parents if _identity(p) in read), None):
                raise InputError(f"{path}: is in {folder}, which is being read; write elsewhere")
            foreign.append(path)
    if foreign and not overwrite:
        edited = _passes(lambda path: "digest" in read_json(path), foreign[0])
        cause = "has been edited" if edited else "exists, and was not written by this command"
        more = f", and {len(foreign) - 1} more files are in the way" if foreign[1:] else ""
        raise InputError(f"{foreign[0]}: {cause}{more}; write elsewhere, or add --overwrite")


def is_output(path: Path) -> bool:
    """Whether this is a picture, an export or a page of ours, or a graph file as it was written."""
    if (suffix := path.suffix.lower()) == ".json":
        return _passes(lambda path: _is_untouched(read_json(path)), path)
    return suffix in _SIGNS and _passes(_is_drawn, path)


def _is_drawn(path: Path) -> bool:
    suffix = path.suffix.lower()
    start = rb"\A<\?xml[^>]*>\s*<!DOCTYPE svg.*" * (suffix == ".svg")  # which an editor rewrites
    if suffix in (".png", ".svg", ".pdf") and _has(path, [start + MARK.encode()]):
        return True
    if not (signed := _has(path, _SIGNS[suffix])) or suffix != ".png":
        return signed
    with Image.open(path) as picture:  # it has the first box's colour, or no graph on the right
        pixels = np.asarray(picture.convert("RGB"))
    return bool((pixels == (0xFF, 0xB0, 0)).all(-1).any() or (pixels[:, -240:] == 0xFF).all())


def is_sheet(path: Path) -> bool:
    """An earlier contact sheet may lie among the photos. A PNG's title comes before its pixels."""
    size = {".png": 512, ".svg": 2048, ".pdf": -1}.get(path.suffix.lower())
    return bool(size) and _passes(lambda path: _has(path, [SHEET.encode()], size), path)


def digest(content: Mapping[str, Any]) -> str:
    """Changes with any edit of a graph file, but not with its spacing or the order of its keys."""
    rest = {key: value for key, value in content.items() if key != "digest"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()[:16]


def _is_untouched(content: dict[str, Any]) -> bool:
    """An edit of a file from before there were digests cannot be told."""
    if "digest" in content:
        return content["digest"] == digest(content)
    return content.keys() >= _WRITTEN


def _has(path: Path, signs: list[bytes], size: int | None = -1) -> bool:
    with path.open("rb") as file:
        content = file.read(size)
    return all(re.search(sign, content, re.DOTALL) for sign in signs)


def _passes(test: Callable[[Path], bool], path: Path) -> bool:
    """A file that cannot be read, or has another layout, fails."""
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        return path.is_file() and path.stat().st_size < _LARGEST and test(path)
    return False


def _identity(path: str | Path) -> tuple[int, int] | None:
    """The same for any link to a file, and any spelling of its name."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
