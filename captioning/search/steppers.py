"""Models as a search sees them: a word at a time."""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from captioning.config import SearchConfig
from captioning.data.packing import Packing
from captioning.nn.decoders import Decoder
from captioning.nn.decoders.duplex import Refiner
from captioning.nn.layers.memory import FullTrace, Memory


class Stepper(Protocol):
    """Starts with one empty caption for each image."""

    def step(self, tokens: Tensor) -> Tensor:
        """The last ``tokens`` [images, beams] to log-probabilities [images, beams, words]."""

    def select(self, rows: Tensor) -> None:
        """Continue from these of the ``images * beams`` captions."""


class Primary:
    """A decoder alone."""

    def __init__(self, decoder: Decoder, memory: Memory, trace: FullTrace | None = None) -> None:
        self.decoder, self.state, self.trace = decoder, decoder.start(memory), trace
        self.memory = memory

    def step(self, tokens: Tensor) -> Tensor:
        hidden, self.state = self.decoder.step(tokens, self.state, self.trace)
        return self._log_probs(hidden)

    def select(self, rows: Tensor) -> None:
        self.state = self.state.select(rows)

    def _log_probs(self, hidden: Tensor) -> Tensor:
        packing = Packing(hidden.shape[:2])
        logits = self.decoder.scores(packing.pack(hidden), packing, self.memory)
        return packing.pad(logits.float().log_softmax(-1))


class Revision(Primary):
    """DUPLEX's second pass: both paths, with one ``draft`` [images, words] for each image."""

    def __init__(
        self,
        decoder: Decoder,
        refiner: Refiner,
        memory: Memory,
        draft: Tensor,
        config: SearchConfig,
        trace: FullTrace | None = None,
    ) -> None:
        super().__init__(decoder, memory, trace)
        self.refiner, self.config, self.position = refiner, config, 0
        self.draft = refiner.read(draft[:, None], decoder.embedding)
        if trace:
            trace.draft = draft

    def step(self, tokens: Tensor) -> Tensor:
        first, second = map(self._log_probs, self.hidden(tokens))
        if self.trace:
            self.trace.paths.append((first, second, primary_share(first, second, self.config)))
        return fused(first, second, self.config)

    def hidden(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Take a step, and return both paths' hidden states."""
        hidden, self.state = self.decoder.step(tokens, self.state, self.trace)
        revised, third = self.refiner(
            hidden.flatten(0, 1),
            Packing((*tokens.shape, 1)),
            self.draft,
            self.position,
            self.config.mask_draft,
            self.trace,
        )
        if self.refiner.feedback:
            self.state = self.state.corrected(self.refiner.feedback(third))
        self.position += 1
        return hidden, revised.unflatten(0, tokens.shape)


def fused(first: Tensor, second: Tensor, config: SearchConfig) -> Tensor:
    """The log of both paths' weighted probabilities."""
    if config.fusion == "fixed" and 0 < config.alpha < 1:
        return torch.logaddexp(first + math.log(config.alpha), second + math.log1p(-config.alpha))
    alpha = primary_share(first, second, config)
    return torch.logaddexp(first + alpha.log(), second + (1 - alpha).log())


def primary_share(first: Tensor, second: Tensor, config: SearchConfig) -> Tensor:
    """Alpha of section 3.6, from both paths' log-probabilities. The paper gives no formulas.

    By entropy it is ``1 - H(p1) / log(words)``, so an unsure primary path counts for less. By KL it
    is ``1 / (1 + KL(p2 || p1))``, so the second path counts for more where the draft tells it more.
    """
    if config.fusion == "entropy":
        entropy = -(first.exp() * first).sum(-1, keepdim=True)
        return (1 - entropy / math.log(first.size(-1))).clamp(0, 1)
    if config.fusion == "kl":
        return 1 / (1 + (second.exp() * (second - first)).sum(-1, keepdim=True).clamp(min=0))
    return first.new_full((), config.alpha)


class Ensemble:
    """The mean of several models' probabilities."""

    def __init__(self, members: Sequence[Stepper]) -> None:
        self.members = members

    def step(self, tokens: Tensor) -> Tensor:
        each = torch.stack([member.step(tokens) for member in self.members])
        return each.logsumexp(0) - math.log(len(each))

    def select(self, rows: Tensor) -> None:
        for member in self.members:
            member.select(rows)
