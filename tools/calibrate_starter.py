"""Calibrate the scores and saliences of a run of ``tools/train_starter_relations.py``.

    python tools/calibrate_starter.py RUN DATA_FLAGS --ask verdicts.json
    python tools/calibrate_starter.py RUN DATA_FLAGS --verdicts verdicts.json

The first lists triplets of validation photos, with their boxes in shares of the photo. Whoever
judges them sets each one's ``true``. The second fits the scores to those verdicts, and the
saliences to the photos' captions, and writes both into the run's weights.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from starters.candidates import CandidateReader
from starters.examples import Detected
from starters.photos import add_data_flags, read_photos
from torch import Tensor

from relgraph.files import read_json, write_json
from relgraph.geometry import iou, prune_edges
from relgraph.nn.open_motifs import EVIDENCE, OpenMotifs
from relgraph.regions.naming import Namer
from relgraph.relations.model import RelationModel
from relgraph.relations.open_model import OpenRelationModel
from relgraph.runs.tensors import save_tensors

ASKED, AT_RANDOM = 5, 2  # of a photo's triplets: the most salient, and some of the next
SAME_BOX_IOU = 0.6
STATE_PENALTY, VECTOR_PENALTY = 100.0, 3.0  # chosen by cross-validation
Verdict = dict[str, Any]


def logistic_regression(x: Tensor, truth: Tensor, penalty: Tensor) -> Tensor:
    """Fit weights by Newton's method, each with its own ``penalty`` on its square."""
    weights = torch.zeros(x.size(1))
    for _ in range(8):
        chance = (x @ weights).sigmoid()
        curvature = x.T @ (x * (chance * (1 - chance))[:, None]) + penalty.diag()
        weights -= torch.linalg.solve(curvature, x.T @ (chance - truth.float()) + penalty * weights)
    return weights


def penalties(network: OpenMotifs) -> Tensor:
    sizes = len(EVIDENCE), network.related.in_features, network.keys.in_features, 1
    return torch.tensor([1, STATE_PENALTY, VECTOR_PENALTY, 1.0]).repeat_interleave(
        torch.tensor(sizes)
    )


def inputs(model: OpenRelationModel, photo: Detected, pairs: Tensor, predicate: Tensor) -> Tensor:
    """Return a row of the regression for each triplet."""
    image = model.inputs(photo.graph())
    image.edge_index = pairs.T
    [(evidence, states, vectors)] = map(model.evidence, model.encoded(image))
    parts = evidence[torch.arange(len(pairs)), predicate], states, vectors[predicate]
    return F.pad(torch.cat(parts, -1), (0, 1), value=1).cpu()


def predicted(model: OpenRelationModel, photo: Detected) -> tuple[Tensor, Tensor, Tensor]:
    """Return the pairs that survive pruning, with their predicates and saliences."""
    image = model.inputs(photo.graph())
    image.edge_index = prune_edges(image.xyxy)
    predicate, _, salience = model.predict(image)
    return image.edge_index.T, predicate, salience


def questions(model: OpenRelationModel, photo: Detected) -> Iterator[Verdict]:
    pairs, predicates, salience = predicted(model, photo)
    best = {frozenset(pairs[row].tolist()): row for row in salience.argsort().tolist()}
    rows = sorted(best.values(), key=lambda row: -salience[row])
    rest = rows[ASKED : 3 * ASKED]
    for row in rows[:ASKED] + random.sample(rest, min(AT_RANDOM, len(rest))):
        subject, obj = (photo.example.names[box] for box in pairs[row])
        yield {
            "photo": str(photo.photo.path),
            "triplet": [subject, model.predicates[predicates[row]], obj],
            "boxes": photo.xyxy[pairs[row]].tolist(),
            "true": None,
        }


def judged(
    model: OpenRelationModel, photos: Sequence[Detected], verdicts: Sequence[Verdict]
) -> Iterator[tuple[Tensor, Verdict]]:
    """Yield the row of each judged triplet whose two boxes the namer still finds."""
    by_name = defaultdict[str, list[Verdict]](list)
    for verdict in verdicts:
        if verdict["true"] is not None and verdict["triplet"][1] in model.predicates:
            by_name[Path(verdict["photo"]).name].append(verdict)
    for photo in photos:
        found, rows = [], []
        for verdict in by_name[photo.photo.path.name]:
            subject, predicate, obj = verdict["triplet"]
            named = torch.tensor(
                [[name == n for n in photo.example.names] for name in (subject, obj)]
            )
            overlap, pair = (iou(torch.tensor(verdict["boxes"])[:, None], photo.xyxy) * named).max(
                -1
            )
            if overlap.min() >= SAME_BOX_IOU:
                found.append(verdict)
                rows.append([*pair.tolist(), model.predicates.index(predicate)])
        if rows:
            table = torch.tensor(rows)
            yield from zip(inputs(model, photo, table[:, :2], table[:, 2]), found, strict=True)


def mentioned(model: OpenRelationModel, photos: Sequence[Detected]) -> tuple[Tensor, Tensor]:
    """Return the rows of the photos' pairs, and whether any caption joins each."""
    rows, truth = [], []
    for photo in (photo for photo in photos if photo.photo.captions):
        pairs, predicate, _ = predicted(model, photo)
        related = photo.labelled().related or {}
        rows.append(inputs(model, photo, pairs, predicate))
        truth += [tuple(pair) in related for pair in pairs.tolist()]
    return torch.cat(rows), torch.tensor(truth)


def calibrate(
    model: OpenRelationModel, photos: Sequence[Detected], verdicts: Sequence[Verdict]
) -> None:
    """Fit the scores, and then the saliences, since the scores sway a pair's predicate."""
    network = model.network
    if found := list(judged(model, photos, verdicts)):
        x, truth = (
            torch.stack([row for row, _ in found]),
            torch.tensor([v["true"] for _, v in found]),
        )
        network.calibration[0] = logistic_regression(x, truth, penalties(network))
        print(f"{truth.sum()} of {len(truth)} judged triplets are true")
    x, truth = mentioned(model, photos)
    few = [*range(len(EVIDENCE)), -1]  # the network has learnt the rest from captions already
    network.calibration[1, few] = logistic_regression(x[:, few], truth, torch.ones(len(few)))
    print(f"{truth.sum()} of {len(truth)} pairs are mentioned")


def main(options: argparse.Namespace) -> None:
    model, reader, namer = (
        cast(OpenRelationModel, RelationModel.load(options.run)),
        CandidateReader(options.cache),
        Namer.load(),
    )
    photos = [Detected(photo, reader, namer) for photo in read_photos(options, "val")]
    photos = [photo for photo in photos if len(photo.label) > 1]
    calibrate(model, photos, read_json(options.verdicts) if options.verdicts else [])
    if options.ask:
        random.seed(0)
        write_json(options.ask, [row for photo in photos for row in questions(model, photo)])
    else:
        save_tensors(model.run.weights, model.network.state_dict())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    add_data_flags(parser)
    step = parser.add_mutually_exclusive_group(required=True)
    step.add_argument("--ask", type=Path, help="the file to list the triplets in")
    step.add_argument("--verdicts", type=Path, help="that file, with some or all of them judged")
    main(parser.parse_args())
