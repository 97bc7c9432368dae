"""Self-critical sequence training, and its reward."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captioning.config import SearchConfig, SelfCriticalConfig
from captioning.config.stages import RewardConfig
from captioning.data.batch import ROW_CAPTIONS, CaptionBatch, Captions, shifted
from captioning.data.corpus import Corpus
from captioning.data.vocabulary import END, PAD, UNK, Pieces, Spelling, Vocabulary
from captioning.decoding.search import sample
from captioning.decoding.steppers import Revision, make_stepper
from captioning.evaluation.metrics import ORDERS, SIGMA
from captioning.evaluation.official import UnavailableError, spice_scores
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
from captioning.training.penalties import penalties
from relgraph.errors import InputError
from relgraph.training.stage import Term

MAX_PADDED_WORDS = 64  # of a reference; with longer ones, each batch is padded to its own longest
BASE = 2**31  # above any word's number


RewardFunction = Callable[[list[str], list[list[str]]], Sequence[float]]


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


class Reward(nn.Module):
    """The weighted sum of the metrics less the penalties or, in their place, a ``function``."""

    def __init__(
        self, corpus: Corpus, config: RewardConfig, function: RewardFunction | None = None
    ) -> None:
        super().__init__()
        self.corpus, self.function, self.weight = corpus, function, 1.0
        self.ngrams, self.words = None, corpus.vocabulary
        penalised = function is None and (config.invented or config.unsupported or config.repeats)
        self.penalties = config if penalised else None
        if function is None and (config.cider or config.bleu):
            if isinstance(self.words, Pieces):
                self.words = Vocabulary.build((w for e in corpus.examples for w in e.words()), 1)
            references = (example.words() for example in corpus.examples)
            self.ngrams = NgramReward(references, self.words, config.cider, config.bleu)
        if function is None and config.spice:
            self.function, self.weight = _spice, config.spice
            _spice(["a dog"], [["a dog"]])  # fail now, not after the stages before this one

    def forward(self, images: Tensor, tokens: Tensor) -> Tensor:
        reward = torch.zeros(tokens.shape[:2], device=tokens.device)
        if self.ngrams:
            reward += self.ngrams(images, self._as_words(tokens))
        if self.function:
            captions = list(map(self.corpus.vocabulary.decode, tokens.flatten(0, 1).tolist()))
            owners = images.repeat_interleave(tokens.size(1)).tolist()
            references = [self.corpus.examples[i].image.captions for i in owners]
            scores = torch.as_tensor(self.function(captions, references), dtype=torch.float32)
            if scores.shape != (len(captions),) or not scores.isfinite().all():
                raise InputError("a reward function must return one finite number for each caption")
            reward += self.weight * scores.view_as(reward).to(reward.device)
        if self.penalties:
            examples, spell = self.corpus.examples, self.corpus.vocabulary.spell
            prices = [
                penalties(examples[image], list(map(spell, rows)), self.penalties)
                for image, rows in zip(images.tolist(), tokens.tolist(), strict=True)
            ]
            reward -= reward.new_tensor(prices)
        return reward

    def _as_words(self, tokens: Tensor) -> Tensor:
        """Join pieces into words, for the n-grams. A word that no reference has stays itself."""
        if self.words is self.corpus.vocabulary:
            return tokens
        known, new, rows = self.words.numbers, dict[str, int](), []
        for words in map(self.corpus.vocabulary.spell, tokens.flatten(0, 1).tolist()):
            row = [known.get(w) or new.setdefault(w, len(self.words) + len(new)) for w in words]
            rows.append([*row, END])
        longest = max(map(len, rows))
        padded = torch.tensor([row + [PAD] * (longest - len(row)) for row in rows])
        return padded.unflatten(0, tokens.shape[:2]).to(tokens.device)


def _spice(captions: list[str], references: list[list[str]]) -> list[float]:
    try:
        return spice_scores(captions, references)
    except UnavailableError as error:
        raise InputError(f"SPICE cannot run: {error}; set --scst.reward.spice 0") from error


class NgramReward(nn.Module):
    """Scores captions against their images' whole references, which are prepared once.

    The end token counts as a word, or models learn to stop at "... with a". One document is one
    training image. A reference's words keep their identity outside the vocabulary, so none of them
    matches ``<unk>``.

    An n-gram's key is made from the rank of its first n - 1 words and its last word, so keys are
    exact and fit in 64 bits.
    """

    def __init__(
        self,
        references: Iterable[Sequence[Sequence[str]]],
        vocabulary: Vocabulary,
        cider: float,
        bleu: float,
    ) -> None:
        super().__init__()
        self.cider, self.bleu = cider, bleu
        tokens, lengths, counts = _flatten(references, vocabulary)
        self.most, self.unseen = int(counts.max()), math.log(len(counts))
        self.longest = int(lengths.max())
        self.tokens, self.lengths, self.counts = map(_constant, (tokens.int(), lengths, counts))
        self.starts, self.first = (_constant(n.cumsum(0) - n) for n in (lengths, counts))

        text = torch.repeat_interleave(lengths)  # each token's reference
        image = torch.repeat_interleave(counts)[text]
        left = lengths.cumsum(0)[text] - torch.arange(len(tokens))  # tokens from here to the end
        place, rank, norms = torch.arange(len(tokens)), torch.zeros_like(tokens), []
        for n in ORDERS:
            fits = left[place] >= n
            place = place[fits]
            keys, rank = (rank[fits] * BASE + tokens[place + n - 1]).unique(return_inverse=True)
            size = len(keys) + 1  # with a last entry for the n-grams that no reference has
            documents = ((image[place] * size + rank).unique() % size).bincount(minlength=size)
            idf = self.unseen - documents.clamp(min=1).log()
            pairs, count = (text[place] * size + rank).unique(return_counts=True)
            squares = (count * idf[pairs % size]).square()
            norms.append(torch.zeros(len(lengths)).index_add(0, pairs // size, squares).sqrt())
            setattr(self, f"keys_{n}", _constant(F.pad(keys, (0, 1), value=2**62)))
            setattr(self, f"idf_{n}", _constant(idf))
        self.norms = _constant(torch.stack(norms))

    def forward(self, images: Tensor, tokens: Tensor) -> Tensor:
        """Image numbers [B] and ``tokens`` [B, captions, steps] to rewards [B, captions]."""
        # Asking for this batch's largest count or length makes a GPU's host wait, but spares every
        # batch the cost of one crowded image or one long reference.
        most = self.most if self.most <= ROW_CAPTIONS else int(self.counts[images].max())
        slot = torch.arange(most, device=images.device)
        present = slot < self.counts[images, None]  # [B, R]
        text = (self.first[images, None] + slot) * present
        lengths = self.lengths[text] * present
        longest = self.longest if self.longest <= MAX_PADDED_WORDS else int(lengths.max())
        step = torch.arange(longest, device=images.device)[:, None]
        inside = step < lengths[:, None]  # [B, L, R]
        places = (self.starts[text][:, None] + step) * inside
        references = torch.where(inside, self.tokens[places], -1)

        # How often the n-gram at each step occurs in its own caption, [4, B, T, S], and in each
        # reference, [4, B, T, S, R].
        captions = tokens.int().mT  # [B, T, S]
        in_itself = _occurrences(captions, captions[:, :, None])
        in_references = _occurrences(captions[..., None], references[:, :, None, None])
        real = torch.stack([_ahead(captions, n - 1) != PAD for n in ORDERS])
        share = real / in_itself.clamp(min=1)  # each distinct n-gram then counts once
        length = real[0].sum(1)  # [B, S]

        reward = torch.zeros_like(length, dtype=torch.float32)
        if self.cider:
            weight = self._idf(captions.long()).square() * share
            clipped = torch.minimum(in_itself[..., None], in_references)
            shared = (clipped * in_references * weight[..., None]).sum(2)
            caption_norm = (weight * in_itself * in_itself).sum(2).sqrt()
            norm = caption_norm[..., None] * self.norms[:, text][:, :, None]
            penalty = (-((length[..., None] - lengths[:, None]) ** 2) / (2 * SIGMA**2)).exp()
            similarity = (shared / norm.clamp(min=1e-12)).mean(0) * penalty
            reward += self.cider * 10 * similarity.sum(-1) / self.counts[images, None]
        if self.bleu:
            matched = (torch.minimum(in_itself, in_references.amax(-1)) * share).sum(2)
            precision = (matched + 1e-15) / (real.sum(2) + 1e-9)  # pycocoevalcap's smoothing
            distance = (lengths[:, None] - length[..., None] + 0.25).abs()  # ties go to the shorter
            nearest = distance.masked_fill(~present[:, None], torch.inf).argmin(-1)
            brevity = (1 - lengths.gather(1, nearest) / length).clamp(max=0)
            reward += self.bleu * (precision.log().mean(0) + brevity).exp()
        return reward

    def _idf(self, captions: Tensor) -> Tensor:
        rank, weights = torch.zeros_like(captions), []
        for n in ORDERS:
            keys, wanted = getattr(self, f"keys_{n}"), rank * BASE + _ahead(captions, n - 1)
            rank = torch.searchsorted(keys, wanted.contiguous())
            rank = torch.where(keys[rank] == wanted, rank, len(keys) - 1)
            weights.append(getattr(self, f"idf_{n}")[rank])
        return torch.stack(weights)


def _occurrences(captions: Tensor, references: Tensor) -> Tensor:
    """Count each order's matches of ``captions`` [B, T, ...] in ``references`` [B, L, 1, ...]."""
    same = captions[:, None] == references  # [B, L, T, ...]
    run, counts = same, []
    for n in ORDERS:
        if n > 1:
            run = run[:, :-1, :-1] & same[:, n - 1 :, n - 1 :]
        count = same.new_zeros(same[:, 0].shape, dtype=torch.float32)
        count[:, : run.size(2)] = run.sum(1, dtype=torch.int16)
        counts.append(count)
    return torch.stack(counts)


def _ahead(tokens: Tensor, steps: int) -> Tensor:
    """Return ``[B, T, S]`` as it is ``steps`` later."""
    return F.pad(tokens, (0, 0, 0, steps), value=PAD)[:, steps:]


def _flatten(
    references: Iterable[Sequence[Sequence[str]]], vocabulary: Vocabulary
) -> tuple[Tensor, Tensor, Tensor]:
    """Return all tokens in a row, each reference's length, and each image's count of them."""
    numbers, tokens, lengths, counts = dict(vocabulary.numbers), [], [], []
    first_unused = len(vocabulary) - len(numbers)
    for texts in references:
        counts.append(len(texts))
        for words in texts:
            tokens += [numbers.setdefault(word, first_unused + len(numbers)) for word in words]
            tokens.append(END)
            lengths.append(len(words) + 1)
    return torch.from_numpy(np.array(tokens)), torch.tensor(lengths), torch.tensor(counts)


def _constant(tensor: Tensor) -> Any:
    return nn.Buffer(tensor, persistent=False)
