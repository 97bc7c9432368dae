"""Moving between packed rows and a padded grid."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Packing:
    """Where the rows of sequences of unequal length lie in a padded grid.

    Layers work on packed rows and pad them only to attend, so padding costs next to nothing.
    """

    mask: Tensor  # [..., longest]; True at real rows
    index: Tensor  # [rows]; their places in the flattened grid

    @classmethod
    def from_lengths(cls, lengths: Tensor) -> "Packing":
        mask = torch.arange(int(lengths.max())) < lengths[..., None]
        return cls(mask, mask.flatten().nonzero()[:, 0])

    @classmethod
    def full(cls, shape: tuple[int, ...], device: torch.device) -> "Packing":
        mask = torch.ones(shape, dtype=torch.bool, device=device)
        return cls(mask, torch.arange(mask.numel(), device=device))

    def to(self, device: torch.device) -> "Packing":
        return Packing(self.mask.to(device), self.index.to(device))

    def pad(self, rows: Tensor) -> Tensor:
        """``[rows, d]`` to ``[*mask.shape, d]``, with zeros for padding."""
        if len(self.index) < self.mask.numel():
            rows = rows.new_zeros(self.mask.numel(), rows.size(-1)).index_copy_(0, self.index, rows)
        return rows.unflatten(0, self.mask.shape)

    def pack(self, grid: Tensor) -> Tensor:
        """The inverse of :meth:`pad`; only the grid's number of places has to match."""
        rows = grid.flatten(0, -2)
        return rows.index_select(0, self.index) if len(self.index) < len(rows) else rows
