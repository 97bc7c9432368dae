"""A folder of photos with a ``.txt`` file beside each, which has a caption on each line."""

import re
from contextlib import suppress
from pathlib import Path

from captioning.data.readers.images import SPLITS, CaptionedImage, Catalogue, usable
from relgraph.errors import InputError
from relgraph.io.photos import walk_photos
from relgraph.io.reading import Faults, head, lines

_BOX_ROW = re.compile(r"\s*(-?[\d.]+(e-?\d+)?(\s+|$)){5}")  # YOLO's or DOTA's


Sidecars = dict[str, Path | None]


def find_sidecars(folder: Path) -> Sidecars:
    """Each photo's ``a.txt`` or ``a.jpg.txt``, by its id. Empty unless one holds captions."""
    texts = {
        (file.parent, file.stem): file
        for file in folder.rglob("[!.]*")
        if file.suffix.lower() == ".txt"
    }
    found: Sidecars = {}
    with suppress(InputError):  # a folder without photos
        for image_id, photo in walk_photos(folder) if texts else ():
            beside = (texts.get((photo.parent, name)) for name in (photo.name, photo.stem))
            found[image_id] = next(filter(None, beside), None)
    first = next((start[0][1] for file in found.values() if file and (start := head(file))), None)
    return found if first and not _BOX_ROW.match(first) else {}


def read_sidecars(sidecars: Sidecars, faults: Faults) -> Catalogue:
    """Photos in a subfolder such as ``train`` are in that split."""
    images = Catalogue()
    for image_id, file in sidecars.items():
        captions = []
        for number, line in lines(file) if file else ():
            with faults.at(f"line {number} of {file and file.relative_to(faults.path)}"):
                captions += usable(line, faults)
        top, slash, _ = image_id.partition("/")
        split = SPLITS.get(top.lower()) if slash else None
        images.add(CaptionedImage(image_id, image_id, captions, split))
    return images
