"""The studio's two folders: the photos, and their graph files. It touches nothing outside them."""

import itertools
import json
import threading
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch_geometric.data import HeteroData

from relgraph.digests import short_digest
from relgraph.errors import InputError
from relgraph.files import atomic, expecting, link_target, read_json, real_path
from relgraph.graph import take_snapshot, without_features
from relgraph.graph_rows import graph_to_dict
from relgraph.io.export import to_json
from relgraph.io.fingerprint import fingerprint, origin_of, require_match, same_photo
from relgraph.io.graph_files import checked_graph
from relgraph.io.graph_records import VERSION, Record, graph_from_dict, with_edits, with_stated
from relgraph.io.outputs import is_picture, output_path, write_output
from relgraph.io.photos import size_on_disk, walk_photos
from relgraph.selection import MAX_SHOWN, drafted_relations, weak_taught

# The page carries a row's other keys as one text, since JavaScript would round a long number.
USER_KEYS = "user_keys"

TAUGHT_RUN = ".taught"  # in the graphs' folder; hidden, so that it is never read as graphs

Stamp = tuple[int, int, int]  # changes when a file does


class Refused(InputError):
    """A path leads out of the folders."""


class Outdated(InputError):
    """A graph file has changed since the version that an edit began with."""


class _Original(NamedTuple):
    """A file as it was before a series of edits."""

    content: bytes
    graph: Record
    latest: str
    """The version of the last of those edits."""


