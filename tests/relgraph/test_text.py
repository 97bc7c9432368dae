import pytest
import torch

from relgraph import InputError, embed_text, text
from relgraph.regions import words
from relgraph.regions.config import OWL_VIT


@pytest.fixture
def embedded(monkeypatch, tmp_path):
    """The texts that reach the encoder."""
    seen, embed = [], words.embed_texts
    monkeypatch.setattr(words, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(words, "embed_texts", lambda m, t, r: seen.extend(t) or embed(m, t, r))
    return seen


def test_sentences_and_their_words_are_padded_unit_vectors():
    sentences, each, mask = embed_text(["The red kite!", "kite"])
    assert (sentences.shape, each.shape, sentences.dtype) == ((2, 512), (2, 3, 512), torch.float32)
    assert mask.tolist() == [[True] * 3, [True, False, False]]
    torch.testing.assert_close(each.norm(dim=-1), mask.float(), atol=1e-3, rtol=0)
    assert each[0, 2].equal(each[1, 0]) and each[1, 0].equal(sentences[1])
    assert embed_text("the  red kite").sentences.equal(sentences[:1])
    assert not embed_text("kite red the").sentences.equal(sentences[:1])


def test_a_text_is_embedded_once_on_a_machine(embedded):
    first = embed_text(["a dog", "a cat", "a dog"])
    assert sorted(embedded) == ["a", "a cat", "a dog", "cat", "dog"]
    expected = first.words.clone()
    first.words.zero_()
    assert embed_text(["a dog", "a cat", "a dog"]).words.equal(expected)
    text._in_memory.clear()  # as in another process
    assert embed_text(["a dog", "a cat", "a dog"]).words.equal(expected) and len(embedded) == 5


def test_it_works_under_autocast():
    with torch.autocast("cpu"):
        assert embed_text("a dog").words.dtype == torch.float32


@pytest.mark.parametrize(
    ("texts", "message"),
    [([], "at least one"), ("?!", "has 0 words"), ([3], "a string"), ("a " * 201, "201 words")],
)
def test_bad_texts_are_refused(texts, message):
    with pytest.raises(InputError, match=message):
        embed_text(texts)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.usefixtures("hub", "real_vectors")
def test_the_real_encoder_knows_meanings_and_ignores_padding():
    puppy, dog, bus = embed_text(["a small puppy", "a little dog", "a city bus"]).sentences
    assert puppy @ dog > puppy @ bus + 0.1
    alone, padded = (words.embed_texts(OWL_VIT, ["dog", *more])[0] for more in ([], ["a " * 30]))
    assert torch.cosine_similarity(alone, padded, 0) > 0.999
