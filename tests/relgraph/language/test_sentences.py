import pytest

from relgraph.language.parsing import said_names
from relgraph.language.sentences import as_sentences, clauses, count_repeats, with_verb


@pytest.mark.parametrize(
    ("fragment", "sentence"),
    [
        ("the man wearing a shirt", "the man is wearing a shirt"),
        ("two dogs running in a field", "two dogs are running in a field"),
        ("a man wearing a hat riding a horse", "a man wearing a hat is riding a horse"),
        ("the man on a horse", "the man is on a horse"),
        ("the plate with a fork", "the plate has a fork"),
        ("a kitchen with a stove", "there is a kitchen with a stove"),
        ("a cat in front of a door", "there is a cat in front of a door"),
        ("a pizza that is on a plate", "a pizza is on a plate"),
        ("two benches and a tree", "there are two benches and a tree"),
        ("a dog runs in the snow", "a dog runs in the snow"),
        ("a man in a hat is fishing", "a man in a hat is fishing"),
    ],
)
def test_a_fragment_gets_a_verb_once(fragment, sentence):
    assert with_verb(fragment.split()) == with_verb(sentence.split()) == sentence.split()


def test_clauses_part_only_where_a_new_subject_has_a_verb():
    text = "a man and a boy are holding a bat and a ball and a dog is running"
    assert [len(clause) for clause in clauses(text.split())] == [12, 4]


@pytest.mark.parametrize(
    ("caption", "count"),
    [
        ("a plate with pizza and pizza", 1),
        ("a fridge is open in the fridge", 1),
        ("a bathroom with two sinks and a sink", 1),
        ("a black and black dog with a dog", 2),
        ("a black dog and a brown dog", 0),
        ("a dog chasing another dog", 0),
        ("a tennis player with a tennis racket on a tennis court", 0),
        ("two buses parked side by side", 0),
    ],
)
def test_repeats(caption, count):
    assert count_repeats(caption.split()) == count


def test_a_modifier_is_no_object():
    text = "a baby elephant and two hot dogs at a train station"
    assert said_names(text.split()) == ["elephant", "hot dogs", "train station"]


@pytest.mark.parametrize(
    ("caption", "text"),
    [
        ("a dog. the dog is wet", "A dog. The dog is wet."),
        ("iPhone on a 2.5 m table", "iPhone on a 2.5 m table."),
        ("été à Paris!", "Été à Paris!"),
        ("一只狗", "一只狗。"),
    ],
)
def test_captions_as_sentences(caption, text):
    assert as_sentences(caption) == as_sentences(text) == text
