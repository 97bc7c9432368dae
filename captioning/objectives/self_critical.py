"""Self-critical sequence training."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from captioning.config import SearchConfig, SelfCriticalConfig
from captioning.data.batch import CaptionBatch, Captions
from captioning.nn.layers.memory import Memory
from captioning.nn.model import CaptionModel
from captioning.objectives.extra import ExtraTerms
from captioning.objectives.revision import masked_word_losses, revised_states, without_dropout
from captioning.objectives.words import policy_losses, teacher_forced
from captioning.search.decode import primary, revision
from captioning.search.sampling import sample
from relgraph.training.stage import Term


class SelfCritical(nn.Module):
    """Eq. 28 as a mean over sampled tokens, in eq. 30; with DUPLEX, its section 3.8.

    Eq. 27 and 30 add the reward to a loss; we minimise its negative. Captions are sampled and
    scored from one pass of the encoder, which keeps its dropout, and without the decoder's, so that
    the gradient is that of the policy which drew them.

    DUPLEX's second path learns in one of two ways. With ``reward_revisions`` it reads the greedy
    draft and draws captions of its own, and its loss is eq. 28 again, for those. Otherwise it
    predicts the primary path's samples, each weighted by its advantage clamped at 0, since a
    negative weight on another policy's samples has no lower bound.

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
        self.drafts = self.revises and model.config.duplex.reads_drafts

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
                    spelling=model.decoder.spelling,
                )
                rewards = self.reward(batch.images, tokens)
            first, drawn = rewards[:, :1], rewards[:, int(greedy) :]
            sampled, advantage = self._judged(tokens[:, int(greedy) :], drawn, first)
            count = len(sampled.targets)
            output = model(replace(batch, captions=sampled), memory, trace)
            logits = output.logits.clone() if config.losses else output.logits  # a plug-in may look
            losses = policy_losses(logits, sampled, self.search, model.decoder.spelling)
            terms = {"rl": Term((advantage * losses).sum(), count, config.weights.rl)}
            if self.drafts and config.reward_revisions:
                terms |= self._revisions(batch, memory, tokens[:, 0], first)
            elif self.revises:
                draft = tokens[:, 0] if self.drafts else None
                losses = masked_word_losses(model, memory, sampled, output.hidden, draft)
                total = (advantage.clamp(min=0) * losses).sum()
                terms["aux"] = Term(total, count, config.weights.aux)
        terms["reward"] = Term(drawn.sum(), drawn.numel(), 0)
        if config.weights.xe:
            references = model(batch, memory)
            terms["xe"] = teacher_forced(references, config.label_smoothing, config.weights.xe)
        return terms | self.extra(batch, output)

    def _revisions(
        self, batch: CaptionBatch, memory: Memory, draft: Tensor, draft_reward: Tensor
    ) -> dict[str, Term]:
        model, config, search = self.model, self.config, replace(self.search, alpha=0)
        decoder, refiner, count = model.decoder, model.refiner, config.samples
        assert refiner is not None
        with without_dropout(refiner):
            with torch.no_grad():
                stepper = revision(decoder, refiner, memory, draft, search, count)
                drawing = stepper, len(draft), search, draft.device
                tokens, _ = sample(*drawing, samples=count, scored=False, spelling=decoder.spelling)
                rewards = self.reward(batch.images, tokens)
            sampled, advantage = self._judged(tokens, rewards, draft_reward)
            *_, hidden = revised_states(model, memory, sampled, None, draft)
        logits = decoder.scores(hidden, sampled.sequences.packing, memory)
        losses = policy_losses(logits, sampled, search, decoder.spelling)
        return {
            "aux": Term((advantage * losses).sum(), len(losses), config.weights.aux),
            "revised_reward": Term(rewards.sum(), rewards.numel(), 0),
        }

    def _judged(self, tokens: Tensor, rewards: Tensor, greedy: Tensor) -> tuple[Captions, Tensor]:
        """Samples as a teacher-forced pass takes them, and the advantage at each of their words."""
        # At the length limit the end token was no choice, so nothing is learnt from it.
        sampled, baseline = Captions.from_padded(tokens[..., :-1]), greedy
        if self.config.baseline == "mean":
            baseline = (rewards.sum(1, keepdim=True) - rewards) / (rewards.size(1) - 1)
        return sampled, (rewards - baseline).flatten()[sampled.sequences.caption]
