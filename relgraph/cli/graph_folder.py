"""The folder that ``relgraph graph`` and ``draw`` write, and resuming the work in it."""

import json
import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image
from torch_geometric.data import HeteroData

from relgraph.cli import FORMATS
from relgraph.cli.graph_maker import GraphMaker
from relgraph.errors import InputError
from relgraph.io.fingerprint import fingerprint, require_photo
from relgraph.io.graph_files import checked_graph, graph_text, output_path, read_graphs
from relgraph.io.origin import Origin
from relgraph.io.outputs import (
    REMEDY,
    InTheWay,
    record_of,
    require_same_origin,
    why_kept,
    write_output,
)
from relgraph.io.photos import content_hash, full_size, readable_photos

log = logging.getLogger(__name__)

PICTURES = ("png", "svg", "pdf")


@dataclass
class GraphFolder:
    out: Path
    formats: Sequence[str]
    overwrite: bool

    def paths(self, ids: Iterable[str]) -> list[Path]:
        return [output_path(self.out, key, kind) for key in ids for kind in self.formats]

    def require_room(self, image_id: str, origin: Origin | None) -> None:
        """Refuse if one of the image's files was made for another photo of that name."""
        for path in () if self.overwrite else self.paths([image_id]):
            require_same_origin(path, origin)


def file_content(
    graph: HeteroData, photo: Image.Image | None, path: Path, top: int | None, lowest: float | None
) -> str | bytes:
    """A graph in the format of ``path``."""
    if path.suffix[1:] not in PICTURES:
        return graph_text(graph, path.suffix)
    from relgraph.drawing.figure import graph_picture  # the rest need not wait for Matplotlib

    return graph_picture(graph, photo, path, top, lowest)


class _Skipped(InputError):
    """One photo cannot be done, which stops no other."""


@dataclass
class _Photo:
    """A photo that is decoded only if there is work to do on it."""

    image_id: str
    file: Path

    @cached_property
    def image(self) -> Image.Image:
        broken: dict[str, str] = {}
        for _, image in readable_photos([(self.image_id, self.file)], broken):
            return image
        raise _Skipped(broken[self.image_id])

    @cached_property
    def digest(self) -> str:
        try:
            return content_hash(self.file)
        except OSError:
            return "unreadable"  # opening it names the cause


class Resumer:
    """Brings each photo's files up to date, and does no more than that takes.

    A file's record notes what it was made ``from``: the photo's bytes, and the models and settings
    or else the user's graph file. Where no JSON is written, it keeps the ``graph`` too.
    """

    def __init__(
        self, folder: GraphFolder, maker: GraphMaker, top: int | None, min_score: float | None
    ) -> None:
        self.folder, self.maker, self.shown = folder, maker, (top, min_score)
        self.computed, self.written = 0, 0

    def update(self, image_id: str, file: Path, broken: dict[str, str]) -> HeteroData | None:
        """Return the photo's graph; without one, ``broken`` says why."""
        try:
            return self._update(_Photo(image_id, file))
        except (_Skipped, InTheWay) as error:
            broken[image_id] = str(error)
            return None

    def _update(self, photo: _Photo) -> HeteroData:
        folder, path = self.folder, output_path(self.folder.out, photo.image_id, "json")
        guarded = "json" in folder.formats and not folder.overwrite
        if guarded and why_kept(path):
            return self._update_from_users(photo, path)
        source = [photo.digest, self.maker.digest(photo.image_id)]
        graph = None if folder.overwrite else self._finished(photo, source)
        origin = self._claim(photo, graph)
        if graph is None:
            graph = self._compute(photo)
            source = [photo.digest, self.maker.digest(photo.image_id)]
        if "json" in folder.formats:
            try:
                self._write(graph, photo, path, origin, source)
            except InTheWay:  # it was saved while the models ran
                return self._update_from_users(photo, path)
        self._write_others(graph, photo, origin, source)
        return graph

    def _update_from_users(self, photo: _Photo, path: Path) -> HeteroData:
        """Keep the user's graph file, and let the other formats show it."""
        image, cause = photo.image, why_kept(path) or "has been edited"
        origin = self._claim(photo, None)
        try:
            source = [photo.digest, content_hash(path)]
            if len(graphs := read_graphs(path)) != 1:
                raise InputError(f"{path}: holds {len(graphs)} graphs, not one")
            require_photo(graph := graphs[0], image)
        except (InputError, OSError) as error:
            raise _Skipped(f"{error}; {REMEDY}") from error
        if not graph.fingerprint:
            message = "%s: %s, and does not say which photo it is of; passing over all its formats"
            log.warning(message, path, cause)
            return self._compute(photo)
        log.warning("%s: %s; passing over it", path, cause)
        graph.image_id = photo.image_id
        self._write_others(graph, photo, origin, source)
        return graph

    def _claim(self, photo: _Photo, finished: HeteroData | None) -> Origin:
        """The photo's origin, unless its files' names are taken by another photo."""
        if finished is None:
            known, size = fingerprint(photo.image), list(map(float, full_size(photo.image)))
        else:
            known, size = finished.fingerprint, finished["image"].wh[0].tolist()
        origin = Origin.of(known, size, photo.file, self.folder.out)
        self.folder.require_room(photo.image_id, origin)
        return origin

    def _finished(self, photo: _Photo, source: list[str]) -> HeteroData | None:
        """The graph that an earlier run made from the same ``source``, whatever its formats."""
        for kind in FORMATS:
            path = output_path(self.folder.out, photo.image_id, kind)
            if (record := record_of(path)) and record.notes.get("from") == source:
                if kind == "json":
                    return read_graphs(path)[0]
                with suppress(KeyError, ValueError):
                    return checked_graph(path, json.loads(record.notes["graph"]))
        return None

    def _compute(self, photo: _Photo) -> HeteroData:
        broken: dict[str, str] = {}
        if (graph := self.maker(photo.image_id, photo.image, broken)) is None:
            raise _Skipped(broken[photo.image_id])
        self.computed += 1
        return graph

    def _write_others(
        self, graph: HeteroData, photo: _Photo, origin: Origin, source: list[str]
    ) -> None:
        for path in self.folder.paths([photo.image_id]):
            try:
                if path.suffix != ".json":
                    self._write(graph, photo, path, origin, source)
            except InTheWay as error:
                log.warning("%s: %s; passing over it", path, error.cause)

    def _write(
        self, graph: HeteroData, photo: _Photo, path: Path, origin: Origin, source: list[str]
    ) -> None:
        """Write one file, unless it is up to date."""
        is_picture, overwrite = path.suffix[1:] in PICTURES, self.folder.overwrite
        notes: dict[str, Any] = {"from": source, "shown": list(self.shown) if is_picture else None}
        if not overwrite:
            if (record := record_of(path)) and notes.items() <= record.notes.items():
                return
            if cause := why_kept(path):
                raise InTheWay(path, cause)
        if "json" not in self.folder.formats:
            notes["graph"] = graph_text(graph, ".json")
        content = file_content(graph, photo.image if is_picture else None, path, *self.shown)
        write_output(path, content, "graph", overwrite, origin, notes)
        self.written += 1
