"""The Meshed-Memory Transformer's HDF5: ``<id>_features``, ``<id>_boxes``, ``<id>_cls_prob``."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py

from relgraph.errors import InputError
from relgraph.io.features.rows import Row, check_bytes, parse_id

KINDS = ("features", "boxes", "cls_prob")
CACHE_BYTES = 2**17  # HDF5's own cache of what it has looked up grows with the file


def read_hdf5(path: Path) -> Iterator[Row]:
    ids: dict[str, None] = {}

    def note(key: bytes) -> None:
        name = key.decode(errors="surrogateescape")
        ids.update((name[: -len(k) - 1], None) for k in KINDS if name.endswith(f"_{k}"))

    try:
        with h5py.File(path, "r", locking=False) as file:
            cache = file.id.get_mdc_config()
            cache.set_initial_size = True
            cache.initial_size = cache.min_size = CACHE_BYTES
            cache.max_size = CACHE_BYTES + 64 * len(file)  # room for the table of names
            file.id.set_mdc_config(cache)
            file.id.links.iterate(note)
            if not ids:
                raise InputError(f"{path}: an HDF5 file, but with no arrays called <id>_features")
            for image_id in ids:
                yield Row(str(path), parse_id(image_id), partial(_load, file, image_id))
    except (OSError, RuntimeError) as error:
        raise InputError(f"{path}: not a readable HDF5 file: {error}") from error


def _load(file: h5py.File, image_id: str) -> dict[str, Any]:
    arrays = {}
    for kind in KINDS:
        array = file.get(name := f"{image_id}_{kind}")
        if isinstance(array, h5py.Dataset):
            check_bytes(name, array.nbytes)
            arrays[kind] = array[()]
    if "features" not in arrays:
        raise InputError(f"{image_id}_features is missing")
    return arrays
