"""The user's own boxes, in place of a detector."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from PIL import Image

from relgraph.errors import InputError
from relgraph.geometry import MAX_BOXES, sides
from relgraph.io.photos import full_size
from relgraph.io.units import SHARES, misfit, warn_of_misfit
from relgraph.regions.box_files import BoxFiles
from relgraph.regions.detections import Detections, clipped


class OwnBoxes:
    """Every box is kept, in the file's order, but for those that a warning counts."""

    def __init__(self, paths: Sequence[Path], photos: Mapping[str, Path]) -> None:
        read = BoxFiles(paths, photos)
        self.classes, self.files, self._entries = tuple(read.classes), read.files, read.found
        self._where, self._near = ", ".join(map(str, paths)), read.names.near

    def fingerprint(self, image_id: str) -> str:
        """Text that changes whenever this photo's boxes do."""
        entry = self._entries.get(image_id)
        parts = entry and [entry.size, entry.boxes, entry.labels, entry.scores, entry.fault]
        return json.dumps([self.classes, parts])

    def stated(self, image_id: str) -> torch.Tensor:
        """Whether a person drew each of the photo's boxes: those that their file gives no score."""
        return torch.tensor(self._entries[image_id].stated, dtype=torch.bool)

    def __call__(self, image_id: str, photo: Image.Image) -> Detections:
        """The photo's boxes, scaled to it if it is a resized copy of the one that was annotated."""
        if (entry := self._entries.get(image_id)) is None:
            near = self._near(image_id)
            raise InputError(
                f"{image_id}: no file_name in {self._where} fits this photo alone{near}"
            )
        where, size = f"{image_id}: in {entry.file},", entry.size or full_size(photo)
        if entry.fault:
            raise InputError(f"{where} {entry.fault}")
        if len(entry.boxes) > MAX_BOXES:
            raise InputError(f"{where} it has {len(entry.boxes)} boxes; the limit is {MAX_BOXES}")
        try:
            xyxy = on_photo(torch.tensor(entry.boxes).reshape(-1, 4), size, photo)
        except InputError as error:
            raise InputError(f"{where} {error}") from error
        if not entry.size:  # else they have been checked
            warn_of_misfit(f"{entry.file}, image {image_id}", entry.boxes, size)
        label = torch.tensor(entry.labels, dtype=torch.long)
        return Detections(xyxy, label, torch.tensor(entry.scores))


def on_photo(given: torch.Tensor, size: tuple[float, ...], photo: Image.Image) -> torch.Tensor:
    """Scale the boxes of an image of ``size`` to the photo. Refuse those that cannot be its own."""
    own = full_size(photo)
    if size != own and size == own[::-1]:
        raise InputError(
            "its width and height are swapped; "
            "the boxes must be those of the upright photo, after EXIF rotation"
        )
    if misfit(given.tolist(), size) == SHARES:
        raise InputError("its boxes are shares of the photo; give them in pixels")
    xyxy = clipped(given * (torch.tensor(own) / torch.tensor(size)).tile(2), own)
    if (outside := ~(sides(xyxy) > 0).all(-1)).any():
        raise InputError(f"the box at {given[outside][0, :2].tolist()} lies outside it")
    return xyxy
