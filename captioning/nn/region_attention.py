"""A decoder's attention over the regions of one or more branches."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from captioning.nn.attention import attend, split_heads
from captioning.nn.kernels import tanh
from captioning.nn.linear import Linear
from captioning.nn.memory import FullTrace, Memory, Trace
from captioning.nn.packing import Packing

Projected = tuple[list[tuple[Tensor, Tensor]], Tensor | None]  # keys and values by branch; the mask


class RegionAttention(nn.Module):
    r"""Summarise each branch's regions for a query, and add the summaries up.

    Attention is multi-head or, given ``additive``, that of eq. 17-19 with this hidden size:

    .. math::
        \hat x = \sum_i \mathrm{softmax}_i \big(u^\top \tanh(W x_i + U h)\big) \, x_i
    """

    def __init__(
        self,
        branches: Sequence[str],
        width: int,
        heads: int,
        query_width: int,
        additive: int | None = None,
    ) -> None:
        super().__init__()
        self.heads, self._branches, self._additive = heads, tuple(branches), additive
        self.queries = Linear(query_width, len(branches) * (additive or width))
        for name in branches:
            self.add_module(f"{name}_kv", Linear(width, additive or 2 * width))
        if additive:
            self.score = nn.Parameter(torch.randn(len(branches), additive) / additive**0.5)  # u

    def _project(self, memory: Memory) -> Projected:
        """Keys and values, made once per image for all its captions, beams and steps."""
        pairs = []
        for name in self._branches:
            regions = memory.branches[name]
            projected = getattr(self, f"{name}_kv")(regions)
            pairs.append((projected, regions) if self._additive else projected.chunk(2, -1))
        return pairs, memory.mask

    def _read(
        self, h: Tensor, packing: Packing, projected: Projected, trace: Trace | None = None
    ) -> Tensor:
        # All of an image's captions and steps make one row of queries, so its keys are not copied.
        queries = packing.pad(self.queries(h)).flatten(1, -2).chunk(len(self._branches), -1)
        pairs, mask = projected
        summaries = [
            packing.pack(self._attend(branch, queries[branch], key, value, mask))
            for branch, (key, value) in enumerate(pairs)
        ]
        if isinstance(trace, FullTrace):
            weights = (self._weights(i, queries[i], key, mask) for i, (key, _) in enumerate(pairs))
            trace.attention.append(torch.stack([packing.pack(w) for w in weights], dim=1))
        return self._mix(summaries, h, trace)

    def _attend(
        self, branch: int, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
    ) -> Tensor:
        if not self._additive:
            return attend(query, key, value, self.heads, mask)
        return self._weights(branch, query, key, mask) @ value

    def _weights(self, branch: int, query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
        """``[B, T, N]``; of multi-head attention, the mean over its heads."""
        if self._additive:
            logits = tanh(query[:, :, None] + key[:, None]) @ self.score[branch]
        else:
            query, key = (split_heads(x, self.heads).transpose(0, 1) for x in (query, key))
            logits = query @ key.mT / query.size(-1) ** 0.5  # [heads, B, T, N]
        if mask is not None:
            logits = logits.masked_fill(~mask[:, None].bool(), -torch.inf)
        return logits.softmax(-1) if self._additive else logits.softmax(-1).mean(0)

    def _mix(self, summaries: list[Tensor], h: Tensor, trace: Trace | None) -> Tensor:
        return sum(summaries[1:], summaries[0])