class Folders:
    """Reads and saves each photo's graph. Photos are listed only as far as has been asked for."""

    def __init__(self, photos: Path, out: Path) -> None:
        if out.exists() and not out.is_dir():
            raise InputError(f"{out}: is a file; --out takes a folder")
        if photos.is_file():
            size_on_disk(photos)  # refuses what is no photo
        self.photos, self.out = photos, out
        self._unlisted = (found for found in walk_photos(photos) if self._is_photo(*found))
        self._ids, self._places = list[str](), dict[str, tuple[int, Path]]()
        self._listing, self._saving = threading.Lock(), threading.Lock()
        self._originals = dict[str, _Original]()
        # Each takes a stamp only so that a file that has changed is read again.
        self._fingerprint = cache(lambda path, _stamp: fingerprint(path))
        self._require_match = cache(lambda _stamp, *given: require_match(*given))
        self._state = cache(lambda photo, *_stamps: self._read_state(photo))
        if not next(self.ids(), None):
            raise InputError(f"{photos}: has only pictures of graphs, or names that are not UTF-8")

    def _is_photo(self, photo: str, path: Path) -> bool:
        """Whether it has a UTF-8 name, and is no picture that ``relgraph graph`` drew."""
        return photo == photo.encode(errors="replace").decode() and not is_picture(path)

    def ids(self, start: int = 0) -> Iterator[str]:
        for number in itertools.count(start):
            with self._listing:
                while number >= len(self._ids):
                    if not (found := next(self._unlisted, None)):
                        return
                    self._places[found[0]] = len(self._ids), found[1]
                    self._ids.append(found[0])
            yield self._ids[number]

    def _place(self, photo: str) -> tuple[int, Path]:
        if photo not in self._places and photo not in self.ids():
            raise Refused(f"{photo:.200}: not among the photos in {self.photos}")
        return self._places[photo]

    def neighbours(self, photo: str | None) -> dict[str, Any]:
        """Return a photo's number, and the ids before and after it; by default, the first's."""
        number, path = self._place(photo or self._ids[0])
        return {
            "photo": self._ids[number],
            "modified": str(_stamp(path)),
            "number": number,
            "previous": self._ids[number - 1] if number else None,
            "next": next(self.ids(number + 1), None),
        }

    def put_next(self, photos: Sequence[str]) -> None:
        """Order the photos anew: those that are reviewed, then these, then the rest."""
        reviewed = [photo for photo in self.ids() if self.state(photo) == "Reviewed"]
        with self._listing:
            self._ids = list(dict.fromkeys([*reviewed, *photos, *self._ids]))
            self._places = {key: (n, self._places[key][1]) for n, key in enumerate(self._ids)}

    @property
    def taught_run(self) -> Path:
        return _inside(self.out / TAUGHT_RUN, self.out)

    def redraft(self, photo: str, graph: HeteroData) -> None:
        """Replace the photo's file, if ``relgraph graph`` wrote it and no one has edited it."""
        with self._saving:
            if (path := self.graph_file(photo)).exists() and self.state(photo) == "Draft":
                graph = without_features(as_draft(graph))
                graph.image_id = photo
                write_output(
                    path, to_json(graph), "graph", origin=origin_of(graph, self.photo_file(photo))
                )

    def photo_file(self, photo: str) -> Path:
        return _inside(self._place(photo)[1], self.photos)

    def graph_file(self, photo: str) -> Path:
        self._place(photo)
        return _inside(output_path(self.out, photo, "json"), self.out)

    def fingerprint(self, photo: str) -> str:
        return self._fingerprint(path := self.photo_file(photo), _stamp(path))

    def version(self, photo: str) -> str:
        """Return a digest of the photo's graph file; empty if it has none."""
        return _version(self.graph_file(photo))

    def state(self, photo: str) -> str:
        """Draft, Edited or Reviewed; or Refused, for a damaged file or another photo's review."""
        if not (stamp := _stamp(output_path(self.out, photo, "json"))):
            return "Draft"
        return self._state(photo, stamp, _stamp(self._place(photo)[1]))

    def _read_state(self, photo: str) -> str:
        try:
            with expecting(path := self.graph_file(photo), "a graph file"):
                if (graph := read_json(path)).get("reviewed") is not False:  # few need a close look
                    graph = self._opened(photo, graph)
                stated = any(row.get("stated") for row in graph["boxes"] + graph["relations"])
        except InputError:
            return "Refused"
        return "Reviewed" if graph["reviewed"] else "Edited" if stated else "Draft"

    def read(self, photo: str) -> tuple[Record | None, str]:
        """Read a photo's graph, if it has a file, and that file's version."""
        with self._saving:
            version = _version(path := self.graph_file(photo))
            return self._opened(photo, read_json(path)) if version else None, version

    def _opened(self, photo: str, content: Any) -> Record:
        """Return the page's form of a file's content, and refuse the graph of another photo."""
        path, picture = self.graph_file(photo), self.photo_file(photo)
        graph = for_page(path, content)
        recorded, size = checked_graph(path, content).fingerprint, (graph["width"], graph["height"])
        current = self.fingerprint(photo)  # a broken photo is no fault of the graph's
        if recorded and same_photo(recorded, current):  # spares decoding the photo again
            return graph
        try:
            self._require_match(_stamp(picture), path, recorded, size, picture)
        except InputError as error:
            raise InputError(f"{error}; move that file away, or choose another --out") from error
        return graph

    def save(self, photo: str, graph: Record | None, version: str, seen: str, head: Record) -> str:
        """Put ``graph`` in the file if that still has this ``version``, and return the new one.

        No graph means no file, as after the first change to a draft is undone. A file whose changes
        are all undone gets its bytes back.

        Args:
            seen: The fingerprint of the photo that the page shows.
            head: What a new file starts with.
        """
        with self._saving:
            path, current = self.graph_file(photo), self.fingerprint(photo)
            if not same_photo(seen, current):
                raise InputError(f"{self.photo_file(photo)}: has been replaced by another photo")
            found = _version(path)
            old = read_json(path) if found else None
            before, after, new = self._opened(photo, old) if found else None, None, None
            if graph is not None:
                with expecting(path, "a graph file"):
                    new = for_file(old or _blank(photo, graph, current) | head, graph)
                if new["reviewed"] and not new.get("fingerprint"):  # a person has seen the pair
                    new["fingerprint"] = current
                after = self._opened(photo, new)
            if found != version and after == before:  # as when an answer was lost
                return found
            _require_version(path, version)
            if new is None:
                path.unlink(missing_ok=True)
                return ""

            original = self._originals.get(photo)
            if not original or original.latest != found:
                original = _Original(path.read_bytes(), before, found) if before else None
            text = json.dumps(new, indent=1, ensure_ascii=False) + "\n"
            content = text.encode(errors="backslashreplace")
            if original and original.graph == after:
                content = original.content
            with atomic(link_target(path), lambda: _require_version(path, version)) as temporary:
                temporary.write_bytes(content)
            if original:
                self._originals[photo] = original._replace(latest=short_digest(content))
            return short_digest(content)


