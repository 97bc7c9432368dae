"""BLEU (Papineni et al., 2002)."""

import math
from collections import Counter
from collections.abc import Sequence

from captioning.metrics.ngrams import ORDERS, Words, ngrams


def bleu(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> list[float]:
    """Corpus BLEU-1 to BLEU-4, against the closest reference length; ties go to the shorter."""
    totals = [0] * (1 + 2 * len(ORDERS))
    for candidate, texts in zip(candidates, references, strict=True):
        totals = [a + b for a, b in zip(totals, bleu_counts(candidate, texts), strict=True)]
    return bleu_of_counts(totals)


def bleu_counts(candidate: Words, texts: Sequence[Words]) -> list[int]:
    """What BLEU sums over images: the reference length, n-grams matched, and n-grams proposed."""
    matched, proposed = [], []
    for n in ORDERS:
        counts, allowed = ngrams(candidate, n), Counter[tuple[str, ...]]()
        for text in texts:
            allowed |= ngrams(text, n)
        matched.append((counts & allowed).total())
        proposed.append(counts.total())
    _, length = min((abs(len(text) - len(candidate)), len(text)) for text in texts)
    return [length, *matched, *proposed]


def bleu_of_counts(totals: Sequence[float]) -> list[float]:
    length, matched, proposed = totals[0], totals[1 : 1 + len(ORDERS)], totals[1 + len(ORDERS) :]
    brevity = math.exp(min(0, 1 - length / max(proposed[0], 1)))
    precisions = [hits / max(tries, 1) for hits, tries in zip(matched, proposed, strict=True)]
    return [brevity * math.prod(precisions[:n]) ** (1 / n) for n in ORDERS]
