"""Batched beam search."""

import torch
import torch.nn.functional as F
from torch import Tensor

from captioning.config import SearchConfig
from captioning.data.vocabulary import END, PAD, START
from captioning.nn.layers.fast import prepared_weights
from captioning.search.required import Required, as_known
from captioning.search.rules import CHECK_EVERY, Found, constrain, length_divisor
from captioning.search.steppers import Stepper


@prepared_weights()
def beam_search(
    stepper: Stepper,
    images: int,
    config: SearchConfig,
    device: torch.device,
    required: Required | None = None,
) -> Found:
    """Find each image's ``n_best`` captions by eq. 31, the best first.

    At each step the best ``beam_size`` continuations are kept, and those that end leave the beam.
    With ``required`` phrases, that many are kept for each number of words still to be said.
    """
    steps = config.max_words + 1
    image = torch.arange(images, device=device)[:, None]
    history = torch.empty(images, 1, 0, dtype=torch.long, device=device)  # if a rule reads it
    last = torch.full((images, 1), START, device=device)
    totals = torch.zeros(images, 1, device=device)
    tried = _Tried(config, device)

    for length in range(steps):
        if required:
            log_probs = required.widen(stepper.step(as_known(last, required.known)))
        else:
            log_probs = stepper.step(last)
        candidates = constrain(log_probs, history, length, config).add_(totals[..., None])
        _, beams, words = candidates.shape
        if required:
            totals, parent, last = required.choose(candidates, history, config)
        else:
            totals, chosen = candidates.flatten(1).topk(min(config.beam_size, beams * words))
            parent, last = chosen // words, chosen % words
        if required or config.repeat_ngram:
            history = torch.cat([history[image, parent], last[..., None]], dim=-1)
        tried.add(parent, last, totals)
        totals = totals.masked_fill(last == END, -torch.inf)
        if length + 1 == steps or ((length + 1) % CHECK_EVERY == 0 and tried.beat(totals)):
            break
        stepper.select(parent.add(image, alpha=beams).flatten())
    return tried.best()


class _Tried:
    """Every step's beams. Those that ended are ranked, and spelt out, only on request."""

    def __init__(self, config: SearchConfig, device: torch.device) -> None:
        self.parents, self.words, self.totals = list[Tensor](), list[Tensor](), list[Tensor]()
        self.n_best, self.places = config.n_best, torch.arange(config.max_words + 1, device=device)
        self.divisors = length_divisor(self.places + 1, config.length_penalty)

    def add(self, parents: Tensor, words: Tensor, totals: Tensor) -> None:
        self.parents.append(parents)
        self.words.append(words)
        self.totals.append(totals)

    def beat(self, totals: Tensor) -> bool:
        """Whether no open caption can win any more, since ``totals`` only fall."""
        return bool((totals / self.divisors[-1] <= self._ranked()[0][:, -1:]).all())

    def best(self) -> Found:
        scores, ends = self._ranked()
        parents = _table(self.parents)
        _, steps, beams = parents.shape
        before = (parents + (self.places[:steps, None] - 1) * beams).clamp(min=0).flatten(1)
        path = [ends]
        for _ in range(steps - 1):
            path.append(before.gather(1, path[-1]))
        backwards = (
            _table(self.words).view(len(ends), 1, -1).take_along_dim(torch.stack(path, -1), -1)
        )
        back = (ends // beams)[..., None] - self.places  # how far each word is from the end
        tokens = backwards.gather(-1, back.clamp(min=0))
        return Found(tokens.masked_fill((back < 0) | scores.isneginf()[..., None], PAD), scores)

    def _ranked(self) -> tuple[Tensor, Tensor]:
        scores = _table(self.totals) / self.divisors[: len(self.totals), None]
        scores = scores.where(_table(self.words) == END, -torch.inf).flatten(1)
        if (lacking := self.n_best - scores.size(1)) <= 0:
            return scores.topk(self.n_best)
        scores, ends = scores.sort(descending=True)
        return F.pad(scores, (0, lacking), value=-torch.inf), F.pad(ends, (0, lacking))


def _table(steps: list[Tensor]) -> Tensor:
    """``[images, steps, beams]``. With very few words, the first steps have fewer beams."""
    beams = steps[-1].size(1)
    return torch.stack(
        [x if x.size(1) == beams else F.pad(x, (0, beams - x.size(1))) for x in steps], 1
    )
