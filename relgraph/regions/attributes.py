"""The small model that gives a box its attributes. ``tools/train_objects.py`` trains it."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from relgraph.language.names import ATTRIBUTE_GROUPS as GROUPS
from relgraph.language.names import ATTRIBUTES, default_names
from relgraph.regions.backbone import View
from relgraph.regions.config import OWL_VIT
from relgraph.regions.detectors import clipped
from relgraph.regions.words import STARTER, name_vectors
from relgraph.runs.tensors import load_tensors

ATTRIBUTE_WEIGHTS = STARTER / "attributes.safetensors"
# Anything is larger or older than something, and most people stand. So these need a fair chance
# that a caption says them.
MIN_MENTION_CHANCE = {"size": 0.4, "age": 0.4, "action": 0.3}
LEVELS = 4  # of red, green and blue in a box's histogram
CHANNELS = 768


class AttributeModel(nn.Module):
    """Picks at most one word of each group, from a box's SigLIP features, pixels and name.

    ``said`` [names, attributes] holds how often captions say each word of each default name.
    A word that is never said of a name is never given to it, so no dog is wooden and no person has
    a colour.
    """

    def __init__(self) -> None:
        super().__init__()
        group = [number for number, words in enumerate(GROUPS.values()) for _ in words.split()]
        self.group = nn.Buffer(torch.tensor(group), persistent=False)
        self.said = nn.Buffer(torch.zeros(len(default_names().names), len(ATTRIBUTES)))
        self.mean = nn.Buffer(torch.zeros(CHANNELS))
        self.words = nn.Buffer(torch.zeros(len(ATTRIBUTES), CHANNELS))
        self.sure = nn.Buffer(torch.ones(len(GROUPS)))  # the lowest probability for each group
        self.trust = nn.Parameter(torch.full((3, len(GROUPS)), 0.5))
        self.looks = nn.Sequential(nn.Dropout(0.3), nn.Linear(CHANNELS, len(ATTRIBUTES)))
        self.remark = nn.Sequential(nn.Dropout(0.3), nn.Linear(CHANNELS, len(GROUPS)))
        self.pixels = nn.Sequential(
            nn.Linear(2 * LEVELS**3, 64), nn.GELU(), nn.Linear(64, len(ATTRIBUTES))
        )

    @classmethod
    def load(cls) -> Self:
        model = cls()
        model.load_state_dict(load_tensors(ATTRIBUTE_WEIGHTS))
        return model.eval().requires_grad_(False)

    def forward(self, x: Tensor, histogram: Tensor, name: Tensor) -> tuple[Tensor, ...]:
        """Return each word's log-probability within its group, from looks alone and with the name,
        and each group's log odds of being remarked on."""
        x = F.normalize(F.normalize(x) - self.mean)
        text, prior = self.trust[:2, self.group]
        seen = text * (20 * x @ self.words.T) + self.looks(4 * x) + self.pixels(histogram.sqrt())
        named = seen + prior * (self.said[name] + 1e-3).log()
        sizes = self.group.bincount().tolist()
        seen, named = (
            torch.cat([part.log_softmax(-1) for part in logits.split(sizes, -1)], -1)
            for logits in (seen, named)
        )
        usual = (self.said[name] @ F.one_hot(self.group).float() + 1e-3).log()
        return seen, named, self.remark(4 * x) + 2 * self.trust[2] * (usual + 1)

    def describe(
        self, photo: Image.Image, xyxy: Tensor, x: Tensor, names: Sequence[str]
    ) -> list[list[str]]:
        """Return the words of which the model is sure, and for which the looks alone speak too."""
        if not names:
            return []
        name = _nearest(names)
        seen, named, remarked = self(x.float(), histograms(photo, xyxy), name)
        keep = (named.exp() > self.sure[self.group]) & (seen.exp() > 0.5) & (self.said[name] > 0)
        least = torch.tensor([MIN_MENTION_CHANCE.get(group, 0.0) for group in GROUPS])
        keep &= (remarked.sigmoid() >= least)[:, self.group]
        return [
            [word for word, kept in zip(ATTRIBUTES, row, strict=True) if kept and word not in said]
            for row, said in zip(keep.tolist(), map(str.split, names), strict=True)
        ]

    def likely(self, photo: Image.Image, box: Tensor, view: View, name: str) -> list[str]:
        """Return the words that may be said of one box, the likeliest first."""
        number = _nearest([name])
        _, named, remarked = self(view(box[None]), histograms(photo, box[None]), number)
        fitting = self.said[number] > 0
        fitting |= ~fitting.any() & (self.group == list(GROUPS).index("colour"))  # for a rare name
        chance = (named.exp() * remarked.sigmoid()[:, self.group] * fitting)[0]
        return [ATTRIBUTES[n] for n in chance.argsort(descending=True).tolist() if chance[n] > 0]


def _nearest(names: Sequence[str]) -> Tensor:
    """Return each name's index among the default names, or that of the most similar one."""
    listed = default_names()
    numbers = {name: listed.numbers.get(name.lower()) for name in names}
    if others := [name for name, number in numbers.items() if number is None]:
        similar = name_vectors(OWL_VIT, others) @ name_vectors(OWL_VIT, listed.names).T
        numbers |= zip(others, similar.argmax(-1).tolist(), strict=True)
    return torch.tensor([numbers[name] for name in names], dtype=torch.long)


def histograms(photo: Image.Image, xyxy: Tensor) -> Tensor:
    """Return the shares of colours in each box, and in its middle: ``[k, 2 * LEVELS**3]``."""
    rows = np.zeros((len(xyxy), 2, LEVELS**3), np.float32)
    for row, box in zip(rows, clipped(xyxy, photo.size).tolist(), strict=True):
        pixels = np.asarray(photo.resize((16, 16), Image.Resampling.NEAREST, box=tuple(box)))
        colour = (pixels // (256 // LEVELS)) @ LEVELS ** np.arange(3)
        for shares, part in zip(row, (colour, colour[4:12, 4:12]), strict=True):
            shares += np.bincount(part.ravel(), minlength=LEVELS**3) / part.size
    return torch.from_numpy(rows).flatten(1)
