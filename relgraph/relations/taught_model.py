"""The relation model that ``relgraph teach`` makes: the starter's, frozen, with taught layers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Data

from relgraph.files import expecting
from relgraph.geometry import PAIR_GEOMETRY_SIZE, pair_geometry
from relgraph.language.english import plain_name
from relgraph.nn.open_motifs import OpenMotifs
from relgraph.regions.config import RegionConfig
from relgraph.regions.taught import LIMITS, TaughtDetector, TaughtObjects
from relgraph.relations.config import RelationConfig
from relgraph.relations.open_model import NEW_PREDICATE_PRIOR, OpenRelationModel, Pairs, Verdicts
from relgraph.runs.folder import Run
from relgraph.selection import THRESHOLDS

CUES = 4
NEVER = -50.0  # the bias of a predicate that has not been learnt, or is left to the starter
GEOMETRY_SCALE = 0.15  # beside the state, which is a unit vector
UNTAUGHT_MERIT = -10.0  # added to the log merit of a predicate that a pair may not have


class TaughtPredicates(nn.Module):
    """For each predicate, a logistic regression on a pair's state, geometry and taught names.

    Its cues are what the starter says of the predicate's vector, which lies among those of the
    starter's predicates that its examples look like; and the two boxes' scores.
    """

    def __init__(self, predicates: int, names: int, network: OpenMotifs) -> None:
        super().__init__()
        features = network.related.in_features + PAIR_GEOMETRY_SIZE + 2 * names
        self.vectors = nn.Buffer(torch.zeros(predicates, network.keys.in_features))
        self.trust = nn.Buffer(torch.zeros(predicates, CUES))
        self.weight = nn.Buffer(torch.zeros(predicates, features))
        self.bias = nn.Buffer(torch.full((predicates,), NEVER))

    def forward(self, x: Tensor, cues: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias) + (cues * self.trust).sum(-1)


class TaughtModel(OpenRelationModel):
    """Gives the taught predicates to pairs of taught names. Any other pair gets the starter's.

    The starter's weights are never changed, so nothing is forgotten. Its classes and predicates
    come first in ``labels``, whose key ``taught`` has the rest of what is needed.
    """

    taught: TaughtDetector

    def __init__(
        self, run: Run, config: RelationConfig, labels: Mapping[str, Any] | None = None
    ) -> None:
        with expecting(run.path, "a taught model"):
            super().__init__(run, config, labels)
            record = self.labels["taught"]
            likeness, predicates = dict(record["names"]), record["predicates"]
            wanted = {name: name for name in likeness if name not in record["left_to_namer"]}
            self._relates, self._base_threshold = (
                bool(record["relates"]),
                float(record["threshold"]),
            )
            self._taught_columns = [self.label_map.predicates[plain_name(p)] for p in predicates]
        self.taught = TaughtDetector(
            TaughtObjects(len(likeness)), likeness, config.predict.any_object, wanted
        )
        self.taught_predicates = TaughtPredicates(len(predicates), len(likeness), self.network)
        self._taught_classes, self._own_classes = (
            torch.tensor(list(map(self.label_map.class_number, names)), dtype=torch.long)
            for names in (likeness, wanted)
        )

    def _network(self, supplied: dict[str, Any]) -> OpenMotifs:
        return super()._network(supplied | {"predicates": self.labels["taught"]["base_predicates"]})

    @property
    def weights(self) -> nn.Module:
        parts = {"objects": self.taught.objects, "predicates": self.taught_predicates}
        return nn.ModuleDict({"network": self.network} | parts)

    def _is_users(self, name: str) -> bool:
        return name in map(plain_name, self.taught.likeness)

    def detector_settings(self, settings: RegionConfig) -> RegionConfig:
        """Keep as many boxes as a photo holds, unless the user says otherwise."""
        if self.taught.everyday or settings.preset or settings.detector:
            return settings
        return replace(RegionConfig(attributes=False, **LIMITS), **settings.given())  # type: ignore[arg-type]

    def _own_predicates(self) -> tuple[Tensor, Tensor]:
        vectors, log_prior = super()._own_predicates()
        new = [n for n, column in enumerate(self._taught_columns) if column >= len(vectors)]
        priors = log_prior.new_full((len(new),), NEW_PREDICATE_PRIOR).log()
        taught = self.taught_predicates.vectors[new].to(vectors)
        return torch.cat([vectors, taught]), torch.cat([log_prior, priors])

    @torch.no_grad()
    def pair_inputs(self, graph: Data, pairs: Pairs) -> tuple[Tensor, Tensor, Tensor]:
        """Return the inputs of :class:`TaughtPredicates`, and which pairs have two taught names."""
        ends = pairs.edge_index.cpu()
        names = (graph.label.cpu()[:, None] == self._taught_classes).float()[ends]
        geometry = GEOMETRY_SCALE * pair_geometry(*graph.xyxy.cpu().float()[ends])
        x = torch.cat([F.normalize(pairs.states).float().cpu(), geometry, *names], -1)

        vectors = self.taught_predicates.vectors.to(pairs.states)
        prior = vectors.new_full((len(vectors),), NEW_PREDICATE_PRIOR).log()
        evidence = self.network.evidence(pairs.states, vectors, prior, pairs.box_scores)
        holds, share, related, weaker, stronger = evidence.float().cpu().unbind(-1)
        return x, torch.stack([holds, share, related, weaker + stronger], -1), names.any(-1).all(0)

    def judge(self, graph: Data, pairs: Pairs) -> Verdicts:
        """Let a taught predicate win where it is likely, or where the starter would keep none."""
        merit, score, salience = super().judge(graph, pairs)
        asked = torch.tensor(self._columns) if self._asked else torch.arange(len(self.predicates))
        is_taught = asked[:, None] == torch.tensor(self._taught_columns)  # [asked, taught]
        x, cues, both_taught = self.pair_inputs(graph, pairs)
        chance = (
            self.taught_predicates(x, cues).sigmoid() * both_taught[:, None]
        ) @ is_taught.T.float()

        barred = self._barred(graph, pairs, asked, is_taught)
        score = score.masked_fill(barred | (score < self._base_threshold), 0)
        settings, best = self.config.predict, chance.amax(-1, keepdim=True)
        is_kept = ((score > 0) & (salience >= settings.min_salience)).any(-1, keepdim=True)
        wins = (best >= settings.threshold) & ((best >= THRESHOLDS.min_taught_score) | ~is_kept)
        overruled = barred | wins
        return Verdicts(
            chance.log().where(overruled & (chance > 0), merit + UNTAUGHT_MERIT * overruled),
            chance.where(wins, score),
            salience.masked_fill(wins, 1),  # the user marks all that are true
        )

    def _barred(self, graph: Data, pairs: Pairs, asked: Tensor, is_taught: Tensor) -> Tensor:
        """Tell which of the starter's verdicts do not count: ``[E, asked]``.

        Among their own things, the user has marked every relation that they want. That leaves the
        starter only the predicates that are left to it, and any others that are asked for.
        """
        own = torch.isin(graph.label.cpu(), self._own_classes)[pairs.edge_index.cpu()].all(0)
        left = (is_taught & (self.taught_predicates.bias == NEVER)).any(-1)
        if self._asked:
            left |= ~is_taught.any(-1)
        is_new = asked >= len(self.network.log_prior)
        return is_new | (own[:, None] & ~left & self._relates)
