"""The labellers, which give a graph its edges: a relation model, geometry, or a stored set."""

import hashlib
import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.errors import InputError, quoted_list
from relgraph.geometry import centres, intersection, iou, prune_edges, sides
from relgraph.graph import is_finite_graph, set_edges
from relgraph.recipe import Recipe
from relgraph.relations.model import STARTER, Prediction, RelationModel
from relgraph.runs.hub import find_model_once
from relgraph.runs.terms import joined_terms, run_terms
from relgraph.runtime import chunks
from relgraph.snapshot import NO_SALIENCE

log = logging.getLogger(__name__)

MIN_SHARE_INSIDE = 0.9  # of a box's area; detected boxes are seldom wholly inside one another
MIN_OVERLAP_IOU = 0.5
PREDICATES = (
    *("above left of", "above", "above right of"),
    *("left of", "overlaps", "right of"),
    *("below left of", "below", "below right of"),
    *("inside", "covers"),
)
STORED = "edges:"
LABEL_BATCH = 64
# Added to the salience of boxes that the user's names found. Their scores are lower than the
# namer's, and say nothing of what is worth mentioning.
OWN_NAMES_LOG_ODDS = 1.5

Labelling = Callable[[Iterable[HeteroData]], Iterator[HeteroData]]
"""Gives each graph of a stream its edges."""


class Labeller(Protocol):
    """What gives a graph its edges. :func:`load_labeller` makes one by name."""

    predicates: tuple[str, ...]

    @property
    def name(self) -> str:
        """The name of its set of edges in a store."""

    def __call__(self, graph: HeteroData) -> HeteroData:
        """Set the graph's edges in place."""


class MotifsLabeller:
    """Each pair that survives pruning keeps its best predicate, if that passes the threshold.

    If ``strict``, it refuses regions without boxes or classes, which it could only guess about.
    """

    def __init__(self, model: RelationModel, strict: bool = False) -> None:
        self.model, self.strict = model, strict
        self.predicates = model.predicates

    @cached_property
    def _terms(self) -> list[str]:
        return run_terms(self.model.run.path)

    @property
    def name(self) -> str:
        """Names a store's edge set, and changes with anything that could change an edge."""
        model, config, predict = self.model, self.model.config, self.model.config.predict
        settings = [predict.threshold, predict.balance, model.label_map.classes]
        settings += filter(None, (predict.box_power, predict.also_blind, predict.min_salience))
        if self.is_restricted:
            settings.append(self.predicates)
        if config.plugins:
            settings += [config.model.head, config.model.heads]
        digest = hashlib.sha256(model.run.weights.read_bytes() + repr(settings).encode())
        return f"motifs-{digest.hexdigest()[:12]}"

    @property
    def is_restricted(self) -> bool:
        """Whether it relates by words that the user chose."""
        return self.predicates is not self.model.names.predicates

    def with_predicates(self, predicates: Sequence[str] | None) -> "MotifsLabeller":
        """Return a labeller that relates by these words alone; with ``None``, this one."""
        if predicates is None:
            return self
        return MotifsLabeller(self.model.with_predicates(predicates), self.strict)

    def warn_of_unused(self, used: Collection[str]) -> None:
        """Say which of the predicates that the user asked for no relation has."""
        if self.is_restricted and (unused := [p for p in self.predicates if p not in used]):
            message = "fits nowhere, or less well than another predicate: %s. Try other words"
            log.warning(message, quoted_list(unused))

    def __call__(self, graph: HeteroData) -> HeteroData:
        return self.each([graph])[0]

    def each(self, graphs: Sequence[HeteroData]) -> list[HeteroData]:
        """Label graphs in batches, which sways a score by no more than rounding does."""
        model, settings = self.model, self.model.config.predict
        for graph in graphs if self.strict else ():
            require_classes(f"image {graph.image_id}", graph)
        images = list(map(model.inputs, graphs))
        for image in images:
            image.edge_index = prune_edges(image.xyxy.cpu())
        best = model.predict_each(images)
        if settings.also_blind and not model.needs_features:
            with_features = [number for number, image in enumerate(images) if "x" in image]
            for number in with_features:
                del images[number].x, images[number].scene, images[number].scene_xyxy
            blind = model.predict_each([images[number] for number in with_features])
            for number, other in zip(with_features, blind, strict=True):
                surer = other.score > best[number].score
                both = zip(other, best[number], strict=True)
                best[number] = Prediction(*(a.where(surer, b) for a, b in both))
        for graph, image, (predicate, score, salience) in zip(graphs, images, best, strict=True):
            pairs, box_score = image.edge_index, graph["box"].score.cpu().clamp(0, 1)
            score = score * box_score[pairs].prod(0) ** settings.box_power
            if self.is_restricted:  # the user has said what is worth mentioning
                salience = torch.full_like(score, NO_SALIENCE)
            elif Recipe(graph.recipe).names:
                raised = (salience.logit() + OWN_NAMES_LOG_ODDS).sigmoid()
                salience = raised.where(salience >= 0, salience)
            salient = (salience < 0) | (salience >= settings.min_salience)
            keep = salient & (score >= settings.threshold)
            kept = pairs[:, keep], predicate[keep], self.predicates, score[keep]
            set_edges(graph, *kept, salience=salience[keep])
            earlier_terms = getattr(graph, "terms", "").splitlines()
            graph.terms = "\n".join(joined_terms(earlier_terms, self._terms))
        return list(graphs)

    def likely(self, graph: HeteroData, subject: int, obj: int) -> list[str]:
        """Rank the predicates for two boxes, the likeliest first, however far apart they are."""
        image = self.model.inputs(graph)
        image.edge_index = torch.tensor([[subject], [obj]])
        [chances] = self.model.probabilities(image)
        return [self.predicates[n] for n in chances[0].argsort(descending=True).tolist()]


