"""Copying a word of the graph, after See, Liu and Manning (2017), but in one softmax."""

import torch
from torch import Tensor, nn

from captioning.data.packing import Packing
from captioning.data.vocabulary import PAD, SLOTS, SPECIAL
from captioning.nn.layers.fast import Linear
from captioning.nn.layers.memory import Pointable

KEY_CHANNELS = 128
RULED_OUT, HIGHEST = -50.0, 50.0  # finite, for label smoothing and for exp


class Pointer(nn.Module):
    r"""Adds to a word's odds those of pointing at each place where the graph has it.

    .. math::
        l'_w = \log\Big(e^{l_w} + \sum_{j: w_j = w} e^{q^\top k_j / \sqrt{d} + b}\Big)

    So a rare word is copied as readily as a common one. A slot can only be copied.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = Linear(width, KEY_CHANNELS + 1)

    def forward(self, logits: Tensor, hidden: Tensor, words: Pointable, packing: Packing) -> Tensor:
        """Packed ``logits`` and ``hidden`` states to new logits. The old ones are overwritten."""
        query, bias = self.query(hidden).split([KEY_CHANNELS, 1], dim=-1)
        scores = packing.pack(packing.pad(query).flatten(1, -2) @ words.keys.mT).float()
        image = packing.owners(hidden.device)
        tokens, logits = words.tokens[image], logits.float()
        odds = (scores / KEY_CHANNELS**0.5 + bias).clamp(max=HIGHEST).exp() * (tokens != PAD)
        odds = torch.zeros_like(odds).scatter_add(1, words.leaders[image], odds)
        logits[:, len(SPECIAL) : len(SPECIAL) + len(SLOTS)] = RULED_OUT
        own = logits.gather(1, tokens)
        gains = (torch.logaddexp(own, odds.clamp(min=1e-30).log()) - own) * (odds > 0)
        return logits.scatter_add(1, tokens, gains)
