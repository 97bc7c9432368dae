"""What teaching has gained on held-out photos."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from relgraph.teaching.examples import Example
from relgraph.teaching.labels import Labels
from relgraph.teaching.learner import Draft
from relgraph.teaching.metrics import ap_by_name, matching_triplets

Report = dict[str, Any]
WHEN = ("before", "after")
FEW_PHOTOS = 5  # a word in fewer needs more examples, whatever its score
LOW_SCORE = 0.5  # and so does one with a lower AP or recall


def make_report(labels: Labels, examples: Sequence[Example], *drafts: Sequence[Draft]) -> Report:
    """Score the drafts from before and after teaching, on the complete photos."""
    scored = [number for number, example in enumerate(examples) if example.complete]
    truth = [examples[number] for number in scored]
    names = _counted(labels.names, [example.label for example in examples], "boxes")
    predicates = _counted(labels.predicates, [e.triplets[:, 1] for e in examples], "triplets")
    report: Report = {"photos": len(examples), "scored_photos": len(truth)}
    for when, every in zip(WHEN, drafts, strict=True):
        found = [every[number] for number in scored]
        true_boxes = [(example.xyxy, example.label) for example in truth]
        aps = ap_by_name([draft.boxes for draft in found], true_boxes, len(names))
        recalls, overall = _triplet_scores(truth, found, len(predicates))
        for row, score in zip([*names.values(), *predicates.values()], aps + recalls, strict=True):
            row[when] = score
        known = [ap for ap in aps if ap is not None]
        for key, score in {"mean_ap": fmean(known) if known else None, **overall}.items():
            report.setdefault(key, {})[when] = score
    needy = [
        word
        for word, row in (*names.items(), *predicates.items())
        if row["photos"] < FEW_PHOTOS or (row["after"] or 0) < LOW_SCORE
    ]
    return report | {"names": names, "predicates": predicates, "need_examples": needy}


def _counted(words: Sequence[str], numbers: Sequence[torch.Tensor], unit: str) -> dict[str, Any]:
    counts = torch.stack([of_photo.bincount(minlength=len(words)) for of_photo in numbers])
    rows = zip(words, counts.sum(0).tolist(), counts.count_nonzero(0).tolist(), strict=True)
    return {word: {unit: total, "photos": photos} for word, total, photos in rows}


def _triplet_scores(
    truth: Sequence[Example], drafts: Sequence[Draft], predicates: int
) -> tuple[list[float | None], dict[str, float | None]]:
    """Return each predicate's recall, and the recall and precision of all triplets."""
    matches = [
        matching_triplets(draft.boxes, draft.triplets, e.xyxy, e.label, e.triplets)
        for e, draft in zip(truth, drafts, strict=True)
        if draft.triplets is not None
    ]
    if not matches:
        return [None] * predicates, {"recall": None, "precision": None}
    recalled, right = (torch.cat([match.any(axis) for match in matches]) for axis in (0, 1))
    predicate = torch.cat([example.triplets[:, 1] for example in truth])
    recalls = [_share(recalled[predicate == number]) for number in range(predicates)]
    return recalls, {"recall": _share(recalled), "precision": _share(right)}


def _share(flags: torch.Tensor) -> float | None:
    return float(flags.double().mean()) if len(flags) else None
