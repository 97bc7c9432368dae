"""Training the namer: tying captions' mentions to candidates, and the loss."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.geometry import iou, sides
from relgraph.language.coco import COCO_CLASSES
from relgraph.language.names import default_names
from relgraph.regions.naming import CANDIDATES, KINDS, Candidates, Namer
from relgraph.runtime import progress
from starters.candidates import CandidateReader, Rows
from starters.captions import Caption, Mention
from starters.coco import class_names
from starters.optimise import optimise
from starters.photos import Photo

LISTED = default_names()
UNMENTIONED = 0.04  # the target for a real object that no caption mentions
PART_WEIGHT = 0.3  # captions name hands and faces, but a graph is better without most of them
PERSON = COCO_CLASSES.index("person")


class Tie(NamedTuple):
    mention: Mention
    overlap: Tensor
    """Each candidate's IoU with what is meant."""
    certain: bool
    """Whether the name and attributes are surely of that box, and not of another of its class."""


class Ties:
    """Ties a photo's mentions to its candidates.

    Entities says where a mention is. A name of one of COCO's classes means the largest such object.
    Any other goes to the box that OWL-ViT and SigLIP, untrained, find best for it.
    """

    def __init__(self, photo: Photo, boxes: Candidates, namer: Namer) -> None:
        self.photo, self.boxes, self.namer = photo, boxes, namer
        true = torch.empty(0, 4) if photo.boxes is None else photo.boxes
        self.overlaps, self.areas = iou(true[:, None], boxes.xyxy), sides(true).prod(-1)
        self._guesses: dict[int, Tensor] = {}

    def of(self, caption: Caption) -> list[Tie]:
        taken, ties = set[int](), []
        always, maybe = class_names()
        for mention in caption.mentions:
            fitting = maybe[self.photo.classes, mention.name].nonzero()[:, 0]
            if mention.boxes:
                overlap = iou(torch.tensor(mention.boxes)[:, None], self.boxes.xyxy).amax(0)
                ties.append(Tie(mention, overlap, True))
            elif len(fitting):
                ties.append(self._largest(mention, fitting, taken, caption))
            elif self.photo.source == "coco":
                absent = self.photo.boxes is not None and always[:, mention.name].any()
                ties += [] if absent else [Tie(mention, self._guess(mention.name), True)]
        return ties

    def _largest(self, mention: Mention, fitting: Tensor, taken: set[int], caption: Caption) -> Tie:
        areas, order = self.areas[fitting].sort(descending=True)
        large = fitting[order][areas >= areas[0] / 3].tolist()
        free = [box for box in fitting[order].tolist() if box not in taken] or large
        taken.update(meant := large[:5] if mention.plural else free[:1])
        kinds = [LISTED.kinds[other.name] for other in caption.mentions]
        rivals = LISTED.kinds[mention.name] == "people" and kinds.count("people") > 1
        alone = mention.plural or len(large) == 1 or LISTED.kinds[mention.name] != "people"
        return Tie(mention, self.overlaps[meant].amax(0), alone and not rivals)

    def _guess(self, name: int) -> Tensor:
        if name not in self._guesses:
            boxes, kind = self.boxes, LISTED.kinds[name]
            x = F.normalize(F.normalize(boxes.x) - self.namer.mean[-boxes.x.size(1) :])
            logit = boxes.logits[:, name]
            if kind == "people":
                logit = logit.maximum(boxes.logits[:, LISTED.numbers["person"]])
            score = (
                1.5 * logit - 0.5 * boxes.logits.amax(-1) + 10 * x @ self.namer.siglip_words[name]
            )
            area = sides(boxes.xyxy).prod(-1).clamp(min=1e-4).log()
            score += (0.8 if kind == "scenery" else 0.2) * area
            if len(self.overlaps):
                score -= 1.5 * (self.overlaps.amax(0) > 0.6)  # that box is another thing's
            self._guesses[name] = iou(boxes.xyxy[score.argmax()], boxes.xyxy)
        return self._guesses[name]


class Targets(NamedTuple):
    labels: Tensor
    """Rows of a candidate, a name or else ``names + class``, and a weight."""
    mentioned: Tensor
    said: dict[int, float]
    """The share of the captions that have each name."""
    absent: Tensor
    """COCO's classes that the photo is known to lack."""
    weight: float


def _ramp(overlap: Tensor) -> Tensor:
    return ((overlap - 0.35) / 0.35).clamp(0, 1)


