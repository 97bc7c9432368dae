"""What a trained model reads, whatever its task, and fitting other graphs to that."""

import copy
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, get_type_hints

import torch
from PIL import Image
from torch_geometric.data import Batch, HeteroData

from captioning.config import TaskConfig, locate
from captioning.data.vocabulary import Vocabulary
from relgraph.devices import default_device
from relgraph.errors import InputError
from relgraph.files import as_path, expecting
from relgraph.geometry import as_boxes, position_code
from relgraph.graph import (
    EDGE,
    Direction,
    has_features,
    set_edges,
    stale_boxes,
    with_edits_marked,
    without_features,
)
from relgraph.io.fingerprint import require_photo
from relgraph.io.photos import Photo, open_photo
from relgraph.io.store import RegionStore, stored_recipe
from relgraph.language.english import plain_name
from relgraph.recipe import PHOTOS, Recipe
from relgraph.regions.extractor import RegionExtractor
from relgraph.relations.labellers import (
    STORED,
    Labeller,
    Labelling,
    SpatialLabeller,
    StoredEdges,
    label_stored,
    load_labeller,
)
from relgraph.runs.folder import Run
from relgraph.runs.settings import load_config

log = logging.getLogger(__name__)

GIVE_PHOTO = "it needs its photo: among --photos, under that name, or as graph.photo in Python"


def needs_relation_model(config: TaskConfig, recipe: Recipe) -> bool:
    spec = config.graph.labeller or ""
    other_edges = recipe.own_edges or spec == SpatialLabeller.name or spec.startswith(STORED)
    return config.reads_edges and not other_edges


def run_labeller(run: Run, config: TaskConfig, recipe: Recipe) -> Labeller | None:
    """Load what gives a run's graphs their edges. Of a relation model, the run has its own copy.

    Only the starter, whose config names the shipped model beside it, does without one.
    """
    if recipe.own_edges:
        return StoredEdges(recipe.own_edges)
    if needs_relation_model(config, recipe):
        copied = run.path / "labeller"
        shipped = config.graph.labeller == "starter" and not copied.exists()
        return load_labeller(None if shipped else copied)
    return load_labeller(config.graph.labeller) if config.reads_edges else None


def recorded_vocabulary(run: Run) -> Vocabulary:
    with expecting(run.path, f"a {run.task} run"):
        record = run.read("vocabulary")
        return Vocabulary(record["words"], record.get("foreign", False))


class RunInputs:
    """What ``run`` has recorded about its data, and the way to more graphs of that kind.

    A subclass annotates ``config`` with its task's class, and builds an untrained ``network``.
    """

    config: TaskConfig
    network: torch.nn.Module

    def __init__(self, run: Run, config: TaskConfig) -> None:
        self.run, self.config = run, config
        self.partners: list[Self] = []  # the rest of an ensemble
        with expecting(run.path, f"a {run.task} run"):
            self.vocabulary = recorded_vocabulary(run)
            revisions = run.read("revisions") if run.has("revisions") else {}
            record = run.read("recipe")
            self.channels, self.predicates = record["channels"], tuple(record["predicates"])
            recorded = Recipe.of(**record.get("regions", {"source": record["source"]}))
        self.regions = config.regions.recipe()
        self.recipe = self.regions if recorded.source == PHOTOS else recorded
        self.recipe = self.recipe.with_revisions(revisions)

    @classmethod
    def from_run(cls, path: str | Path | None, *options: Any) -> Self:
        """Load one run with its weights, even a captioner that is only pretrained."""
        config_type = get_type_hints(cls)["config"]
        run = Run(locate(path), config_type.task)
        model = cls(run, load_config(config_type, run.config), *options)
        run.load_weights(model.network)
        model.network.to(default_device()).eval()
        return model

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @property
    def noun(self) -> str:
        """What messages call this run's examples."""
        return "synthetic scenes" if self.recipe.synthetic else "images"

    @cached_property
    def _labeller(self) -> Labeller | None:
        return run_labeller(self.run, self.config, self.recipe)

    @property
    def members(self) -> list[Self]:
        """This model, and the rest of its ensemble."""
        return [self, *self.partners]

    @property
    def edge_reader(self) -> "RunInputs | None":
        """The first model of the ensemble that reads edges. All that do have the same labeller."""
        return next((model for model in self.members if model.config.reads_edges), None)

    @property
    def labeller(self) -> Labeller | None:
        """What labels this model's graphs, or its ensemble's; ``None`` if they get no edges."""
        return (self.edge_reader or self)._labeller

    def stored_graphs(self, path: Path, rows: Iterable[int] | None = None) -> Iterator[HeteroData]:
        """Read a store's graphs with this run's edges, and write nothing to it."""
        store, label = self.open_store(path)
        return label(map(store.get, range(len(store)) if rows is None else rows))

    def open_store(self, path: Path) -> tuple[RegionStore, Labelling]:
        """Return a store, and what gives its graphs this run's edges if it lacks them."""
        store, labeller = RegionStore(path, edges=None), self.labeller
        self.recipe.check_features(path, stored_recipe(path))
        if not labeller:
            return store, iter
        if not isinstance(labeller, StoredEdges) and labeller.name not in store.edge_sets:
            return store, partial(label_stored, labeller)
        store.use_edges(labeller.name, path)
        self.require_predicates(store)
        return store, iter

    def require_predicates(self, store: RegionStore) -> None:
        """Check a store's edges, since two stores may call different sets by one name."""
        if (reader := self.edge_reader) and store.predicates != reader.predicates:
            raise InputError(
                f"{store.path}: its edges have other predicates than {reader.run.path} was "
                "trained on; label it with the same files, under the same name"
            )


