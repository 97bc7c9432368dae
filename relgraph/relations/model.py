"""A trained MOTIFS network together with its names and settings."""

from pathlib import Path

import torch
from torch import Tensor

from relgraph.graph import Names
from relgraph.io.files import expecting
from relgraph.nn import Motifs
from relgraph.regions.config import DetectorConfig, RegionConfig
from relgraph.relations.config import RelationConfig
from relgraph.relations.data import LabelMap
from relgraph.relations.frequency import Frequencies
from relgraph.runtime import default_device
from relgraph.settings import load_config
from relgraph.training.run import Run

STARTER = Path(__file__).parent.parent / "starter"
PAIRS_AT_ONCE = 50_000


class RelationModel:
    def __init__(self, run: Run, config: RelationConfig) -> None:
        """Build an untrained model for the data that ``run`` has recorded."""
        self.run, self.config = run, config
        with expecting(run.path, "a relation run"):
            labels = run.read("labels")
            self.names = Names(tuple(labels["classes"]), tuple(labels["predicates"]))
            self.frequencies = Frequencies(self.names, labels["counts"])
            channels = labels.get("feature_channels", 0)
        self.backbone = config.model.backbone if channels else None
        """The backbone whose features the boxes must carry; None if the model reads none."""
        self.label_map = LabelMap(self.names, config.labels)
        self.network = Motifs(
            len(self.names.classes),
            len(self.names.predicates),
            config.model.width,
            config.model.dropout,
            channels,
        )

    @classmethod
    def load(cls, path: str | Path | None = None) -> "RelationModel":
        run = Run(STARTER if path is None else path, "relations")
        model = cls(run, load_config(RelationConfig, run.config))
        run.load_weights(model.network)
        model.network.to(default_device()).eval()
        return model

    def regions(self, config: DetectorConfig) -> DetectorConfig:
        """Extend ``config`` so that the boxes it finds get the features that this model reads."""
        if self.backbone is None:
            return config
        return RegionConfig(**{"grid": 0, **vars(config), "backbone": self.backbone})

    @torch.no_grad()
    def probabilities(
        self,
        label: Tensor,
        xyxy: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        x: Tensor | None = None,
    ) -> Tensor:
        """Return the probability of each predicate for each pair; the rest is the background's.

        Balancing (logit adjustment; Menon et al., 2021) moves probability between predicates, and
        leaves the probability that a pair is related at all as it was.
        """
        like = self.network.embedding.weight
        batch = torch.zeros_like(label) if batch is None else batch
        label, batch, xyxy = label.to(like.device), batch.to(like.device), xyxy.to(like)
        x = x.to(like) if self.backbone and x is not None else None
        logits = torch.cat(
            [
                self.network(label, xyxy, pairs, batch, x).cpu()
                for pairs in edge_index.to(like.device).split(PAIRS_AT_ONCE, dim=1)
            ]
        )
        related = (1 - logits.softmax(-1)[:, -1:]).clamp(min=1e-20)  # at 0, all would tie
        balanced = logits[:, :-1] - self.config.predict.balance * self.frequencies.prior.log()
        return (related * balanced.softmax(-1)).float()

    def predict(
        self,
        label: Tensor,
        xyxy: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        x: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return each pair's best predicate, and the probability that the pair has it."""
        probability, predicate = self.probabilities(label, xyxy, edge_index, batch, x).max(-1)
        return predicate, probability
