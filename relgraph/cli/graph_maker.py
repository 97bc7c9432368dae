"""The models of ``relgraph graph``, which are loaded only once a photo needs them."""

import logging
from functools import cached_property
from pathlib import Path

from PIL import Image
from torch_geometric.data import HeteroData

from relgraph import __version__
from relgraph.devices import Precision
from relgraph.errors import InputError
from relgraph.graph import without_features
from relgraph.hub import cached_revision
from relgraph.io.photos import content_hash
from relgraph.labelling.labellers import MotifsLabeller
from relgraph.regions.config import OWL_VIT, SIGLIP, DetectorConfig
from relgraph.regions.extractor import RegionExtractor
from relgraph.regions.own_boxes import OwnBoxes
from relgraph.splits import fingerprint

log = logging.getLogger(__name__)


class GraphMaker:
    def __init__(
        self,
        labeller: MotifsLabeller,
        config: DetectorConfig,
        boxes: OwnBoxes | None,
        precision: Precision,
    ) -> None:
        self.labeller, self.config, self.boxes = labeller, config, boxes
        regions = labeller.model.regions(config)
        self.extractor = RegionExtractor(regions, boxes=boxes, precision=precision)
        self._loaded = False

    def __call__(
        self, image_id: str, photo: Image.Image, broken: dict[str, str]
    ) -> HeteroData | None:
        """The photo's graph; without one, ``broken`` says why."""
        if not self._loaded:
            self._load_backbone()
        regions = self.extractor({image_id: photo}, broken)
        if not self._loaded:  # a model that has just been downloaded has a revision
            self._loaded = True
            vars(self).pop("_settings", None)
        if not regions:
            return None
        graph = self.labeller(regions[0])
        return graph if self.labeller.model.needs_features else without_features(graph)

    def digest(self, image_id: str) -> str:
        """Changes with anything but the photo that could change this image's graph."""
        return fingerprint([self._settings, self.boxes and self.boxes.fingerprint(image_id)])

    def _load_backbone(self) -> None:
        if self.labeller.model.needs_features or self.config.attributes:
            return
        try:
            _ = self.extractor.backbone
        except InputError as error:
            log.warning("the relation model goes by names and boxes alone: %s", error)
            precision = self.extractor.precision
            self.extractor = RegionExtractor(self.config, boxes=self.boxes, precision=precision)

    @cached_property
    def _settings(self) -> str:
        config, run = self.extractor.config, self.labeller.model.run
        models = [
            vars(config).get(key) for key in ("detector", "backbone", "checkpoint", "classes")
        ]
        if config.attributes or config.detector == OWL_VIT:
            models.append(SIGLIP)
        versions = [_version(str(model)) for model in models if model]
        relations = list(map(content_hash, (run.config, run.weights, run.path / "labels.json")))
        return fingerprint(
            [__version__, config.recipe().text, self.extractor.precision, versions, relations]
        )


def _version(model: str) -> object:
    """A hub model's commit, or the sizes and times of a local one's files, which may be huge."""
    if not (path := Path(model)).exists():
        return cached_revision(model)
    files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]
