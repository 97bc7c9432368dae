"""Annotated images as a relation model reads them: numbered graphs, features and batches."""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from torch_geometric.data import Batch, Data

from relgraph.devices import default_device
from relgraph.digests import content_hash, short_digest
from relgraph.errors import InputError
from relgraph.geometry import MAX_BOXES, grid_cells, iou
from relgraph.graph import UNKNOWN, Names
from relgraph.io.annotations import AnnotatedImage, warn_of_misfit
from relgraph.io.photos import full_size, open_photo
from relgraph.language.english import plain_name
from relgraph.regions.backbone import Backbone
from relgraph.relations.annotations import PartlyStated, PhotoFolder
from relgraph.relations.config import LabelConfig
from relgraph.runs.tensors import load_tensors, save_tensors
from relgraph.runtime import progress

MATCH_IOU = 0.5  # two boxes of one class that overlap this much stand for the same object
GRID = 3  # cells a side, from which the joint regions are pooled

Example = tuple[AnnotatedImage, Data]  # an image, and its graph


def choose_names(images: Sequence[AnnotatedImage], config: LabelConfig) -> Names:
    """Return the classes and predicates that the config lists, or else those that occur."""
    classes = config.classes or sorted({label for image in images for label in image.labels})
    predicates = config.predicates or sorted({p for image in images for _, p, _ in image.triples})
    return Names(tuple(classes), tuple(predicates))


class LabelMap:
    """Finds the number of a class or predicate by any of its names.

    With ``any_name``, other classes are numbered after the model's own, as they are met. A name
    with underscores, such as "sit_on", is also found with spaces.
    """

    def __init__(self, names: Names, config: LabelConfig, any_name: bool = False) -> None:
        self.names, self.any_name, self.others = names, any_name, dict[str, int]()
        self.classes = _numbers(names.classes, config.classes or {})
        self._classes = _with_spaces(self.classes)
        self.predicates = _with_spaces(_numbers(names.predicates, config.predicates or {}))
        self._keeps_all = not config.classes

    def class_number(self, name: str) -> int:
        if (name := plain_name(name)) in self._classes or name == "unknown" or not self.any_name:
            return self._classes.get(name, UNKNOWN)
        return self.others.setdefault(name, len(self.names.classes) + len(self.others))

    def encode(self, images: Iterable[AnnotatedImage]) -> list[Example]:
        """Return each image that is left with a relation, with its graph."""
        return [(image, graph) for image in images if (graph := self.graph(image)).num_edges]

    def graph(self, image: AnnotatedImage) -> Data:
        kept = self._kept(image)
        if len(kept) > MAX_BOXES:
            raise InputError(
                f"image {image.image_id} has {len(kept):,} boxes, and the limit is {MAX_BOXES:,}; "
                "leave it out with --exclude"
            )
        triples = [
            (kept[subject], kept[obj], self.predicates[predicate])
            for subject, predicate, obj in image.triples
            if subject in kept and obj in kept and predicate in self.predicates
        ]
        columns = torch.tensor(triples, dtype=torch.long).view(-1, 3).t()
        labels = [self.class_number(image.labels[i]) for i in kept]
        return Data(
            label=torch.tensor(labels, dtype=torch.long),
            xyxy=torch.tensor([image.boxes[i] for i in kept], dtype=torch.float32),
            edge_index=columns[:2],
            predicate=columns[2],
            num_nodes=len(kept),
        )

    def doubtful_pairs(self, image: AnnotatedImage, graph: Data) -> Tensor:
        """The pairs that must not train as unrelated: a model's guesses, and near copies."""
        kept = self._kept(image)
        guessed = image.guessed_pairs if isinstance(image, PartlyStated) else []
        ends = [(kept[s], kept[o]) for s, o in guessed if s in kept and o in kept]
        pairs = torch.tensor(ends, dtype=torch.long).view(-1, 2).t()
        return _near_copies(graph, torch.cat([graph.edge_index, pairs], dim=1))

    def _kept(self, image: AnnotatedImage) -> dict[int, int]:
        """The new number of each box whose class is kept."""
        kept = (
            i for i, name in enumerate(image.labels) if self._keeps_all or name in self._classes
        )
        return {old: new for new, old in enumerate(kept)}


def _numbers(names: Sequence[str], aliases: Mapping[str, list[str]]) -> dict[str, int]:
    return {
        plain_name(alias): number
        for number, name in enumerate(names)
        for alias in [name, *aliases.get(name, [])]
    }


def _with_spaces(numbers: dict[str, int]) -> dict[str, int]:
    return {name.replace("_", " "): number for name, number in numbers.items()} | numbers


def unrelated_pairs(graph: Data) -> Tensor:
    """Every ordered pair of different boxes that is neither annotated nor in doubt: ``[2, E]``."""
    unrelated = ~torch.eye(len(graph.label), dtype=torch.bool)
    unrelated[graph.edge_index[0], graph.edge_index[1]] = False
    if "doubtful_index" in graph:
        unrelated[graph.doubtful_index[0], graph.doubtful_index[1]] = False
    return unrelated.nonzero().t()


