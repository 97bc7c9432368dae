"""Tables with a box in each row, as TensorFlow, Roboflow, RetinaNet and makesense.ai have them."""

import csv
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from relgraph.errors import InputError
from relgraph.io.annotations import SIZE_TOLERANCE, stated_size
from relgraph.io.ids import ANY_STEM, PHOTO_ENDING, ByImage
from relgraph.io.photos import size_on_disk
from relgraph.io.reading import lines
from relgraph.regions.box_files import FORMATS, Classes, PhotoBoxes, class_name, from_centre

CLASS_COLUMNS = ("classname", "labelname", "categoryname", "class", "label", "category", "name")
# Each column's names in order of preference, in lower case and with only letters and digits.
_NAMES = {
    "image": "filename imagename imagepath filepath image img photo file path imageid frame",
    "class": " ".join([*CLASS_COLUMNS, "phrase", "text"]),
    "score": "score confidence conf",
    "xmin": "xmin x1 left xtl bboxx bboxleft",
    "ymin": "ymin y1 top ytl bboxy bboxtop",
    "xmax": "xmax x2 right xbr",
    "ymax": "ymax y2 bottom ybr",
    "cx": "cx xc xcenter xcentre centerx centrex",
    "cy": "cy yc ycenter ycentre centery centrey",
    "w": "bboxwidth boxwidth w width",
    "h": "bboxheight boxheight h height",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
}
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_BOXES = (_CORNERS, ("cx", "cy", "w", "h"), ("xmin", "ymin", "w", "h"))
_RETINANET = ["image", *_CORNERS, "class"]
_HEADER = (
    "A table needs a header row that names `filename`, `class`, and either `xmin,ymin,xmax,ymax`, "
    "`xmin,ymin,w,h` or `cx,cy,w,h`, in any order"
)
_SEPARATORS = ",;\t|"

Row = tuple[int, list[str]]


def read_table(file: Path, classes: Classes, photos: Mapping[str, Path]) -> list[PhotoBoxes]:
    """Read each photo's boxes. A row that names only a photo says that it has no objects."""
    separator, first, columns = _layout(file, photos)
    listed: dict[str, PhotoBoxes] = {}
    for number, cells in _rows(file, separator):
        if number < first:
            continue
        if again := _columns(cells):  # where tables were joined
            columns = again
            continue
        row = {key: cells[place] if place < len(cells) else "" for key, place in columns.items()}
        if not row["image"]:
            raise InputError(f"{file}, line {number}: names no photo")
        photo = listed.setdefault(row["image"], PhotoBoxes(file, stated_name=row["image"]))
        with photo.reading(place := f"line {number}"):
            values = {
                key: _number(cell)
                for key, cell in row.items()
                if cell and key not in ("image", "class")
            }
            photo.size = stated_size(values) or photo.size
            if row["class"] or values.keys() - {"width", "height"}:
                label = classes.number(class_name(row["class"]))
                photo.add(place, _box(values, columns), label, values.get("score"))
    sides = (side for photo in listed.values() for box in photo.boxes for side in box)
    if max(sides, default=2) <= SIZE_TOLERANCE:
        for photo in listed.values():  # they are shares
            photo.size = (1, 1)
    return list(listed.values())


def _rows(file: Path, separator: str) -> Iterator[Row]:
    reader = csv.reader((line for _, line in lines(file)), delimiter=separator)
    try:
        for cells in reader:
            if any(cells := [cell.strip().strip('"') for cell in cells]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}") from error


def _layout(file: Path, photos: Mapping[str, Path]) -> tuple[str, int, dict[str, int]]:
    """Return the separator, the first line to read, and the place of each column."""
    starts = {separator: list(islice(_rows(file, separator), 50)) for separator in _SEPARATORS}
    for separator, start in starts.items():
        for number, cells in start:
            if columns := _columns(cells):
                return separator, number, columns
    for separator, start in starts.items():
        if start and _is_retinanet([cells for _, cells in _rows(file, separator)], photos):
            return separator, 1, {key: place for place, key in enumerate(_RETINANET)}
    number, line = next(((n, line.strip()) for n, line in lines(file) if line.strip()), (1, ""))
    raise InputError(f"{file}, line {number}: found {line!r:.150}. {_HEADER}. {FORMATS}")


def _columns(header: list[str]) -> dict[str, int] | None:
    """Return each column's index. A plain ``width`` is the box's only if it needs one."""
    names = [re.sub(r"[\W_]", "", cell).lower() for cell in header]
    if not set(names) & set(_NAMES["class"].split()):
        return None
    found = {
        key: names.index(name)
        for key, choices in _NAMES.items()
        for name in reversed(choices.split())
        if name in names
    }
    if not (box := next((b for b in _BOXES if {"image", *b} <= found.keys()), None)):
        return None
    columns = {key: found[key] for key in ("image", "class", *box)}
    others = (key for key in ("score", "width", "height") if key in found)
    return columns | {key: found[key] for key in others if found[key] not in columns.values()}


def _is_retinanet(table: list[list[str]], photos: Mapping[str, Path]) -> bool:
    """Whether rows without a header are a photo, two corners and a class.

    Every row must fit that, and one must rule out that the second corner is a width and height.
    """
    if not all(len(cells) == 6 and PHOTO_ENDING.search(cells[0]) for cells in table):
        return False
    known = ByImage(photos.items())
    with suppress(ValueError):
        boxes = [(cells[0], [*map(_number, cells[1:5])]) for cells in table if any(cells[1:])]
        if all(x1 <= x2 and y1 <= y2 for _, (x1, y1, x2, y2) in boxes):
            for name, (x1, y1, x2, y2) in boxes:
                if photo := known.get(name, ANY_STEM):
                    width, height = size_on_disk(photo)
                    if x1 + x2 > SIZE_TOLERANCE * width or y1 + y2 > SIZE_TOLERANCE * height:
                        return True
    return False


def _number(cell: str) -> float:
    """Parse a number. A decimal comma counts, except where it may separate thousands."""
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", cell):
        raise ValueError(f"the comma in {cell!r} may stand for thousands or for a decimal point")
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        raise ValueError(f"{cell!r:.40} is not a number") from None


def _box(values: Mapping[str, float], columns: Mapping[str, int]) -> list[float]:
    if "xmax" in columns:
        return [values[key] for key in _CORNERS]
    if "cx" in columns:
        return from_centre(values["cx"], values["cy"], values["w"], values["h"])
    x, y = values["xmin"], values["ymin"]
    return [x, y, x + values["w"], y + values["h"]]
