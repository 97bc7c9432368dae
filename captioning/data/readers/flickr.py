"""Flickr token files, with the split lists beside them."""

import logging
import re

from captioning.data.readers.images import CaptionedImage, Rows, as_caption
from captioning.data.readers.streams import lines

log = logging.getLogger(__name__)

_ID = re.compile(r"\S#\d")
_LINE = re.compile(r'"?(?P<name>[^\t]+?)#\d+"?(\s+(?P<caption>[^\t]*))?')
_SPLITS = {"train": "train", "dev": "val", "test": "test"}


def read_flickr(rows: Rows) -> list[CaptionedImage]:
    images: dict[str, CaptionedImage] = {}
    first = next((number for number, line in lines(rows.path) if _ID.search(line)), 0)
    for number, line in lines(rows.path):
        if number < first or not (line := line.strip()):
            continue
        with rows.check(f"line {number}"):
            if not (match := _LINE.fullmatch(line)):
                raise ValueError("expected the two columns of a Flickr token file")
            name = match["name"]
            if caption := as_caption(match["caption"] or ""):
                images.setdefault(name, CaptionedImage(name, name)).captions.append(caption)
    for stem, split in _SPLITS.items():
        for file in rows.path.parent.glob(f"[!.]*.{stem}Images.txt"):
            for _, name in lines(file):
                if name.strip() in images:
                    images[name.strip()].split = split
    return list(images.values())
