"""Telling the formats apart."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import h5py

from relgraph.errors import InputError
from relgraph.io.features.arrays import SUFFIXES, read_arrays
from relgraph.io.features.hdf5 import read_hdf5
from relgraph.io.features.rows import Row
from relgraph.io.features.tsv import read_tsv

TABLE = re.compile(r".+\.(tsv(\.\d+)?|h5|hdf5)", re.IGNORECASE)
PICKLES = (".pkl", ".pickle", ".pt", ".pth")
ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z")


def read_features(paths: Sequence[Path], boxes: Path | None = None) -> Iterator[Row]:
    """Every row of these files and folders. A wrong path is refused before any row is read."""
    if boxes and not boxes.is_dir():
        raise InputError(f"{boxes}: not a folder; --boxes takes one with a .npy file per image")
    return chain(*(_reader(path, boxes) for path in paths))


def _reader(path: Path, boxes: Path | None) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if path.is_dir():
        return _folder(path, boxes)
    if not path.exists():
        names = _names(path.parent) if path.parent.is_dir() else []
        shards = [name for name in names if re.fullmatch(rf"{re.escape(path.name)}\.\d+", name)]
        if not shards:
            raise InputError(f"{path}: no such file or folder")
        return read_features([path.with_name(name) for name in shards], boxes)
    if suffix in SUFFIXES:
        return read_arrays(path.parent, [path.name], boxes)
    if suffix in PICKLES:
        raise InputError(f"{path}: a pickle can run code, so it is never loaded; save it as .npz")
    if suffix in ARCHIVES:
        raise InputError(f"{path}: is an archive; unpack it first")
    if boxes:
        raise InputError(f"{path}: --boxes goes only with .npy and .npz features")
    if suffix in (".h5", ".hdf5") or h5py.is_hdf5(path):
        return read_hdf5(path)
    if TABLE.fullmatch(path.name) or suffix in (".txt", ".csv", ""):
        return read_tsv(path)
    raise InputError(f"{path}: not a file of region features (.tsv, .npy, .npz or HDF5)")


def _folder(folder: Path, boxes: Path | None) -> Iterator[Row]:
    names = _names(folder)
    arrays = [name for name in names if name.lower().endswith(SUFFIXES)]
    tables = [folder / name for name in names if TABLE.fullmatch(name)]
    inner = [folder / name for name in names if name.endswith("_att") and (folder / name).is_dir()]
    if arrays and folder.name.endswith(("_box", "_box_relative")):
        raise InputError(f"{folder}: holds boxes; give the folder of features, which ends in _att")
    choices = inner + tables[:1] + [folder / name for name in arrays[:1]]
    if len(choices) > 1:
        raise InputError(
            f"{folder}: holds several sets of features ({', '.join(c.name for c in choices)}); "
            "name the folder or files to import"
        )
    if not choices:
        raise InputError(f"{folder}: has no .tsv, .npy, .npz or HDF5 files, and no *_att folder")
    return read_arrays(folder, arrays, boxes) if arrays else read_features(inner + tables, boxes)


def _names(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(entry.name for entry in entries if not entry.name.startswith("."))
