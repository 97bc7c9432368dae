"""Scoring anyone's scene graphs against true ones, which is the work of ``relgraph score``."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch_geometric.data import Data

from relgraph.errors import InputError
from relgraph.files import as_path
from relgraph.io.annotations import AnnotatedImage
from relgraph.io.ids import ANY_STEM, ByImage, example_with_hint
from relgraph.io.relations import has_split, require_split, split_folders
from relgraph.io.relations.benchmark import RESIZED
from relgraph.relations.annotations import AnnotationReader, PhotoFolder
from relgraph.relations.metrics import RANKING_METRICS
from relgraph.relations.predictions import (
    BoxScaler,
    Prediction,
    PredictionReader,
    Size,
    Source,
    of_annotations,
)
from relgraph.runtime import progress

Triple = tuple[str, str, str]  # by name


def score(
    predictions: Source | Iterable[Source],
    relations: str | Path,
    *,
    split: str | None = None,
    train: str | Path | None = None,
    k: int | Sequence[int] = (20, 50, 100),
    photos: str | Path | None = None,
    resized: Sequence[int] = RESIZED,
    exclude: str | Path | None = None,
    skip_corrupt: bool = False,
) -> dict[str, Any]:
    """Score scene graphs against true ones, and return ``relgraph score --json``'s data.

    A true image without a prediction counts as missed, and so does a triple with a name that the
    predictions lack.

    Args:
        predictions: Scene graphs, graph files, a folder of them, a store, a relation file, or
            Scene-Graph-Benchmark's ``custom_prediction.json``.
        relations: The truth: a relation file or folder, in any format.
        split: Which of its splits; by default ``"test"`` if it has one, and else all its images.
        train: The training triples, for zero-shot recall; by default the truth's training split.
        k: The K of each R@K.
        photos: A folder, for the sizes of images where the truth states none.
        resized: The short side to which Scene-Graph-Benchmark brought the photos, and its limit on
            the long side. ``(0, 0)`` if the file's boxes are in the photos' own pixels.
        exclude: A file that lists true images to leave out.
        skip_corrupt: Warn of corrupt records, and leave them out.
    """
    k = [k] if isinstance(k, int) else k
    if min(k, default=0) < 1:
        raise InputError("--k must be above 0")
    scaler = BoxScaler(PhotoFolder(as_path(photos)) if photos else None, resized)
    path, reader = as_path(relations), AnnotationReader(exclude, skip_corrupt)
    require_split(path, split, "leave out --split, or name another")
    split = split or ("test" if has_split(path, "test") else None)
    truth = Truth(path, split, reader.read(path, split))
    reader.exclusion.report()
    if not truth.images:
        raise InputError(f"{path}: has no relations{reader.remark()}")
    reader.report_guesses()
    if not train and split in ("val", "test") and has_split(path, "train"):
        train = path
    seen = _training_triples(as_path(train), skip_corrupt) if train else None

    scoring = Scoring(truth, sorted(set(k)), seen, scaler)
    found = PredictionReader(split, max(k), skip_corrupt)
    for prediction in progress(found.read(predictions), "scoring", "image"):
        scoring.update(prediction)
    result = scoring.result(found.classes, found.predicates)
    scaler.report()
    return {"split": split or "all"} | result


@lru_cache(maxsize=2**16)
def _compared(name: str) -> str:
    """Spell a name alike whatever its case, spacing and underscores."""
    return " ".join(name.lower().replace("_", " ").split())


def _named_triples(image: AnnotatedImage) -> list[Triple]:
    names = list(map(_compared, image.labels))
    return [(names[s], _compared(predicate), names[o]) for s, predicate, o in image.triples]


def _training_triples(path: Path, skip_corrupt: bool) -> set[Triple]:
    reader = AnnotationReader(None, skip_corrupt)
    images = reader.read(path, "train" if has_split(path, "train") else None)
    if not (seen := {triple for image in images for triple in _named_triples(image)}):
        raise InputError(f"{path}: has no training triples{reader.remark()}")
    return seen


class Truth:
    """The true images that have relations, and which of them a prediction's id means."""

    def __init__(self, path: Path, split: str | None, images: Iterable[AnnotatedImage]) -> None:
        self.path, self._by_id = path, dict[str, AnnotatedImage]()
        for image in images:
            if self._by_id.setdefault(image.image_id, image) is not image:
                raise InputError(f"{path}: two images have the id {image.image_id}; give --split")
        self.images = [image for image in self._by_id.values() if image.triples]
        names = [(image.file_name or key, key) for key, image in self._by_id.items()]
        self._by_name, self._repeated = ByImage(names), Counter(name for name, _ in names)
        folders = split_folders(split) if split else ()
        self.long_ids = {f"{folder}/{key}": key for folder in folders for key in self._by_id}
        """Read with the other splits, an image whose id they have too gets its folder in front."""

    def find(self, name: str) -> AnnotatedImage | None:
        """Go by the id itself, and then by the photo's name. Ids and photos may both count."""
        if image := self._by_id.get(name) or self._by_id.get(self.long_ids.get(name, name)):
            return image
        if (key := self._by_name.get(name, ANY_STEM)) is None:
            return None
        image = self._by_id[key]
        if self._repeated[image.file_name or key] > 1:
            raise InputError(
                f"{self.path}: several images have the photo {image.file_name}, so the prediction "
                f"for {name} could be any of theirs; give it the image's id, such as {key}"
            )
        return image

    def repeats(self) -> int:
        """Count the triples that their image already has, with the same names and boxes."""
        total = 0
        for image in self.images:
            places = [(image.boxes[s], image.boxes[o]) for s, _, o in image.triples]
            total += len(places) - len(set(zip(_named_triples(image), places, strict=True)))
        return total


