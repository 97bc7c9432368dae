"""Each imported image's size, and its boxes in pixels."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from relgraph.errors import InputError
from relgraph.files import expecting
from relgraph.io.features.rows import Regions, Size, as_size
from relgraph.io.ids import ByImage, as_id
from relgraph.io.photos import find_photos, size_on_disk
from relgraph.io.reading import events, rows
from relgraph.io.relations.records import stated_name, stated_size
from relgraph.io.units import SLACK

NOMINAL = 1000.0  # the side of an image that nothing gives a size in pixels
FROM_EXTENT = "have no known size, so it is their boxes' extent; --sizes or --photos gives it"
FROM_NOTHING = (
    f"have no known size and no boxes in pixels, so they count as {NOMINAL:g} x {NOMINAL:g}; "
    "--sizes or --photos gives it"
)


class Sizes:
    """Knows images' sizes and photos, from COCO-style files and from folders."""

    def __init__(self, files: Sequence[Path], photos: Sequence[Path]) -> None:
        sizes: list[tuple[str, Size]] = []
        file_names: list[tuple[str, str]] = []
        for file in files:
            known = len(sizes)
            for image_id, file_name, size in _read_images(file):
                sizes += [(key, size) for key in (image_id, file_name) if key and size]
                file_names += [(image_id, file_name)] if image_id and file_name else []
            if len(sizes) == known and not photos:
                raise InputError(f"{file}: its images have no `width` and `height`; add --photos")
        self._listed, self._file_names = ByImage(sizes), dict(file_names if photos else ())
        found: dict[str, Path] = {}
        for folder in photos:
            for name, path in find_photos([folder]).items():
                if name in found:  # in two folders: keep both, so that neither is taken silently
                    found[found[name].as_posix()], name = found.pop(name), path.as_posix()
                found[name] = path
        self._photos = ByImage(found.items())

    def photo(self, image_id: str | int) -> Path | None:
        return self._photos.get(self._file_names.get(str(image_id), image_id))

    def near(self, image_id: str | int) -> str:
        return self._photos.near(self._file_names.get(str(image_id), image_id))

    def place(self, image_id: str | int, regions: Regions) -> tuple[Size, Tensor, str | None]:
        """Return the size, the boxes in pixels, and a remark if the size is not in the row.

        Boxes that all lie within 0-1 are shares of the image. Regions without boxes cover it.
        """
        boxes = regions.boxes
        if boxes is None:
            boxes = torch.tensor([0.0, 0, 1, 1]).expand(len(regions.features) - 1, 4)
        extent = boxes[:, 2:].amax(0).tolist()
        shares = max(extent) <= SLACK
        size, remark = regions.size, None
        if size is None and (size := self._listed.get(image_id)):
            remark = "take their size from --sizes"
        if size is None and (photo := self.photo(image_id)):
            size, remark = as_size(*size_on_disk(photo)), "take their size from --photos"
        if size is None:
            size = as_size(NOMINAL, NOMINAL) if shares else as_size(*extent)
            remark = FROM_NOTHING if shares else FROM_EXTENT
        scale = torch.tensor(size).tile(2)
        boxes = boxes * scale if shares else boxes
        outside = ((boxes > SLACK * scale) | (boxes < (1 - SLACK) * scale)).any(-1)
        if outside.any():
            row = int(outside.nonzero()[0])
            raise InputError(
                f"box {row} is {[round(v, 1) for v in boxes[row].tolist()]}, outside an image of "
                f"{size[0]:g} x {size[1]:g}; is that the size that the boxes were found at?"
            )
        return size, boxes, remark


def _read_images(path: Path) -> Iterator[tuple[str | None, str | None, Size | None]]:
    """The ids, file names and sizes in COCO's or Karpathy's ``images``, or in a bare list."""
    with expecting(path, "a COCO-style list of images"):
        bare = next(events(path))[0] == "start_array"
        for _, image in rows(path, "" if bare else "images"):
            keys = [
                key for key in ("id", "image_id", "cocoid", "imgid") if image.get(key) is not None
            ]
            yield as_id(image[keys[0]]) if keys else None, stated_name(image), stated_size(image)
