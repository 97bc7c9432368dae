"""CIDEr-D (Vedantam et al., 2015)."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from captioning.metrics.ngrams import ORDERS, Words, ngrams

SIGMA = 6


def cider_d(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> list[float]:
    """Each image's score: ten times the clipped tf-idf cosine, with a penalty on unequal lengths.

    Document frequencies come from these references, so one image alone scores 0, and the scores of
    parts of a set cannot be averaged.
    """
    documents = Counter(
        gram
        for texts in references
        for gram in {gram for text in texts for n in ORDERS for gram in ngrams(text, n)}
    )

    def weigh(words: Words, n: int) -> dict[tuple[str, ...], float]:
        return {
            gram: count * math.log(len(references) / max(documents[gram], 1))
            for gram, count in ngrams(words, n).items()
        }

    scores = []
    for candidate, texts in zip(candidates, references, strict=True):
        ours = {n: weigh(candidate, n) for n in ORDERS}
        similarities = (
            _clipped_cosine(ours[n], weigh(text, n))
            * math.exp(-((len(candidate) - len(text)) ** 2) / (2 * SIGMA**2))
            for text in texts
            for n in ORDERS
        )
        scores.append(10 * fmean(similarities))
    return scores


def _clipped_cosine(
    ours: dict[tuple[str, ...], float], theirs: dict[tuple[str, ...], float]
) -> float:
    shared = sum(
        min(ours[gram], weight) * weight for gram, weight in theirs.items() if gram in ours
    )
    return shared and shared / (math.hypot(*ours.values()) * math.hypot(*theirs.values()))
