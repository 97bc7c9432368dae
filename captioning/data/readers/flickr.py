"""Flickr token files, and the split lists beside them."""

import re
from dataclasses import replace
from pathlib import Path

from captioning.data.readers.images import (
    CaptionedImage,
    Catalogue,
    as_file_name,
    shown,
    skip_title,
    usable,
)
from relgraph.io.ids import ByImage
from relgraph.io.reading import Faults, head, lines

NUMBERED_NAME = re.compile(r"\S#\d")
TAG = r"(?:#[a-z]{2,3})?#\d++"  # after a photo's name: `#0`, or Flickr8k-CN's `#enc#0`
_NUMBER = re.compile(rf'(?<=.){TAG}"?(?=\s|$)')
_SPLITS = {"train": "train", "dev": "val", "test": "test"}


def read_flickr(faults: Faults) -> Catalogue:
    images = Catalogue()
    start = head(faults.path)
    first = next(number for number, line in start if NUMBERED_NAME.search(line))
    skip_title(faults.path, start, first)
    for number, line in lines(faults.path):
        if number < first or not (line := line.strip()):
            continue
        name, text = split_line(line)
        with faults.at(f"line {number}", image=name):
            if not name or "\t" in text:
                raise ValueError(
                    "expected the two columns of a Flickr token file "
                    f"(`name.jpg#0`, a tab, a caption), not {shown(line)}"
                )
            name, captions = as_file_name(name), usable(text, faults)
            images.add(CaptionedImage(name, name)).captions += captions
    return with_split_lists(images, faults.path.parent)


def split_line(line: str) -> tuple[str, str]:
    """The photo's name, which is empty if the line has none, and what follows its number."""
    column, tab, _ = line.partition("\t")
    for match in _NUMBER.finditer(column := column.rstrip()):
        if not tab or match.end() == len(column):
            return line[: match.start()].removeprefix('"'), line[match.end() :].strip()
    return "", line


def with_split_lists(images: Catalogue, folder: Path) -> Catalogue:
    """Take the splits from ``*.trainImages.txt`` and its siblings, if the images have none."""
    if any(image.split for image in images):
        return images
    listed = {
        as_file_name(line): split
        for stem, split in _SPLITS.items()
        for file in folder.glob(f"[!.]*.{stem}Images.txt")
        for _, line in lines(file)
        if line.strip()
    }
    if not listed:
        return images
    splits = ByImage(listed.items()).of_photos({i.file_name: None for i in images}, nested=True)
    return Catalogue(replace(image, split=splits.get(image.file_name)) for image in images)
