"""Reading phrases with their boxes: rows of JSON, or any box file whose labels are phrases."""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from relgraph.errors import InputError
from relgraph.files import read_json
from relgraph.geometry import as_boxes
from relgraph.io.annotations import warn_of_misfit
from relgraph.io.ids import example_with_hint
from relgraph.io.photos import full_size, open_photo, photos_for
from relgraph.io.reading import Faults, head, lines
from relgraph.regions.box_files.tables import CLASS_COLUMNS
from relgraph.regions.own_boxes import OwnBoxes, on_photo
from relgraph.text import words_of

log = logging.getLogger(__name__)

ROW = '{"file_name": "a.jpg", "text": "the left dog", "xyxy": [10, 20, 110, 220]}'


class PhotoPhrases(NamedTuple):
    texts: list[str]
    xyxy: Tensor
    """In shares of the photo. A row of zeros says that the photo has no such thing."""


def read_phrases(path: Path, photos: Mapping[str, Path]) -> dict[Path, PhotoPhrases]:
    """Read the phrases of each of these photos that has any."""
    rows = _json_rows(path)
    found = dict(_from_box_files(path, photos) if rows is None else _from_rows(path, rows, photos))
    if not any(phrases.xyxy.any() for phrases in found.values()):
        raise InputError(f"{path}: has no phrase with a box")
    return found


def _json_rows(path: Path) -> dict[str, Any] | None:
    """Return a file's rows by their places, or ``None`` if it is a box file."""
    if path.suffix.lower() == ".jsonl":
        faults, rows = Faults(path), dict[str, Any]()
        for number, line in lines(path):
            with faults.at(place := f"line {number}"):
                rows |= {place: json.loads(line)} if line.strip() else {}
        return rows
    if path.suffix.lower() == ".json" and isinstance(content := read_json(path), list):
        keys = {key.lower() for row in content[:1] if isinstance(row, dict) for key in row}
        if not content or keys & {"text", "xyxy"}:
            return {f"record {number}": row for number, row in enumerate(content, start=1)}
    return None


def _from_rows(
    path: Path, rows: Mapping[str, Any], photos: Mapping[str, Path]
) -> Iterator[tuple[Path, PhotoPhrases]]:
    by_name = defaultdict(list)
    for place, row in rows.items():
        try:
            name, text, xyxy = _checked(row)
        except (InputError, TypeError, ValueError) as error:
            raise InputError(f"{path}, {place}: {error}. A row is like {ROW}") from error
        by_name[name].append((text, xyxy))
    files = photos_for(by_name, dict(photos), pair_lone=False)
    if lost := [name for name in by_name if name not in files]:
        example = example_with_hint(lost, photos)
        if not files:
            raise InputError(f"{path}: none of its photos is there, such as {example}")
        log.warning("%s: %d photos are not there, and are left out: %s", path, len(lost), example)
    for name in filter(files.__contains__, by_name):
        texts, boxes = zip(*by_name[name], strict=True)
        xyxy, photo = torch.stack(boxes), open_photo(files[name])
        boxed, size = xyxy.any(-1), full_size(photo)
        warn_of_misfit(f"{path}, image {name}", xyxy[boxed].tolist(), size)
        try:
            xyxy[boxed] = on_photo(xyxy[boxed], size, photo)
        except InputError as error:
            raise InputError(f"{path}, image {name}: {error}") from error
        yield files[name], PhotoPhrases(list(texts), xyxy / torch.tensor(size).tile(2))


def _checked(row: object) -> tuple[str, str, Tensor]:
    given = {key.strip().lower(): v for key, v in row.items()} if isinstance(row, dict) else {}
    if missing := [key for key in ("file_name", "text", "xyxy") if key not in given]:
        raise ValueError(f"{missing[0]} is missing")
    words_of(given["text"])
    if given["xyxy"] is None:
        return str(given["file_name"]), given["text"], torch.zeros(4)
    if not isinstance(box := given["xyxy"], list) or len(box) != 4:
        raise ValueError(f"xyxy must be a list of four numbers, not {box!r:.60}")
    [xyxy] = as_boxes([list(map(float, box))], allow_empty=False)
    return str(given["file_name"]), given["text"], xyxy


def _from_box_files(path: Path, photos: Mapping[str, Path]) -> Iterator[tuple[Path, PhotoPhrases]]:
    for number, line in head(path) if path.suffix.lower() in (".csv", ".tsv") else ():
        cells = {re.sub(r"[\W_]", "", cell) for cell in re.split(r"[,;\t|]", line.lower())}
        if cells & {"text", "phrase"} and (other := cells & set(CLASS_COLUMNS)):
            raise InputError(
                f"{path}, line {number}: the column {min(other)!r} would be read as the phrase; "
                "delete or rename it"
            )
    boxes = OwnBoxes([path], photos, to_learn=True)
    for image_id in boxes.found:
        found = boxes(image_id, photo := open_photo(photos[image_id]))
        stated = boxes.stated(image_id)
        texts = [boxes.classes[label] for label in found.label[stated].tolist()]
        try:
            list(map(words_of, texts))
        except InputError as error:
            raise InputError(f"{path}, image {image_id}: the label {error}") from error
        if texts:
            xyxy = found.xyxy[stated] / torch.tensor(full_size(photo)).tile(2)
            yield photos[image_id], PhotoPhrases(texts, xyxy)
