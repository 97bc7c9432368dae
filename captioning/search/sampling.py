"""Greedy search and sampling."""

import torch
from torch import Tensor

from captioning.config import SearchConfig
from captioning.data.vocabulary import END, PAD, START
from captioning.search.rules import Found, constrain, length_divisor
from captioning.search.steppers import Stepper


def sample(
    stepper: Stepper,
    images: int,
    config: SearchConfig,
    device: torch.device,
    *,
    samples: int = 0,
    greedy: bool = False,
    scored: bool = True,
    generator: torch.Generator | None = None,
) -> Found:
    """Give each image its greedy caption, if that is asked for, and then ``samples`` drawn ones.

    Without ``scored``, the step that only prices the end token at the length limit is saved.
    """
    count, steps = greedy + samples, config.max_words + 1
    tokens = torch.full((images, count, steps), PAD, device=device)
    totals = torch.zeros(images, count, device=device)
    ended = torch.zeros(images, count, dtype=torch.bool, device=device)
    last = torch.full((images, 1), START, device=device)

    for position in range(steps):
        if position == config.max_words and not scored:
            tokens[..., position].masked_fill_(~ended, END)
            break
        log_probs = stepper.step(last)
        if position == 0:  # until now, an image's captions were all alike
            stepper.select(torch.arange(images * count, device=device) // count)
            log_probs = log_probs.repeat(1, count, 1)
        log_probs = constrain(log_probs, tokens[..., :position], config)
        choices = [log_probs[:, :1].argmax(-1)] if greedy else []
        if samples:
            choices.append(_draw(log_probs[:, int(greedy) :], config, generator))
        last = torch.cat(choices, dim=1)
        totals += log_probs.gather(-1, last[..., None])[..., 0].masked_fill(ended, 0)
        tokens[..., position] = last.masked_fill(ended, PAD)
        ended |= last == END
        if ended.all():
            break
    return Found(tokens, totals / length_divisor((tokens != PAD).sum(-1), config.length_penalty))


def _draw(log_probs: Tensor, config: SearchConfig, generator: torch.Generator | None) -> Tensor:
    if config.temperature != 1:
        log_probs = log_probs / config.temperature
    if config.top_k is None and config.top_p == 1:
        return draw(log_probs.softmax(-1), generator)
    best, words = log_probs.topk(min(config.top_k or log_probs.size(-1), log_probs.size(-1)))
    probs = best.softmax(-1)
    probs = probs.masked_fill(probs.cumsum(-1) - probs >= config.top_p, 0)
    return words.gather(-1, draw(probs, generator)[..., None])[..., 0]


def draw(weights: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """Draw an index from each row. This takes one random number; ``multinomial`` takes a row."""
    cumulative = weights.cumsum(-1)
    total = cumulative[..., -1:]
    point = (1 - torch.rand(total.shape, generator=generator, device=total.device)) * total
    chosen = torch.searchsorted(cumulative, point)[..., 0]
    return chosen.clamp(max=weights.size(-1) - 1)  # only rows of NaN go past the end
