"""Run the frozen networks once over many photos, and keep what training the starters needs.

    python tools/cache_photos.py coco_large/instances_val.json PHOTOS --photos PHOTOS --cache cache

Sources are done in the order given, so a job that is stopped has done the first ones, and it goes
on when it is run again. A photo takes 370 kB: SigLIP's patch tokens, from which any box can be
pooled, and OWL-ViT's 64 likeliest boxes, which can be scored for any name.
"""

import argparse
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

import torch
from PIL import Image
from torch import Tensor

from relgraph.devices import PhotoPrecision, default_device
from relgraph.digests import content_hash
from relgraph.errors import InputError
from relgraph.files import read_json
from relgraph.io.photos import open_photo, walk_photos
from relgraph.regions.backbone import Backbone, photo_dtype
from relgraph.regions.config import OWL_VIT, SIGLIP, RegionConfig
from relgraph.regions.naming import Namer
from relgraph.regions.owl import PromptedDetector
from relgraph.runs.tensors import load_tensors, save_tensors
from relgraph.runtime import progress

log = logging.getLogger(__name__)


def cache_file(folder: Path, photo: Path) -> Path:
    """Name a photo's file after its bytes, since data sets share file names."""
    digest = content_hash(photo)
    return folder / digest[:2] / f"{digest}.safetensors"


class PhotoCache:
    """Computes a file for each photo."""

    def __init__(self, folder: Path, precision: PhotoPrecision = "auto") -> None:
        device, recipe = default_device(), RegionConfig("open").recipe()
        self.folder, self.namer = folder, Namer.load()
        self.detector = PromptedDetector(recipe, device, photo_dtype(precision, device, OWL_VIT))
        self.detector.corrector = None  # which learns from these boxes
        self.backbone = Backbone(SIGLIP, device, photo_dtype(precision, device, SIGLIP))

    def __getitem__(self, photo: Path) -> dict[str, Tensor]:
        """``tokens``, the ``size`` that was seen, and all of the proposals but their logits."""
        return load_tensors(self.add(photo))

    def add(self, photo: Path) -> Path:
        """Compute the photo's file unless it is there, and return its path."""
        if not (file := cache_file(self.folder, photo)).exists():
            save_tensors(file, self._computed(open_photo(photo)))
        return file

    def _computed(self, photo: Image.Image) -> dict[str, Tensor]:
        boxes = self.namer.likeliest(self.detector.propose([photo])[0])
        return {
            "size": torch.tensor(photo.size),
            "tokens": self.backbone.tokens([photo])[0].half(),
            "xyxy": boxes.xyxy,
            "embedding": boxes.embedding.half(),
            "shift": boxes.shift,
            "scale": boxes.scale,
        }


def listed(sources: Sequence[Path], photos: Path) -> Iterator[Path]:
    """The photos of each source in turn."""
    for source in sources:
        if source.suffix == ".json":
            content = read_json(source)
            rows = content["images"] if isinstance(content, dict) else content
            yield from (photos / row["file_name"] for row in rows)
        else:
            yield from (path for _, path in walk_photos(source))


def main(options: argparse.Namespace) -> None:
    photos = list(dict.fromkeys(listed(options.sources, options.photos)))
    cache = PhotoCache(options.cache, options.precision)
    for photo in progress(photos, "caching", "photo"):
        try:
            cache.add(photo)
        except InputError as error:
            log.warning("skipping %s", error)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sources",
        type=Path,
        nargs="+",
        help="photos, folders, or JSON files whose rows or images have a file_name",
    )
    parser.add_argument("--photos", type=Path, default=Path(), help="where those file names lie")
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--precision", choices=get_args(PhotoPrecision), default="auto")
    main(parser.parse_args())
