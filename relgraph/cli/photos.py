"""``relgraph graph``, ``draw`` and ``extract``."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from PIL import Image
from torch_geometric.data import HeteroData

from relgraph.cli.console import print_json, report_broken
from relgraph.devices import Precision
from relgraph.drawing.sources import Drawable, drawables, files_read
from relgraph.drawing.summary import TOP, summarise
from relgraph.errors import InputError
from relgraph.files import real_path
from relgraph.graph import box_names, require_numbers, without_features
from relgraph.io.export import graph_to_dict
from relgraph.io.graph_files import output_path, write_graph
from relgraph.io.ids import ANY_STEM, ByImage, telling
from relgraph.io.names import names_to_look_for
from relgraph.io.outputs import has_mark, require_free, write_output
from relgraph.io.photos import find_photos, open_photo, photos_for, readable_photos
from relgraph.labelling.labellers import MotifsLabeller
from relgraph.regions.config import (
    DetectorConfig,
    DetectorSettings,
    RegionSettings,
    region_settings,
)
from relgraph.regions.extraction import config_for, fill_store, this_process
from relgraph.regions.extractor import RegionExtractor, warn_of_unfound
from relgraph.regions.own_boxes import OwnBoxes
from relgraph.relations.model import RelationModel
from relgraph.runtime import progress
from relgraph.text import printable

log = logging.getLogger(__name__)

PICTURES = ("png", "svg", "pdf")


def run_graph(
    photos: list[str],
    model: str | None,
    out: Path,
    overwrite: bool,
    top: int | None,
    min_score: float | None,
    formats: list[str] | None,
    names: str | None,
    boxes: list[Path] | None,
    precision: Precision,
    as_json: bool,
    flags: list[str],
) -> None:
    settings = region_settings(DetectorSettings(), flags, _listed(names), boxes)
    labeller = MotifsLabeller(RelationModel.load(model))
    config = DetectorConfig.chosen(labeller.model.detector_settings(settings, "open"), "open")
    formats = formats or ["json", "png"]
    found = find_photos(photos)
    pictures = {real_path(path) for path in _outputs(out, found, ["png"]) if has_mark(path)}
    found = {key: path for key, path in found.items() if real_path(path) not in pictures}
    own = OwnBoxes(boxes, found) if boxes else None
    inputs = [
        *found.values(),
        names,
        *(own.files if own else ()),
        *labeller.model.run.path.iterdir(),
    ]
    require_free(_outputs(out, found, formats), inputs, overwrite)
    extractor = RegionExtractor(labeller.model.regions(config), boxes=own, precision=precision)
    if not (labeller.model.needs_features or config.attributes):
        try:
            _ = extractor.backbone
        except InputError as error:
            log.warning("the relation model goes by names and boxes alone: %s", error)
            extractor = RegionExtractor(config, boxes=own, precision=precision)
    results, broken, seen = [], dict[str, str](), set[str]()
    bar = progress(found.items(), "graphs", "photo")
    for image_id, photo in readable_photos(bar, broken):
        for graph in map(labeller, extractor({image_id: photo}, broken)):
            seen.update(box_names(graph))
            if not labeller.model.needs_features:
                without_features(graph)
            _write(graph, photo, out, formats, top, min_score, overwrite)
            if as_json:
                results.append(graph_to_dict(graph))
            else:
                bar.write(_triplets(graph, top, min_score))
    if as_json:
        print_json(results)
    if len(broken) < len(found):
        warn_of_unfound(settings.names and config.names, seen)
        log.info("wrote %s files to %s", ", ".join(formats).upper(), out)
    report_broken(broken)


def run_draw(
    sources: list[Path],
    ids: list[str] | None,
    photos: list[str] | None,
    out: Path,
    overwrite: bool,
    formats: list[str] | None,
    limit: int | None,
    edges: str,
    split: str | None,
    min_score: float | None,
    **shown: int | None,
) -> None:
    formats = formats or ["png"]
    listed = [item for source in sources for item in drawables(source, edges, split)]
    names = ", ".join(map(str, sources))
    found = find_photos(photos or [])
    files = photos_for((item.file_name for item in listed), found)
    chosen, near = _choose(listed, ids, names), ByImage(found.items()).near
    if photos and not ids:
        chosen = [item for item in chosen if item.file_name in files]
        if lost := [item.file_name for item in listed if item.file_name not in files]:
            example = telling(lost, found)
            if not chosen:
                raise InputError(f"{names}: none of its photos is there, such as {example}")
            log.info("%d images have no photo there, and are left out: %s", len(lost), example)
    if not ids and limit is not None and len(chosen) > limit:
        log.info("taking the first %d of %d images; see --id and --limit", limit, len(chosen))
        chosen = chosen[:limit]
    inputs = [*(file for source in sources for file in files_read(source)), *found.values()]
    require_free(_outputs(out, (item.image_id for item in chosen), formats), inputs, overwrite)

    broken = {}
    bar = progress(chosen, "drawing", "graph")
    for item in bar:
        top = shown.get("top", None if item.annotated else TOP)
        try:
            if photos and item.file_name not in files:
                raise InputError(f"{item.file_name}: not among the photos{near(item.file_name)}")
            photo = open_photo(files[item.file_name]) if photos else None
            graph = require_numbers(item.graph(photo))
        except InputError as error:
            named = f"image {item.image_id}: "
            broken[item.image_id] = named + str(error).removeprefix(named)
            continue
        _write(graph, photo, out, formats, top, min_score, overwrite)
        bar.write(_triplets(graph, top, min_score))
    if len(broken) < len(chosen):
        log.info("wrote %s files to %s", ", ".join(formats).upper(), out)
    report_broken(broken)


def _choose(listed: list[Drawable], ids: list[str] | None, names: str) -> list[Drawable]:
    if not listed:
        raise InputError(f"{names}: holds no images")
    by_id = {item.image_id: item for item in listed}
    if len(by_id) < len(listed):
        [(twice, _)] = Counter(item.image_id for item in listed).most_common(1)
        raise InputError(f"{names}: two graphs have the id {twice!r}; give one source or --split")
    known = ByImage(({item.file_name: item for item in listed} | by_id).items())
    chosen = {key: known.get(key, ANY_STEM) for key in ids or ()}
    if missing := next((key for key, item in chosen.items() if not item), None):
        like = known.near(missing) or f"; one is {listed[0].image_id!r}"
        raise InputError(f"{names}: has no image {missing!r}{like}")
    return list(filter(None, chosen.values())) or listed


def _outputs(out: Path, ids: Iterable[str], formats: Sequence[str]) -> list[Path]:
    return [output_path(out, image_id, kind) for image_id in ids for kind in formats]


def run_extract(
    photos: list[str],
    out: Path,
    names: str | None,
    boxes: list[Path] | None,
    precision: Precision,
    flags: list[str],
) -> None:
    found = find_photos(photos)
    config = config_for(out, region_settings(RegionSettings(), flags, _listed(names), boxes))
    own = OwnBoxes(boxes, found) if boxes else None
    with this_process() as (rank, total, device):
        share = {image_id: found[image_id] for image_id in sorted(found)[rank::total]}
        broken = fill_store(share, out, config, boxes=own, precision=precision, device=device)
        whose = f"process {rank}'s" if total > 1 else "these"
        log.info("%s holds %d of %s %d photos", out, len(share) - len(broken), whose, len(share))
        if total > 1:  # now, as torchrun may stop this process once another has ended
            for message in broken.values():
                log.warning("skipped %s", message)
    if broken and total > 1:
        raise InputError(f"process {rank} skipped {len(broken)} of its photos, named above")
    report_broken(broken)


def _listed(names: str | None) -> list[str] | None:
    return None if names is None else names_to_look_for(names)


def _write(
    graph: HeteroData,
    photo: Image.Image | None,
    out: Path,
    formats: Sequence[str],
    top: int | None,
    min_score: float | None,
    overwrite: bool,
) -> None:
    for kind in formats:
        path = output_path(out, graph.image_id, kind)
        if kind in PICTURES:
            from relgraph.drawing.figure import graph_picture  # it imports Matplotlib

            content = graph_picture(graph, photo, path, top, min_score)
        else:
            with tempfile.TemporaryDirectory() as scratch:
                write_graph(graph, file := Path(scratch, f"graph.{kind}"))
                content = file.read_bytes()
        write_output(path, content, "graph", overwrite)


def _triplets(graph: HeteroData, top: int | None, min_score: float | None) -> str:
    return "\n  ".join([printable(str(graph.image_id)), *summarise(graph, top, min_score).lines()])
