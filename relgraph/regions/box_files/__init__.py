"""What every reader of boxes gives, and the checks that a box passes in any format."""

import math
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from relgraph.errors import InputError
from relgraph.files import WRONG_CONTENT
from relgraph.io.annotations import MAX_COORDINATE

Point = Sequence[float]
EMPTY, DELETED = "empty boxes", "objects that are marked as deleted"
NO_BOX, NO_PLACE = (
    "results that are not a labelled box or outline",
    "tags and other labels without a place",
)
NOT_OBJECTS = (EMPTY, DELETED, NO_BOX, NO_PLACE)  # a photo is fully marked without these
FORMATS = (
    "Boxes are read from a folder with a file for each photo (YOLO or DOTA .txt, Pascal VOC .xml, "
    "LabelMe or Create ML .json), or from one file (COCO, Label Studio or Create ML .json, "
    "CVAT .xml, or a .csv table), or from graph files and relation files"
)


class Classes(dict[str, int]):
    """Numbers the class names in the order in which they are met."""

    def number(self, name: str) -> int:
        return self.setdefault(unicodedata.normalize("NFC", name), len(self))


@dataclass(eq=False)
class PhotoBoxes:
    """One photo's boxes. A fault stops only this photo."""

    file: Path
    size: tuple[float, float] | None = None
    """The width and height that the boxes go by; ``None`` for the photo's own."""
    stated_name: str = ""
    """The photo's name, if the file gives it."""
    boxes: list[list[float]] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    stated: list[bool] = field(default_factory=list)
    """Whether a person drew each box: one with a score or a track id is a model's."""
    fault: str | None = None
    left_out: list[tuple[str, str]] = field(default_factory=list)
    """For each object that gets no box: its kind, in the plural, and its place in the file."""
    triples: list[tuple[int, str, int]] = field(default_factory=list)
    """The relations that a person has stated, by box number."""
    guessed_pairs: list[tuple[int, int]] = field(default_factory=list)
    reviewed: bool | None = None
    """Whether a person has been through all of it; ``None`` for a file of boxes alone."""
    image_id: str = ""
    """Its id in a graph or relation file."""
    is_graph: bool = False
    fingerprint: str = ""
    """What its photo looks like, where a graph file records that."""

    def add(
        self,
        place: str,
        xyxy: Sequence[float],
        label: int,
        score: float | None = None,
        shown: str = "",
    ) -> None:
        """Add a box. ``shown`` is how a message describes it, if it is not a box."""
        sane = xyxy and all(abs(side) <= MAX_COORDINATE for side in xyxy)
        if not sane or (least := min(xyxy[2] - xyxy[0], xyxy[3] - xyxy[1])) < 0:
            kind = "inverted" if sane else "impossible"
            self.fault = f"{place} has {shown or f'the {kind} box {list(xyxy)}'}"
        elif score is not None and not 0 <= score <= 1:
            self.fault = f"{place} has the score {score}, which is not between 0 and 1"
        elif least == 0:
            self.left_out.append((EMPTY, place))
        else:
            self.boxes.append(list(xyxy))
            self.labels.append(label)
            self.scores.append(1.0 if score is None else score)
            self.stated.append(score is None)

    @contextmanager
    def reading(self, place: str) -> Iterator[None]:
        """Make a missing or unreadable value this photo's fault."""
        try:
            yield
        except InputError:
            raise
        except WRONG_CONTENT as error:
            missing = " is missing" if isinstance(error, KeyError) else ""
            self.fault = self.fault or f"{place}: {error}{missing}"


def class_name(value: object) -> str:
    if not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("its class has no name")
    return str(value).strip()


def around(points: Iterable[Point]) -> list[float]:
    """Return the smallest upright box that holds the points."""
    pairs = [(float(x), float(y)) for x, y in points]
    if not pairs or not all(math.isfinite(x + y) for x, y in pairs):
        raise ValueError("its points are missing, or are not numbers")
    xs, ys = zip(*pairs, strict=True)
    return [min(xs), min(ys), max(xs), max(ys)]


def from_centre(x: float, y: float, width: float, height: float) -> list[float]:
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def rotated(xyxy: Sequence[float], radians: float, pivot: Point | None = None) -> list[float]:
    """Return the upright box around one that is turned clockwise, by default about its centre."""
    if not radians:
        return list(xyxy)
    x1, y1, x2, y2 = xyxy
    px, py = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cos, sin = math.cos(radians), math.sin(radians)
    offsets = ((x - px, y - py) for x in (x1, x2) for y in (y1, y2))
    return around((px + x * cos - y * sin, py + x * sin + y * cos) for x, y in offsets)


def around_ellipse(x: float, y: float, rx: float, ry: float, radians: float = 0) -> list[float]:
    cos, sin = math.cos(radians), math.sin(radians)
    return from_centre(x, y, 2 * math.hypot(rx * cos, ry * sin), 2 * math.hypot(rx * sin, ry * cos))
