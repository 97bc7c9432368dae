"""A locator's training examples, their augmentation, and the loss."""

import random
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from relgraph.geometry import iou
from relgraph.language.names import Match, default_names, kind_of, listed_number, match
from relgraph.locating.batches import Edges, Inputs, Query, collate
from relgraph.locating.network import LocatorNetwork
from relgraph.locating.scene import MIN_IOU, Scene
from relgraph.text import words_of
from relgraph.training.stage import Term

BOXES, MIN_CONTEXT = 32, 12  # read in training: in all, and beside the graph's
PHRASES = 10  # of one photo, in a step
UNSEEN_RATE, GRAPH_ONLY_RATE = 0.1, 0.1
_SIDE = re.compile("left|right", re.IGNORECASE)
_UNMIRRORED = re.compile(r"\d|clock|east|west|\b(lft|rt|l|r)\b", re.IGNORECASE)


class Example(NamedTuple):
    """A scene, and phrases with their boxes."""

    scene: Scene
    texts: list[str]
    xyxy: Tensor
    """In shares of the photo. A row of zeros says that the photo has no such thing."""
    graph_only: bool = False


class Targets(NamedTuple):
    share: Tensor
    """How much each box deserves to be chosen, ``[phrases, boxes]``; none, if none is near."""
    absent: Tensor


def with_targets(examples: Sequence[Example], edges: Edges) -> tuple[Inputs, Targets]:
    shares, absent = [], []
    for scene, _, xyxy, graph_only in examples:
        overlap = iou(xyxy[:, None], scene.xyxy[: scene.graph_boxes if graph_only else None])
        share = F.pad((overlap >= MIN_IOU) * overlap**4, (0, len(scene.xyxy) - overlap.size(1)))
        shares += list(F.normalize(share, p=1, dim=-1))
        absent.append(~share.any(-1) if graph_only else ~xyxy.any(-1))
    inputs = collate([Query(e.scene, e.texts, e.graph_only) for e in examples], edges)
    return inputs, Targets(pad_sequence(shares, batch_first=True), torch.cat(absent))


def with_absent(example: Example, texts: Sequence[str]) -> Example:
    """Add phrases that mean nothing in the example's photo."""
    xyxy = F.pad(example.xyxy, (0, 0, 0, len(texts)))
    return example._replace(texts=[*example.texts, *texts], xyxy=xyxy)


def with_absent_name(example: Example, draw: random.Random) -> Example:
    """Add one of the example's phrases with its subject replaced by a thing that was not seen."""
    name, words = draw.choice(default_names().names), words_of(draw.choice(example.texts))
    there = {*example.scene.names, *(word for text in example.texts for word in words_of(text))}
    if kind_of(name) not in ("animals", "things") or any(
        match(name, n) > Match.NONE for n in there
    ):
        return example
    subject = next((n for n, word in enumerate(words) if listed_number(word) is not None), None)
    if subject is None or draw.random() < 0.5:
        return with_absent(example, [draw.choice(["", "a ", "the "]) + name])
    return with_absent(example, [" ".join([*words[:subject], name, *words[subject + 1 :]])])


def load_batch(
    groups: Sequence[Sequence[Example]], edges: Edges, numbers: Sequence[int]
) -> tuple[Inputs, Targets]:
    """Draw an example from each of these groups, and augment it."""
    draw = random.Random(int(torch.randint(2**62, ())))
    return with_targets([_augmented(draw.choice(groups[n]), draw) for n in numbers], edges)


def _augmented(example: Example, draw: random.Random) -> Example:
    scene, texts, xyxy, graph_only = example
    rows = draw.sample(range(len(texts)), min(PHRASES, len(texts)))
    texts, xyxy = [texts[row] for row in rows], xyxy[rows]
    scene = scene.first(max(BOXES, scene.graph_boxes + MIN_CONTEXT))
    if draw.random() < UNSEEN_RATE and scene.graph_boxes:
        scene, graph_only = scene.unseen(keep_features=draw.random() < 0.5), True
    elif draw.random() < GRAPH_ONLY_RATE and scene.graph_boxes:
        graph_only = True
    rows = [row for row, text in enumerate(texts) if not _UNMIRRORED.search(text)]
    if draw.random() < 0.5 and rows and not any(map(_SIDE.search, scene.predicates)):
        texts, xyxy = [mirrored_text(texts[row]) for row in rows], xyxy[rows]
        xyxy = _mirrored(xyxy) * xyxy.any(-1, keepdim=True)
        scene = scene._replace(xyxy=_mirrored(scene.xyxy))
    return Example(scene, texts, xyxy, graph_only)


def mirrored_text(text: str) -> str:
    """Swap "left" and "right", also in "leftmost" but not in "bright"."""
    swap = {"left": "right", "right": "left"}
    return re.sub(r"\b(left|right)(?=(most|side|hand)?\b)", lambda m: swap[m[1]], text.lower())


def _mirrored(xyxy: Tensor) -> Tensor:
    x1, y1, x2, y2 = xyxy.unbind(-1)
    return torch.stack([1 - x2, y1, 1 - x1, y2], dim=-1)


class LocatorObjective(nn.Module):
    """Cross-entropy over a scene's boxes, and over whether the photo has the thing at all."""

    def __init__(self, network: LocatorNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: tuple[Inputs, Targets]) -> dict[str, Term]:
        inputs, (share, absent) = batch
        logits, present = self.network(inputs)
        found = share.any(-1)
        judged = found | absent  # of a thing that the detector missed, nothing is learnt
        wrong = F.binary_cross_entropy_with_logits(present, found.float(), reduction="none")
        return {
            "box": Term(-(share * logits.log_softmax(-1)).sum(), found.sum()),
            "present": Term((wrong * judged).sum(), judged.sum(), 0.5),
        }
