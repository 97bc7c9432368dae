"""The graphs in whatever ``relgraph draw`` is given: a graph file, a store or annotations."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.graph import MAX_ATTRIBUTES
from relgraph.io.graph_files import is_graph_file, json_files, read_graphs
from relgraph.io.graph_records import graph_from_dict
from relgraph.io.photos import full_size
from relgraph.io.relations import COMPANIONS, AnnotatedImage, read_relations
from relgraph.io.store import RegionStore, list_shards
from relgraph.io.units import warn_of_misfit

log = logging.getLogger(__name__)


class Drawable(NamedTuple):
    image_id: str
    file_name: str
    graph: Callable[[Image.Image | None], HeteroData]
    """Built on demand, from the photo if there is one: annotations may not state its size."""
    annotated: bool = False


def drawables(source: Path, edges: str, split: str | None) -> list[Drawable]:
    if not source.exists():
        raise InputError(f"{source}: no such file or folder")
    if list_shards(source):
        store = RegionStore(source, edges)
        return [
            Drawable(str(key), str(key), partial(_pick, store, row))
            for row, key in enumerate(store.ids)
        ]
    files = json_files(source)
    if files and all(map(is_graph_file, files)):
        graphs = [graph for file in files for graph in read_graphs(file)]
        return [
            Drawable(str(graph.image_id), str(graph.image_id), partial(_pick, graphs, row))
            for row, graph in enumerate(graphs)
        ]
    return [
        Drawable(image.image_id, image.file_name or image.image_id, partial(_graph, image), True)
        for image in read_relations(source, split)
    ]


def files_read(source: Path) -> list[Path]:
    """All that :func:`drawables` may open. A relation file has its names and sizes beside it."""
    if source.is_dir():
        return list(source.rglob("*.json"))
    beside = (source.with_name(f"{name}.json") for name in COMPANIONS)
    return [source] if is_graph_file(source) else [source, *beside]


def _pick(graphs: RegionStore | list[HeteroData], row: int, _: object) -> HeteroData:
    return graphs[row]


def _attributes(image: AnnotatedImage, box: int) -> list[str]:
    words = image.attributes.get(box, [])
    if len(words) > MAX_ATTRIBUTES:
        message = "image %s: box %d has %d attributes; keeping the first %d"
        log.warning(message, image.image_id, box, len(words), MAX_ATTRIBUTES)
    return words[:MAX_ATTRIBUTES]


def _graph(image: AnnotatedImage, photo: Image.Image | None) -> HeteroData:
    """Without a stated size, take the photo's or, failing that, the extent of the boxes."""
    extent = [max([1.0, *(box[side] for box in image.boxes)]) for side in (2, 3)]
    width, height = image.size or (full_size(photo) if photo else extent)
    if photo and not image.size:
        warn_of_misfit(f"image {image.image_id}", image.boxes, (width, height))
    boxes = [
        {"label": label, "xyxy": xyxy, "attributes": _attributes(image, number)}
        for number, (label, xyxy) in enumerate(zip(image.labels, image.boxes, strict=True))
    ]
    return graph_from_dict(
        {
            "image_id": image.image_id,
            "width": width,
            "height": height,
            "boxes": boxes,
            "relations": [{"subject": s, "predicate": p, "object": o} for s, p, o in image.triples],
        }
    )
