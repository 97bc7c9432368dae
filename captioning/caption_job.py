"""The work of ``captioning caption``: photos, graph files or a store, with pictures and a page."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from torch_geometric.data import HeteroData

from captioning.captioner import Captioned, Captioner
from captioning.data.readers.catalogue import CaptionedImage
from captioning.data.readers.json_files import read_image_list
from captioning.data.sets import among_photos, in_store
from captioning.sidecars import Format, Sidecars
from captioning.steering.doubts import MIN_CONFIDENCE
from captioning.steering.mentions import Mention, find_mentions
from captioning.steering.planning import Request, chosen_boxes
from captioning.steering.writer import SEARCH_BATCH
from relgraph.devices import PhotoPrecision
from relgraph.errors import InputError, quoted_list
from relgraph.graph import has_features
from relgraph.io.fingerprint import origin_of
from relgraph.io.graph_files import is_graph_file, json_files, names_graph_file, read_graphs
from relgraph.io.ids import example_with_hint
from relgraph.io.outputs import InTheWay, output_path, require_free, without_pictures, write_output
from relgraph.io.photos import find_photos, open_photo, photo_path, photos_for
from relgraph.io.store import RegionStore
from relgraph.recipe import Recipe
from relgraph.regions.config import SIGLIP
from relgraph.regions.non_photos import non_photo_kind
from relgraph.runs.settings import Settings
from relgraph.runtime import in_background, progress

log = logging.getLogger(__name__)

T = TypeVar("T")

PAGE = "explanations.html"
MAX_EXPLAINED = 100

# The "camera" photo by Lav Varshney; CC0, as shipped by scikit-image.
DEMO_PHOTO = Path(__file__).parent / "demo.jpg"


def caption_sources(
    show: Callable[[dict[str, Any]], None],
    sources: Sequence[str] = (),
    *,
    photos: Sequence[str] = (),
    store: Path | None = None,
    images: Path | None = None,
    model: Sequence[str] = (),
    search: Settings = None,
    precision: PhotoPrecision = "auto",
    mentions: bool = False,
    draw: Path | None = None,
    explain: Path | None = None,
    sidecar: Format | None = None,
    overwrite: bool = False,
    **steering: Any,
) -> dict[str, str]:
    """Do what ``captioning caption`` does, and return a message for each input that was skipped.

    ``show`` gets each result, as ``--json`` prints it. ``steering`` makes the :class:`Request`.
    """
    if photos and not sources:
        raise InputError("--photos goes with graph files; to caption photos, give them without it")
    if bool(sources) == bool(store):
        raise InputError("give either photos or --store")
    if sidecar and store:
        raise InputError("--sidecar writes beside photos, so give those in place of --store")
    for flag, folder in (("--draw", draw), ("--explain", explain)):
        if folder and folder.is_file():
            raise InputError(f"{folder}: is a file; {flag} takes a folder")
    broken, request = dict[str, str](), Request(**steering)
    given, found = _find_sources(sources, photos, broken)
    if given and images:
        raise InputError("--images chooses among photos or a store's images, not graph files")
    listed = read_image_list(images) if images else []
    captioner = Captioner.load(model, search=search, precision=precision)
    ids: dict[Any, str | int] = {}  # from a photo's or a row's id to that in the list
    names: list[str | int] = []
    if store:
        rows = None
        if listed:
            regions = RegionStore(store, edges=None)
            stored = regions.ids
            rows = _require_all(listed, in_store(listed, regions), stored, store, images)
            ids = {stored[row]: image.typed_id for row, image in zip(rows, listed, strict=True)}
        if draw:
            names = list(ids) or RegionStore(store, edges=None).ids
        graphs = progress(captioner.stored_graphs(store, rows), "captioning", "image")
    else:
        if listed:
            source = ", ".join(sources)
            keys = _require_all(listed, among_photos(listed, found), found, source, images)
            ids = {key: image.typed_id for key, image in zip(keys, listed, strict=True)}
            found = {key: found[key] for key in keys}
        names = [*found, *(graph.image_id for graph in given)]
        graphs = _graphs(captioner, given, found, request.follow, broken)
    inputs = [*found.values(), *(graph.photo for graph in given)]
    captions = captioner.stream(graphs, request, broken, MAX_EXPLAINED if explain else 0)
    if explain:
        require_free([explain / PAGE], inputs, overwrite, "page")
        captions = _explain(captions, ids, explain, overwrite)
    if draw:
        require_free(_pictures(draw, names), inputs, overwrite)

    sidecars = sidecar and Sidecars(sidecar, overwrite)
    doubtful = list[str]()

    def draw_into(out: Path, graph: HeteroData, caption: str, said: list[Mention]) -> None:
        try:
            _draw(output_path(out, graph.image_id, "png"), graph, caption, said, overwrite)
        except InTheWay as error:
            broken[str(error.path)] = str(error)

    with in_background(SEARCH_BATCH) as start:  # captions come a batch at a time
        for graph, candidates, _ in captions:
            caption, said = candidates[0].caption, []
            result = {"image_id": ids.get(graph.image_id, graph.image_id), "caption": caption}
            result |= _doubts(graph, captioner.confidence(graph, caption))
            if result.get("doubtful"):
                doubtful.append(str(result["image_id"]))
            if captioner.config.search.n_best > 1:
                result["candidates"] = [candidate._asdict() for candidate in candidates]
            if draw or mentions:
                said = find_mentions(graph, caption, chosen_boxes(graph, request.objects))
            show(result | {"mentions": said} if mentions else result)
            if draw:
                start(partial(draw_into, draw, graph, caption, said))
            if sidecars:
                sidecars.write(graph, caption, broken)
    if sidecars:
        sidecars.report()
    if doubtful:
        log.warning("check these captions, which may well be wrong: %s", quoted_list(doubtful))
    return broken


def _doubts(graph: HeteroData, confidence: float | None) -> dict[str, Any]:
    """Say how far to trust a caption: not at all, if the model has looked at what is no photo."""
    seen = has_features(graph) and Recipe(graph.recipe).backbone == SIGLIP
    if seen and (kind := non_photo_kind(graph["image"].x)):
        return {"confidence": 0.0, "doubtful": True, "looks_like": kind}
    if confidence is None:
        return {}
    return {"confidence": round(confidence, 3), "doubtful": confidence < MIN_CONFIDENCE}


def caption_demo(picture: Path, overwrite: bool) -> tuple[HeteroData, str]:
    """Caption the sample photo and draw it. Return its graph and its caption."""
    require_free([picture], overwrite=overwrite)
    captioner = Captioner.load()
    graph = captioner.graph(DEMO_PHOTO)
    caption = captioner.caption(graph)
    _draw(picture, graph, caption, find_mentions(graph, caption), overwrite)
    return graph, caption


def _find_sources(
    sources: Sequence[str], photos: Sequence[str], broken: dict[str, str]
) -> tuple[list[HeteroData], dict[str, Path]]:
    """Return the graphs, each with its photo, and the photos that are themselves to be captioned.

    With ``--photos``, a folder that has graph files stands for them.
    """
    files, others = list[Path](), list[Path]()
    for path in map(Path, sources):
        if photos and path.is_dir() and (inside := json_files(path)):
            files += inside
        else:
            (files if names_graph_file(path) else others).append(path)
    if photos and not files:
        raise InputError(f"{', '.join(sources)}: no graph files, which --photos goes with")
    graphs = []
    for file in files:
        try:
            graphs += read_graphs(file)
        except InputError as error:
            broken[str(file)] = str(error)
    named = not any(Path(path).is_dir() for path in photos)
    ids, given = [str(graph.image_id) for graph in graphs], find_photos(photos)
    paths = photos_for(ids, given, named)
    if given and (lost := [image_id for image_id in ids if image_id not in paths]):
        example = example_with_hint(lost, given)
        log.warning("%d graphs have no photo there, such as %s", len(lost), example)
    for graph in graphs:
        graph.photo = photo_path(paths.get(str(graph.image_id)))
    found = without_pictures(find_photos(others))
    beside = (path.with_suffix(".json") for path in found.values())
    if drawn := next((path for path in beside if path.is_file() and is_graph_file(path)), None):
        log.warning("captioning the picture of %s; to caption the graph, add --photos", drawn)
    return graphs, found


def _graphs(
    captioner: Captioner,
    given: list[HeteroData],
    photos: dict[str, Path],
    follow: bool,
    broken: dict[str, str],
) -> Iterator[HeteroData]:
    """Yield the user's graphs as the model reads them, and then those of the photos."""
    for number, graph in enumerate(progress(given, "captioning", "graph") if given else ()):
        try:
            # A picture may need the photo, even if the features do not.
            yield captioner.adapt(graph, open_photo(graph.photo) if graph.photo else None, follow)
        except InputError as error:
            broken[f"graph {number}"] = str(error)
    if photos:  # a model that cannot find boxes may still read graphs
        yield from captioner.generator.stream(photos, broken)


