"""Bottom-up TSV: ``image_id, image_w, image_h, num_boxes, boxes, features``, arrays in base64."""

import binascii
import codecs
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from relgraph.errors import InputError
from relgraph.io.features.rows import MAX_ROW_BYTES, Row, check_bytes, check_count, parse_id

COLUMNS = ["image_id", "image_w", "image_h", "num_boxes", "boxes", "features"]


def read_tsv(path: Path) -> Iterator[Row]:
    """Lines are split as bytes: their fields are far beyond the ``csv`` module's limit."""
    with path.open("rb", buffering=2**20) as file:
        lines = iter(partial(file.readline, MAX_ROW_BYTES + 1), b"")
        for number, line in enumerate(lines, start=1):
            fields = _split(line.removeprefix(codecs.BOM_UTF8))
            names = [field[:256].decode(errors="surrogateescape") for field in fields[:7]]
            if any(fields) and [name.lower() for name in names] != COLUMNS:
                load = partial(_decode, fields, len(line))
                yield Row(f"{path}, line {number}", parse_id(names[0]), load)
            while line and not line.endswith(b"\n"):  # the rest of a line past the limit
                line = next(lines, b"")


def _split(line: bytes) -> list[bytes]:
    separator = next((mark for mark in (b"\t", b";") if mark in line), b",")
    fields = line.rstrip(b"\r\n " + separator).split(separator, 100)
    return [field.strip(b' "') for field in fields]


def _decode(fields: list[bytes], length: int) -> dict[str, Any]:
    check_bytes("the line", length)
    if len(fields) != len(COLUMNS):
        raise InputError(f"has {len(fields)} fields, not the 6 of {', '.join(COLUMNS)}")
    width, height, count = map(_number, COLUMNS[1:4], fields[1:4])
    if not count.is_integer():
        raise InputError(f"num_boxes is {count}, not a whole number")
    check_count(int(count))
    boxes, features = (_array(COLUMNS[n], fields[n], int(count)) for n in (4, 5))
    return {"image_w": width, "image_h": height, "boxes": boxes, "features": features}


def _number(name: str, field: bytes) -> float:
    try:
        return float(field)
    except ValueError:
        raise InputError(
            f"{name} is {field[:20].decode(errors='replace')!r}, not a number"
        ) from None


def _array(name: str, field: bytes, count: int) -> np.ndarray:
    if field.startswith(b"b'"):  # the original writer, run on Python 3, prints b'...'
        field = field[2:].removesuffix(b"'")
    try:
        content = binascii.a2b_base64(field, strict_mode=True)
    except binascii.Error as error:
        raise InputError(f"{name} are cut short or are not base64 ({error})") from error
    if len(content) % (4 * count):
        raise InputError(f"{name} hold {len(content)} bytes, which is not {count} rows of float32")
    return np.frombuffer(content, "<f4").reshape(count, -1)
