"""Photos to graphs that have boxes and features, but no edges yet."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.geometry import MAX_BOXES, grid_cells
from relgraph.graph import make_graph
from relgraph.precision import Precision, choose_dtype
from relgraph.regions.config import FASTER_RCNNS, OWN_BOXES, DetectorConfig, RegionConfig
from relgraph.regions.detections import Detections
from relgraph.regions.own_boxes import OwnBoxes
from relgraph.runtime import chunks, default_device

if TYPE_CHECKING:
    from relgraph.regions.detector import Detector
    from relgraph.regions.faster_rcnn import FasterRCNN

LIMITS = {"max_boxes": MAX_BOXES, "size": 4096, "grid": 32}


class RegionExtractor:
    """Finds boxes and, given a :class:`RegionConfig`, describes them with the backbone.

    The models and ``transformers`` take seconds to load, so they wait for the first photo. On a
    CPU, photos go through them one at a time: a batch's size would sway the last bits.
    """

    def __init__(
        self,
        config: DetectorConfig,
        *,
        boxes: OwnBoxes | None = None,
        precision: Precision = "auto",
        device: torch.device | None = None,
    ) -> None:
        for key, limit in LIMITS.items():
            if getattr(config, key, 0) > limit:
                raise InputError(f"{key} is {getattr(config, key)}; the limit is {limit}")
        if boxes and config.detector != OWN_BOXES:
            raise InputError(f"with your own boxes, detector must be {OWN_BOXES!r}")
        self.config, self.boxes, self.precision = config, boxes, precision
        self.device = device or default_device()
        self.grid = config.grid if isinstance(config, RegionConfig) else 0

    @property
    def dtype(self) -> torch.dtype:
        return choose_dtype(self.precision, self.device)

    @cached_property
    def detector(self) -> "Detector | FasterRCNN":
        if self.config.detector == OWN_BOXES:
            raise InputError(
                "these regions come from your own boxes, so a photo alone is not enough; "
                "make a store with `relgraph extract --boxes`"
            )
        if self.config.detector in FASTER_RCNNS:
            return self._faster_rcnn
        from relgraph.regions.detector import Detector

        return Detector(self.config, self.device, self.dtype)

    @cached_property
    def backbone(self) -> Callable[[Sequence[Image.Image], Sequence[Tensor]], list[Tensor]] | None:
        if not isinstance(self.config, RegionConfig):
            return None
        if self.config.backbone in FASTER_RCNNS:
            return self._faster_rcnn.describe
        from relgraph.regions.backbone import Backbone

        return Backbone(self.config.backbone, self.device, self.dtype)

    @cached_property
    def _faster_rcnn(self) -> "FasterRCNN":
        from relgraph.regions.faster_rcnn import FasterRCNN

        return FasterRCNN(self.config, self.device, self.dtype)

    def __call__(
        self, photos_by_id: Mapping[str, Image.Image], broken: dict[str, str] | None = None
    ) -> list[HeteroData]:
        """Given ``broken``, a photo with unusable boxes or features is noted there and left out."""
        faults: dict[str, str] = {}
        graphs = []
        for batch in chunks(photos_by_id, 1 if self.device.type == "cpu" else len(photos_by_id)):
            photos = {image_id: photos_by_id[image_id] for image_id in batch}
            if found := self._find(photos, faults):
                graphs += self._graphs(photos, found, faults)
        _report(faults, broken)
        return graphs

    def describe(
        self,
        photos: Mapping[str, Image.Image],
        regions: Mapping[str, Tensor],
        broken: dict[str, str] | None = None,
    ) -> dict[str, Tensor]:
        """Features for each photo's regions, rounded as a store rounds them.

        So a photo and its stored row give one caption.
        """
        if not self.backbone:
            return {}
        described = self.backbone([photos[key] for key in regions], list(regions.values()))
        features = {key: rows.half() for key, rows in zip(regions, described, strict=True)}
        faults = {
            key: f"{key}: the backbone's features are NaN, or too large for fp16"
            for key, rows in features.items()
            if not rows.isfinite().all()
        }
        _report(faults, broken)
        return features

    def _find(
        self, photos: Mapping[str, Image.Image], faults: dict[str, str]
    ) -> dict[str, Detections]:
        if not self.boxes:
            return dict(zip(photos, self.detector(list(photos.values())), strict=True))
        found = {}
        for image_id, photo in photos.items():
            try:
                found[image_id] = self.boxes(image_id, photo)
            except InputError as error:
                faults[image_id] = str(error)
        return found

    def _graphs(
        self,
        photos: Mapping[str, Image.Image],
        found: Mapping[str, Detections],
        faults: dict[str, str],
    ) -> list[HeteroData]:
        cells = {key: grid_cells(self.grid, *photos[key].size) for key in found}
        regions = {
            key: torch.cat([grid_cells(1, *photos[key].size), found[key].xyxy, cells[key]])
            for key in found
        }
        features = self.describe(photos, regions, faults)
        return [
            make_graph(
                key,
                photos[key].size,
                boxes.xyxy,
                boxes.label,
                (self.boxes or self.detector).classes,
                score=boxes.score,
                cells=cells[key],
                features=features.get(key),
                recipe=vars(self.config),
            )
            for key, boxes in found.items()
            if key not in faults
        ]


def _report(faults: Mapping[str, str], broken: dict[str, str] | None) -> None:
    if broken is not None:
        broken.update(faults)
    elif faults:
        raise InputError("\n".join(faults.values()))
