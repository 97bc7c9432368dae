"""One-line ways to a scene graph."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.geometry import as_boxes
from relgraph.graph import box_names, make_graph, without_features
from relgraph.io.photos import Photo, open_photo, photo_name, photo_path
from relgraph.labelling.labellers import MotifsLabeller
from relgraph.recipe import OWN_BOXES, Recipe
from relgraph.regions.config import PRESETS, DetectorConfig, DetectorSettings, RegionConfig
from relgraph.regions.extractor import RegionExtractor, warn_of_unfound
from relgraph.relations.model import RelationModel


def graph_from_photo(
    photo: Photo,
    *,
    model: str | Path | None = None,
    features: bool = False,
    names: Sequence[str] | None = None,
    preset: Literal["open", "fast", "detr"] | None = None,
) -> HeteroData:
    """Detect the objects in a photo and label their relations.

    Args:
        photo: A file or a Pillow image.
        model: A run made by ``relgraph train``, or ``"coco80"``; by default, the starter model.
        features: Give the graph that a model reads, as ``relgraph extract`` makes it: with
            features and grid cells. Otherwise it is ``relgraph graph``'s.
        names: Look for these names only.
        preset: Which detector settings to use; by default ``open``, or ``fast`` with ``features``.
    """
    image, labeller = open_photo(photo), MotifsLabeller(RelationModel.load(model))
    kind, default = (RegionConfig, "fast") if features else (DetectorConfig, "open")
    if preset not in (None, *PRESETS):
        raise InputError(f"preset must be one of {', '.join(PRESETS)}, not {preset!r}")
    if isinstance(names, str):
        names = names.split(",")
    settings = DetectorSettings(preset, names=None if names is None else list(names))
    config = kind.chosen(labeller.model.detector_settings(settings, default), default)
    extractor = shared_extractor(labeller.model.regions(config).recipe())
    [graph] = extractor({photo_name(photo): image})
    graph.photo = photo_path(photo)
    warn_of_unfound(names and config.names, box_names(graph))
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
    classes = tuple(dict.fromkeys(labels))
    numbers = torch.tensor([classes.index(label) for label in labels], dtype=torch.long)
    labeller = MotifsLabeller(RelationModel.load(model))
    if photo is None:
        return labeller(make_graph("boxes", size, boxes, numbers, classes))
    recipe = labeller.model.regions(RegionConfig(OWN_BOXES)).recipe()
    graph = make_graph(photo_name(photo), size, boxes, numbers, classes, recipe=recipe.settings)
    graph.photo = photo_path(photo)
    return labeller(shared_extractor(recipe).with_features(graph, open_photo(photo)))


@lru_cache(maxsize=3)
def shared_extractor(recipe: Recipe) -> RegionExtractor:
    """Keeps the models loaded from one call to the next, and shares them with a captioner."""
    kind = RegionConfig if recipe.backbone else DetectorConfig
    return RegionExtractor(kind.from_recipe(recipe))
