"""Annotated scene graphs, in any format that we read, as a PyG data set."""

import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch_geometric.data import Dataset, HeteroData

from relgraph.digests import short_digest
from relgraph.errors import InputError, quoted_list
from relgraph.files import as_path
from relgraph.geometry import grid_cells, position_code
from relgraph.graph import make_graph, set_edges, take_snapshot, without_features
from relgraph.io.annotations import AnnotatedImage, BoxPhrase
from relgraph.io.fingerprint import require_photo
from relgraph.io.photos import photo_path
from relgraph.io.relations import graphs_in, iter_relations, relation_format, require_split
from relgraph.io.relations.sources import extent, kept_attributes
from relgraph.numbering import KINDS, Names, numbered
from relgraph.recipe import OWN_BOXES, Recipe
from relgraph.regions import words
from relgraph.regions.config import SIGLIP
from relgraph.relations.annotations import Exclusion, PhotoFolder
from relgraph.relations.data import GRID, BoxFeatures
from relgraph.relations.predictions import of_annotations
from relgraph.runs.hub import model_version
from relgraph.runs.tensors import load_tensors
from relgraph.runtime import progress
from relgraph.transforms import share_names

log = logging.getLogger(__name__)

REFERS_TO = ("phrase", "refers_to", "box")


class RelationDataset(Dataset):
    """The annotated scene graphs of a relation file or folder, or of a folder of graph files.

    Each item is a scene graph, in the file's order, with its boxes' attributes. It also has
    ``graph["phrase"]``, with ``text``, ``sentence`` and ``span``, and ``graph["phrase",
    "refers_to", "box"]``; only Flickr30k Entities fills these. Graph files keep their scores,
    guesses and features.

    Args:
        path: A file or folder in any of the relation formats.
        split: ``"train"``, ``"val"`` or ``"test"``, if the data has it; by default, all images.
            All splits of one ``path`` are numbered alike.
        transform: Applied to each graph as it is read.
        photos: A folder. Each box, each cell of a 3 x 3 grid and the whole photo then get features,
            ``x``, in float32. Images without a photo are left out, with a warning.
        names: Another data set's :attr:`names`. Their numbers stay, and new names come after them.
        backbone: The network that gives the features.
        cache: The folder that keeps the features, so that they are computed once; by default
            ``features`` in relgraph's cache.
        exclude: A file that lists images to leave out.
        skip_corrupt: Warn of corrupt records, and leave them out.
    """

    names: Names
    """What the numbers stand for: ``names.classes``, ``.predicates`` and ``.attributes``."""

    def __init__(
        self,
        path: str | Path,
        split: str | None = None,
        transform: Callable[[HeteroData], HeteroData] | None = None,
        *,
        photos: str | Path | None = None,
        names: Names | None = None,
        backbone: str | Path = SIGLIP,
        cache: str | Path | None = None,
        exclude: str | Path | None = None,
        skip_corrupt: bool = False,
    ) -> None:
        super().__init__(transform=transform)
        self.path, exclusion = as_path(path), Exclusion(exclude)
        if not (names is None or isinstance(names, Names)):
            raise InputError(f"names must be a data set's or a graph's `names`, not {names!r:.60}")
        folder = PhotoFolder(as_path(photos)) if photos else None
        require_split(self.path, split, "read it whole and slice it, as in dataset.shuffle()[:0.9]")
        self._graphs = dict[str, HeteroData]()  # of graph files, by id
        if relation_format(self.path)[0] == "graph":
            images = self._read_graphs(split, names, skip_corrupt, keep_features=not folder)
        else:
            images = self._read_annotations(split, names, skip_corrupt)
        self._images = list(exclusion.filter(images))
        exclusion.report()
        if not self._images:
            raise InputError(f"{self.path}: holds no images{f' in {split}' if split else ''}")
        if names:
            _warn_of_new(self.path, names, self.names)
        self._features = list[tuple[Path, Path]]()  # each image's photo, and its file in the cache
        if folder:
            self._describe(folder, str(backbone), cache)
        elif unsized := sum(not image.size for image in self._images):
            message = "%s: states no size for %d images, so the extent of their boxes stands for it"
            log.warning(message, self.path, unsized)
        self._numbers = [
            {name: number for number, name in enumerate(getattr(self.names, kind))}
            for kind in KINDS
        ]

    def _read_annotations(
        self, split: str | None, names: Names | None, skip_corrupt: bool
    ) -> list[AnnotatedImage]:
        images = list(iter_relations(self.path, split, skip_corrupt=skip_corrupt))
        for image in images:
            image.attributes = {box: kept_attributes(image, box) for box in image.attributes}
        every: Iterable[AnnotatedImage] = images
        if split and not names:
            every = iter_relations(self.path, skip_corrupt=skip_corrupt)
        self.names = _names_in(every, names or Names())
        return images

    def _read_graphs(
        self, split: str | None, names: Names | None, skip_corrupt: bool, keep_features: bool
    ) -> list[AnnotatedImage]:
        """Keep the graphs, and return what finding their photos needs."""
        graphs = list(graphs_in(self.path, split, skip_corrupt))
        if split and not names:
            names = share_names(graphs_in(self.path, None, skip_corrupt))[0].names
        kinds = {(Recipe(g.recipe).backbone, g["box"].x.size(1)) for g in graphs}
        if keep_features and len(kinds) > 1:
            message = "%s: its graphs' features are not of one kind, and are left out; give photos="
            log.warning(message, self.path)
        if not keep_features or len(kinds) > 1:
            graphs = list(map(without_features, graphs))
        images = []
        for graph in share_names(graphs, names):
            key = graph.image_id = str(graph.image_id)  # a batch needs ids of one type
            if (first := self._graphs.setdefault(key, graph)) is not graph:
                raise InputError(f"image {key} is in {first.file} and in {graph.file}")
            self.names, size = graph.names, tuple(graph["image"].wh[0].tolist())
            images.append(AnnotatedImage(key, graph["box"].xyxy.tolist(), size=size))
        return images

    def _describe(self, folder: PhotoFolder, backbone: str, cache: str | Path | None) -> None:
        """Compute the features that the cache lacks now, so that no loader's worker has to."""
        found = [(image, folder.find(image)) for image in self._images]
        missing = [image for image, photo in found if not photo]
        if len(missing) == len(found):
            raise folder.lacks(missing[0])
        if missing:
            folder.warn_of_missing(missing[0], len(missing), "they are left out")
        features = BoxFeatures(backbone)
        if not model_version(backbone):
            _ = features.backbone  # it has a version once it is downloaded
        home = as_path(cache) if cache else words.cache_folder() / "features"
        home = home.absolute() / short_digest([backbone, model_version(backbone)])
        self._images, self._recipe = [], Recipe.of(backbone=backbone, grid=GRID)
        for image, photo in progress([pair for pair in found if pair[1]], "features", "photo"):
            if self._graphs:
                require_photo(self._graphs[image.image_id], photo)
            xyxy = torch.tensor(image.boxes, dtype=torch.float32).view(-1, 4)
            self._features.append((photo, features.cached_file(photo, image, xyxy, home)))
            self._images.append(image)

    @property
    def ids(self) -> list[str]:
        """The image ids, in the order of the data set."""
        return [self._images[index].image_id for index in self.indices()]

    @property
    def num_classes(self) -> int:
        """The number of the boxes' classes."""
        return len(self.names.classes)

    def len(self) -> int:
        return len(self._images)

    def get(self, idx: int) -> HeteroData:
        image = self._images[idx]
        saved = load_tensors(self._features[idx][1]) if self._features else {}
        if self._graphs:
            graph = self._graphs[image.image_id].clone().apply(torch.Tensor.float, "x")
        else:
            graph = self._graph(image, saved["size"].tolist() if saved else image.size)
        if saved:
            wh, rows = graph["image"].wh[0], saved["x"].float()
            cells = grid_cells(GRID, *wh.tolist())
            graph["box"].x, graph["image"].x, x = rows.split([len(image.boxes), 1, len(cells)])
            graph["cell"].update({"x": x, "xyxy": cells, "pos": position_code(cells, wh)})
            graph.recipe = Recipe(graph.recipe).with_features_of(self._recipe).text
            graph.photo = photo_path(self._features[idx][0])
        return _with_phrases(graph, image.phrases)

    def _graph(self, image: AnnotatedImage, size: Sequence[float] | None) -> HeteroData:
        classes, predicates, attributes = self._numbers
        rows, (width, height) = of_annotations(image, ""), size or extent(image)
        label = torch.tensor([classes[name] for name in rows.labels], dtype=torch.long)
        predicate = torch.tensor([predicates[name] for name in rows.predicates], dtype=torch.long)
        recipe = {"detector": OWN_BOXES}
        graph = make_graph(image.image_id, (width, height), rows.xyxy, label, (), recipe=recipe)
        for box, listed in image.attributes.items():
            graph["box"].attributes[box, : len(listed)] = torch.tensor(
                [attributes[w] for w in listed]
            )
        graph.names = self.names
        pairs = rows.edge_index.contiguous()
        set_edges(take_snapshot(graph), pairs, predicate, self.names.predicates)
        graph.reviewed = True
        return graph


