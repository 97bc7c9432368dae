"""The starter's kind of relation model: it scores any predicate, and its scores are calibrated."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data

from relgraph.graph import UNKNOWN
from relgraph.nn.open_motifs import EVIDENCE, OpenMotifs
from relgraph.relations.model import Prediction, RelationModel
from relgraph.relations.predicates import in_ing_form, predicate_vectors

NEW_PREDICATE_PRIOR = 0.02  # how often captions are taken to use a word that the model lacks
ALIAS_PENALTY = 0.01  # so that "next to" wins where "near" is asked about too


class Pairs(NamedTuple):
    """Some of a graph's pairs, as the network has encoded them."""

    edge_index: Tensor
    states: Tensor
    box_scores: Tensor
    """``[2, E]``."""


class Verdicts(NamedTuple):
    """Each is ``[E, predicates]``."""

    merit: Tensor
    """The log of what ranks each triplet."""
    score: Tensor
    salience: Tensor


class OpenRelationModel(RelationModel):
    """A relation model whose network is :class:`OpenMotifs`."""

    network: OpenMotifs
    _asked: tuple[Tensor, Tensor] | None = None  # the vectors and log priors of other predicates

    def _network(self, supplied: dict[str, Any]) -> OpenMotifs:
        classes, predicates, width = map(supplied.pop, ("classes", "predicates", "width"))
        channels = self.labels["predicate_channels"]
        return OpenMotifs(classes, predicates, channels, hidden_channels=width, **supplied)

    def _is_users(self, name: str) -> bool:
        return False

    def _ask(self, numbers: list[int]) -> None:
        vectors, log_prior = (part[numbers] for part in self._own_predicates())
        aliases = [in_ing_form(word) not in self.names.predicates for word in self.predicates]
        log_prior = log_prior - ALIAS_PENALTY * log_prior.new_tensor(aliases)
        if new := [place for place, number in enumerate(numbers) if number == UNKNOWN]:
            vectors[new] = predicate_vectors([self.predicates[place] for place in new]).to(vectors)
            log_prior[new] = math.log(NEW_PREDICATE_PRIOR)
        self._columns, self._asked = numbers, (vectors, log_prior)

    def _own_predicates(self) -> tuple[Tensor, Tensor]:
        """Return the vectors and log priors of ``names.predicates``."""
        return self.network.predicate_vectors, self.network.log_prior

    @torch.no_grad()
    def output_layers(self) -> dict[str, Tensor]:
        """Return the weights with which a plain :class:`Motifs` ranks predicates as this does."""
        vectors, log_prior = self._asked or self._own_predicates()
        fit, related = self.network.keys(vectors).chunk(2, -1)[0], self.network.related
        weight = torch.cat([fit[:, 1:], -related.weight])
        bias = torch.cat([fit[:, 0] + log_prior, -related.bias])
        pair, names = weight.tensor_split([self.config.model.width], -1)
        return {"head.3.weight": pair, "head.3.bias": bias, "pair_bias.weight": names}

    @torch.no_grad()
    def encoded(self, graph: Data) -> Iterator[Pairs]:
        """Encode the graph's pairs, a part of them at a time."""
        scores = graph.score if "score" in graph else torch.ones(len(graph.label))
        for given in self._parts(graph):
            states, pairs = self.network.states(**given), given["edge_index"]
            yield Pairs(pairs, states, scores.to(states)[pairs])

    @torch.no_grad()
    def evidence(self, pairs: Pairs) -> tuple[Tensor, Tensor, Tensor]:
        """Return what :meth:`OpenMotifs.calibrated` reads."""
        vectors, log_prior = (x.to(pairs.states) for x in self._asked or self._own_predicates())
        evidence = self.network.evidence(pairs.states, vectors, log_prior, pairs.box_scores)
        return evidence, pairs.states, vectors

    def judge(self, graph: Data, pairs: Pairs) -> Verdicts:
        """Score each predicate for some of the graph's pairs."""
        evidence, *others = self.evidence(pairs)
        odds = self.network.calibrated(evidence, *others)
        _, log_prior = self._asked or self._own_predicates()
        rarity = self.config.predict.balance * (log_prior - self.network.log_prior.min())
        said = evidence[..., EVIDENCE.index("related")] + evidence[..., EVIDENCE.index("share")]
        merit = said - rarity.to(said) + F.logsigmoid(odds[..., 0])
        return Verdicts(merit.float().cpu(), *odds.sigmoid().float().cpu().unbind(-1))

    def probabilities(self, graph: Data) -> Iterator[Tensor]:
        return (self.judge(graph, pairs).merit.exp() for pairs in self.encoded(graph))

    def predict(self, graph: Data) -> Prediction:
        """Choose each pair's predicate, among those that pass the threshold if any does."""
        parts = []
        for pairs in self.encoded(graph):
            merit, score, salience = self.judge(graph, pairs)
            likely = score >= self.config.predict.threshold
            best = merit.where(likely | ~likely.any(-1, keepdim=True), -math.inf).argmax(-1)
            parts.append((best, *(x[torch.arange(len(best)), best] for x in (score, salience))))
        return Prediction(*map(torch.cat, zip(*parts, strict=True)))
