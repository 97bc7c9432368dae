"""All the metrics that need no Java."""

import sys
from collections.abc import Sequence
from statistics import fmean

from captioning.data.tokenizer import tokenize
from captioning.metrics.bleu import bleu
from captioning.metrics.cider import cider_d
from captioning.metrics.rouge import rouge_l


def score_captions(
    captions: Sequence[str], references: Sequence[Sequence[str]]
) -> dict[str, float]:
    """Score one caption for each image, with pycocoevalcap's keys and scale."""
    ours = list(map(_words, captions))
    theirs = [tuple(map(_words, texts)) for texts in references]
    return {f"Bleu_{n}": score for n, score in enumerate(bleu(ours, theirs), start=1)} | {
        "ROUGE_L": fmean(map(rouge_l, ours, theirs)),
        "CIDEr": fmean(cider_d(ours, theirs)),
    }


def _words(caption: str) -> tuple[str, ...]:
    """With one copy of each word, however many captions hold it."""
    return tuple(map(sys.intern, tokenize(caption)))
