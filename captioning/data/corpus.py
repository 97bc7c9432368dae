"""The images that a stage learns from, and their captions as tokens."""

from array import array
from collections.abc import Sequence
from itertools import pairwise

import torch

from captioning.data.batch import CaptionBatch, SceneBatch, collate_captions, collate_scenes
from captioning.data.sets import Example, graphs_of
from captioning.data.vocabulary import Vocabulary
from relgraph.graph import Names, is_finite


class Corpus:
    """Tokens lie in one flat array, which stays small and which loader processes can share."""

    def __init__(
        self,
        examples: Sequence[Example],
        vocabulary: Vocabulary,
        max_words: int,
        cells: bool,
        names: Names | None = None,
    ) -> None:
        self.examples, self.vocabulary, self.cells, self.names = examples, vocabulary, cells, names
        self._tokens = array("H" if len(vocabulary) <= 2**16 else "I")
        self._token_offsets, self._caption_offsets = array("q", [0]), array("q", [0])
        for example in examples:
            for words in example.words():
                self._tokens.extend(vocabulary.encode(words, max_words))
                self._token_offsets.append(len(self._tokens))
            self._caption_offsets.append(len(self._token_offsets) - 1)

    def __len__(self) -> int:
        return len(self.examples)

    def scenes(self, images: Sequence[int]) -> SceneBatch:
        examples = [self.examples[image] for image in images]
        scenes = collate_scenes([example.graph() for example in examples], self.cells, self.names)
        if not (is_finite(scenes.x) and is_finite(scenes.pos)):
            graphs_of(examples)  # names the image; checking each one would double the time
        return scenes

    def batch(self, images: Sequence[int]) -> CaptionBatch:
        captions = collate_captions(list(map(self.captions, images)))
        return CaptionBatch(self.scenes(images), captions, torch.tensor(images))

    def captions(self, image: int) -> list[list[int]]:
        first, last = self._caption_offsets[image : image + 2]
        bounds = self._token_offsets[first : last + 1]
        return [self._tokens[start:stop].tolist() for start, stop in pairwise(bounds)]
