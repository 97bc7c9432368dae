"""A NumPy file for each image: ``cocobu_att`` with ``cocobu_box``, and xmodaler's archives."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from relgraph.errors import InputError
from relgraph.io.features.rows import Row, check_bytes, parse_id

SUFFIXES = (".npy", ".npz")
FEATURE_KEYS = ("features", "feat", "z")
OTHER_KEYS = ("boxes", "cls_prob", "image_w", "image_h")
DAMAGE = (OSError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


def read_arrays(folder: Path, names: Iterable[str], boxes: Path | None) -> Iterator[Row]:
    """Read the named files of ``folder``. Boxes come from their own folder, if one is given."""
    boxes = boxes or _box_folder(folder.absolute())
    for name in names:
        path = folder / name
        yield Row(str(path), parse_id(path.stem), partial(_load, path, boxes))


def _box_folder(folder: Path) -> Path | None:
    if not folder.name.endswith("_att"):
        return None
    beside = (folder.with_name(folder.name[:-3] + end) for end in ("box", "box_relative"))
    return next(filter(Path.is_dir, beside), None)


def _load(path: Path, boxes: Path | None) -> dict[str, Any]:
    arrays = _open(path, FEATURE_KEYS, OTHER_KEYS)
    if boxes:
        file = next(filter(Path.is_file, (boxes / (path.stem + end) for end in SUFFIXES)), None)
        if file is None:
            raise InputError(f"its boxes are missing: there is no {boxes / path.stem}.npy")
        try:
            arrays |= _open(file, ["boxes"], [])
        except InputError as error:
            raise InputError(f"{file}: {error}") from error
    return arrays


def _open(path: Path, keys: Sequence[str], optional: Sequence[str]) -> dict[str, Any]:
    """Return the file's main array under the first of its ``keys``, and the optional ones."""
    try:
        check_bytes("the file", path.stat().st_size)
        with path.open("rb") as file:
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return {keys[0]: content}
            check_bytes("the content", sum(part.file_size for part in content.zip.infolist()))
            main = next((key for key in keys if key in content), None)
            if main is None:
                raise InputError(f"has no array called {' or '.join(keys)}, only {content.files}")
            return {keys[0]: content[main]} | {k: content[k] for k in optional if k in content}
    except InputError:
        raise
    except (ValueError, *DAMAGE) as error:
        pickled = "pickle" in str(error)  # NumPy's message advises loading it unsafely
        cause = "it is damaged or holds a pickle, which is never loaded" if pickled else error
        raise InputError(f"not a readable NumPy file: {cause}") from error
