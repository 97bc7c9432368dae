"""The parts that the encoders' and decoders' blocks share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captioning.nn.linear import Linear
from captioning.nn.packing import Packing


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    mask: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Multi-head attention of ``[B, T, d]`` over ``[B, N, d]``; ``mask`` [B, N] marks real keys."""
    query, key, value = (split_heads(x, heads) for x in (query, key, value))
    mask = None if mask is None else mask[:, None, None].bool()
    if query.is_cpu and query.dtype == torch.bfloat16:
        summary = _attend_by_products(query, key, value, mask, causal)
    else:
        summary = F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal)
    return summary.transpose(1, 2).flatten(2)


def _attend_by_products(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool
) -> Tensor:
    """On rows this short, the CPU's fused bf16 kernel takes up to ten times as long."""
    logits = query @ key.contiguous().mT * query.size(-1) ** -0.5
    if causal:
        mask = torch.ones(logits.shape[-2:], dtype=torch.bool).tril()
    if mask is None:
        return logits.softmax(-1) @ value
    weights = logits.masked_fill(~mask, torch.finfo(logits.dtype).min).softmax(-1)
    return (weights * mask) @ value  # without any real key, zeros


def attend_to_self(query_key_value: Tensor, packing: Packing, heads: int) -> Tensor:
    """Let each image's packed rows, ``[rows, 3 * d]``, attend to one another."""
    query, key, value = packing.pad(query_key_value).chunk(3, -1)
    return packing.pack(attend(query, key, value, heads, packing.mask))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """``[..., T, d]`` to ``[..., heads, T, d / heads]``."""
    return x.unflatten(-1, (heads, -1)).transpose(-3, -2)


def feed_forward(width: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(Linear(width, hidden), nn.ReLU(), Linear(hidden, width))


def sinusoids(positions: Tensor, width: int) -> Tensor:
    channel = torch.arange(width, device=positions.device)
    rate = 1e-4 ** (channel // 2 * 2 / width)
    return (positions[:, None] * rate + channel % 2 * torch.pi / 2).sin()
