"""COCO's caption files, image lists and results, and Karpathy's splits (``dataset_coco.json``)."""

from itertools import islice
from pathlib import Path
from typing import Any

from captioning.data.readers.columns import Fields, Named
from captioning.data.readers.images import (
    SPLITS,
    CaptionedImage,
    Catalogue,
    as_caption,
    as_file_name,
    as_image_id,
    as_object,
    as_split,
    peek,
    shown,
    usable,
)
from captioning.data.readers.records import captions_of, fields_of, is_record
from relgraph.errors import InputError
from relgraph.files import read_json
from relgraph.io.reading import Faults, rows
from relgraph.io.relations.records import stated_name

_KARPATHY_IDS = ("cocoid", "imgid", "filename")


def is_coco(path: Path, named: Named) -> bool:
    """Whether its annotations are captions, of the images in another list."""
    notes = (row for row in _first(path, "annotations") if peek(row, "image_id") is not None)
    return any(is_record(row, _of_notes(row, named)) for row in notes) and any(
        peek(row, "id") is not None for row in _first(path, "images")
    )


def read_coco(faults: Faults, named: Named) -> Catalogue:
    images, known = _images(faults), dict[tuple[str, ...], Fields]()  # by a row's keys
    for place, row in rows(faults.path, "annotations", by_line=True):
        with faults.at(place, image=peek(row, "image_id")):
            if (image := images.edit(as_image_id(as_object(row)["image_id"])[0])) is None:
                raise ValueError("has a caption but is not in `images`")
            if (keys := tuple(row)) not in known:
                known[keys] = fields_of(row, _of_notes(row, named))
            image.captions += captions_of(known[keys], list(row.values()), faults)
    return images


def _of_notes(row: dict[str, Any], named: Named) -> Named:
    """Only the caption can be chosen; the photo's name is in the other list."""
    caption = dict(named).get("caption", "caption" if "caption" in row else None)
    return (("id", "image_id"), *([("caption", caption)] if caption else []))


def read_image_list(path: Path) -> list[CaptionedImage]:
    """The images of a COCO file, such as ``image_info_test2014.json``, without captions."""
    if not (images := _images(Faults(path))):
        raise InputError(f"{path}: not a COCO image list: 'images' is missing or empty")
    return list(images)


def _images(faults: Faults) -> Catalogue:
    images = Catalogue()
    for place, row in rows(faults.path, "images", by_line=True):
        with faults.at(place, image=peek(row, "id", "file_name")):
            image_id, numbered = as_image_id(as_object(row)["id"])
            name = as_file_name(stated_name(row) or image_id)
            split = SPLITS.get(str(row.get("split")).lower())
            image = images.add(CaptionedImage(image_id, name, [], split, numbered))
            if (image.file_name, image.split) != (name, split):
                raise ValueError("two images have this id")
    return images


def read_results(path: Path) -> dict[str, str]:
    """Read a COCO results list: one caption for each image id."""
    # Read whole: it is no larger than its captions, and its extra keys may hold Python's NaN.
    content, results, faults = read_json(path), {}, Faults(path)
    if not isinstance(content, list) or not content:
        raise InputError(
            f"{path}: not a COCO results file: "
            "it must be a list of {image_id, caption}, with at least one"
        )
    for number, row in enumerate(content, 1):
        with faults.at(f"entry {number}", image=peek(row, "image_id")):
            image_id, _ = as_image_id(as_object(row)["image_id"])
            if image_id in results:
                raise ValueError("has more than one caption")
            results[image_id] = as_caption(row["caption"])
    return results


def is_karpathy(path: Path) -> bool:
    return any(peek(row, "sentences") is not None for row in _first(path, "images"))


def _first(path: Path, key: str) -> list[Any]:
    return [row for _, row in islice(rows(path, key, by_line=True), 20)]


def read_karpathy(faults: Faults) -> Catalogue:
    images = Catalogue()
    for place, row in rows(faults.path, "images", by_line=True):
        with faults.at(place, image=peek(row, *_KARPATHY_IDS)):
            image = _karpathy_image(as_object(row), faults)
            if images.add(image) is not image:
                raise ValueError("two images have this id")
    return images


def _karpathy_image(row: dict[str, Any], faults: Faults) -> CaptionedImage:
    name = as_file_name(row["filename"])
    if row.get("filepath"):
        name = f"{as_file_name(row['filepath']).rstrip('/')}/{name}"
    image_id, numbered = as_image_id(peek(row, *_KARPATHY_IDS))
    if not isinstance(row["sentences"], list):
        raise ValueError(f"`sentences` is {shown(row['sentences'])}, not a list")
    sentences = [pair for pair in map(_sentence, row["sentences"]) if usable(pair[0], faults)]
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
