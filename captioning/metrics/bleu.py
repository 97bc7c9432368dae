"""BLEU (Papineni et al., 2002)."""

import math
from collections import Counter
from collections.abc import Sequence

from captioning.metrics.ngrams import ORDERS, Words, ngrams


def bleu(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> list[float]:
    """Corpus BLEU-1 to BLEU-4, against the closest reference length; ties go to the shorter."""
    matched, proposed = Counter[int](), Counter[int]()
    reference_length = 0
    for candidate, texts in zip(candidates, references, strict=True):
        reference_length += min((abs(len(text) - len(candidate)), len(text)) for text in texts)[1]
        for n in ORDERS:
            counts, allowed = ngrams(candidate, n), Counter[tuple[str, ...]]()
            for text in texts:
                allowed |= ngrams(text, n)
            matched[n] += (counts & allowed).total()
            proposed[n] += counts.total()
    brevity = math.exp(min(0, 1 - reference_length / max(proposed[1], 1)))
    precisions = [matched[n] / max(proposed[n], 1) for n in ORDERS]
    return [brevity * math.prod(precisions[:n]) ** (1 / n) for n in ORDERS]
