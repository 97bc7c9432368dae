"""What captions are like, whatever their references."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from captioning.data.tokenizer import tokenize
from captioning.metrics.ngrams import Words, ngrams

# English articles and prepositions, less those that often end a sentence ("looking up", "outside").
_DANGLING = (
    "a an the in on at of with for to from by into onto upon near under over through across "
    "against along among between beside behind towards toward before after during without"
)
BAD_ENDINGS = frozenset(_DANGLING.split())


def describe_captions(captions: Sequence[str]) -> dict[str, float]:
    texts = [tokenize(caption) for caption in captions]
    return {f"distinct_{n}": _distinct(texts, n) for n in (1, 2)} | {
        "mean_length": fmean(map(len, texts)),
        "bad_endings": fmean(bool(words) and words[-1] in BAD_ENDINGS for words in texts),
    }


def _distinct(texts: Sequence[Words], n: int) -> float:
    """The number of different n-grams, as a share of all."""
    counts = Counter(gram for words in texts for gram in ngrams(words, n).elements())
    return len(counts) / max(counts.total(), 1)
