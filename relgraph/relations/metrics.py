"""The metrics of relations, for ``relgraph eval`` and ``score``. Each is fed an image at a time.

To add one for ranked triples, give it the methods of :class:`RecallAtK`, and list it in
``RANKING_METRICS``. ``eval`` then reports it, and so does the JSON of ``score``.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from relgraph.geometry import iou
from relgraph.intervals import bootstrap_shares
from relgraph.io.annotations import SIZE_TOLERANCE
from relgraph.relations.data import MATCH_IOU


class PredicateRecall:
    """VRD's protocol: recall pooled over all triples, and its mean over predicates that occur."""

    def __init__(self, num_predicates: int) -> None:
        self.hits = torch.zeros(num_predicates, dtype=torch.float64)
        self.triples = torch.zeros(num_predicates, dtype=torch.float64)

    def update(self, predicted: Tensor, true: Tensor) -> None:
        self.hits += true[predicted == true].bincount(minlength=len(self.hits))
        self.triples += true.bincount(minlength=len(self.hits))

    def result(self) -> dict[str, float]:
        return {
            "recall": float(self.hits.sum() / self.triples.sum()),
            "mean_recall": float((self.hits / self.triples).nanmean()),
        }

    def of_predicate(self, number: int) -> dict[str, float]:
        return {"recall": float(self.hits[number] / self.triples[number])}


class _MeanOverImages:
    """The mean of some images' recalls, with a column for each K."""

    def __init__(self) -> None:
        self.images, self.recalls = list[int](), list[np.ndarray]()

    def add(self, image: int, hit: np.ndarray) -> None:
        """Add an image, if it has any triples. ``hit`` is ``[triples, Ks]``."""
        if len(hit):
            self.images.append(image)
            self.recalls.append(hit.mean(0))

    def mean(self, counts: np.ndarray) -> np.ndarray:
        """Weigh images by ``counts``, ``[resamples, images]``. With none drawn, a row is NaN."""
        weights = counts[:, self.images]
        with np.errstate(invalid="ignore"):
            return weights @ np.array(self.recalls) / weights.sum(1, keepdims=True)


class RecallAtK:
    """R@K, mR@K and zero-shot recall as Scene-Graph-Benchmark defines them, and F1@K.

    R@K is a mean over images. mR@K takes each predicate's mean over the images that have it, and
    then the mean over the predicates that occur. F1@K is the harmonic mean of the two. zR@K is R@K
    on the true triples that are marked ``unseen``, over the images that have one.

    With the graph constraint, a pair offers only its best predicate. A triple that is offered twice
    takes one rank. In a tie, the earlier triple ranks first.
    """

    def __init__(self, ks: Sequence[int], constrained: bool) -> None:
        self.ks, self.constrained, self.images = list(ks), constrained, 0
        self._all, self._unseen = _MeanOverImages(), _MeanOverImages()
        self._predicates = defaultdict[int, _MeanOverImages](_MeanOverImages)

    def update(self, truth: Data, found: Data) -> None:
        """Add an image that has a true triple.

        Both graphs have ``xyxy``, ``label``, ``edge_index`` and ``predicate``, and ``found`` has a
        ``score`` for each of its triples.
        """
        top, same = self._ranked(found), same_boxes(truth, found)
        subject, obj = found.edge_index[:, top]
        match = (  # [true triples, ranked triples]
            same[truth.edge_index[0]][:, subject]
            & same[truth.edge_index[1]][:, obj]
            & (truth.predicate[:, None] == found.predicate[top])
        )
        hit = torch.stack([match[:, :k].any(1) for k in self.ks], 1).numpy()
        self._all.add(self.images, hit)
        if "unseen" in truth:
            self._unseen.add(self.images, hit[truth.unseen.numpy()])
        predicates = truth.predicate.numpy()
        for number in set(predicates.tolist()):
            self._predicates[number].add(self.images, hit[predicates == number])
        self.images += 1

    def _ranked(self, found: Data) -> Tensor:
        """The numbers of the triples that take the ranks, the best first."""
        order = found.score.argsort(descending=True, stable=True)
        columns = [*found.edge_index] if self.constrained else [*found.edge_index, found.predicate]
        first = dict[tuple[int, ...], int]()
        for number, *key in zip(order.tolist(), *(c[order].tolist() for c in columns), strict=True):
            first.setdefault(tuple(key), number)
        return torch.tensor([*first.values()][: max(self.ks)], dtype=torch.long)

    def result(self) -> dict[str, float]:
        [values] = self._scores(np.ones((1, self.images))).tolist()
        return dict(zip(self._keys(), values, strict=True))

    def intervals(self) -> dict[str, float]:
        """The ends of each score's 95% interval, as ``R@50_low`` and ``R@50_high``."""
        ends = bootstrap_shares(self._scores, self.images).T.tolist()
        return {
            f"{key}_{side}": end
            for key, pair in zip(self._keys(), ends, strict=True)
            for side, end in zip(("low", "high"), pair, strict=True)
        }

    def of_predicate(self, number: int) -> dict[str, float]:
        [values] = self._predicates[number].mean(np.ones((1, self.images))).tolist()
        return {f"R@{k}": value for k, value in zip(self.ks, values, strict=True)}

    def _keys(self) -> list[str]:
        names = ["R", "mR", "F1", "zR"] if self._unseen.images else ["R", "mR", "F1"]
        return [f"{name}@{k}" for name in names for k in self.ks]

    def _scores(self, counts: np.ndarray) -> np.ndarray:
        """All scores for each row of ``counts``, which says how often each image is drawn."""
        recall = self._all.mean(counts)
        mean_recall = np.nanmean([one.mean(counts) for one in self._predicates.values()], axis=0)
        f1 = 2 * recall * mean_recall / (recall + mean_recall).clip(min=1e-300)
        zero_shot = [self._unseen.mean(counts)] if self._unseen.images else []
        return np.hstack([recall, mean_recall, f1, *zero_shot])