class Scoring:
    """Takes predictions in any order, and scores them in that of the truth."""

    def __init__(
        self, truth: Truth, ks: Sequence[int], seen: set[Triple] | None, scaler: BoxScaler
    ) -> None:
        self.truth, self.ks, self.seen, self.scaler = truth, ks, seen, scaler
        self._numbers, self._classes, self._predicates = dict[str, int](), set[str](), set[str]()
        self._found, self._strays = dict[str, tuple[Data, Size | None]](), list[str]()
        self._homes = dict[str, tuple[str, str]]()  # the id and file of each image's prediction

    def update(self, found: Prediction) -> None:
        self._classes.update(found.labels)
        self._predicates.update(found.predicates)
        if (image := self.truth.find(found.image_id)) is None:
            self._strays.append(found.image_id)
            return
        if (other := self._homes.get(image.image_id)) is not None:
            ids = {other[0], found.image_id}
            if not (image.image_id in ids and ids & self.truth.long_ids.keys()):
                raise InputError(
                    f"image {image.image_id} has two predictions: {other[0]} in {other[1]}, "
                    f"and {found.image_id} in {found.source}"
                )
            self._strays.append(image.image_id)  # the short id is another split's
            if found.image_id == image.image_id:
                return
        self._homes[image.image_id] = found.image_id, found.source
        if image.triples:
            xyxy, size = self.scaler.scaled(found, image)
            self._found[image.image_id] = self._numbered(found._replace(xyxy=xyxy)), size

    def _number(self, name: str) -> int:
        return self._numbers.setdefault(_compared(name), len(self._numbers))

    def _numbered(self, graph: Prediction) -> Data:
        label, predicate = (
            torch.tensor(list(map(self._number, names)), dtype=torch.long)
            for names in (graph.labels, graph.predicates)
        )
        edges = {"edge_index": graph.edge_index, "predicate": predicate, "score": graph.score}
        return Data(xyxy=graph.xyxy, label=label, **edges)

    def result(self, classes: set[str], predicates: set[str]) -> dict[str, Any]:
        """Score every true image. The predictions have these names, besides those that occur."""
        self._require_some()
        metrics = {name: kind(self.ks) for name, kind in RANKING_METRICS.items()}
        nothing = self._numbered(of_annotations(AnnotatedImage(""), "")), None
        triples = Counter[Triple]()
        for image in self.truth.images:
            found, size = self._found.get(image.image_id, nothing)
            true, named = self._numbered(of_annotations(image, "")), _named_triples(image)
            true.wh = torch.tensor(size or (math.inf, math.inf), dtype=torch.float64)
            if self.seen is not None:
                true.unseen = torch.tensor([triple not in self.seen for triple in named])
            triples.update(named)
            for metric in metrics.values():
                metric.update(true, found)

        uses = Counter(predicate for _, predicate, _ in triples.elements())
        result: dict[str, Any] = {"images": len(self.truth.images), "triples": triples.total()}
        result["repeated_triples"] = self.truth.repeats()
        if self.seen is not None:
            result["zero_shot_triples"] = sum(triples[key] for key in triples.keys() - self.seen)
        result |= {name: one.result() | one.intervals() for name, one in metrics.items()}
        result["per_predicate"] = {
            predicate: {"triples": count}
            | {name: one.of_predicate(self._number(predicate)) for name, one in metrics.items()}
            for predicate, count in uses.most_common()
        }
        ids = (image.image_id for image in self.truth.images)
        result["without_prediction"] = [key for key in ids if key not in self._found]
        result["without_truth"] = self._strays
        return result | self._unshared(triples, classes, predicates)

    def _require_some(self) -> None:
        if self._found:
            return
        if not (self._strays or self._homes):
            raise InputError("the predictions hold no images")
        names = [image.file_name or image.image_id for image in self.truth.images]
        example = example_with_hint(self._strays or [*self._homes], names)
        raise InputError(
            f"{self.truth.path}: has relations for none of the predicted images, such as "
            f"{example}; its own are like {names[0]}"
        )

    def _unshared(
        self, triples: Counter[Triple], classes: set[str], predicates: set[str]
    ) -> dict[str, Any]:
        """List the names that one side lacks; the truth's with the most used first."""
        classes = set(map(_compared, classes | self._classes))
        predicates = set(map(_compared, predicates | self._predicates))
        true_classes = Counter(name for s, _, o in triples.elements() for name in (s, o))
        true_predicates = Counter(predicate for _, predicate, _ in triples.elements())
        of_any_box = {_compared(name) for image in self.truth.images for name in image.labels}
        lost = (key for key in triples if not ({*key[::2]} <= classes and key[1] in predicates))
        return {
            "only_in_truth": {
                "classes": [name for name, _ in true_classes.most_common() if name not in classes],
                "predicates": [p for p, _ in true_predicates.most_common() if p not in predicates],
                "triples": sum(triples[key] for key in lost),
            },
            "only_in_predictions": {
                "classes": sorted(classes - of_any_box),
                "predicates": sorted(predicates - true_predicates.keys()),
            },
        }
