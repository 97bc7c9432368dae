"""Readers of labelled boxes: COCO instances files, and Pascal VOC and YOLO folders."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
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

NAME_FILES = ("classes.txt", "*.names", "*.labels", "data*.y*ml", "*.y*ml")  # of a YOLO folder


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
        self._photos, self._empty = photos, list[str]()
        self._listed: dict[str, PhotoBoxes] = {}
        self._aliases: dict[str, PhotoBoxes] = {}
        yolo = [path for path in paths if self._read(path)]
        if self._empty:
            log.warning("left out %d empty boxes, such as %s", len(self._empty), self._empty[0])
        self.names = ByImage(self._listed.items())
        self.found = self.names.of_photos(photos)
        taken = set(map(id, self.found.values()))
        others = ((name, entry) for name, entry in self._aliases.items() if id(entry) not in taken)
        self.found = ByImage(others).of_photos(photos) | self.found
        lacking = [image_id for image_id in photos if image_id not in self.found]
        if not self.found:
            example = telling(lacking or ["any"], self._listed)
            raise InputError(
                f"{', '.join(map(str, paths))}: lists none of these photos, such as {example}"
            )
        if yolo and lacking:  # so YOLO marks a photo without objects
            message = "%s: has no labels for %d photos, such as %s; they get no boxes"
            log.warning(message, yolo[0], len(lacking), telling(lacking, self._listed))
            self.found |= dict.fromkeys(lacking, PhotoBoxes(yolo[0], None))
        check = FileCheck(paths[0])
        for image_id, entry in self.found.items():
            check.add(image_id, entry.boxes, entry.size)
        check.report()

    def _read(self, path: Path) -> bool:
        """Returns whether it is a YOLO folder."""
        files = list(filter(Path.is_file, sorted(path.rglob("[!.]*")))) if path.is_dir() else [path]
        xml, text = ([f for f in files if f.suffix.lower() == s] for s in (".xml", ".txt"))
        self.files += files
        if xml:
            for file in xml:
                self._read_voc(file, _photo_name(file, path))
        elif text:
            self._read_yolo(path, text)
        elif path.is_dir():
            kinds = ", ".join(sorted({file.suffix for file in files})[:8]) or "no"
            raise InputError(
                f"{path}: has {kinds} files. Boxes are read from a folder of Pascal VOC (.xml) or "
                "YOLO (.txt) files, or from a COCO instances file, which you name itself"
            )
        else:
            with expecting(path, "a COCO instances file"):
                self._read_coco(path)
        return bool(text and not xml)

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

    def _read_yolo(self, folder: Path, files: Sequence[Path]) -> None:
        """Only a file that has a photo holds labels; the others are lists and notes."""
        source, names, pose = _yolo_classes(folder, files[0])
        labels = {key: self._number(name) for key, name in names.items()}
        self.files.append(source)
        entries = ((_photo_name(file, folder), PhotoBoxes(file, (1, 1))) for file in files)
        listed = [
            (name, self._list(name, entry)) for name, entry in entries if entry.file != source
        ]
        for entry in ByImage(listed).of_photos(self._photos).values():
            for number, line in enumerate(read_text(entry.file).splitlines(), start=1):
                try:
                    if cells := line.split():
                        label, *values = map(float, cells[:5] if pose else cells)
                        xyxy, score = _yolo_box(values)
                        form = f"{line.strip()!r:.80}, which is no box"
                        self._add(
                            entry,
                            f"line {number}",
                            xyxy,
                            form,
                            look_up(labels, label, "class"),
                            score,
                        )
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


def _yolo_classes(folder: Path, first: Path) -> tuple[Path, dict[str, str], bool]:
    """The file with the names, the names by number, and whether key points follow each box."""
    near = [folder, first.parent, *folder.absolute().parents[:2]]
    for file in (
        file for place in near for name in NAME_FILES for file in sorted(place.glob(name))
    ):
        if file.suffix not in (".yaml", ".yml"):
            lines = filter(None, map(str.strip, read_text(file).splitlines()))
            return file, {str(number): name for number, name in enumerate(lines)}, False
        try:
            content = yaml.load(read_text(file), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise InputError(f"{file}: not valid YAML: {' '.join(str(error).split())}") from error
        if isinstance(content, dict) and isinstance(names := content.get("names"), list | dict):
            pairs = names.items() if isinstance(names, dict) else enumerate(names)
            return file, {str(n): str(name) for n, name in pairs}, "kpt_shape" in content
    raise InputError(
        f"{folder}: has YOLO labels, but not their names; put classes.txt or data.yaml in it"
    )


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
