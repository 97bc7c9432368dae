"""Finding each image of a caption file among photos, or in a store."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from captioning.data.readers import CaptionedImage
from relgraph.io.ids import short_id
from relgraph.io.photos import match_photos
from relgraph.io.store import RegionStore

IMPORTED = "imported"


def among_photos(
    images: Iterable[CaptionedImage], photos: Mapping[str, Path | None]
) -> list[str | None]:
    """Each image's id among ``photos``. Either side may have more folders in front, not others."""
    names = [image.file_name for image in images]
    found = {name: key for key, name in match_photos(photos, names).items() if _agree(name, key)}
    return [found.get(name) for name in names]


def _agree(name: str, key: str) -> bool:
    return f"/{name}".endswith(f"/{key}") or f"/{key}".endswith(f"/{name}")


def in_store(images: Iterable[CaptionedImage], store: RegionStore) -> list[int | None]:
    """Each image's row. ``images`` is read more than once.

    Imported rows go by id, or by file name if that finds more. One image's id may be another's
    name, so the two are never mixed.
    """
    rows = {str(image_id): row for row, image_id in enumerate(store.ids)}
    if store.recipe.get("source") != IMPORTED:
        return [rows[key] if key else None for key in among_photos(images, dict.fromkeys(rows))]
    by_id = [rows.get(image.image_id) for image in images]
    if None not in by_id:
        return by_id
    stored = _unique([short_id(key) for key in rows])
    by_name: list[int | None] = [None] * len(by_id)
    for name, number in _unique([short_id(image.file_name) for image in images]).items():
        by_name[number] = stored.get(name)
    return min(by_id, by_name, key=lambda found: found.count(None))


def _unique(names: Sequence[str]) -> dict[str, int]:
    """The place of each name that occurs once."""
    counts = Counter(names)
    return {name: number for number, name in enumerate(names) if counts[name] == 1}
