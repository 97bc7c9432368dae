"""Boxes in JSON (COCO, Label Studio, LabelMe, Create ML) and in XML (Pascal VOC, CVAT)."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

from relgraph.errors import InputError
from relgraph.files import expecting, read_json
from relgraph.io.annotations import (
    annotations_of,
    coco_images,
    coco_names,
    is_task,
    look_up,
    photo_of,
    stated_size,
    voc_box,
    voc_size,
    xml_root,
)
from relgraph.io.ids import as_id, base_name
from relgraph.io.reading import Faults, events, head, rows, section
from relgraph.regions.box_files import (
    DELETED,
    FORMATS,
    NO_BOX,
    NO_PLACE,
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
    """Return one photo's boxes from a LabelMe file, or each photo's from any other."""
    if next(events(file))[0] == "start_array":
        first = next((row for _, row in rows(file)), None)
        if is_task(first):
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
    names, images = coco_names(Faults(file), "categories", as_id), coco_images(Faults(file))
    labels = {key: classes.number(name) for key, name in names.items()}
    photos = {key: PhotoBoxes(file, i.size, i.file_name or key) for key, i in images.items()}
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
    photo = PhotoBoxes(file, size, base_name(str(content.get("imagePath") or "")))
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
    photo = PhotoBoxes(file, (100, 100), name := photo_of(task))
    annotations = annotations_of(task)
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
                photo.left_out.append((NO_BOX, place))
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


_VOC_SHAPES = ("bndbox", "robndbox", "polygon", "segm/box")


def read_xml(file: Path, classes: Classes) -> PhotoBoxes | list[PhotoBoxes]:
    """Return one photo's boxes from a VOC file, or each photo's from a CVAT file."""
    try:
        root = xml_root(file)
    except ValueError as error:
        return PhotoBoxes(file, fault=str(error))
    if root.tag == "annotations" and root.find("track") is not None and root.find("image") is None:
        raise InputError(f"{file}: is CVAT's export for video; export it as `CVAT for images`")
    if root.tag == "annotations" and root.find("image") is not None:
        with expecting(file, "a CVAT file"):
            return _read_cvat(file, root, classes)
    if root.tag.lower() != "annotation" and root.find("object") is None:
        fault = f"the XML starts with <{root.tag}>, not with VOC's <annotation>. {FORMATS}"
        return PhotoBoxes(file, fault=fault)
    return _read_voc(file, root, classes)


def _read_voc(file: Path, root: Element, classes: Classes) -> PhotoBoxes:
    photo = PhotoBoxes(file, stated_name=root.findtext("filename", "").strip())
    with photo.reading("its size"):
        photo.size = voc_size(root)
    for number, item in enumerate(root.iter("object"), start=1):
        with photo.reading(place := f"object {number}"):
            if item.findtext("deleted", "").strip() == "1":
                photo.left_out.append((DELETED, place))
            elif xyxy := _voc_shape(item):
                photo.add(place, xyxy, classes.number(class_name(item.findtext("name"))))
            else:
                photo.left_out.append(("objects without a bndbox, robndbox or polygon", place))
    return photo


def _voc_shape(item: Element) -> list[float] | None:
    for shape in (found for path in _VOC_SHAPES for found in item.iterfind(path)):
        values = {side.tag: side.text or "" for side in shape}
        if shape.tag == "bndbox" and values.keys() & {"xmin", "ymin", "xmax", "ymax"}:
            return list(voc_box(shape))
        if "cx" in values:
            *box, radians = (float(values[key]) for key in ("cx", "cy", "w", "h", "angle"))
            return rotated(from_centre(*box), radians)
        # <pt><x>, <x1> or <x_left_top>, by the tool
        xs, ys = ([float(e.text or "") for e in shape.iter() if e.tag[0] == axis] for axis in "xy")
        if xs:
            return around(zip(xs, ys, strict=True))
    return None


def _read_cvat(file: Path, root: Element, classes: Classes) -> list[PhotoBoxes]:
    """Read CVAT's export. A project's has a folder of photos for each of its subsets."""
    images, photos = root.findall("image"), []
    in_subsets = len({image.get("subset") for image in images}) > 1
    for image in images:
        name = image.attrib["name"]
        name = f"{image.attrib['subset']}/{name}" if in_subsets else name
        photos.append(photo := PhotoBoxes(file, stated_size(image.attrib), name))
        for number, shape in enumerate(image, start=1):
            with photo.reading(place := f"{shape.tag} {number} of {name}"):
                if xyxy := _cvat_shape(shape):
                    photo.add(place, xyxy, classes.number(class_name(shape.get("label"))))
                else:
                    photo.left_out.append((NO_PLACE, place))
    return photos


def _cvat_shape(shape: Element) -> list[float] | None:
    def numbers(*keys: str) -> list[float]:
        return [float(shape.attrib[key]) for key in keys]

    radians = math.radians(float(shape.get("rotation", 0)))
    if shape.tag == "box":
        return rotated(numbers("xtl", "ytl", "xbr", "ybr"), radians)
    if shape.tag == "ellipse":
        x, y, rx, ry = numbers("cx", "cy", "rx", "ry")
        return around_ellipse(x, y, rx, ry, radians)
    if shape.tag == "mask":
        x, y, width, height = numbers("left", "top", "width", "height")
        return [x, y, x + width, y + height]
    if shape.tag == "cuboid":
        corners = [key[1:] for key in shape.attrib if re.fullmatch("x[tb][lr][12]", key)]
        return around(numbers(f"x{corner}", f"y{corner}") for corner in corners)
    lists = [  # a skeleton has its points inside
        part.attrib["points"]
        for part in shape.iter()
        if "points" in part.attrib and part.get("outside") != "1"
    ]
    points = [list(map(float, pair.split(","))) for text in lists for pair in text.split(";")]
    return around(points) if points else None
