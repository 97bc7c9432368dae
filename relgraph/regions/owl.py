"""Text-prompted detectors, which find boxes for any names: OWL-ViT and OWLv2."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from relgraph.errors import InputError
from relgraph.geometry import MAX_BOXES, iou
from relgraph.language.names import ACTORS, default_names
from relgraph.recipe import OWL_VIT, Recipe
from relgraph.regions.backbone import load_tower
from relgraph.regions.box_corrector import BoxCorrector
from relgraph.regions.detectors import (
    Detections,
    clipped,
    input_size,
    require_finite,
    same_object,
    suppress_duplicates,
)
from relgraph.regions.words import PROMPT, name_vectors
from relgraph.runs.hub import cached_revision

log = logging.getLogger(__name__)

NEAR_SHARE = 0.8  # of the best IoU with a box, from which a proposal may stand for it


class Proposals(NamedTuple):
    """A box for each of the detector's patches."""

    xyxy: Tensor
    logits: Tensor
    """``[boxes, names]``."""
    embedding: Tensor
    """What each box holds, as a unit vector among the names' vectors."""
    shift: Tensor
    scale: Tensor
    """Any name's logit is ``(embedding @ its unit vector + shift) * scale``."""

    def rows(self, index: Tensor) -> "Proposals":
        return Proposals(*(part[index] for part in self))

    def near(self, xyxy: Tensor) -> Tensor:
        """Tell which of these overlap each given box nearly as well as any: ``[given, boxes]``."""
        overlap = iou(xyxy[:, None], self.xyxy)
        return overlap >= NEAR_SHARE * overlap.amax(-1, keepdim=True)

    def moved_to(self, xyxy: Tensor) -> "Proposals":
        """Return the given boxes, each with what the surest proposal near it holds."""
        rows = self.logits.amax(-1).masked_fill(~self.near(xyxy), -torch.inf).argmax(-1)
        return self.rows(rows)._replace(xyxy=xyxy)

    def logits_for(self, queries: Tensor) -> Tensor:
        """Return each box's logit for each of these unit vectors."""
        return (self.embedding @ queries.T + self.shift) * self.scale


