"""Self-critical sequence training."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from captioning.config import SearchConfig, SelfCriticalConfig
from captioning.data.batch import CaptionBatch, Captions
from captioning.nn.model import CaptionModel
from captioning.objectives.extra import ExtraTerms
from captioning.objectives.revision import masked_word_losses, without_dropout
from captioning.objectives.words import cross_entropy, policy_losses
from captioning.search.decode import primary
from captioning.search.sampling import sample
from relgraph.training.stage import Term


class SelfCritical(nn.Module):
    """Eq. 28 as a mean over sampled tokens, in eq. 30; with DUPLEX, its section 3.8.

    Eq. 27 and 30 add the reward to a loss; we minimise its negative. Captions are sampled and
    scored from one pass of the encoder, which keeps its dropout, and without the decoder's, so that
    the gradient is that of the policy which drew them. DUPLEX's masked-word loss is weighted by the
    advantage clamped at 0, since a negative weight has no lower bound.

    Args:
        reward: Maps image numbers [B] and tokens [B, captions, steps] to rewards [B, captions].
        compiled: Sample as ``search.compile`` does.
    """

    def __init__(
        self,
        model: CaptionModel,
        config: SelfCriticalConfig,
        max_words: int,
        reward: nn.Module,
        compiled: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.config, self.reward = model, config, reward
        self.search = SearchConfig(
            "sample", max_words=max_words, temperature=config.temperature, compile=compiled
        )
        self.extra = ExtraTerms(model, config)
        self.revises = bool(model.refiner and config.weights.aux)
        self.drafts = self.revises and model.config.duplex.context == "draft"

    def forward(self, batch: CaptionBatch) -> dict[str, Term]:
        model, config, trace = self.model, self.config, self.extra.trace()
        greedy = config.baseline == "greedy" or self.drafts
        memory = model.encode(batch.scenes)
        with without_dropout(model.decoder):
            with torch.no_grad():
                tokens, _ = sample(
                    primary(model.decoder, memory, self.search, greedy + config.samples),
                    len(batch.scenes),
                    self.search,
                    batch.images.device,
                    samples=config.samples,
                    greedy=greedy,
                    scored=False,
                )
                rewards = self.reward(batch.images, tokens)
            # At the length limit the end token was no choice, so nothing is learnt from it.
            sampled = Captions.from_padded(tokens[:, int(greedy) :, :-1])
            sequences, count = sampled.sequences, len(sampled.targets)
            advantage = self._advantages(rewards).flatten()[sequences.caption]
            output = model(replace(batch, captions=sampled), memory, trace)
            logits = output.logits.clone() if config.losses else output.logits  # a plug-in may look
            losses = policy_losses(logits, sampled, config.temperature)
            terms = {"rl": Term((advantage * losses).sum(), count, config.weights.rl)}
            if self.revises:
                draft = tokens[:, 0] if self.drafts else None
                losses = masked_word_losses(model, memory, sampled, output.hidden, draft)
                total = (advantage.clamp(min=0) * losses).sum()
                terms["aux"] = Term(total, count, config.weights.aux)
        drawn = rewards[:, int(greedy) :]
        terms["reward"] = Term(drawn.sum(), drawn.numel(), 0)
        if config.weights.xe:
            logits, targets = model(batch, memory).logits, batch.captions.targets
            losses = cross_entropy(logits, targets, config.label_smoothing)
            terms["xe"] = Term(losses.sum(), len(losses), config.weights.xe)
        return terms | self.extra(batch, output)

    def _advantages(self, rewards: Tensor) -> Tensor:
        drawn = rewards[:, -self.config.samples :]
        if self.config.baseline == "greedy":
            return drawn - rewards[:, :1]
        return drawn - (drawn.sum(1, keepdim=True) - drawn) / (drawn.size(1) - 1)