def for_page(path: Path, content: Any) -> Record:
    """Turn a file's content into the page's graph, whose values have their usual types.

    It lacks the taught boxes that are probably not there, or Accept would state them.
    """
    if isinstance(content, list):
        raise InputError(f"{path}: holds a list; the studio edits files of one graph")
    clean, (weak, _) = graph_to_dict(graph := checked_graph(path, content)), weak_taught(graph)
    weak = {box for box in weak if box not in graph.baseline.keys.boxes}  # the user's own keys
    kept = [box for box in range(len(clean["boxes"])) if box not in weak]
    if (count := len(kept)) > MAX_SHOWN:
        raise InputError(f"{path}: has {count} boxes; the studio's limit is {MAX_SHOWN}")
    content, boxes, relations = with_stated(content), [], []
    for row, box in ((content["boxes"][number], clean["boxes"][number]) for number in kept):
        usual = {"label": box["label"].strip() or "unknown", "xyxy": list(map(float, row["xyxy"]))}
        if "attributes" in box:
            usual["attributes"] = box["attributes"]
        boxes.append(_packed(row, usual))
    for row in content["relations"]:
        a, b = (int(float(row[end])) for end in ("subject", "object"))
        if a in weak or b in weak:
            continue
        usual = {"subject": kept.index(a), "predicate": row["predicate"], "object": kept.index(b)}
        if row.get("salience") is not None:
            usual["salience"] = float(row["salience"])
        relations.append(_packed(row, usual))
    return clean | {"boxes": boxes, "relations": relations}


def _packed(row: Record, usual: Record) -> Record:
    usual = usual | {"stated": row["stated"]}
    if "score" in row:
        usual["score"] = float(row["score"])
    others = {key: value for key, value in row.items() if key not in usual}
    return usual | {USER_KEYS: json.dumps(others)} if others else usual


def for_file(content: Record, graph: Record) -> Record:
    """Return a file's ``content`` with the page's graph in place of its own."""
    boxes, relations = (list(map(_unpacked, graph[key])) for key in ("boxes", "relations"))
    return with_edits(content, boxes, relations) | {"reviewed": graph.get("reviewed", False)}


def _unpacked(row: Record) -> Record:
    usual = {key: value for key, value in row.items() if key != USER_KEYS}
    others = json.loads(row.get(USER_KEYS, "{}"))
    return usual | {key: value for key, value in others.items() if key not in usual}


def as_draft(graph: HeteroData) -> HeteroData:
    """Keep as many of the surest boxes as the studio shows, and of taught ones only the likely."""
    weak, _ = weak_taught(graph)
    surest = graph["box"].score.argsort(descending=True, stable=True).tolist()
    kept = sorted([box for box in surest if box not in weak][:MAX_SHOWN])
    return take_snapshot(graph.subgraph({"box": torch.tensor(kept, dtype=torch.long)}))


def weak_guesses(graph: Record) -> list[int]:
    """Find the guessed relations that a picture, or else the review, has left out."""
    drawn = set()
    if not graph["reviewed"]:
        drawn = {relation[:3] for relation in drafted_relations(graph_from_dict(graph))}
    return [
        number
        for number, r in enumerate(graph["relations"])
        if not r["stated"] and (r["subject"], r["predicate"], r["object"]) not in drawn
    ]


def _inside(path: Path, folder: Path) -> Path:
    if not real_path(path).is_relative_to(real_path(folder)):
        raise Refused(f"{path}: a link leads out of {folder}, and the studio stays inside it")
    return path


def _stamp(path: Path) -> Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _version(path: Path) -> str:
    return short_digest(path.read_bytes()) if path.exists() else ""


def _require_version(path: Path, version: str) -> None:
    if _version(path) != version:
        raise Outdated(f"{path}: has been changed by another tab or program")


def _blank(photo: str, graph: Record, photo_fingerprint: str) -> Record:
    head = {"version": VERSION, "image_id": photo, "width": graph["width"]}
    rest = {"reviewed": False, "boxes": [], "relations": [], "fingerprint": photo_fingerprint}
    return head | {"height": graph["height"]} | rest
