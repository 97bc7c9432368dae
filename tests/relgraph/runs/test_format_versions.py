"""Files that each format version wrote, made by ``tools/make_format_fixtures.py``."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from relgraph import EDGE, InputError, RegionStore, load_graph, save_graph
from relgraph.io import arrays, graph_records
from relgraph.io.shards import EdgeColumns
from relgraph.io.store import score_images
from relgraph.runs import folder as run

FIXTURES = sorted((Path(__file__).parents[2] / "fixtures" / "formats").iterdir())
GRAPH_FILES = Path(__file__).parents[2] / "fixtures" / "graph-files"
WITH_FOOTER = Path(__file__).parents[2] / "fixtures" / "store-with-footer"


@pytest.fixture(params=FIXTURES, ids=lambda path: path.name)
def folder(request, tmp_path):
    folder = shutil.copytree(request.param, tmp_path.resolve() / "copy")
    config = folder / "motifs" / "config.yaml"
    config.write_text(config.read_text().replace("FOLDER", str(folder)))
    return folder


@pytest.fixture
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def test_the_current_versions_have_a_fixture():
    newest = FIXTURES[-1]
    assert json.loads((newest / "captioner/run.json").read_text())["version"] == run.VERSION
    assert json.loads((newest / "graph.json").read_text())["version"] == graph_records.VERSION
    with h5py.File(next(newest.glob("store/*.h5"))) as file:
        assert file.attrs["version"] == arrays.VERSION


def test_a_store_opens_whole(folder, expected):
    assert_store(RegionStore(folder / "store"), expected["store"])


def test_a_store_with_footers_opens_whole_and_is_scored_without_hdf5(monkeypatch):
    """It holds the graphs of ``run-3-graph-2``, with ``image_features`` too."""
    expected = json.loads((FIXTURES[0].with_name("run-3-graph-2") / "expected.json").read_text())
    assert_store(store := RegionStore(WITH_FOOTER), expected["store"])
    features = torch.cat([graph["image"].x for graph in store])
    scores = [float(graph[EDGE].score.sum()) for graph in store]

    def of_rows(part):
        assert part.regions.image_features().tolist() == features.tolist()
        edges = EdgeColumns.read(part.regions, part.edges)
        return np.bincount(edges.image, edges.score)

    monkeypatch.delattr(h5py, "File")
    assert score_images(RegionStore(WITH_FOOTER), of_rows).tolist() == scores


def assert_store(store, expected):
    assert store.ids == list(expected)
    for graph, tensors in zip(store, expected.values(), strict=True):
        parts = {str(kind): part for kind, part in graph.to_dict().items()}
        for name, values in tensors.items():
            kind, key = name.rsplit(".", 1)
            found = parts[kind][key]
            torch.testing.assert_close(
                found, torch.tensor(values, dtype=found.dtype).view_as(found)
            )


def test_a_graph_file_opens_whole(folder):
    graph, stored = load_graph(folder / "graph.json"), RegionStore(folder / "store")[1]
    torch.testing.assert_close(graph["box"].xyxy, stored["box"].xyxy, atol=0.01, rtol=0)
    assert graph[EDGE].edge_index.equal(stored[EDGE].edge_index)
    written = json.loads((folder / "graph.json").read_text())
    assert_whole(graph, written)


def assert_whole(graph, written):
    """Every row and name is there. In version 1, a row is stated if it scores 1."""
    found = graph_records.graph_to_dict(graph)
    assert all(found[key] == written[key] for key in ("image_id", "width", "height"))
    for key in ("boxes", "relations"):
        rows = [{"stated": row["score"] == 1} | row for row in written[key]]
        assert found[key] == sorted(rows, key=lambda row: -row["score"] * (key == "relations"))
    for kind in ("classes", "predicates", "attributes"):
        listed = tuple(written.get(kind, ()))
        assert getattr(graph.names, kind)[: len(listed)] == listed
    assert json.loads(graph.recipe) == written.get("recipe", {})


@pytest.mark.parametrize(
    ("name", "boxes", "relations"),
    [
        ("b50c070-graph", 0, 0),
        ("b50c070-saved", 3, 1),
        ("7b5a8c6-graph", 0, 0),
        ("7b5a8c6-studio", 1, 1),
    ],
)
def test_graph_files_of_released_commits_open_whole(tmp_path, name, boxes, relations):
    """Each was written by that commit's ``relgraph graph``, ``save_graph`` or studio."""
    file = GRAPH_FILES / f"{name}.json"
    save_graph(load_graph(file), tmp_path / "again.json")
    for graph in map(load_graph, (file, tmp_path / "again.json")):
        assert_whole(graph, json.loads(file.read_text()))
        assert (graph["box"].stated.sum(), graph[EDGE].stated.sum()) == (boxes, relations)
        assert not graph.fingerprint and not graph.reviewed and graph.terms


