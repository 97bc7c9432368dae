"""Which photo an output was made for, so that another photo of the same name cannot replace it."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from relgraph.files import real_path
from relgraph.io.fingerprint import fingerprint, same_photo

if TYPE_CHECKING:
    from torch_geometric.data import HeteroData


class Origin(NamedTuple):
    fingerprint: str
    size: list[float]
    place: str
    """A digest of the photo's path; empty if that is unknown."""

    @classmethod
    def of(cls, fingerprint: str, size: list[float], photo: Path | None) -> Self:
        place = hashlib.sha256(os.fsencode(real_path(photo))).hexdigest()[:16] if photo else ""
        return cls(fingerprint, size, place)

    def is_same(self, other: "Origin") -> bool:
        """Whether this is that photo: moved, resized, or saved again under its path.

        A path alone proves nothing, as each day's memory card has the same one. Nor does a
        likeness alone: two files of one size may be two days' of a fixed camera.
        """
        if self.fingerprint == other.fingerprint:
            return True
        same_file = bool(self.place) and self.place == other.place
        resized = self.size != other.size
        return (same_file or resized) and same_photo(self.fingerprint, other.fingerprint)


def origin_of(graph: "HeteroData", photo: Path | None) -> Origin | None:
    """That of a graph's files; ``None`` if its photo is unknown."""
    known = getattr(graph, "fingerprint", "") or (fingerprint(photo) if photo else "")
    return Origin.of(known, graph["image"].wh[0].tolist(), photo) if known else None
