"""MOTIFS for any predicate, with calibrated chances: the starter relation model's network."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from relgraph.nn.motifs import PAIR_RANK, Motifs

EVIDENCE = ("holds", "share", "related", "weaker box", "stronger box")
MIN_BOX_SCORE = 0.01


class PairLogits(NamedTuple):
    related: Tensor
    """The log odds that a caption joins the two boxes, ``[E]``."""
    fit: Tensor
    """How much likelier than usual it is to use each predicate, as a log: ``[E, predicates]``."""
    holds: Tensor
    """The log odds that each predicate is true of them, before calibration."""


class OpenMotifs(Motifs):
    r"""Scores pairs against the text vectors of predicates, in place of a weight for each.

    So a rare predicate learns from those like it, and a new one needs no training. For a pair with
    state :math:`h` and a predicate with vector :math:`t` and frequency :math:`\pi`,

    .. math::
        P(\text{a caption says } t \mid h) \propto \pi \exp(h^\top A t), \qquad
        P(t \text{ is true} \mid h) = \sigma(h^\top B t)

    The predicates compete in the first, and not in the second: a rider also sits on her horse.
    :meth:`calibrated` turns both, with the boxes' scores, into a triplet's score and salience.

    Args:
        predicate_channels: The size of the predicates' text vectors. Put the model's own in
            ``predicate_vectors``, and the logs of their frequencies in ``log_prior``.

    The other arguments, and the shapes, are those of :class:`Motifs`, with ``word_channels``.
    """

    def __init__(
        self, num_classes: int, num_predicates: int, predicate_channels: int, **settings: Any
    ) -> None:
        super().__init__(num_classes, num_predicates, **settings)
        del self.pair_bias
        self.head = self.head[:-1]
        state = self.embedding.embedding_dim + PAIR_RANK
        self.related = nn.Linear(state, 1)
        self.keys = nn.Linear(predicate_channels, 2 * (state + 1))
        # For the score and for the salience: weights of the evidence, the state and the vector.
        self.calibration = nn.Buffer(torch.zeros(2, len(EVIDENCE) + state + predicate_channels + 1))
        self.predicate_vectors = nn.Buffer(torch.zeros(num_predicates, predicate_channels))
        self.log_prior = nn.Buffer(torch.zeros(num_predicates))

    def forward(self, *inputs: Any, **more: Any) -> Tensor:
        related, fit, _ = self.match(self.states(*inputs, **more), self.predicate_vectors)
        return torch.cat([(fit + self.log_prior).log_softmax(-1), -related[:, None]], -1)

    def states(self, label: Tensor, *inputs: Any, **more: Any) -> Tensor:
        """Encode each pair, from :meth:`forward`'s inputs."""
        if len(label) == 0:
            return self.related.weight[:0]
        pair, names = self.encode_pairs(label, *inputs, **more)
        return torch.cat([self.head(pair), names], -1)

    def match(self, states: Tensor, vectors: Tensor) -> PairLogits:
        """Score pairs against the predicates that have these text vectors."""
        fit, holds = (
            F.linear(states, keys[:, 1:], keys[:, 0]) for keys in self.keys(vectors).chunk(2, -1)
        )
        return PairLogits(self.related(states)[:, 0], fit, holds)

    def evidence(
        self, states: Tensor, vectors: Tensor, log_prior: Tensor, box_scores: Tensor
    ) -> Tensor:
        """Return the ``EVIDENCE`` of each triplet: ``[E, predicates, len(EVIDENCE)]``.

        A predicate's share is taken among the model's own, so no score depends on which other
        predicates are asked about. ``box_scores`` is ``[2, E]``.
        """
        related, fit, holds = self.match(states, vectors)
        usual = self.match(states, self.predicate_vectors).fit + self.log_prior
        share = (fit + log_prior - usual.logsumexp(-1, keepdim=True)).clamp(max=0)
        boxes = box_scores.clamp(MIN_BOX_SCORE, 1).log().sort(0).values
        of_pair = (column[:, None].expand_as(fit) for column in (F.logsigmoid(related), *boxes))
        return torch.stack([holds, share, *of_pair], -1)

    def calibrated(self, evidence: Tensor, states: Tensor, vectors: Tensor) -> Tensor:
        """Return the log odds that each triplet is true, and is mentioned: ``[E, predicates, 2]``.

        This is a logistic regression on the evidence, the pair's state and the predicate's vector.
        """
        sizes = [len(EVIDENCE), states.size(1), vectors.size(1), 1]
        of_evidence, of_pair, of_predicate, bias = self.calibration.T.split(sizes)
        return evidence @ of_evidence + (states @ of_pair)[:, None] + vectors @ of_predicate + bias
