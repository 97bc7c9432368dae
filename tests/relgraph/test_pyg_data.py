"""What a PyG user expects around the layers: transforms, a data set, type hints and an example."""

import re
import tomllib
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Dataset
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import BaseTransform, Compose

import relgraph
from relgraph import EDGE
from relgraph.io.shards import write_edges
from relgraph.io.store import add_shard, edges_path, list_shards

ROOT = Path(__file__).parents[2]


@pytest.fixture
def store(tmp_path, random_graph):
    graphs = [random_graph(boxes, max(boxes - 1, 0), image_id=str(boxes)) for boxes in range(7)]
    add_shard(tmp_path / "store", graphs, ["hash"] * len(graphs), {"size": 1})
    write_edges(edges_path(list_shards(tmp_path / "store")[0], "mine"), graphs)
    return tmp_path / "store"


def example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.S)[1]


def test_transforms_compose_and_leave_their_input_alone(random_graph):
    graph, transforms = random_graph(5, 3), [relgraph.LabelEdges(), relgraph.AddDirections()]
    assert all(isinstance(transform, BaseTransform) for transform in transforms)
    before = graph[EDGE].edge_index.clone()
    forward = transforms[0](graph)[EDGE].edge_index.size(1)
    assert Compose(transforms)(graph)[EDGE].edge_index.size(1) == 2 * forward + 5
    assert torch.equal(graph[EDGE].edge_index, before)


@pytest.mark.slow
@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_the_store_under_the_stock_loader_with_workers(store, start, workers):
    graphs = relgraph.RegionStore(store, transform=relgraph.AddDirections())
    assert isinstance(graphs, Dataset)
    alone = list(DataLoader(graphs, batch_size=3))  # so files are open before the workers start
    loader = DataLoader(graphs, batch_size=3, num_workers=workers, multiprocessing_context=start)
    for ours, wanted in zip(loader, alone, strict=True):
        assert ours.image_id == wanted.image_id
        for kind in ("box", EDGE):
            torch.testing.assert_close(ours[kind].to_dict(), wanted[kind].to_dict())
    assert sum(batch[EDGE].num_edges for batch in alone) == 2 * 15 + 21


@pytest.mark.parametrize("package", ["relgraph", "captioning"])
def test_the_wheel_is_marked_as_typed(package):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    data = project["tool"]["setuptools"]["package-data"]
    patterns = data.get("*", []) + data.get(package, [])
    shipped = {path.name for pattern in patterns for path in (ROOT / package).glob(pattern)}
    assert "py.typed" in shipped


def test_the_store_example(store, monkeypatch):
    monkeypatch.chdir(store.parent)
    names = {}
    exec(example("how-to/use-the-layers.md"), names)
    assert names["x"].shape == (21, 256)
    assert names["loss"] > 0
