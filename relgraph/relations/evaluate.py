"""Scoring a relation model, always beside the frequency baseline of its training data."""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch_geometric.data import Batch, Data

from relgraph.errors import InputError
from relgraph.graph import UNKNOWN
from relgraph.io.photos import open_photo
from relgraph.io.relations import AnnotatedImage
from relgraph.regions.config import DetectorConfig
from relgraph.regions.extractor import RegionExtractor
from relgraph.relations.model import RelationModel
from relgraph.relations.photos import BoxFeatures, PhotoFolder, on_photo
from relgraph.relations.recall import PredicateRecall, RecallAtK
from relgraph.runtime import chunks

SCORERS = ("motifs", "frequency")
CONSTRAINTS = {"graph_constraint": True, "no_constraint": False}


def predicate_detection(model: RelationModel, graphs: Iterable[Data]) -> dict[str, Any]:
    """VRD's protocol alone, which is quick enough to run after every epoch."""
    recalls = {scorer: PredicateRecall(len(model.names.predicates)) for scorer in SCORERS}
    for part in chunks(graphs, 128):
        _name_given_pairs(model, Batch.from_data_list(part), recalls)
    return {scorer: recall.result() for scorer, recall in recalls.items()}


def _name_given_pairs(
    model: RelationModel, batch: Batch, recalls: dict[str, PredicateRecall]
) -> None:
    predicted, _ = model.predict(batch.label, batch.xyxy, batch.edge_index, batch.batch, batch.x)
    recalls["motifs"].update(predicted, batch.predicate)
    commonest = model.frequencies.best_predicate(batch.label, batch.edge_index)
    recalls["frequency"].update(commonest, batch.predicate)


