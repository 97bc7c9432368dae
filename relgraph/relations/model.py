"""A trained MOTIFS network together with its names and settings."""

from pathlib import Path

import torch
from torch import Tensor

from relgraph.graph import Names
from relgraph.io.files import expecting
from relgraph.nn import Motifs
from relgraph.relations.config import RelationConfig
from relgraph.relations.data import LabelMap
from relgraph.relations.frequency import Frequencies
from relgraph.runtime import default_device
from relgraph.settings import load_config
from relgraph.training.run import Run

STARTER = Path(__file__).parent.parent / "starter"


class RelationModel:
    def __init__(self, run: Run, config: RelationConfig) -> None:
        """Build an untrained model for the data that ``run`` has recorded."""
        self.run, self.config = run, config
        with expecting(run.path, "a relation run"):
            labels = run.read("labels")
            self.names = Names(tuple(labels["classes"]), tuple(labels["predicates"]))
            self.frequencies = Frequencies(self.names, labels["counts"])
        self.label_map = LabelMap(self.names, config.labels)
        self.network = Motifs(
            len(self.names.classes),
            len(self.names.predicates),
            config.model.width,
            config.model.dropout,
        )

    @classmethod
    def load(cls, path: str | Path | None = None) -> "RelationModel":
        run = Run(STARTER if path is None else path, "relations")
        model = cls(run, load_config(RelationConfig, run.config))
        run.load_weights(model.network)
        model.network.to(default_device()).eval()
        return model

    @torch.no_grad()
    def predict(
        self, label: Tensor, xyxy: Tensor, edge_index: Tensor, batch: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return each pair's best predicate, and the probability that the pair has it.

        Balancing (logit adjustment; Menon et al., 2021) moves probability between predicates, and
        leaves the probability that a pair is related at all as it was.
        """
        device = self.network.embedding.weight.device
        batch = torch.zeros_like(label) if batch is None else batch
        logits = self.network(*(t.to(device) for t in (label, xyxy, edge_index, batch))).cpu()
        related = 1 - logits.softmax(-1)[:, -1]
        balanced = logits[:, :-1] - self.config.predict.balance * self.frequencies.prior.log()
        probability, predicate = balanced.softmax(-1).max(-1)
        return predicate, related * probability
