"""The region store: a folder of HDF5 shards that reads as a data set of scene graphs."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch_geometric.data import Dataset, HeteroData

from relgraph.errors import InputError
from relgraph.io.shards import open_shard, write_regions


class RegionStore(Dataset):
    """The scene graphs in a store, read from disk one at a time. Features come as fp16.

    Args:
        path: A folder made by ``relgraph extract``.
        edges: Which labeller's edges to read: one of :attr:`edge_sets`, ``None`` for no edges, or
            ``"auto"`` for the only set there is, if any.
        transform: Applied to each graph as it is read.
    """

    def __init__(
        self,
        path: str | Path,
        edges: str | None = "auto",
        transform: Callable[[HeteroData], HeteroData] | None = None,
    ) -> None:
        super().__init__(transform=transform)
        self.path = Path(path).absolute()
        self._shards = list_shards(self.path)
        if not self._shards:
            raise InputError(f"{path}: not a region store; make one with `relgraph extract`")
        newest = {
            image_id: (shard, row)
            for shard in self._shards
            for row, image_id in enumerate(open_shard(shard).strings("ids"))
        }
        self._ids = sorted(newest)
        self._rows = [newest[image_id] for image_id in self._ids]
        if edges == "auto":
            names = self._labellers()
            if len(names) > 1:
                raise InputError(
                    f"{path}: has several sets of edges; name one of {', '.join(names)}"
                )
            edges = names[0] if names else None
        self._edges = edges
        if edges is not None and edges not in self.edge_sets:
            raise InputError(
                f"{path}: has no complete set of edges called {edges!r} "
                f"(it has: {', '.join(self.edge_sets) or 'none'}); run `relgraph label`"
            )

    @property
    def ids(self) -> list[str]:
        """The image ids, in the order of the data set."""
        return [self._ids[index] for index in self.indices()]

    @property
    def recipe(self) -> dict[str, Any]:
        """The settings that the regions were made with."""
        return dict(open_shard(self._shards[0]).about["recipe"])

    @property
    def edge_sets(self) -> list[str]:
        """The labellers that have labelled every image here."""
        names = self._labellers()
        return [
            name
            for name in names
            if all(edges_path(shard, name).exists() for shard in self._shards)
        ]

    def _labellers(self) -> list[str]:
        """Every labeller that has written edges here, if only for some images."""
        return sorted(folder.name for folder in self.path.glob("edges/*/"))

    def len(self) -> int:
        return len(self._rows)

    def get(self, idx: int) -> HeteroData:
        shard, row = self._rows[idx]
        graph = open_shard(shard).read_regions(row)
        if self._edges is not None:
            open_shard(edges_path(shard, self._edges)).read_edges(row, graph)
        return graph


def list_shards(store: Path) -> list[Path]:
    """The store's region shards, oldest first."""
    return sorted(store.absolute().glob("regions-*.h5"))


def edges_path(shard: Path, labeller: str) -> Path:
    return shard.parent / "edges" / labeller / shard.name.replace("regions-", "edges-")


def shard_graphs(shard: Path) -> Iterator[HeteroData]:
    """Every row of a shard, also those that a newer shard replaces."""
    for row in range(len(open_shard(shard).arrays["ids"])):
        yield open_shard(shard).read_regions(row)


def stored_hashes(store: Path) -> dict[str, str]:
    """The content hash of the photo behind each id's newest row."""
    hashes: dict[str, str] = {}
    for shard in map(open_shard, list_shards(store)):
        hashes.update(zip(shard.strings("ids"), shard.strings("hashes"), strict=True))
    return hashes


def add_shard(
    store: Path, graphs: Sequence[HeteroData], hashes: Sequence[str], recipe: Mapping[str, Any]
) -> None:
    """Append rows. The name sorts after every shard so far, and no other process can pick it."""
    number = max((int(shard.name.split("-")[1]) for shard in list_shards(store)), default=0) + 1
    write_regions(
        store / f"regions-{number:06d}-{uuid.uuid4().hex[:12]}.h5", graphs, hashes, recipe
    )


def require_recipe(store: Path, wanted: Mapping[str, Any]) -> None:
    for shard in list_shards(store):
        check_recipe(str(store), open_shard(shard).about["recipe"], wanted)


def check_recipe(name: str, found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuse regions that were made in another way, and name what differs."""
    differences = [
        f"{key} is {found.get(key)!r}, not {value!r}"
        for key, value in wanted.items()
        if found.get(key) != value
    ]
    if differences:
        raise InputError(
            f"{name}: its regions were made with other settings ({'; '.join(differences)})"
        )
