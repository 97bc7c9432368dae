"""What every source of boxes shares: the size that a detector sees, and which boxes are kept."""

import math
from typing import NamedTuple

from PIL import Image
from torch import Tensor

from relgraph.errors import InputError
from relgraph.geometry import sides
from relgraph.regions.config import DetectorConfig


class Detections(NamedTuple):
    xyxy: Tensor
    label: Tensor
    score: Tensor


def input_size(photo: Image.Image, config: DetectorConfig) -> tuple[int, int]:
    stretch = 1 if config.square else min(max(math.sqrt(photo.width / photo.height), 1 / 4), 4)
    return math.ceil(config.size * stretch), math.ceil(config.size / stretch)


def clipped(xyxy: Tensor, photo: Image.Image) -> Tensor:
    return xyxy.clamp(min=0).minimum(xyxy.new_tensor(photo.size).tile(2))


def select(found: dict[str, Tensor], photo: Image.Image, config: DetectorConfig) -> Detections:
    """Keep the best of a detector's ``boxes``, ``labels`` and ``scores`` that lie in the photo."""
    from torchvision.ops import nms  # slow to import, and a user's own boxes do without it

    xyxy = clipped(found["boxes"].cpu(), photo)
    visible = (sides(xyxy) > 0).all(-1)
    xyxy, label, score = (part.cpu()[visible] for part in (xyxy, found["labels"], found["scores"]))
    best = nms(xyxy, score, config.max_overlap)[: config.max_boxes]
    return Detections(xyxy[best], label[best], score[best])


def require_finite(model: str, *outputs: Tensor) -> None:
    """No threshold lets NaN through, so a damaged detector would seem to find nothing."""
    if not all(output.isfinite().all() for output in outputs):
        raise InputError(f"{model}: computes NaN or infinity; its weights may be damaged")
