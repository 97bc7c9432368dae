"""What every search obeys: which words may come next, and how a caption is scored."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from captioning.config import SearchConfig
from captioning.data.vocabulary import END, PAD, START, UNK

CHECK_EVERY = 4  # words; asking whether a search has ended makes a GPU's host wait
FORBIDDEN = 1e4  # a finite penalty, so that a tiny vocabulary cannot leave a search without a word


class Found(NamedTuple):
    tokens: Tensor  # [images, captions, max_words + 1], padded after the end token
    scores: Tensor  # [images, captions], by eq. 31; -inf where there are too few captions


def length_divisor(length: Tensor, alpha: float) -> Tensor:
    """The denominator of eq. 31. ``length`` counts the tokens scored, so also the end token."""
    return ((5 + length) / 6) ** alpha


def constrain(log_probs: Tensor, history: Tensor, length: int, config: SearchConfig) -> Tensor:
    """Rule out, in place, what may not follow ``length`` words.

    A caption never has ``<unk>``, and pays for its end token even at the length limit.
    ``history`` [..., length] has those words, and is read only for ``repeat_ngram``.
    """
    log_probs.index_fill_(-1, _never(log_probs.device, length < config.min_words), -torch.inf)
    if length == config.max_words:
        log_probs[..., UNK:] = -torch.inf
    if (n := config.repeat_ngram) and length >= n:
        grams = history.unfold(-1, n, 1)  # [..., grams, n]
        repeats = (grams[..., :-1] == history[..., None, length - n + 1 :]).all(-1)
        words = grams[..., -1] * repeats  # the others become the padding token
        lowered = log_probs.gather(-1, words) - (config.repeat_penalty or FORBIDDEN)
        log_probs.scatter_(-1, words, lowered)
    return log_probs


@cache
@torch.inference_mode(False)
def _never(device: torch.device, too_short: bool) -> Tensor:
    return torch.tensor([PAD, START, UNK] + [END] * too_short, device=device)
