"""The starters' photos, each with all that the data sets say of it. The cards list those."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from cache_photos import cache_file
from torch import Tensor

from relgraph.files import read_json, read_text
from relgraph.io.annotations import AnnotatedImage
from relgraph.io.reading import Faults
from relgraph.io.relations import iter_relations
from relgraph.io.relations.entities import read_scenes
from relgraph.language.coco import COCO_CLASSES
from relgraph.relations.config import RelationConfig
from relgraph.runs.settings import find_config, load_config
from starters.captions import Caption, read_caption, training_wordings

FLICKR_SPLITS = {"train": "train", "val": "dev", "test": "test"}


@dataclass
class Photo:
    path: Path
    file: Path
    """What ``tools/cache_photos.py`` keeps of it."""
    source: str
    captions: list[Caption] = field(default_factory=list)
    boxes: Tensor | None = None
    """All that it has of COCO's classes, in shares of the photo; ``None`` if unknown."""
    classes: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    labelled: dict[str, AnnotatedImage] = field(default_factory=dict)
    """Its relations, by data set."""
    statements: list[dict[str, Any]] = field(default_factory=list)


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--photos", type=Path, required=True, help="those of its coco_large")
    parser.add_argument("--cache", type=Path, required=True, help="other photos are left out")


def starter_config() -> RelationConfig:
    return load_config(RelationConfig, find_config("starter", "relgraph"))


def read_photos(options: argparse.Namespace, split: str) -> list[Photo]:
    """Read the photos of ``train``, ``val`` or ``test`` that are in the cache."""
    data, cache = options.data, options.cache
    photos = [*_coco_large(data / "coco_large", options.photos, cache, split)]
    for folder in (data / "coco", data / "coco_more") if split != "test" else ():
        if (file := folder / f"captions_{split}.json").exists():
            photos += _captioned(read_json(file), folder / "images", cache).values()
    return [*photos, *_flickr(data, cache, split)]


def _captioned(content: dict[str, Any], folder: Path, cache: Path) -> dict[int, Photo]:
    paths = {image["id"]: folder / image["file_name"] for image in content["images"]}
    photos = {key: Photo(path, cache_file(cache, path), "coco") for key, path in paths.items()}
    photos = {key: photo for key, photo in photos.items() if photo.file.exists()}
    for row in content["annotations"]:
        if photo := photos.get(row["image_id"]):
            photo.captions.append(read_caption(row["caption"], training_wordings()))
    return photos


def _coco_large(labels: Path, folder: Path, cache: Path, split: str) -> Iterator[Photo]:
    instances = read_json(labels / f"instances_{split}.json")
    captions = read_json(labels / f"captions_{split}.json") | {"images": instances["images"]}
    photos, rows = _captioned(captions, folder, cache), defaultdict(list)
    numbers = {row["id"]: COCO_CLASSES.index(row["name"]) for row in instances["categories"]}
    for row in instances["annotations"]:
        x, y, width, height = row["bbox"]
        rows[row["image_id"]].append([x, y, x + width, y + height, numbers[row["category_id"]]])
    for image in instances["images"]:
        if photo := photos.get(image["id"]):
            table = torch.tensor(rows[image["id"]], dtype=torch.float32).view(-1, 5)
            photo.boxes = table[:, :4] / torch.tensor([image["width"], image["height"]] * 2)
            photo.classes = table[:, 4].long()
    by_name = {photo.path.name: photo for photo in photos.values()}
    for source in ("vcoco", "visual_genome") if split != "test" else ("vcoco",):
        for annotated in iter_relations(labels / f"{source}_{split}.json"):
            if photo := by_name.get(annotated.file_name or ""):
                photo.labelled[source] = annotated
    for row in read_json(labels / f"statements_{split}.json"):
        if photo := by_name.get(row["file_name"]):
            photo.statements.append(row)
    yield from photos.values()


def _flickr(data: Path, cache: Path, split: str) -> Iterator[Photo]:
    listed = read_text(data / "flickr8k" / f"Flickr_8k.{FLICKR_SPLITS[split]}Images.txt").split()
    paths = {name.partition("_")[0]: data / "flickr8k" / "images" / name for name in listed}
    for scene in read_scenes(data / "entities", None, Faults(data / "entities", skip=False)):
        if (path := paths.get(scene.image_id)) and (file := cache_file(cache, path)).exists():
            width, height = scene.size or (1, 1)
            boxes = {
                chain: [(a / width, b / height, c / width, d / height) for a, b, c, d in e.boxes]
                for chain, e in scene.entities.items()
            }
            captions = [read_caption(line, training_wordings(), boxes) for line in scene.sentences]
            yield Photo(path, file, "flickr", captions)
