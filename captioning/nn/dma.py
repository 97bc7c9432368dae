"""Dynamic Mixture Attention."""

import torch
from torch import Tensor

from captioning.nn.linear import Linear
from captioning.nn.memory import Memory, Trace
from captioning.nn.packing import Packing
from captioning.nn.region_attention import RegionAttention


class DynamicMixtureAttention(RegionAttention):
    r"""Attend to the explicit and the implicit regions, and mix the two by channel (eq. 17-21).

    .. math::
        g = \sigma(W_g [\hat x; \hat m; h]), \quad \hat v = g \odot \hat x + (1 - g) \odot \hat m

    By default this is the form for a Transformer, where it takes the place of cross-attention: the
    summaries :math:`\hat x` and :math:`\hat m` come from multi-head attention.

    Args:
        width: The size of regions and output.
        heads: The number of attention heads.
        query_width: The size of queries; by default ``width``.
        additive: Use the additive attention of eq. 17-19 instead, with this hidden size.

    Shapes:
        - input: ``query`` [B, T, query_width], ``explicit`` and ``implicit`` [B, N, width],
          ``mask`` [B, N] (True at real regions)
        - output: [B, T, width]
    """

    def __init__(
        self,
        width: int,
        heads: int = 8,
        query_width: int | None = None,
        additive: int | None = None,
    ) -> None:
        query_width = query_width or width
        super().__init__(("explicit", "implicit"), width, heads, query_width, additive)
        self.gate = Linear(2 * width + query_width, width)

    def forward(
        self, query: Tensor, explicit: Tensor, implicit: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        packing = Packing(query.shape[:2])
        projected = self._project(Memory({"explicit": explicit, "implicit": implicit}, mask))
        return packing.pad(self._read(packing.pack(query), packing, projected))

    def _mix(self, summaries: list[Tensor], h: Tensor, trace: Trace | None) -> Tensor:
        x, m = summaries
        logits = self.gate(torch.cat([x, m, h.to(x.dtype)], dim=-1))
        if trace:
            trace.gate_logits.append(logits)
        return m + logits.sigmoid() * (x - m)
