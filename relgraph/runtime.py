"""Small things that every long job needs: a device, batches and a progress bar."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

import torch
from tqdm import tqdm

T = TypeVar("T")


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(islice(iterator, size)):
        yield chunk


def progress(items: Iterable[T], title: str, unit: str) -> tqdm:
    """A bar on stderr that shows only on a terminal, and only once the job has taken a second."""
    return tqdm(items, desc=title, unit=unit, delay=1, disable=None, leave=False)
