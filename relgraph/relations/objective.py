"""The loss that trains a relation head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Batch

from relgraph.errors import InputError
from relgraph.geometry import sides
from relgraph.graph import UNKNOWN
from relgraph.nn import RelationHead
from relgraph.nn.reranker import pair_features
from relgraph.relations.config import RelationStageConfig
from relgraph.training.stage import Term

TEXT_ONLY_RATE = 0.3  # of boxes are read by their text vector alone, as a name that is new would be


class RelationObjective(nn.Module):
    """Cross-entropy over predicates and background, split in two so that each part has a weight.

    The parts are which predicate an annotated pair has, and whether a pair is annotated at all. A
    reranker adds its own term.
    """

    def __init__(
        self, network: RelationHead, predicates: Sequence[str], config: RelationStageConfig
    ) -> None:
        super().__init__()
        self.network, self.config = network, config
        self.sided = nn.Buffer(
            torch.tensor(["left" in name or "right" in name for name in predicates])
        )

    def forward(self, batch: Batch) -> dict[str, Term]:
        hidden = torch.rand_like(batch.label, dtype=torch.float32) < self.config.unknown_rate
        xyxy, mirror = self._augment(batch)
        given = {"x": batch.x} if self.network.feature_channels else {}
        if self.network.word_channels:
            given["words"] = self.network.words[batch.label] * ~hidden[:, None]
            hidden = hidden | (torch.rand_like(hidden, dtype=torch.float32) < TEXT_ONLY_RATE)
        if self.network.joint_regions:
            given |= {
                "scene": batch.scene,
                "scene_xyxy": _mirrored(batch.scene_xyxy, mirror[:, None]),
            }
        if self.config.blind_rate and "x" in given:
            seen = torch.rand(batch.num_graphs, device=xyxy.device) >= self.config.blind_rate
            given["x"] = batch.x * seen[batch.batch, None]
            if "scene" in given:
                given["scene"] = batch.scene * seen[:, None, None]
        pairs = torch.cat([batch.edge_index, batch.unrelated_index], dim=1)
        label = batch.label.masked_fill(hidden, UNKNOWN)
        logits = self.network(label, xyxy, pairs, batch.batch, **given)
        if list(logits.shape) != (shape := [pairs.size(1), len(self.sided) + 1]):
            raise InputError(
                f"a relation head must return [pairs, predicates + 1], here {shape}, "
                f"not {list(logits.shape)}"
            )
        triples = len(batch.predicate)
        predicate = F.cross_entropy(
            logits[:triples, :-1],
            batch.predicate,
            reduction="sum",
            label_smoothing=self.config.label_smoothing,
        )
        related = logits[:, :-1].logsumexp(-1) - logits[:, -1]  # log odds
        unrelated = batch.unrelated_weight * F.softplus(related[triples:])
        background = F.softplus(-related[:triples]).sum() + unrelated.sum()
        every = triples + batch.unrelated_weight.sum()
        terms = {
            "predicate": Term(predicate, triples),
            "background": Term(background, every, self.config.background_weight),
        }
        if reranker := self.network.reranker:
            features = pair_features(batch.x, batch.scene, batch.edge_index, batch.batch)
            total = reranker.loss(logits[:triples], features, batch.predicate)
            terms["features"] = Term(total, triples)
        return terms

    def _augment(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the boxes, jittered and mirrored, and which images are mirrored."""
        xyxy = batch.xyxy
        noise = (self.config.jitter * torch.randn_like(xyxy)).clamp(-0.45, 0.45)
        xyxy = xyxy + noise * sides(xyxy).tile(2)
        mirror = torch.rand(batch.num_graphs, device=xyxy.device) < self.config.mirror_rate
        mirror[batch.batch[batch.edge_index[0, self.sided[batch.predicate]]]] = False
        return _mirrored(xyxy, mirror[batch.batch]), mirror


def _mirrored(xyxy: Tensor, mirror: Tensor) -> Tensor:
    x1, y1, x2, y2 = xyxy.unbind(-1)
    return torch.where(mirror[..., None], torch.stack([-x2, y1, -x1, y2], dim=-1), xyxy)
