"""The parts that the encoder's and decoder's blocks share."""

import torch.nn.functional as F
from torch import Tensor, nn


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Multi-head attention of ``[B, T, d]`` over ``[B, N, d]``; ``mask`` [B, N] marks real keys."""
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    mask = None if mask is None else mask[:, None, None].bool()
    summary = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
    return summary.transpose(1, 2).flatten(2)


def feed_forward(width: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
