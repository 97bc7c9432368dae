"""How well boxes and triplets are found from the photo alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from relgraph.geometry import iou
from relgraph.regions.detectors import Detections
from relgraph.relations.data import MATCH_IOU
from relgraph.teaching.examples import Example


class Draft(NamedTuple):
    """What a model finds in a photo."""

    boxes: Detections
    triplets: Tensor | None
    """Those that are shown, as rows of subject, predicate and object; ``None`` if unknown."""


class TripletCounts(NamedTuple):
    """Each has a count for each predicate."""

    true: Tensor
    recalled: Tensor
    said: Tensor
    right: Tensor

    @property
    def f1(self) -> Tensor:
        return ((self.recalled + self.right) / (self.true + self.said)).nan_to_num()


def overlaps(found: Detections, xyxy: Tensor, label: Tensor) -> Tensor:
    """Return each found box's IoU with each true one, or 0 where their names differ."""
    return iou(found.xyxy[:, None], xyxy) * (found.label[:, None] == label)


def hits(found: Detections, xyxy: Tensor, label: Tensor) -> Tensor:
    """Tell which found boxes are right, as Pascal VOC does: each true box counts once."""
    right, taken = torch.zeros(len(found.label), dtype=torch.bool), set[int]()
    if len(label):
        overlap, nearest = (part.tolist() for part in overlaps(found, xyxy, label).max(-1))
        for row in found.score.argsort(descending=True, stable=True).tolist():
            if overlap[row] >= MATCH_IOU and nearest[row] not in taken:
                right[row] = True
                taken.add(nearest[row])
    return right


def average_precision(score: Tensor, right: Tensor, true_boxes: int) -> float:
    """Return the area under the curve of precision by recall, as Pascal VOC has since 2010."""
    right = right[score.argsort(descending=True, stable=True)].double()
    precision = right.cumsum(0) / torch.arange(1, len(right) + 1)
    return float((precision.flip(0).cummax(0)[0].flip(0) * right).sum() / true_boxes)


def ap_by_name(
    found: Sequence[Detections], truth: Sequence[tuple[Tensor, Tensor]], names: int
) -> list[float | None]:
    """Return each name's AP over photos' true boxes and labels; ``None`` if it has no box."""
    right = torch.cat([hits(boxes, *true) for boxes, true in zip(found, truth, strict=True)])
    _, label, score = map(torch.cat, zip(*found, strict=True))
    counts = torch.cat([labels for _, labels in truth]).bincount(minlength=names).tolist()
    return [
        average_precision(score[label == name], right[label == name], count) if count else None
        for name, count in enumerate(counts)
    ]


def matching_triplets(
    found: Detections, triplets: Tensor, xyxy: Tensor, label: Tensor, true_triplets: Tensor
) -> Tensor:
    """Tell which triplets match which true ones. All are rows of subject, predicate and object."""
    same = overlaps(found, xyxy, label) >= MATCH_IOU
    subjects, objects = (same[triplets[:, end]][:, true_triplets[:, end]] for end in (0, 2))
    return subjects & objects & (triplets[:, 1, None] == true_triplets[:, 1])


def count_triplets(
    examples: Sequence[Example], drafts: Sequence[Draft], predicates: int
) -> TripletCounts:
    """Count the true and the drafted triplets, in the photos whose drafts have them."""
    counts = torch.zeros(4, predicates)
    for e, (boxes, triplets) in zip(examples, drafts, strict=True):
        if triplets is not None:
            match = matching_triplets(boxes, triplets, e.xyxy, e.label, e.triplets)
            kinds = e.triplets, e.triplets[match.any(0)], triplets, triplets[match.any(1)]
            counts += torch.stack([rows[:, 1].bincount(minlength=predicates) for rows in kinds])
    return TripletCounts(*counts)
