"""Writing graphs' files and pictures into a folder, which is the work of ``relgraph draw``."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from PIL import Image
from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.files import Paths, as_paths
from relgraph.graph import EDGE, require_finite
from relgraph.io.export import EXPORTERS, PICTURES
from relgraph.io.fingerprint import Origin, origin_of, require_photo
from relgraph.io.ids import ANY_STEM, ByImage, example_with_hint
from relgraph.io.outputs import (
    InTheWay,
    output_path,
    record_of,
    require_free,
    require_same_origin,
    without_pictures,
    write_output,
)
from relgraph.io.photos import find_photos, open_photo, photos_for
from relgraph.runtime import progress
from relgraph.selection import TOP

if TYPE_CHECKING:
    from relgraph.io.relations.sources import Drawable

log = logging.getLogger(__name__)

STATED_COPY = "is a copy of a graph that a person has stated or reviewed"

Show = Callable[[HeteroData, int | None, float | None], None]
"""Gets each graph, with the ``top`` and ``min_score`` that choose among its relations."""


@dataclass
class GraphFolder:
    """A folder with a file for each image in each format, and which relations those show."""

    out: Path
    formats: Sequence[str]
    overwrite: bool
    top: int | None
    min_score: float | None

    def paths(self, ids: Iterable[str]) -> list[Path]:
        return [output_path(self.out, key, kind) for key in ids for kind in self.formats]

    def require_room(self, image_id: str, origin: Origin | None) -> None:
        """Refuse if one of the image's files was made for another photo of that name."""
        for path in () if self.overwrite else self.paths([image_id]):
            require_same_origin(path, origin)

    def content(self, path: Path, graph: HeteroData, photo: Image.Image | None) -> str | bytes:
        """Return a graph in the format of ``path``."""
        if path.suffix[1:] not in PICTURES:
            return EXPORTERS[path.suffix[1:]](graph, self.top, self.min_score)
        from relgraph.drawing.figure import graph_picture  # the rest need not wait for Matplotlib

        return graph_picture(graph, photo, path, top=self.top, min_score=self.min_score)

    def copy(
        self, path: Path, graph: HeteroData, photo: Image.Image | None, origin: Origin | None
    ) -> None:
        """Write a graph that was read. Guesses do not replace a copy of a person's graph."""
        stated = graph.reviewed or any(graph[kind].stated.any() for kind in ("box", EDGE))
        if not (stated or self.overwrite) and is_stated_copy(path):
            raise InTheWay(path, STATED_COPY)
        notes = {"stated": bool(stated) and path.suffix == ".json"}
        write_output(path, self.content(path, graph, photo), "graph", self.overwrite, origin, notes)

    def log_written(self) -> None:
        log.info("wrote %s files to %s", ", ".join(self.formats).upper(), self.out)


def is_stated_copy(path: Path) -> bool:
    return bool((record := record_of(path)) and record.notes.get("stated"))


def draw_graphs(
    show: Show,
    sources: Paths,
    out: str | Path,
    *,
    ids: Sequence[str] = (),
    photos: Paths | None = None,
    formats: Sequence[str] = ("png",),
    overwrite: bool = False,
    top: int | Literal["auto"] | None = "auto",
    min_score: float | None = None,
    limit: int | None = 20,
    edges: str = "auto",
    split: str | None = None,
) -> dict[str, str]:
    """Do what ``relgraph draw`` does, and return a message for each image that was skipped."""
    # Only now, since `relgraph graph` does without stores.
    from relgraph.io.relations.sources import drawables, files_read

    sources = as_paths(sources)
    first = None if photos else limit  # else it depends on which images have one
    listed = [item for source in sources for item in drawables(source, edges, split, ids, first)]
    found = without_pictures(find_photos(as_paths(photos)))
    files = photos_for((item.file_name for item in listed), found) if found else {}
    named = ", ".join(map(str, sources))
    chosen = _with_ids(listed, ids, named)
    if photos and not ids:
        chosen = _with_photos(chosen, files, found, named)
    if not ids and limit is not None and len(chosen) > limit:
        log.info("taking the first %d of %d images; see --id and --limit", limit, len(chosen))
        chosen = chosen[:limit]
    folder = GraphFolder(Path(out), formats, overwrite, TOP if top == "auto" else top, min_score)
    inputs = chain(*map(files_read, sources), found.values())
    require_free(folder.paths(item.image_id for item in chosen), inputs, overwrite)

    broken, near = {}, ByImage(found.items()).near
    for item in progress(chosen, "drawing", "graph"):
        try:
            if photos and item.file_name not in files:
                raise InputError(f"{item.file_name}: not among the photos{near(item.file_name)}")
            photo = open_photo(files[item.file_name]) if photos else None
            graph = require_finite(item.graph(photo))
            if photo:
                require_photo(graph, photo)
            origin = origin_of(graph, files.get(item.file_name))
            folder.require_room(item.image_id, origin)
        except InputError as error:
            prefix = f"image {item.image_id}: "
            broken[item.image_id] = prefix + str(error).removeprefix(prefix)
            continue
        writer = replace(folder, top=None) if top == "auto" and item.annotated else folder
        for path in folder.paths([item.image_id]):
            try:
                writer.copy(path, graph, photo, origin)
            except InTheWay as error:
                broken[item.image_id] = str(error)
        show(graph, writer.top, min_score)
    if len(broken) < len(chosen):
        folder.log_written()
    return broken


def _with_ids(listed: list["Drawable"], ids: Sequence[str], source: str) -> list["Drawable"]:
    """Return the images that ``ids`` mean; without any, all."""
    if not listed:
        raise InputError(f"{source}: holds no images")
    by_id = {item.image_id: item for item in listed}
    if len(by_id) < len(listed):
        [(twice, _)] = Counter(item.image_id for item in listed).most_common(1)
        raise InputError(f"{source}: two graphs have the id {twice!r}; give one source or --split")
    known = ByImage(({item.file_name: item for item in listed} | by_id).items())
    chosen = {key: known.get(key, ANY_STEM) for key in ids}
    if missing := next((key for key, item in chosen.items() if not item), None):
        like = known.near(missing) or f"; one is {listed[0].image_id!r}"
        raise InputError(f"{source}: has no image {missing!r}{like}")
    return list(filter(None, chosen.values())) or listed


def _with_photos(
    listed: list["Drawable"], files: Mapping[str, Path], photos: Iterable[str], source: str
) -> list["Drawable"]:
    """Return the images that have one of the ``photos``, as ``files`` pairs them."""
    if lost := [item.file_name for item in listed if item.file_name not in files]:
        example = example_with_hint(lost, photos)
        if len(lost) == len(listed):
            raise InputError(f"{source}: none of its photos is there, such as {example}")
        log.info("%d images have no photo there, and are left out: %s", len(lost), example)
    return [item for item in listed if item.file_name in files]
