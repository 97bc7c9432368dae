"""The work of ``relgraph graph``: bringing a folder of photos' graph files up to date."""

import json
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path
from typing import Any

from PIL import Image
from torch_geometric.data import HeteroData

from relgraph.devices import PhotoPrecision
from relgraph.digests import content_hash, photo_hash
from relgraph.drawing.folder import STATED_COPY, GraphFolder, Show, is_stated_copy
from relgraph.errors import InputError
from relgraph.files import Paths, as_paths
from relgraph.geometry import iou
from relgraph.graph import box_names, used_predicates
from relgraph.io.class_lists import names_to_look_for, predicates_to_use
from relgraph.io.export import FORMATS, PICTURES, WITHOUT_SELECTION, to_json
from relgraph.io.fingerprint import Origin, fingerprint, origin_of, require_photo
from relgraph.io.graph_files import checked_graph, load_graph
from relgraph.io.graph_records import whole_record
from relgraph.io.outputs import (
    REMEDY,
    InTheWay,
    Record,
    has_mark,
    output_path,
    record_of,
    require_free,
    why_kept,
    without_pictures,
    write_output,
)
from relgraph.io.photos import find_photos, full_size, open_named
from relgraph.pipeline import SceneGraphGenerator, extractor_for
from relgraph.recipe import FEATURE_KEYS
from relgraph.regions.config import RegionConfig
from relgraph.regions.extractor import warn_of_unfound
from relgraph.regions.own_boxes import OwnBoxes
from relgraph.relations.labellers import MotifsLabeller
from relgraph.relations.model import RelationModel
from relgraph.runs.settings import Settings
from relgraph.runtime import Job, in_background, progress
from relgraph.selection import TOP

log = logging.getLogger(__name__)

SAME_BOX_IOU = 0.9


def make_graphs(
    show: Show,
    photos: Paths,
    out: str | Path,
    *,
    model: str | None = None,
    formats: Sequence[str] = ("json", "png"),
    overwrite: bool = False,
    top: int | None = TOP,
    min_score: float | None = None,
    names: str | None = None,
    rename: Sequence[str] | None = None,
    without: Sequence[str] | None = None,
    predicates: str | None = None,
    boxes: Paths | None = None,
    regions: Settings = None,
    precision: PhotoPrecision = "auto",
) -> dict[str, str]:
    """Do what ``relgraph graph`` does, and return a message for each photo that was skipped."""
    wanted, boxes = None if names is None else names_to_look_for(names), as_paths(boxes)
    config = RegionConfig.parse(
        regions, names=wanted, rename=rename, without=without, boxes=boxes, refuse=FEATURE_KEYS
    )
    relations = RelationModel.load(model)
    extractor = extractor_for(relations, config, precision)  # first, as it checks the settings
    files = find_photos(as_paths(photos))
    found = without_pictures(files)
    if boxes:
        extractor = extractor_for(relations, config, precision, boxes=OwnBoxes(boxes, found))
    asked = None if predicates is None else predicates_to_use(predicates)
    labeller = MotifsLabeller(relations).with_predicates(asked)
    generator = SceneGraphGenerator.from_parts(
        extractor, labeller, features=relations.needs_features
    )
    folder = GraphFolder(Path(out), list(dict.fromkeys(formats)), overwrite, top, min_score)
    inputs = [names, predicates, *relations.run.path.iterdir()]
    inputs += extractor.boxes.files if extractor.boxes else []
    if overwrite:  # else a photo is passed over, as any file of the user's
        inputs += [path for path in files.values() if not has_mark(path)]
    require_free(folder.paths(found), inputs, overwrite=True)

    resumer, broken = _Resumer(folder, generator), dict[str, str]()
    seen, used = set[str](), set[str]()
    for graph in resumer.graphs(found, broken):
        seen.update(box_names(graph))
        used |= used_predicates(graph)
        show(graph, top, min_score)
    if done := len(found) - len(broken):
        warn_of_unfound(config.names and extractor.recipe.expected_names, seen)
        labeller.warn_of_unused(used)
    if done > resumer.computed:
        log.info("%d of %d photos had their graphs in %s", done - resumer.computed, done, out)
    if resumer.written:
        folder.log_written()
    if resumer.passed_over:
        log.warning("delete any such file that is to be made anew; --overwrite replaces them all")
    return broken


class _Skipped(InputError):
    """One photo cannot be done, which stops no other."""


class _NotItsGraph(_Skipped):
    """The file that has the name of a photo's graph file holds something else."""


