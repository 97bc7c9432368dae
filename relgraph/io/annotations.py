"""What readers of relation, box and caption files share: the parts that formats have in common."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from xml.etree import ElementTree

from relgraph.io.ids import PHOTO_ENDING, as_id
from relgraph.io.reading import Faults, rows
from relgraph.language.english import plain_name

log = logging.getLogger(__name__)

T = TypeVar("T")
Box = tuple[float, float, float, float]
Names = Mapping[str, str]  # of classes or predicates, by their ids
MAX_COORDINATE = 1e9  # areas stay finite in float32


class BoxPhrase(NamedTuple):
    """The words of a sentence, from character ``start`` to ``stop``, that mean a box."""

    sentence: str
    start: int
    stop: int
    box: int


@dataclass
class AnnotatedImage:
    """An image's labelled boxes, and its (subject, predicate, object) triples by box number.

    A run hashes its data by ``repr``, so only the annotations are part of that.
    """

    image_id: str
    boxes: list[Box] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    triples: list[tuple[int, str, int]] = field(default_factory=list)
    file_name: str | None = field(default=None, repr=False)
    size: tuple[float, float] | None = field(default=None, repr=False)
    """The width and height in which the boxes are given, where the file states them."""
    coco_id: str | None = field(default=None, repr=False)
    """The same photo's id in COCO, where the file states it."""
    attributes: dict[int, list[str]] = field(default_factory=dict, repr=False)
    """Words such as "red", by box number."""
    guesses: set[int] = field(default_factory=set, repr=False)
    """The places in ``triples`` of a model's guesses, which no person has stated or accepted."""
    reviewed: bool = field(default=True, repr=False)
    graph_file: str = field(default="", repr=False)
    fingerprint: str = field(default="", repr=False)
    """What its photo looks like, where a graph file records that."""
    phrases: list[BoxPhrase] = field(default_factory=list, repr=False)

    def add_box(self, box: Box, label: str) -> int:
        if not all(abs(side) <= MAX_COORDINATE for side in box):
            raise ValueError(f"image {self.image_id} has a box that is not finite, or far too big")
        if box[2] < box[0] or box[3] < box[1]:
            raise ValueError(f"image {self.image_id} has a box that is inverted")
        self.boxes.append(box)
        self.labels.append(label)
        return len(self.boxes) - 1

    def describe(self, box: int, attributes: object) -> None:
        """Add to a box's attributes. Visual Genome has blank and repeated ones."""
        given = [attributes] if isinstance(attributes, str) else attributes
        if not isinstance(given, list):  # labelling tools keep their own flags under this key
            return
        words = [plain_name(word) for word in given if isinstance(word, str) and word.strip()]
        if words := list(dict.fromkeys([*self.attributes.get(box, []), *words])):
            self.attributes[box] = words


def look_up(table: Mapping[str, T], value: object, what: str) -> T:
    """Find what an id stands for. ``what`` names the kind of id, should it not be listed."""
    if (key := as_id(value)) not in table:
        raise ValueError(f"{what} {key} is not listed")
    return table[key]


def peek(row: object, *keys: str) -> Any:
    """Return the value of the first of ``keys`` that has one, even if the row is corrupt."""
    values = map(row.get, keys) if isinstance(row, dict) else ()
    return next((value for value in values if value is not None), None)


def name_table(names: object) -> dict[str, str]:
    """Turn a list of names into a table for :func:`look_up`, counted from 0."""
    if not isinstance(names, list):
        raise ValueError("names must be given as a list")
    return {str(number): plain_name(name) for number, name in enumerate(names)}


def four_numbers(values: object) -> Box:
    if not isinstance(values, list) or len(values) != 4 or None in values:
        raise ValueError(f"a box is a list of four numbers, not {values!r}")
    a, b, c, d = map(float, values)
    return a, b, c, d


def from_xywh(values: object) -> Box:
    x, y, w, h = four_numbers(values)
    return x, y, x + w, y + h


def from_corner_pixels(values: object) -> Box:
    """Convert a box that is given by its first and last pixel, counted from 1."""
    x1, y1, x2, y2 = four_numbers(values)
    return x1 - 1, y1 - 1, x2, y2


def stated_name(row: Mapping[str, Any]) -> str | None:
    """Find the photo's file, under any of the keys that tools give it."""
    keys = ("file_name", "filename", "file_path", "image_path", "img_path", "image_name", "path")
    return next((as_id(row[key]) for key in keys if row.get(key)), None)


def stated_size(row: Mapping[str, Any]) -> tuple[float, float] | None:
    """Read a row's width and height. Labelling tools write 0 or null if they do not know them."""
    width, height = (float(row.get(key) or 0) for key in ("width", "height"))
    return (width, height) if 0 < width < MAX_COORDINATE and 0 < height < MAX_COORDINATE else None


# COCO


