"""Readers of caption files: Flickr token files, COCO captions and COCO results."""

import logging
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relgraph.errors import InputError
from relgraph.io.files import expecting, read_json, read_text

log = logging.getLogger(__name__)

_FLICKR_ID = re.compile(r"\S#\d")
_FLICKR_LINE = re.compile(r'"?(?P<name>[^\t]+?)#\d+"?(\s+(?P<caption>[^\t]*))?')
_FLICKR_SPLITS = {"train": "train", "dev": "val", "test": "test"}


@dataclass
class CaptionedImage:
    image_id: str
    file_name: str
    captions: list[str] = field(default_factory=list)
    split: str | None = None


def read_captions(path: Path) -> list[CaptionedImage]:
    """Read a COCO ``.json`` file, a Flickr token file, or a folder that holds one token file.

    Images without a caption are left out.
    """
    if path.is_dir():
        files = [file for file in path.glob("[!.]*.token*") if ".lemma." not in file.name]
        if len(files) != 1:
            raise InputError(
                f"{path}: is a folder without one Flickr token file; name the caption file"
            )
        path = files[0]
    images = _read_coco(path) if path.suffix.lower() == ".json" else _read_flickr(path)
    for image in images:
        image.captions = [" ".join(text.split()) for text in image.captions if text.strip()]
    if not any(image.captions for image in images):
        raise InputError(f"{path}: holds no captions")
    return [image for image in images if image.captions]


def _read_coco(path: Path) -> list[CaptionedImage]:
    content = read_json(path)
    with expecting(path, "a COCO caption file"):
        if not isinstance(content, dict):
            raise ValueError("it must be an object with `images` and `annotations`")
        images = {}
        for row in content["images"]:
            if (image_id := str(row["id"])) in images:
                raise ValueError(f"two images have the id {image_id}")
            images[image_id] = CaptionedImage(image_id, str(row.get("file_name", image_id)))
        for row in content["annotations"]:
            if str(row["image_id"]) not in images:
                raise ValueError(f"image {row['image_id']} has a caption but is not in `images`")
            images[str(row["image_id"])].captions.append(_caption(row))
    return list(images.values())


def _caption(row: dict[str, Any]) -> str:
    if not isinstance(row["caption"], str):
        raise ValueError(f"the caption of image {row['image_id']} is {row['caption']!r}, not text")
    return row["caption"]


def _read_flickr(path: Path) -> list[CaptionedImage]:
    images: dict[str, CaptionedImage] = {}
    lines = [
        (n, line.strip()) for n, line in enumerate(read_text(path).split("\n"), 1) if line.strip()
    ]
    title = next((i for i, (_, line) in enumerate(lines) if _FLICKR_ID.search(line)), 0)
    if title:
        log.warning("%s: skipping what comes before line %d as a title", path, lines[title][0])
    for number, line in lines[title:]:
        if not (match := _FLICKR_LINE.fullmatch(line)):
            raise InputError(
                f"{path}, line {number}: expected the two columns of a Flickr token file "
                f"(`name.jpg#0`, a tab, a caption), not {line[:60]!r}; COCO files end in .json"
            )
        name = match["name"]
        images.setdefault(name, CaptionedImage(name, name)).captions.append(match["caption"] or "")
    for stem, split in _FLICKR_SPLITS.items():
        for file in path.parent.glob(f"[!.]*.{stem}Images.txt"):
            for name in map(str.strip, read_text(file).split("\n")):
                if name in images:
                    images[name].split = split
    return list(images.values())


def read_results(path: Path) -> dict[str, str]:
    """Read a COCO results list: one caption for each image id."""
    content, results = read_json(path), {}
    with expecting(path, "a COCO results file"):
        if not isinstance(content, list) or not content:
            raise ValueError("it must be a list of {image_id, caption}, with at least one")
        for row in content:
            if (image_id := str(row["image_id"])) in results:
                raise ValueError(f"image {image_id} has more than one caption")
            results[image_id] = _caption(row)
    return results
