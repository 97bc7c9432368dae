"""CEDAR's consensus level: concepts that know their neighbours, and attention over them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captioning.data.vocabulary import Vocabulary
from captioning.retrieval.batch import Texts
from captioning.retrieval.concepts import ConceptGraph
from relgraph.graph import Direction
from relgraph.nn import GatedGCN


class Consensus(nn.Module):
    r"""Embeds the concepts, and gives an image or a sentence a distribution over them.

    .. math::
        z = \mathrm{GatedGCN}(\mathrm{word\ embeddings}), \quad
        a^v = \mathrm{softmax}_k \, \lambda \cos(W_v v, z_k), \quad
        a^t = (1 - \alpha) \, \mathrm{softmax}_k \, \lambda \cos(W_t t, z_k) + \alpha \, u

    The gates see each edge's strength. :math:`\lambda` is ``sharpness``, :math:`\alpha` is
    ``prior``, and :math:`u` is uniform over the concepts that the sentence names. A sentence that
    names none has attention alone.
    """

    def __init__(
        self,
        graph: ConceptGraph,
        vocabulary: Vocabulary,
        width: int,
        layers: int,
        sharpness: float,
        prior: float,
    ) -> None:
        super().__init__()
        self.sharpness, self.prior = sharpness, prior
        self.propagate = GatedGCN(width, width, 1, layers, edge_dim=1)
        self.image_query, self.text_query = nn.Linear(width, width), nn.Linear(width, width)

        tokens = torch.tensor([vocabulary.numbers[word] for word in graph.words])
        numbers = torch.arange(len(tokens))
        concept_of = torch.full((len(vocabulary),), len(tokens)).index_put((tokens,), numbers)
        pairs, strength = graph.tensors()
        direction = [Direction.FORWARD] * len(strength) + [Direction.SELF] * len(tokens)
        # The run records the graph, so none of this is saved with the weights.
        self.tokens = nn.Buffer(tokens, persistent=False)
        self.concept_of = nn.Buffer(concept_of, persistent=False)  # one past the last: no concept
        self.edge_index = nn.Buffer(torch.cat([pairs, numbers.expand(2, -1)], 1), persistent=False)
        self.direction = nn.Buffer(torch.tensor(direction), persistent=False)
        self.strength = nn.Buffer(F.pad(strength, (0, len(tokens)), value=1), persistent=False)

    def forward(self, embedding: nn.Embedding) -> Tensor:
        """Each concept's unit vector: ``[concepts, width]``."""
        z = self.propagate(
            embedding(self.tokens),
            self.edge_index,
            direction=self.direction,
            edge_attr=self.strength,
        )
        return F.normalize(z.float(), dim=-1)

    def of_images(self, images: Tensor, concepts: Tensor) -> Tensor:
        return self._attend(self.image_query(images), concepts)

    def of_texts(self, sentences: Tensor, concepts: Tensor, texts: Texts) -> Tensor:
        attention = self._attend(self.text_query(sentences), concepts)
        named = attention.new_zeros(len(texts), len(concepts) + 1)
        named.index_put_((texts.owner, self.concept_of[texts.tokens]), named.new_ones(()))
        named = named[:, :-1]
        count = named.sum(-1, keepdim=True)
        return attention.lerp(named / count.clamp(min=1), self.prior * (count > 0))

    def _attend(self, queries: Tensor, concepts: Tensor) -> Tensor:
        cosines = F.normalize(queries.float(), dim=-1) @ concepts.T
        return (self.sharpness * cosines.float()).softmax(-1)