@dataclass
class GraphAdapter:
    """Gives a copy of a graph the features and predicate numbers that a model was trained on."""

    recipe: Recipe  # how the model's training regions were made
    extractor: RegionExtractor  # describes boxes in that way, if the regions came from photos
    predicates: tuple[str, ...] | None  # the model's edge labels, if it reads edges
    steerable: bool  # whether it reads any predicate, as words
    _warned: bool = False

    def __call__(
        self, graph: HeteroData, photo: Photo | None = None, follow: bool = False
    ) -> HeteroData:
        """Return the fitted graph. One to ``follow`` needs neither features nor a photo.

        ``photo`` stands for ``graph.photo``, if the caller has opened that already.
        """
        _require_whole(graph)
        graph, photo = with_edits_marked(graph), photo or getattr(graph, "photo", "")
        if photo and (isinstance(photo, Image.Image) or as_path(photo).exists()):
            require_photo(graph, photo := open_photo(photo))
        if follow:
            return without_features(graph)
        described = self._described(graph, photo)
        if self.predicates is None or graph.names.predicates == self.predicates:
            return described
        if not graph.names.predicates and graph["image"].x.numel():  # unlabelled
            raise InputError(
                f"{graph.image_id}: lacks this model's edges; use Captioner.graph, a store with "
                "the edges of its labeller, or a graph file that lists its `predicates`"
            )
        return described if self.steerable else self._renumbered(described, self.predicates)

    def _fits(self, graph: HeteroData) -> bool:
        return has_features(graph) and self.recipe.same_features(Recipe(graph.recipe))

    def _described(self, graph: HeteroData, photo: Photo) -> HeteroData:
        """Compute from the photo the features that are missing, stale or another backbone's."""
        fitting = self._fits(graph)
        if fitting and not stale_boxes(graph).any():
            return graph
        if self.recipe.backbone and photo:
            return self.extractor.completed(graph, open_photo(photo), fitting)
        if not has_features(graph):
            cause = GIVE_PHOTO if self.recipe.backbone else "this model's do not come from photos"
            if self.steerable:
                cause += ". To say only its words, use --follow"
            raise InputError(f"{graph.image_id}: lacks features for its boxes; {cause}")
        self.recipe.check_features(graph.image_id, Recipe(graph.recipe))
        if self.recipe.backbone:
            raise InputError(f"{graph.image_id}: a box has moved, so {GIVE_PHOTO}")
        log.warning("%s: a box has moved, but keeps its imported features", graph.image_id)
        graph, xyxy = copy.copy(graph), as_boxes(graph["box"].xyxy)
        graph["box"].update({"xyxy": xyxy, "pos": position_code(xyxy, graph["image"].wh[0])})
        return graph

    def _renumbered(self, graph: HeteroData, predicates: tuple[str, ...]) -> HeteroData:
        """Match predicates by name, and leave out the relations with one that the model lacks."""
        numbers = {plain_name(name): number for number, name in enumerate(predicates)}
        edges, forward = graph[EDGE], graph[EDGE].direction == Direction.FORWARD
        names = [graph.names.predicates[number] for number in edges.predicate[forward].tolist()]
        known = [numbers.get(plain_name(name), -1) if name.strip() else -1 for name in names]
        lacking = sorted({name for name, number in zip(names, known, strict=True) if number < 0})
        if lacking and not self._warned:
            self._warned = True
            log.warning(
                "the captioner leaves out relations whose predicate it was not trained on, such "
                "as %s in %s",
                *(", ".join(map(repr, lacking[:3])), graph.image_id),
            )
        predicate = edges.predicate.new_tensor(known)
        keep = predicate >= 0
        pairs = edges.edge_index[:, forward][:, keep]
        columns = (edges[key][forward][keep] for key in ("score", "stated", "salience"))
        return set_edges(copy.copy(graph), pairs, predicate[keep], predicates, *columns)


def _require_whole(graph: HeteroData) -> None:
    """Refuse a row too few or a stray edge, which in a batch would reach into the next image."""
    if isinstance(graph, Batch):
        raise InputError("this is a batch of graphs; give them one by one, as batch.to_data_list()")
    parts = graph.to_dict()
    if lost := [kind for kind in ("image", "box", "cell", EDGE) if not parts.get(kind)]:
        raise InputError(f"the graph has no {lost[0]!r}; a scene graph keeps it, even if empty")
    boxes, edges = graph["box"], graph[EDGE]
    try:
        count = len(as_boxes(boxes.xyxy))
    except InputError as error:
        raise InputError(f"{graph.image_id}: {error}") from error
    for noun, part, rows, keys in (
        ("boxes", boxes, count, ("label", "score", "attributes")),
        ("relations", edges, edges.edge_index.size(1), ("predicate", "direction", "score")),
    ):
        for key in keys:
            if key in part and len(part[key]) != rows:
                raise InputError(
                    f"{graph.image_id}: has {rows} {noun}, but their `{key}` has {len(part[key])} "
                    "rows; graph.subgraph and graph.edge_subgraph change all of them together"
                )
    predicates = edges.predicate[edges.direction == Direction.FORWARD]
    for noun, numbers, limit in (
        ("box", edges.edge_index, count),
        ("predicate", predicates, len(graph.names.predicates)),
    ):
        if len(strays := numbers[(numbers < 0) | (numbers >= limit)]):
            raise InputError(f"{graph.image_id}: a relation names {noun} {strays[0]} of {limit}")
