import itertools
import math
import random
from collections import Counter
from functools import cache

import pytest
import torch

from captioning.config import SearchConfig
from captioning.data.vocabulary import END, PAD, START
from captioning.search.beam import beam_search
from captioning.search.decode import decode
from captioning.search.sampling import sample
from captioning.search.steppers import Ensemble, primary_share

WORDS = (4, 5, 6)
CPU = torch.device("cpu")


@cache
def log_probs(image, prefix):
    """A language model in which every image and prefix has a distribution of its own."""
    rng = random.Random(f"{image} {prefix}")
    return torch.tensor([rng.gauss(-(token == END), 2) for token in range(7)]).log_softmax(0)


class Toy:
    def __init__(self, images):
        self.rows = [(image, ()) for image in images]

    def step(self, last):
        pairs = zip(self.rows, last.flatten().tolist(), strict=True)
        self.rows = [(image, (*prefix, token)) for (image, prefix), token in pairs]
        return torch.stack([log_probs(*row) for row in self.rows]).view(*last.shape, -1)

    def select(self, rows):
        self.rows = [self.rows[row] for row in rows]


def search(images, config, how=beam_search, **options):
    tokens, scores = how(Toy(images), len(images), config, CPU, **options)
    return [[tuple(t for t in row if t != PAD) for row in own] for own in tokens.tolist()], scores


def score(image, tokens, alpha):
    total = sum(log_probs(image, (START, *tokens[:i]))[token] for i, token in enumerate(tokens))
    return float(total) / ((5 + len(tokens)) ** alpha / (5 + 1) ** alpha)


def repeats(tokens, n):
    grams = [tokens[i : i + n] for i in range(len(tokens) - n + 1)]
    return len(grams) - len(set(grams))


@pytest.mark.parametrize(
    "settings",
    [
        *({"length_penalty": alpha} for alpha in (0, 0.7, 1, 4)),
        {"min_words": 3},
        {"repeat_ngram": 1, "min_words": 2},
        {"repeat_ngram": 2, "length_penalty": 4},
        {"repeat_ngram": 1, "repeat_penalty": 0.5, "length_penalty": 4},
    ],
)
def test_a_wide_beam_equals_exhaustive_search(settings):
    config = SearchConfig(beam_size=108, n_best=3, max_words=4, **settings)
    lengths = range(config.min_words, 5)
    every = [(*words, END) for n in lengths for words in itertools.product(WORDS, repeat=n)]

    def judge(image, tokens):
        cost = repeats(tokens, config.repeat_ngram or 9) * (config.repeat_penalty or 1e9)
        alpha = config.length_penalty
        return score(image, tokens, alpha) - cost / ((5 + len(tokens)) / 6) ** alpha

    found, scores = search(range(12), config)
    for image in range(12):
        best = sorted(every, key=lambda tokens: -judge(image, tokens))[:3]
        assert found[image] == best
        assert scores[image].tolist() == pytest.approx([judge(image, t) for t in best], rel=1e-5)


def test_greedy_search_equals_a_plain_loop_and_a_beam_of_one():
    def greedy(image):
        tokens = ()
        while END not in tokens:
            allowed = WORDS if not tokens else (END,) if len(tokens) == 5 else (*WORDS, END)
            tokens += (max(allowed, key=log_probs(image, (START, *tokens)).__getitem__),)
        return [tokens]

    config, expected = SearchConfig(beam_size=1, max_words=5), list(map(greedy, range(20)))
    assert search(range(20), config)[0] == expected
    found, scores = search(range(20), config, sample, greedy=True, samples=2)
    assert [own[:1] for own in found] == expected
    plain = [[score(image, tokens, 0.7) for tokens in own] for image, own in enumerate(found)]
    torch.testing.assert_close(scores, torch.tensor(plain))


def test_alone_equals_in_a_batch():
    config = SearchConfig(beam_size=3, n_best=2, max_words=6)
    assert search(range(20), config)[0] == [search([image], config)[0][0] for image in range(20)]


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 3}, {"top_k": 2}, {"top_p": 0.7, "temperature": 2}]
)
@pytest.mark.parametrize("image", range(3))
def test_samples_follow_the_reshaped_distribution(image, settings):
    config = SearchConfig("sample", max_words=1, **settings)
    odds = {word: math.exp(log_probs(image, (START,))[word] / config.temperature) for word in WORDS}
    kept = {}
    for word in sorted(odds, key=odds.get, reverse=True)[: config.top_k]:
        if sum(kept.values()) < config.top_p * sum(odds.values()):
            kept[word] = odds[word]
    counts = Counter(tokens[0] for tokens in search([image], config, sample, samples=4000)[0][0])
    assert counts.keys() <= kept.keys()
    for word, weight in kept.items():
        assert counts[word] / 4000 == pytest.approx(weight / sum(kept.values()), abs=0.03)


def test_an_ensemble_averages_probabilities():
    ensemble = Ensemble([Toy([0]), Toy([1])])
    ensemble.step(torch.tensor([[START]]))
    ensemble.select(torch.tensor([0, 0]))
    expected = [sum(log_probs(i, (START, word)).exp() for i in (0, 1)) / 2 for word in (4, 5)]
    torch.testing.assert_close(
        ensemble.step(torch.tensor([[4, 5]])).exp()[0], torch.stack(expected)
    )


def test_the_fusion_rules():
    p1, p2 = [0.5, 0.25, 0.25], [0.1, 0.1, 0.8]
    entropy = -sum(p * math.log(p) for p in p1)
    kl = sum(q * math.log(q / p) for p, q in zip(p1, p2, strict=True))
    for fusion, alpha in {
        "fixed": 0.3,
        "entropy": 1 - entropy / math.log(3),
        "kl": 1 / (1 + kl),
    }.items():
        found = primary_share(*torch.tensor([p1, p2]).log(), SearchConfig(fusion=fusion, alpha=0.3))
        assert found.item() == pytest.approx(alpha, abs=1e-6)


def test_duplex_settings_reach_the_search(build, batch):
    model = build(decoder="lstm", duplex={})
    model.refiner.out.weight.data *= 50

    def scores(**settings):
        return decode([(model, batch.scenes)], SearchConfig(max_words=4, **settings)).scores

    torch.testing.assert_close(scores(alpha=1), scores(fusion="primary"))
    others = [scores(fusion=f) for f in ("fixed", "entropy", "kl", "primary")] + [
        scores(mask_draft=False)
    ]
    assert not any(torch.allclose(a, b) for a, b in itertools.combinations(others, 2))
