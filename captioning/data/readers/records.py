"""Rows with named fields, each an image and its captions, and finding them in JSON files."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from captioning.data.readers.columns import (
    ADVICE,
    EXPECTED,
    Fields,
    Named,
    at,
    find_fields,
    kinds_of,
)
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
from relgraph.files import read_json
from relgraph.io.ids import PHOTO_ENDING, typed_id
from relgraph.io.reading import Faults, Member, lines, members, rows

_WRAPPERS = {"data", "dataset", "splits", "annotations", "captions", "images", *SPLITS}
_ABOUT = {"info", "version", "name", "description", "dataset", "license", "licenses", "type"}
OF_REGIONS = "texts about a region, and not the whole photo"
_MOST_LISTS = 20  # more keys than this are ids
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
        if isinstance(item, dict) and "original_width" in item:  # as Label Studio marks them
            faults.left_out[OF_REGIONS] += 1
        elif isinstance(item, dict) and (inner := find_fields((*item, "image_id"), kinds=())):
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
        taken = images.edit(as_image_id(row_id)[0])  # by another file, so it is not an image's id
        image_id, numbered = images.first_ids.setdefault(
            name, (name, False) if taken else as_image_id(row_id)
        )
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

    def found() -> Iterator[Member]:
        inside = members(path, lambda key: key.lower() in _WRAPPERS or key == chosen)
        return (member for member in inside if chosen in (None, *member.keys))

    lists, keyed, others, top, seen = dict[Keys, bool](), 0, list[str](), dict[str, str](), None
    for _, keys, item, listed in found():
        if seen == (seen := keys):  # a list goes by its first item
            continue
        if len(top) <= _MOST_LISTS:
            top.setdefault(keys[0], item if isinstance(item, str) else "")
        if listed and is_record(item, named) and not _is_id(keys[-1], item):
            lists[keys] = is_record(item, named, without="id")  # whether it names its images
        elif keys[-1].lower() not in _WRAPPERS | _ABOUT and is_record(_keyed(keys, item), named):
            keyed += 1
        elif keys[-1].lower() not in _ABOUT:
            others.append(f"{keys[-1]!r:.40} with {shown([*item] if type(item) is dict else item)}")
    whole = len(lists) == 1 or (lists and all(map(_split, lists)))
    if not whole and any(lists.values()) and len(lists) <= _MOST_LISTS:
        both = " and ".join(repr(keys[-1]) for keys in lists)
        raise InputError(f"{path}: has records under {both}; choose with --columns records=KEY")
    if whole:
        records = ((m.place, _in_split(m.keys, m.value)) for m in found() if m.keys in lists)
    elif len(top) <= _MOST_LISTS and (table := _rows_of_columns(path, top, named)):
        records = ((f"row {number}", row) for number, row in enumerate(table, start=1))
    elif keyed + len(lists) > len(others):
        ids: dict[str, Any] = {}
        entries = (m for m in found() if m.keys[-1].lower() not in _ABOUT)
        records = ((m.place, _keyed(m.keys, m.value, ids)) for m in entries)
    else:
        what = "; ".join(others[:6]) or (f"nothing under {chosen!r}" if chosen else "no records")
        raise InputError(f"{path}: holds no captions. Found {what}. {_LAYOUTS}")
    return _read_objects(faults, named, records)


def _rows_of_columns(path: Path, top: dict[str, str], named: Named) -> list[dict[str, Any]]:
    """A data frame's file, whose keys are the columns' names: each has a list, or a map by row."""
    if not is_record(top, named):
        return []
    content = {
        name: dict(enumerate(column)) if isinstance(column, list) else column
        for name, column in read_json(path).items()
        if isinstance(column, list | dict)
    }
    places = dict.fromkeys(place for column in content.values() for place in column)
    table = [{name: column.get(place) for name, column in content.items()} for place in places]
    return table if table and is_record(table[0], named) else []


def _is_id(key: str, record: dict[str, Any]) -> bool:
    return bool(re.match(r"\d+$", key) or PHOTO_ENDING.search(key)) or key == record.get("image_id")


def _keyed(keys: Keys, item: Any, ids: dict[str, Any] | None = None) -> dict[str, Any]:
    """The key is the id, unless the record has its own. A file keeps the first of its ``ids``."""
    record, key = item if isinstance(item, dict) else {"caption": item}, typed_id(keys[-1])
    own = find_fields((*(name for name in record if name != "id"), "caption"))
    if own and own.id is not None:
        return _in_split(keys[:-1], record)
    if own and ids is not None:
        key = ids.setdefault(str(own.image([v for k, v in record.items() if k != "id"])), key)
    return _in_split(keys[:-1], record | {"image_id": key})


def _split(keys: Keys) -> str | None:
    return next((key for key in keys if key.lower() in SPLITS), None)


def _in_split(keys: Keys, row: Any) -> Any:
    return {"split": _split(keys)} | row if isinstance(row, dict) and _split(keys) else row


def _fields(row: dict[str, Any], named: Named) -> Fields | None:
    return find_fields(tuple(row), named, kinds_of(row.values()))


def is_record(row: object, named: Named, without: str | None = None) -> bool:
    """Whether it has an image and a caption, even if it leaves a doubt where."""
    row = {k: v for k, v in row.items() if k != without} if isinstance(row, dict) else {}
    try:
        fields = _fields(row, named)
    except ValueError:
        return True
    return bool(fields and isinstance(list(row.values())[fields.captions[0]], str | list))


def is_record_line(line: str, named: Named) -> bool:
    """Whether a line is a record, and not a whole file with its lists."""
    with suppress(ValueError):
        row = as_object(_parse(line))
        lists = (value for value in row.values() if value and isinstance(value, list))
        if (fields := _fields(row, named)) and not any(
            is_record(own[0], (), "id") for own in lists
        ):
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
    if not (isinstance(row, dict) and (fields := _fields(row, named))):
        wanted = " and ".join(repr(name) for part, name in named if part != "records")
        what = f"one with the keys {shown([*row])}" if isinstance(row, dict) else shown(row)
        raise ValueError(f"expected an object with {wanted or EXPECTED}, not {what}; {ADVICE}")
    return fields


def _is_unlabelled_task(row: object, named: Named) -> bool:
    """Label Studio's JSON-MIN has no key for a text area that was left empty."""
    return isinstance(row, dict) and "annotation_id" in row and not _fields(row, named)


def _read_objects(faults: Faults, named: Named, objects: Iterable[tuple[str, Any]]) -> Catalogue:
    images, unlabelled = Catalogue(), None
    for place, row in objects:
        keys, values = (tuple(row), list(row.values())) if isinstance(row, dict) else ((), [])
        known = find_fields((*keys, "caption"))
        with faults.at(place, image=known and known.image(values)):
            if _is_unlabelled_task(row, named):
                faults.left_out["tasks without a caption"] += 1
                unlabelled = place, row
            else:
                add_record(images, fields_of(row, named), values, faults)
    if unlabelled and not images:  # then the text area has a name that is not known
        with faults.at(unlabelled[0]):
            fields_of(unlabelled[1], named)
    return images