def require_classes(where: str, graph: HeteroData) -> None:
    """Refuse regions that lack the boxes or classes that a relation model reads."""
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


class SpatialLabeller:
    """Names each pair that survives pruning by how its subject lies to its object.

    The subject is "inside" the object or "covers" it if just one of them lies within the other.
    Failing that, it "overlaps" from an IoU of 0.5, and else gets the nearest of eight directions
    between the centres. Regions that were imported without boxes get no edges.
    """

    name = "spatial"
    predicates: tuple[str, ...] = PREDICATES

    def __call__(self, graph: HeteroData) -> HeteroData:
        xyxy = graph["box"].xyxy.cpu()[: None if Recipe(graph.recipe).has_boxes else 0]
        pairs = prune_edges(xyxy)
        predicate = spatial_predicates(xyxy[pairs[0]], xyxy[pairs[1]])
        return set_edges(graph, pairs, predicate, PREDICATES, stated=False)


def spatial_predicates(subject: Tensor, obj: Tensor) -> Tensor:
    """Give each pair of boxes its number among ``PREDICATES``."""
    offset = centres(subject) - centres(obj)
    off_axis = offset.abs() > math.tan(math.pi / 8) * offset.abs().flip(-1)
    column, row = (offset.sign() * off_axis + 1).long().unbind(-1)
    predicate = 3 * row + column  # the first nine predicates are laid out as they lie
    predicate.masked_fill_(iou(subject, obj) >= MIN_OVERLAP_IOU, PREDICATES.index("overlaps"))
    shared = intersection(subject, obj)
    inside, covers = (shared > MIN_SHARE_INSIDE * sides(box).prod(-1) for box in (subject, obj))
    predicate = torch.where(inside & ~covers, PREDICATES.index("inside"), predicate)
    return torch.where(covers & ~inside, PREDICATES.index("covers"), predicate)


@dataclass
class StoredEdges:
    """Stands for a set of edges that a store already has, and that cannot be made."""

    name: str
    predicates: tuple[str, ...] = ()  # only the store knows them

    def __call__(self, graph: HeteroData) -> HeteroData:
        raise InputError(
            f"image {graph.image_id}: the edges called {self.name!r} came from a file, and cannot "
            "be made for other images; put the image in a store, and add its edges with "
            f"`relgraph label STORE --edges FILE --name {self.name}`"
        )


def label_each(labeller: Labeller, graphs: Sequence[HeteroData]) -> list[HeteroData]:
    """Label graphs in place, in batches where that is allowed.

    On a CPU, photos' graphs go one at a time, so that a store gets each photo's own scores exactly.
    """
    if isinstance(labeller, MotifsLabeller):
        of_photos = any(Recipe(graph.recipe).detector for graph in graphs)
        if not (of_photos and labeller.model.device.type == "cpu"):
            return labeller.each(graphs)
    return list(map(labeller, graphs))


def label_stored(labeller: Labeller, graphs: Iterable[HeteroData]) -> Iterator[HeteroData]:
    """Label a stream of graphs. One with NaN gets no edges, and is named by whoever uses it."""
    for batch in chunks(graphs, LABEL_BATCH):
        finite = []
        for graph in batch:
            if is_finite_graph(graph):
                finite.append(graph)
            else:
                none = graph["box"].label[:0]
                set_edges(graph, none.view(2, 0), none, labeller.predicates)
        label_each(labeller, finite)
        yield from batch


def load_labeller(spec: str | Path | None = None) -> Labeller:
    """Make the labeller ``"spatial"``, ``"edges:NAME"``, a run's or, by default, the starter's."""
    if spec == SpatialLabeller.name:
        return SpatialLabeller()
    if isinstance(spec, str) and spec.startswith(STORED):
        return StoredEdges(spec.removeprefix(STORED))
    return MotifsLabeller(RelationModel.load(spec), strict=True)


def shared_labeller(model: str | Path | None, device: torch.device) -> MotifsLabeller:
    """Keep a relation model loaded from one call to the next, until its run changes."""
    path = find_model_once(model, STARTER)
    files = (path / name for name in ("weights.safetensors", "config.yaml"))
    stamps = tuple(file.exists() and file.stat().st_mtime_ns for file in files)
    return _loaded(path, device, (path.resolve(), stamps))


@lru_cache(maxsize=3)
def _loaded(path: Path, device: torch.device, _identity: object) -> MotifsLabeller:
    return MotifsLabeller(RelationModel.load(path, device))
