"""Giving a store a set of edges: a labeller's, or the user's own from annotation files."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.files import Paths, as_path, as_paths, write_text
from relgraph.geometry import best_matches
from relgraph.graph import EDGE, set_edges
from relgraph.io.annotations import AnnotatedImage
from relgraph.io.fingerprint import same_photo
from relgraph.io.graph_files import file_terms, is_graph_file, json_files, read_graphs
from relgraph.io.ids import ByImage
from relgraph.io.relations import iter_relations
from relgraph.io.shards import Shard, write_edges
from relgraph.io.store import DEFAULT_EDGES, RegionStore, default_edges, edges_path, list_shards
from relgraph.relations.labellers import (
    Labeller,
    Labelling,
    MotifsLabeller,
    SpatialLabeller,
    StoredEdges,
    label_stored,
    load_labeller,
    require_classes,
)
from relgraph.runs.migrate import RETIRED_LABELLERS
from relgraph.runs.terms import joined_terms
from relgraph.runtime import progress
from relgraph.snapshot import NO_SALIENCE

log = logging.getLogger(__name__)


def label(
    store: str | Path | RegionStore,
    *,
    model: str | Path | None = None,
    predicates: Sequence[str] | None = None,
    edges: Paths | None = None,
    name: str | None = None,
    skip_corrupt: bool = False,
) -> RegionStore:
    """Give a store's images their edges, as ``relgraph label`` does, and open it with them.

    Args:
        store: What :func:`extract` or :func:`import_features` made, or its path.
        model: A relation run, or ``"spatial"`` for edges from geometry; by default, the starter.
        predicates: Relate the boxes by these words only. That is a set of edges of its own.
        edges: Your own edges instead: relation files or graph files.
        name: What to call those; by default, ``own``.
        skip_corrupt: Warn of each corrupt row in them, and go on without it.
    """
    path = as_path(store)
    if edges and model:
        raise InputError("give either --model or --edges")
    if predicates is not None and (edges or model == SpatialLabeller.name):
        raise InputError("--predicates are for a relation model, and not for --edges or spatial")
    if edges:
        name = "own" if name is None else name
        graphs = _add_own_edges(path, as_paths(edges), name, skip_corrupt)
    elif name or skip_corrupt:
        raise InputError("--name and --skip-corrupt go only with --edges")
    else:
        labeller = load_labeller(model)
        if isinstance(labeller, MotifsLabeller):
            labeller = labeller.with_predicates(predicates)
        graphs, name = label_store(path, labeller), labeller.name
        if predicates and isinstance(labeller, MotifsLabeller):
            labeller.warn_of_unused(_stored_predicates(path, name))
    log.info("%d images have the edge set %s", len(graphs), name)
    if (default := default_edges(path)) not in (None, name):
        log.info("unless that set is asked for by name, the store still opens with %s", default)
    return graphs


def label_store(store: Path, labeller: Labeller) -> RegionStore:
    """Write edges beside each shard that lacks this labeller's, and open the store with them."""
    name = labeller.name
    if isinstance(labeller, StoredEdges):
        return RegionStore(store, name)
    if missing := _unlabelled(store, name):
        if isinstance(labeller, MotifsLabeller):
            require_classes(str(store), next(Shard(missing[0]).graphs()))
            labeller.model.announce()
        log.info("labelling the edges of %s", store)
        _write_edge_set(store, name, partial(label_stored, labeller))
    default = default_edges(store)
    restricted = isinstance(labeller, MotifsLabeller) and labeller.is_restricted
    if default in RETIRED_LABELLERS and not restricted and _unlabelled(store, default):
        write_text(store / DEFAULT_EDGES, f"{name}\n")
        log.warning(
            "%s: its labeller, %s, no longer ships, so all of its images are labelled anew, and it "
            "now opens with %s. The earlier images' edges are kept in edges/%s",
            *(store, RETIRED_LABELLERS[default], name, default),
        )
    return RegionStore(store, name)


def _stored_predicates(store: Path, name: str) -> set[str]:
    """List the predicates that any edge of a set has."""
    shards = (Shard(edges_path(regions, name)) for regions in list_shards(store))
    return {s.names.predicates[n] for s in shards for n in np.unique(s.column("predicates"))}


