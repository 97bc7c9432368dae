import json
import shutil

import pytest
from PIL import Image

from relgraph import InputError, RegionStore, load_graph


@pytest.mark.slow
def test_motifs_learns_what_the_frequency_baseline_cannot(cli, relation_run, relation_file):
    result = json.loads(
        cli("relgraph", "eval", relation_run, "--relations", relation_file, "--json").out
    )
    scores = result["predicate_detection"]
    assert (result["triples"], result["skipped"]) == (12, 0)
    assert scores["motifs"]["recall"] > 0.95
    assert scores["frequency"]["mean_recall"] == 0.5
    assert "frequency" in cli("relgraph", "eval", relation_run, "--relations", relation_file).out


@pytest.mark.slow
def test_graph_does_the_good_photos_and_names_the_broken_one(
    cli, tmp_path, write_photos, detector_flags
):
    write_photos(tmp_path / "inner", 1)
    (tmp_path / "broken.jpg").write_text("no")
    out = tmp_path / "out"
    for _ in range(2):  # the second call must not take the first one's pictures for photos
        printed = cli(
            "relgraph", "graph", tmp_path, "--out", out, "--json", *detector_flags, status=1
        )
        [graph] = json.loads(printed.out)
    assert "broken.jpg: not a photo" in printed.err
    assert graph.keys() >= {"image_id", "width", "height", "boxes", "relations", "fingerprint"}
    assert [graph[key] for key in ("image_id", "width", "height")] == ["inner/00.png", 40, 30]
    assert list(graph["boxes"][0]) == ["label", "score", "stated", "xyxy"]
    assert json.loads((out / "inner/00.png.json").read_text()).items() >= graph.items()
    assert Image.open(out / "inner/00.png.png").width > 1000


@pytest.mark.slow
def test_relabelling_leaves_features_and_older_edges_alone(
    cli, tmp_path, write_photos, region_flags, relation_run
):
    store = tmp_path / "store"
    cli("relgraph", "extract", write_photos(tmp_path / "photos", 3), "--out", store, *region_flags)
    cli("relgraph", "label", store, "--model", relation_run)
    before = {path: path.read_bytes() for path in store.rglob("*.h5")}
    [first] = RegionStore(store).edge_sets
    cli("relgraph", "label", store)
    assert len(RegionStore(store).edge_sets) == 2
    assert RegionStore(store).predicates == ("leading", "riding")  # it opens as it did
    (store / "default-edges.txt").unlink()
    with pytest.raises(InputError, match=f"several sets of edges.*{first}"):
        RegionStore(store)
    assert all(path.read_bytes() == content for path, content in before.items())
    assert RegionStore(store, first)[0].names.predicates == ("leading", "riding")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("graph nothing.jpg", "nothing.jpg: no such file"),
        ("graph . --regions.sise 3", "did you mean --regions.size"),
        ("graph . --regions.size big", "regions.size"),
        ("graph . --names a.txt", "a.txt: No such file"),
        ("graph . --boxes . --names cup", "leave out --names"),
        ("graph . --regions.detector torchvision:yolo", "not one of torchvision:fasterrcnn"),
        ("graph . --regions.checkpoint a.pth", "belong to a Faster R-CNN"),
        ("graph . --boxes . --regions.max_boxes 3", "replaces the detector"),
        ("draw nothing.json", "nothing.json: no such file"),
        ("label .", "not a region store"),
        ("label . --model .", "not a run folder"),
        ("eval --relations nothing.json", "nothing.json: no such file"),
        ("train --config nothing --out run", "no shipped config ("),
        ("train --config motifs --out run", "give --relations"),
        ("train --config motifs --out run --xe.lr fast", "xe.lr"),
    ],
)
def test_mistakes_get_one_line(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    [line] = cli("relgraph", *arguments.split(), status=1).err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"version": 99}', "version 99"),
        ("run.json", '{"version": 1, "task": "captioning"}', "holds a captioning model"),
        ("weights.safetensors", "cut", "is damaged"),
        ("config.yaml", "model: {width: 8}", "does not fit"),
    ],
)
def test_unusable_runs(cli, tmp_path, relation_run, relation_file, name, content, message):
    run = shutil.copytree(relation_run, tmp_path / "run")
    (run / name).write_text(content)
    assert message in cli("relgraph", "eval", run, "--relations", relation_file, status=1).err


@pytest.mark.slow
def test_graph_writes_each_format(cli, tmp_path, write_photos, detector_flags):
    starts = {"svg": b"<?xml", "pdf": b"%PDF", "graphml": b"<?xml", "dot": b"digraph"}
    photos, out = write_photos(tmp_path / "photos", 1), tmp_path / "out"
    cli("relgraph", "graph", photos, "--out", out, "--top", 1, "--format", *starts, *detector_flags)
    assert {file.suffix[1:] for file in out.glob("[!.]*")} == set(starts)
    assert all((out / f"00.png.{k}").read_bytes().startswith(v) for k, v in starts.items())


@pytest.mark.slow
def test_a_stored_graph_its_file_and_its_folder_draw_alike(
    cli, tmp_path, write_photos, region_flags
):
    photos, store, out = write_photos(tmp_path / "photos", 2), tmp_path / "store", tmp_path / "out"
    cli("relgraph", "extract", photos, "--out", store, *region_flags)
    cli("relgraph", "label", store)
    draw = ["relgraph", "draw", "--top", 1]
    stored = cli(
        *draw, store, "--id", "01.png", "--photos", photos, "--out", out, "--format", "json", "png"
    )
    file = out / "01.png.json"
    assert load_graph(file)["box"].x.equal(RegionStore(store)[1]["box"].x)
    assert cli(*draw, file, "--photos", photos / "01.png", "--out", tmp_path).out == stored.out
    assert (tmp_path / "01.png.png").read_bytes() == (out / "01.png.png").read_bytes()
    assert cli(*draw, out, "--out", tmp_path).out == stored.out
    assert (tmp_path / "01.png.png").read_bytes() != (out / "01.png.png").read_bytes()
    assert "one is '00.png'" in cli(*draw, store, "--id", "9", status=1).err
    assert "being read" in cli(*draw, file, "--out", out, "--format", "json", status=1).err


def test_draw_shows_annotations(cli, tmp_path, relation_file, write_photos):
    draw = ["relgraph", "draw", "--out", tmp_path / "out", "--format", "json"]
    printed = cli(*draw[:2], relation_file, *draw[2:], "--limit", 2)
    assert printed.out.count("1.00  person -- ") == 2
    assert "first 2 of 120" in printed.err

    text = relation_file.read_text().replace('"image_id": 5,', '"image_id": "../5",')
    content = json.loads(text)
    content["images"][5] = {"id": "../5", "file_name": "val/01.png"}
    (tmp_path / "mine.json").write_text(json.dumps(content))
    photos = write_photos(tmp_path / "photos", 2)
    cli(*draw[:2], tmp_path / "mine.json", *draw[2:], "--photos", photos)
    assert load_graph(tmp_path / "out/0.json")["image"].wh.tolist() == [[40, 30]]  # 0 is 00.png
    [file] = (tmp_path / "out").glob("_5-*.json")
    assert load_graph(file)["image"].wh.tolist() == [[41, 30]]
