import random
from types import SimpleNamespace

import pytest
import torch
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider

from captioning.config.stages import RewardConfig
from captioning.data.readers.catalogue import CaptionedImage
from captioning.data.sets import Example
from captioning.data.vocabulary import END, PAD, UNK, Vocabulary
from captioning.evaluation import official
from captioning.training.reward import NgramReward, Reward
from relgraph import InputError

VOCABULARY = Vocabulary("abcd")


def padded(captions):
    rows = [VOCABULARY.encode(words, 99) for words in captions]
    return torch.tensor([row + [PAD] * (max(map(len, rows)) - len(row)) for row in rows])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_the_reward_equals_pycocoevalcap(seed):
    """x and y are outside the vocabulary, so candidates have <unk> for them."""
    rng, longest = random.Random(seed), [1, 2, 9][seed % 3]

    def sentence():
        return rng.choices("aaabbcdxy", k=rng.randint(1, longest))

    references = [[sentence() for _ in range(rng.randint(1, 5))] for _ in range(12)]
    samples = [[rng.choice([sentence(), own[0]]) for own in references] for _ in range(3)]
    tokens = (
        padded([words for column in samples for words in column]).view(3, 12, -1).transpose(0, 1)
    )
    theirs = {i: [" ".join([*words, "END"]) for words in own] for i, own in enumerate(references)}
    images = torch.randperm(12)[:7]
    for cider, bleu in ((1, 0), (0, 1), (0.5, 2)):
        rewards = NgramReward(references, VOCABULARY, cider, bleu)(images, tokens[images])
        for column, found in zip(samples, rewards.t(), strict=True):
            ours = {
                i: [" ".join([*words, "END"]).replace("x", "?").replace("y", "?")]
                for i, words in enumerate(column)
            }
            expected = cider * Cider().compute_score(theirs, ours)[1]
            expected += bleu * torch.tensor(Bleu().compute_score(theirs, ours, 0)[1][3]).numpy()
            assert found.tolist() == pytest.approx(expected[images].tolist(), abs=1e-4)


def test_the_end_token_counts_and_unk_never_matches():
    reward = NgramReward([[list("abc")], [list("x")], [list("d")]], VOCABULARY, 1, 0)
    ended, cut = reward(torch.tensor([0]), torch.tensor([[[4, 5, 6, END], [4, 5, 6, PAD]]]))[0]
    assert ended == pytest.approx(10) and cut < 8
    assert reward(torch.tensor([1]), torch.tensor([[[UNK, END]]])) == 0


@pytest.fixture
def corpus():
    images = [
        CaptionedImage(str(i), str(i), texts) for i, texts in enumerate([["a b"], ["c", "d"]])
    ]
    return SimpleNamespace(
        examples=[Example([i], 0, None, 0) for i in images], vocabulary=VOCABULARY
    )


def test_a_users_function_gets_text(corpus):
    images, tokens = torch.tensor([1, 0]), padded(["c", "ab", "c", "ab"]).view(2, 2, -1)
    reward = Reward(
        corpus, RewardConfig(), lambda ours, theirs: list(map(list.count, theirs, ours))
    )
    assert reward(images, tokens).tolist() == [[1, 0], [0, 1]]
    with pytest.raises(InputError, match="one finite number for each caption"):
        Reward(corpus, RewardConfig(), lambda ours, theirs: [1])(images, tokens)


def test_spice_is_added_where_it_runs_and_refused_at_once_where_not(corpus, monkeypatch):
    images, tokens = torch.tensor([0]), padded(["ab", "c"])[None]
    monkeypatch.setattr(official, "java_tokens", lambda groups: groups)
    monkeypatch.setattr(official, "run_job", lambda job, groups: [len(g[0]) for g in groups])
    plain, mixed = (Reward(corpus, RewardConfig(spice=w))(images, tokens) for w in (0, 2))
    torch.testing.assert_close(mixed - plain, torch.tensor([[6.0, 2.0]]))
    monkeypatch.undo()
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="SPICE cannot run: Java is not installed"):
        Reward(corpus, RewardConfig(spice=1))
