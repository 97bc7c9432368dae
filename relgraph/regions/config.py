"""The settings that decide which regions a photo gets. Stores and runs record them."""

from dataclasses import dataclass
from pathlib import Path

from relgraph.checks import require_positive, require_share


@dataclass
class DetectorConfig:
    """Which boxes are found. The defaults suit scene graphs that people look at."""

    detector: str = "facebook/detr-resnet-50"
    """An object detector: a name on the Hugging Face hub, or a folder."""
    size: int = 640
    """The detector sees the photo at about size x size pixels."""
    square: bool = False
    """Squash the photo to a square instead of keeping its shape."""
    min_score: float = 0.8
    """Keep boxes that score above this."""
    max_overlap: float = 0.6
    """Of two boxes with a higher IoU, whatever their classes, keep the better one."""
    max_boxes: int = 20
    """Keep at most this many boxes, the best first."""

    def __post_init__(self) -> None:
        require_positive(self, "size", "max_boxes")
        require_share(self, "min_score", "max_overlap")
        self.detector = _located(self.detector)


@dataclass
class RegionConfig(DetectorConfig):
    """Which boxes are found, and how they are described. The defaults are the starter captioner's.

    Both models see every photo as a square, so its shape has no say in the features.
    """

    size: int = 320
    square: bool = True
    min_score: float = 0.3
    max_boxes: int = 10
    backbone: str = "google/siglip-base-patch16-224"
    """A vision transformer: a name on the Hugging Face hub, or a folder."""
    grid: int = 3
    """Also describe grid x grid cells, which cover what the detector has no class for."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "grid", or_zero=True)
        self.backbone = _located(self.backbone)


def _located(model: str) -> str:
    """A folder is recorded in one spelling, which works from any directory."""
    return str(Path(model).resolve()) if Path(model).is_dir() else model
