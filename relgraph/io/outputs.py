"""Which files a command may replace: its own, others only when told to, and never an input.

A file is a command's own while it has the SHA-256 digest that was recorded when it was written.
Each file has one small record, in a hidden folder beside it. So records move with their folder,
folders can be merged, and a look-up takes no longer in a large one. Without its record, a file is
the user's.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from filelock import FileLock
from PIL.PngImagePlugin import PngImageFile

from relgraph.digests import content_hash
from relgraph.errors import InputError, printable
from relgraph.files import atomic, link_target, read_json, real_path, write_json
from relgraph.io.fingerprint import Origin
from relgraph.io.ids import SUFFIXES
from relgraph.io.triplet_files import is_triplet_file

MARK = "relgraph, with Matplotlib"  # as the creator of a picture
RECORDS = ".relgraph"
REMEDY = "write elsewhere, or add --overwrite"
MAX_NAME_BYTES = 240  # file systems allow 255, and a suffix follows

# One never replaces another.
Kind = Literal["graph", "location", "sheet", "page", "results", "report"]


class Record(NamedTuple):
    """One version of a file, as a command wrote it."""

    sha256: str
    kind: Kind
    origin: list[Any] | None
    """The fields of its photo's :class:`Origin`, if it has one."""
    notes: dict[str, Any]
    """What the command wants to know of the file when it runs again."""


class InTheWay(InputError):
    """A file that is not the command's to replace lies where it is to write."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}; {REMEDY}")
        self.path, self.cause = path, cause


def require_free(
    paths: Iterable[Path],
    inputs: Iterable[str | Path | None] = (),
    overwrite: bool = False,
    kind: Kind = "graph",
) -> None:
    """Refuse to write ``paths`` if that would lose anything. Call it before any work is done.

    An input that is a folder stands for all the files in it that are not this command's own.
    """
    if not (taken := [path for path in paths if os.path.lexists(path)]):
        return
    read, foreign = {_identity(path) for path in inputs if path} - {None}, []
    for path in taken:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: is a folder or a device, where a file is to be written")
        if _identity(path) in read:
            raise InputError(f"{path}: is one of the files being read; write somewhere else")
        if kind == "graph" and (photo := _photo_of_sidecar(path)):
            raise InputError(
                f"{path}: may hold the caption or labels of {photo.name}, "
                "which no export replaces; write elsewhere"
            )
        folder = next((p for p in real_path(path).parents if _identity(p) in read), None)
        if (folder or not overwrite) and (cause := why_kept(path, kind)):
            if folder:
                raise InputError(f"{path}: is in {folder}, which is being read; write elsewhere")
            foreign.append((path, cause))
    if foreign:
        path, cause = foreign[0]
        more = f", and {len(foreign) - 1} more files are in the way" if foreign[1:] else ""
        raise InTheWay(path, cause + more)


def _photo_of_sidecar(path: Path) -> Path | None:
    """Find the photo beside a user's ``a.txt`` or ``a.jpg.txt``."""
    if path.suffix != ".txt" or is_triplet_file(path):
        return None
    suffixes = ["", *sorted(SUFFIXES), *sorted(map(str.upper, SUFFIXES))]
    beside = (path.with_name(path.stem + suffix) for suffix in suffixes)
    return next(
        (file for file in beside if file.suffix.lower() in SUFFIXES and file.is_file()), None
    )


def write_output(
    path: Path,
    content: str | bytes,
    kind: Kind,
    overwrite: bool = False,
    origin: Origin | None = None,
    notes: Mapping[str, Any] | None = None,
) -> None:
    """Write a command's file and record it. A symbolic link is followed.

    A file that holds this very content already is never in the way.

    Raises:
        InTheWay: If the file there is not the command's own, however late it was changed,
            or was made for another photo than ``origin``.
    """
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    digest = hashlib.sha256(data).hexdigest()
    new = Record(digest, kind, list(origin) if origin else None, dict(notes or {}))

    def check() -> None:
        if not overwrite and (cause := why_kept(path, kind)) and _digest(path) != digest:
            raise InTheWay(path, cause)

    with _lock(_record_file(path).parent):
        check()
        if not overwrite:
            require_same_origin(path, origin)
        with atomic(link_target(path), check) as temporary:
            temporary.write_bytes(data)
            # Both versions, since the command may be killed before the file is replaced.
            versions = filter(None, [new, record_of(path)])
            write_json(_record_file(path), [version._asdict() for version in versions])


