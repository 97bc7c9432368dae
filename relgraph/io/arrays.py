"""An HDF5 file of arrays that is read an image at a time, and whose damage is noticed.

Every array has HDF5's Fletcher-32, which any HDF5 reader verifies. That sum is blind to zeros
that cover a whole chunk with its sum, or that replace a -1, as in a table of attributes. So an
XXH3 hash is kept too: for each image's rows, and for each array that is read whole. A CRC-32 would
take longer than reading them.
"""

import json
import math
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
from xxhash import xxh3_64

from relgraph.errors import DamagedFileError, InputError
from relgraph.files import buffered, check_version

VERSION = 1
CHUNK_BYTES = 2**20
_DAMAGE = (OSError, RuntimeError, LookupError, ValueError, TypeError, AttributeError, struct.error)

Spans = Mapping[str, tuple[int, int]]
"""An image's first row and number of rows in each array. The file may lack some of them."""


def text_array(texts: Iterable[str]) -> np.ndarray:
    """Text of a fixed length, since HDF5 cannot checksum any other."""
    encoded = [text.encode() for text in texts]
    return np.array(encoded, h5py.string_dtype(length=max([1, *map(len, encoded)])))


def write_arrays(
    path: Path, arrays: Mapping[str, Any], about: Mapping[str, Any], images: Iterable[Spans]
) -> None:
    """Write NumPy arrays or tensors. ``images`` says which of their rows are read together."""
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    sums, by_image = [], set[str]()
    for spans in images:
        by_image.update(spans)
        parts = (arrays[name][a : a + n] for name, (a, n) in spans.items() if name in arrays)
        sums.append(_checksum(parts))
    arrays["checksums"], text = np.array(sums, np.uint64), json.dumps(about)
    # From the format of HDF5 1.10 on, the file's own tables have checksums as well.
    with buffered(path) as content, h5py.File(content, "w", libver=("v110", "v110")) as file:
        file.attrs.update(version=VERSION, about=text, xxh3=_checksum([text.encode()]))
        for name, array in arrays.items():
            if array.size:
                rows = math.ceil(len(array) / math.ceil(array.nbytes / CHUNK_BYTES))
                chunks = rows, *array.shape[1:]
                file.create_dataset(name, data=array, chunks=chunks, fletcher32=True)
            else:
                file[name] = array
            if name not in by_image or array.dtype.kind == "S":  # text may be read either way
                file[name].attrs["xxh3"] = _checksum([array])


def _checksum(parts: Iterable[Any]) -> np.uint64:
    """The hash of some arrays or bytes, one after another."""
    hasher = xxh3_64()
    for part in parts:
        hasher.update(part)
    return np.uint64(hasher.intdigest())


