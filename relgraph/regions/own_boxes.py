"""The user's own boxes, from COCO instances files, in place of a detector."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from relgraph.errors import InputError
from relgraph.geometry import MAX_BOXES, sides
from relgraph.io.files import expecting, read_json
from relgraph.io.photos import match_photos
from relgraph.regions.detections import Detections, clipped

log = logging.getLogger(__name__)


@dataclass
class _Entry:
    file: Path
    size: tuple[float, float] | None
    boxes: list[list[float]] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    fault: str | None = None


class OwnBoxes:
    """Every box is kept, in the file's order, except for crowd regions and boxes without area."""

    def __init__(self, files: Sequence[Path], photos: Mapping[str, Path]) -> None:
        self._numbers: dict[str, int] = {}
        self._files = ", ".join(map(str, files))
        entries: dict[str, _Entry] = {}
        for file in files:
            content = read_json(file)
            with expecting(file, "a COCO instances file"):
                self._read(file, content, entries)
        self.classes = tuple(self._numbers)
        self._entries = {key: entries[name] for key, name in match_photos(photos, entries).items()}
        if not self._entries:
            raise InputError(
                f"{self._files}: lists none of these photos, such as {next(iter(photos))}"
            )

    def _read(self, file: Path, content: Any, entries: dict[str, _Entry]) -> None:
        if not isinstance(content, dict):
            raise ValueError("it must have images, categories and annotations")
        labels = {
            str(row["id"]): self._numbers.setdefault(row["name"].strip(), len(self._numbers))
            for row in content["categories"]
        }
        images: dict[str, _Entry] = {}
        for row in content["images"]:
            name, size = row["file_name"].strip(), (row.get("width"), row.get("height"))
            if name in entries or str(row["id"]) in images:
                raise InputError(f"{file}: image {row['id']} ({name}) is listed twice")
            stated = (float(size[0] or 0), float(size[1] or 0))
            known = all(0 < side < math.inf for side in stated)
            images[str(row["id"])] = entries[name] = _Entry(file, stated if known else None)
        empty = []
        for row in content["annotations"]:
            which = f"annotation {row.get('id', row)}"
            for key, table in (("image_id", images), ("category_id", labels)):
                if str(row[key]) not in table:
                    raise InputError(f"{file}: the {key} of {which}, {row[key]!r}, is not listed")
            entry, score = images[str(row["image_id"])], float(row.get("score", 1))
            if float(row.get("iscrowd") or 0):
                continue
            box = list(map(float, row["bbox"]))
            if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
                entry.fault = f"{which} has the bbox {box}, which is not x, y, width, height"
            elif not 0 <= score <= 1:
                entry.fault = f"{which} has the score {score}, which is not between 0 and 1"
            elif min(box[2:]) == 0:
                empty.append(which)
            else:
                entry.boxes.append([box[0], box[1], box[0] + box[2], box[1] + box[3]])
                entry.labels.append(labels[str(row["category_id"])])
                entry.scores.append(score)
        if empty:
            log.warning("%s: left out %d empty boxes, such as %s", file, len(empty), empty[0])

    def fingerprint(self, image_id: str) -> str:
        """Text that changes whenever this photo's boxes do."""
        entry = self._entries.get(image_id)
        parts = entry and [entry.size, entry.boxes, entry.labels, entry.scores, entry.fault]
        return json.dumps([self.classes, parts])

    def __call__(self, image_id: str, photo: Image.Image) -> Detections:
        """The photo's boxes, scaled to it if it is a resized copy of the one that was annotated."""
        if (entry := self._entries.get(image_id)) is None:
            raise InputError(f"{image_id}: no file_name in {self._files} fits this photo alone")
        where = f"{image_id}: in {entry.file},"
        if entry.fault:
            raise InputError(f"{where} {entry.fault}")
        if len(entry.boxes) > MAX_BOXES:
            raise InputError(f"{where} it has {len(entry.boxes)} boxes; the limit is {MAX_BOXES}")
        size = entry.size or photo.size
        if size != photo.size and size == photo.size[::-1]:
            raise InputError(
                f"{where} its width and height are swapped; "
                "the boxes must be those of the upright photo, after EXIF rotation"
            )
        given = torch.tensor(entry.boxes).reshape(-1, 4)
        if len(given) and given.max() <= 1 and min(size) > 1:
            raise InputError(f"{where} its boxes are shares of the photo; give them in pixels")
        xyxy = clipped(given * (torch.tensor(photo.size) / torch.tensor(size)).tile(2), photo)
        if (outside := ~(sides(xyxy) > 0).all(-1)).any():
            raise InputError(f"{where} the box at {given[outside][0, :2].tolist()} lies outside it")
        label = torch.tensor(entry.labels, dtype=torch.long)
        return Detections(xyxy, label, torch.tensor(entry.scores))
