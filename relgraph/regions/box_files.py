"""Readers of labelled boxes: COCO instances files, and Pascal VOC and YOLO folders."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import yaml

from relgraph.errors import InputError
from relgraph.files import expecting, read_text
from relgraph.io.ids import ByImage, as_id, telling
from relgraph.io.reading import rows
from relgraph.io.relations.records import (
    MAX_COORDINATE,
    look_up,
    read_voc,
    stated_name,
    stated_size,
)
from relgraph.io.units import SLACK, FileCheck

log = logging.getLogger(__name__)

NAME_FILES = ("classes.txt", "*.names", "*.labels")  # of a YOLO folder; they come before YAML
SPLITS = ("train", "val", "valid", "test")
FOLDERS = (
    "A folder has a Pascal VOC (.xml) or YOLO (.txt) file for each photo; name a COCO file itself"
)


@dataclass
class PhotoBoxes:
    file: Path
    size: tuple[float, float] | None
    boxes: list[list[float]] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    fault: str | None = None


class BoxFiles:
    """The boxes of each of the ``photos`` that the files list, under one list of classes."""

    def __init__(self, paths: Sequence[Path], photos: Mapping[str, Path]) -> None:
        self.classes: dict[str, int] = {}
        self.files: list[Path] = []
        self._empty, self._names = list[str](), cache(_names_in)
        self._listed: dict[str, PhotoBoxes] = {}
        self._aliases: dict[str, PhotoBoxes] = {}
        for path in paths:
            self._read(path)
        self.names = ByImage(self._listed.items())
        self.found = self._paired(photos)
        lacking = [image_id for image_id in photos if image_id not in self.found]
        if not self.found:
            where, example = ", ".join(map(str, paths)), telling(lacking or ["any"], self._listed)
            advice = f". {FOLDERS}" * any(map(Path.is_dir, paths))
            raise InputError(f"{where}: lists none of these photos, such as {example}{advice}")
        # Only a text file that has a photo holds labels; the others are lists and notes.
        yolo = [entry for entry in self.found.values() if entry.file.suffix.lower() == ".txt"]
        for entry in yolo:
            self._read_yolo(entry)
        if yolo and lacking:  # so YOLO marks a photo without objects
            message = "%s: has no labels for %d photos, such as %s; they get no boxes"
            log.warning(message, paths[0], len(lacking), telling(lacking, self._listed))
            self.found |= dict.fromkeys(lacking, PhotoBoxes(paths[0], None))
        if self._empty:
            log.warning("left out %d empty boxes, such as %s", len(self._empty), self._empty[0])
        check = FileCheck(paths[0])
        for image_id, entry in self.found.items():
            check.add(image_id, entry.boxes, entry.size)
        check.report()

    def _paired(self, photos: Mapping[str, Path]) -> dict[str, PhotoBoxes]:
        found = self.names.of_photos(photos)
        taken = set(map(id, found.values()))
        others = ((name, entry) for name, entry in self._aliases.items() if id(entry) not in taken)
        return {
            key: entry
            for key, entry in (ByImage(others).of_photos(photos) | found).items()
            if entry.file.suffix.lower() not in (".txt", ".xml")
            or len({_split(entry.file), _split(photos[key])} - {None}) < 2
        }

    def _read(self, path: Path) -> None:
        files = path.rglob("[!.]*") if path.is_dir() else [path]
        for file in sorted(files, key=lambda file: (file.suffix.lower() != ".xml", file)):
            suffix, name = file.suffix.lower(), _photo_name(file, path)
            if suffix == ".xml":
                self._read_voc(file, name)
            elif suffix == ".txt":
                if not ((known := self._listed.get(name)) and known.file.parent == file.parent):
                    self._list(name, PhotoBoxes(file, (1, 1)))
            elif file == path:
                with expecting(path, "a COCO instances file"):
                    self._read_coco(path)
            else:
                continue
            self.files.append(file)

    def _read_coco(self, file: Path) -> None:
        labels: dict[str, int] = {}
        for _, row in rows(file, "categories"):
            number = self._number(as_id(row["name"]))
            if labels.setdefault(as_id(row["id"]), number) != number:
                raise InputError(f"{file}: category {row['id']} is listed twice")
        images: dict[str, PhotoBoxes] = {}
        for _, row in rows(file, "images"):
            image_id, entry = as_id(row["id"]), PhotoBoxes(file, stated_size(row))
            known = self._listed.get(name := stated_name(row) or image_id)
            if known is not images.get(image_id) or known not in (None, entry):
                raise InputError(f"{file}: image {image_id} ({name}) is listed twice")
            images[image_id] = self._listed[name] = entry
        for place, row in rows(file, "annotations"):
            which = f"annotation {row['id']}" if "id" in row else place
            with expecting(file, f"a COCO instances file, at {which}"):
                entry = look_up(images, row["image_id"], "image_id")
                label = look_up(labels, row["category_id"], "category_id")
                if float(row.get("iscrowd") or row.get("ignore") or 0):
                    continue
                box, score = list(map(float, row["bbox"])), float(row.get("score", 1))
            xyxy = [box[0], box[1], box[0] + box[2], box[1] + box[3]] if len(box) == 4 else []
            form = f"the bbox {box}, which is not x, y, width, height"
            self._add(entry, which, xyxy, form, label, score)

    def _read_voc(self, file: Path, name: str) -> None:
        """The file's own name counts first: the one inside goes stale when photos are renamed."""
        entry = self._list(name, PhotoBoxes(file, None))
        try:
            with expecting(file, "a Pascal VOC file"):
                stated, entry.size, objects = read_voc(file)
                for number, (names, box) in enumerate(objects, start=1):
                    form, label = f"the inverted box {list(box)}", self._number(names[0])
                    self._add(entry, f"object {number}", list(box), form, label)
                self._aliases[stated] = entry
        except InputError as error:
            entry.fault = str(error).removeprefix(f"{file}: ")

    def _read_yolo(self, entry: PhotoBoxes) -> None:
        near = [
            found for place in entry.file.absolute().parents[:4] for found in self._names(place)
        ]
        if not near:
            raise InputError(
                f"{entry.file.parent}: has YOLO labels, but not their names; "
                "put classes.txt or data.yaml in it"
            )
        names, pose = near[0][0], any(pose for _, pose in near)
        labels = {key: self._number(name) for key, name in names.items()}
        for number, line in enumerate(read_text(entry.file).splitlines(), start=1):
            try:
                if cells := line.split():
                    label, *values = map(float, cells[:5] if pose else cells)
                    (xyxy, score), known = _yolo_box(values), look_up(labels, label, "class")
                    form = f"{line.strip()!r:.80}, which is no box"
                    self._add(entry, f"line {number}", xyxy, form, known, score)
            except ValueError as error:
                entry.fault = f"line {number}: {error}"

    def _number(self, name: str) -> int:
        return self.classes.setdefault(name, len(self.classes))

    def _list(self, name: str, entry: PhotoBoxes) -> PhotoBoxes:
        """Two folders may each have a file of this name, for a photo of their own."""
        if known := self._listed.pop(name, None):
            self._listed[_photo_name(known.file.absolute())] = known
            name = _photo_name(entry.file.absolute())
        self._listed[name] = entry
        return entry

    def _add(
        self,
        entry: PhotoBoxes,
        which: str,
        xyxy: list[float],
        form: str,
        label: int,
        score: float = 1.0,
    ) -> None:
        sane = xyxy and all(abs(side) <= MAX_COORDINATE for side in xyxy)
        if not sane or (least := min(xyxy[2] - xyxy[0], xyxy[3] - xyxy[1])) < 0:
            entry.fault = f"{which} has {form}"
        elif not 0 <= score <= 1:
            entry.fault = f"{which} has the score {score}, which is not between 0 and 1"
        elif least == 0:
            self._empty.append(f"{which} in {entry.file}")
        else:
            entry.boxes.append(xyxy)
            entry.labels.append(label)
            entry.scores.append(score)


