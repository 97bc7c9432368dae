"""The reward of self-critical training: CIDEr-D and other metrics, less any penalties."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captioning.config.stages import RewardConfig
from captioning.data.batch import ROW_CAPTIONS
from captioning.data.corpus import Corpus
from captioning.data.vocabulary import END, PAD, Pieces, Vocabulary
from captioning.evaluation.metrics import ORDERS, SIGMA
from captioning.evaluation.official import UnavailableError, spice_scores
from captioning.training.penalties import penalties
from relgraph.errors import InputError

MAX_PADDED_WORDS = 64  # of a reference; with longer ones, each batch is padded to its own longest
BASE = 2**31  # above any word's number


RewardFunction = Callable[[list[str], list[list[str]]], Sequence[float]]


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
