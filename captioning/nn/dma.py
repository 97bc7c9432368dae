"""Dynamic Mixture Attention."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from captioning.nn.attention import attend
from captioning.nn.packing import Packing


class Memory(NamedTuple):
    """The two branches' regions, ``[B, N, d]`` each, and ``mask`` [B, N], True at real ones."""

    explicit: Tensor
    implicit: Tensor
    mask: Tensor | None


class DynamicMixtureAttention(nn.Module):
    r"""Attend to the explicit and the implicit regions, and mix the two by channel (eq. 19-21).

    .. math::
        g = \sigma(W_g [\hat x; \hat m; h]), \quad \hat v = g \odot \hat x + (1 - g) \odot \hat m

    This is the form for a Transformer, where it takes the place of cross-attention: the summaries
    :math:`\hat x` and :math:`\hat m` come from multi-head attention, not the additive eq. 17-18.

    Args:
        width: The size of queries, regions and output.
        heads: The number of attention heads.

    Shapes:
        - input: ``query`` [B, T, width], ``explicit`` and ``implicit`` [B, N, width],
          ``mask`` [B, N] (True at real regions)
        - output: [B, T, width]
    """

    def __init__(self, width: int, heads: int = 8) -> None:
        super().__init__()
        self.heads = heads
        self.queries = nn.Linear(width, 2 * width)
        self.explicit_kv = nn.Linear(width, 2 * width)
        self.implicit_kv = nn.Linear(width, 2 * width)
        self.gate = nn.Linear(3 * width, width)

    def forward(
        self, query: Tensor, explicit: Tensor, implicit: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        packing = Packing.full(query.shape[:2], query.device)
        projected = self._project(Memory(explicit, implicit, mask))
        return packing.pad(self._mix(packing.pack(query), packing, projected))

    def _project(self, memory: Memory) -> Memory:
        """Keys and values, made once per image for all its captions, beams and steps."""
        return Memory(
            self.explicit_kv(memory.explicit), self.implicit_kv(memory.implicit), memory.mask
        )

    def _mix(self, h: Tensor, packing: Packing, projected: Memory) -> Tensor:
        # All of an image's captions and steps make one row of queries, so its keys are not copied.
        for_x, for_m = packing.pad(self.queries(h)).flatten(1, -2).chunk(2, -1)
        x = packing.pack(self._attend(for_x, projected.explicit, projected.mask))
        m = packing.pack(self._attend(for_m, projected.implicit, projected.mask))
        gate = self.gate(torch.cat([x, m, h], dim=-1)).sigmoid()
        return m + gate * (x - m)

    def _attend(self, query: Tensor, key_value: Tensor, mask: Tensor | None) -> Tensor:
        key, value = key_value.chunk(2, -1)
        return attend(query, key, value, self.heads, mask)