class Evaluation:
    """Predicate detection and PredCls; given ``photos`` and a ``detector``, SGDet too.

    The network runs in float64 and its scores are rounded to float32, so that the rounding errors
    of batching do not reorder them.
    """

    def __init__(
        self,
        model: RelationModel,
        ks: Sequence[int],
        photos: PhotoFolder | None = None,
        detector: DetectorConfig | None = None,
    ) -> None:
        if model.backbone and not photos:
            raise InputError(f"{model.run.path}: was trained on photos; give --photos")
        self.model, self.ks, self.photos = copy.copy(model), sorted(set(ks)), photos
        self.model.network = copy.deepcopy(model.network).double()
        self.features = BoxFeatures(model.backbone) if model.backbone else None
        self.extractor = RegionExtractor(detector) if photos and detector else None
        self.counts: Counter[str] = Counter()
        self.without_photo: AnnotatedImage | None = None
        predicates = len(model.names.predicates)
        self.given_pairs = {scorer: PredicateRecall(predicates) for scorer in SCORERS}
        self.ranked = {
            (task, constraint, scorer): RecallAtK(predicates, self.ks, constrained)
            for task in (["predcls", "sgdet"] if self.extractor else ["predcls"])
            for constraint, constrained in CONSTRAINTS.items()
            for scorer in SCORERS
        }

    def update(self, images: Iterable[AnnotatedImage]) -> None:
        """Score one batch of images."""
        scenes = list(self._scenes(images))
        if not scenes:
            return
        truths = [truth for truth, _ in scenes]
        _name_given_pairs(self.model, Batch.from_data_list(truths), self.given_pairs)
        self._rank("predcls", truths, [_candidates(t.label, t.xyxy, x=t.x) for t in truths])
        if self.extractor:
            self._rank("sgdet", truths, [found for _, found in scenes])

    def _scenes(self, images: Iterable[AnnotatedImage]) -> Iterator[tuple[Data, Data | None]]:
        """Each usable image's true graph, and what the detector finds in it."""
        for image in images:
            truth, found = self.model.label_map.graph(image), None
            path = self.photos.find(image) if self.photos and truth.num_edges else None
            if self.photos and truth.num_edges and not path:
                self.counts["without_photo"] += 1
                self.without_photo = self.without_photo or image
                continue
            self.counts["skipped"] += len(image.triples) - truth.num_edges
            if not truth.num_edges:
                continue
            if path:
                photo = open_photo(path)
                truth.xyxy = on_photo(truth.xyxy, image, photo)
                found = self._look(photo, truth)
            self.counts.update(images=1, triples=truth.num_edges)
            yield truth, found

    def _look(self, photo: Image.Image, truth: Data) -> Data | None:
        """Detect boxes, and describe them and the true ones in one pass of the backbone."""
        found = None
        if self.extractor:
            [graph] = self.extractor({"photo": photo})
            boxes, number = graph["box"], self.model.label_map.class_number
            label = torch.tensor([number(graph.names.of_class(n)) for n in boxes.label.tolist()])
            found = _candidates(label.long(), boxes.xyxy, boxes.score)
            # A class that the model lacks is context, but can match nothing and takes no rank.
            known = (label[found.edge_index] != UNKNOWN).all(0)
            found.edge_index = found.edge_index[:, known]
        if self.features:
            graphs = [truth] if found is None else [truth, found]
            x = self.features.describe(photo, torch.cat([graph.xyxy for graph in graphs]))
            for graph, rows in zip(graphs, x.split([g.num_nodes for g in graphs]), strict=True):
                graph.x = rows
        return found

    def _rank(self, task: str, truths: list[Data], found: list[Data]) -> None:
        batch = Batch.from_data_list(found)
        label, pairs = batch.label, batch.edge_index
        both_boxes = batch.score[pairs].prod(0)[:, None]
        for scorer, probabilities in {
            "motifs": self.model.probabilities(label, batch.xyxy, pairs, batch.batch, batch.x),
            "frequency": self.model.frequencies.probabilities(label, pairs),
        }.items():
            scores = (both_boxes * probabilities).split([graph.num_edges for graph in found])
            for scene in zip(truths, found, scores, strict=True):
                for constraint in CONSTRAINTS:
                    self.ranked[task, constraint, scorer].update(*scene)

    def result(self) -> dict[str, Any]:
        """What ``relgraph eval --json`` prints. Needs at least one scored image."""
        keys = ["images", "triples", "skipped", *(["without_photo"] if self.photos else [])]
        result: dict[str, Any] = {key: self.counts[key] for key in keys}
        result["predicate_detection"] = {s: r.result() for s, r in self.given_pairs.items()}
        for (task, constraint, scorer), recall in self.ranked.items():
            result.setdefault(task, {}).setdefault(constraint, {})[scorer] = recall.result()
        triples = self.given_pairs["motifs"].triples.long().tolist()
        result["per_predicate"] = {
            name: {"triples": triples[number], **self._of_predicate(number)}
            for number, name in enumerate(self.model.names.predicates)
            if triples[number]
        }
        return result

    def _of_predicate(self, number: int) -> dict[str, Any]:
        result: dict[str, Any] = {
            "predicate_detection": {
                scorer: {"recall": float(recall.per_predicate()[number])}
                for scorer, recall in self.given_pairs.items()
            }
        }
        for (task, constraint, scorer), recall in self.ranked.items():
            values = zip(self.ks, recall.per_predicate()[:, number].tolist(), strict=True)
            scores = {f"R@{k}": value for k, value in values}
            result.setdefault(task, {}).setdefault(constraint, {})[scorer] = scores
        return result


def _candidates(
    label: Tensor, xyxy: Tensor, score: Tensor | None = None, x: Tensor | None = None
) -> Data:
    """Boxes with every ordered pair of them."""
    pairs = (~torch.eye(len(label), dtype=torch.bool)).nonzero().t()
    score = torch.ones(len(label)) if score is None else score
    return Data(x=x, label=label, xyxy=xyxy, score=score, edge_index=pairs, num_nodes=len(label))
