"""Readers of relation annotations: VRD, and COCO-style files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relgraph.errors import InputError
from relgraph.io.files import expecting, read_json

Box = tuple[float, float, float, float]


@dataclass
class AnnotatedImage:
    """An image's labelled boxes, and its (subject, predicate, object) triples by box number."""

    image_id: str
    boxes: list[Box] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    triples: list[tuple[int, str, int]] = field(default_factory=list)
    file_name: str | None = None
    size: tuple[float, float] | None = None
    """The width and height in which the boxes are given, where the file states them."""

    def add_box(self, box: Box, label: str) -> int:
        if not all(map(math.isfinite, box)) or box[2] < box[0] or box[3] < box[1]:
            raise ValueError(f"image {self.image_id} has a box that is inverted or not finite")
        self.boxes.append(box)
        self.labels.append(label)
        return len(self.boxes) - 1


def plain_name(name: str) -> str:
    """Names of classes and predicates match whatever their case and spacing."""
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"{name!r} is not a name for a class or predicate")
    return " ".join(name.lower().split())


def split_file(path: Path, split: str) -> Path | None:
    """The file that holds a folder's ``train``, ``val`` or ``test`` split, if there is one."""
    candidates = (path / f"{split}.json", path / f"annotations_{split}.json")
    return next((file for file in candidates if file.is_file()), None)


def read_relations(path: Path, split: str) -> list[AnnotatedImage]:
    """Read a whole file or, given a folder, its file for ``split``."""
    file = split_file(path, split) if path.is_dir() else path
    if file is None:
        raise InputError(f"{path}: has no {split}.json or annotations_{split}.json")
    content = read_json(file)
    if isinstance(content, dict) and not content.keys() & {"images", "annotations"}:
        with expecting(file, "a VRD or COCO-style relation file"):
            return _read_vrd(content, file.parent)
    with expecting(file, "a COCO-style relation file"):
        return _read_coco(content)


def _read_vrd(content: dict[str, Any], folder: Path) -> list[AnnotatedImage]:
    """VRD has no object ids, so ends with equal class and box are one object."""
    classes, predicates = (
        dict(enumerate(map(plain_name, read_json(folder / name))))
        for name in ("objects.json", "predicates.json")
    )
    images = []
    for image_id, relations in content.items():
        image = AnnotatedImage(image_id)
        numbers: dict[tuple[Box, str], int] = {}
        for relation in relations:
            ends = []
            for end in (relation["subject"], relation["object"]):
                y1, y2, x1, x2 = map(float, end["bbox"])
                key = ((x1, y1, x2, y2), classes[end["category"]])
                if key not in numbers:
                    numbers[key] = image.add_box(*key)
                ends.append(numbers[key])
            image.triples.append((ends[0], predicates[relation["predicate"]], ends[1]))
        images.append(image)
    return images


def _read_coco(content: dict[str, Any]) -> list[AnnotatedImage]:
    images = {str(image["id"]): AnnotatedImage(str(image["id"])) for image in content["images"]}
    classes, predicates = _names(content["categories"]), _names(content["rel_categories"])
    numbers: dict[tuple[str, str], int] = {}
    for row in content["annotations"]:
        image = _look_up(images, row, "image_id")
        x, y, w, h = map(float, row["bbox"])
        if (key := (image.image_id, str(row["id"]))) in numbers:
            raise ValueError(f"image {image.image_id} has two annotations with id {row['id']}")
        numbers[key] = image.add_box((x, y, x + w, y + h), _look_up(classes, row, "category_id"))
    for row in content["rel_annotations"]:
        image = _look_up(images, row, "image_id")
        subject, obj = (
            numbers.get((image.image_id, str(row[end]))) for end in ("subject_id", "object_id")
        )
        if subject is None or obj is None:
            raise ValueError(f"an end of {row} is not an annotation of that image")
        image.triples.append((subject, _look_up(predicates, row, "predicate_id"), obj))
    return list(images.values())


def _names(categories: Sequence[dict[str, Any]]) -> dict[str, str]:
    return {str(category["id"]): plain_name(category["name"]) for category in categories}


def _look_up(table: dict[str, Any], row: dict[str, Any], key: str) -> Any:
    if str(row[key]) not in table:
        raise ValueError(f"the {key} of {row} is not listed")
    return table[str(row[key])]
