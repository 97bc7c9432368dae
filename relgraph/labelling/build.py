"""One-line ways to a scene graph."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.devices import default_device
from relgraph.errors import InputError
from relgraph.geometry import as_boxes
from relgraph.graph import box_names, make_graph, without_features
from relgraph.hub import cached_revision, is_hub_name
from relgraph.io.fingerprint import fingerprint, require_photo
from relgraph.io.photos import Photo, open_photo, photo_name, photo_path
from relgraph.io.units import warn_of_misfit
from relgraph.labelling.labellers import MotifsLabeller
from relgraph.numbering import default_numbering, numbered
from relgraph.recipe import OWN_BOXES, Recipe
from relgraph.regions.config import (
    PRESETS,
    DetectorConfig,
    DetectorSettings,
    RegionConfig,
    region_settings,
)
from relgraph.regions.extractor import RegionExtractor, warn_of_unfound
from relgraph.relations.model import RelationModel, locate
from relgraph.settings import as_flags


def graph_from_photo(
    photo: Photo,
    *,
    model: str | Path | None = None,
    features: bool = False,
    names: Sequence[str] | None = None,
    preset: Literal["open", "fast", "detr"] | None = None,
    regions: Mapping[str, object] | None = None,
) -> HeteroData:
    """Detect the objects in a photo and label their relations.

    Args:
        photo: A file or a Pillow image.
        model: A run made by ``relgraph train``, or ``"coco80"``; by default, the starter model.
        features: Give the graph that a model reads, as ``relgraph extract`` makes it: with
            features and grid cells. Otherwise it is ``relgraph graph``'s.
        names: Look for these names only.
        preset: Which detector settings to use; by default ``open``, or ``fast`` with ``features``.
        regions: The detector's settings, as ``--regions.KEY`` gives them: ``{"max_boxes": 20}``.
    """
    image, labeller = open_photo(photo), _labeller(model)
    kind, default = (RegionConfig, "fast") if features else (DetectorConfig, "open")
    if preset not in (None, *PRESETS):
        raise InputError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
    flags = as_flags(regions or {}, "regions")
    settings = region_settings(DetectorSettings(preset), flags, names, None)
    config = kind.chosen(labeller.model.detector_settings(settings, default), default)
    extractor = shared_extractor(labeller.model.regions(config).recipe())
    [graph] = extractor({photo_name(photo): image})
    graph.photo = photo_path(photo)
    warn_of_unfound(settings.names and config.names, box_names(graph))
    graph = labeller(graph.apply(lambda x: x.float(), "x"))
    return graph if features or labeller.model.needs_features else without_features(graph)


def graph_from_boxes(
    xyxy: Tensor | Sequence[Sequence[float]],
    labels: Sequence[str],
    size: tuple[float, float],
    *,
    model: str | Path | None = None,
    photo: Photo | None = None,
) -> HeteroData:
    """Label the relations between boxes that you already have.

    Args:
        xyxy: Boxes in pixels, ``[k, 4]``.
        labels: Each box's class name.
        size: The image's width and height.
        model: A run made by ``relgraph train``; by default, the starter model.
        photo: Gives the boxes and grid cells features, and so lets the model see them.
            It may be a resized copy.
    """
    boxes = as_boxes(xyxy).cpu()
    if len(labels) != len(boxes):
        raise InputError(f"there are {len(boxes)} boxes but {len(labels)} labels")
    if len(size) != 2 or not all(0 < side < math.inf for side in size):
        raise InputError(f"size must be a width and a height above 0, not {size}")
    warn_of_misfit("graph_from_boxes", boxes.tolist(), size)
    numbers, classes = numbered(labels, default_numbering().classes)
    labeller = _labeller(model)
    if photo is None:
        return labeller(make_graph("boxes", size, boxes, numbers, classes))
    recipe = labeller.model.regions(RegionConfig(OWN_BOXES)).recipe()
    graph = make_graph(photo_name(photo), size, boxes, numbers, classes, recipe=recipe.settings)
    image = open_photo(photo)
    require_photo(graph, image)
    graph.photo, graph.fingerprint = photo_path(photo), fingerprint(image)
    return labeller(shared_extractor(recipe).with_features(graph, image))


def _labeller(model: str | Path | None) -> MotifsLabeller:
    """Keeps a model loaded from one call to the next, until its run changes."""
    path = _located_once(model) if model and is_hub_name(model) else locate(model)
    files = (path / name for name in ("weights.safetensors", "config.yaml"))
    stamps = tuple(file.exists() and file.stat().st_mtime_ns for file in files)
    return _loaded(path, (path.resolve(), stamps, default_device()))


_located_once = lru_cache(locate)


@lru_cache(maxsize=3)
def _loaded(path: Path, _identity: object) -> MotifsLabeller:
    return MotifsLabeller(RelationModel.load(path))


def shared_extractor(recipe: Recipe) -> RegionExtractor:
    """Keeps the models loaded from one call to the next, and shares them with a captioner."""
    others = {model: r for model, r in recipe.revisions.items() if r != cached_revision(model)}
    return _extractor(recipe.without_revisions().with_revisions(others), default_device())


@lru_cache(maxsize=3)
def _extractor(recipe: Recipe, device: torch.device) -> RegionExtractor:
    kind = RegionConfig if recipe.backbone else DetectorConfig
    return RegionExtractor(kind.from_recipe(recipe), device=device, revisions=recipe.revisions)
