"""The heads of Region BERT's self-supervised tasks."""

import torch
from torch import Tensor, nn

from captioning.nn.linear import Linear
from captioning.nn.packing import Packing


class RegionPredictor(nn.Module):
    """Eq. 15's predictor: a blend of the features that are shown, plus a correction.

    Region BERT's outputs choose the blend and give the correction. They are narrower than a
    feature, so an MLP on them alone does worse than the plain mean of the image's other regions.
    """

    def __init__(self, width: int, channels: int) -> None:
        super().__init__()
        self.query_key = Linear(width, 2 * width)
        self.correction = _mlp(width, width, channels)

    def forward(self, m: Tensor, shown: Tensor, packing: Packing) -> Tensor:
        """Packed outputs ``m``, and the features that were ``shown``, to predicted features."""
        query, key = packing.pad(self.query_key(m)).chunk(2, -1)
        logits = query @ key.mT / m.size(-1) ** 0.5
        if packing.mask is not None:
            logits = logits.masked_fill(~packing.mask[:, None], -torch.inf)
        return packing.pack(logits.softmax(-1) @ packing.pad(shown)) + self.correction(m)


def task_head(task: str, width: int, channels: int) -> nn.Module:
    if task == "mrm":
        return RegionPredictor(width, channels)
    if task == "ric":
        return Linear(width, channels, bias=False)  # W_q
    return _mlp(width, width, 1) if task == "mim" else _mlp(2 * width, width, 4)


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(Linear(inputs, hidden), nn.GELU(), Linear(hidden, outputs))
