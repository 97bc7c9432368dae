"""Which photo an output was made for, so that another photo of the same name cannot replace it."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from relgraph.files import real_path
from relgraph.io.fingerprint import fingerprint, same_photo

if TYPE_CHECKING:
    from torch_geometric.data import HeteroData


class Origin(NamedTuple):
    fingerprint: str
    size: list[float]
    places: list[str]
    """Digests of the photo's path, whole and from the output's folder; either may be moved."""

    @classmethod
    def of(cls, fingerprint: str, size: list[float], photo: Path | None, out: Path) -> Self:
        places = []
        if photo:
            places.append(str(real_path(photo.parent) / photo.name))
            with suppress(ValueError):  # on another drive
                places.append(os.path.relpath(places[0], real_path(out)))
        digests = [hashlib.sha256(os.fsencode(place)).hexdigest()[:16] for place in places]
        return cls(fingerprint, size, digests)

    def is_same(self, other: "Origin") -> bool:
        """Whether this is that photo's file, changed or not, or a moved or resized copy of it.

        Two photos of one size that merely look alike may be two days' of a fixed camera.
        """
        if self.fingerprint == other.fingerprint or set(self.places) & set(other.places):
            return True
        return self.size != other.size and same_photo(self.fingerprint, other.fingerprint)


def origin_of(graph: "HeteroData", photo: Path | None, out: Path) -> Origin | None:
    """That of a graph's files in the folder ``out``; ``None`` if its photo is unknown."""
    known = getattr(graph, "fingerprint", "") or (fingerprint(photo) if photo else "")
    return Origin.of(known, graph["image"].wh[0].tolist(), photo, out) if known else None