RANKING_METRICS = {
    "graph_constraint": partial(RecallAtK, constrained=True),
    "no_constraint": partial(RecallAtK, constrained=False),
}
"""By their keys in the result. Each is built from the Ks."""


def best_pairs(scores: Tensor, k: int) -> Tensor:
    """The rows of ``scores`` ``[pairs, predicates]`` that can have a triple among the ``k`` best.

    Only a pair whose best triple is among the ``k`` best can have any there.
    """
    return scores.amax(1).argsort(descending=True, stable=True)[:k].sort()[0]


def best_triples(pairs: Tensor, scores: Tensor, k: int) -> dict[str, Tensor]:
    """Turn ``scores`` ``[pairs, predicates]`` into ``edge_index``, ``predicate`` and ``score``.

    They hold the triples that can be among the ``k`` best, with or without the graph constraint.
    """
    rows = best_pairs(scores, k)
    pairs, scores = pairs[:, rows], scores[rows]
    kept = torch.zeros(scores.shape, dtype=torch.bool).scatter_(1, scores.argmax(1, True), True)
    kept.view(-1)[scores.flatten().argsort(descending=True, stable=True)[:k]] = True
    pair, predicate = kept.nonzero().t()
    return {"edge_index": pairs[:, pair], "predicate": predicate, "score": scores[kept]}


def same_boxes(truth: Data, found: Data) -> Tensor:
    """``[true boxes, found boxes]``: equal in class, with an IoU of at least a half.

    As in Scene-Graph-Benchmark, boxes are clipped to the image, where ``truth.wh`` gives its size,
    and a box includes its last pixel: its sides are one longer.
    """
    a, b = truth.xyxy[:, None].double(), found.xyxy.double()
    if a.max() > SIZE_TOLERANCE:  # else the boxes are shares of an image of unknown size
        if "wh" in truth and truth.wh.isfinite().all():
            a, b = (box.clamp(min=0).minimum(truth.wh.tile(2) - 1) for box in (a, b))
        a, b = (box + torch.tensor([0, 0, 1, 1]) for box in (a, b))
    equal = (a == b).all(-1)  # a box without area has no IoU, not even with itself
    return (truth.label[:, None] == found.label) & ((iou(a, b) >= MATCH_IOU) | equal)
