"""Words and their numbers."""

from collections import Counter
from collections.abc import Iterable, Sequence

from captioning.data.tokenizer import detokenize

PAD, START, END, UNK = range(4)
SPECIAL = ("<pad>", "<start>", "<end>", "<unk>")
SLOTS = tuple(f"<word{number}>" for number in range(1, 9))
"""A steerable model's first words. Each stands in for a word of the graph that it lacks."""


class Vocabulary:
    """``foreign`` marks one whose English words are only left from the run that it began as."""

    def __init__(self, words: Sequence[str], foreign: bool = False) -> None:
        self.words, self.foreign = list(words), foreign
        self.numbers = {word: number for number, word in enumerate(words, start=len(SPECIAL))}

    @classmethod
    def build(cls, captions: Iterable[Sequence[str]], min_count: int) -> "Vocabulary":
        counts = Counter(word for caption in captions for word in caption)
        kept = [
            word for word, count in counts.items() if count >= min_count and word not in SPECIAL
        ]
        return cls(sorted(kept, key=lambda word: (-counts[word], word)))

    def including(self, words: Iterable[str]) -> "Vocabulary":
        """This vocabulary, with those of ``words`` that it lacks at its end."""
        new = [word for word in dict.fromkeys(words) if word not in self.numbers]
        return Vocabulary([*self.words, *new], self.foreign) if new else self

    @property
    def english(self) -> bool:
        return "a" in self.numbers and "the" in self.numbers and not self.foreign

    def __len__(self) -> int:
        return len(SPECIAL) + len(self.words)

    def tokens(self, words: Sequence[str]) -> list[int]:
        return [self.numbers.get(word, UNK) for word in words]

    def encode(self, words: Sequence[str], max_words: int) -> list[int]:
        """The tokens to predict. A caption that is cut gets no end token, since it did not end."""
        tokens = self.tokens(words[:max_words])
        return tokens if len(words) > max_words else [*tokens, END]

    def spell(self, tokens: Iterable[int]) -> list[str]:
        return [self.words[token - len(SPECIAL)] for token in tokens if token > UNK]

    def decode(self, tokens: Iterable[int]) -> str:
        return detokenize(self.spell(tokens))