def _unlabelled(store: Path, name: str) -> list[Path]:
    return [shard for shard in list_shards(store) if not edges_path(shard, name).exists()]


def _write_edge_set(store: Path, name: str, label: Labelling, source: str | None = None) -> None:
    """Write the set ``name`` for each shard that lacks it. The store goes on opening as it did."""
    if (default := default_edges(store)) not in (None, name):
        write_text(store / DEFAULT_EDGES, f"{default}\n")
    for shard in progress(_unlabelled(store, name), "labelling", "shard"):
        write_edges(edges_path(shard, name), label(Shard(shard).graphs()), source)


def _add_own_edges(store: Path, paths: Sequence[Path], name: str, skip: bool) -> RegionStore:
    """Store the files' edges as the set ``name``. A set never changes once it is written."""
    if not re.fullmatch(r"(?!motifs-|(?:spatial|auto)$)\w[\w.-]{0,63}", name, re.IGNORECASE):
        raise InputError(
            f"{name!r} cannot name a set of edges: use up to 64 letters, digits, - and _, "
            "and not spatial, auto or motifs-..."
        )
    graphs, annotated = RegionStore(store, edges=None), _AnnotatedEdges(paths, skip)
    written = filter(Path.exists, (edges_path(shard, name) for shard in list_shards(store)))
    if any(Shard(file).about.get("source") != annotated.digest for file in written):
        raise InputError(
            f"{store}: already has other edges called {name!r}, which a run may rely on; "
            "choose another --name"
        )
    # All images are matched first, so that a wrong file writes nothing.
    edges, images, triples = annotated.match_images(progress(graphs, "matching", "image"))
    if not edges:
        cause = "no relation's boxes match stored boxes (IoU 0.5)"
        cause = cause if images else f"has none of the store's images, such as {graphs.ids[0]}"
        raise InputError(f"{', '.join(map(str, paths))}: {cause}")
    if _unlabelled(store, name):  # else the store may be read-only
        _write_edge_set(store, name, partial(map, annotated), annotated.digest)
    log.info(
        "%d of %d images are annotated; %d of their %d relations join two stored boxes",
        *(images, len(graphs), edges, triples),
    )
    return RegionStore(store, name)


class _Annotation:
    """What is kept of an annotated image. A graph file's ``graph`` adds scores and the photo."""

    def __init__(self, image: AnnotatedImage, graph: HeteroData | None = None) -> None:
        self.boxes = np.array(image.boxes, np.float32).reshape(-1, 4)
        self.size, self.triples = image.size, image.triples
        self.scores, self.stated = [1.0] * len(image.triples), [True] * len(image.triples)
        self.salience = [NO_SALIENCE] * len(image.triples)
        self.file = self.fingerprint = ""
        if graph is not None:
            self.scores, self.stated = graph[EDGE].score.tolist(), graph[EDGE].stated.tolist()
            self.salience = graph[EDGE].salience.tolist()
            self.file, self.fingerprint = graph.file, graph.fingerprint

    def edges(self, graph: HeteroData) -> dict[tuple[int, str, int], tuple[float, ...]]:
        """Map the triples to the graph's boxes, each with its score, `stated` and salience."""
        match, edges = self._match(graph), dict[tuple[int, str, int], tuple[float, ...]]()
        rows = zip(self.triples, self.scores, self.stated, self.salience, strict=True)
        for (s, predicate, o), score, stated, salience in rows:
            if -1 not in (match[s], match[o]) and match[s] != match[o]:
                edge = match[s], predicate, match[o]
                if edge not in edges or stated > edges[edge][1]:
                    edges[edge] = score, stated, salience
        return edges

    def require_photo_of(self, graph: HeteroData) -> None:
        fingerprints = self.fingerprint, graph.fingerprint
        if all(fingerprints) and not same_photo(*fingerprints):
            raise InputError(
                f"{self.file}: was made for another photo than the store's "
                f"{graph.image_id}, or for a rotated one"
            )

    def _match(self, graph: HeteroData) -> list[int]:
        """Find each box's stored box, or -1. A resized copy's are stretched if more then match."""
        boxes, stored = torch.from_numpy(self.boxes), graph["box"].xyxy
        if len(boxes) == len(stored) and torch.allclose(boxes, stored, atol=0.01):
            return list(range(len(boxes)))  # the very same list, in which boxes may coincide
        scales = [(graph["image"].wh[0] / torch.tensor(self.size)).tile(2), 1] if self.size else [1]
        matches = [best_matches(boxes * scale, stored) for scale in scales]
        return max(matches, key=lambda match: int((match >= 0).sum())).tolist()


