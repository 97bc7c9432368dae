"""The settings that decide which regions a photo gets. Stores and runs record them."""

from dataclasses import dataclass
from pathlib import Path

from relgraph.checks import require_positive, require_share
from relgraph.errors import InputError

OWN_BOXES = "annotations"  # the `detector` of regions whose boxes the user gave
TORCHVISION = "torchvision:"
FASTER_RCNNS = tuple(
    f"{TORCHVISION}fasterrcnn_{name}"
    for name in ("resnet50_fpn", "resnet50_fpn_v2", "mobilenet_v3_large_fpn")
)


@dataclass
class DetectorConfig:
    """Which boxes are found. The defaults suit scene graphs that people look at."""

    detector: str = "facebook/detr-resnet-50"
    """An object detector: a name on the Hugging Face hub, a folder, or one of ``FASTER_RCNNS``."""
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
    checkpoint: str | None = None
    """Weights for the Faster R-CNN, in place of torchvision's."""
    classes: str | None = None
    """A JSON file that names the checkpoint's classes: a list, or COCO's ``categories``."""

    def __post_init__(self) -> None:
        require_positive(self, "size", "max_boxes")
        require_share(self, "min_score", "max_overlap")
        self.detector = _located(self.detector)
        self.checkpoint, self.classes = (
            file and str(Path(file).resolve()) for file in (self.checkpoint, self.classes)
        )
        if len(self.faster_rcnns()) > 1:
            raise InputError("the detector and the backbone cannot be two different Faster R-CNNs")
        if (self.checkpoint or self.classes) and not self.faster_rcnns():
            raise InputError(
                "checkpoint and classes belong to a Faster R-CNN; "
                f"set detector to one of {', '.join(FASTER_RCNNS)}"
            )

    def faster_rcnns(self) -> set[str]:
        return {self.detector} & set(FASTER_RCNNS)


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
    """A vision transformer, named as the detector is; or a Faster R-CNN, for ROI features."""
    grid: int = 3
    """Also describe grid x grid cells, which cover what the detector has no class for."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "grid", or_zero=True)
        self.backbone = _located(self.backbone)

    def faster_rcnns(self) -> set[str]:
        return {self.detector, self.backbone} & set(FASTER_RCNNS)


def _located(model: str) -> str:
    """A folder is recorded in one spelling, which works from any directory."""
    if model.startswith(TORCHVISION) and model not in FASTER_RCNNS:
        raise InputError(f"{model}: not one of {', '.join(FASTER_RCNNS)}")
    return str(Path(model).resolve()) if model != OWN_BOXES and Path(model).is_dir() else model
