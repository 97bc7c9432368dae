"""The Transformer decoder, with DMA in place of cross-attention."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captioning.nn.attention import attend, feed_forward
from captioning.nn.dma import DynamicMixtureAttention, Memory
from captioning.nn.packing import Packing


@dataclass
class TransformerState:
    """What a search carries from step to step, for ``[images, beams]`` captions."""

    memories: list[Memory]  # per layer; one copy for all of an image's beams
    caches: list[Tensor]  # per layer: keys and values so far, [images * beams, steps, 2 * width]

    def select(self, rows: Tensor) -> "TransformerState":
        """Continue from these of the ``images * beams`` captions, each within its own image."""
        return TransformerState(
            self.memories, [cache.index_select(0, rows) for cache in self.caches]
        )


class TransformerDecoder(nn.Module):
    """Pre-norm blocks, sinusoidal positions, and output weights tied to the word embedding.

    ``forward`` is the teacher-forced pass, and ``start`` and ``step`` go a word at a time. Both
    give hidden states, which ``logits`` turns into word scores.
    """

    def __init__(
        self,
        vocabulary_size: int,
        width: int,
        num_layers: int,
        heads: int,
        feedforward: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self.width = width
        self.embedding = nn.Embedding(vocabulary_size, width)
        self.bias = nn.Parameter(torch.zeros(vocabulary_size))
        self.blocks: Any = nn.ModuleList(
            _Block(width, heads, feedforward, dropout) for _ in range(num_layers)
        )
        self.norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens: Tensor, packing: Packing, memory: Memory) -> Tensor:
        """Packed ``tokens`` of ``[images, captions, steps]`` to packed hidden states."""
        h = self._embed(tokens, packing.index % packing.mask.size(-1))
        for block in self.blocks:
            h, _ = block(h, packing, block.dma._project(memory))
        return self.norm(h)

    def start(self, memory: Memory, beams: int) -> TransformerState:
        memories = [block.dma._project(memory) for block in self.blocks]
        empty = memories[0].explicit.new_empty(len(memory.explicit) * beams, 0, 2 * self.width)
        return TransformerState(memories, [empty] * len(self.blocks))

    def step(self, tokens: Tensor, state: TransformerState) -> tuple[Tensor, TransformerState]:
        """The last ``tokens`` [images, beams] to hidden states [images, beams, width]."""
        packing = Packing.full((*tokens.shape, 1), tokens.device)
        h = self._embed(tokens.flatten(), tokens.new_full((1,), state.caches[0].size(1)))
        caches = []
        for block, memory, cache in zip(self.blocks, state.memories, state.caches, strict=True):
            h, cache = block(h, packing, memory, cache)
            caches.append(cache)
        return self.norm(h).unflatten(0, tokens.shape), TransformerState(state.memories, caches)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.embedding.weight, self.bias)

    def _embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        channel = torch.arange(self.width, device=tokens.device)
        phase = (
            positions[:, None] * 1e-4 ** (channel // 2 * 2 / self.width)
            + channel % 2 * torch.pi / 2
        )
        return self.dropout(self.embedding(tokens) * self.width**0.5 + 0.5 * phase.sin())


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, feedforward: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_value = nn.Linear(width, 2 * width)
        self.attention_out = nn.Linear(width, width)
        self.dma_norm = nn.LayerNorm(width)
        self.dma = DynamicMixtureAttention(width, heads)
        self.dma_out = nn.Linear(width, width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.feed_forward = feed_forward(width, feedforward)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, h: Tensor, packing: Packing, memory: Memory, cache: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        normed = self.attention_norm(h)
        query = packing.pad(self.query(normed)).flatten(0, 1)  # [images * captions, steps, width]
        key_value = packing.pad(self.key_value(normed)).flatten(0, 1)
        if cache is not None:
            key_value = torch.cat([cache, key_value], dim=1)
        key, value = key_value.chunk(2, -1)
        # Padding comes after a caption's words, so the causal mask hides it too.
        summary = packing.pack(attend(query, key, value, self.heads, causal=cache is None))
        h = h + self.dropout(self.attention_out(summary))
        h = h + self.dropout(self.dma_out(self.dma._mix(self.dma_norm(h), packing, memory)))
        return h + self.dropout(self.feed_forward(self.feed_forward_norm(h))), key_value
