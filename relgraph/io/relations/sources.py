"""Listing the graphs in whatever holds some: graph files, a store or a relation file.

Listing them builds none, so that one of many costs little more than one alone.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.graph import MAX_ATTRIBUTES
from relgraph.graph_rows import graph_to_dict
from relgraph.io.annotations import AnnotatedImage, warn_of_misfit
from relgraph.io.graph_files import graph_ids, is_graph_file, json_files, read_graph, read_records
from relgraph.io.graph_records import Record, Relation, graph_from_dict, relations_in_words
from relgraph.io.ids import ANY_STEM
from relgraph.io.photos import full_size
from relgraph.io.relations import COMPANIONS, is_graph_folder, iter_relations
from relgraph.io.store import RegionStore, list_shards

log = logging.getLogger(__name__)


class Drawable(NamedTuple):
    """One image of a source, which is read on demand."""

    image_id: str
    file_name: str
    read: Callable[[Image.Image | None], Any]
    """Gives a store's graph, or else the record that a graph file would have."""
    graph_file: Path | None = None
    annotated: bool = False

    def graph(self, photo: Image.Image | None) -> HeteroData:
        """Build the graph, with the photo if there is one: annotations may not state its size."""
        content = self.read(photo)
        if self.graph_file:
            return read_graph(self.graph_file, content)
        return graph_from_dict(content) if self.annotated else content

    def relations(self) -> list[Relation]:
        """List the relations from the record, which is quicker than building the graph."""
        if self.graph_file or self.annotated:
            with suppress(LookupError, TypeError, ValueError, AttributeError, OverflowError):
                return relations_in_words(self.read(None))
        return relations_in_words(graph_to_dict(self.graph(None)))  # this names a record's fault


def drawables(
    source: Path, edges: str, split: str | None, ids: Sequence[str] = (), limit: int | None = None
) -> list[Drawable]:
    """List all of a source's images.

    A relation file is read through. Of that, only the images that ``ids`` may mean or, without
    those, the first ``limit`` are kept in memory, and only they can be built.
    """
    if not source.exists():
        raise InputError(f"{source}: no such file or folder")
    if list_shards(source):
        store = RegionStore(source, edges)
        return [
            Drawable(key, key, partial(_stored, store, row))
            for row, key in enumerate(map(str, store.ids))
        ]
    files = {file: is_graph_file(file) for file in json_files(source)}
    if any(files.values()) and (all(files.values()) or is_graph_folder(source, split)):
        return list(_in_files(files))
    return list(_annotated(iter_relations(source, split), ids, limit))


def files_read(source: Path) -> Iterator[Path]:
    """All that :func:`drawables` may open. A relation file has its names and sizes beside it."""
    if source.is_dir():
        yield from source.rglob("*.json")
    else:
        yield source
        if not is_graph_file(source):
            yield from (source.with_name(f"{name}.json") for name in COMPANIONS)


def _stored(store: RegionStore, row: int, _: object) -> HeteroData:
    return store[row]


def _in_files(files: dict[Path, bool]) -> Iterator[Drawable]:
    records = lru_cache(maxsize=1)(read_records)  # a file may hold many

    def record(file: Path, number: int, _: object) -> Any:
        return records(file)[number]

    homes, twice = dict[str, Path](), list[tuple[str, Path, Path]]()
    for file, has_graphs in files.items():
        if not has_graphs:
            log.warning("%s: left out, since it is no graph file", file)
            continue
        for number, key in enumerate(graph_ids(file)):
            if homes.setdefault(key, file) != file:
                twice.append((key, homes[key], file))
            yield Drawable(key, key, partial(record, file, number), file)
    if twice:
        more = f"; {len(twice) - 1} more ids are repeated" if len(twice) > 1 else ""
        log.warning("image %s is in %s and in %s%s", *twice[0], more)


def _annotated(
    images: Iterator[AnnotatedImage], ids: Sequence[str], limit: int | None
) -> Iterator[Drawable]:
    wanted = [(key, set(map(ask, ids))) for key, ask in ANY_STEM]
    for number, image in enumerate(images):
        names = image.image_id, image.file_name or image.image_id
        if ids:
            keep = any(key(name) in asked for key, asked in wanted for name in names)
        else:
            keep = limit is None or number < limit
        kept: Any = image if keep else None
        yield Drawable(*names, partial(_record, kept), annotated=True)


def kept_attributes(image: AnnotatedImage, box: int) -> list[str]:
    """List as many of a box's attributes as a graph has room for."""
    words = image.attributes.get(box, [])
    if len(words) > MAX_ATTRIBUTES:
        message = "image %s: box %d has %d attributes; keeping the first %d"
        log.warning(message, image.image_id, box, len(words), MAX_ATTRIBUTES)
    return words[:MAX_ATTRIBUTES]


def extent(image: AnnotatedImage) -> tuple[float, float]:
    """How far the boxes reach, which stands in for a size that nothing states."""
    width, height = (max([1.0, *(box[side] for box in image.boxes)]) for side in (2, 3))
    return width, height


def _record(image: AnnotatedImage, photo: Image.Image | None) -> Record:
    """Write an image as a graph file would. Its size is as stated, its photo's, or its boxes'."""
    width, height = image.size or (full_size(photo) if photo else extent(image))
    if photo and not image.size:
        warn_of_misfit(f"image {image.image_id}", image.boxes, (width, height))
    boxes = [
        {"label": label, "xyxy": xyxy, "attributes": kept_attributes(image, number)}
        for number, (label, xyxy) in enumerate(zip(image.labels, image.boxes, strict=True))
    ]
    return {
        "image_id": image.image_id,
        "width": width,
        "height": height,
        "boxes": boxes,
        "relations": [{"subject": s, "predicate": p, "object": o} for s, p, o in image.triples],
    }
