"""Completing the data sets that a config or the flags name: their paths, options and stores."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from captioning.config import CaptionSet
from captioning.data.readers import Columns, as_columns
from relgraph.errors import InputError
from relgraph.files import as_path, real_path


def resolved(source: CaptionSet) -> CaptionSet:
    """Check that a data set is complete, and make its paths absolute."""
    if source.synthetic:
        if source.captions or source.photos:
            raise InputError(
                "a synthetic data set takes no captions or photos; use another --config"
            )
    elif not source.photos and not source.store:
        raise InputError(
            f"{source.captions or 'a data set'}: needs its images too: give --photos or --store"
        )
    for path in (source.captions, source.photos, source.entities):
        if path and not Path(path).exists():
            raise InputError(f"{path}: no such file or folder")
    captions, photos, store, entities = (
        path and str(real_path(path))
        for path in (source.captions, source.photos, source.store, source.entities)
    )
    return replace(source, captions=captions, photos=photos, store=store, entities=entities)


def given_set(
    captions: str | Path | None,
    photos: str | Path | None,
    store: str | Path | None,
    entities: str | Path | None,
    skip_corrupt: bool,
    columns: Columns = None,
) -> CaptionSet:
    """What the flags of ``train`` and ``eval``, or their arguments in Python, say of the data."""
    captions, photos, store, entities = (
        str(as_path(path)) if path else None for path in (captions, photos, store, entities)
    )
    return CaptionSet(
        captions,
        photos,
        store,
        skip_corrupt=skip_corrupt,
        entities=entities,
        columns=as_columns(columns) or None,
    )


def read_as(data: list[CaptionSet], given: CaptionSet) -> list[CaptionSet]:
    """Apply ``--skip-corrupt`` and ``--columns``."""
    changes = {key: value for key in ("skip_corrupt", "columns") if (value := getattr(given, key))}
    return [replace(source, **changes) for source in data]


def with_paths(data: list[CaptionSet], given: CaptionSet) -> CaptionSet:
    """Complete the one data set in ``data`` with the paths given, or replace several with them."""
    if len(data) != 1:
        return given
    paths: dict[str, Any] = {"captions": given.captions or data[0].captions}
    same_photos = (
        given.photos and data[0].photos and real_path(given.photos) == real_path(data[0].photos)
    )
    if given.store or (given.photos and not same_photos):  # a store goes with its own photos
        paths |= {"photos": given.photos, "store": given.store}
    return replace(data[0], **paths)


def has_captions(source: CaptionSet) -> bool:
    return bool(source.captions or source.synthetic)


def with_stores(data: Sequence[CaptionSet], run: Path) -> list[CaptionSet]:
    """Give each data set that names no store one inside the run."""
    return [
        replace(source, store=source.store or str(run / "stores" / str(number)))
        for number, source in enumerate(data)
    ]
