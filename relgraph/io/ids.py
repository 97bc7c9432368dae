"""Finding an image under another of its names."""

import re
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath
from typing import Generic, TypeVar

from relgraph.errors import InputError
from relgraph.io.photos import SUFFIXES

T = TypeVar("T")


def stem(name: str | int) -> str:
    """A name without its folders and, if it has a photo's suffix, without that."""
    path = PurePosixPath(str(name).replace("\\", "/"))
    return path.stem if path.suffix.lower() in SUFFIXES else path.name


def _flickr_id(name: str) -> str:
    """Flickr8k's names are a photo's number and ten more digits; Flickr30k's are the number."""
    return re.sub(r"^([0-9]{7,})_[0-9a-f]{10}$", r"\1", name)


def short_id(name: str | int) -> str:
    """``val2014/COCO_val2014_000000000042.jpg``, ``000000000042``, ``42.png`` and 42 give "42"."""
    number = re.fullmatch(r"(?:COCO_\w+_)?0*([0-9]+)", bare := stem(name))
    return number[1] if number else bare


class ByImage(Generic[T]):
    """Values by image: under the very name that is asked for, or else one with the same ``key``.

    Failing both, a Flickr8k name and its bare number find each other.
    """

    def __init__(
        self, items: Iterable[tuple[str | int, T]], key: Callable[[str], str] = short_id
    ) -> None:
        self._values, self._key = {str(name): value for name, value in items}, key
        self._names: dict[str, list[str]] = {}
        self._by_number: dict[str, list[str]] = {}
        for name in self._values:
            self._names.setdefault(own := key(name), []).append(name)
            if (number := _flickr_id(own)) != own:
                self._by_number.setdefault(number, []).append(name)

    def get(self, image_id: str | int) -> T | None:
        if str(image_id) in self._values:
            return self._values[str(image_id)]
        key = self._key(str(image_id))
        names = (
            self._names.get(key) or self._by_number.get(key) or self._names.get(_flickr_id(key), [])
        )
        if rival := next((n for n in names[1:] if self._values[n] != self._values[names[0]]), None):
            raise InputError(f"image {image_id} could be {names[0]} or {rival}")
        return self._values[names[0]] if names else None
