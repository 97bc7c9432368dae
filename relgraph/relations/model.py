"""A trained relation model: its head, names and settings, and its data's frequency baseline."""

import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Batch, Data, HeteroData

from relgraph.devices import announce, default_device
from relgraph.errors import InputError
from relgraph.files import expecting
from relgraph.graph import UNKNOWN, Names, box_names, has_features, with_edits_marked
from relgraph.language.coco import COCO_CLASSES
from relgraph.language.names import default_names
from relgraph.nn import RelationHead
from relgraph.nn.relation_head import FeatureReranker, pair_features
from relgraph.plugins import HEADS
from relgraph.recipe import Recipe
from relgraph.regions.config import OWL_VIT, RegionConfig, is_prompted
from relgraph.regions.taught import TaughtDetector
from relgraph.regions.words import name_vectors
from relgraph.relations.config import RelationConfig
from relgraph.relations.data import GRID, LabelMap
from relgraph.relations.frequencies import Frequencies
from relgraph.relations.predicates import checked_predicates, in_ing_form
from relgraph.runs.folder import Run
from relgraph.runs.hub import find_model
from relgraph.runs.settings import load_config
from relgraph.snapshot import NO_SALIENCE

log = logging.getLogger(__name__)

STARTER = Path(__file__).parent.parent / "starter"
NUMBERS_AT_ONCE = 2**22  # pairs x the widest row, on a CPU
MAX_WARNINGS = 10  # of unknown classes: imported features may bring 1,600 classes
# The class of a run's model, by the first of these keys that its ``labels.json`` has.
KINDS = {
    "taught": "relgraph.relations.taught_model:TaughtModel",
    "predicate_channels": "relgraph.relations.open_model:OpenRelationModel",
}


class Prediction(NamedTuple):
    """Each pair's best predicate, with its score and salience."""

    predicate: Tensor
    score: Tensor
    salience: Tensor


