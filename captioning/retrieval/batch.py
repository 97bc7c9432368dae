"""Retrieval's batches. Sentences lie beside the scenes, and are encoded without them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from captioning.data.batch import SceneBatch
from captioning.data.corpus import Corpus
from captioning.data.packing import Packing, length_mask
from relgraph.runtime import Movable


@dataclass
class Texts(Movable):
    """Sentences packed one after another."""

    tokens: Tensor  # [rows]
    owner: Tensor  # [rows]; each one's sentence
    position: Tensor  # [rows]
    packing: Packing  # rows to [sentences, longest]
    vectors: Tensor | None = None  # [sentences, channels], by the backbone's text encoder

    @classmethod
    def collate(cls, sentences: Sequence[Sequence[int]], vectors: Tensor | None = None) -> "Texts":
        mask = length_mask(torch.tensor([len(tokens) for tokens in sentences]))
        tokens = torch.tensor([token for tokens in sentences for token in tokens])
        owner, position = mask.nonzero().unbind(-1)
        return cls(tokens, owner, position, Packing.from_mask(mask), vectors)

    def __len__(self) -> int:
        return self.packing.shape[0]


class PairCorpus(Corpus):
    """It may also have each caption's vector by the backbone, in the captions' order."""

    vectors: Tensor | None = None

    def vectors_of(self, images: Sequence[int]) -> Tensor | None:
        if self.vectors is None:
            return None
        return self.vectors[[n for i in images for n in range(*self._caption_offsets[i : i + 2])]]


@dataclass
class PairBatch(Movable):
    scenes: SceneBatch
    texts: Texts
    image: Tensor  # [sentences]; the scene that each describes

    @classmethod
    def load(cls, corpus: PairCorpus, images: Sequence[int]) -> "PairBatch":
        captions = [corpus.captions(image) for image in images]
        return cls(
            corpus.scenes(images),
            Texts.collate(
                [tokens for own in captions for tokens in own], corpus.vectors_of(images)
            ),
            torch.repeat_interleave(torch.tensor([len(own) for own in captions])),
        )
