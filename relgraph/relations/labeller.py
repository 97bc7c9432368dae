"""Giving graphs their edges: prune the pairs of boxes, then let MOTIFS name those that remain."""

import hashlib
import json
import logging

import torch
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.geometry import prune_edges
from relgraph.graph import UNKNOWN, set_edges
from relgraph.relations.model import RelationModel

log = logging.getLogger(__name__)


class MotifsLabeller:
    """Each pair that survives pruning keeps its best predicate, if that passes the threshold.

    Classes are matched to the model's by name; one that it never saw counts as "unknown".
    """

    def __init__(self, model: RelationModel) -> None:
        self.model = model
        self._known_unknown = {"unknown"}

    @property
    def name(self) -> str:
        """Names a store's edge set, and changes with anything that could change an edge."""
        model = self.model
        settings = [
            model.config.predict.threshold,
            model.config.predict.balance,
            model.label_map.classes,
        ]
        digest = hashlib.sha256(model.run.weights.read_bytes() + repr(settings).encode())
        return f"motifs-{digest.hexdigest()[:12]}"

    def __call__(self, graph: HeteroData) -> HeteroData:
        """Set the graph's edges in place. Graphs go one by one, so no other can sway the result."""
        boxes = graph["box"]
        self._check_features(graph)
        numbers = [self._class_number(graph.names.of_class(n)) for n in boxes.label.tolist()]
        pairs = prune_edges(boxes.xyxy.cpu())
        predicate, score = self.model.predict(
            torch.tensor(numbers, dtype=torch.long), boxes.xyxy, pairs, x=boxes.x
        )
        keep = score >= self.model.config.predict.threshold
        return set_edges(
            graph, pairs[:, keep], predicate[keep], self.model.names.predicates, score[keep]
        )

    def _check_features(self, graph: HeteroData) -> None:
        model, channels = self.model, graph["box"].x.size(-1)
        if model.backbone is None:
            return
        backbone = json.loads(graph.recipe).get("backbone")
        if (backbone, channels) != (model.backbone, model.network.feature_channels):
            has = f"{channels}-channel features of {backbone or 'another source'}"
            raise InputError(
                f"{model.run.path}: reads {model.network.feature_channels}-channel features of "
                f"{model.backbone}, but the boxes of {graph.image_id} have "
                f"{has if channels else 'no features'}; extract them with that backbone, or use a "
                "model trained without photos"
            )

    def _class_number(self, name: str) -> int:
        number = self.model.label_map.class_number(name)
        if number == UNKNOWN and name not in self._known_unknown:
            self._known_unknown.add(name)
            log.warning(
                "the relation model has no class %r, and goes by such boxes' places alone", name
            )
        return number
