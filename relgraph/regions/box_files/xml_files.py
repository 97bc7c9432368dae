"""Boxes in XML: Pascal VOC with roLabelImg's and LabelMe's shapes, and CVAT's export."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from relgraph.errors import InputError
from relgraph.files import expecting
from relgraph.io.relations.records import stated_size, voc_box, voc_size, xml_root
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

_VOC_SHAPES = ("bndbox", "robndbox", "polygon", "segm/box")


def read_xml(file: Path, classes: Classes) -> PhotoBoxes | list[PhotoBoxes]:
    """One photo's boxes from a VOC file, or each photo's from a CVAT file."""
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
                photo.left_out.append(("objects that are marked as deleted", place))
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
    """A project's export has a folder of photos for each of its subsets."""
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
                    photo.left_out.append(("tags and other labels without a place", place))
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
