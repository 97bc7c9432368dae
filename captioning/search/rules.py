"""What every search obeys: which words may come next, and how a caption is scored."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from captioning.config import SearchConfig
from captioning.data.vocabulary import END, UNK

Length = TypeVar("Length", float, Tensor)
FORBIDDEN = 1e4  # a finite penalty, so that a tiny vocabulary cannot leave a search without a word


class Found(NamedTuple):
    tokens: Tensor  # [images, captions, max_words + 1], padded after the end token
    scores: Tensor  # [images, captions], by eq. 31; -inf where there are too few captions


def length_divisor(length: Length, alpha: float) -> Length:
    """The denominator of eq. 31. ``length`` counts the tokens scored, so also the end token."""
    return ((5 + length) / 6) ** alpha


def constrain(log_probs: Tensor, history: Tensor, config: SearchConfig) -> Tensor:
    """Rule out, in place, what may not follow ``history`` [..., words so far].

    A caption never has ``<unk>``, and pays for its end token even at the length limit.
    """
    length, n = history.size(-1), config.repeat_ngram
    log_probs[..., :END] = -torch.inf
    log_probs[..., UNK] = -torch.inf
    if length < config.min_words:
        log_probs[..., END] = -torch.inf
    if length == config.max_words:
        log_probs[..., UNK:] = -torch.inf
    if n and length >= n:
        grams = history.unfold(-1, n, 1)  # [..., grams, n]
        repeats = (grams[..., :-1] == history[..., None, length - n + 1 :]).all(-1)
        words = grams[..., -1] * repeats  # the others become the padding token
        lowered = log_probs.gather(-1, words) - (config.repeat_penalty or FORBIDDEN)
        log_probs.scatter_(-1, words, lowered)
    return log_probs
