"""Karpathy's splits: ``dataset_coco.json``, ``dataset_flickr8k.json`` and their like."""

from itertools import islice
from pathlib import Path
from typing import Any

from captioning.data.readers.catalogue import Catalogue
from captioning.data.readers.images import (
    CaptionedImage,
    Rows,
    as_caption,
    as_file_name,
    as_id,
    as_object,
    as_split,
    peek,
    shown,
)
from captioning.data.readers.streams import json_items

_IDS = ("cocoid", "imgid", "filename")


def is_karpathy(path: Path) -> bool:
    first = islice(json_items(path, "images"), 20)
    return any(peek(row, "sentences") is not None for _, row in first)


def read_karpathy(rows: Rows) -> Catalogue:
    images = Catalogue()
    for place, row in json_items(rows.path, "images"):
        with rows.check(place, peek(row, *_IDS)):
            image = _image(as_object(row))
            if images.add(image) is not image:
                raise ValueError("two images have this id")
    return images


def _image(row: dict[str, Any]) -> CaptionedImage:
    name = as_file_name(row["filename"])
    if row.get("filepath"):
        name = f"{as_file_name(row['filepath']).rstrip('/')}/{name}"
    image_id, numbered = as_id(peek(row, *_IDS))
    if not isinstance(row["sentences"], list):
        raise ValueError(f"`sentences` is {shown(row['sentences'])}, not a list")
    sentences = [pair for pair in map(_sentence, row["sentences"]) if pair[0]]
    tokens = [words for _, words in sentences if words is not None]
    return CaptionedImage(
        image_id,
        name,
        [caption for caption, _ in sentences],
        as_split(row.get("split")),
        numbered,
        tokens if len(tokens) == len(sentences) else None,
    )


def _sentence(row: Any) -> tuple[str, list[str] | None]:
    if (words := as_object(row).get("tokens")) is None:
        return as_caption(row["raw"]), None
    if not isinstance(words, list) or not set(map(type, words)) <= {str}:
        raise ValueError(f"`tokens` is {shown(words)}, not a list of words")
    joined = as_caption(" ".join(words))
    return as_caption(row.get("raw", joined)), words