def _pictures(folder: Path, ids: Iterable[str | int]) -> list[Path]:
    paths = Counter(output_path(folder, image_id, "png") for image_id in ids)
    for path, count in paths.items():
        if count > 1:
            raise InputError(f"{path}: would show {count} graphs; draw them in separate folders")
    return list(paths)


def _draw(
    path: Path, graph: HeteroData, caption: str, mentions: list[Mention], overwrite: bool
) -> None:
    from relgraph.drawing.figure import graph_picture  # it imports Matplotlib

    photo = Path(graph.photo) if graph.photo else None
    picture = graph_picture(graph, photo, path, caption=caption, mentions=mentions)
    write_output(path, picture, "graph", overwrite, origin_of(graph, photo))


def _explain(
    captions: Iterator[Captioned], ids: Mapping[Any, str | int], folder: Path, overwrite: bool
) -> Iterator[Captioned]:
    """Pass the captions on, and write the page for those that are explained."""
    from captioning.web.explanation import write_page  # it imports Matplotlib

    items, more = [], []
    for captioned in captions:
        graph, _, explanation = captioned
        if not explanation:
            more.append(captioned)
            break
        named = explanation | {"image_id": ids.get(graph.image_id, graph.image_id)}
        items.append((named, Path(graph.photo) if graph.photo else None))
        yield captioned
    if items:
        note = f"Only the first {len(items)} images are shown." if more else ""
        write_page(path := folder / PAGE, items, note, overwrite)
        log.info("wrote %s%s", path, f", with only the first {len(items)} images" if more else "")
    yield from chain(more, captions)


def _require_all(
    listed: list[CaptionedImage],
    found: list[T | None],
    known: Iterable[str | int],
    source: object,
    images: Path | None,
) -> list[T]:
    """Return where each listed image was ``found``.

    A test server takes no file with an image missing, so that is refused before any work is done.
    """
    missing = [image.file_name for image, key in zip(listed, found, strict=True) if key is None]
    if missing:
        raise InputError(
            f"{source}: lacks {len(missing)} of the {len(listed)} images in {images}, "
            f"such as {example_with_hint(missing, known)}"
        )
    matched = [key for key in found if key is not None]
    if len(set(matched)) < len(matched):
        raise InputError(f"{images}: lists one file name under two ids")
    return matched
