"""Scoring a relation model beside the frequency baseline. The metrics are in ``relations/``."""

import copy
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from operator import methodcaller
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData

from relgraph.errors import InputError, harmless, if_memory_runs_out
from relgraph.files import as_path
from relgraph.geometry import prune_edges
from relgraph.graph import EDGE, UNKNOWN
from relgraph.intervals import FEW_IMAGES, share_interval, warn_of_few
from relgraph.io.annotations import AnnotatedImage
from relgraph.io.photos import open_photo
from relgraph.pipeline import SceneGraphGenerator, extractor_for
from relgraph.recipe import FEATURE_KEYS
from relgraph.regions.config import RegionConfig
from relgraph.relations.annotations import AnnotationReader, PhotoFolder, unseen
from relgraph.relations.config import RelationConfig
from relgraph.relations.data import BoxFeatures, fit_to_photo
from relgraph.relations.labellers import MotifsLabeller
from relgraph.relations.metrics import (
    RANKING_METRICS,
    PredicateRecall,
    RecallAtK,
    best_pairs,
    best_triples,
)
from relgraph.relations.model import RelationModel
from relgraph.runs.settings import load_config
from relgraph.runtime import chunks, progress

log = logging.getLogger(__name__)

SCORERS = ("motifs", "frequency")  # the model, whatever its head, and the baseline
TASKS = {"predcls": "PredCls", "sgdet": "SGDet"}


def evaluate(
    relations: str | Path,
    *,
    model: str | Path | None = None,
    photos: str | Path | None = None,
    sgdet: bool = True,
    exclude: str | Path | None = None,
    k: Sequence[int] = (20, 50, 100),
    balance: float | None = None,
    batch_size: int = 32,
    skip_corrupt: bool = False,
    regions: Mapping[str, object] | None = None,
) -> dict[str, Any]:
    """Score a relation model beside the frequency baseline; return ``relgraph eval --json``'s data.

    Args:
        relations: A relation file, or a folder, whose test split is scored.
        model: A run of ``relgraph teach`` or ``train``; by default, the starter model.
        photos: A folder, for SGDet and for a model that was trained on photos.
        sgdet: With ``False``, the detector is not run on them.
        exclude: A file that lists images to leave out.
        k: The K of each R@K.
        balance: In place of the run's ``predict.balance``.
        batch_size: Images at a time.
        skip_corrupt: Warn of corrupt records, and leave them out.
        regions: The detector's settings, as ``--regions.KEY`` gives them.
    """
    if min(*k, batch_size) < 1:
        raise InputError("--k and --batch-size must be above 0")
    if regions and not (photos and sgdet):
        raise InputError("--regions settings are for SGDet, which needs --photos")
    loaded, reader = RelationModel.load(model), AnnotationReader(exclude, skip_corrupt)
    loaded.announce()
    if balance is not None:
        loaded.config.predict = replace(loaded.config.predict, balance=balance)
    folder = PhotoFolder(as_path(photos)) if photos else None
    generator = None
    if photos and sgdet:
        extractor = extractor_for(loaded, RegionConfig.parse(regions, refuse=FEATURE_KEYS))
        generator = SceneGraphGenerator.from_parts(extractor, MotifsLabeller(loaded))
    evaluation = Evaluation(loaded, k, folder, generator)
    images = unseen(loaded.run, reader.read(as_path(relations), "test"), folder, relations)
    with if_memory_runs_out("lower --batch-size"):
        for batch in chunks(progress(images, "scoring", "image"), batch_size):
            evaluation.update(batch)
    reader.exclusion.report()
    if folder and (example := evaluation.without_photo):
        if not evaluation.counts["images"]:
            raise folder.lacks(example)
        folder.warn_of_missing(example, evaluation.counts["without_photo"], "they are left out")
    if not evaluation.counts["images"]:
        raise InputError(
            f"{relations}: has no relation in the classes and predicates of this model"
            + reader.remark()
        )
    reader.report_guesses()
    result = evaluation.result()
    if result["images"] < FEW_IMAGES:
        recall = result["predicate_detection"]["motifs"]["recall"]
        warn_of_few(result["images"], "recall", *share_interval(recall, result["triples"]))
    return result


