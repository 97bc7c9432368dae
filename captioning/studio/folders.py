"""The studio's two folders: the photos, and their graph files. It touches nothing outside them."""

import hashlib
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from relgraph.drawing.summary import MAX_SHOWN
from relgraph.errors import InputError
from relgraph.files import expecting, read_json, real_path, write_json
from relgraph.io.export import VERSION, graph_to_dict
from relgraph.io.graph_files import checked_graph, output_path, with_edits
from relgraph.io.outputs import is_output
from relgraph.io.photos import size_on_disk, walk_photos

Record = dict[str, Any]  # the content of a graph file


class Refused(InputError):
    """A path leads out of the folders."""


class Outdated(InputError):
    """A graph file has changed since the version that an edit began with."""


class Folders:
    """Photos go by their ids, and are listed only as far as has been asked for."""

    def __init__(self, photos: Path, out: Path) -> None:
        if out.exists() and not out.is_dir():
            raise InputError(f"{out}: is a file; --out takes a folder")
        if photos.is_file():
            size_on_disk(photos)  # refuses what is no photo
        self.photos, self.out = photos, out
        self._unlisted = (found for found in walk_photos(photos) if self._is_photo(*found))
        self._ids, self._places = list[str](), dict[str, tuple[int, Path]]()
        self._listing, self._saving = threading.Lock(), threading.Lock()
        if not next(self.ids(), None):
            raise InputError(f"{photos}: has only pictures of graphs, or names that are not UTF-8")

    def _is_photo(self, photo: str, path: Path) -> bool:
        """``relgraph graph`` may have drawn ``dog.jpg.png`` among the photos."""
        drawn = photo.endswith(".png") and "." in path.stem and path.with_suffix(".json").exists()
        return photo == photo.encode(errors="replace").decode() and not (drawn and is_output(path))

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
        """A photo's number, and the ids before and after it. By default, the first photo's."""
        number, _ = self._place(photo or self._ids[0])
        return {
            "photo": self._ids[number],
            "number": number,
            "previous": self._ids[number - 1] if number else None,
            "next": next(self.ids(number + 1), None),
        }

    def photo_file(self, photo: str) -> Path:
        return _inside(self._place(photo)[1], self.photos)

    def graph_file(self, photo: str) -> Path:
        self._place(photo)
        return _inside(output_path(self.out, photo, "json"), self.out)

    def is_saved(self, photo: str) -> bool:
        return os.path.lexists(output_path(self.out, photo, "json"))

    def read(self, photo: str) -> tuple[Record | None, str]:
        """A photo's graph, if it has a file, and that file's version."""
        with self._saving:
            version = _version(path := self.graph_file(photo))
            return as_edited(path, read_json(path)) if version else None, version

    def save(
        self, photo: str, graph: Record | None, version: str, predicates: Sequence[str]
    ) -> str:
        """Put ``graph`` in the file if that still has this ``version``, and return the new one.

        No graph means no file, as after the first change is undone.
        """
        with self._saving:
            found = _version(path := self.graph_file(photo))
            old, new = read_json(path) if found else None, None
            if graph is not None:
                with expecting(path, "a graph file"):
                    start = old or _blank(photo, graph, predicates)
                    new = with_edits(start, graph["boxes"], graph["relations"])
            if found != version and new != old:
                raise Outdated(f"{path}: has been changed by another tab or program")
            if new is None:
                path.unlink(missing_ok=True)
            else:
                as_edited(path, new)
                write_json(path, new)
            return _version(path)


def _inside(path: Path, folder: Path) -> Path:
    if not real_path(path).is_relative_to(real_path(folder)):
        raise Refused(f"{path}: a link leads out of {folder}, and the studio stays inside it")
    return path


def _version(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16] if path.exists() else ""


def _blank(photo: str, graph: Record, predicates: Sequence[str]) -> Record:
    """Without its ``predicates``, a graph that has no relations would count as unlabelled."""
    head = {"version": VERSION, "image_id": photo, "width": graph["width"]}
    rest = {"boxes": [], "relations": [], "predicates": list(predicates)}
    return head | {"height": graph["height"]} | rest


def as_edited(path: Path, content: Any) -> Record:
    """The size, boxes and relations in their usual types, with any further keys of the user's."""
    if isinstance(content, list):
        raise InputError(f"{path}: holds a list; the studio edits files of one graph")
    clean = graph_to_dict(checked_graph(path, content))
    if (count := len(clean["boxes"])) > MAX_SHOWN:
        raise InputError(f"{path}: has {count} boxes; the studio's limit is {MAX_SHOWN}")
    boxes = zip(content["boxes"], clean["boxes"], strict=True)
    return clean | {
        "boxes": [
            own
            | box
            | {"label": box["label"].strip() or "unknown", "xyxy": list(map(float, own["xyxy"]))}
            for own, box in boxes
        ],
        "relations": [
            own
            | {end: int(float(own[end])) for end in ("subject", "object")}
            | {"score": float(own.get("score", 1))}
            for own in content["relations"]
        ],
    }