class RelationModel:
    """A run's relation head, such as MOTIFS, with all that it needs to label pairs of boxes.

    It reads an image or a batch as PyG data, with ``label`` (numbered by ``label_map``), ``xyxy``,
    ``edge_index``, and perhaps the boxes' ``score`` and the features ``x``, ``scene`` and
    ``scene_xyxy`` of :class:`Motifs`.
    """

    taught: TaughtDetector | None = None
    """What finds the names that ``relgraph teach`` has learnt."""

    def __init__(
        self, run: Run, config: RelationConfig, labels: Mapping[str, Any] | None = None
    ) -> None:
        """Build an untrained model for these ``labels``; by default, those that ``run`` records."""
        self.run, self.config = run, config
        with expecting(run.path, "a relation run"):
            labels = self.labels = labels or run.read("labels")
            self.names = Names(tuple(labels["classes"]), tuple(labels["predicates"]))
            self.frequencies = Frequencies(self.names, labels["counts"])
            channels, reranked, words = (
                labels.get(f"{kind}_channels", 0) for kind in ("feature", "reranker", "word")
            )
        supplied = {
            "classes": len(self.names.classes),
            "predicates": len(self.names.predicates),
            "width": config.model.width,
            "dropout": config.model.dropout,
            "feature_channels": channels,
            "word_channels": words,
            "joint_regions": labels.get("joint_regions", False),
        }
        self.network = self._network(supplied)
        self.predicates = self.names.predicates
        """Those that it answers with: its own, or those of :meth:`with_predicates`."""
        self._columns: slice | list[int] = slice(None)  # their numbers among its own
        if reranked:
            self.network.reranker = FeatureReranker(reranked, len(self.names.predicates))
        self.channels: int = self.network.feature_channels or reranked
        self.backbone = config.model.backbone if self.channels else None
        """The backbone whose features the model reads; None if it reads none."""
        self.needs_features = bool(self.network.feature_channels) and not config.xe.blind_rate
        self.label_map = LabelMap(self.names, config.labels, bool(self.network.word_channels))
        self._word_table: Tensor | None = None  # its first row is for label -1, "unknown"
        self._warned = {"unknown"}  # the classes that need no further warning

    def _network(self, supplied: dict[str, Any]) -> RelationHead:
        return HEADS.build(self.config.model.head, supplied, self.config.model.heads)

    @property
    def weights(self) -> nn.Module:
        """What the run's weights are the state of."""
        return self.network

    @staticmethod
    def load(path: str | Path | None = None, device: torch.device | None = None) -> "RelationModel":
        run = Run(locate(path), "relations")
        config = load_config(RelationConfig, run.config)
        with expecting(run.path, "a relation run"):
            labels = run.read("labels")
            kind = next((name for key, name in KINDS.items() if labels.get(key)), None)
        model = (resolve_name(kind) if kind else RelationModel)(run, config, labels)
        run.load_weights(model.weights)
        model.network.to(device or default_device()).eval()
        return model

    def with_predicates(self, given: Sequence[str]) -> Self:
        """Return a model that answers with these predicates alone, wherever one is likely.

        A word is known by its other wordings and verb forms too.
        """
        model, known = copy.copy(self), self.label_map.predicates
        known = {in_ing_form(word): number for word, number in reversed(known.items())} | known
        words = model.predicates = checked_predicates(given)
        model._ask([known.get(word, known.get(in_ing_form(word), UNKNOWN)) for word in words])
        return model

    def _ask(self, numbers: list[int]) -> None:
        """Prepare to answer with ``self.predicates``, which have these numbers among its own."""
        if UNKNOWN in numbers:
            raise InputError(
                f"{self.run.path}: has no predicate {self.predicates[numbers.index(UNKNOWN)]!r}, "
                "and only the starter model takes new ones. "
                f"It has: {', '.join(self.names.predicates):.300}"
            )
        self._columns = numbers

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def detector_settings(self, settings: RegionConfig) -> RegionConfig:
        """Have the detector look for this model's classes, unless the user says otherwise.

        A model that knows COCO's classes alone, and by a table, is best served by DETR.
        """
        if settings.names is not None or self.config.predict.any_object:
            return settings
        detector_chosen = settings.preset or settings.detector
        within_coco = set(self.names.classes).issubset(COCO_CLASSES)
        if within_coco and not (detector_chosen or self.network.word_channels):
            return replace(settings, preset="detr")
        if is_prompted(settings.recipe()["detector"]):
            return replace(settings, names=list(self.names.classes))
        return settings

    def regions(self, recipe: Recipe) -> Recipe:
        """Extend ``recipe`` so that the boxes it finds get the features that this model reads."""
        if self.backbone is None:
            return recipe
        grid = recipe.settings.get("grid", GRID if self.network.joint_regions else 0)
        return replace(RegionConfig.from_recipe(recipe), backbone=self.backbone, grid=grid).recipe()

    def inputs(self, graph: HeteroData) -> Data:
        """Return a scene graph's boxes as this model reads them.

        A class table is matched by name, and a class that it lacks counts as "unknown".
        """
        boxes, whole, cells = graph["box"], graph["image"], graph["cell"]
        image = Data(label=self._labels(graph), xyxy=boxes.xyxy, num_nodes=len(boxes.xyxy))
        image.score = boxes.score.where(~with_edits_marked(graph)["box"].stated, 1)
        if self.backbone and self.reads_features_of(graph):
            image.x, image.scene = boxes.x, torch.cat([whole.x, cells.x])[None]
            image.scene_xyxy = torch.cat([F.pad(whole.wh, (2, 0)), cells.xyxy])[None]
        elif self.needs_features:
            backbone, channels = Recipe(graph.recipe).backbone, boxes.x.size(-1)
            has = f"{channels}-channel features of {backbone or 'another source'}"
            raise InputError(
                f"{self.run.path}: reads {self.channels}-channel features of "
                f"{self.backbone}, but the boxes of {graph.image_id} have "
                f"{has if channels else 'no features'}; extract them with that backbone, or use a "
                "model trained without photos or with xe.blind_rate"
            )
        return image

    def reads_features_of(self, graph: HeteroData) -> bool:
        """Whether each of the graph's boxes has features of the kind that this model reads."""
        found = Recipe(graph.recipe).backbone, graph["box"].x.size(-1)
        return has_features(graph) and found == (self.backbone, self.channels)

    def _labels(self, graph: HeteroData) -> Tensor:
        meanings, met = Recipe(graph.recipe).meanings, len(self.label_map.others)

        def read_as(name: str) -> str:
            return meanings[name] if name in meanings and not self._is_users(name) else name

        names = list(map(read_as, box_names(graph)))
        numbers = list(map(self.label_map.class_number, names))
        if len(self.label_map.others) > met:  # the text encoder is needed: embed all names at once
            for name in filter(str.strip, graph.names.classes):
                self.label_map.class_number(read_as(name))
        for name, number in zip(names, numbers, strict=True):
            if number == UNKNOWN and name not in self._warned and len(self._warned) <= MAX_WARNINGS:
                self._warned.add(name)
                message = "the relation model has no class %r, and goes by such boxes' places alone"
                log.warning(message, name)
                if len(self._warned) > MAX_WARNINGS:
                    log.warning("further classes that the relation model lacks are not listed")
        return torch.tensor(numbers, dtype=torch.long)

    def _is_users(self, name: str) -> bool:
        """Whether the model has learnt a name from its user, and so knows what they mean by it."""
        return name in self.label_map.classes

    def _parts(self, graph: Data) -> Iterator[dict[str, Tensor]]:
        """Yield the network's inputs, for a part of the pairs at a time."""
        like = next(self.network.parameters())
        given = {"xyxy": graph.xyxy}
        if self.network.word_channels:
            given["words"] = self._words(graph.label)
        if self.network.feature_channels:
            blank = torch.zeros(len(graph.label), self.network.feature_channels)
            given["x"] = graph.x if "x" in graph else blank
        if self.network.joint_regions and "scene" in graph:
            given |= {"scene": graph.scene, "scene_xyxy": graph.scene_xyxy}
        given = {key: value.to(like) for key, value in given.items()}
        if "batch" in graph:
            given["batch"] = graph.batch.to(like.device)
        label = graph.label.masked_fill(graph.label >= len(self.names.classes), -1)
        given["label"] = label.to(like.device)
        for pairs in graph.edge_index.to(like.device).split(self.pairs_at_once(), dim=1):
            yield given | {"edge_index": pairs}

    @torch.no_grad()
    def probabilities(self, graph: Data) -> Iterator[Tensor]:
        """Yield each predicate's probability for the pairs, a part of them at a time.

        The rest is the background's. Balancing (logit adjustment; Menon et al., 2021) moves
        probability between predicates, and leaves the probability that a pair is related as it was.
        """
        for given in self._parts(graph):
            logits = self.network(given.pop("label"), **given)
            if self.network.reranker and "x" in graph:
                x, scene = graph.x.to(logits), graph.scene.to(logits)
                features = pair_features(x, scene, given["edge_index"], given.get("batch"))
                logits = self.network.reranker(logits, features)
            logits = logits.cpu()
            related = (1 - logits.softmax(-1)[:, -1:]).clamp(min=1e-20)  # at 0, all would tie
            balanced = logits[:, :-1] - self.config.predict.balance * self.frequencies.prior.log()
            yield (related * balanced.softmax(-1)).float()[:, self._columns]

    def predict(self, graph: Data) -> Prediction:
        """Choose each pair's predicate."""
        score, best = map(
            torch.cat, zip(*(part.max(-1) for part in self.probabilities(graph)), strict=True)
        )
        return Prediction(best, score, torch.full_like(score, NO_SALIENCE))

    def predict_each(self, images: Sequence[Data]) -> list[Prediction]:
        """Do :meth:`predict` for each image, batching those whose inputs are alike."""
        none = Prediction(torch.empty(0, dtype=torch.long), torch.empty(0), torch.empty(0))
        best = [none] * len(images)
        counts, at_once = [image.edge_index.size(1) for image in images], self.pairs_at_once()
        kinds: dict[object, list[list[int]]] = {}
        for number, image in enumerate(images):
            if counts[number]:
                kind = image.xyxy.device, "scene" in image and image.scene.shape
                batches = kinds.setdefault(kind, [[]])
                if batches[-1] and sum(counts[n] for n in (*batches[-1], number)) > at_once:
                    batches.append([])
                batches[-1].append(number)
        for numbers in chain(*kinds.values()):
            batch = [images[number] for number in numbers]
            found = self.predict(Batch.from_data_list(batch) if len(batch) > 1 else batch[0])
            parts = (part.split([counts[number] for number in numbers]) for part in found)
            for number, *columns in zip(numbers, *parts, strict=True):
                best[number] = Prediction(*columns)
        return best

    def announce(self) -> None:
        weight = next(self.network.parameters())
        announce("relating boxes", weight.device, weight.dtype)

    def pairs_at_once(self) -> int:
        """How many pairs one pass of the network takes."""
        numbers = NUMBERS_AT_ONCE * (1 if self.device.type == "cpu" else 8)
        reranked = self.network.reranker.weight.size(1) if self.network.reranker else 0
        predicates = max(len(self.names.predicates), len(self.predicates))
        return numbers // max(predicates, 4 * self.config.model.width, reranked)

    def _words(self, label: Tensor) -> Tensor:
        """Each box's text vector: a trained class's, a new name's, or zeros for "unknown"."""
        if (table := self._word_table) is None:  # read once: threads share a model
            table = F.pad(self.network.words.cpu().float(), (0, 0, 1, 0))
        if len(label) and label.max() + 1 >= len(table):
            new = list(self.label_map.others)[len(table) - 1 - len(self.names.classes) :]
            try:
                table = torch.cat([table, word_vectors(new)])
            except InputError as error:
                log.warning('names such as %r count as "unknown", because %s', new[0], error)
                table = F.pad(table, (0, 0, 0, len(new)))
        self._word_table = table
        return table[label.cpu() + 1]


def locate(model: str | Path | None) -> Path:
    """Find a relation model's run; by default, the starter's."""
    return find_model(model, STARTER)


def word_vectors(names: Sequence[str]) -> Tensor:
    """Embed names as MOTIFS reads them: unit vectors, less what all names have in common."""
    centre = name_vectors(OWL_VIT, default_names().names).mean(0)
    return F.normalize(name_vectors(OWL_VIT, names) - centre)
