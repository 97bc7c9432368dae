"""What the relation model ``coco80``, which no longer ships, left behind.

Release 7b5a8c6 wrote the store, from the demo photo and its mirror image. It is never made again.
"""

import json
import shutil
from pathlib import Path

import pytest
from torch_geometric.data import Batch

import captioning
import relgraph
from captioning.caption_job import DEMO_PHOTO
from relgraph import RegionStore
from relgraph.graph import box_names
from relgraph.io.store import add_shard
from relgraph.recipe import Recipe
from relgraph.regions.config import RegionConfig
from relgraph.regions.naming import namer_digest
from relgraph.relations.labellers import load_labeller

FIXTURE = Path(__file__).parents[2] / "fixtures" / "labelled-by-coco80"
OLD_EDGES = "motifs-97aa157ba26d"


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(FIXTURE / "store", tmp_path / "store")


def assert_as_released(graphs):
    expected = json.loads((FIXTURE / "expected.json").read_text())
    assert graphs.ids == list(expected)
    for graph, written in zip(graphs, expected.values(), strict=True):
        found = relgraph.triplets(graph, top=None)
        assert box_names(graph) == written["labels"]
        assert [[t.boxes[0], t.predicate, t.boxes[1], t.score] for t in found] == [
            [*triple, pytest.approx(score)] for *triple, score in written["relations"]
        ]
        assert "coco80, which makes its edges, is for non-commercial research" in graph.terms


def test_its_store_opens_whole_and_goes_on_doing_so_beside_other_edges(store, caplog):
    assert_as_released(RegionStore(store))
    relgraph.label(store, model="spatial")
    assert_as_released(RegionStore(store))
    assert "no longer ships" not in caplog.text


def test_with_more_photos_its_store_is_labelled_anew_and_keeps_the_old_edges(store, caplog):
    graph = (stored := RegionStore(store, edges=None))[0]
    graph.image_id = "c.jpg"
    add_shard(store, [graph], [""], stored.recipe)
    with pytest.raises(relgraph.InputError, match="run `relgraph label`"):
        RegionStore(store)
    relgraph.label(store, predicates=["riding"])
    assert "no longer ships" not in caplog.text
    labelled, opened = relgraph.label(store), RegionStore(store)
    assert caplog.text.count("coco80, no longer ships, so all of its images are labelled anew") == 1
    assert f"edges are kept in edges/{OLD_EDGES}" in caplog.text
    assert opened.ids == ["a.jpg", "b.jpg", "c.jpg"]
    assert opened.predicates == labelled.predicates == load_labeller().predicates
    assert all(graph.num_edges for graph in opened)

    relgraph.label(store)
    assert caplog.text.count("no longer ships") == 1
    max(store.glob("regions-*.h5")).unlink()
    assert_as_released(RegionStore(store, OLD_EDGES))


@pytest.mark.hub
@pytest.mark.slow
def test_a_store_of_the_released_starters_takes_more_photos(store, hub, caplog):
    (store / "edges" / OLD_EDGES).rename(store / "edges" / "motifs-836a9927f582")
    assert_as_released(RegionStore(store))
    relgraph.extract(DEMO_PHOTO, store)
    relgraph.label(store)
    opened, expected = RegionStore(store), json.loads((FIXTURE / "expected.json").read_text())
    assert [box_names(opened[key]) for key in expected] == [e["labels"] for e in expected.values()]
    assert "the starter" in caplog.text and "no longer ships" in caplog.text
    assert Batch.from_data_list(list(opened)).num_graphs == 3


@pytest.mark.hub
@pytest.mark.slow
def test_a_store_of_an_earlier_namer_takes_more_photos(tmp_path, hub, random_graph, caplog):
    old = random_graph(3, cells=9, channels=768)
    add_shard(tmp_path, [old], [""], RegionConfig().recipe().settings)
    relgraph.extract(DEMO_PHOTO, tmp_path)
    assert "named by an earlier namer" in caplog.text
    opened = RegionStore(tmp_path, edges=None)
    assert box_names(opened[old.image_id]) == box_names(old)
    namers = {graph.image_id: Recipe(graph.recipe).namer for graph in opened}
    assert namers == {old.image_id: None, DEMO_PHOTO.name: namer_digest()}


def test_its_name_is_now_that_of_a_missing_run(cli, store):
    assert "coco80: not a run" in cli("relgraph", "label", store, "--model=coco80", status=1).err


@pytest.mark.slow
def test_a_captioner_that_names_it_goes_by_its_own_copy(store, table_run, tmp_path):
    """The release wrote the name into the run's config, and a copy into ``labeller/``."""
    (captions := tmp_path / "a.csv").write_text("image,caption\na.jpg,a man\nb.jpg,a man\n")
    settings = {"model.width": 16, "xe.epochs": 1, "text.min_count": 1, "graph.labeller": table_run}
    run, exported = tmp_path / "run", tmp_path / "export"
    captioning.train_captioner("small", run, captions=captions, store=store, settings=settings)
    config = (run / "config.yaml").read_text()
    assert str(table_run) in config
    (run / "config.yaml").write_text(config.replace(str(table_run), "coco80"))

    captioning.train_captioner(run, run)
    captioning.export(run, exported)
    graph = relgraph.label(store, model=run / "labeller")[0]
    said = [captioning.Captioner.load(model).caption(graph) for model in (run, exported)]
    assert said[0] == said[1]
