"""Percentile bootstrap intervals over images."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from captioning.data.tokenizer import tokenize
from captioning.metrics.scores import bleu_counts, bleu_of_counts, cider_d, rouge_l

METRICS = ("CIDEr", "Bleu_4", "ROUGE_L")
RESAMPLES = 2000


def image_statistics(
    captions: Sequence[str], references: Sequence[Sequence[str]]
) -> dict[str, list[Any]]:
    """For each metric, each image's part in it. CIDEr-D's n-gram weights are the whole set's."""
    ours = [tokenize(caption) for caption in captions]
    theirs = [[tokenize(text) for text in texts] for texts in references]
    return {
        "CIDEr": cider_d(ours, theirs),
        "Bleu_4": list(map(bleu_counts, ours, theirs)),
        "ROUGE_L": list(map(rouge_l, ours, theirs)),
    }


@lru_cache(maxsize=1)
def draw_counts(images: int) -> np.ndarray:
    """How often each image is drawn: ``[1 + RESAMPLES, images]``. Row 0 is the set itself.

    Sets of one size get the same draws, which is what pairs two models' resamples.
    """
    counts = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), RESAMPLES)
    return np.vstack([np.ones(images), counts])


def resample(statistics: Mapping[str, Sequence[Any]]) -> dict[str, np.ndarray]:
    """Each metric on each row of :func:`draw_counts`. BLEU is no mean, so its counts are summed."""
    images = len(statistics["CIDEr"])
    sums = {name: draw_counts(images) @ np.array(statistics[name]) for name in METRICS}
    bleu = np.array([bleu_of_counts(counts)[-1] for counts in sums["Bleu_4"].tolist()])
    return {name: bleu if name == "Bleu_4" else sums[name] / images for name in METRICS}


def estimate(seeds: Sequence[np.ndarray]) -> dict[str, Any]:
    """The mean over seeds, its 95% interval, and each seed's own value."""
    mean = np.mean(seeds, axis=0)
    low, high = np.quantile(mean[1:], [0.025, 0.975]).tolist()
    each = [float(values[0]) for values in seeds]
    return {"value": float(mean[0]), "low": low, "high": high, "seeds": each}


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """The 95% interval of the mean of one value for each image."""
    found = estimate([draw_counts(len(values)) @ np.array(values) / len(values)])
    return found["low"], found["high"]
