"""What every reader gives, and the checks that a row passes in any format."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from relgraph.errors import InputError

log = logging.getLogger(__name__)

MAX_CAPTION = 10_000  # characters
_MAX_WARNINGS = 20
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
SPLITS = {
    name: split
    for split, names in (
        ("train", "train training restval"),
        ("val", "val valid validation dev"),
        ("test", "test testing"),
    )
    for name in names.split()
}


@dataclass(slots=True)
class CaptionedImage:
    image_id: str
    file_name: str
    captions: list[str] = field(default_factory=list)
    split: str | None = None
    numbered: bool = False
    """Whether the file gave the id as an integer."""
    tokens: list[list[str]] | None = None
    """The file's own tokens for each caption, where it has them."""

    @property
    def typed_id(self) -> str | int:
        """The id as a results file must give it."""
        return int(self.image_id) if self.numbered else self.image_id


class Rows:
    """Names a corrupt row by file, line and id, and stops there or skips it.

    ``skip`` is ``None`` for a file whose rows the user cannot choose to skip.
    """

    def __init__(self, path: Path, skip: bool | None = None) -> None:
        self.path, self.skip, self.skipped = path, skip, 0

    @contextmanager
    def check(self, place: str, image_id: object = None) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (KeyError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            image = "" if image_id in (None, "") else f", image {str(image_id)[:80]}"
            message = f"{self.path}, {place}{image}: {cause}"
            if not self.skip:
                advice = "" if self.skip is None else " (--skip-corrupt skips such rows)"
                raise InputError(message + advice) from error
            self.skipped += 1
            if self.skipped <= _MAX_WARNINGS:
                log.warning("skipping %s", message)

    def skip_title(self, start: Sequence[tuple[int, str]], first: int) -> None:
        if any(number < first and line.strip(",;|\t\n ") for number, line in start):
            log.warning("%s: skipping what comes before line %d as a title", self.path, first)


def shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def peek(row: object, *keys: str) -> Any:
    """The first of ``keys`` that a row has a value for, even if the row is corrupt."""
    values = map(row.get, keys) if isinstance(row, dict) else ()
    return next((value for value in values if value is not None), None)


def as_object(row: object) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise ValueError(f"expected an object, not {shown(row)}")
    return row


def as_id(value: object) -> tuple[str, bool]:
    """An id as text, and whether it was an integer. Data frames write ``42`` as ``42.0``."""
    if type(value) is int:
        return str(value), True
    if isinstance(value, float | Decimal) and abs(float(value)) < 2**53 and value == int(value):
        return str(int(value)), True
    if isinstance(value, str) and value.strip():
        return value.strip(), False
    raise ValueError(f"an id must be text or an integer, not {shown(value)}")


def as_file_name(value: object) -> str:
    """With ``/`` between folders, as photos' ids have, wherever the file was written."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"the file name is {shown(value)}")
    return value.strip().replace("\\", "/").removeprefix("./")


def as_caption(value: object) -> str:
    """A caption on one line, with single spaces. It may be empty."""
    if not isinstance(value, str):
        raise ValueError(f"the caption is {shown(value)}, not text")
    if len(value) > MAX_CAPTION:
        raise ValueError(
            f"the caption has {len(value):,} characters, and the limit is {MAX_CAPTION:,}"
        )
    if "\0" in value or _HALF_CHARACTER.search(value):
        raise ValueError(f"the caption holds a broken character: {shown(value)}")
    return " ".join(value.split())


def as_split(value: object) -> str | None:
    name = "" if value is None else str(value).strip().lower()
    if name and name not in SPLITS:
        raise ValueError(f"the split is {shown(value)}, not train, val or test")
    return SPLITS.get(name)
