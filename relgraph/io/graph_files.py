"""Saving a scene graph as a file, and finding and reading graph files."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch_geometric.data import HeteroData

from relgraph.errors import InputError
from relgraph.files import (
    as_path,
    check_version,
    expecting,
    link_target,
    read_json,
    real_path,
    walk_files,
    write_text,
)
from relgraph.graph import mark_edits, take_snapshot
from relgraph.graph_rows import one_graph
from relgraph.io.annotations import warn_of_misfit
from relgraph.io.export import EXPORTERS
from relgraph.io.fingerprint import require_photo, same_photo
from relgraph.io.graph_records import VERSION, graph_from_dict, recorded_terms
from relgraph.io.photos import Photo, photo_path
from relgraph.recipe import Recipe
from relgraph.runs.migrate import upgraded_graph_record
from relgraph.runs.terms import joined_terms, region_terms
from relgraph.selection import TOP
from relgraph.snapshot import UserKeys

log = logging.getLogger(__name__)

HEAD_BYTES = 1024  # within these, a file that we wrote has its id and begins its boxes
_BOXES = re.compile(rb'"boxes"\s*:\s*\[\s*[{\]]')
_START = re.compile(
    rb'\s*\{\s*(?:"version":\s*(\d+),\s*)?"image_id":\s*("[^"\\\0-\37]*"|[1-9]\d*),'
)


def save_graph(
    graph: HeteroData, path: str | Path, *, top: int | None = TOP, min_score: float | None = None
) -> None:
    """Write a scene graph as ``.json``, ``.graphml``, ``.dot``, ``.csv``, ``.jsonl`` or ``.txt``.

    The suffix picks the format. The last three hold the relations that ``top`` and ``min_score``
    choose, as in :func:`triplets`, and GraphML marks those as ``shown``.

    JSON keeps everything, features included, and :func:`load_graph` reads it back. It also keeps
    any keys of your own, from the file that the graph was read from and from the image's file that
    it replaces. Rows that you have edited or added become ``stated``, in ``graph`` too. No command
    replaces what you have saved without ``--overwrite``. For a picture, use :func:`draw_graph`.
    """
    path = as_path(path)
    kind = "dot" if path.suffix.lower() == ".gv" else path.suffix.lower()[1:]
    if kind not in EXPORTERS:
        *others, last = (f".{suffix}" for suffix in EXPORTERS)
        raise InputError(f"{path}: use {', '.join(others)} or {last}, or draw_graph for a picture")
    original, graph = graph, one_graph(graph)
    mark_edits(original)
    if kind == "json" and path.is_file():
        with suppress(InputError):  # what is no graph has no keys to keep
            _keep_user_keys(graph, checked_graph(path, read_json(path)))
    write_text(link_target(path), EXPORTERS[kind](graph, top, min_score))


def _keep_user_keys(graph: HeteroData, replaced: HeteroData) -> None:
    """Add the keys of the file that is being replaced, if it is of the same image."""
    prints = getattr(graph, "fingerprint", ""), replaced.fingerprint
    if not (same_photo(*prints) if all(prints) else replaced.image_id == graph.image_id):
        return
    size = graph["image"].wh[0].tolist()
    matches = graph.baseline.rows().compare(replaced.baseline.rows(), size)
    first, last = replaced.baseline.keys.following(*matches), graph.baseline.keys
    source = getattr(graph, "file", "")
    if source and real_path(source) == real_path(replaced.file):  # it may have changed since
        first, last = last, first
    boxes, relations = (
        {row: {**a.get(row, {}), **b.get(row, {})} for row in {*a, *b}}
        for a, b in ((first.boxes, last.boxes), (first.relations, last.relations))
    )
    take_snapshot(graph, UserKeys({**first.top, **last.top}, boxes, relations))


def load_graph(path: str | Path, *, photo: Photo | None = None) -> HeteroData:
    """Read a JSON file made by :func:`save_graph` or by ``relgraph graph``.

    Name the graph's ``photo`` so that a captioner can compute the features that the file lacks.
    Another photo than the graph's is refused.
    """
    graphs = read_graphs(as_path(path))
    if len(graphs) != 1:
        raise InputError(f"{path}: holds {len(graphs)} graphs, not one")
    if photo:
        require_photo(graphs[0], photo)
    graphs[0].photo = photo_path(photo) or photo or ""
    return graphs[0]


def read_graphs(path: Path) -> list[HeteroData]:
    """Read a graph file, or the list that ``relgraph graph --json`` prints."""
    return [read_graph(path, record) for record in read_records(path)]


def read_records(path: Path) -> list[Any]:
    content = read_json(path)
    return content if isinstance(content, list) else [content]


def read_graph(path: Path, record: Any) -> HeteroData:
    """Build the graph of one of a file's records, and warn if its boxes do not fit the image."""
    graph = checked_graph(path, record)
    boxes, size = graph["box"].xyxy.tolist(), graph["image"].wh[0].tolist()
    warn_of_misfit(f"{path}, image {graph.image_id}", boxes, size)
    return graph


def checked_graph(path: Path, record: Any) -> HeteroData:
    """Build the graph of a record that is, or is to be, in the file at ``path``."""
    with expecting(path, "a graph file"):
        check_version(path, int(record.get("version", VERSION)), VERSION)
        try:
            graph = graph_from_dict(record)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
    graph.file = str(path)
    return graph


def graph_ids(path: Path) -> list[str]:
    """List a graph file's ids. Of one that begins with its id, as ours do, no more is read."""
    with path.open("rb", buffering=0) as file, suppress(UnicodeDecodeError):
        if start := _START.match(file.read(HEAD_BYTES)):
            check_version(path, int(start[1] or VERSION), VERSION)
            return [start[2].decode().strip('"')]
    with expecting(path, "a graph file"):
        for record in (records := read_records(path)):
            check_version(path, int(record.get("version", VERSION)), VERSION)
        return [str(record["image_id"]) for record in records]


def file_terms(path: Path) -> list[str]:
    """List the terms of a graph file, or of those in a folder. Other relation files have none."""
    terms: list[str] = []
    for file in json_files(path):
        with suppress(InputError, OSError), expecting(file, "a graph file"):  # its reader says so
            for record in read_records(file) if is_graph_file(file) else []:
                edges = recorded_terms(upgraded_graph_record(record))
                boxes = region_terms(Recipe.of(**record.get("recipe") or {}))
                terms = joined_terms(terms, edges, boxes)
    return terms


def names_graph_file(path: str | Path) -> bool:
    """Whether a path that is given in place of a photo's is a graph file's."""
    return Path(path).suffix.lower() == ".json" and not Path(path).is_dir()


def json_files(path: Path) -> list[Path]:
    """List a file alone, or the JSON files in a folder and its subfolders."""
    if not path.is_dir():
        return [path]
    return [file for name, file in walk_files(path) if name.endswith(".json") and file.is_file()]


def graph_files_in(path: Path) -> Iterator[Path]:
    """Yield a file alone, or a folder's graph files, with a warning for any other JSON there."""
    for file in json_files(path):
        if file == path or is_graph_file(file):
            yield file
        else:
            log.warning("%s: left out, since it is no graph file", file)


def is_graph_file(path: Path) -> bool:
    """Tell a graph file from an annotation file, which may be too large to parse twice."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
        return bool(_BOXES.search(head) or _BOXES.search(head + file.read(2**24)))
