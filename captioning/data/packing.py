"""Moving between packed rows and a padded grid."""

from dataclasses import dataclass

import torch
from torch import Tensor

from relgraph.runtime import Movable


@dataclass
class Packing(Movable):
    """Where the rows of sequences of unequal length lie in a padded grid.

    Layers work on packed rows and pad them only to attend, so padding costs next to nothing.
    """

    shape: tuple[int, ...]  # of the grid
    index: Tensor | None = None  # [rows]; their places in the flattened grid, unless they fill it
    mask: Tensor | None = None  # the grid, True at real rows

    @staticmethod
    def from_mask(mask: Tensor) -> "Packing":
        index = mask.flatten().nonzero()[:, 0]
        shape = tuple(mask.shape)
        return Packing(shape) if len(index) == mask.numel() else Packing(shape, index, mask)

    @staticmethod
    def of_lengths(lengths: Tensor) -> "Packing":
        return Packing.from_mask(length_mask(lengths))

    def pad(self, rows: Tensor) -> Tensor:
        """``[rows, d]`` to ``[*shape, d]``, with zeros for padding."""
        if self.index is not None:
            grid = rows.new_zeros(torch.Size(self.shape).numel(), rows.size(-1))
            rows = grid.index_copy_(0, self.index, rows)
        return rows.unflatten(0, self.shape)

    def pack(self, grid: Tensor) -> Tensor:
        """The inverse of :meth:`pad`; only the grid's number of places has to match."""
        rows = grid.flatten(0, -2)
        return rows if self.index is None else rows.index_select(0, self.index)

    def owners(self, device: torch.device) -> Tensor:
        """Each row's place along the grid's first axis: its image."""
        size = torch.Size(self.shape).numel()
        places = torch.arange(size, device=device) if self.index is None else self.index
        return places // (size // self.shape[0])

    def _repeated(self, times: int) -> "Packing":
        """For that many copies of the rows, one after another."""
        shape = (times * self.shape[0], *self.shape[1:])
        if self.index is None or self.mask is None:
            return Packing(shape)
        index = torch.cat([self.index + copy * self.mask.numel() for copy in range(times)])
        return Packing(shape, index, torch.cat([self.mask] * times))


@dataclass
class Sequences(Movable):
    """Captions packed one after another, from a grid of ``[images, captions, steps]``."""

    packing: Packing
    caption: Tensor  # [rows]; each row's place in the flattened [images, captions]
    position: Tensor  # [rows]; its step
    by_step: Tensor  # [rows]; the rows step by step, and within a step the longest caption first
    alive: tuple[int, ...]  # the number of rows in each step
    by_image: Packing | None = None  # to [images, most tokens], an image's captions in one row

    @classmethod
    def from_lengths(cls, lengths: Tensor) -> "Sequences":
        mask = length_mask(lengths)
        caption, position = mask.flatten(0, 1).nonzero().unbind(-1)
        rank = lengths.flatten().argsort(descending=True, stable=True).argsort()
        by_step = (position * len(rank) + rank[caption]).argsort()
        alive = tuple(position.bincount().tolist())
        by_image = Packing.of_lengths(lengths.sum(-1))
        return cls(Packing.from_mask(mask), caption, position, by_step, alive, by_image)


def length_mask(lengths: Tensor) -> Tensor:
    return torch.arange(int(lengths.max()), device=lengths.device) < lengths[..., None]
