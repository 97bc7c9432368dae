"""Saying a user's names, attributes, predicates and required words as they were written.

The captions' tokenizer drops or splits off signs, so "-5" is "5" and "C++" is "c + +" to it. Here
such a word stays whole, and gets its capitals back in the caption.
"""

import unicodedata
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache

from captioning.data.english import DETERMINERS, LINKING, Words, listed_number, plural
from captioning.data.tokenizer import detokenize, tokenize
from captioning.data.vocabulary import UNK, Vocabulary
from relgraph.text import harmless

JOINERS = "\u200c\u200d"  # invisible, but part of a word's spelling


@lru_cache(maxsize=2**14)
def words_of(text: str) -> Words:
    """A phrase's words, in lower case. Punctuation alone has none."""
    if not (tokens := tuple(tokenize(text))) or _spells(tokens, _visible(text)):
        return tokens
    words: list[str] = []
    for part in _visible(text).split():
        words += tokens if _spells(tokens := tuple(tokenize(part)), part) else [part.lower()]
    return tuple(words)


def caption_words(caption: str, names: Collection[str], commas: bool = True) -> list[str]:
    """Tokenize a caption, keeping the words of ``names`` whole, and any ``commas`` as words."""
    split, whole = _with_commas if commas else tokenize, _kept_whole(frozenset(names))
    words, parts, start = list[str](), caption.split(), 0
    for place, part in enumerate(map(str.lower, parts)):
        if word := next((w for w in (part, part.rstrip(".,")) if w in whole), None):
            words += [*split(" ".join(parts[start:place])), word, *split(part.removeprefix(word))]
            start = place + 1
    return words + split(" ".join(parts[start:]))


def spellings(texts: Iterable[str], vocabulary: Vocabulary) -> dict[Words, str]:
    """The written form of each phrase, and of its plural, where its words alone do not give it."""
    found: dict[Words, str] = {}
    for text in map(_visible, texts):
        if not (words := words_of(text)):
            continue
        written = text.lower() if _only_capitalised(text, vocabulary) else text
        if written == detokenize(words):
            continue
        for last in (words[-1], plural(words[-1])):
            if last.startswith(words[-1]):
                phrase, form = (*words[:-1], last), written + last.removeprefix(words[-1])
                found = {phrase: form, as_one_word(phrase): form} | found
    return found


def as_written(words: Sequence[str], forms: Mapping[Words, str]) -> str:
    """Join a caption's words, with the phrases of ``forms`` as the user wrote them."""
    return detokenize(forms.get(part, part[0]) for part in _in_phrases(words, forms))


def garbled(words: Sequence[str], names: Iterable[Words], phrases: Collection[Words]) -> set[Words]:
    """Those of the user's ``names`` that a caption lacks or says in pieces: "5 size 5 valve".

    ``phrases`` are all that it was to say. A default name's words have other uses: "tennis court".
    """
    parts = set(_in_phrases(words, phrases))
    stray = {part[0] for part in parts.difference(phrases)} - DETERMINERS - LINKING
    several = (n for n in names if len(n) > 1 and listed_number(" ".join(n)) is None)
    return {name for name in several if name not in parts or not stray.isdisjoint(name)}


def as_one_word(phrase: Words) -> Words:
    return (detokenize(phrase),)


def _in_phrases(words: Sequence[str], phrases: Collection[Words]) -> Iterator[Words]:
    """Cut ``words`` into the longest of ``phrases`` that fit, and single words."""
    place = 0
    while place < len(words):
        fitting = (phrase for phrase in phrases if tuple(words[place:][: len(phrase)]) == phrase)
        yield (part := max(fitting, key=len, default=(words[place],)))
        place += len(part)


@lru_cache(maxsize=64)
def _kept_whole(names: frozenset[str]) -> set[str]:
    return {word for name in names for word in name.split() if tokenize(word) != [word]}


def _with_commas(text: str) -> list[str]:
    return [word for part in text.split(",") for word in (*tokenize(part), ",")][:-1]


def _visible(text: str) -> str:
    kept = "".join(c for c in text if c in JOINERS or unicodedata.category(c) != "Cf")
    return harmless(" ".join(unicodedata.normalize("NFC", kept).split()))


def _spells(tokens: Words, text: str) -> bool:
    """Whether tokenizing has neither lost nor added anything, spaces included."""
    letters = len(text.replace(" ", ""))
    return sum(map(len, tokens)) == letters and len(detokenize(tokens)) == len(text)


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
