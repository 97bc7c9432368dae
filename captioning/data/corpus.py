"""The images that a stage learns from, and their captions as tokens."""

from collections.abc import Sequence
from itertools import chain, pairwise

import numpy as np
import torch

from captioning.data.batch import CaptionBatch, SceneBatch, collate_captions, collate_scenes
from captioning.data.sets import Example, graphs_of
from captioning.data.vocabulary import Vocabulary


class Corpus:
    """Tokens lie in one flat array, which stays small and which loader processes can share."""

    def __init__(
        self, examples: Sequence[Example], vocabulary: Vocabulary, max_words: int, cells: bool
    ) -> None:
        self.examples, self.vocabulary, self.cells = examples, vocabulary, cells
        lengths: list[int] = []

        def encode(words: Sequence[str]) -> list[int]:
            tokens = vocabulary.encode(words, max_words)
            lengths.append(len(tokens))
            return tokens

        texts = (words for example in examples for words in example.words())
        self._tokens = np.fromiter(chain.from_iterable(map(encode, texts)), np.int32)
        self._token_offsets = np.cumsum([0, *lengths])
        self._caption_offsets = np.cumsum([0, *(len(e.image.captions) for e in examples)])

    def __len__(self) -> int:
        return len(self.examples)

    def scenes(self, images: Sequence[int]) -> SceneBatch:
        return collate_scenes(graphs_of([self.examples[i] for i in images]), self.cells)

    def batch(self, images: Sequence[int]) -> CaptionBatch:
        captions = collate_captions(list(map(self._captions, images)))
        return CaptionBatch(self.scenes(images), captions, torch.tensor(images))

    def _captions(self, image: int) -> list[list[int]]:
        first, last = self._caption_offsets[image : image + 2]
        bounds = self._token_offsets[first : last + 1]
        return [self._tokens[start:stop].tolist() for start, stop in pairwise(bounds)]
