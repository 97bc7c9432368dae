import itertools
import random
from dataclasses import dataclass

import pytest
import torch

from captioning.config import SearchConfig
from captioning.data.vocabulary import END, PAD, START
from captioning.search.beam import beam_search

WORDS = (4, 5, 6)


def log_probs(image, prefix):
    """A language model in which every image and prefix has a distribution of its own."""
    rng = random.Random(f"{image} {prefix}")
    return torch.tensor(
        [rng.gauss(-1 if token == END else 0, 2) for token in range(7)]
    ).log_softmax(0)


@dataclass
class Prefixes:
    rows: list

    def select(self, rows):
        return Prefixes([self.rows[row] for row in rows])


def search(images, config):
    def step(last, state):
        rows = [
            (i, (*p, token))
            for (i, p), token in zip(state.rows, last.flatten().tolist(), strict=True)
        ]
        return torch.stack([log_probs(*row) for row in rows]).view(*last.shape, -1), Prefixes(rows)

    start = Prefixes([(image, ()) for image in images for _ in range(config.beam_size)])
    tokens, scores = beam_search(step, start, len(images), config, torch.device("cpu"))
    return [tuple(t for t in row if t != PAD) for row in tokens.tolist()], scores.tolist()


def score(image, tokens, alpha):
    total = sum(log_probs(image, (START, *tokens[:i]))[token] for i, token in enumerate(tokens))
    return float(total) / ((5 + len(tokens)) ** alpha / (5 + 1) ** alpha)


@pytest.mark.parametrize("alpha", [0, 0.7, 1, 4])
def test_a_wide_beam_equals_exhaustive_search(alpha):
    every = [(*words, END) for n in range(1, 5) for words in itertools.product(WORDS, repeat=n)]
    best = [max(every, key=lambda tokens: score(image, tokens, alpha)) for image in range(12)]
    found, scores = search(
        range(12), SearchConfig(beam_size=108, length_penalty=alpha, max_words=4)
    )
    assert len(set(map(len, best))) > 1
    assert found == best
    assert scores == pytest.approx(
        [score(i, tokens, alpha) for i, tokens in enumerate(best)], rel=1e-5
    )


def test_a_beam_of_one_is_greedy():
    def greedy(image):
        tokens = ()
        while END not in tokens:
            allowed = WORDS if not tokens else (END,) if len(tokens) == 5 else (*WORDS, END)
            tokens += (max(allowed, key=log_probs(image, (START, *tokens)).__getitem__),)
        return tokens

    assert search(range(20), SearchConfig(beam_size=1, max_words=5))[0] == list(
        map(greedy, range(20))
    )


def test_alone_equals_in_a_batch():
    config = SearchConfig(beam_size=3, max_words=6)
    assert search(range(20), config)[0] == [search([image], config)[0][0] for image in range(20)]