def coco_names(faults: Faults, key: str, tidy: Callable[[Any], str] = plain_name) -> Names:
    """Read categories by id. SGG-Benchmark's predicates may be plain strings, numbered from 1."""
    names: dict[str, str] = {}
    for number, (place, row) in enumerate(rows(faults.path, key), start=1):
        if key == "rel_categories" and isinstance(row, str):
            row = {"id": number, "name": row}
        with faults.at(place, row):
            name = tidy(row["name"])
            if (first := names.setdefault(as_id(row["id"]), name)) != name:
                raise ValueError(f"this id stands for both {first!r} and {name!r}")
    return names


def coco_images(faults: Faults) -> dict[str, AnnotatedImage]:
    """Read the images by id, as yet without boxes. A row may be repeated as it is."""
    images: dict[str, AnnotatedImage] = {}
    for place, row in rows(faults.path, "images"):
        with faults.at(place, row):
            name = stated_name(row)
            image = AnnotatedImage(as_id(row["id"]), file_name=name, size=stated_size(row))
            if images.setdefault(image.image_id, image) != image:
                raise ValueError("two images have this id")
    return images


# Pascal VOC


def xml_root(path: Path) -> ElementTree.Element:
    try:
        return ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"{path.name} is not valid XML: {error}") from error


def voc_box(bndbox: ElementTree.Element) -> Box:
    sides = {side.tag: side.text or "" for side in bndbox}
    return from_corner_pixels([sides[key] for key in ("xmin", "ymin", "xmax", "ymax")])


def voc_size(root: ElementTree.Element) -> tuple[float, float] | None:
    return stated_size({side.tag: side.text for side in root.iterfind("size/*")})


# Signs that boxes are not in the pixels of their image

Boxes = Sequence[Sequence[float]]

SIZE_TOLERANCE = 1.1  # boxes may jut out of the image a little
SHARES = "the boxes are all within 0 to 1, like shares of the image and not pixels"
OUTSIDE = "a box lies wholly outside the image"
BEYOND = "a box reaches far beyond the image, as if a corner had been taken for a width and height"
CORNER = "all boxes lie in the top left corner, like percentages or those of a smaller image"
MIN_CORNER_BOXES = 4  # fewer may lie in the corner by chance


def misfit(boxes: Boxes, size: Sequence[float] | None) -> str | None:
    """Say why boxes do not fit an image of this size, if they do not."""
    width, height = size or (math.inf, math.inf)
    if min(width, height) > 2 and 0 < max(map(max, boxes), default=0) <= SIZE_TOLERANCE:
        return SHARES
    if any(x1 > width or y1 > height or x2 < 0 or y2 < 0 for x1, y1, x2, y2 in boxes):
        return OUTSIDE
    if any(x > SIZE_TOLERANCE * width or y > SIZE_TOLERANCE * height for *_, x, y in boxes):
        return BEYOND
    return None


def warn_of_misfit(where: str, boxes: Boxes, size: Sequence[float]) -> None:
    if fault := misfit(boxes, size):
        log.warning("%s (%g x %g): %s", where, *size, fault)


class UnitCheck:
    """Gathers the signs in a whole file, and warns of each once."""

    def __init__(self, path: Path) -> None:
        self.path, self._images = path, defaultdict[str, list[str]](list)
        self._cornered, self._spread = 0, False

    def add(
        self, image_id: str, boxes: Boxes, size: Sequence[float] | None, if_shares: str = ""
    ) -> str | None:
        """Return the image's :func:`misfit`. ``if_shares`` is added to the warning of shares."""
        if fault := misfit(boxes, size):
            self._images[fault + if_shares if fault == SHARES else fault].append(image_id)
        if size and boxes and not self._spread:
            self._spread = bool(fault) or any(
                3 * x > size[0] or 3 * y > size[1] for *_, x, y in boxes
            )
            self._cornered += len(boxes)
        return fault

    def report(self) -> None:
        for fault, ids in self._images.items():
            more = f" and {len(ids) - 1} more" if len(ids) > 1 else ""
            log.warning("%s, image %s%s: %s", self.path, ids[0], more, fault)
        if self._cornered >= MIN_CORNER_BOXES and not self._spread:
            log.warning("%s: %s", self.path, CORNER)


# A task in Label Studio's JSON export


def is_task(row: object) -> bool:
    return (
        isinstance(row, dict)
        and isinstance(row.get("data"), dict)
        and isinstance(row.get("annotations", row.get("completions")), list)
    )


def photo_of(task: dict[str, Any], key: str | None = None) -> str:
    """Find the photo's address, by its value: each project chooses the ``key`` that has it."""
    data = task["data"]
    if key:
        return str(data[key])
    paths = {key: value.partition("?X-")[0] for key, value in data.items() if type(value) is str}
    photos = [key for key, path in paths.items() if PHOTO_ENDING.search(path)]
    if "image" in paths or len(photos) == 1:
        return str(paths["image" if "image" in paths else photos[0]])
    raise ValueError(f"a task's data must name one photo, and has the keys {[*data]!r:.100}")


def annotations_of(task: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """List each annotation's results. Skipped annotations, drafts and predictions do not count."""
    annotations = task["completions" if "completions" in task else "annotations"]
    return [each["result"] for each in annotations if not each.get("was_cancelled")]
