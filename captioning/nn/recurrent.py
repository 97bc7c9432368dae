"""The recurrence that the LSTM, GRU, Up-Down, Att2all and AoA decoders share."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from captioning.nn.decoder import Decoder
from captioning.nn.kernels import Dropout
from captioning.nn.linear import Linear, shared_weight_gradients
from captioning.nn.memory import Memory, Trace
from captioning.nn.packing import Packing, Sequences
from captioning.nn.region_attention import Projected, RegionAttention

Look = Callable[[Tensor], Tensor]  # queries to what they find in the regions


@dataclass
class RecurrentState:
    regions: Projected  # one copy for all of an image's beams
    scene: Tensor  # [images, d]
    carry: list[Tensor]  # each [images * beams, size]; the output comes first

    def select(self, rows: Tensor) -> "RecurrentState":
        return replace(self, carry=[part.index_select(0, rows) for part in self.carry])

    def corrected(self, correction: Tensor) -> "RecurrentState":
        """Add DUPLEX's feedback to the output that the next step starts from."""
        return replace(self, carry=[self.carry[0] + correction, *self.carry[1:]])


class RecurrentDecoder(Decoder):
    """Runs a subclass's ``_advance`` over the captions that have not ended yet.

    What depends only on the word or the image is computed outside the loop, for all steps at once.
    """

    word_tables = ("embedding.weight", "output.weight", "output.bias")

    def __init__(
        self,
        vocabulary_size: int,
        hidden: int,
        carry_sizes: Sequence[int],
        attention: RegionAttention,
        dropout: float,
    ) -> None:
        super().__init__()
        self.width, self.carry_sizes = carry_sizes[0], carry_sizes
        self.embedding = nn.Embedding(vocabulary_size, hidden)
        self.attention = attention
        self.output = Linear(self.width, vocabulary_size)
        self.dropout = Dropout(dropout)

    def _scene(self, memory: Memory) -> Tensor:
        """What is the same at every step: ``[images, d]``."""
        return memory.mean()

    @abstractmethod
    def _inputs(self, words: Tensor, scene: Tensor) -> Sequence[Tensor]:
        """Embedded words, and their images' ``_scene``, to all that ``_advance`` needs of them."""

    @abstractmethod
    def _advance(self, inputs: Sequence[Tensor], carry: list[Tensor], look: Look) -> list[Tensor]:
        """Take one step."""

    def forward(
        self, tokens: Tensor, sequences: Sequences, memory: Memory, trace: Trace | None = None
    ) -> Tensor:
        state, order, grid = self.start(memory), sequences.by_step, sequences.packing.shape[:2]
        caption = sequences.caption[order]
        words = self.dropout(self.embedding(tokens[order]))
        inputs = self._inputs(words, state.scene.index_select(0, caption // grid[1]))
        steps = zip(*(part.split(sequences.alive) for part in (caption, *inputs)), strict=True)
        carry = [part.new_zeros(sequences.alive[0], part.size(1)) for part in state.carry]
        outputs = []
        with shared_weight_gradients():
            for places, *rows in steps:
                look = self._look(Packing(grid, places), state, trace)
                carry = self._advance(rows, [part[: len(places)] for part in carry], look)
                outputs.append(carry[0])
        return self.dropout(torch.cat(outputs).index_select(0, order.argsort()))

    def start(self, memory: Memory) -> RecurrentState:
        scene = self._scene(memory)
        carry = [scene.new_zeros(len(scene), size) for size in self.carry_sizes]
        return RecurrentState(self.attention._project(memory), scene, carry)

    def step(
        self, tokens: Tensor, state: RecurrentState, trace: Trace | None = None
    ) -> tuple[Tensor, RecurrentState]:
        words = self.dropout(self.embedding(tokens.flatten()))
        inputs = self._inputs(words, state.scene.repeat_interleave(tokens.size(1), dim=0))
        carry = self._advance(inputs, state.carry, self._look(Packing(tokens.shape), state, trace))
        return self.dropout(carry[0]).unflatten(0, tokens.shape), replace(state, carry=carry)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.output(hidden)

    def _look(self, packing: Packing, state: RecurrentState, trace: Trace | None) -> Look:
        return partial(self.attention._read, packing=packing, projected=state.regions, trace=trace)
