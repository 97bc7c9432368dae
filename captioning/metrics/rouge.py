"""ROUGE-L (Lin, 2004)."""

from collections.abc import Sequence

from captioning.metrics.ngrams import Words

BETA = 1.2


def rouge_l(candidate: Words, references: Sequence[Words]) -> float:
    """The F-measure of the best precision and the best recall, which two references may give."""
    common = [_longest_common_subsequence(candidate, text) for text in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(candidate)
    recall = max(
        shared / len(text) for shared, text in zip(common, references, strict=True) if text
    )
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision)


def _longest_common_subsequence(a: Words, b: Words) -> int:
    above = [0] * (len(b) + 1)
    for word in a:
        row = [0]
        for j, other in enumerate(b):
            row.append(above[j] + 1 if word == other else max(above[j + 1], row[j]))
        above = row
    return above[-1]
