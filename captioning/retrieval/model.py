"""CEDAR's network, put together from a config."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captioning.config.retrieval import CedarConfig
from captioning.data.batch import SceneBatch
from captioning.data.vocabulary import Vocabulary
from captioning.retrieval.batch import Texts
from captioning.retrieval.concepts import ConceptGraph
from captioning.retrieval.consensus import Consensus
from captioning.retrieval.encoders import ImageEncoder, TextEncoder


class Embedding(NamedTuple):
    """Unit vectors at each level. Without a consensus level, the fused is the instance level."""

    fused: Tensor
    instance: Tensor
    consensus: Tensor | None = None
    attention: Tensor | None = None  # [rows, concepts]; each row sums to 1


class Cedar(nn.Module):
    """Embeds images and sentences apart, so that one dot product scores a pair.

    The consensus vector is the attention-weighted sum of the concepts. Fusion lays the two levels
    end to end, scaled so that a pair's score is a weighted mean of the two levels' cosines.
    """

    def __init__(
        self,
        config: CedarConfig,
        channels: int,
        predicates: int,
        vocabulary: Vocabulary,
        graph: ConceptGraph | None,
    ) -> None:
        super().__init__()
        width, dropout, settings = config.width, config.dropout, config.consensus
        self.image = ImageEncoder(
            channels, width, predicates, config.gcn_layers, dropout, config.feature_dropout
        )
        self.text = TextEncoder(
            len(vocabulary), width, config.text_layers, config.heads, config.feedforward, dropout
        )
        self.share = settings.share
        self.consensus = graph and Consensus(
            graph, vocabulary, width, settings.layers, settings.sharpness, settings.prior
        )

    def concepts(self) -> Tensor | None:
        """What both ``embed`` methods take. It changes only with the weights."""
        return self.consensus(self.text.embedding) if self.consensus else None

    def embed_images(self, scenes: SceneBatch, concepts: Tensor | None) -> Embedding:
        instance = _unit(self.image(scenes))
        if not self.consensus or concepts is None:
            return Embedding(instance, instance)
        return self._fuse(instance, self.consensus.of_images(instance, concepts), concepts)

    def embed_texts(self, texts: Texts, concepts: Tensor | None) -> Embedding:
        instance = _unit(self.text(texts))
        if not self.consensus or concepts is None:
            return Embedding(instance, instance)
        return self._fuse(instance, self.consensus.of_texts(instance, concepts, texts), concepts)

    def _fuse(self, instance: Tensor, attention: Tensor, concepts: Tensor) -> Embedding:
        consensus = _unit(attention @ concepts)
        fused = torch.cat([(1 - self.share) ** 0.5 * instance, self.share**0.5 * consensus], -1)
        return Embedding(fused, instance, consensus, attention)


def _unit(rows: Tensor) -> Tensor:
    return F.normalize(rows.float(), dim=-1)