class _Place(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    """That of a row."""
    chunk_rows: int
    starts: list[int]
    """Each chunk's place in the file; empty if only HDF5 can read them."""


class ArrayFile:
    """HDF5 is asked once where each array lies, and rows are then read as plain bytes.

    That is many times faster. No file stays open, so any number can be kept, pickled and forked.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._hdf5() as file:
            check_version(path, int(file.attrs["version"]), VERSION)
            if any(_lies_elsewhere(file, name) for name in file):
                raise ValueError("it refers to another file")
            _check_heaps(path, file)
            about, checked = file.attrs["about"], "xxh3" in file.attrs
            if checked and _checksum([about.encode()]) != file.attrs["xxh3"]:
                raise ValueError("its description is damaged")
            self._checksums = whole(file, "checksums") if checked else None
            self._places = {name: _place(array) for name, array in file.items()}
            self._opened(file, about)

    def _opened(self, file: h5py.File, about: str) -> None:
        """For a subclass to read more while the file is open."""

    def strings(self, name: str) -> list[str]:
        """A whole array of text, which is empty if the file lacks it."""
        with self._hdf5() as file:
            return [text.decode() for text in whole(file, name)] if name in file else []

    def _read(self, row: int, image_id: str | int, spans: Spans) -> dict[str, np.ndarray]:
        """One image's rows, of the arrays that the file has."""
        with FileIO(self.path) as file:
            found = {
                name: self._rows(file, name, *span)
                for name, span in spans.items()
                if name in self._places
            }
        if self._checksums is not None and _checksum(found.values()) != self._checksums[row]:
            raise self._damaged(f"the row of image {image_id} is damaged")
        return found

    def _rows(self, file: FileIO, name: str, start: int, count: int) -> np.ndarray:
        dtype, shape, chunk_rows, starts = self._places[name]
        rows = rest = np.empty((count, *shape), dtype)
        if not rows.size:
            return rows
        if not starts:  # another tool has compressed it
            with self._hdf5() as packed:
                return packed[name][start : start + count]
        chunk, skipped = divmod(start, chunk_rows)
        while True:
            room = chunk_rows - skipped
            part: Any = rest if len(rest) <= room else rest[:room]
            file.seek(starts[chunk] + skipped * rows.strides[0])
            if file.readinto(part) != part.nbytes:
                raise self._damaged("it is cut short")
            if part is rest:
                return rows
            rest, chunk, skipped = rest[room:], chunk + 1, 0

    def _damaged(self, cause: object) -> DamagedFileError:
        return DamagedFileError(
            f"{self.path}: not a readable part of a region store: {cause}. Restore this file, or "
            "delete it and repeat the command that made it",
            self.path,
        )

    @contextmanager
    def _hdf5(self) -> Iterator[h5py.File]:
        try:
            with h5py.File(self.path, "r", locking=False) as file:
                yield file
        except InputError:
            raise
        except _DAMAGE as error:
            raise self._damaged(error) from error


def whole(file: h5py.File, name: str) -> np.ndarray:
    """Read an array that is not read by image, and verify it."""
    array, expected = file[name][:], file[name].attrs.get("xxh3")
    if expected is not None and _checksum([array]) != expected:
        raise ValueError(f"its array `{name}` is damaged")
    return array


def _place(array: h5py.Dataset) -> _Place:
    dtype, shape, chunks = array.dtype, array.shape[1:], array.chunks
    if not chunks:
        offset = array.id.get_offset()
        return _Place(dtype, shape, len(array), [] if offset is None else [offset])
    settings, starts = array.id.get_create_plist(), []
    filters = {settings.get_filter(number)[0] for number in range(settings.get_nfilters())}
    if chunks[1:] == shape and filters <= {h5py.h5z.FILTER_FLETCHER32}:
        corners = ((row, *[0] * len(shape)) for row in range(0, len(array), chunks[0]))
        starts = [array.id.get_chunk_info_by_coord(corner).byte_offset for corner in corners]
    return _Place(dtype, shape, chunks[0], [] if None in starts else starts)


def _check_heaps(path: Path, file: h5py.File) -> None:
    """HDF5 keeps text in heaps, and never returns from reading one that has been zeroed."""
    with path.open("rb") as raw:
        starts = {found.start() for found in re.finditer(b"GCOL\1", raw.read(2**13))}  # `about`
        for array in (file[name] for name in ("ids", "hashes") if name in file):
            if array.dtype.kind == "O" and (offset := array.id.get_offset()):
                raw.seek(offset)
                starts |= {
                    start for [start] in struct.iter_unpack("<4xQ4x", raw.read(16 * len(array)))
                }
        for start in filter(None, starts):
            raw.seek(start)
            [size], place = struct.unpack("<8xQ", raw.read(16)), 0
            heap = raw.read(min(size, file.id.get_filesize()))[: size - 16]
            while place + 16 <= len(heap):
                number, length = struct.unpack_from("<H6xQ", heap, place)
                if not 0 < (step := 16 + -(-length // 8) * 8 if number else length) <= size:
                    raise ValueError("its text is damaged")
                place += step


def _lies_elsewhere(file: h5py.File, name: str) -> bool:
    """HDF5 lets an array be a link, or a view of any file on the reader's disk."""
    if not isinstance(file.get(name, getlink=True), h5py.HardLink):
        return True
    return bool(file[name].external or file[name].is_virtual)
