"""What the large models saw in one photo, from which the studio suggests names and places."""

from collections.abc import Callable
from functools import cached_property
from typing import cast

import torch
from PIL import Image
from torch import Tensor

from relgraph.recipe import Recipe
from relgraph.regions.config import RegionConfig, is_prompted
from relgraph.regions.detectors import clipped
from relgraph.regions.extractor import RegionExtractor, shared_extractor
from relgraph.regions.owl import PromptedDetector, Proposals
from relgraph.regions.taught import DETECTOR, TaughtDetector, box_features

SUGGESTED = 6  # of names, of attributes, and of places
MIN_PLACE_SCORE = 0.05  # see tools/measure_find.py; low, since a person will judge the place


class Inspection:
    """Keeps what an extractor's models saw in a photo. Boxes come and go as shares of its size."""

    def __init__(self, extractor: RegionExtractor, photo: Image.Image) -> None:
        self.extractor, self.photo = extractor, photo
        self._pixels = torch.tensor(photo.size).tile(2)
        [self.view] = extractor.views([photo])
        self._siglip = extractor.siglip.views([photo])[0] if extractor.uses_siglip else self.view
        self._prompted = is_prompted(extractor.recipe["detector"])
        self._proposals = self._propose(None)[0] if self._prompted else None

    @cached_property
    def _finder(self) -> PromptedDetector:
        """The extractor's detector if it can look for a name, and else the default one."""
        extractor = self.extractor
        if not self._prompted:
            extractor = shared_extractor(RegionConfig("open").recipe(features=False))
        return cast(PromptedDetector, extractor.detector)

    @cached_property
    def _propose(self) -> Callable[[str | None], list[Proposals]]:
        return self._finder.view([self.photo])

    def names(self, box: Tensor, taught: TaughtDetector | None = None) -> list[str]:
        """Suggest a box's names, the likeliest first. Only a text-prompted detector can tell."""
        if not (found := self._proposals):
            return []
        xyxy = clipped(box[None] * self._pixels, self.photo.size)
        proposal = found.moved_to(xyxy)
        logits = proposal.logits
        if namer := self.extractor.namer:
            logits = namer(namer.candidates(proposal, self._siglip, self.photo.size))[0]
        best = logits[0].argsort(descending=True)[:SUGGESTED]
        names = [self._finder.classes[label] for label in best.tolist()]
        if taught and self._suits_taught:
            logits, _ = taught.objects(found, self._taught_features)
            best = logits[found.near(xyxy)[0]].amax(0).argsort(descending=True)[: SUGGESTED // 2]
            names = [list(taught.likeness)[label] for label in best.tolist()] + names
        return list(dict.fromkeys(names))[:SUGGESTED]

    @property
    def _suits_taught(self) -> bool:
        """Whether the extractor's detector is the one that taught names are learnt on."""
        return DETECTOR.items() <= self.extractor.recipe.settings.items()

    @cached_property
    def _taught_features(self) -> Tensor:
        [view] = self.extractor.siglip.views([self.photo])
        return box_features(cast(Proposals, self._proposals), view, self.photo.size)

    def attributes(self, box: Tensor, name: str) -> list[str]:
        if not (model := self.extractor.attribute_model):
            return []
        return model.likely(self.photo, box * self._pixels, self._siglip, name)[:SUGGESTED]

    def find(
        self, name: str, min_score: float = MIN_PLACE_SCORE, taught: TaughtDetector | None = None
    ) -> list[tuple[Tensor, float]]:
        """Find the places where a name may be, with their scores, the likeliest first."""
        faint = {"names": [name], "prompts": None, "min_score": min_score, "max_boxes": SUGGESTED}
        recipe = Recipe.of(**self._finder.recipe.settings | faint)
        wanted = [known.lower() == name.lower() for known in taught.likeness] if taught else []
        if taught and self._proposals and any(wanted) and self._suits_taught:
            seen = self._proposals, self._taught_features, self.photo.size
            found = taught.objects.detect(*seen, recipe, torch.tensor(wanted))
        else:
            found = self._finder.select(self._propose(name)[0], recipe)
        return list(zip(found.xyxy / self._pixels, found.score.tolist(), strict=True))
