"""Finding the names that ``relgraph teach`` has learnt, with linear layers on frozen networks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.errors import InputError
from relgraph.geometry import MAX_BOXES, centres, grid_cells, iou, sides
from relgraph.language.english import plain_name
from relgraph.language.names import kind_of
from relgraph.numbering import numbered
from relgraph.recipe import Recipe
from relgraph.regions.backbone import View
from relgraph.regions.config import PRESETS
from relgraph.regions.detectors import (
    DUPLICATE_IOU,
    Detections,
    clipped,
    share_of_smaller,
    suppress_duplicates,
)
from relgraph.regions.owl import PromptedDetector, Proposals
from relgraph.selection import THRESHOLDS

DETECTOR = {key: PRESETS["open"][key] for key in ("detector", "size", "square")}
PATCHES = 16  # a side, at that size; each proposes a box
LIMITS = {"min_score": 0.05, "max_boxes": PATCHES**2}
EMBEDDING, SHAPE, SIGLIP_CHANNELS = 512, 15, 768  # the parts of a box's features
SHAPE_SCALE = 0.1  # beside the others, which are unit vectors
LOGIT_OFFSET = 1.5  # the detector's scores are lower than the chance that it is right
STRANGENESS_COST = 100  # in logits, for each unit of cosine distance beyond a name's reach
VOTE_IOU = 0.5  # a box that is kept moves to the mean of those that overlap it this much


def box_features(boxes: Proposals, view: View, size: tuple[int, int]) -> Tensor:
    """Describe each patch's box by OWL-ViT's embedding, its shape, and SigLIP's features."""
    xyxy = boxes.xyxy / torch.tensor(size).tile(2)
    extent = sides(xyxy).clamp(min=0.005).log() + 2
    offset = (PATCHES * (centres(xyxy) - centres(grid_cells(PATCHES, 1, 1)))).clamp(-4, 4) / 2
    at_edge = torch.cat([xyxy[:, :2] < 0.01, xyxy[:, 2:] > 0.99], -1)
    parts = [extent, extent**2 / 2, 2 * extent.diff().abs(), offset, offset.abs(), at_edge]
    shape = torch.cat([*parts, 10 * boxes.shift, boxes.scale / 10], -1)
    return torch.cat([boxes.embedding, SHAPE_SCALE * shape, F.normalize(view(boxes.xyxy))], -1)


def box_deltas(xyxy: Tensor, target: Tensor) -> Tensor:
    """Return how far each box must move and grow to be its target, as in R-CNN."""
    shift = (centres(target) - centres(xyxy)) / sides(xyxy)
    return torch.cat([shift, (sides(target) / sides(xyxy)).log()], -1)


def moved(xyxy: Tensor, deltas: Tensor) -> Tensor:
    """Invert :func:`box_deltas`."""
    centre = centres(xyxy) + deltas[..., :2] * sides(xyxy)
    half = sides(xyxy) * deltas[..., 2:].exp() / 2
    return torch.cat([centre - half, centre + half], -1)