class PromptedDetector:
    """A frozen detector that looks for the recipe's names, or else for the default list.

    Only its vision transformer runs in ``dtype``. The heads stay in fp32, since bf16 has 256 steps
    across a photo.
    """

    def __init__(self, recipe: Recipe, device: torch.device, dtype: torch.dtype) -> None:
        self.recipe, self.device = recipe, device
        revision = recipe.revisions.get(name := recipe["detector"])
        self.tower = load_tower(name, device, dtype, revision, detects=True)
        self.revision = revision or cached_revision(name)
        if recipe.prompts:
            from relgraph.regions.pretrained import load_tokenizer, model_config  # slow to import

            text = model_config(name, self.revision).text_config
            tokenizer = load_tokenizer(name, self.revision)
            check_names(recipe.prompts, tokenizer, text.max_position_embeddings)
        self.classes = tuple(recipe.names or default_names().names)

    @cached_property
    def corrector(self) -> BoxCorrector | None:
        """What corrects the boxes of the one detector that it was trained for."""
        return BoxCorrector.load() if self.recipe.detector == OWL_VIT else None

    @cached_property
    def queries(self) -> Tensor:
        prompts = self.recipe.prompts or self.classes
        return name_vectors(self.recipe["detector"], prompts, self.revision).to(self.device)

    def __call__(self, photos: Sequence[Image.Image]) -> list[Detections]:
        return [self.select(boxes, self.recipe) for boxes in self.propose(photos)]

    @staticmethod
    def select(boxes: Proposals, recipe: Recipe) -> Detections:
        """Keep the best boxes. They were proposed for the recipe's names."""
        logit, label = boxes.logits.max(-1)
        best = logit.argsort(descending=True)[:MAX_BOXES]
        found = Detections(boxes.xyxy[best], label[best], logit[best].sigmoid())
        listed = default_names()
        actors = {n for n, place in listed.numbers.items() if listed.kinds[place] in ACTORS}
        animate = torch.tensor([name in actors for name in recipe.prompts or listed.names])
        same_name = found.label[:, None] == found.label
        duplicates = same_name & same_object(found, animate[found.label])
        return suppress_duplicates(found, recipe, duplicates)

    def propose(self, photos: Sequence[Image.Image]) -> list[Proposals]:
        if len(photos) > 1 and not self.recipe["square"]:
            return [self.propose([photo])[0] for photo in photos]
        return self.view(photos)(None)

    def view(self, photos: Sequence[Image.Image]) -> Callable[[str | None], list[Proposals]]:
        """Run the transformer, and return what proposes boxes for a name, or for the usual ones."""
        canvases = list(map(self._canvas, photos))
        maps = self._feature_maps(canvases)
        embedding, shift, scale = (
            self.tower.linear(f"class_head.{layer}", maps.flatten(1, 2))
            for layer in ("dense0", "logit_shift", "logit_scale")
        )
        embedding, units = F.normalize(embedding, dim=-1), self._boxes(maps)
        require_finite(self.recipe["detector"], units)
        if self.corrector:
            units = self.corrector(units.clamp(0, 1), embedding.cpu(), self.recipe["size"])
        boxes = [
            clipped(unit * torch.tensor(canvas.size).tile(2), photo.size)
            for unit, canvas, photo in zip(units, canvases, photos, strict=True)
        ]
        return partial(self._proposals, boxes, embedding, shift, F.elu(scale) + 1)

    def _boxes(self, maps: Tensor) -> Tensor:
        """Return each patch's box, from 0 to 1. The head starts from the patch's far corner."""
        rows, columns = maps.shape[1:3]
        cell = 1 / torch.tensor([rows, columns])
        corner = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).add(1) * cell
        start = torch.cat([corner.flip(1), cell.flip(0).expand_as(corner)], 1).to(maps.device)
        x = maps.flatten(1, 2)
        for layer in ("box_head.dense0", "box_head.dense1"):
            x = F.gelu(self.tower.linear(layer, x))
        bias = (start + 1e-4).log() - (1e-4 - start).log1p()
        centre, extent = (self.tower.linear("box_head.dense2", x) + bias).sigmoid().chunk(2, -1)
        return torch.cat([centre - extent / 2, centre + extent / 2], -1).cpu()

    def _proposals(
        self, boxes: list[Tensor], embedding: Tensor, shift: Tensor, scale: Tensor, name: str | None
    ) -> list[Proposals]:
        """Score each patch's box for a name, or for the usual ones."""
        model = self.recipe["detector"]
        queries = name_vectors(model, [name], self.revision).to(shift) if name else self.queries
        logits = (embedding @ F.normalize(queries).T + shift) * scale
        require_finite(model, logits)
        return list(map(Proposals, boxes, logits.cpu(), embedding.cpu(), shift.cpu(), scale.cpu()))

    def _canvas(self, photo: Image.Image) -> Image.Image:
        """Pad a photo to a square for OWLv2, which was trained so. OWL-ViT's were squashed."""
        padded = self.recipe["square"] and self.tower.config.padded
        return photo.crop((0, 0, max(photo.size), max(photo.size))) if padded else photo

    def _feature_maps(self, photos: Sequence[Image.Image]) -> Tensor:
        """Return the patches' features, ``[photos, rows, columns, channels]``."""
        patch = self.tower.config.patch
        columns, rows = (max(round(side / patch), 1) for side in input_size(photos[0], self.recipe))
        size = columns * patch, rows * patch
        tokens = self.tower([photo.resize(size, Image.Resampling.BICUBIC) for photo in photos])
        maps = self.tower.norm("layer_norm", tokens[:, 1:] * tokens[:, :1])
        return maps.unflatten(1, (rows, columns))


def check_names(names: Sequence[str], tokenizer: Any, length: int) -> None:
    """Refuse names that the text encoder cannot tell apart, and say which it reads only in part.

    It reads ``length`` tokens, prompt included. A Chinese character takes up to three.
    """
    prompts = [PROMPT.format(name) for name in names]
    whole = tokenizer(prompts, verbose=False)["input_ids"]
    read = tokenizer(prompts, truncation=True, max_length=length)["input_ids"]
    seen: dict[tuple[int, ...], str] = {}
    cut: dict[str, str] = {}
    for name, tokens, kept in zip(names, whole, read, strict=True):
        if len(kept) < len(tokens):
            text = tokenizer.decode(kept, skip_special_tokens=True)
            cut[name] = text.removeprefix(PROMPT.format("")).rstrip("\ufffd ")
        if (first := seen.setdefault(tuple(kept), name)) != name:
            cause = "are the same tokens for the detector"
            if part := cut.get(name):
                cause = f"are too long: the detector reads {length} tokens, which end at {part!r}"
            raise InputError(
                f"the names {first!r} and {name!r} {cause}, so they become one and the first "
                "would take every box. Use shorter names, or English ones, that differ early"
            )
    if cut:
        shown = ", ".join(f"{name!r} as {part!r}" for name, part in list(cut.items())[:5])
        message = "%d names are too long for the detector's %d tokens, so it reads %s; shorten them"
        log.warning(message, len(cut), length, shown)
