"""Learning to find the user's names from their boxes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.geometry import iou
from relgraph.regions.detectors import Detections, share_of_smaller
from relgraph.regions.taught import EMBEDDING, SHAPE, TaughtObjects, box_deltas
from relgraph.relations.data import MATCH_IOU
from relgraph.teaching.examples import Example
from relgraph.teaching.metrics import hits
from relgraph.teaching.regression import Table, fit_regressions, minimise

USUAL_TRUST = torch.tensor([0.2, 0.7])  # in the detector's logits for a name, and for its like
MIN_BEST_IOU = 0.2  # a true box that no proposal overlaps this much cannot be learnt
MIN_CORRECTED_IOU = 0.3  # boxes learn to move to a true one that they overlap this much
CORRECTION_PENALTY = 1.0
MAX_ROWS = 12_000  # beyond these, the boxes that overlap no true one are sampled
REACH_MARGIN, LONE_REACH = 0.1, 0.6  # in cosine distance
SHARED_QUANTILE, SHARED_MARGIN = 0.8, 0.3
CALIBRATION_PENALTY = 3.0


def likeness(examples: Sequence[Example], names: int) -> Tensor:
    """Return how much each name's boxes look like each default name, in rows that sum to 1."""
    label, beliefs = (torch.cat([getattr(e, key) for e in examples]) for key in ("label", "belief"))
    return F.normalize((F.one_hot(label, names).float().T @ beliefs) ** 2, p=1)


def learn_objects(examples: Sequence[Example], queries: Tensor) -> TaughtObjects:
    """Fit the scores and corrections of the names that have these ``queries``."""
    objects = TaughtObjects(len(queries))
    objects.queries.copy_(queries)
    share = min(MAX_ROWS / sum(len(example.x) for example in examples), 1)
    tables = [_rows(example, number, objects, share) for number, example in enumerate(examples)]
    fitted = fit_regressions(Table(*map(torch.cat, zip(*tables, strict=True))), USUAL_TRUST)
    objects.load_state_dict(fitted._asdict(), strict=False)
    objects.correction.copy_(_corrections(examples, len(queries)))
    _set_reach(objects, examples)
    _set_max_shared(objects, examples)
    return objects


def _matches(example: Example) -> Tensor:
    """Return the IoU of proposals and true boxes, raised so that each of these has a match.

    A small thing's best proposal is often too large, until it is corrected.
    """
    overlap = iou(example.proposals.xyxy[:, None], example.xyxy)
    best = (overlap >= overlap.amax(0)) & (overlap >= MIN_BEST_IOU)
    return overlap.clamp(min=MATCH_IOU).where(best, overlap)


def _overlaps(example: Example, names: int) -> Tensor:
    """Return each proposal's greatest IoU with a true box of each name."""
    overlap = _matches(example)
    label = example.label.expand_as(overlap)
    return overlap.new_zeros(len(overlap), names).scatter_reduce(1, label, overlap, "amax")


def _rows(example: Example, number: int, objects: TaughtObjects, share: float) -> Table:
    """Make a photo's rows. The target is the IoU, where that is enough for a match.

    In a photo that is not complete, a box is known only if it matches a marked one.
    """
    overlap = _overlaps(example, len(objects.bias))
    best = overlap.amax(-1)
    known = (best >= MATCH_IOU) | example.complete
    chance = torch.where(best >= MIN_CORRECTED_IOU, share**0.5, share).where(best < MATCH_IOU, 1)
    drawn = torch.rand(len(chance), generator=torch.Generator().manual_seed(number))
    rows = (known & (drawn < chance)).nonzero()[:, 0]
    return Table(
        example.x[rows].float(),
        objects.cues(example.proposals.rows(rows)),
        (overlap * (overlap >= MATCH_IOU))[rows],
        chance[rows, None].reciprocal().expand(-1, overlap.size(1)),
        torch.full_like(rows, number),
    )


def _set_reach(objects: TaughtObjects, examples: Sequence[Example]) -> None:
    """Let each name reach past its farthest example; the further, the fewer photos have it."""
    x = F.normalize(torch.cat([e.x[_matches(e).argmax(0)] for e in examples]).float())
    label = torch.cat([example.label for example in examples])
    for name in label.unique():
        own, photos = x[label == name], sum(name in example.label for example in examples)
        objects.centre[name] = F.normalize(own.mean(0), dim=0)
        farthest = 1 - (own @ objects.centre[name]).min()
        objects.reach[name] = farthest + REACH_MARGIN + LONE_REACH / photos


def _set_max_shared(objects: TaughtObjects, examples: Sequence[Example]) -> None:
    """Let a name's boxes overlap a little more than most of its true ones do."""
    shares = []
    for e in examples:
        others = (e.label[:, None] == e.label).fill_diagonal_(False)
        shares.append(F.pad(share_of_smaller(e.xyxy) * others, (0, 1)).amax(-1))
    share, label = torch.cat(shares), torch.cat([example.label for example in examples])
    for name in label.unique():
        objects.max_shared[name] = share[label == name].quantile(SHARED_QUANTILE) + SHARED_MARGIN


def _corrections(examples: Sequence[Example], names: int) -> Tensor:
    """Fit each name's ridge regression, from boxes' features to how they must move."""
    parts = []
    for example in (example for example in examples if len(example.label)):
        overlap, nearest = _matches(example).max(-1)
        near = overlap >= (MIN_CORRECTED_IOU if example.complete else MATCH_IOU)
        deltas = box_deltas(example.proposals.xyxy[near], example.xyxy[nearest[near]])
        x = example.x[near, : EMBEDDING + SHAPE].float()
        parts.append((x, deltas, overlap[near], example.label[nearest[near]]))
    corrections = torch.zeros(names, EMBEDDING + SHAPE + 1, 4)
    if not parts:
        return corrections
    x, deltas, weight, label = map(torch.cat, zip(*parts, strict=True))
    for name in label.unique():
        rows = label == name
        mean = x[rows].mean(0)
        centred = F.pad(x[rows] - mean, (0, 1), value=1)
        weighted = centred.T * weight[rows]
        gram = weighted @ centred + CORRECTION_PENALTY * torch.eye(len(weighted))
        corrections[name] = torch.linalg.solve(gram, weighted @ deltas[rows])
        corrections[name, -1] -= mean @ corrections[name, :-1]
    return corrections


def calibration(examples: Sequence[Example], found: Sequence[Detections], names: int) -> Tensor:
    """Return the scale and shift of each name's logits that fit boxes found in held-out photos.

    This is Platt's method. A name with few boxes stays near what suits all names.
    """
    right = torch.cat(
        [hits(boxes, e.xyxy, e.label) for e, boxes in zip(examples, found, strict=True)]
    )
    _, label, score = map(torch.cat, zip(*found, strict=True))
    logits, shared, own = score.logit(1e-6), torch.zeros(2, 1), torch.zeros(2, names)

    def fitted() -> Tensor:
        log_scale, shift = shared + own
        return torch.stack([(log_scale / 4).exp(), shift])

    def loss() -> Tensor:
        scale, shift = fitted()[:, label]
        total = F.binary_cross_entropy_with_logits(
            scale * logits + shift, right.float(), reduction="sum"
        )
        return total + (shared.square().sum() + CALIBRATION_PENALTY * own.square().sum()) / 2

    minimise(loss, [shared, own])
    return fitted()
