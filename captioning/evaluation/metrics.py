"""The caption metrics that need no Java, equal to pycocoevalcap's, and their intervals.

To add a metric, write a function like :func:`rouge`, and list it in ``METRICS``. ``captioning
score``, ``captioning eval`` and training's validation then report it.
"""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean

import numpy as np

from captioning.data.tokenizer import tokenize
from relgraph.intervals import RESAMPLES
from relgraph.language.english import word_set

Words = Sequence[str]
Gram = tuple[str, ...]

ORDERS = range(1, 5)  # of the n-grams in BLEU and CIDEr-D
SIGMA = 6  # CIDEr-D's tolerance of unequal lengths, in words
BETA = 1.2  # how much more ROUGE-L weighs recall than precision


def bleu(captions: Sequence[Words], references: Sequence[Sequence[Words]]) -> dict[str, float]:
    """Corpus BLEU-1 to 4 (Papineni et al., 2002), by the closest length; ties go to the shorter."""
    totals = np.sum(list(map(bleu_counts, captions, references)), axis=0).tolist()
    return {f"Bleu_{n}": score for n, score in zip(ORDERS, bleu_of_counts(totals), strict=True)}


def rouge(captions: Sequence[Words], references: Sequence[Sequence[Words]]) -> dict[str, float]:
    return {"ROUGE_L": fmean(map(rouge_l, captions, references))}


def cider(captions: Sequence[Words], references: Sequence[Sequence[Words]]) -> dict[str, float]:
    return {"CIDEr": fmean(cider_d(captions, references))}


METRICS = (bleu, rouge, cider)
"""Each takes the words of every image's caption and of its references, and names its scores."""


def score_captions(
    captions: Sequence[str], references: Sequence[Sequence[str]]
) -> dict[str, float]:
    """Score one caption for each image by every metric, with pycocoevalcap's keys and scale."""
    words = tokenized(captions, references)
    return {name: score for metric in METRICS for name, score in metric(*words).items()}


def image_ciders(captions: Sequence[str], references: Sequence[Sequence[str]]) -> list[float]:
    return cider_d(*tokenized(captions, references))


def tokenized(
    captions: Sequence[str], references: Sequence[Sequence[str]]
) -> tuple[Sequence[Words], Sequence[Sequence[Words]]]:
    def words(text: str) -> Words:
        return tuple(map(sys.intern, tokenize(text)))  # one copy of each word saves memory

    return list(map(words, captions)), [tuple(map(words, texts)) for texts in references]


def ngrams(words: Words, n: int) -> Counter[Gram]:
    return Counter(zip(*(words[start:] for start in range(n)), strict=False))


def bleu_counts(candidate: Words, texts: Sequence[Words]) -> list[int]:
    """Count what BLEU sums over images: reference length, n-grams matched and proposed."""
    matched, proposed = [], []
    for n in ORDERS:
        counts, allowed = ngrams(candidate, n), Counter[Gram]()
        for text in texts:
            allowed |= counts & ngrams(text, n)
        matched.append(allowed.total())
        proposed.append(counts.total())
    _, length = min((abs(len(text) - len(candidate)), len(text)) for text in texts)
    return [length, *matched, *proposed]


def bleu_of_counts(totals: Sequence[float]) -> list[float]:
    length, matched, proposed = totals[0], totals[1 : 1 + len(ORDERS)], totals[1 + len(ORDERS) :]
    brevity = math.exp(min(0, 1 - length / max(proposed[0], 1)))
    precisions = [hits / max(tries, 1) for hits, tries in zip(matched, proposed, strict=True)]
    return [brevity * math.prod(precisions[:n]) ** (1 / n) for n in ORDERS]


def cider_d(candidates: Sequence[Words], references: Sequence[Sequence[Words]]) -> list[float]:
    """Each image's CIDEr-D (Vedantam et al., 2015).

    It is ten times the clipped tf-idf cosine, with a penalty on unequal lengths.

    Document frequencies come from these references, so one image alone scores 0, and the scores of
    parts of a set cannot be averaged.
    """
    documents = Counter(
        gram
        for texts in references
        for gram in {gram for text in texts for n in ORDERS for gram in ngrams(text, n)}
    )

    def weigh(words: Words, n: int) -> dict[Gram, float]:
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


def _clipped_cosine(ours: dict[Gram, float], theirs: dict[Gram, float]) -> float:
    shared = sum(
        min(ours[gram], weight) * weight for gram, weight in theirs.items() if gram in ours
    )
    return shared and shared / (math.hypot(*ours.values()) * math.hypot(*theirs.values()))


def rouge_l(candidate: Words, references: Sequence[Words]) -> float:
    """ROUGE-L (Lin, 2004). The best precision and the best recall may come from two references."""
    common = [_longest_common_subsequence(candidate, text) for text in references]
    if not any(common):
        return 0.0
    precision = max(common) / len(candidate)
    recall = max(
        shared / len(text) for shared, text in zip(common, references, strict=True) if text
    )
    return (1 + BETA**2) * precision * recall / (recall + BETA**2 * precision)


def _longest_common_subsequence(a: Words, b: Words) -> int:
    """A row of the usual table is one integer, with a 0 where the row rises (Hyyrö, 2004)."""
    places = defaultdict[str, int](int)
    for place, word in enumerate(b):
        places[word] |= 1 << place
    row = ones = (1 << len(b)) - 1
    for word in a:
        matched = row & places.get(word, 0)
        row = ((row + matched) | (row - matched)) & ones
    return len(b) - row.bit_count()


# English articles and prepositions, less those that often end a sentence ("looking up", "outside").
BAD_ENDINGS = word_set(
    "a an the in on at of with for to from by into onto upon near under over through across "
    "against along among between beside behind towards toward before after during without"
)


def describe_captions(captions: Sequence[str]) -> dict[str, float]:
    """Measure their variety, length and unfinished endings, which needs no references."""
    texts = [tokenize(caption) for caption in captions]
    return {f"distinct_{n}": _distinct(texts, n) for n in (1, 2)} | {
        "mean_length": fmean(map(len, texts)),
        "bad_endings": fmean(bool(words) and words[-1] in BAD_ENDINGS for words in texts),
    }


def _distinct(texts: Sequence[Words], n: int) -> float:
    """The number of different n-grams, as a share of all."""
    counts = Counter(gram for words in texts for gram in ngrams(words, n).elements())
    return len(counts) / max(counts.total(), 1)


@lru_cache(maxsize=1)
def draw_counts(images: int) -> np.ndarray:
    """Draw the bootstrap's counts of each image: ``[1 + RESAMPLES, images]``.

    Row 0 is the set itself. Sets of one size get the same draws, which pairs two models' scores.
    """
    counts = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), RESAMPLES)
    return np.vstack([np.ones(images), counts])


def interval(resamples: np.ndarray) -> tuple[float, float]:
    """Return the 95% percentile interval of a score on each row of :func:`draw_counts`."""
    low, high = np.quantile(resamples[1:], [0.025, 0.975]).tolist()
    return low, high


def mean_interval(values: Sequence[float]) -> tuple[float, float]:
    """Return the 95% interval of the mean of one value for each image."""
    return interval(draw_counts(len(values)) @ np.array(values) / len(values))
