"""Up-Down's decoder, and VisRelNet's LSTM and GRU decoders, which extend it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from captioning.config.model import DECODERS
from captioning.nn.decoders.recurrent import GRUCell, Look, LSTMCell, RecurrentDecoder
from captioning.nn.layers.attention import MakeAttention
from captioning.nn.layers.fast import Linear, tanh
from captioning.nn.layers.memory import Memory


@DECODERS.register("lstm")
class TwoCellDecoder(RecurrentDecoder):
    r"""An attention cell and a language cell (Anderson et al., 2018).

    .. math::
        h^1_t = \mathrm{cell}_1([e_t; \bar v; h^2_{t-1}]), \quad
        \hat v_t = \mathrm{attention}(h^1_t), \quad h^2_t = \mathrm{cell}_2([\hat v_t; h^1_t])

    VisRelNet's eq. 17-24 are circular as written, since :math:`h_t` both picks :math:`\hat v_t` and
    follows from it. We read them as these two cells. With ``fuse``, eq. 23's
    :math:`s_t = \tanh(W_s [e_t; \hat v_t])` joins the second cell's input.
    """

    def __init__(
        self,
        words: int,
        width: int,
        hidden: int,
        attention: int,
        make_attention: MakeAttention,
        dropout: float,
        cell: type[LSTMCell | GRUCell] = LSTMCell,
        fuse: bool = True,
    ) -> None:
        carry = [hidden] * 2 * cell.states
        super().__init__(words, hidden, carry, make_attention(hidden, attention), dropout)
        self.fuse = fuse
        self.from_word = Linear(hidden, cell.gates * hidden, bias=False)
        self.from_scene = Linear(width, cell.gates * hidden, bias=False)
        self.attention_cell = cell(hidden, hidden)
        self.language_cell = cell(width + hidden + fuse * width, hidden)
        if fuse:  # W_s, in two parts
            self.fuse_word = Linear(hidden, width)
            self.fuse_found = Linear(width, width, bias=False)

    def _scene(self, memory: Memory) -> Tensor:
        return self.from_scene(memory.mean())

    def _read_words(self, words: Tensor) -> Tensor:
        given = self.from_word(words)
        return torch.cat([given, self.fuse_word(words)], dim=-1) if self.fuse else given

    def _inputs(self, words: Tensor, scene: Tensor) -> Sequence[Tensor]:
        if not self.fuse:
            return (words + scene,)
        given, fused = words.tensor_split([scene.size(-1)], dim=-1)
        return given + scene, fused

    def _advance(self, inputs: Sequence[Tensor], carry: list[Tensor], look: Look) -> list[Tensor]:
        second, first = carry[: len(carry) // 2], carry[len(carry) // 2 :]
        first = self.attention_cell(second[:1], first, inputs[0])
        parts = [look(first[0]), first[0]]
        if self.fuse:
            parts.append(tanh(inputs[1] + self.fuse_found(parts[0])))
        return self.language_cell(parts, second) + first


DECODERS.register("gru")(partial(TwoCellDecoder, cell=GRUCell))
DECODERS.register("updown")(partial(TwoCellDecoder, fuse=False))