def _near_copies(graph: Data, pairs: Tensor) -> Tensor:
    """These pairs, and all that scoring would accept in their place: ``[2, E]``."""
    overlapping = iou(graph.xyxy[:, None], graph.xyxy) >= MATCH_IOU
    same = (graph.label[:, None] == graph.label) & overlapping
    subjects, objects = same.fill_diagonal_(True).float()[pairs]
    return (subjects.t() @ objects).nonzero().t()


def load_batch(graphs: Sequence[Data], negatives: int, images: Sequence[int]) -> Batch:
    """Batch these images, each with a sample of its unrelated pairs, weighted to stand for all.

    The sample depends on the batch alone, so a resumed run draws the same.
    """
    generator = torch.Generator().manual_seed(int(short_digest(list(images)), 16))
    chosen = [copy.copy(graphs[image]) for image in images]
    for graph in chosen:
        pairs = unrelated_pairs(graph)
        if (total := pairs.size(1)) > negatives:
            pairs = pairs[:, torch.randperm(total, generator=generator)[:negatives]]
        graph.unrelated_index = pairs
        graph.unrelated_weight = torch.full((pairs.size(1),), max(total / negatives, 1.0))
    return Batch.from_data_list(chosen)


def fit_to_photo(graph: Data, image: AnnotatedImage, photo: Image.Image) -> None:
    """Move a graph's annotated boxes onto its photo, which may have been resized since."""
    scale = torch.tensor(full_size(photo)) / torch.tensor(_annotated_size(image, photo))
    graph.xyxy = graph.xyxy * scale.tile(2)
    graph.wh = torch.tensor(full_size(photo), dtype=torch.float64)


def _annotated_size(image: AnnotatedImage, photo: Image.Image) -> tuple[float, float]:
    """The size that the boxes go by. If the file states it, they have been checked against it."""
    if not image.size:
        warn_of_misfit(f"image {image.image_id}", image.boxes, full_size(photo))
    return image.size or full_size(photo)


class BoxFeatures:
    """Describes annotated boxes, a photo at a time, so that no other sways them.

    It runs in fp32, so that training and the scores on true boxes do not depend on the processor.
    """

    def __init__(self, backbone: str) -> None:
        self.name = backbone

    @cached_property
    def backbone(self) -> Backbone:
        return Backbone(self.name, default_device())

    def describe(self, photo: Image.Image, graph: Data) -> None:
        """Give a graph, whose boxes are in the photo's pixels, its features."""
        _attach(graph, self._rows(photo, graph.xyxy, full_size(photo)), full_size(photo))

    def describe_all(self, examples: Sequence[Example], photos: PhotoFolder, cache: Path) -> int:
        """Give each graph its features, or zeros without a photo. Return their channels."""
        missing = []
        for image, graph in progress(examples, "features", "photo"):
            if path := photos.find(image):
                saved = load_tensors(self.cached_file(path, image, graph.xyxy, cache))
                _attach(graph, saved["x"].clone(), saved["size"].tolist())  # lets go of the file
                channels = graph.x.size(1)
            else:
                missing.append((image, graph))
        for _, graph in missing:
            zero = torch.zeros(1, 1, dtype=torch.half)
            _attach(graph, zero.expand(graph.num_nodes + 1 + GRID**2, channels), (1, 1))
        if missing:
            photos.warn_of_missing(missing[0][0], len(missing), "they train without features")
        return channels

    def cached_file(self, path: Path, image: AnnotatedImage, xyxy: Tensor, cache: Path) -> Path:
        """Return the file of a photo's features, which are computed if ``cache`` lacks them.

        Its ``x`` has the boxes, the whole photo and the cells; the boxes go by its ``size``.
        """
        about = repr([self.name, GRID, content_hash(path), image.size, xyxy.tolist()])
        file = cache / f"{hashlib.sha256(about.encode()).hexdigest()[:32]}.safetensors"
        if not file.exists():
            size = _annotated_size(image, photo := open_photo(path))
            save_tensors(file, {"x": self._rows(photo, xyxy, size), "size": torch.tensor(size)})
        return file

    def _rows(self, photo: Image.Image, xyxy: Tensor, size: Sequence[float]) -> Tensor:
        scale = (torch.tensor(photo.size) / torch.tensor(size)).tile(2)
        return self.backbone([photo], [torch.cat([xyxy, _scene(size)]) * scale])[0].half()


def _attach(graph: Data, rows: Tensor, size: Sequence[float]) -> None:
    boxes = len(graph.xyxy)
    graph.x, graph.scene, graph.scene_xyxy = rows[:boxes], rows[None, boxes:], _scene(size)[None]


def _scene(size: Sequence[float]) -> Tensor:
    """The boxes of the whole photo and of its grid cells."""
    return torch.cat([grid_cells(1, *size), grid_cells(GRID, *size)])
