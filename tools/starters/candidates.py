"""Training the box corrector, and reading the corrected boxes of a photo with their features."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.devices import CPU
from relgraph.digests import content_hash
from relgraph.geometry import grid_cells, iou, position_code, sides
from relgraph.language.names import default_names
from relgraph.regions.backbone import Backbone, View
from relgraph.regions.box_corrector import CORRECTOR_WEIGHTS, BoxCorrector
from relgraph.regions.config import OWL_VIT, SIGLIP
from relgraph.regions.naming import Candidates
from relgraph.regions.words import name_vectors
from relgraph.relations.data import GRID
from relgraph.runs.tensors import load_tensors, open_tensors, save_tensors
from relgraph.runtime import progress
from starters.optimise import optimise
from starters.photos import Photo

MIN_IOU = 0.35  # of a candidate that is to be moved onto a true box
Rows = dict[str, Tensor]


def true_boxes(photo: Photo) -> Tensor:
    if photo.boxes is not None:
        return photo.boxes
    mentions = (mention for caption in photo.captions for mention in caption.mentions)
    return torch.tensor(list({box for m in mentions for box in m.boxes})).view(-1, 4)


def corrections(photos: Sequence[Photo]) -> list[Tensor]:
    """Return candidates' boxes and embeddings, and the true boxes that they are the best for."""
    rows = []
    for photo in progress(photos, "boxes", "photo"):
        if len(true := true_boxes(photo)):
            with open_tensors(photo.file) as file:
                xyxy = file.get_tensor("xyxy") / file.get_tensor("size").tile(2)
                overlap = iou(true[:, None], xyxy)
                # Candidates come with the likeliest first, which is the one that is mostly kept.
                near = (overlap >= MIN_IOU) & (overlap == overlap.amax(0))
                found = near.any(1)
                first = near.byte().argmax(1)[found]
                rows.append((xyxy[first], file.get_tensor("embedding")[first], true[found]))
    return list(map(torch.cat, zip(*rows, strict=True)))


def train_corrector(train: Sequence[Photo], val: Sequence[Photo]) -> BoxCorrector:
    model, (xyxy, embedding, true) = BoxCorrector(), corrections(train)

    def loss(rows: Tensor) -> Tensor:
        moved = model(xyxy[rows], embedding[rows].float())
        error = (moved - true[rows]).abs() / sides(xyxy[rows]).clamp(min=0.05).tile(2)
        return error.mean() + 0.5 * (1 - iou(moved, true[rows])).mean()

    optimise(model, loss, len(xyxy), 256, 8, weight_decay=0.05)
    xyxy, embedding, true = corrections(val)
    small = sides(true).prod(-1) < 0.02
    for title, boxes in ("found", xyxy), ("corrected", model(xyxy, embedding.float()).detach()):
        overlap = iou(boxes, true)
        print(f"{title}: mean IoU {overlap.mean():.3f}; of small boxes {overlap[small].mean():.3f}")
    return model


class CandidateReader:
    """Corrects a photo's candidates and pools their features, which it keeps in the cache."""

    def __init__(self, cache: Path) -> None:
        self.folder = cache / f"pooled-{content_hash(CORRECTOR_WEIGHTS)[:12]}"
        self.corrector = BoxCorrector.load()
        self.queries = F.normalize(name_vectors(OWL_VIT, default_names().names))

    @cached_property
    def backbone(self) -> Backbone:
        """Its matrices are cast once: casting them for each photo fragments gigabytes of heap."""
        backbone = Backbone(SIGLIP, CPU)
        cast = {key: w.bfloat16() for key, w in backbone.tower.weights.items() if w.dim() == 2}
        backbone.tower = replace(backbone.tower, weights=backbone.tower.weights | cast)
        return backbone

    def view(self, photo: Photo) -> View:
        """Return what describes any boxes, given in shares of the photo."""
        with open_tensors(photo.file) as file, torch.autocast("cpu"):
            view = self.backbone.view(file.get_tensor("tokens").float(), (1, 1))
        return lambda xyxy: torch.autocast("cpu")(view)(xyxy).half()

    def rows(self, photo: Photo) -> Rows:
        """Return the cache's tensors, with ``x`` and ``scene`` in place of the tokens."""
        if not (file := self.folder / photo.file.name).exists():
            rows = {
                key: value for key, value in load_tensors(photo.file).items() if key != "tokens"
            }
            unit = rows["xyxy"] / rows["size"].tile(2)
            rows["xyxy"] = self.corrector(unit, rows["embedding"].float())
            x = self.view(photo)(
                torch.cat([rows["xyxy"], *(grid_cells(n, 1, 1) for n in (1, GRID))])
            )
            rows["x"], rows["scene"] = (part.clone() for part in x.split([len(unit), 1 + GRID**2]))
            save_tensors(file, rows)
        return {key: value.clone() for key, value in load_tensors(file).items()}

    def candidates(self, rows: Rows) -> Candidates:
        """Return a photo's or a batch's candidates, with boxes in shares of the photo."""
        embedding, xyxy = rows["embedding"].float(), rows["xyxy"]
        logits = (embedding @ self.queries.T + rows["shift"]) * rows["scale"]
        whole, pos = rows["scene"][..., :1, :].float(), position_code(xyxy, torch.ones(2))
        return Candidates(xyxy, pos, logits, embedding, rows["x"].float(), whole)