def _photo_name(file: Path, folder: Path | None = None) -> str:
    """``labels/train/a.txt`` is for ``images/train/a``, with any suffix."""
    inside = file.relative_to(folder.parent) if folder and folder.name else file
    name = inside.with_suffix("").as_posix()
    return re.sub(
        r"(^|/)Annotations/", r"\1JPEGImages/", re.sub(r"(^|/)labels/", r"\1images/", name)
    )


def _split(file: Path) -> str | None:
    """The split that a file's folder is named after. Each may have its own ``1.jpg``."""
    names = (name[:3] for name in file.absolute().parts[-2:-4:-1] if name in SPLITS)
    return next(names, None)


def _names_in(folder: Path) -> list[tuple[dict[str, str], bool]]:
    """Each list of YOLO's names in a folder, and whether it says that boxes have key points."""
    found = list[tuple[Iterable[tuple[object, object]], bool]]()
    for file in (file for name in NAME_FILES for file in sorted(folder.glob(name))):
        found.append((enumerate(filter(None, map(str.strip, read_text(file).splitlines()))), False))
    for file in sorted(folder.glob("*.y*ml")):
        with suppress(yaml.YAMLError, InputError, LookupError, TypeError):  # any other config
            names = (content := yaml.load(read_text(file), yaml.BaseLoader))["names"]
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            found.append((pairs, "kpt_shape" in content))
    return [({str(number): str(name) for number, name in pairs}, pose) for pairs, pose in found]


def _yolo_box(values: Sequence[float]) -> tuple[list[float], float]:
    """Centre and size, or the corners of a polygon; then perhaps a score."""
    points, score = (values[:-1], values[-1]) if len(values) % 2 else (values, 1.0)
    if len(points) < 4 or not all(1 - SLACK <= value <= SLACK for value in points):
        raise ValueError(
            "a class must be followed by x, y, width and height, as shares from 0 to 1"
        )
    if len(points) == 4:
        x, y, w, h = points
        return [x - w / 2, y - h / 2, x + w / 2, y + h / 2], score
    return [min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])], score