class _AnnotatedEdges:
    """Labels a graph with its image's annotations, carried over to the boxes that they overlap."""

    def __init__(self, paths: Sequence[Path], skip_corrupt: bool) -> None:
        digest, predicates = hashlib.sha256(), set[str]()
        by_name, by_id, by_coco_id = lists = [list[tuple[str, _Annotation]]() for _ in range(3)]
        for image, annotation in (item for path in paths for item in _read(path, skip_corrupt)):
            keys = image.file_name, image.image_id, image.coco_id
            digest.update(repr([image, keys, image.size, annotation.scores]).encode())
            # Stores hold the digests of version 1 files, whose scores said what was stated.
            if annotation.stated != [score >= 1 for score in annotation.scores]:
                digest.update(repr(annotation.stated).encode())
            if max(annotation.salience, default=NO_SALIENCE) >= 0:
                digest.update(repr(annotation.salience).encode())
            for items, key in zip(lists, keys, strict=True):
                if key:
                    items.append((key, annotation))
            predicates.update(predicate for _, predicate, _ in image.triples)
        self.digest, self.predicates = digest.hexdigest(), tuple(sorted(predicates))
        self._numbers = {name: number for number, name in enumerate(self.predicates)}
        self._terms = "\n".join(joined_terms(*map(file_terms, paths)))
        unique = [items for items in (by_name, by_id) if items and len(dict(items)) == len(items)]
        if by_id and not unique:
            [(key, _)] = Counter(key for key, _ in by_id).most_common(1)
            raise InputError(f"{paths[-1]}: image {key} is given more than once")
        self._tables = list(map(ByImage, [*unique, by_coco_id]))

    def match_images(self, graphs: Iterable[HeteroData]) -> list[int]:
        """Go by file name, id or COCO id, whichever gives most edges, and count what then matches.

        One file's id may be another photo's name, so the three are never mixed. Returns the numbers
        of edges, of images, and of those images' triples.
        """
        counts = np.zeros((len(self._tables), 3), int)
        for graph in graphs:
            found = [table.get(graph.image_id) for table in self._tables]
            for annotation in dict.fromkeys(filter(None, found)):
                annotation.require_photo_of(graph)
                tables = [other is annotation for other in found]
                counts[tables] += len(annotation.edges(graph)), 1, len(annotation.triples)
        best = max(range(len(counts)), key=lambda table: tuple(counts[table, :2]))
        self._annotations = self._tables[best]
        return counts[best].tolist()

    def __call__(self, graph: HeteroData) -> HeteroData:
        annotation = self._annotations.get(graph.image_id)
        edges = annotation.edges(graph) if annotation else {}
        rows = [(s, o, self._numbers[predicate]) for s, predicate, o in edges]
        columns = torch.tensor(rows, dtype=torch.long).reshape(-1, 3).t()
        scores, stated, salience = torch.tensor(list(edges.values())).reshape(-1, 3).t()
        graph.terms = self._terms
        return set_edges(
            graph, columns[:2], columns[2], self.predicates, scores, stated.bool(), salience
        )


def _read(path: Path, skip_corrupt: bool) -> Iterator[tuple[AnnotatedImage, _Annotation]]:
    files = json_files(path)
    if not files or not is_graph_file(files[0]):
        for image in iter_relations(path, skip_corrupt=skip_corrupt):
            yield image, _Annotation(image)
        return
    for graph in (graph for file in files for graph in read_graphs(file)):
        edges, names = graph[EDGE], graph.names.predicates
        ends = zip(edges.edge_index.t().tolist(), edges.predicate.tolist(), strict=True)
        image = AnnotatedImage(
            str(graph.image_id),
            boxes=graph["box"].xyxy.tolist(),
            triples=[(s, names[predicate], o) for (s, o), predicate in ends],
            size=graph["image"].wh[0].tolist(),
        )
        yield image, _Annotation(image, graph)