@dataclass
class _Photo:
    """A photo that is decoded only if there is work to do on it."""

    image_id: str
    file: Path
    digest: str
    decoded: Image.Image | None = None
    origin: Origin | None = None  # known once it has claimed its files

    def decode(self) -> Image.Image:
        if self.decoded is None:
            try:
                self.decoded = open_named(self.image_id, self.file)
            except InputError as error:
                raise _Skipped(str(error)) from error
        return self.decoded


class _Resumer:
    """Brings each photo's files up to date, and does no more than that takes.

    A file's record notes what it was made ``from``: the photo's bytes, and the models and settings
    or else the user's graph file. Where no JSON is written, it keeps the ``graph`` too.
    """

    def __init__(self, folder: GraphFolder, generator: SceneGraphGenerator) -> None:
        self.folder, self.generator = folder, generator
        self.computed, self.written, self.passed_over = 0, False, False
        self._batch: dict[str, Image.Image] = {}  # the photos that are decoded ahead, on a GPU
        self._ready: dict[str, HeteroData] = {}  # and their graphs, once one of them was needed

    def graphs(self, files: Mapping[str, Path], broken: dict[str, str]) -> Iterator[HeteroData]:
        """Yield each photo's graph, in order; for a photo without one, ``broken`` says why.

        By then its JSON is saved. Its other files are written while the next photo is done.
        """
        photos = (_Photo(image_id, file, photo_hash(file)) for image_id, file in files.items())
        listed, ahead = tee((photo, self._needs_models(photo)) for photo in photos)
        new_photos = ((photo.image_id, photo.file) for photo, is_new in ahead if is_new)
        batches = self.generator.extractor.batches(new_photos, {})  # `decode` reports faults
        with in_background() as start:
            for photo, is_new in progress(listed, "graphs", "photo", total=len(files)):
                if is_new and not self._batch:
                    self._batch = next(batches, {})
                # A copy, as `tee` keeps some of the items that it has given out.
                photo = replace(photo, decoded=self._batch.pop(photo.image_id, None))
                try:
                    graph, write_others = self._update(photo)
                except (_Skipped, InTheWay) as error:
                    broken[photo.image_id] = str(error)
                    continue
                finally:
                    self._ready.pop(photo.image_id, None)
                try:
                    yield graph
                finally:  # also if printing it fails, as after `| head`
                    start(write_others)

    def _needs_models(self, photo: _Photo) -> bool:
        """Predict this, so that batches can be filled. The files may yet change."""
        path = output_path(self.folder.out, photo.image_id, "json")
        return self.folder.overwrite or not (_why_kept(path) or any(self._earlier(photo)))

    def _update(self, photo: _Photo) -> tuple[HeteroData, Job]:
        """Bring the photo's JSON up to date. The job writes its other formats."""
        folder, path = self.folder, output_path(self.folder.out, photo.image_id, "json")
        if not folder.overwrite and (cause := _why_kept(path)):
            try:
                return self._update_from_file(photo, path, cause)
            except _NotItsGraph:
                if "json" in folder.formats:
                    raise
        graph = None if folder.overwrite else self._finished(photo)
        self._claim(photo, graph)
        return self._save(self._compute(photo) if graph is None else graph, photo, path)

    def _source(self, photo: _Photo) -> list[str]:
        return [photo.digest, self.generator.digest(photo.image_id)]

    def _save(self, graph: HeteroData, photo: _Photo, path: Path) -> tuple[HeteroData, Job]:
        """Write the models' graph to ``path``; the job writes the other formats."""
        source = self._source(photo)
        if "json" in self.folder.formats and not self._is_current(path, source):
            try:
                self._write(graph, photo, path, source)
            except InTheWay as error:  # it was saved while the models ran
                return self._update_from_file(photo, path, error.cause)
        return graph, self._others(graph, photo, source)

    def _update_from_file(self, photo: _Photo, path: Path, cause: str) -> tuple[HeteroData, Job]:
        """Keep the user's graph file, and let the other formats show it.

        A file without a fingerprint is compared with the models' graph: its boxes tell whether it
        is this photo's, and if it says just the same, nothing in it is the user's.
        """
        self._claim(photo, None)
        try:
            content, source = path.read_bytes(), [photo.digest, content_hash(path)]
            require_photo(graph := load_graph(path), photo.decode())
        except (InputError, OSError) as error:
            raise _NotItsGraph(f"{error}; {REMEDY}") from error
        if not graph.fingerprint:
            computed = self._compute(photo)
            if _says_the_same(graph, computed):
                if "json" in self.folder.formats:
                    write_output(path, content, "graph")  # records it, unless it has just changed
                return self._save(computed, photo, path)
            if not _shares_most_boxes(graph, computed):
                raise _NotItsGraph(
                    f"{path}: may be another photo's, as it has no fingerprint and other boxes "
                    f"than the models find; {REMEDY}"
                )
            cause = "differs from the models' graph"
        self._pass_over(path, cause)
        graph.image_id = photo.image_id
        return graph, self._others(graph, photo, source)

    def _pass_over(self, path: Path, cause: str) -> None:
        log.warning("%s: %s; passing over it", path, cause)
        self.passed_over = True

    def _claim(self, photo: _Photo, finished: HeteroData | None) -> None:
        """Find the photo's origin, and refuse if another photo's files have its names."""
        if finished is None:
            size = list(map(float, full_size(photo.decode())))
            photo.origin = Origin.of(fingerprint(photo.decode()), size, photo.file)
        else:
            photo.origin = origin_of(finished, photo.file)
        self.folder.require_room(photo.image_id, photo.origin)

    def _earlier(self, photo: _Photo) -> Iterator[tuple[Path, Record]]:
        """Yield the files that an earlier run made from the same source, whatever its formats."""
        source = self._source(photo)
        for kind in FORMATS:
            path = output_path(self.folder.out, photo.image_id, kind)
            if (record := record_of(path)) and record.notes.get("from") == source:
                yield path, record

    def _finished(self, photo: _Photo) -> HeteroData | None:
        for path, record in self._earlier(photo):
            if path.suffix == ".json":
                return load_graph(path)
            with suppress(KeyError, ValueError):
                return checked_graph(path, json.loads(record.notes["graph"]))
        return None

    def _compute(self, photo: _Photo) -> HeteroData:
        """Run the models on this photo, and on the rest of its batch."""
        broken: dict[str, str] = {}
        if photo.image_id not in self._ready:
            batch = {photo.image_id: photo.decode()} | ({} if self._ready else self._batch)
            for graph in self.generator.stream(batch, broken, progress=False):
                self._ready[graph.image_id] = graph
        if photo.image_id in broken:
            raise _Skipped(broken[photo.image_id])
        self.computed += 1
        return self._ready[photo.image_id]

    def _others(self, graph: HeteroData, photo: _Photo, source: list[str]) -> Job:
        """Return the job of writing the formats other than JSON."""
        paths = [path for path in self.folder.paths([photo.image_id]) if path.suffix != ".json"]
        paths = [path for path in paths if not self._is_current(path, source)]
        if any(path.suffix[1:] in PICTURES for path in paths):
            photo.decode()  # now, so that a broken one is skipped

        def write() -> None:
            for path in paths:
                try:
                    self._write(graph, photo, path, source)
                except InTheWay as error:
                    self._pass_over(path, error.cause)

        return write

    def _notes(self, path: Path, source: list[str]) -> dict[str, Any]:
        shown = [self.folder.top, self.folder.min_score]
        return {"from": source, "shown": None if path.suffix[1:] in WITHOUT_SELECTION else shown}

    def _is_current(self, path: Path, source: list[str]) -> bool:
        record = None if self.folder.overwrite else record_of(path)
        return record is not None and self._notes(path, source).items() <= record.notes.items()

    def _write(self, graph: HeteroData, photo: _Photo, path: Path, source: list[str]) -> None:
        notes = self._notes(path, source)
        if "json" not in self.folder.formats:
            notes["graph"] = to_json(graph)
        content = self.folder.content(path, graph, photo.decoded)
        write_output(path, content, "graph", self.folder.overwrite, photo.origin, notes)
        self.written = True


def _why_kept(path: Path) -> str | None:
    """Say why the models' graph may not replace the graph file at ``path``, if it may not."""
    return why_kept(path) or (STATED_COPY if is_stated_copy(path) else None)


def _says_the_same(first: HeteroData, second: HeteroData) -> bool:
    """Whether two graphs' files would differ only in how they were made, and by rounding."""
    how = dict.fromkeys(("fingerprint", "written", "recipe"))
    return _is_close(whole_record(first) | how, whole_record(second) | how)


def _is_close(a: object, b: object) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_is_close(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_is_close, a, b))
    if isinstance(a, float) and isinstance(b, float):
        return math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-3)
    return a == b


def _shares_most_boxes(graph: HeteroData, other: HeteroData) -> bool:
    """Whether most of the graph's boxes are the other's, as nearly as two precisions agree."""
    same = iou(graph["box"].xyxy[:, None], other["box"].xyxy) > SAME_BOX_IOU
    return 2 * int(same.any(-1).sum()) > len(same)