def require_same_origin(path: Path, origin: Origin | None) -> None:
    """Refuse if the file at ``path``, edited or not, was made for another photo."""
    if origin and path.exists() and (versions := versions_of(path)):
        recorded = (record_of(path) or versions[0]).origin
        if recorded and not origin.is_same(Origin(*recorded)):
            raise InTheWay(path, "was made for another photo of that name")


def why_kept(path: Path, kind: Kind = "graph") -> str | None:
    """Say why the file at ``path`` may not be replaced, or ``None`` if it may or there is none."""
    if not os.path.lexists(path) or ((record := record_of(path)) and record.kind == kind):
        return None
    if any(version.kind == kind for version in versions_of(path)):
        return "has been edited"
    return "exists, and this command has no record of writing it"


def without_pictures(photos: Mapping[str, Path]) -> dict[str, Path]:
    """Leave out the pictures that relgraph drew, unless nothing else was given."""
    return {key: path for key, path in photos.items() if not is_picture(path)} or dict(photos)


def is_picture(path: Path) -> bool:
    """Whether relgraph drew this file, which is then no photo even if it lies among photos."""
    if path.suffix.lower() != ".png":
        return path.suffix.lower() in (".svg", ".pdf") and bool(versions_of(path))
    recorded = any(version.kind == "graph" for version in versions_of(path))
    return recorded or has_mark(path)  # an editor drops the mark, and a copy has no record


def has_mark(path: Path) -> bool:
    """Whether a PNG names relgraph as its creator, or is a Matplotlib picture such as a.jpg.png."""
    with suppress(OSError, SyntaxError, ValueError), PngImageFile(path) as picture:
        creator = str(picture.info.get("Software"))
        after_a_photo = Path(path.stem).suffix.lower() in SUFFIXES
        return creator == MARK or (after_a_photo and creator.startswith("Matplotlib"))
    return False


def record_of(path: Path) -> Record | None:
    """Find the record of what the file now holds, if a command wrote that."""
    found = (versions := versions_of(path)) and _digest(path)
    return next((version for version in versions if version.sha256 == found), None)


def _digest(path: Path) -> str | None:
    with suppress(OSError):
        if path.is_file():
            return content_hash(path)
    return None


def versions_of(path: Path) -> list[Record]:
    """List what was last written under this name, the latest first. Damaged records are none."""
    with suppress(InputError, TypeError):
        return [Record(**version) for version in read_json(_record_file(path))]
    return []


def _record_file(path: Path) -> Path:
    """Name a file's record, without a suffix, so that no search for ``*.json`` finds it."""
    path = link_target(path)
    return path.parent / RECORDS / hashlib.sha256(os.fsencode(path.name)).hexdigest()[:24]


def _lock(records: Path) -> FileLock:
    """Let one command at a time write in a folder. Whoever may do so may keep records too."""
    if not records.is_dir():
        records.parent.mkdir(parents=True, exist_ok=True)
        records.mkdir(exist_ok=True)
        with suppress(OSError):  # not every file system has permissions
            shutil.copymode(records.parent, records)
    return FileLock(records / "lock", mode=0o666)


def _identity(path: str | Path) -> tuple[int, int] | None:
    """Identify a file, whatever the link to it or the spelling of its name."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def output_path(folder: Path, image_id: str | int, suffix: str) -> Path:
    """Name an image's file, inside ``folder`` whatever its id. Plain ids keep their folders."""
    name = str(image_id)
    path = Path(name)
    plain = name == path.as_posix() and path.parts and not path.anchor and ".." not in path.parts
    safe = plain and name.split() == printable(name).split() and "\n" not in name
    if not safe or any(len(part.encode()) > MAX_NAME_BYTES for part in path.parts):
        digest = hashlib.sha256(name.encode(errors="backslashreplace")).hexdigest()[:8]
        name = f"{re.sub(r'[^0-9A-Za-z]+', '_', name)[-60:]}-{digest}"
    return folder / f"{name}.{suffix}"
