"""Teacher-forced cross-entropy."""

import torch.nn.functional as F
from torch import nn

from captioning.data.batch import CaptionBatch
from captioning.nn.visrelnet import CaptionModel
from relgraph.training.loop import Term


class CrossEntropy(nn.Module):
    """Eq. 26 with label smoothing, as a mean over tokens. Each image is encoded once."""

    def __init__(self, model: CaptionModel, label_smoothing: float) -> None:
        super().__init__()
        self.model, self.label_smoothing = model, label_smoothing

    def forward(self, batch: CaptionBatch) -> dict[str, Term]:
        decoder = self.model.decoder
        logits = decoder.logits(
            decoder(batch.inputs, batch.packing, self.model.encoder(batch.scenes))
        )
        total = F.cross_entropy(
            logits, batch.targets, reduction="sum", label_smoothing=self.label_smoothing
        )
        return {"xe": Term(total, len(batch.targets))}