def _names_in(images: Iterable[AnnotatedImage], known: Names) -> Names:
    """Add the names that occur to those that are ``known``, in alphabetical order."""
    classes, predicates, attributes = used = set[str](), set[str](), set[str]()
    for image in images:
        classes.update(image.labels)
        predicates.update(predicate for _, predicate, _ in image.triples)
        attributes.update(*image.attributes.values())
    lists = zip(used, (getattr(known, kind) for kind in KINDS), strict=True)
    return Names(*(numbered(sorted(found), listed)[1] for found, listed in lists))


def _warn_of_new(path: Path, given: Names, names: Names) -> None:
    for kind in KINDS:
        if new := list(getattr(names, kind)[len(getattr(given, kind)) :]):
            message = "%s: has %s that the given names lack, which are numbered after them: %s"
            log.warning(message, path, kind, quoted_list(new, 5))


def _with_phrases(graph: HeteroData, phrases: Sequence[BoxPhrase]) -> HeteroData:
    """Store the phrases even if there are none, or a batch's edges would point astray."""
    nodes = graph["phrase"]
    nodes.num_nodes = len(phrases)
    nodes.text = [sentence[start:stop] for sentence, start, stop, _ in phrases]
    nodes.sentence = [phrase.sentence for phrase in phrases]
    table = torch.tensor([phrase[1:] for phrase in phrases], dtype=torch.long).view(-1, 3)
    nodes.span = table[:, :2].contiguous()
    graph[REFERS_TO].edge_index = torch.stack([torch.arange(len(phrases)), table[:, 2]])
    return graph
