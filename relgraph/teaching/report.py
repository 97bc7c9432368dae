"""What teaching has gained on held-out photos."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch

from relgraph.teaching.examples import Example
from relgraph.teaching.labels import Labels
from relgraph.teaching.metrics import Draft, ap_by_name, count_triplets

Report = dict[str, Any]
WHEN = ("before", "after")
LOW_SCORE = 0.5  # a word with a lower AP or recall needs more examples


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
    rows = (*names.items(), *predicates.items())
    needy = [word for word, row in rows if (row["after"] or 0) < LOW_SCORE]
    return report | {"names": names, "predicates": predicates, "need_examples": needy}


def _counted(words: Sequence[str], numbers: Sequence[torch.Tensor], unit: str) -> dict[str, Any]:
    counts = torch.stack([of_photo.bincount(minlength=len(words)) for of_photo in numbers])
    rows = zip(words, counts.sum(0).tolist(), counts.count_nonzero(0).tolist(), strict=True)
    return {word: {unit: total, "photos": photos} for word, total, photos in rows}


def _triplet_scores(
    truth: Sequence[Example], drafts: Sequence[Draft], predicates: int
) -> tuple[list[float | None], dict[str, float | None]]:
    """Return each predicate's recall, and the recall and precision of all triplets."""
    true, recalled, said, right = count_triplets(truth, drafts, predicates)
    overall = {
        "recall": _share(recalled.sum(), true.sum()),
        "precision": _share(right.sum(), said.sum()),
    }
    return list(map(_share, recalled, true)), overall


def _share(part: torch.Tensor, whole: torch.Tensor) -> float | None:
    return float(part) / float(whole) if whole else None
