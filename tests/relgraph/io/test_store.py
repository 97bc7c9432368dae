import pickle
import shutil
from pathlib import Path

import h5py
import pytest
import torch
from PIL import Image
from torch_geometric.data import HeteroData
from torch_geometric.loader import DataLoader

from relgraph import EDGE, AddDirections, InputError, RegionStore
from relgraph.graph import Names, make_graph, set_attributes
from relgraph.graph_rows import graph_to_dict
from relgraph.io.fingerprint import fingerprint, require_photo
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


def plain_rows(shard):
    """Every row of a shard, as h5py and ``make_graph`` give it."""
    with h5py.File(shard) as file:
        ids = file["ids"].asstr()[:]
        a = {
            name: torch.from_numpy(file[name][:]) for name in file if file[name].dtype.kind in "fi"
        }
    first = 0
    for row, image_id in enumerate(ids):
        boxes, cells = (slice(*a[f"{kind}_offsets"][row : row + 2]) for kind in ("box", "cell"))
        count = 1 + len(a["boxes"][boxes]) + len(a["cells"][cells])
        yield make_graph(
            image_id,
            a["sizes"][row].tolist(),
            a["boxes"][boxes],
            a["labels"][boxes].long(),
            ("person", "horse", "dog"),
            score=a["scores"][boxes],
            cells=a["cells"][cells],
            features=a["features"][first : first + count],
        )
        first += count


@pytest.mark.parametrize("layout", ["today's", "without integer_ids", "compressed"])
def test_a_batch_equals_a_plain_h5py_read(layout, tmp_path, random_graph):
    sizes = torch.randint(6, (30, 2)).tolist()
    add(tmp_path, [random_graph(k, 0, c, image_id=f"{n:02d}") for n, (k, c) in enumerate(sizes)])
    [shard] = list_shards(tmp_path)
    with h5py.File(shard, "a") as file:
        if layout == "without integer_ids":
            del file["integer_ids"]
        if layout == "compressed":
            file.create_dataset("features", data=file.pop("features")[:], compression="gzip")
    plain, order = list(plain_rows(shard)), torch.randint(30, (50,)).tolist()
    for index, graph in zip(order, RegionStore(tmp_path, None)[order], strict=True):
        assert_same(graph, plain[index])


def test_shards_with_other_names_batch_under_one_list(tmp_path, random_graph):
    graphs = [random_graph(4, 5, image_id=key) for key in "ab"]
    graphs[1].names = Names(("cat", "dog", "person"), ("under", "behind", "on", "near"))
    graphs[1]["box"].label[0] = -1
    for graph, word in zip(graphs, ("red", "tall"), strict=True):
        add(tmp_path, [set_attributes(graph, [[word], [], [], []])])
    store = RegionStore(tmp_path)
    for stored, graph in zip(store, graphs, strict=True):
        assert graph_to_dict(stored) == graph_to_dict(graph)
    [batch] = DataLoader(store, batch_size=2)
    assert batch.names[1].classes == ("person", "horse", "dog", "cat")
    assert store.predicates == ("on", "riding", "near", "under", "behind")


def test_a_store_keeps_who_said_what_and_knows_its_photos(tmp_path, random_graph):
    graph = random_graph(3, 2)
    photo, other = (Image.effect_noise((120, 101), 80) for _ in range(2))
    graph.fingerprint, graph.terms = fingerprint(photo), "For research.\nFor fun."
    graph["box"].stated[1] = graph[EDGE].stated[0] = True
    graph["box"].score[2] = 1
    add(tmp_path, [graph])
    [stored] = RegionStore(tmp_path)
    assert stored["box"].stated.tolist() == [False, True, False]
    assert stored[EDGE].stated.tolist() == [True, False]
    assert stored.terms == graph.terms
    require_photo(stored, photo.resize((60, 60)))
    with pytest.raises(InputError, match="made for another photo"):
        require_photo(stored, other)


@pytest.mark.parametrize(("name", "stated"), [("synthetic", True), ("spatial", False)])
def test_in_an_old_shard_only_a_users_score_of_1_is_stated(tmp_path, cases, name, stated):
    store = shutil.copytree(cases.parent / "formats/run-3/store", tmp_path / "store")
    (store / "edges/synthetic").rename(store / "edges" / name)
    graph = RegionStore(store)[0]
    assert set(graph[EDGE].stated.tolist()) == {stated} and not graph["box"].stated.any()


def test_integer_ids_stay_integers(tmp_path, random_graph):
    add(tmp_path, [random_graph(1, image_id=key) for key in ("b", 10, "11", 9, "3")])
    add(tmp_path, [random_graph(2, image_id=3)])
    store = RegionStore(tmp_path)
    assert store.ids == [graph.image_id for graph in store] == [3, 9, 10, "11", "b"]
    assert store[-1].image_id == "b"


def test_subsets_transforms_pickling_and_workers(tmp_path, random_graph):
    for number in range(8):
        add(tmp_path, [random_graph(3, number % 4, image_id=number)])
    store = pickle.loads(pickle.dumps(RegionStore(tmp_path, transform=AddDirections())[2:]))
    batches = list(DataLoader(store, batch_size=3, num_workers=2))
    assert [batch.image_id.tolist() for batch in batches] == [[2, 3, 4], [5, 6, 7]]
    assert [batch[EDGE].num_edges for batch in batches] == [2 * 5 + 9, 2 * 6 + 9]


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="open files cannot be listed here")
def test_no_file_stays_open(tmp_path, random_graph):
    add(tmp_path, [random_graph(3, 2)])
    store = RegionStore(tmp_path)
    assert store[0].num_edges == 2
    assert not any(tmp_path in fd.resolve().parents for fd in Path("/proc/self/fd").iterdir())


def test_a_shard_that_is_cut_after_opening_is_refused(tmp_path, random_graph):
    add(tmp_path, [random_graph(3, 2)])
    store = RegionStore(tmp_path)
    list_shards(tmp_path)[0].write_bytes(b"")
    with pytest.raises(InputError, match="cut short"):
        store[0]


def test_a_graph_is_the_one_that_pyg_would_build(tmp_path, random_graph):
    add(tmp_path, [random_graph(3, 2, 1)])
    graph = RegionStore(tmp_path)[0]
    plain = HeteroData.from_dict(graph.to_dict())
    assert vars(graph).keys() == vars(plain).keys()
    for ours, theirs in zip(graph.stores, plain.stores, strict=True):
        assert (type(ours), ours._key) == (type(theirs), theirs._key)
        assert vars(ours).keys() == vars(theirs).keys()
        assert ours._parent() is graph
    assert graph.validate()
    assert_same(pickle.loads(pickle.dumps(graph.clone())), plain)
