import h5py
import pytest
import torch
from torch_geometric.loader import DataLoader

from relgraph import EDGE, InputError, RegionStore
from relgraph.io.shards import write_edges
from relgraph.io.store import add_shard, edges_path, list_shards


def assert_same(a, b):
    assert (a.image_id, a.names) == (b.image_id, b.names)
    for kind in ("image", "box", "cell", EDGE):
        torch.testing.assert_close(a[kind].to_dict(), b[kind].to_dict(), rtol=0, atol=0)


def add(store, graphs):
    add_shard(store, graphs, ["hash"] * len(graphs), {"size": 1})
    write_edges(edges_path(list_shards(store)[-1], "mine"), graphs)


def test_round_trip_with_empty_graphs(tmp_path, random_graph):
    sizes = [(0, 0, 0), (4, 5, 2), (1, 0, 9), (0, 0, 4), (3, 6, 0), (0, 0, 0)]
    graphs = [random_graph(*size, image_id=f"{i}/é.jpg") for i, size in enumerate(sizes)]
    add(tmp_path, graphs[:1])
    add(tmp_path, graphs[1:])
    store = RegionStore(tmp_path)
    for stored, graph in zip(store, graphs, strict=True):
        assert_same(stored, graph)
    assert store[1:3].ids == ["1/é.jpg", "2/é.jpg"]
    [batch] = DataLoader(store, batch_size=6)
    assert batch[EDGE].num_edges == 11
    assert RegionStore(tmp_path, edges=None)[1][EDGE].edge_index.shape == (2, 0)


def test_the_newest_row_wins(tmp_path, random_graph):
    for boxes in range(12):
        add(tmp_path, [newest := random_graph(boxes)])
    [stored] = RegionStore(tmp_path, "mine")
    assert_same(stored, newest)


def test_edges_that_cover_only_some_shards_are_refused(tmp_path, random_graph):
    add(tmp_path, [random_graph(2)])
    add_shard(tmp_path, [random_graph(2, image_id="new")], ["hash"], {"size": 1})
    with pytest.raises(InputError, match="relgraph label"):
        RegionStore(tmp_path, "mine")


def test_a_failed_write_leaves_no_file(tmp_path, random_graph):
    with pytest.raises(TypeError):
        add_shard(tmp_path, [random_graph(2)], ["hash"], {"size": object()})
    assert not list(tmp_path.iterdir())


def test_missing_damaged_and_newer_stores(tmp_path, random_graph):
    with pytest.raises(InputError, match="not a region store"):
        RegionStore(tmp_path)
    add(tmp_path, [random_graph(2)])
    [shard] = list_shards(tmp_path)
    with h5py.File(shard, "a") as file:
        file.attrs["version"] = 99
    with pytest.raises(InputError, match="version 99"):
        RegionStore(tmp_path)
    (tmp_path / "regions-000000-cut.h5").write_bytes(shard.read_bytes()[:500])
    with pytest.raises(InputError, match=r"cut\.h5: not a readable"):
        RegionStore(tmp_path)
