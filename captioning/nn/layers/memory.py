"""What an encoder hands to a decoder, and what a decoder reports on request."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from captioning.data.batch import Captions


class Pointable(NamedTuple):
    """The words of each image's graph, which a steerable model's decoder can copy."""

    tokens: Tensor  # [B, W]
    leaders: Tensor  # [B, W]; the first place of the same token
    keys: Tensor  # [B, W, d]


class Memory(NamedTuple):
    """An encoder's output: each branch's regions, ``[B, N, d]``.

    ``mask`` [B, N] is True at real regions; it is ``None`` if all are real.
    """

    branches: dict[str, Tensor]
    mask: Tensor | None
    matches: Tensor | None = None  # with grounding, of each word: [B, cues, words]
    words: Pointable | None = None  # with steering

    def mean(self) -> Tensor:
        """Each image's mean over regions and branches: ``[B, d]``."""
        regions = torch.stack(list(self.branches.values())).mean(0)
        if self.mask is None:
            return regions.mean(1)
        return (regions * self.mask[..., None]).sum(1) / self.mask.sum(1, keepdim=True)


def in_even_rows(captions: Captions, memory: Memory) -> tuple[Captions, Memory]:
    """What a decoder is to read. The packed tokens stay in their order."""
    if captions._even is None or (image := captions._image) is None:
        return captions, memory
    branches = {name: regions[image] for name, regions in memory.branches.items()}
    mask, matches = (part if part is None else part[image] for part in memory[1:3])
    words = memory.words and Pointable(*(part[image] for part in memory.words))
    even = replace(captions._even, inputs=captions.inputs, targets=captions.targets)
    return even, Memory(branches, mask, matches, words)


@dataclass
class Trace:
    """Collects what attention computes along the way, an entry for each layer or step."""

    gate_logits: list[Tensor] = field(default_factory=list)  # DMA's, [rows, d]


@dataclass
class FullTrace(Trace):
    """Also collects what only an explanation needs. Attention is the mean over heads."""

    edge_gates: Tensor | None = None  # [E, layers]
    attention: list[Tensor] = field(default_factory=list)  # [rows, branches, regions]
    draft: Tensor | None = None  # DUPLEX's, as is the rest: [images, words]
    draft_attention: list[Tensor] = field(default_factory=list)  # [rows, 1 + words]; null first
    draft_gates: list[Tensor] = field(default_factory=list)  # [rows, d]
    paths: list[tuple[Tensor, Tensor, Tensor]] = field(
        default_factory=list
    )  # log p1, log p2, alpha