class Evaluation:
    """Predicate detection and PredCls; given ``photos`` and a ``generator``, SGDet too.

    SGDet is scored on the generator's boxes by the field's protocol, and on its graphs as they are.
    Those must have their features.

    The network runs in float64 and its scores are rounded to float32, so that the rounding errors
    of batching do not reorder them.
    """

    def __init__(
        self,
        model: RelationModel,
        ks: Sequence[int],
        photos: PhotoFolder | None = None,
        generator: Callable[[Image.Image], HeteroData] | None = None,
    ) -> None:
        if model.needs_features and not photos:
            raise InputError(f"{model.run.path}: was trained on photos; give --photos")
        self.model, self.ks = copy.copy(model), sorted(set(ks))
        device = "cpu" if model.device.type == "mps" else model.device  # Apple's has no float64
        self.model.network = copy.deepcopy(model.network).to(device).double()
        self.photos, self.generator = photos, generator
        self.features = BoxFeatures(model.backbone) if model.backbone else None
        self.counts = Counter[str]()
        self.without_photo: AnnotatedImage | None = None

        def for_each_scorer(metric: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
            return {scorer: metric(*arguments) for scorer in SCORERS}

        predicates = len(model.names.predicates)
        self.metrics = {"predicate_detection": for_each_scorer(PredicateRecall, predicates)}
        """Nested as their scores are in the result."""
        for task in TASKS if generator else ["predcls"]:
            ranking = RANKING_METRICS.items()
            self.metrics[task] = {name: for_each_scorer(kind, self.ks) for name, kind in ranking}
        if generator:
            self.metrics["sgdet"]["as_shipped"] = for_each_scorer(RecallAtK, self.ks, True)

    def update(self, images: Iterable[AnnotatedImage]) -> None:
        """Score one batch of images."""
        scenes = list(self._scenes(images))
        if not scenes:
            return
        batch = Batch.from_data_list([truth for truth, _ in scenes])
        for scorer, predicted in (
            ("motifs", self.model.predict(batch)[0]),
            ("frequency", self.model.frequencies.best_predicate(batch.label, batch.edge_index)),
        ):
            self.metrics["predicate_detection"][scorer].update(predicted, batch.predicate)
        for truth, generated in scenes:
            certain = torch.ones(truth.num_nodes)
            self._rank("predcls", truth, copy.copy(truth), _all_pairs(certain.bool()), certain)
            if generated is not None:
                self._score_detection(truth, generated)

    def _scenes(self, images: Iterable[AnnotatedImage]) -> Iterator[tuple[Data, HeteroData | None]]:
        """Each usable image's true graph, and the one that is generated from its photo."""
        for image in images:
            truth, generated = self.model.label_map.graph(image), None
            truth.wh = torch.tensor(image.size or (math.inf, math.inf), dtype=torch.float64)
            if self.photos and truth.num_edges:
                if not (path := self.photos.find(image)):
                    self.counts["without_photo"] += 1
                    self.without_photo = self.without_photo or image
                    continue
                self.photos.check(image)
                photo = open_photo(path)
                fit_to_photo(truth, image, photo)
                if self.features:
                    self.features.describe(photo, truth)
                generated = self.generator(photo) if self.generator else None
            self.counts["skipped"] += len(image.triples) - truth.num_edges
            if truth.num_edges:
                self.counts.update(images=1, triples=truth.num_edges)
                yield truth, generated

    def _score_detection(self, truth: Data, graph: HeteroData) -> None:
        """Score SGDet. A class that the model lacks is context, but takes no rank."""
        found, box_score, edges = self.model.inputs(graph), graph["box"].score, graph[EDGE]
        known = found.label != UNKNOWN
        self._rank("sgdet", truth, found, _all_pairs(known), box_score)

        shipped, keep = self.metrics["sgdet"]["as_shipped"], known[edges.edge_index].all(0)
        triples = {key: edges[key][..., keep] for key in ("edge_index", "predicate", "score")}
        shipped["motifs"].update(truth, Data(xyxy=found.xyxy, label=found.label, **triples))
        near = prune_edges(found.xyxy)
        near = near[:, known[near].all(0)]
        baseline = self.model.frequencies.probabilities(found.label, near)
        scores = box_score[near].prod(0)[:, None] * baseline
        shipped["frequency"].update(truth, self._offered(found, near, scores))

    def _offered(self, found: Data, pairs: Tensor, scores: Tensor) -> Data:
        return Data(xyxy=found.xyxy, label=found.label, **best_triples(pairs, scores, self.ks[-1]))

    def _rank(self, task: str, truth: Data, found: Data, pairs: Tensor, box_score: Tensor) -> None:
        """Score these pairs of ``found``'s boxes, a part at a time, and pass the best on."""
        found.edge_index = pairs
        kept = dict.fromkeys(SCORERS, (pairs[:, :0], torch.empty(0)))
        parts = pairs.split(self.model.pairs_at_once(), dim=1)
        for part, probabilities in zip(parts, self.model.probabilities(found), strict=True):
            baseline = self.model.frequencies.probabilities(found.label, part)
            for scorer, scores in zip(SCORERS, (probabilities, baseline), strict=True):
                kept_pairs, kept_scores = kept[scorer]
                scores = torch.cat([kept_scores, box_score[part].prod(0)[:, None] * scores])
                best = best_pairs(scores, self.ks[-1])
                kept[scorer] = torch.cat([kept_pairs, part], 1)[:, best], scores[best]
        for scorer, (kept_pairs, scores) in kept.items():
            offered = self._offered(found, kept_pairs, scores)
            for name in RANKING_METRICS:
                self.metrics[task][name][scorer].update(truth, offered)

    def result(self) -> dict[str, Any]:
        """What ``relgraph eval --json`` prints. Needs at least one scored image."""
        counted = ["images", "triples", "skipped", *(["without_photo"] if self.photos else [])]
        result: dict[str, Any] = {key: self.counts[key] for key in counted}
        result |= _read_each(self.metrics, methodcaller("result"))
        triples = self.metrics["predicate_detection"]["motifs"].triples.long().tolist()
        result["per_predicate"] = {
            name: {"triples": count} | _read_each(self.metrics, methodcaller("of_predicate", n))
            for n, name in enumerate(self.model.names.predicates)
            if (count := triples[n])
        }
        return result


def _read_each(metrics: Any, read: Callable[[Any], dict[str, float]]) -> dict[str, Any]:
    """Replace each metric in nested dicts with what is ``read`` from it."""
    if not isinstance(metrics, dict):
        return read(metrics)
    return {key: _read_each(branch, read) for key, branch in metrics.items()}


def _all_pairs(usable: Tensor) -> Tensor:
    """Every ordered pair of different boxes that are both ``usable``: ``[2, E]``."""
    return (usable[:, None] & usable).fill_diagonal_(False).nonzero().t()


def score_tables(result: Mapping[str, Any], run: Path, per_predicate: bool) -> Iterator[str]:
    """Yield the lines in which ``relgraph eval`` prints a run's result."""
    config = load_config(RelationConfig, run / "config.yaml")
    head = "MOTIFS" if config.model.head == "motifs" else config.model.head
    titles = {"motifs": f"{head:10.10}", "frequency": "frequency "}
    tasks = [task for task in TASKS if task in result]
    yield f"Predicate detection on {result['triples']} triples in {result['images']} images"
    if result["skipped"]:
        yield f"({result['skipped']} more have a class or predicate that this model lacks)"
    yield f"{'':10}{'recall':>8}{'mean recall':>13}"
    for scorer, row in result["predicate_detection"].items():
        yield f"{titles[scorer]}{100 * row['recall']:8.1f}{100 * row['mean_recall']:13.1f}"
    for task in tasks:
        for metric, rows in result[task].items():
            yield f"\n{TASKS[task]}, {metric.replace('_', ' ')}"
            yield f"{'':10}" + "".join(f" {key:>7}" for key in rows["motifs"])
            for scorer, row in rows.items():
                yield titles[scorer] + "".join(f"{100 * value:8.1f}" for value in row.values())
    if per_predicate:
        yield f"\nRecall of each predicate, as {head} / frequency, with the graph constraint"
        yield from _predicate_table(result["per_predicate"], tasks)


def _predicate_table(rows: Mapping[str, Any], tasks: list[str]) -> Iterator[str]:
    width, names = max(map(len, rows)), sorted(rows, key=lambda name: -rows[name]["triples"])
    *_, at_largest_k = rows[names[0]]["predcls"]["graph_constraint"]["motifs"]
    titles = ["given pairs", *(f"{TASKS[task]} {at_largest_k}" for task in tasks)]
    yield f"{'':{width}}{'triples':>9}" + "".join(f"{title:>16}" for title in titles)
    for name in names:
        cells = [(rows[name]["predicate_detection"], "recall")]
        cells += [(rows[name][task]["graph_constraint"], at_largest_k) for task in tasks]
        yield f"{harmless(name):{width}}{rows[name]['triples']:9}" + "".join(
            f"{100 * cell['motifs'][key]:8.1f} /{100 * cell['frequency'][key]:6.1f}"
            for cell, key in cells
        )