def targets(photo: Photo, ties: Sequence[Sequence[Tie]], overlaps: Tensor) -> Targets:
    """Join each caption's ``ties``, and the candidates' ``overlaps`` with the true boxes."""
    labels, said = defaultdict[tuple[int, int], float](float), defaultdict[int, float](float)
    mentioned, share = torch.zeros(CANDIDATES), 1 / max(len(photo.captions), 1)
    for caption, of_caption in zip(photo.captions, ties, strict=True):
        best = torch.zeros(CANDIDATES)
        for mention, overlap, certain in of_caption:
            weight = PART_WEIGHT if LISTED.kinds[mention.name] == "parts" else 1
            best = best.maximum(weight * _ramp(overlap))
            for box in (overlap >= 0.5).nonzero()[:, 0].tolist() if certain else ():
                labels[box, mention.name] += share**0.5
        mentioned += share * best
        for name in {mention.name for mention in caption.mentions}:
            said[name] += share
    absent = torch.full((len(COCO_CLASSES),), photo.boxes is not None)
    if len(overlaps):
        overlap, true = overlaps.max(0)
        mentioned = mentioned.maximum(UNMENTIONED * _ramp(overlap))
        absent[photo.classes] = False
        for box in (overlap >= 0.5).nonzero()[:, 0].tolist():
            number = int(photo.classes[true[box]])
            labels[box, len(LISTED.names) + number] += 0.1 if number == PERSON else 0.3
            if number != PERSON and COCO_CLASSES[number] in LISTED.numbers:
                labels[box, LISTED.numbers[COCO_CLASSES[number]]] += 0.05
    table = torch.tensor([(*key, weight) for key, weight in labels.items()]).view(-1, 3)
    return Targets(table, mentioned, dict(said), absent, len(photo.captions) ** 0.5)


class NamerLoss:
    """Holds the photos' candidates and targets, and gives the loss of a batch of them."""

    def __init__(self, model: Namer, photos: Sequence[Photo], reader: CandidateReader) -> None:
        self.model, self.reader = model, reader
        self.photos, self.rows, self.targets = list[Photo](), list[Rows](), list[Targets]()
        for photo in progress(photos, "candidates", "photo"):
            if len((rows := reader.rows(photo))["xyxy"]) == CANDIDATES and photo.captions:
                self.photos.append(photo)
                self.rows.append(rows)
        if not model.mean.any():
            some = self.rows[:: -(-len(self.rows) // 2000)]
            both = [torch.cat([rows[key] for rows in some]).float() for key in ("embedding", "x")]
            model.mean.copy_(torch.cat(list(map(F.normalize, both)), -1).mean(0))
        self.ties = list[list[Tie]]()
        """Each photo's, from which the attributes are learnt too."""
        for number, photo in enumerate(progress(self.photos, "tying", "photo")):
            ties = Ties(photo, reader.candidates(self.rows[number]), model)
            of_captions = list(map(ties.of, photo.captions))
            self.targets.append(targets(photo, of_captions, ties.overlaps))
            self.ties.append([tie for of_caption in of_captions for tie in of_caption])
        always, maybe = class_names()
        self.always = always.float()
        self.sets = torch.cat([torch.eye(len(LISTED.names), dtype=torch.bool), maybe])
        labels = torch.cat([target.labels for target in self.targets])
        uses = labels[:, 1].long().bincount(labels[:, 2], len(self.sets))
        self.rarity = ((uses + 50) / 1000).pow(-0.25)  # men and dogs abound
        self.rarity[: len(LISTED.names)][model.kind == KINDS.index("people")] = 0.5

    def terms(self, numbers: Tensor) -> dict[str, Tensor]:
        rows, wanted = ([part[n] for n in numbers.tolist()] for part in (self.rows, self.targets))
        batch = {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
        with torch.autocast("cpu"):
            logits, mentioned, said = self.model(self.reader.candidates(batch))
        belief = logits.softmax(-1)
        photo = torch.repeat_interleave(torch.tensor([len(t.labels) for t in wanted]))
        box, label, weight = torch.cat([t.labels for t in wanted]).unbind(-1)
        right = (belief[photo, box.long()] * self.sets[label.long()]).sum(-1)
        weight = weight * self.rarity[label.long()]
        absent = (torch.stack([t.absent for t in wanted]).float() @ self.always).clamp(max=1)
        wrong = (belief @ absent[..., None])[..., 0] * 0.99
        kept = mentioned.detach().sigmoid()
        shares, captions = torch.zeros_like(said), torch.tensor([[t.weight] for t in wanted])
        for row, target in zip(shares, wanted, strict=True):
            row[0, list(target.said)] = torch.tensor(list(target.said.values()))
        chances = torch.stack([t.mentioned for t in wanted])
        entropy = F.binary_cross_entropy_with_logits
        return {
            "name": -(right + 1e-8).log() @ weight / weight.sum(),
            "absent": 0.5 * -((-wrong).log1p() * kept).sum() / kept.sum(),
            "mentioned": 4 * entropy(mentioned, chances, captions),
            "said": 50 * entropy(said[:, 0], shares[:, 0].clamp(max=1), captions),
        }


def train_namer(train: NamerLoss, val: NamerLoss, epochs: int) -> None:
    def loss(rows: Tensor) -> Tensor:
        return torch.stack(list(train.terms(rows).values())).sum()

    optimise(train.model, loss, len(train.rows), 32, epochs)
    with torch.no_grad():
        parts = list(map(val.terms, torch.arange(len(val.rows)).split(64)))
    print({key: round(float(sum(p[key] for p in parts)) / len(parts), 4) for key in parts[0]})
