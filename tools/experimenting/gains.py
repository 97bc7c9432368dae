"""What one model gains over another on single phrases or questions, over several seeds."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from captioning.evaluation.metrics import draw_counts
from experimenting.bootstrap import estimate
from relgraph.language.parsing import mark_up, parse
from relgraph.text import words_of


def names_a_relation(text: str) -> bool:
    """Whether our parser finds a triple in the text, as in "guy holding a bat"."""
    return bool(parse(mark_up(words_of(text)))[1])


def print_comparison(
    scores: Mapping[str, Tensor], photos: Sequence[str], parts: Mapping[str, Sequence[bool]]
) -> None:
    """Print each model's mean score, and the first one's gain over it, for all rows and each part.

    Args:
        scores: Each model's, ``[seeds, rows]``.
        photos: Each row's. The 95% intervals resample photos, and keep the seeds fixed.
        parts: Which rows belong to each.
    """
    names, photo = np.unique(photos, return_inverse=True)
    draws = draw_counts(len(names))[:, photo]
    for part, chosen in ({"all": [True] * len(photos)} | dict(parts)).items():
        weights, first = draws * np.array(chosen), None
        print(f"{part} ({sum(chosen):,})")
        for model, rows in scores.items():
            seeds = 100 * (rows.numpy() @ weights.T) / weights.sum(1).clip(min=1)
            line = f"  {model}: {_shown(seeds)}"
            if first is None:
                first = seeds.mean(0)
            else:
                line += f"; the first gains {_shown([first - seeds.mean(0)])}"
            print(line)


def _shown(seeds: Sequence[np.ndarray] | np.ndarray) -> str:
    found = estimate(list(seeds))
    each = (
        f", seeds {' '.join(f'{value:.1f}' for value in found['seeds'])}" if len(seeds) > 1 else ""
    )
    return f"{found['value']:.1f} ({found['low']:.1f} to {found['high']:.1f}){each}"
