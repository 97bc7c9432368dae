"""The loss of each word, from a decoder's hidden states."""

import torch
import torch.nn.functional as F
from torch import Tensor

from captioning.data.vocabulary import END, UNK
from captioning.nn.decoder import Decoder


def word_losses(
    decoder: Decoder,
    hidden: Tensor,
    targets: Tensor,
    smoothing: float = 0.0,
    may_end: Tensor | None = None,
) -> Tensor:
    """Each row's cross-entropy. Given ``may_end`` [rows], only what a search allows competes."""
    logits = decoder.logits(hidden).float()
    if may_end is not None:
        logits[:, :END] = logits[:, UNK] = -torch.inf
        logits[:, END].masked_fill_(~may_end, -torch.inf)
    return F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
