"""One-line ways to a scene graph."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.geometry import as_boxes
from relgraph.graph import make_graph
from relgraph.io.photos import Photo, open_photo, photo_name
from relgraph.regions.config import DetectorConfig, RegionConfig
from relgraph.regions.extractor import RegionExtractor
from relgraph.transforms import LabelEdges

_BOXES_ONLY = RegionExtractor(DetectorConfig())
_WITH_FEATURES = RegionExtractor(RegionConfig())


def graph_from_photo(
    photo: Photo, *, model: str | Path | None = None, features: bool = False
) -> HeteroData:
    """Detect the objects in a photo and label their relations.

    Args:
        photo: A file or a Pillow image.
        model: A run made by ``relgraph train``; by default, the starter model.
        features: Give the graph that a model reads, as ``relgraph extract`` makes it: with
            features, grid cells and less certain boxes. Otherwise it is ``relgraph graph``'s.
    """
    image, label_edges = open_photo(photo), LabelEdges(model)
    [graph] = (_WITH_FEATURES if features else _BOXES_ONLY)({photo_name(photo): image})
    return label_edges(graph.apply(lambda x: x.float(), "x"))


def graph_from_boxes(
    xyxy: Tensor | Sequence[Sequence[float]],
    labels: Sequence[str],
    size: tuple[float, float],
    *,
    model: str | Path | None = None,
) -> HeteroData:
    """Label the relations between boxes that you already have.

    Args:
        xyxy: Boxes in pixels, ``[k, 4]``.
        labels: Each box's class name.
        size: The image's width and height.
        model: A run made by ``relgraph train``; by default, the starter model.
    """
    boxes = as_boxes(xyxy).cpu()
    if len(labels) != len(boxes):
        raise InputError(f"there are {len(boxes)} boxes but {len(labels)} labels")
    if len(size) != 2 or min(size) <= 0:
        raise InputError(f"size must be a width and a height above 0, not {size}")
    classes = tuple(dict.fromkeys(labels))
    numbers = torch.tensor([classes.index(label) for label in labels], dtype=torch.long)
    return LabelEdges(model)(make_graph("boxes", size, boxes, numbers, classes))
