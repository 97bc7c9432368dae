"""Counting n-grams."""

from collections import Counter
from collections.abc import Sequence

Words = Sequence[str]
ORDERS = range(1, 5)


def ngrams(words: Words, n: int) -> Counter[tuple[str, ...]]:
    return Counter(tuple(words[i : i + n]) for i in range(len(words) - n + 1))
