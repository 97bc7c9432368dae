"""The region store: a folder of HDF5 shards that reads as a data set of scene graphs.

A query scores its images by whole columns (:func:`score_images`), and builds only the graphs of
the best (:func:`best_of`).
"""

import logging
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from filelock import FileLock
from torch_geometric.data import Dataset, HeteroData

from relgraph.errors import NOT_A_STORE, InputError
from relgraph.files import as_path, read_text
from relgraph.io.ids import ByImage
from relgraph.io.locations import deleted_photos, record_photos
from relgraph.io.shards import Shard, write_regions
from relgraph.numbering import KINDS, Names, joined_names
from relgraph.recipe import Recipe
from relgraph.runs.terms import joined_terms, region_terms
from relgraph.runtime import progress

log = logging.getLogger(__name__)

T = TypeVar("T")
DEFAULT_EDGES = "default-edges.txt"
NO_MATCH = -np.inf  # the score of an image that a query rules out


class Part(NamedTuple):
    """A shard of regions with that of their edges."""

    regions: Shard
    edges: Shard | None
    live: np.ndarray
    """For each row, whether it is in the store: neither deleted nor replaced by a newer one."""


class RegionStore(Dataset):
    """The scene graphs in a store, read from disk on demand.

    Images are in the order of their ids, integers first. ``store[0]`` is the first, and
    ``store["a.jpg"]`` the one with that id; give an integer id as text. Photos that have been
    deleted from their folder are left out.

    Args:
        path: A folder made by ``relgraph extract`` or ``relgraph import``.
        edges: Which labeller's edges to read: one of :attr:`edge_sets`, ``None`` for no edges, or
            ``"auto"`` for the first set that the store was given, if any.
        transform: Applied to each graph as it is read.
        dtype: The features' type, such as ``torch.float32``. Unset, they stay in fp16, as stored.
    """

    def __init__(
        self,
        path: str | Path,
        edges: str | None = "auto",
        transform: Callable[[HeteroData], HeteroData] | None = None,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(transform=transform)
        self.path, self._dtype = as_path(path).absolute(), dtype
        self._shards = list(map(Shard, list_shards(self.path)))
        if not self._shards:
            raise InputError(f"{path}: {NOT_A_STORE}")
        ids = [shard.ids() for shard in self._shards]
        self._sizes = list(map(len, ids))
        self._rows, self._id_text = _index(ids, deleted_photos(self.path))
        self._must_warn = False
        if edges == "auto":
            edges = default_edges(self.path)
            if not edges and (names := ", ".join(_labellers(self.path))):
                raise InputError(f"{path}: has several sets of edges; name one of {names}")
            self._must_warn = edges is None
        self.use_edges(edges, path)

    def use_edges(self, edges: str | None, path: str | Path | None = None) -> None:
        """Read another of the :attr:`edge_sets` from now on. A message calls the store ``path``."""
        if edges is not None and edges not in self.edge_sets:
            raise InputError(
                f"{path or self.path}: has no complete set of edges called {edges!r} "
                f"(it has: {', '.join(self.edge_sets) or 'none'}); run `relgraph label`"
            )
        self._edges = [
            None if edges is None else Shard(edges_path(shard.path, edges))
            for shard in self._shards
        ]
        # All shards number their names alike, so that their graphs batch.
        shards = [*self._shards, *filter(None, self._edges)]
        lists = dict.fromkeys(shard.names for shard in shards)
        self.names = Names(
            *(joined_names(getattr(names, kind) for names in lists) for kind in KINDS)
        )
        for shard in shards:
            shard.number_as(self.names)

    @property
    def ids(self) -> list[str | int]:
        """The image ids, in the order of the data set."""
        return [self._locate(index)[2] for index in self.indices()]

    @property
    def recipe(self) -> dict[str, Any]:
        """The settings that the regions were made with."""
        return Recipe(self._shards[0].recipe).settings

    @property
    def predicates(self) -> tuple[str, ...]:
        """The names of the predicates in the chosen set of edges."""
        return self.names.predicates

    @property
    def edge_sets(self) -> list[str]:
        """The labellers that have labelled every image here."""
        return [
            name
            for name in _labellers(self.path)
            if all(edges_path(shard.path, name).exists() for shard in self._shards)
        ]

    def __fspath__(self) -> str:
        """Return the path, so that a store stands wherever its path does."""
        return str(self.path)

    def len(self) -> int:
        return len(self._rows)

    def get(self, idx: int) -> HeteroData:
        self._warn_if_unlabelled()
        shard, row, image_id = self._locate(idx)
        graph = self._shards[shard].graph(row, image_id, self._edges[shard])
        return graph.apply(lambda x: x.to(self._dtype), "x") if self._dtype else graph

    def _warn_if_unlabelled(self) -> None:
        if self._must_warn:
            log.warning("%s has no edges yet; `relgraph label` adds them", self.path)
            self._must_warn = False

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, str):
            return super().__getitem__(index)
        if (row := self._by_id.get(index, -1)) not in self.indices():
            like = f"; its ids are like {self._locate(self.indices()[0])[2]!r}" if len(self) else ""
            near = ByImage(self._by_id.items()).near(index)
            raise KeyError(f"{self.path}: has no image {index!r}{near or like}")
        return self.transform(self.get(row)) if self.transform else self.get(row)

    def __contains__(self, image_id: object) -> bool:
        return self._by_id.get(str(image_id), -1) in self.indices()

    @cached_property
    def _by_id(self) -> dict[str, int]:
        return {str(self._locate(row)[2]): row for row in range(self.len())}

    def _locate(self, idx: int) -> tuple[int, int, str | int]:
        shard, row, integer, start, stop = self._rows[idx].tolist()
        name = self._id_text[start:stop]
        return shard, row, int(name) if integer else name


