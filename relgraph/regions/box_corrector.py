"""The small model that corrects OWL-ViT's boxes. ``tools/train_objects.py`` trains it."""

from typing import Self

import torch
from torch import Tensor, nn

from relgraph.geometry import sides
from relgraph.regions.words import STARTER
from relgraph.runs.tensors import load_tensors

CORRECTOR_WEIGHTS = STARTER / "boxes.safetensors"
NATIVE_SIZE, LEARNT_SIZE = 768, 512  # OWL-ViT's own, and the one whose errors were learnt


class BoxCorrector(nn.Module):
    """Moves each side of a box, by where the box is and what it holds.

    OWL-ViT places a box from its patch's far corner. At a smaller size than it was trained at, the
    patches are larger, so its boxes reach too far right and down.
    """

    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.content = nn.Linear(512, width, bias=False)
        self.place = nn.Linear(8, width)
        self.shift = nn.Sequential(
            nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 4)
        )

    @classmethod
    def load(cls) -> Self:
        model = cls()
        model.load_state_dict(load_tensors(CORRECTOR_WEIGHTS))
        return model.eval().requires_grad_(False)

    def forward(self, xyxy: Tensor, embedding: Tensor, size: int = LEARNT_SIZE) -> Tensor:
        """Correct boxes, in shares of the photo, that the detector found at this ``size``."""
        extent = sides(xyxy).clamp(min=0.01)
        place = torch.cat([4 * xyxy - 2, extent.log() + 1.5, 4 * extent - 2], -1)
        shift = self.shift(self.content(4 * embedding) + self.place(place))
        shift = 0.1 * shift * extent.sqrt().tile(2)
        share = (1 / size - 1 / NATIVE_SIZE) / (1 / LEARNT_SIZE - 1 / NATIVE_SIZE)
        moved = (xyxy + min(max(share, 0), 2) * shift).clamp(0, 1)
        return moved.where((sides(moved) > 0).all(-1, keepdim=True), xyxy)
