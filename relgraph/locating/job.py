"""The work of ``relgraph locate``: one phrase in many photos or graph files, with pictures."""

import logging
from collections.abc import Callable
from pathlib import Path

from PIL import Image
from torch_geometric.data import HeteroData

from relgraph.devices import PhotoPrecision
from relgraph.errors import InputError, printable
from relgraph.files import Paths, as_paths, walk_files
from relgraph.io.fingerprint import origin_of
from relgraph.io.graph_files import graph_files_in, names_graph_file, read_graphs
from relgraph.io.ids import SUFFIXES
from relgraph.io.outputs import (
    is_picture,
    output_path,
    require_free,
    without_pictures,
    write_output,
)
from relgraph.io.photos import find_photos, photo_path, photos_for
from relgraph.locating.locator import Location, Locator
from relgraph.runtime import progress
from relgraph.text import words_of

log = logging.getLogger(__name__)

MAX_PRINTED = 3


def locate_in_files(
    show: Callable[[str, list[Location]], None],
    text: str,
    sources: Paths,
    *,
    photos: Paths | None = None,
    model: str | None = None,
    draw: str | Path | None = None,
    overwrite: bool = False,
    precision: PhotoPrecision = "auto",
) -> dict[str, str]:
    """Show each image's id with its locations, and return a message for each that was skipped."""
    words_of(text)
    if Path(text).suffix.lower() in SUFFIXES:
        raise InputError(f"{text}: is a photo's name; the phrase comes first, in quotes")
    given = _sources(as_paths(sources), as_paths(photos))
    pictures = {key: output_path(Path(draw), key, "png") for key in given} if draw else {}
    inputs = (source if isinstance(source, Path) else source.photo for source in given.values())
    require_free(pictures.values(), inputs, overwrite, "location")
    locator, broken = Locator.load(model, precision=precision), {}
    for image_id, source in progress(given.items(), "locating", "photo"):
        try:
            graph, photo = locator.opened(source)
        except InputError as error:
            if len(given) == 1:
                raise
            broken[image_id] = str(error)
            continue
        [found] = locator.in_photo([text], graph, photo)
        show(image_id, found)
        try:
            if draw:
                _draw(pictures[image_id], graph, photo, text, found, overwrite)
        except InputError as error:
            broken[image_id] = str(error)
    if draw and len(broken) < len(given):
        log.info("wrote pictures to %s", draw)
    return broken


def described(found: list[Location]) -> list[str]:
    """Return a line for the best location, and for any close rival."""
    return [
        f"{score:.2f}  {printable(name)} at {[round(side) for side in xyxy]}, "
        + ("not in the graph" if box is None else f"box {box}")
        for box, xyxy, score, name in found[:MAX_PRINTED]
        if score >= found[0].score / 3
    ] or ["nothing fits"]


def _sources(paths: list[Path], photos: list[Path]) -> dict[str, Path | HeteroData]:
    """Return each photo's file, and each graph file's graph with its photo, by id.

    A folder stands for its graph files if ``photos`` are given, or if it has no photo itself.
    """
    files, graphs = [], []
    for path in paths:
        lacks_photos = path.is_dir() and all(
            is_picture(file) for _, file in walk_files(path) if file.suffix.lower() in SUFFIXES
        )
        listed = path.is_dir() and (photos or lacks_photos) and list(graph_files_in(path))
        if listed or names_graph_file(path):
            graphs += [graph for file in listed or [path] for graph in read_graphs(file)]
        else:
            files.append(path)
    given = dict[str, Path | HeteroData](without_pictures(find_photos(files)) if files else {})
    if photos and not graphs:
        raise InputError("--photos is for graph files; give photos themselves after the phrase")
    if graphs and not photos:
        log.warning("without --photos, graphs are searched by their names and boxes alone")
    ids = [str(graph.image_id) for graph in graphs]
    found = photos_for(ids, without_pictures(find_photos(photos))) if photos else {}
    for image_id, graph in zip(ids, graphs, strict=True):
        if image_id in given:
            raise InputError(f"{graph.file}: another photo or graph has the id {image_id!r}")
        if photos and image_id not in found:
            raise InputError(f"{graph.file}: {image_id} is not among the photos")
        graph.photo = photo_path(found[image_id]) if photos else graph.photo
        given[image_id] = graph
    return given


def _draw(
    path: Path,
    graph: HeteroData,
    photo: Image.Image | None,
    text: str,
    found: list[Location],
    overwrite: bool,
) -> None:
    from relgraph.drawing.figure import box_picture  # it imports Matplotlib

    boxes = {f"{best.name} {best.score:.2f}": best.xyxy for best in found[:1]}
    caption = text if found else f"nothing fits: {text}"
    picture = box_picture(photo, graph["image"].wh[0].tolist(), boxes, caption, path)
    origin = origin_of(graph, Path(graph.photo) if photo else None)
    write_output(path, picture, "location", overwrite, origin)
