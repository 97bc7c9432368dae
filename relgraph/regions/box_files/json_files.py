"""Boxes in JSON: COCO's instances, and the files of Label Studio, LabelMe and Create ML."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from relgraph.errors import InputError
from relgraph.files import expecting, read_json
from relgraph.io import label_studio
from relgraph.io.ids import as_id
from relgraph.io.reading import events, head, rows, section
from relgraph.io.relations.records import look_up, stated_name, stated_size
from relgraph.regions.box_files.records import (
    FORMATS,
    Classes,
    PhotoBoxes,
    around,
    around_ellipse,
    class_name,
    from_centre,
    rotated,
)


def is_for_one_photo(file: Path) -> bool:
    """Whether a JSON file in a folder of labels starts as LabelMe's or Create ML's does."""
    with suppress(InputError):
        start = "".join(line for _, line in head(file))
        return '"shapes"' in start or (start.lstrip()[:1] == "[" and '"coordinates"' in start)
    return False


def read_json_boxes(file: Path, classes: Classes) -> PhotoBoxes | list[PhotoBoxes]:
    """One photo's boxes from a LabelMe file, or each photo's from any other."""
    if next(events(file))[0] == "start_array":
        first = next((row for _, row in rows(file)), None)
        if label_studio.is_task(first):
            with expecting(file, "Label Studio's JSON export"):
                return [_read_task(file, task, classes) for _, task in rows(file)]
        if isinstance(first, dict) and "annotations" in first:
            with expecting(file, "a Create ML file"):
                photos = [_read_create_ml(file, row, classes) for _, row in rows(file)]
            return photos if photos[1:] else photos[0]
        found = f"a list of {_described(first)}"
    elif _has_rows(file, "images"):
        with expecting(file, "a COCO instances file"):
            return _read_coco(file, classes)
    elif section(file, "shapes") is not None:
        with expecting(file, "a LabelMe file"):
            return _read_labelme(file, read_json(file), classes)
    else:
        found = _described(read_json(file))
    raise InputError(f"{file}: holds {found}, which is not a known layout. {FORMATS}")


def _has_rows(file: Path, key: str) -> bool:
    with suppress(ValueError):
        return any(rows(file, key))
    return False


def _described(value: object) -> str:
    return f"the keys {[*value]!r:.150}" if isinstance(value, dict) else f"{value!r:.60}"


def _score(row: dict[str, Any]) -> float | None:
    return None if row.get("score") is None else float(row["score"])


def _read_coco(file: Path, classes: Classes) -> list[PhotoBoxes]:
    labels: dict[str, int] = {}
    for _, row in rows(file, "categories"):
        number = classes.number(as_id(row["name"]))
        if labels.setdefault(as_id(row["id"]), number) != number:
            raise InputError(f"{file}: category {row['id']} is listed twice")
    photos: dict[str, PhotoBoxes] = {}
    for _, row in rows(file, "images"):
        image_id, size = as_id(row["id"]), stated_size(row)
        name = stated_name(row) or image_id
        photo = photos.setdefault(image_id, PhotoBoxes(file, size, name))
        if (photo.stated_name, photo.size) != (name, size):
            raise InputError(f"{file}: image {image_id} ({name}) is listed twice")
    for place, row in rows(file, "annotations"):
        which = f"annotation {row['id']}" if "id" in row else place
        with expecting(file, f"a COCO instances file, at {which}"):
            photo = look_up(photos, row["image_id"], "image_id")
            label = look_up(labels, row["category_id"], "category_id")
            if float(row.get("iscrowd") or row.get("ignore") or 0):
                photo.left_out.append(("regions that are marked `iscrowd` or `ignore`", which))
                continue
            box, score = list(map(float, row["bbox"])), _score(row)
        xyxy = [box[0], box[1], box[0] + box[2], box[1] + box[3]] if len(box) == 4 else []
        photo.add(which, xyxy, label, score, f"the bbox {box}, which is not x, y, width, height")
    return list(photos.values())


def _read_labelme(file: Path, content: dict[str, Any], classes: Classes) -> PhotoBoxes:
    size = stated_size({"width": content.get("imageWidth"), "height": content.get("imageHeight")})
    name = str(content.get("imagePath") or "").replace("\\", "/").rpartition("/")[2]
    photo = PhotoBoxes(file, size, name)
    for number, shape in enumerate(content["shapes"], start=1):
        with photo.reading(place := f"shape {number}"):
            if shape.get("shape_type") == "circle":  # its centre, and a point of its edge
                (x, y), radius = shape["points"][0], math.dist(*shape["points"])
                xyxy = around_ellipse(x, y, radius, radius)
            else:
                xyxy = around(shape["points"])
            photo.add(place, xyxy, classes.number(class_name(shape["label"])), _score(shape))
    return photo


def _read_create_ml(file: Path, row: dict[str, Any], classes: Classes) -> PhotoBoxes:
    photo = PhotoBoxes(file, stated_name=as_id(row.get("imagefilename") or row["image"]))
    for number, item in enumerate(row["annotations"], start=1):
        with photo.reading(place := f"annotation {number} of {photo.stated_name}"):
            box = (float(item["coordinates"][key]) for key in ("x", "y", "width", "height"))
            photo.add(place, from_centre(*box), classes.number(class_name(item["label"])))
    return photo


def _read_task(file: Path, task: dict[str, Any], classes: Classes) -> PhotoBoxes:
    """Label Studio gives percentages. A region's shape and its label may be two results."""
    photo = PhotoBoxes(file, (100, 100), name := label_studio.photo_of(task))
    annotations = label_studio.annotations_of(task)
    if len(annotations) != 1:
        count = len(annotations) or "no"
        photo.fault = f"the task for {name} has {count} annotations; it needs exactly one"
        return photo
    regions: dict[object, dict[str, Any]] = {}
    for number, result in enumerate(annotations[0]):
        regions.setdefault(result.get("id", number), {}).update(result | result.get("value", {}))
    for number, region in enumerate(regions.values(), start=1):
        with photo.reading(place := f"result {number} of {name}"):
            names = next((v for key, v in region.items() if key.endswith("labels") and v), None)
            if (xyxy := _task_shape(region)) and names:
                photo.add(place, xyxy, classes.number(class_name(names[0])))
            else:
                photo.left_out.append(("results that are not a labelled box or outline", place))
    return photo


def _task_shape(region: dict[str, Any]) -> list[float] | None:
    if "points" in region:
        return around(region["points"])
    if not region.keys() & {"height", "radiusY"}:
        return None
    # Shapes turn in pixels, where the percentages of the two sides differ in length.
    radians = math.radians(region.get("rotation") or 0)
    aspect = region["original_width"] / region["original_height"] if radians else 1
    x, y = region["x"] * aspect, region["y"]
    if "radiusY" in region:
        box = around_ellipse(x, y, region["radiusX"] * aspect, region["radiusY"], radians)
    else:
        box = rotated([x, y, x + region["width"] * aspect, y + region["height"]], radians, (x, y))
    return [box[0] / aspect, box[1], box[2] / aspect, box[3]]