def score_images(store: RegionStore, score_rows: Callable[[Part], np.ndarray]) -> np.ndarray:
    """Score every row of each shard, and return the images' scores in the store's order."""
    store._warn_if_unlabelled()
    firsts = np.cumsum([0, *store._sizes])
    rows = store._rows if store._indices is None else store._rows[list(store.indices())]
    places, live = firsts[rows[:, 0]] + rows[:, 1], np.zeros(firsts[-1], bool)
    live[places] = True
    parts = list(map(Part, store._shards, store._edges, np.split(live, firsts[1:-1])))
    scores = [
        score_rows(part) if part.live.any() else np.zeros(len(part.live))
        for part in progress(parts, "searching", "shard")
    ]
    return np.concatenate(scores)[places]


def best_of(
    estimates: np.ndarray,
    results: Callable[[list[int]], Iterable[tuple[int, float, T]]],
    top: int | None,
    error: float = 0.0,
) -> list[T]:
    """Return the ``top`` results, the best first. Of equal scores, the earlier item wins.

    Args:
        estimates: Each item's score, or ``NO_MATCH``. An item with NaN is always tried.
        results: Given items' numbers, yields the number, true score and result of each. It may
            leave some out, and is then asked for others.
        top: How many; ``None`` for all.
        error: The most by which an estimate may miss the true score.
    """
    keys = np.where(np.isnan(estimates), -np.inf, -estimates.astype(float))
    order = np.argsort(keys, kind="stable")[: np.count_nonzero(estimates != NO_MATCH)]
    top, keys = len(order) if top is None else max(top, 0), keys[order]
    found, tried = list[tuple[int, float, T]](), 0
    while top and tried < len(order):
        if len(found) < top:
            stop = tried + top - len(found)
        else:  # only an item whose estimate is too low can still get in
            stop = int(keys.searchsorted(error - found[top - 1][1])) if error else tried
            if stop <= tried:
                break
        found += results(sorted(order[tried:stop].tolist()))
        found.sort(key=lambda row: (-row[1], row[0]))
        tried = stop
    return [result for _, _, result in found[:top]]


def open_filled_store(path: Path) -> RegionStore:
    """Open a store with its edges or, if its new images lack them, with a warning of that."""
    store = RegionStore(path, edges=None)
    if (default := default_edges(path)) in store.edge_sets:
        store.use_edges(default)
    else:
        store._must_warn = True
    return store


def _index(shards: Sequence[list[str | int]], deleted: set[str]) -> tuple[np.ndarray, str]:
    """List each image's shard, row and kind of id, and the place of its id in one long string.

    Two objects in all, so forked workers share them instead of copying an object per image.
    """
    ids = list(chain.from_iterable(shards))
    names = list(map(str, ids))
    newest = dict(zip(names, count()))
    for name in deleted:
        newest.pop(name, None)
    integers = [n for n in newest.values() if isinstance(ids[n], int)]
    texts = [n for n in newest.values() if isinstance(ids[n], str)]
    order = sorted(integers, key=ids.__getitem__) + sorted(texts, key=names.__getitem__)
    names, places = [names[n] for n in order], np.array(order, int)
    firsts, stops = np.cumsum([0, *map(len, shards)]), np.cumsum([0, *map(len, names)])
    shard = firsts.searchsorted(places, "right") - 1
    integer = np.arange(len(order)) < len(integers)
    columns = shard, places - firsts[shard], integer, stops[:-1], stops[1:]
    return np.stack(columns, 1).astype(np.int32), "".join(names)