def test_a_file_of_version_2_still_knows_its_photo_and_notices_edits(tmp_path):
    file = FIXTURES[0].with_name("run-3-graph-2") / "graph.json"
    photo = Image.linear_gradient("L")
    assert load_graph(file, photo=photo)[EDGE].stated.tolist() == [False]
    with pytest.raises(InputError, match="rotated"):
        load_graph(file, photo=photo.rotate(180))
    content = json.loads(file.read_text())
    content["relations"][0]["predicate"] = "peering at"
    (tmp_path / "a.json").write_text(json.dumps(content))
    assert load_graph(tmp_path / "a.json")[EDGE].stated.tolist() == [True]


def test_a_new_name_in_a_file_of_version_1_is_noticed(tmp_path):
    content = json.loads((GRAPH_FILES / "7b5a8c6-graph.json").read_text())
    content["relations"][2]["predicate"] = "peering through"
    (tmp_path / "a.json").write_text(json.dumps(content))
    rows = graph_records.graph_to_dict(load_graph(tmp_path / "a.json"))["relations"]
    assert [row["predicate"] for row in rows if row["stated"]] == ["peering through"]


@pytest.mark.slow
def test_runs_give_the_results_that_they_gave(cli, folder, expected):
    flags = ["--store", folder / "store", "--model", folder / "captioner", "--json"]
    assert json.loads(cli("captioning", "caption", *flags).out) == expected["captions"]
    flags = [folder / "motifs", "--relations", folder / "relations.json", "--json"]
    scores = json.loads(cli("relgraph", "eval", *flags).out)["predicate_detection"]
    for method, values in expected["motifs_scores"]["predicate_detection"].items():
        assert {key: scores[method][key] for key in values} == pytest.approx(values)


@pytest.mark.slow
@pytest.mark.parametrize(("program", "name"), [("captioning", "captioner"), ("relgraph", "motifs")])
def test_a_stopped_run_resumes_to_the_losses_of_an_unbroken_one(
    cli, folder, expected, program, name
):
    flags = ["--config", folder / name, "--out", folder / name, "--runtime.precision=fp32"]
    assert "has finished 3 of 5 epochs" in cli(program, "train", *flags).err
    log = (folder / name / "log.jsonl").read_text().splitlines()
    for line, losses in zip(log, expected[f"{name}_losses"], strict=True):
        found = json.loads(line)["loss"]
        assert {key: found[key] for key in losses} == pytest.approx(losses, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("program", "name"), [("captioning", "captioner"), ("relgraph", "motifs")])
def test_a_stopped_run_ends_as_planned_and_then_takes_added_epochs(
    cli, folder, expected, program, name
):
    flags = ["--config", folder / name, "--out", folder / name, "--runtime.precision=fp32"]
    cli(program, "train", *flags, "--xe.epochs=6")
    log = list(map(json.loads, (folder / name / "log.jsonl").read_text().splitlines()))
    assert [entry["epoch"] for entry in log] == [1, 2, 3, 4, 5, 6] and log[-1]["val"]["loss"] > 0
    fifth = expected[f"{name}_losses"][-1]
    assert {key: log[4]["loss"][key] for key in fifth} == pytest.approx(fifth, rel=0.01)


@pytest.mark.parametrize("folder", FIXTURES[-1:], indirect=True)
@pytest.mark.parametrize(
    "pattern", ["captioner/run.json", "graph.json", "store/*.h5", "*/*/*/*.h5"]
)
def test_a_newer_version_is_refused_and_left_alone(cli, folder, pattern):
    [file] = folder.glob(pattern)
    if file.suffix == ".h5":
        with h5py.File(file, "a") as shard:
            shard.attrs["version"] = 99
    else:
        file.write_text('{"version": 99, "boxes": [], "laid out": "anew"}')
    before, source = file.read_bytes(), folder / file.relative_to(folder).parts[0]
    command = ["relgraph", "draw", source, "--out", folder / "out"]
    if source.name == "captioner":
        command = ["captioning", "train", "--config", "synthetic", "--out", source]
    message = cli(*command, status=1).err
    assert all(part in message for part in (file.name, "version 99", "upgrade"))
    assert file.read_bytes() == before
