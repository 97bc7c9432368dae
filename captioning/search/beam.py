"""Batched beam search."""

import torch
import torch.nn.functional as F

from captioning.config import SearchConfig
from captioning.data.vocabulary import END, PAD, START
from captioning.search.rules import Found, constrain, length_divisor
from captioning.search.steppers import Stepper


def beam_search(stepper: Stepper, images: int, config: SearchConfig, device: torch.device) -> Found:
    """Find each image's ``n_best`` captions by eq. 31, the best first.

    At each step the best ``beam_size`` continuations are kept, and those that end leave the beam.
    """
    steps, alpha = config.max_words + 1, config.length_penalty
    image = torch.arange(images, device=device)[:, None]
    history = torch.empty(images, 1, 0, dtype=torch.long, device=device)
    last = torch.full((images, 1), START, device=device)
    totals = torch.zeros(images, 1, device=device)
    best_tokens = torch.full((images, config.n_best, steps), PAD, device=device)
    best_scores = torch.full((images, config.n_best), -torch.inf, device=device)

    for length in range(1, steps + 1):
        log_probs = constrain(stepper.step(last), history, config)
        _, beams, words = log_probs.shape
        candidates = log_probs.add_(totals[..., None]).flatten(1)
        totals, chosen = candidates.topk(min(config.beam_size, beams * words))
        parent, last = chosen // words, chosen % words
        history = torch.cat([history[image, parent], last[..., None]], dim=-1)

        ended = totals.masked_fill(last != END, -torch.inf) / length_divisor(float(length), alpha)
        best_scores, kept = torch.cat([best_scores, ended], dim=1).topk(config.n_best)
        padded = F.pad(history, (0, steps - length), value=PAD)
        best_tokens = torch.cat([best_tokens, padded], dim=1)[image, kept]
        totals = totals.masked_fill(last == END, -torch.inf)
        if (totals.amax(-1) / length_divisor(float(steps), alpha) <= best_scores[:, -1]).all():
            break  # totals only fall, so no open caption can win
        stepper.select((image * beams + parent).flatten())
    return Found(best_tokens, best_scores)
