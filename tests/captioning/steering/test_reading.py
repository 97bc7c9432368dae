"""Reading sentences back into graphs, and the plain sentence."""

import random

import pytest

from captioning.steering.outline import Object, Outline, Relation
from captioning.steering.plain import plain_sentence
from captioning.steering.reading import is_faithful
from relgraph.language.names import ATTRIBUTES, default_names, default_numbering


def outline_of(objects, relations=(), closed=True):
    """An object is "attributes name". A mark before it or a predicate: ! stated, ? not wanted."""

    def marks(text):
        return {"wanted": "?" not in text, "stated": "!" in text}

    def parsed(text):
        *attributes, name = (tuple(word.split("_")) for word in text.lstrip("!?").split())
        return Object(name, tuple(attributes), **marks(text))

    edges = (Relation(a, (*p.lstrip("!?").split(),), b, **marks(p)) for a, p, b in relations)
    return Outline(tuple(map(parsed, objects)), tuple(edges), closed)


COLLAR = outline_of(["dog", "blue collar"], [(0, "wearing", 1)])
SIGN = outline_of(["!blue wooden sign", "?pole", "?sky"], [(0, "?hanging on", 1)], closed=False)
VASE = outline_of(["table", "vase", "?flower"], [(0, "!on", 1), (2, "?in", 1)], closed=False)
DOGS = outline_of(["two dogs", "man"], [(0, "chases", 1)])
RIDER = outline_of(["man", "?brown horse", "?beach"], [(0, "?riding", 1)], closed=False)


@pytest.mark.parametrize(
    ("outline", "sentence"),
    [
        (COLLAR, "a dog wearing a blue collar"),
        (COLLAR, "the dog wears a blue collar"),
        (COLLAR, "there is a dog that is wearing a blue collar"),
        (SIGN, "a wooden blue sign"),
        (SIGN, "a blue wooden sign on a pole"),
        (VASE, "a table is on a vase and a flower is in the vase"),
        (RIDER, "a man rides a brown pony"),
        (outline_of(["two dogs", "skis"], [(0, "on", 1)]), "two dogs are on skis"),
        (outline_of(["cup_of_tea", "c++"], [(0, "w/", 1)]), "a cup of tea w/ a c++"),
    ],
)
def test_faithful_sentences(outline, sentence):
    assert is_faithful(sentence.split(), outline)


@pytest.mark.parametrize(
    ("outline", "sentence", "fault"),
    [
        (COLLAR, "a person wearing a blue collar is walking a dog", "another subject"),
        (COLLAR, "a blue collar wearing a dog", "reversed"),
        (COLLAR, "a blue dog wearing a collar", "the attribute has moved"),
        (COLLAR, "a red dog wearing a blue collar", "a further attribute"),
        (COLLAR, "a dog and a blue collar", "no relation"),
        (COLLAR, "a dog holding a blue collar", "another predicate"),
        (COLLAR, "a dog is not wearing a blue collar", "denied"),
        (COLLAR, "a dog wearing a blue collar runs", "a further verb"),
        (COLLAR, "a dog wearing a blue collar and a", "unfinished"),
        (COLLAR, "two dogs wearing a blue collar", "a plural"),
        (COLLAR, "a dog are wearing a blue collar", "no agreement"),
        (COLLAR, "dog wearing blue collar", "no articles"),
        (SIGN, "a blue and white traffic sign next to a wooden sign", "split in two"),
        (SIGN, "a blue wooden sign and a red sign", "a twin"),
        (SIGN, "a red and blue wooden sign", "a deleted attribute"),
        (SIGN, "a blue wooden sign on a building", "a deleted box"),
        (SIGN, "a blue wooden sign in the sky", "a deleted relation"),
        (VASE, "a vase on a table", "as it was before"),
        (VASE, "a table sitting on a vase", "more than was stated"),
        (VASE, "a table on a vase on the table", "both ways"),
        (RIDER, "a man riding a white horse", "another colour"),
        (RIDER, "a man riding two horses", "one too many"),
        (RIDER, "a young man riding a horse", "not in the graph"),
        (SIGN, "a blue wooden sign under a pole", "another preposition"),
        (RIDER, "a man holding a horse", "another verb"),
        (RIDER, "there is the man", "no such sentence"),
        (RIDER, "a horse riding a man", "a guess reversed"),
        (outline_of(["man", "horse"]), "a man riding a horse", "unrelated"),
        (DOGS, "two dogs chases a man", "no agreement"),
        (DOGS, "two dogs are chases a man", "two verbs"),
        (outline_of(["water"]), "a water", "not countable"),
        (outline_of(["size_5_valve"]), "a 5 size 5 valve", "in pieces"),
    ],
)
def test_unfaithful_sentences(outline, sentence, fault):
    assert not is_faithful(sentence.split(), outline), fault


def test_required_words_may_come_in_but_nothing_else():
    for sentence, faithful in (
        ("a dog wearing a blue collar in a park", True),
        ("a dog wearing a blue collar in a dog park", False),
        ("a blue collar wearing a dog in a park", False),
        ("a dog wearing a blue collar runs in a park", False),
    ):
        assert is_faithful(sentence.split(), COLLAR, [("park",)]) == faithful, sentence
    assert plain_sentence(COLLAR, [("park",)])[-5:] == ["and", "there", "is", "a", "park"]


@pytest.mark.parametrize(
    ("objects", "relations", "sentence"),
    [
        (["table", "old vase"], [(0, "on", 1)], "a table is on an old vase"),
        (["two dogs", "grass"], [(0, "eats", 1)], "two dogs are eating the grass"),
        (["dog", "dog"], [(0, "chases", 1)], "a dog chases another dog"),
        (["plate", "rice"], [(0, "with", 1)], "a plate has rice"),
        (["man", "girl"], [(0, "with", 1)], "a man is with a girl"),
        (["jeans", "hole"], [(0, "has", 1)], "jeans have a hole"),
        (["red skis", "hat"], [], "there are red skis and a hat"),
        (
            ["man", "horse", "hat", "beach"],
            [(0, "wearing", 2), (0, "riding", 1), (1, "on", 3)],
            "a man is wearing a hat and is riding a horse and the horse is on a beach",
        ),
    ],
)
def test_the_plain_sentence(objects, relations, sentence):
    outline = outline_of(objects, relations)
    assert " ".join(plain_sentence(outline)) == sentence
    assert is_faithful(sentence.split(), outline)


@pytest.mark.parametrize("seed", range(5))
def test_a_plain_sentence_reads_back_as_its_own_triple_and_not_as_the_reverse(seed):
    rng = random.Random(seed)
    for _ in range(200):
        first, second = (name.replace(" ", "_") for name in rng.sample(default_names().names, 2))
        objects = [f"{rng.choice(ATTRIBUTES[:27])} {first}", second]
        predicate = rng.choice(default_numbering().predicates)
        words = plain_sentence(outline := outline_of(objects, [(0, predicate, 1)]))
        assert is_faithful(words, outline), words
        assert not is_faithful(words, outline_of(objects, [(1, predicate, 0)])), words
