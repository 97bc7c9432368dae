"""AoANet's decoder (Huang et al., 2019).

Attention on attention gates what a query found: ``GLU(W [found; query])``.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captioning.config.model import DECODERS
from captioning.nn.decoders.recurrent import Look, LSTMCell, RecurrentDecoder
from captioning.nn.layers.attention import MakeAttention
from captioning.nn.layers.fast import Linear


@DECODERS.register("aoa")
class AoADecoder(RecurrentDecoder):
    """An LSTM reads the word, and the mean region plus the last output; the gate gives the next."""

    def __init__(
        self, words: int, width: int, hidden: int, make_attention: MakeAttention, dropout: float
    ) -> None:
        super().__init__(
            words, hidden, [width, hidden, hidden], make_attention(hidden, None), dropout
        )
        self.from_word = Linear(hidden, LSTMCell.gates * hidden, bias=False)
        self.cell = LSTMCell(width, hidden)
        self.query_norm = nn.LayerNorm(hidden)
        self.gate = Linear(width + hidden, 2 * width)

    def _inputs(self, words: Tensor, scene: Tensor) -> Sequence[Tensor]:
        return words, scene

    def _advance(self, inputs: Sequence[Tensor], carry: list[Tensor], look: Look) -> list[Tensor]:
        word, scene = inputs
        h, c = self.cell([scene + self.dropout(carry[0])], carry[1:], word)
        return [F.glu(self.gate(torch.cat([look(self.query_norm(h)), h], dim=-1))), h, c]