class TaughtObjects(nn.Module):
    """For each name, a logistic regression that scores boxes, and a linear one that corrects them.

    Beside a box's features, the first reads the detector's logits for two ``queries``: the name
    itself, and the everyday names that its examples look like. A regression knows nothing of what
    is unlike all its photos, so a box beyond a name's ``reach`` from its ``centre`` is marked down.
    """

    def __init__(self, names: int) -> None:
        super().__init__()
        self.queries = nn.Buffer(torch.zeros(names, 2, EMBEDDING))
        self.trust = nn.Buffer(torch.zeros(names, 2))
        self.weight = nn.Buffer(torch.zeros(names, EMBEDDING + SHAPE + SIGLIP_CHANNELS))
        self.bias = nn.Buffer(torch.zeros(names))
        self.centre = nn.Buffer(torch.zeros_like(self.weight))
        self.max_shared = nn.Buffer(torch.ones(names))
        """Two boxes of a name that share more of the smaller one are one thing."""
        self.reach = nn.Buffer(torch.ones(names))
        self.correction = nn.Buffer(torch.zeros(names, EMBEDDING + SHAPE + 1, 4))
        self.calibration = nn.Buffer(torch.tensor([[1.0], [0.0]]).repeat(1, names))

    def cues(self, boxes: Proposals) -> Tensor:
        """Return the detector's logits for the queries, ``[k, names, 2]``."""
        logits = boxes.logits_for(self.queries.flatten(0, 1))
        return logits.unflatten(1, (-1, 2)) + LOGIT_OFFSET

    def forward(self, boxes: Proposals, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return each name's logits ``[k, names]`` and corrected boxes ``[k, names, 4]``."""
        logits = F.linear(x, self.weight, self.bias) + (self.cues(boxes) * self.trust).sum(-1)
        strangeness = (1 - F.normalize(x) @ self.centre.T - self.reach).relu()
        logits = logits - STRANGENESS_COST * strangeness
        deltas = F.pad(x[:, : EMBEDDING + SHAPE], (0, 1), value=1) @ self.correction
        xyxy = moved(boxes.xyxy[:, None], deltas.transpose(0, 1).clamp(-1, 1))
        return logits * self.calibration[0] + self.calibration[1], xyxy

    def detect(
        self,
        boxes: Proposals,
        x: Tensor,
        size: tuple[int, int],
        recipe: Recipe,
        wanted: Tensor | None = None,
    ) -> Detections:
        """Return the best boxes, as the recipe limits them, of the names that are ``wanted``."""
        logits, xyxy = self(boxes, x)
        xyxy = clipped(xyxy, size).flatten(0, 1)
        score = (logits.sigmoid() * (1 if wanted is None else wanted)).flatten()
        best = score.argsort(descending=True, stable=True)[:MAX_BOXES]
        found = Detections(xyxy[best], best % logits.size(1), score[best])
        found = found.rows(found.score > recipe["min_score"] / 10)  # the weaker ones only vote
        same_name, overlap = (
            found.label[:, None] == found.label,
            iou(found.xyxy[:, None], found.xyxy),
        )
        votes = F.normalize((same_name & (overlap > VOTE_IOU)) * found.score, p=1)
        found = found._replace(xyxy=votes @ found.xyxy)
        nested = share_of_smaller(found.xyxy) > self.max_shared[found.label]
        return suppress_duplicates(found, recipe, same_name & (nested | (overlap > DUPLICATE_IOU)))


@dataclass(frozen=True, eq=False)
class TaughtDetector:
    """Finds the taught names, beside ``everyday`` things or any others that the user asks for."""

    objects: TaughtObjects
    likeness: dict[str, list[str]]
    """Each taught name, and the default names that its examples look like, the likeliest first."""
    everyday: bool
    wanted: dict[str, str]
    """What it looks for, and what it calls each. Other names are left to the namer."""

    def for_recipe(self, recipe: Recipe) -> Self:
        """Return a copy that looks for those of its names which the recipe asks for."""
        for key, value in DETECTOR.items():
            if recipe[key] != value:
                raise InputError(
                    f"this model was taught with regions.{key} {value}, and cannot find its names "
                    f"with {recipe[key]}; leave that setting or preset out"
                )
        if not (recipe.names and recipe.prompts):
            return self
        taught = {plain_name(name): name for name in self.wanted}
        asked = zip(recipe.names, recipe.prompts, strict=True)
        wanted = {taught[p]: taught[p] if name == p else name for name, p in asked if p in taught}
        return replace(self, wanted=wanted)

    def everyday_name(self, name: str) -> str:
        """Return what a name that it looks for looks most like. Any other stays as it is."""
        alike = (self.likeness[own] for own in self.wanted if plain_name(own) == plain_name(name))
        return next(alike, [name])[0]

    def classes(self, others: Sequence[str]) -> tuple[str, ...]:
        """Return the names that its boxes are numbered by, after the detector's ``others``."""
        return self._numbered(others)[1]

    def _numbered(self, others: Sequence[str]) -> tuple[Tensor, tuple[str, ...]]:
        return numbered([self.wanted.get(name, name) for name in self.likeness], others)

    def __call__(
        self,
        boxes: Proposals,
        view: View,
        size: tuple[int, int],
        recipe: Recipe,
        classes: Sequence[str],
        others: Detections | None,
    ) -> Detections:
        """Find the taught names, and join them with any ``others``, of these ``classes``."""
        limits = recipe
        if self.everyday:  # the recipe's limits suit the namer
            least = max(LIMITS["min_score"], recipe["min_score"])
            limits = Recipe.of(**recipe.settings | LIMITS | {"min_score": least})
        wanted = torch.tensor([name in self.wanted for name in self.likeness])
        found = self.objects.detect(boxes, box_features(boxes, view, size), size, limits, wanted)
        if recipe.prompts:
            taught = set(map(plain_name, self.wanted))
            learnt = torch.tensor([prompt in taught for prompt in recipe.prompts])
            logits = boxes.logits.masked_fill(learnt, -torch.inf)
            others = PromptedDetector.select(boxes._replace(logits=logits), recipe)
        numbers, _ = self._numbered(classes)
        if others is None:
            return found._replace(label=numbers[found.label])
        names = [(recipe.prompts or classes)[label] for label in others.label.tolist()]
        alike = looks_like(list(self.likeness.values()), names)[found.label]
        return joined(found._replace(label=numbers[found.label]), others, alike)


def looks_like(likeness: Sequence[Sequence[str]], names: Sequence[str]) -> Tensor:
    """Tell for each taught name whether its examples look like each of these. People are alike."""

    def kind(name: str) -> str:
        return "person" if kind_of(name) == "people" else name

    kinds = [set(map(kind, alike)) for alike in likeness]
    table = [[kind(name) in alike for name in names] for alike in kinds]
    return torch.tensor(table, dtype=torch.bool).view(len(likeness), len(names))


def joined(taught: Detections, others: Detections, alike: Tensor) -> Detections:
    """Where a box of each kind covers one thing, keep the surer.

    A taught box need only be likely if it is ``alike``: the user's word for the other's name.
    """
    overlap = iou(taught.xyxy[:, None], others.xyxy)
    same_name = taught.label[:, None] == others.label
    rivals = overlap > torch.where(same_name, DUPLICATE_IOU, PRESETS["open"]["max_overlap"])
    to_beat = others.score.clamp(max=THRESHOLDS.min_taught_score).where(alike, others.score)
    wins = taught.score[:, None] >= to_beat
    kept = (wins | ~rivals).all(1)
    parts = taught.rows(kept), others.rows(~rivals[kept].any(0))
    found = Detections(*map(torch.cat, zip(*parts, strict=True)))
    return found.rows(found.score.argsort(descending=True, stable=True))
