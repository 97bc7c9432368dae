"""Reading captions from a file, whose content tells its format, or from a folder."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from captioning.data.readers.catalogue import CaptionedImage, Catalogue
from captioning.data.readers.columns import SPLITS, Columns, Named, as_columns, usable
from captioning.data.readers.json_files import read_json_file
from captioning.data.readers.tables import read_text_file
from relgraph.errors import InputError
from relgraph.io.photos import walk_photos
from relgraph.io.reading import Faults, head, lines
from relgraph.io.triplet_files import is_triplet_file

log = logging.getLogger(__name__)

# What a folder stands for: its one file of the first kind that it has.
_NAMES = (["*.token*"], ["metadata.jsonl", "metadata.csv"])
_OTHER_NAMES = ["*.csv", "*.tsv", "*.json", "*.jsonl", "captions.txt"]
_NOT_TEXT = {".xlsx", ".xls", ".ods", ".numbers", ".parquet"}
_BOX_ROW = re.compile(r"\s*(-?[\d.]+(e-?\d+)?(\s+|$)){5}")  # YOLO's or DOTA's

Sidecars = dict[str, Path | None]


def read_captions(
    path: Path, skip_corrupt: bool = False, columns: Columns = None
) -> list[CaptionedImage]:
    """Read a caption file, or a folder that holds one, or has a ``.txt`` beside each photo.

    Images without a caption are left out.
    A corrupt row raises an ``InputError``, or with ``skip_corrupt`` is left out with a warning.
    """
    return list(read_catalogue(path, skip_corrupt, columns))


def read_catalogue(path: Path, skip_corrupt: bool = False, columns: Columns = None) -> Catalogue:
    """As :func:`read_captions`, without holding the captions in memory."""
    sidecars: Sidecars = {}
    if path.is_dir():
        files, sidecars = _in_folder(path)
        if files and files[0].parent != path:
            return _read_splits(files, skip_corrupt, columns)
        path = _only_source(path, files, sidecars)
    faults = Faults(path, skip_corrupt)
    named = tuple(as_columns(columns).items())
    images = _read_sidecars(sidecars, faults) if sidecars else _read_file(faults, named)
    faults.report()
    bare = [image.file_name for image in images if not image.captions]
    if len(bare) == len(images):
        raise InputError(f"{path}: holds no captions")
    if bare:
        log.warning("%s: %d images, such as %s, have no caption", path, len(bare), bare[0])
    return Catalogue(image for image in images if image.captions) if bare else images


def _read_file(faults: Faults, named: Named) -> Catalogue:
    path, suffix = faults.path, faults.path.suffix.lower()
    if suffix in _NOT_TEXT:
        raise InputError(f"{path}: {suffix} files are not read; save it as CSV, in UTF-8")
    if not (start := head(path)):
        return Catalogue()
    if is_triplet_file(path):
        raise InputError(f"{path}: is an export of a scene graph's triplets, and holds no captions")
    line = start[0][1].strip()
    if suffix in (".json", ".jsonl", ".ndjson") or line.startswith(("{", "[{")) or line == "[":
        return read_json_file(faults, start, named)
    return read_text_file(faults, start, named)


def caption_files(folder: Path) -> list[Path]:
    """List the files that a folder may stand for."""
    files, sidecars = _in_folder(folder)
    return [*files, *filter(None, sidecars.values())]


def _in_folder(folder: Path) -> tuple[list[Path], Sidecars]:
    """Find its files with many photos' captions, and those with one photo's."""
    files = next(filter(None, (_files(folder, names) for names in _NAMES)), [])
    parts = [file for file in _files(folder, [f"*/{name}" for name in _NAMES[1]]) if _split(file)]
    if files or parts:
        return files or parts, {}
    sidecars = _find_sidecars(folder)
    # img2dataset also keeps a JSON file beside each photo.
    of_photos = {name for key in sidecars for name in (key, key.rpartition(".")[0])}
    return [file for file in _files(folder, _OTHER_NAMES) if file.stem not in of_photos], sidecars


def _only_source(folder: Path, files: list[Path], sidecars: Sidecars) -> Path:
    """Return the folder's one caption file, or the folder itself if its photos have theirs."""
    found = ", ".join(file.name for file in files[:5])
    if files and sidecars:
        raise InputError(
            f"{folder}: has both {found} and .txt files beside its photos; "
            "name the caption file, or move it away to use the .txt files"
        )
    if files[1:]:
        raise InputError(f"{folder}: is a folder with {found}; name the caption file")
    if not (files or sidecars):
        raise InputError(
            f"{folder}: is a folder with no caption file (.csv, .tsv, .json, .jsonl, captions.txt "
            "or a Flickr token file), and no photo has a .txt with captions beside it"
        )
    return files[0] if files else folder


def _files(folder: Path, patterns: list[str]) -> list[Path]:
    files = sorted(file for pattern in patterns for file in folder.glob(pattern) if file.is_file())
    files = [file for file in files if file.name[0] != "." and ".lemma." not in file.name]
    return [file for file in files if not is_triplet_file(file)]


def _split(file: Path) -> str | None:
    return SPLITS.get(file.parent.name.lower())


def _read_splits(files: list[Path], skip_corrupt: bool, columns: Columns) -> Catalogue:
    """Read a Hugging Face image folder, with ``train/metadata.jsonl`` and the like."""
    images = Catalogue()
    for file in files:
        for image in read_catalogue(file, skip_corrupt, columns):
            name = f"{file.parent.name}/{image.file_name}"
            if image.image_id == image.file_name and not image.numbered:
                image.image_id = name
            image.file_name, image.split = name, image.split or _split(file)
            if images.add(image) is not image:
                raise InputError(f"{file}: image {image.image_id} is in another metadata file too")
    return images


def _find_sidecars(folder: Path) -> Sidecars:
    """Map each photo's id to its ``a.txt`` or ``a.jpg.txt``, if these hold captions."""
    texts = {
        (file.parent, file.stem): file
        for file in folder.rglob("[!.]*")
        if file.suffix.lower() == ".txt" and not is_triplet_file(file)
    }
    found: Sidecars = {}
    with suppress(InputError):  # a folder without photos
        for image_id, photo in walk_photos(folder) if texts else ():
            beside = (texts.get((photo.parent, name)) for name in (photo.name, photo.stem))
            found[image_id] = next(filter(None, beside), None)
    first = next((start[0][1] for file in found.values() if file and (start := head(file))), None)
    return found if first and not _BOX_ROW.match(first) else {}


def _read_sidecars(sidecars: Sidecars, faults: Faults) -> Catalogue:
    """Read a caption from each line. Photos in a subfolder such as ``train`` are in that split."""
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
