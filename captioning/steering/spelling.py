"""Giving a user's names, attributes and predicates back as they were written."""

from collections.abc import Iterable, Mapping, Sequence

from torch_geometric.data import HeteroData

from captioning.data.tokenizer import detokenize, visible, words_of
from captioning.data.vocabulary import UNK, Vocabulary
from captioning.steering.outline import in_phrases
from relgraph.graph import EDGE, attribute_words, box_names
from relgraph.language.english import Words, plural
from relgraph.language.names import listed_number


def spellings(texts: Iterable[str], vocabulary: Vocabulary) -> dict[Words, str]:
    """Map each phrase, and its plural, to its written form, where its words do not give it."""
    found: dict[Words, str] = {}
    for text in map(visible, texts):
        if not (words := words_of(text)):
            continue
        written = text.lower() if _only_capitalised(text, vocabulary) else text
        if written == detokenize(words):
            continue
        for phrase in (words, plural(words)):
            if phrase[-1].startswith(words[-1]):
                form = written + phrase[-1].removeprefix(words[-1])
                found = {phrase: form} | found
    return found


def as_written(words: Sequence[str], forms: Mapping[Words, str]) -> str:
    """Join a caption's words, with the phrases of ``forms`` as the user wrote them."""
    return detokenize(forms.get(part, part[0]) for part in in_phrases(words, forms))


def _only_capitalised(text: str, vocabulary: Vocabulary) -> bool:
    """Whether its capitals are no part of its spelling: "Traffic Light" or "RED", but not "USB"."""
    words = text.split()
    signs = any(w != w.lower() and not w.replace("-", "").isalpha() for w in words)  # C++
    if signs or any(len(word) == 1 and word.isupper() for word in words[1:]):  # Gate A
        return False
    if not text.isupper():
        return all(word[1:] == word[1:].lower() for word in words)
    tokens = vocabulary.tokens(text.lower().split())
    known = len(tokens) == len(words) and UNK not in tokens
    return known or listed_number(text.lower()) is not None


def texts_of(graph: HeteroData) -> list[str]:
    """List the names, attributes and predicates that a graph uses."""
    predicates = graph[EDGE].predicate.unique().tolist()
    texts = box_names(graph) + [word for words in attribute_words(graph) for word in words]
    return texts + [graph.names.predicates[number] for number in predicates]
