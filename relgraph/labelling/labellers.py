"""What a labeller is, the one that uses MOTIFS, and how one is chosen."""

import hashlib
from pathlib import Path
from typing import Protocol

from torch_geometric.data import HeteroData
from torch_geometric.transforms import BaseTransform

from relgraph.errors import InputError
from relgraph.geometry import prune_edges
from relgraph.graph import has_numbers, set_edges
from relgraph.labelling.spatial import SpatialLabeller
from relgraph.recipe import Recipe
from relgraph.relations.model import RelationModel

STORED = "edges:"


class Labeller(Protocol):
    @property
    def name(self) -> str:
        """The name of its set of edges in a store."""

    @property
    def predicates(self) -> tuple[str, ...]: ...

    def __call__(self, graph: HeteroData) -> HeteroData:
        """Set the graph's edges in place."""


class MotifsLabeller:
    """Each pair that survives pruning keeps its best predicate, if that passes the threshold.

    If ``strict``, it refuses regions without boxes or classes, which it could only guess about.
    """

    def __init__(self, model: RelationModel, strict: bool = False) -> None:
        self.model, self.strict = model, strict

    @property
    def predicates(self) -> tuple[str, ...]:
        return self.model.names.predicates

    @property
    def name(self) -> str:
        """Names a store's edge set, and changes with anything that could change an edge."""
        model = self.model
        settings = [
            model.config.predict.threshold,
            model.config.predict.balance,
            model.label_map.classes,
        ]
        settings += [model.config.predict.box_power] * bool(model.config.predict.box_power)
        settings += [True] * model.config.predict.also_blind
        settings += [model.config.model.head, model.config.model.heads] * bool(model.config.plugins)
        digest = hashlib.sha256(model.run.weights.read_bytes() + repr(settings).encode())
        return f"motifs-{digest.hexdigest()[:12]}"

    def __call__(self, graph: HeteroData) -> HeteroData:
        """Set the graph's edges in place. Graphs go one by one, so no other can sway the result."""
        if self.strict:
            require_classes(f"image {graph.image_id}", graph)
        image = self.model.inputs(graph)
        image.edge_index = pairs = prune_edges(image.xyxy.cpu())
        predicate, score = self.model.predict(image)
        if self.model.config.predict.also_blind and "x" in image and not self.model.needs_features:
            del image.x, image.scene, image.scene_xyxy
            other, blind = self.model.predict(image)
            predicate, score = other.where(blind > score, predicate), score.maximum(blind)
        sure = graph["box"].score.cpu().clamp(0, 1)[pairs].prod(0)
        score = score * sure**self.model.config.predict.box_power
        keep = score >= self.model.config.predict.threshold
        return set_edges(graph, pairs[:, keep], predicate[keep], self.predicates, score[keep])


def require_classes(where: str, graph: HeteroData) -> None:
    if not Recipe(graph.recipe).has_boxes:
        raise InputError(
            f"{where}: its regions have no boxes, which MOTIFS needs. Import them to a new store "
            "with --boxes DIR, or choose the labeller `spatial`, which gives them no edges"
        )
    if len(graph["box"].label) and not graph.names.classes:
        raise InputError(
            f"{where}: its boxes have no classes, which MOTIFS needs. Import them to a new store "
            "with `--classes NAMES` (if the file has class scores) or `--classes detector --photos "
            "DIR`; or choose the labeller `spatial`; or bring your own edges with "
            "`relgraph label STORE --edges FILE`. In training, those two are "
            "`--graph.labeller spatial` and `--graph.labeller edges:own`"
        )


class StoredEdges:
    """A set of edges that a store already has. ``label_store`` fills in its predicates."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.predicates: tuple[str, ...] = ()

    def __call__(self, graph: HeteroData) -> HeteroData:
        raise InputError(
            f"image {graph.image_id}: the edges called {self.name!r} came from a file, and cannot "
            "be made for other images; put the image in a store, and add its edges with "
            f"`relgraph label STORE --edges FILE --name {self.name}`"
        )


def label_stored(labeller: Labeller, graph: HeteroData) -> HeteroData:
    """An image with NaN gets no edges, and so stops no other. Whoever uses it names it."""
    if has_numbers(graph):
        return labeller(graph)
    none = graph["box"].label[:0]
    return set_edges(graph, none.view(2, 0), none, labeller.predicates)


def load_labeller(spec: str | Path | None = None) -> Labeller:
    """``None`` is the starter model; ``"spatial"``; ``"edges:NAME"``, a stored set; or a run."""
    if spec == SpatialLabeller.name:
        return SpatialLabeller()
    if isinstance(spec, str) and spec.startswith(STORED):
        return StoredEdges(spec.removeprefix(STORED))
    return MotifsLabeller(RelationModel.load(spec), strict=True)


class LabelEdges(BaseTransform):
    """Replace one graph's edges: prune its pairs of boxes (eq. 2), and label the rest with MOTIFS.

    Args:
        model: A run made by ``relgraph train``; by default, the starter model.
    """

    def __init__(self, model: str | Path | None = None) -> None:
        self._labeller = MotifsLabeller(RelationModel.load(model))

    def forward(self, data: HeteroData) -> HeteroData:
        return self._labeller(data)
