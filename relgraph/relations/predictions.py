"""Reading anyone's scene graphs for scoring, and putting their boxes in the true ones' pixels."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.files import as_path
from relgraph.graph import EDGE, Direction, box_names, is_whole, require_finite
from relgraph.io.annotations import SIZE_TOLERANCE, AnnotatedImage
from relgraph.io.photos import size_on_disk
from relgraph.io.relations import graphs_in, has_split, iter_relations, relation_format
from relgraph.io.relations.benchmark import BenchmarkFile, benchmark_file, resized_size
from relgraph.io.store import RegionStore, list_shards
from relgraph.relations.annotations import PhotoFolder
from relgraph.relations.metrics import best_triples

log = logging.getLogger(__name__)

Source: TypeAlias = str | Path | HeteroData
Size = Sequence[float]
MIN_REACH, MIN_REACH_IMAGES = 0.9, 20  # among so many images, some box comes this near to an edge


class Prediction(NamedTuple):
    """An image's boxes, and its triples with their scores."""

    image_id: str
    source: str
    """Its file, for messages."""
    labels: list[str]
    xyxy: Tensor
    edge_index: Tensor
    predicates: list[str]
    score: Tensor
    size: Size | None = None
    resized: bool = False
    """Whether its boxes go by the size to which Scene-Graph-Benchmark brought the photo."""


class PredictionReader:
    """Reads predictions an image at a time. Of a relation file with splits, it reads ``split``."""

    def __init__(self, split: str | None, k: int, skip_corrupt: bool) -> None:
        self.split, self.k, self.skip_corrupt = split, k, skip_corrupt
        self.classes, self.predicates = set[str](), set[str]()
        """The names that a file lists as its model's, whether or not they are predicted."""

    def read(self, sources: Source | Iterable[Source]) -> Iterator[Prediction]:
        for source in [sources] if isinstance(sources, Source) else sources:
            if isinstance(source, HeteroData):
                yield _of_graph(source)
            elif isinstance(source, str | PathLike):
                yield from self._read_path(as_path(source))
            else:
                raise InputError(f"predictions must be paths or scene graphs, not {source!r:.60}")

    def _read_path(self, path: Path) -> Iterator[Prediction]:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        if list_shards(path):
            yield from map(_of_graph, RegionStore(path))
        elif file := benchmark_file(path):
            yield from self._read_benchmark(BenchmarkFile(file))
        else:
            split = self.split if self.split and has_split(path, self.split) else None
            if relation_format(path)[0] == "graph":
                yield from map(_of_graph, graphs_in(path, split, self.skip_corrupt))
                return
            for image in iter_relations(path, split, skip_corrupt=self.skip_corrupt):
                yield of_annotations(image, str(path))

    def _read_benchmark(self, file: BenchmarkFile) -> Iterator[Prediction]:
        self.classes.update(file.classes)
        self.predicates.update(file.predicates)
        for name, labels, xyxy, pairs, scores in file.read(self.skip_corrupt):
            best = best_triples(pairs, scores, self.k)
            scored = best["score"] >= 0
            predicates = [file.predicates[n] for n in best["predicate"][scored].tolist()]
            triples = best["edge_index"][:, scored], predicates, best["score"][scored]
            yield Prediction(name, str(file.path), labels, xyxy, *triples, resized=True)


def _of_graph(graph: HeteroData) -> Prediction:
    if not is_whole(graph):
        raise InputError("predictions must be whole scene graphs; give a batch's to_data_list()")
    edges = require_finite(graph)[EDGE]
    forward = edges.direction == Direction.FORWARD
    return Prediction(
        str(graph.image_id),
        getattr(graph, "file", "") or "the predictions",
        box_names(graph),
        graph["box"].xyxy.detach().cpu(),
        edges.edge_index[:, forward].cpu(),
        [graph.names.predicates[number] for number in edges.predicate[forward].tolist()],
        edges.score[forward].detach().cpu(),
        graph["image"].wh[0].tolist(),
    )


def of_annotations(image: AnnotatedImage, source: str) -> Prediction:
    """Give every annotated triple a score of 1, so that they rank in their order."""
    pairs = torch.tensor([(s, o) for s, _, o in image.triples], dtype=torch.long).view(-1, 2).t()
    xyxy = torch.tensor(image.boxes, dtype=torch.float32).view(-1, 4)
    triples = pairs, [predicate for _, predicate, _ in image.triples], torch.ones(pairs.size(1))
    return Prediction(image.image_id, source, image.labels, xyxy, *triples, image.size)


class BoxScaler:
    """Moves predicted boxes into the pixels of the true ones, and notices a wrong ``resized``."""

    def __init__(self, photos: PhotoFolder | None, resized: Sequence[int]) -> None:
        if len(resized) != 2 or not (0 < resized[0] <= resized[1] or not any(resized)):
            raise InputError("--resized takes a short side and then a long one, or 0 0")
        self.photos, self.resized = photos, resized
        self._scaled, self._unsized, self._reach = 0, 0, dict[str, float]()

    def scaled(self, found: Prediction, image: AnnotatedImage) -> tuple[Tensor, Size | None]:
        """Return the boxes, and the size by which the true ones go, if it is known."""
        path = self.photos and (found.resized or not image.size) and self.photos.find(image)
        photo_size = size_on_disk(path) if path else None
        size, seen = image.size or photo_size, found.size
        if found.resized:
            seen = self._seen_by_benchmark(found, photo_size or size)
        if not (size and seen):
            self._unsized += bool(seen)
            return found.xyxy, size
        scale = torch.tensor(size, dtype=torch.float32) / torch.tensor(seen, dtype=torch.float32)
        self._scaled += not found.resized and bool((scale != 1).any())
        return found.xyxy * scale.tile(2), size

    def _seen_by_benchmark(self, found: Prediction, size: Size | None) -> Size | None:
        if not any(self.resized):
            return size
        if not size:
            raise InputError(
                f"{found.source}: its boxes are those of resized photos, and the truth states no "
                f"size for {found.image_id}; give --photos, with that photo"
            )
        seen = resized_size(size, *self.resized)
        if len(found.xyxy):
            self._reach[found.image_id] = float((found.xyxy[:, 2:] / torch.tensor(seen)).max())
        return seen

    def report(self) -> None:
        if self._scaled:
            log.info("%d graphs have another size than the truth, and are scaled", self._scaled)
        if self._unsized:
            log.info("%d true images state no size, so boxes are compared unscaled", self._unsized)
        if not self._reach:
            return
        taken = "photos that were resized to {} pixels, and {} at most".format(*self.resized)
        advice = "give --resized the run's INPUT.MIN_SIZE_TEST and MAX_SIZE_TEST"
        if beyond := [name for name, reach in self._reach.items() if reach > SIZE_TOLERANCE]:
            message = "the boxes of %d images, such as %s, reach beyond %s; %s"
            log.warning(message, len(beyond), beyond[0], taken, advice)
        elif len(self._reach) >= MIN_REACH_IMAGES and max(self._reach.values()) < MIN_REACH:
            log.warning("no box comes near the right or lower edge of %s; %s", taken, advice)
        else:
            log.info("taking the boxes for those of %s", taken)
