"""Batched beam search."""

from collections.abc import Callable
from typing import Protocol, Self, TypeVar

import torch
from torch import Tensor

from captioning.config import SearchConfig
from captioning.data.vocabulary import END, PAD, START, UNK


class State(Protocol):
    def select(self, rows: Tensor) -> Self: ...


S = TypeVar("S", bound=State)


def length_divisor(length: int, alpha: float) -> float:
    """The denominator of eq. 31. ``length`` counts the tokens scored, so also the end token."""
    return ((5 + length) / 6) ** alpha


def beam_search(
    step: Callable[[Tensor, S], tuple[Tensor, S]],
    state: S,
    images: int,
    config: SearchConfig,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """Find each image's best caption by log-probability over :func:`length_divisor` (eq. 31).

    At each step the best ``beam_size`` continuations are kept, and those that end leave the beam. A
    caption has at least one word, never ``<unk>``, and pays for its end token even at the limit.

    Args:
        step: Maps the last tokens [images, beams] and a state to log-probabilities
            [images, beams, words] and the next state.

    Returns:
        Tokens [images, max_words + 1], padded after the end token, and their scores [images].
    """
    beams, steps, alpha = config.beam_size, config.max_words + 1, config.length_penalty
    first_row = torch.arange(images, device=device) * beams
    tokens = torch.full((images * beams, steps), PAD, device=device)
    last = torch.full((images, beams), START, device=device)
    totals = torch.full((images, beams), -torch.inf, device=device)
    totals[:, 0] = 0  # the beams are all alike so far
    best_tokens, best_scores = tokens[:images].clone(), totals.new_full((images,), -torch.inf)

    for position in range(steps):
        log_probs, state = step(last, state)
        candidates = totals[..., None] + log_probs
        candidates[..., [PAD, START, UNK]] = -torch.inf
        if position == 0:
            candidates[..., END] = -torch.inf
        if position == steps - 1:
            candidates[..., UNK:] = -torch.inf
        totals, chosen = candidates.flatten(1).topk(beams)
        rows = (first_row[:, None] + chosen // log_probs.size(-1)).flatten()
        last = chosen % log_probs.size(-1)
        tokens, state = tokens[rows], state.select(rows)
        tokens[:, position] = last.flatten()

        ended, beam = totals.masked_fill(last != END, -torch.inf).max(-1)
        scores = ended / length_divisor(position + 1, alpha)
        best_tokens = torch.where(
            (scores > best_scores)[:, None], tokens[first_row + beam], best_tokens
        )
        best_scores = torch.maximum(scores, best_scores)
        totals = totals.masked_fill(last == END, -torch.inf)
        if (totals.amax(-1) / length_divisor(steps, alpha) <= best_scores).all():
            break  # totals only fall, so no open caption can win
    return best_tokens, best_scores
