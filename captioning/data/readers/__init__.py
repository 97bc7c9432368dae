"""Readers of caption files, one file for each format."""

from pathlib import Path

from captioning.data.readers.coco import read_coco, read_image_list, read_results
from captioning.data.readers.flickr import read_flickr
from captioning.data.readers.images import CaptionedImage, Rows, peek
from captioning.data.readers.karpathy import read_karpathy
from captioning.data.readers.streams import json_items
from relgraph.errors import InputError

__all__ = ["CaptionedImage", "read_captions", "read_image_list", "read_results"]


def read_captions(path: Path, skip_corrupt: bool = False) -> list[CaptionedImage]:
    """Read a caption file, or a folder that holds one. Images without a caption are left out."""
    if path.is_dir():
        files = [file for file in path.glob("[!.]*.token*") if ".lemma." not in file.name]
        if len(files) != 1:
            raise InputError(
                f"{path}: is a folder without one Flickr token file; name the caption file"
            )
        path = files[0]
    read = read_flickr
    if path.suffix.lower() == ".json":
        _, first = next(json_items(path, "images"), ("", None))
        read = read_coco if peek(first, "sentences") is None else read_karpathy
    if not (images := [image for image in read(Rows(path, skip_corrupt)) if image.captions]):
        raise InputError(f"{path}: holds no captions")
    return images
