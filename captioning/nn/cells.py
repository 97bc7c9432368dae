"""Recurrent cells that take part of their input already projected."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from captioning.nn.kernels import tanh
from captioning.nn.linear import Linear


class LSTMCell(nn.Module):
    """An LSTM cell whose state is ``[h, c]``. ``given`` is added to its gates' inputs."""

    gates, states = 4, 2

    def __init__(self, in_channels: int, hidden: int) -> None:
        super().__init__()
        self.project = Linear(in_channels + hidden, self.gates * hidden)

    def forward(
        self, x: Tensor, state: Sequence[Tensor], given: Tensor | None = None
    ) -> list[Tensor]:
        h, c = state
        gates = self.project(torch.cat([x, h], dim=-1))
        gates = gates if given is None else gates + given
        switches, candidate = gates.tensor_split([3 * h.size(-1)], dim=-1)
        write, keep, show = switches.sigmoid().chunk(3, -1)
        c = torch.addcmul(keep * c, write, self._candidate(candidate))
        return [show * tanh(c), c]

    def _candidate(self, logits: Tensor) -> Tensor:
        return tanh(logits)


class MaxoutLSTMCell(LSTMCell):
    """Writes the larger of two linear candidates to its memory."""

    gates = 5

    def _candidate(self, logits: Tensor) -> Tensor:
        return torch.maximum(*logits.chunk(2, -1))


class GRUCell(nn.Module):
    """A GRU cell whose state is ``[h]``. ``given`` is added to its projected input."""

    gates, states = 3, 1

    def __init__(self, in_channels: int, hidden: int) -> None:
        super().__init__()
        self.from_input = Linear(in_channels, self.gates * hidden)
        self.from_state = Linear(hidden, self.gates * hidden)

    def forward(
        self, x: Tensor, state: Sequence[Tensor], given: Tensor | None = None
    ) -> list[Tensor]:
        [h] = state
        new = self.from_input(x) if given is None else self.from_input(x) + given
        new_switches, new = new.tensor_split([2 * h.size(-1)], dim=-1)
        old_switches, old = self.from_state(h).tensor_split([2 * h.size(-1)], dim=-1)
        reset, keep = (new_switches + old_switches).sigmoid().chunk(2, -1)
        candidate = tanh(torch.addcmul(new, reset, old))
        return [candidate + keep * (h - candidate)]
