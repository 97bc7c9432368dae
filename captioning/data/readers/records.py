"""Rows with named fields, each an image and its captions, and finding them in JSON files."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from captioning.data.readers.columns import ADVICE, EXPECTED, Fields, Named, at, find_fields
from captioning.data.readers.images import (
    SPLITS,
    CaptionedImage,
    Catalogue,
    as_file_name,
    as_image_id,
    as_object,
    as_split,
    shown,
    usable,
)
from relgraph.errors import InputError
from relgraph.io.ids import SUFFIX, typed_id
from relgraph.io.reading import Faults, lines, members, rows

_WRAPPERS = {"data", "dataset", "splits", "annotations", "captions", "images", *SPLITS}
_LAYOUTS = (
    "JSON is read as a list of records, such a list under a key or under each split, a map from "
    f"ids to captions, or COCO's or Karpathy's layout. A record names {EXPECTED}; else {ADVICE}"
)

Keys = tuple[str, ...]


def captions_of(fields: Fields, values: Sequence[Any], faults: Faults) -> list[str]:
    """A row's captions, less those that are not to be used."""
    if any(str(at(values, flag)).lower() in ("true", "yes", "1", "1.0") for flag in fields.unused):
        faults.left_out["rows that the file marks as not to be used"] += 1
        return []
    cells = [cell for column in fields.captions if (cell := at(values, column)) is not None]
    captions = []
    for item in (c for cell in cells or [None] for c in (cell if type(cell) is list else [cell])):
        if isinstance(item, dict) and (inner := find_fields((*item, "image_id"))):
            captions += captions_of(inner, list(item.values()), faults)
        else:
            captions += usable(item, faults)
    return captions


def add_record(images: Catalogue, fields: Fields, values: Sequence[Any], faults: Faults) -> None:
    """Add a row's captions to its image. A corrupt row changes nothing."""
    file, given_id, row_id = (at(values, n) for n in (fields.file, fields.id, fields.row_id))
    if several := isinstance(file, list):  # as a medical report has
        faults.left_out["photos after the first of their record"] += max(len(file) - 1, 0)
        file = next(iter(file), None)
    if (file if fields.id is None else given_id) in (None, ""):
        raise ValueError("names no image")
    name = as_file_name(as_image_id(given_id if fields.file is None else file)[0])
    if fields.id is not None:
        image_id, numbered = as_image_id(given_id)
    elif row_id not in (None, "") and several:
        image_id, numbered = as_image_id(row_id)
    elif row_id not in (None, "") and fields.guessed:
        image_id, numbered = images.first_ids.setdefault(name, as_image_id(row_id))
    else:
        image_id, numbered = name, as_image_id(file)[1]
    captions, split = captions_of(fields, values, faults), as_split(at(values, fields.split))
    image = images.add(CaptionedImage(image_id, name, [], split, numbered))
    if name != image.file_name:
        raise ValueError(f"is {name} here, and {image.file_name} in an earlier row")
    if split and image.split and split != image.split:
        raise ValueError(f"is in {split} here, and in {image.split} in an earlier row")
    image.split = image.split or split
    image.captions += captions


def read_json_list(faults: Faults, named: Named) -> Catalogue:
    return _read_objects(faults, named, rows(faults.path, by_line=True))


def read_json_lines(faults: Faults, named: Named) -> Catalogue:
    def objects() -> Iterable[tuple[str, Any]]:
        for number, line in lines(faults.path):
            if line.strip():
                with faults.at(f"line {number}", image=_name_in(line)):
                    yield f"line {number}", _parse(line)

    return _read_objects(faults, named, objects())


def read_json_object(faults: Faults, named: Named) -> Catalogue:
    """Records in a list under a key or under each split, or a map from ids to captions."""
    path, chosen = faults.path, dict(named).get("records")

    def found() -> Iterator[tuple[str, Keys, Any]]:
        inside = members(path, lambda key: key.lower() in _WRAPPERS or key == chosen)
        return (member for member in inside if chosen in (None, *member[1]))

    lists, keyed, others, seen = list[Keys](), 0, list[str](), None
    for _, keys, item in found():
        if seen != (seen := keys):  # a list goes by its first item
            if is_record(item, named) and not _is_id(keys[-1], item):
                lists.append(keys)
            elif keys[-1].lower() not in _WRAPPERS and is_record(_keyed(keys, item), named):
                keyed += 1
            else:
                others.append(
                    f"{keys[-1]!r:.40} with {shown([*item] if type(item) is dict else item)}"
                )
    if lists[1:] and len(lists) <= 20 and not all(map(_split, lists)):
        listed = " and ".join(repr(keys[-1]) for keys in lists)
        raise InputError(f"{path}: has records under {listed}; choose with --columns records=KEY")
    if 0 < len(lists) <= 20:
        records = (
            (p, _split(keys) | row if type(row) is dict else row)
            for p, keys, row in found()
            if keys in lists
        )
    elif keyed + len(lists) > len(others):
        records = ((place, _keyed(keys, item)) for place, keys, item in found())
    else:
        what = "; ".join(others[:6]) or (f"nothing under {chosen!r}" if chosen else "nothing")
        raise InputError(f"{path}: holds no captions. Found {what}. {_LAYOUTS}")
    return _read_objects(faults, named, records)


def _is_id(key: str, record: dict[str, Any]) -> bool:
    return bool(re.search(rf"^\d+$|{SUFFIX}$", key)) or key == record.get("image_id")


def _keyed(keys: Keys, item: Any) -> dict[str, Any]:
    record = item if isinstance(item, dict) else {"caption": item}
    return _split(keys[:-1]) | record | {"image_id": typed_id(keys[-1])}


def _split(keys: Keys) -> dict[str, str]:
    return next(({"split": key} for key in keys if key.lower() in SPLITS), {})


def is_record(row: object, named: Named) -> bool:
    """Whether it has an image and a caption, even if it leaves a doubt where."""
    try:
        fields = find_fields(tuple(row), named) if isinstance(row, dict) else None
    except ValueError:
        return True
    values = list(as_object(row).values()) if fields else []
    return bool(fields and all(isinstance(values[n], str | list) for n in fields.captions[:1]))


def is_record_line(line: str, named: Named) -> bool:
    """Whether a line is a record, and not a whole file with its lists."""
    with suppress(ValueError):
        row = as_object(_parse(line))
        if fields := find_fields(tuple(row), named):
            return not isinstance(fields.image(list(row.values())), list | dict)
    return False


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error.msg} (column {error.pos + 1})") from error
    except RecursionError as error:
        raise ValueError("has too many open brackets") from error


def _name_in(line: str) -> str | None:
    """The image of a line that may not parse."""
    match = re.search(r'"(?:file_name|image_id|image)":\s*"?([^",}]+)', line)
    return match[1].strip() if match else None


def fields_of(row: object, named: Named) -> Fields:
    if not (isinstance(row, dict) and (fields := find_fields(tuple(row), named))):
        wanted = " and ".join(repr(name) for part, name in named if part != "records")
        what = f"one with the keys {shown([*row])}" if isinstance(row, dict) else shown(row)
        raise ValueError(f"expected an object with {wanted or EXPECTED}, not {what}; {ADVICE}")
    return fields


def _read_objects(faults: Faults, named: Named, objects: Iterable[tuple[str, Any]]) -> Catalogue:
    images = Catalogue()
    for place, row in objects:
        keys, values = (tuple(row), list(row.values())) if isinstance(row, dict) else ((), [])
        known = find_fields((*keys, "caption"), guess=False)
        with faults.at(place, image=known and known.image(values)):
            add_record(images, fields_of(row, named), values, faults)
    return images
