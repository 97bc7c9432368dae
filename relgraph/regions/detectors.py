"""The detectors by name, and what they share: the size that they see, and which boxes are kept."""

import math
from collections.abc import Callable, Sequence
from pkgutil import resolve_name
from typing import NamedTuple, Protocol

import torch
from PIL import Image
from torch import Tensor

from relgraph.errors import InputError
from relgraph.geometry import intersection, iou, nms, sides
from relgraph.numbering import numbered
from relgraph.recipe import Recipe
from relgraph.regions.config import model_type
from relgraph.runs.settings import unknown

# Each detector's class, by `model_type`. It is imported when it is needed.
DETECTORS = {
    "owlvit": "relgraph.regions.owl:PromptedDetector",
    "owlv2": "relgraph.regions.owl:PromptedDetector",
    "torchvision": "relgraph.regions.faster_rcnn:FasterRCNN",
}
ANY_OTHER = "relgraph.regions.detr:TransformersDetector"

# Two boxes of one name are duplicates from any of these on. Shares are of the smaller box.
DUPLICATE_IOU = 0.4
CONTAINED_SHARE = 0.7
WEAK_BOX_SHARE, WEAK_ANIMATE_SHARE = 0.15, 0.3
WEAK_SCORE_RATIO = 0.4  # a box that scores less than this, of the other's score, is weak
FOREGROUND_AREA_RATIO = 0.25  # a smaller person or animal may stand in front of the larger


class Detections(NamedTuple):
    xyxy: Tensor
    label: Tensor
    score: Tensor

    def rows(self, index: Tensor) -> "Detections":
        return Detections(*(part[index] for part in self))


class Detector(Protocol):
    """Returns photos' boxes, in pixels, on the CPU. Built from a recipe, a device and a dtype."""

    classes: tuple[str, ...]

    def __call__(self, photos: Sequence[Image.Image]) -> list[Detections]: ...


class Renaming:
    """Applies a recipe's ``rename`` and ``without`` to a detector's boxes, and changes no other."""

    def __init__(self, classes: tuple[str, ...], recipe: Recipe) -> None:
        names, dropped = [name.lower() for name in classes], recipe.settings.get("without") or []
        for name in (*recipe.renamed, *dropped):
            if name not in names:
                raise InputError(f"--rename or --without has an {unknown('name', name, names)}")
        pairs = zip(names, classes, strict=True)
        self._labels, self.classes = numbered([recipe.renamed.get(*p) for p in pairs], classes)
        self._kept = torch.tensor([name not in dropped for name in names], dtype=torch.bool)
        self._changes = bool(recipe.renamed or dropped)

    def __call__(self, found: Detections) -> Detections:
        if not self._changes:
            return found
        return found._replace(label=self._labels[found.label]).rows(self._kept[found.label])


def detector_class(name: str) -> Callable[[Recipe, torch.device, torch.dtype], Detector]:
    return resolve_name(DETECTORS.get(model_type(name), ANY_OTHER))


def input_size(photo: Image.Image, recipe: Recipe) -> tuple[int, int]:
    stretch = 1 if recipe["square"] else min(max(math.sqrt(photo.width / photo.height), 1 / 4), 4)
    return math.ceil(recipe["size"] * stretch), math.ceil(recipe["size"] / stretch)


def clipped(xyxy: Tensor, size: tuple[int, int]) -> Tensor:
    return xyxy.clamp(min=0).minimum(xyxy.new_tensor(size).tile(2))


def select(found: dict[str, Tensor], photo: Image.Image, recipe: Recipe) -> Detections:
    """Keep the best of a detector's ``boxes``, ``labels`` and ``scores`` that lie in the photo."""
    xyxy = clipped(found["boxes"].cpu(), photo.size)
    visible = (sides(xyxy) > 0).all(-1)
    xyxy, label, score = (part.cpu()[visible] for part in (xyxy, found["labels"], found["scores"]))
    best = nms(xyxy, score, recipe["max_overlap"], recipe["max_boxes"])
    return Detections(xyxy[best], label[best], score[best])


def suppress_duplicates(found: Detections, recipe: Recipe, duplicates: Tensor) -> Detections:
    """Keep the best boxes that score enough. Keeping box ``i`` rules out ``duplicates[i]``."""
    xyxy, _, score = found
    free, kept = (score > recipe["min_score"]) & (sides(xyxy) > 0).all(-1), list[int]()
    while free.any() and len(kept) < recipe["max_boxes"]:
        kept.append(best := int(score.masked_fill(~free, -1).argmax()))
        free &= ~duplicates[best] & (iou(xyxy[best], xyxy) <= recipe["max_overlap"])
        free[best] = False
    return found.rows(torch.tensor(kept, dtype=torch.long))


def share_of_smaller(xyxy: Tensor) -> Tensor:
    """Return for each pair of boxes the share of the smaller that lies in the other."""
    area = sides(xyxy).prod(-1)
    return intersection(xyxy[:, None], xyxy) / area[:, None].minimum(area)


def same_object(found: Detections, animate: Tensor) -> Tensor:
    """Whether box ``j`` would be a second box for the object of ``i``, if they had one name.

    It is if they overlap much, if one lies within the other, or if it is a weak box beside it.
    But people and animals (``animate``) often stand close, or in front of larger ones.
    """
    xyxy, _, score = found
    area = sides(xyxy).prod(-1)
    smaller, larger = area[:, None].minimum(area), area[:, None].maximum(area)
    shared = share_of_smaller(xyxy)
    within = (shared > CONTAINED_SHARE) & ~(animate & (smaller < FOREGROUND_AREA_RATIO * larger))
    beside = shared > torch.where(animate, WEAK_ANIMATE_SHARE, WEAK_BOX_SHARE)
    weak = beside & (score < WEAK_SCORE_RATIO * score[:, None])
    return within | weak | (iou(xyxy[:, None], xyxy) > DUPLICATE_IOU)


def require_finite(model: str, *outputs: Tensor) -> None:
    """Refuse NaN, with which a damaged detector would seem to find nothing."""
    if not all(output.isfinite().all() for output in outputs):
        raise InputError(f"{model}: computes NaN or infinity; its weights may be damaged")