def list_shards(store: Path) -> list[Path]:
    """List the store's region shards, oldest first."""
    return sorted(store.absolute().glob("regions-*.h5"))


def edges_path(shard: Path, labeller: str) -> Path:
    return shard.parent / "edges" / labeller / shard.name.replace("regions-", "edges-")


def _labellers(store: Path) -> list[str]:
    """List every labeller that has written edges here, if only for some images."""
    return sorted(folder.name for folder in store.glob("edges/*/"))


def default_edges(store: Path) -> str | None:
    """Name the set of edges that the store opens with, if it has one."""
    names, marker = _labellers(store), store / DEFAULT_EDGES
    if marker.is_file() and (name := read_text(marker).strip()) in names:
        return name
    return names[0] if len(names) == 1 else None


def stored_hashes(store: Path) -> dict[str, str]:
    """Read the content hash of the photo or imported row behind each id, by the id as text."""
    hashes: dict[str, str] = {}
    for shard in map(Shard, list_shards(store)):
        hashes.update(zip(shard.strings("ids"), shard.strings("hashes"), strict=True))
    return hashes


def store_terms(store: RegionStore) -> list[str]:
    """List the terms of the models that made a store's boxes and its chosen edges."""
    edges = (shard.terms for shard in store._edges if shard)
    return joined_terms(*edges, region_terms(Recipe.of(**store.recipe)))


def row_strings(store: RegionStore, name: str) -> list[str]:
    """Read ``hashes`` or ``fingerprints`` for each index that ``store.get`` takes, or ``""``."""
    shards = [shard.strings(name) if name in shard.layouts else [] for shard in store._shards]
    return [shards[n][row] if shards[n] else "" for n, row in store._rows[:, :2].tolist()]


def row_checksums(store: RegionStore) -> np.ndarray:
    """Shorten the content hash to a number, for each index that ``store.get`` takes."""
    hashes = row_strings(store, "hashes")
    return np.array([zlib.crc32(digest.encode()) for digest in hashes], np.uint32)


def add_shard(
    store: Path,
    graphs: Sequence[HeteroData],
    hashes: Sequence[str],
    recipe: Mapping[str, Any],
    weights: Sequence[str] = (),
) -> None:
    """Append rows. The name sorts after every shard so far, and no other process can pick it.

    ``weights`` are the digests of the local models that made them.
    """
    with nullcontext() if list_shards(store) else _locked(store):  # the first decides the recipe
        if shards := list_shards(store):  # another process may have begun it since this one did
            Recipe.of(**recipe).check_same(store, stored_recipe(store))
        number = max((int(shard.name.split("-")[1]) for shard in shards), default=0) + 1
        path = store / f"regions-{number:06d}-{uuid.uuid4().hex[:12]}.h5"
        write_regions(path, graphs, hashes, recipe, weights)


def note_photos(store: Path, photos: Mapping[str, Path]) -> None:
    """Record where stored photos lie. A store that cannot be written works without that."""
    if photos and list_shards(store):
        with suppress(OSError), _locked(store):
            record_photos(store, photos)


@contextmanager
def _locked(store: Path) -> Iterator[None]:
    store.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(store / ".lock"):
            yield
    finally:
        with suppress(OSError):
            (store / ".lock").unlink()


def stored_recipe(store: Path) -> Recipe:
    """Read the store's recipe, which is empty if it has no regions yet."""
    shards = list_shards(store)
    return Recipe(Shard(shards[0]).recipe) if shards else Recipe()


def require_recipe(store: Path, wanted: Recipe, weights: Sequence[str] = ()) -> None:
    """Refuse to add to a store that was made with another recipe, or other local ``weights``."""
    for shard in map(Shard, list_shards(store)):
        wanted.check_same(store, Recipe(shard.recipe))
        if weights and shard.about.get("weights", weights) != weights:
            raise InputError(
                f"{store}: the weights of its local detector or backbone have changed since it "
                "was made; restore them, or extract to a new store"
            )
