"""The loss of each word, from a decoder's hidden states."""

import torch
import torch.nn.functional as F
from torch import Tensor

from captioning.data.batch import Captions
from captioning.data.vocabulary import END, UNK
from captioning.nn.decoder import Decoder


def word_losses(
    decoder: Decoder, hidden: Tensor, targets: Tensor, smoothing: float = 0.0
) -> Tensor:
    logits = decoder.logits(hidden).float()
    return F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)


def policy_losses(
    decoder: Decoder, hidden: Tensor, sampled: Captions, temperature: float
) -> Tensor:
    """Minus the log of the probability with which each word was drawn, among those allowed."""
    logits, first = decoder.logits(hidden).float(), sampled.sequences.position == 0
    with torch.no_grad():  # what is ruled out gets no gradient anyway, so autograd need not know
        logits[:, :END] = logits[:, UNK] = -torch.inf
        logits[:, END].masked_fill_(first, -torch.inf)
    scaled = logits if temperature == 1 else logits / temperature
    return F.cross_entropy(scaled, sampled.targets, reduction="none")
