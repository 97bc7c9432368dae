"""Self-critical sequence training."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from captioning.config import SearchConfig, SelfCriticalConfig
from captioning.data.batch import CaptionBatch, Captions, shifted
from captioning.data.vocabulary import END, UNK, Spelling
from captioning.decoding.search import sample
from captioning.decoding.steppers import Revision, make_stepper
from captioning.nn.encoder import Memory
from captioning.nn.model import CaptionModel
from captioning.training.cross_entropy import (
    ExtraTerms,
    cross_entropy,
    masked_word_losses,
    revised_states,
    teacher_forced,
    without_dropout,
)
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
        # With alpha 0, revisions are drawn from the second path alone.
        self.search = SearchConfig(
            "sample", max_words=max_words, temperature=config.temperature, alpha=0, compile=compiled
        )
        self.extra = ExtraTerms(model, config)
        self.revises = bool(model.refiner and config.weights.aux)
        self.drafts = self.revises and model.config.duplex.reads_drafts

    def forward(self, batch: CaptionBatch) -> dict[str, Term]:
        model, config, trace = self.model, self.config, self.extra.trace()
        greedy = config.baseline == "greedy" or self.drafts
        memory = model.encode(batch.scenes)
        with without_dropout(model.decoder):
            tokens, rewards = self._sample(batch.images, memory, greedy=greedy)
            first, drawn = rewards[:, :1], rewards[:, int(greedy) :]
            sampled, advantage = self._with_advantages(tokens[:, int(greedy) :], drawn, first)
            count = len(sampled.targets)
            output = model(replace(batch, captions=sampled), memory, trace)
            logits = output.logits.clone() if config.losses else output.logits  # a plug-in may look
            losses = policy_losses(logits, sampled, self.search, model.decoder.spelling)
            terms = {"rl": Term((advantage * losses).sum(), count, config.weights.rl)}
            if self.drafts and config.reward_revisions:
                terms |= self._revisions(batch, memory, tokens[:, 0], first)
            elif self.revises:
                draft = tokens[:, 0] if self.drafts else None
                losses = masked_word_losses(model, output, draft)
                total = (advantage.clamp(min=0) * losses).sum()
                terms["aux"] = Term(total, count, config.weights.aux)
        terms["reward"] = Term(drawn.sum(), drawn.numel(), 0)
        if config.weights.xe:
            references = model(batch, memory)
            terms["xe"] = teacher_forced(references, config.label_smoothing, config.weights.xe)
        return terms | self.extra(batch, output)

    @torch.no_grad()
    def _sample(
        self, images: Tensor, memory: Memory, greedy: bool = False, revision: Revision | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw each image's captions, after its ``greedy`` one. Return them with their rewards."""
        decoder, samples = self.model.decoder, self.config.samples
        stepper = make_stepper(decoder, memory, self.search, revision)
        draw = partial(sample, stepper, len(images), self.search, images.device)
        tokens, _ = draw(samples=samples, greedy=greedy, scored=False, spelling=decoder.spelling)
        return tokens, self.reward(images, tokens)

    def _revisions(
        self, batch: CaptionBatch, memory: Memory, draft: Tensor, draft_reward: Tensor
    ) -> dict[str, Term]:
        model, decoder, refiner = self.model, self.model.decoder, self.model.refiner
        assert refiner is not None
        with without_dropout(refiner):
            tokens, rewards = self._sample(batch.images, memory, revision=Revision(refiner, draft))
            sampled, advantage = self._with_advantages(tokens, rewards, draft_reward)
            *_, hidden = revised_states(model, memory, sampled, None, draft)
        logits = decoder.scores(hidden, sampled.sequences.packing, memory)
        losses = policy_losses(logits, sampled, self.search, decoder.spelling)
        return {
            "aux": Term((advantage * losses).sum(), len(losses), self.config.weights.aux),
            "revised_reward": Term(rewards.sum(), rewards.numel(), 0),
        }

    def _with_advantages(
        self, tokens: Tensor, rewards: Tensor, greedy: Tensor
    ) -> tuple[Captions, Tensor]:
        """Return the samples as a teacher-forced pass takes them, and each word's advantage."""
        # At the length limit the end token was no choice, so nothing is learnt from it.
        sampled, baseline = Captions.from_padded(tokens[..., :-1]), greedy
        if self.config.baseline == "mean":
            baseline = (rewards.sum(1, keepdim=True) - rewards) / (rewards.size(1) - 1)
        return sampled, (rewards - baseline).flatten()[sampled.sequences.caption]


def policy_losses(
    logits: Tensor, sampled: Captions, search: SearchConfig, spelling: Spelling | None = None
) -> Tensor:
    """Return minus the log-probability with which each word was drawn. Overwrites ``logits``."""
    logits = logits.float()
    first = sampled.sequences.position == 0
    with torch.no_grad():  # what is ruled out gets no gradient anyway, so autograd need not know
        logits[:, :END] = logits[:, UNK] = -torch.inf
        logits[:, END].masked_fill_(first, -torch.inf)
        if spelling:
            words = spelling.starts[shifted(sampled.padded)].cumsum(-1)
            words = sampled.sequences.packing.pack(words[..., None])[:, 0]
            drawn = sampled.targets[:, None]  # which rounding must not rule out
            spelling.rule_out(logits, words, sampled.inputs, search.max_words, drawn)
    scaled = logits if search.temperature == 1 else logits / search.temperature
    return cross_entropy(scaled, sampled.targets)
