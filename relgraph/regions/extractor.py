"""Photos to graphs that have boxes and features, but no edges yet."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch_geometric.data import HeteroData

from relgraph.geometry import grid_cells
from relgraph.graph import make_graph
from relgraph.regions.config import DetectorConfig, RegionConfig
from relgraph.runtime import default_device

if TYPE_CHECKING:
    from relgraph.regions.backbone import Backbone
    from relgraph.regions.detector import Detector


class RegionExtractor:
    """Finds boxes and, given a :class:`RegionConfig`, describes them with the backbone.

    The models and ``transformers`` take seconds to load, so they wait for the first photo.
    """

    def __init__(self, config: DetectorConfig) -> None:
        self.config = config

    @cached_property
    def detector(self) -> "Detector":
        from relgraph.regions.detector import Detector

        return Detector(self.config, default_device())

    @cached_property
    def backbone(self) -> "Backbone | None":
        from relgraph.regions.backbone import Backbone

        if not isinstance(self.config, RegionConfig):
            return None
        return Backbone(self.config.backbone, default_device())

    def __call__(self, photos_by_id: Mapping[str, Image.Image]) -> list[HeteroData]:
        photos = list(photos_by_id.values())
        found = self.detector(photos)
        grid = self.config.grid if isinstance(self.config, RegionConfig) else 0
        cells = [grid_cells(grid, *photo.size) for photo in photos]
        features = None
        if self.backbone:
            regions = [
                torch.cat([grid_cells(1, *photo.size), found[i].xyxy, cells[i]])
                for i, photo in enumerate(photos)
            ]
            # Rounded as a store rounds them, so that a photo and its stored row give one caption.
            features = [rows.half() for rows in self.backbone(photos, regions)]
        return [
            make_graph(
                image_id,
                photo.size,
                found[i].xyxy,
                found[i].label,
                self.detector.classes,
                score=found[i].score,
                cells=cells[i],
                features=features[i] if features else None,
                recipe=vars(self.config),
            )
            for i, (image_id, photo) in enumerate(photos_by_id.items())
        ]
