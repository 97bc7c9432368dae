"""What self-critical training takes from a caption's reward, for saying what is not so."""

from collections.abc import Iterable, Sequence

from captioning.config.stages import RewardConfig
from captioning.data.sets import Example
from captioning.data.tokenizer import caption_words
from captioning.steering.outline import Outline
from relgraph.language.english import FUNCTION_WORDS, NUMBERS, participle, singular
from relgraph.language.names import Match, kind_of, match
from relgraph.language.parsing import said_names
from relgraph.language.sentences import count_repeats
from relgraph.selection import all_relations

MIN_BOX_SCORE, MIN_RELATION_SCORE = 0.2, 0.8  # at which the graph vouches for its words
FULL_REFERENCES = 5  # with fewer, it tells less that none of them has a word


def penalties(
    example: Example, captions: Sequence[Sequence[str]], config: RewardConfig
) -> list[float]:
    """Price each of an image's captions.

    True boxes decide about their classes. Any other name, and a person's, must be like one in the
    references or the graph, which must also have each further word.
    """
    graph, true, texts = example.graph(), example.objects, example.image.captions
    references = [caption_words(text, ()) for text in texts]
    boxes = [box for box in Outline.of_graph(graph).objects if box.score >= MIN_BOX_SCORE]
    names = {box.label for box in boxes}.union(*map(said_names, references))
    present = true.present(example.image.file_name, texts) if true else set()
    predicates = (r.predicate.split() for r in all_relations(graph, MIN_RELATION_SCORE))
    attributes = (words for box in boxes for words in box.attributes)
    supported = set[str]().union(*map(_claims, (*references, *predicates, *attributes)))
    unsupported = config.unsupported * min(len(references) / FULL_REFERENCES, 1)

    def is_invented(name: str) -> bool:
        if true and (classes := true.meant_by(name)) and kind_of(name) != "people":
            return classes.isdisjoint(present)
        return all(match(name, other) < Match.RELATED for other in names)

    def price(words: Sequence[str]) -> float:
        said = said_names(words, true.names if true else ())
        others = _claims(words) - supported - _claims(" ".join(said).split())
        invented, repeats = sum(map(is_invented, said)), count_repeats(words)
        return config.invented * invented + unsupported * len(others) + config.repeats * repeats

    return list(map(price, captions))


def _claims(words: Iterable[str]) -> set[str]:
    """Return the words that can be false, each in one form for all of its inflections."""
    return {participle(singular(w)) for w in words if w not in FUNCTION_WORDS or w in NUMBERS}
