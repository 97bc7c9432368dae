"""An export works with its originals gone, holds no path of theirs, and has a true card."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

import captioning
import relgraph
from captioning import Captioner
from captioning.training.export import inherited_terms
from relgraph import InputError
from relgraph.runs.settings import find_config

pytestmark = pytest.mark.slow

COLOURS = ("red", "green", "blue")
SMALL = {"model.width": 32, "model.feedforward": 32, "text.min_count": 1, "xe.batch_size": 4}


def card(folder):
    _, about, text = (folder / "README.md").read_text("utf-8").split("---\n", 2)
    return yaml.safe_load(about), text


def assert_holds_no_path(folder, *paths):
    for file in (file for file in folder.rglob("*") if file.is_file()):
        for path in (*paths, Path(relgraph.__file__).parent):
            assert str(path).encode() not in file.read_bytes(), file


@pytest.fixture(scope="module")
def shared(tmp_path_factory, tiny_models, write_photos):
    """Exports of runs on local pretrained models, and what those runs said. The rest is deleted."""
    root = tmp_path_factory.mktemp("sharing")
    own, photos = root / "private", write_photos(root / "photos", 12)
    models = shutil.copytree(tiny_models, own / "models")
    about = json.loads((models / "siglip/config.json").read_text())
    (models / "siglip/config.json").write_text(json.dumps(about | {"_name_or_path": str(own)}))
    (models / "siglip/trainer_state.json").write_text(json.dumps({"best": str(own)}))
    content = {
        "images": [{"id": n, "file_name": f"{n:02d}.png"} for n in range(12)],
        "categories": [{"id": 0, "name": "person"}, {"id": 1, "name": "horse"}],
        "rel_categories": [{"id": n, "name": name} for n, name in enumerate(COLOURS)],
        "annotations": [
            {"id": 2 * n + k, "image_id": n, "category_id": k, "bbox": [5 * k, 5 * k, 20, 20]}
            for n in range(12)
            for k in range(2)
        ],
        "rel_annotations": [
            {"image_id": n, "predicate_id": n % 3, "subject_id": 2 * n, "object_id": 2 * n + 1}
            for n in range(12)
        ],
    }
    (own / "relations.json").write_text(json.dumps(content))
    (own / "captions.csv").write_text(
        "image,caption\n" + "".join(f"{n:02d}.png,a {COLOURS[n % 3]} photo\n" for n in range(12))
    )
    backbone = str(models / "siglip")
    settings = {"photos": shutil.copytree(photos, own / "photos"), "model.backbone": backbone}
    settings |= {"model.width": 16, "xe.epochs": 3, "predict.threshold": 0}
    relgraph.train_relations(
        "motifs", own / "rel", relations=own / "relations.json", settings=settings
    )
    regions = {"detector": str(models / "detector"), "size": 32, "min_score": 0}
    settings = SMALL | {"regions": regions | {"backbone": backbone}, "graph.labeller": own / "rel"}
    data = {"captions": own / "captions.csv", "photos": own / "photos"}
    captioning.train_captioner("small", own / "run", **data, settings=settings | {"xe.lr": 0.005})
    (own / "run" / "notes.json").write_text("{}")
    said = results(own / "run", own / "rel", photos)
    captioning.export(own / "run", root / "made" / "captioner")
    relgraph.export(own / "rel", root / "made" / "relations")
    best = max(json.loads(line)["val"]["CIDEr"] for line in (own / "run/log.jsonl").open())
    shutil.copy(own / "captions.csv", root)
    shutil.rmtree(own)
    shutil.move(root / "made", root / "moved")
    return root, said, best


def results(captioner, relations, photos):
    files = sorted(photos.iterdir())[:3]
    graph = relgraph.graph_from_boxes(
        [[0, 0, 20, 20], [5, 5, 25, 25]],
        ["person", "horse"],
        (40, 30),
        model=relations,
        photo=files[0],
    )
    model = Captioner.load(captioner)
    return [model.candidates(file) for file in files], relgraph.triplets(graph, top=None)


def test_both_work_from_another_folder_and_hold_no_path(shared):
    root, said, _ = shared
    folder = root / "moved"
    assert results(folder / "captioner", folder / "relations", root / "photos") == said
    assert said[1] and len({found[0][0] for found in said[0]}) == 3
    assert_holds_no_path(folder, root)
    files = {path.name for path in (folder / "captioner").iterdir()}
    records = ["run", "vocabulary", "recipe", "revisions", "terms", "scores", "seen", "local"]
    rest = {"README.md", "config.yaml", "weights.safetensors", "labeller", "models"}
    assert files == {f"{name}.json" for name in records} | rest


def test_the_card_has_the_scores_and_claims_no_terms_that_it_lacks(shared):
    root, _, best = shared
    about, text = card(root / "moved/captioner")
    assert f"| CIDEr-D | {100 * best:.1f} |" in text and "On the 2 validation images" in text
    assert "too few" in text and "license" not in about and "non-commercial" not in text
    assert "| recall |" in card(root / "moved/relations")[1]


def test_a_hub_name_serves_wherever_a_run_does(cli, shared, publish, tmp_path, monkeypatch):
    root, said, _ = shared
    monkeypatch.chdir(tmp_path)
    for name in ("captioner", "relations"):
        publish(root / "moved" / name, f"lab/{name}")
    assert results("lab/captioner@main", "lab/relations", root / "photos") == said
    printed = cli("captioning", "caption", root / "photos/00.png", "--model", "lab/captioner")
    assert printed.out == f"00.png\t{said[0][0][0][0]}\n"
    data = ["--captions", root / "captions.csv", "--photos", root / "photos", "--store", "store"]
    printed = cli("captioning", "eval", "lab/captioner", *data)
    assert "4 test images" in printed.out and "leaving out 8 images that the model" in printed.err
    start = ["--config", "few", "--init", "lab/captioner", "--xe.epochs", 1]
    assert " before, " in cli("captioning", "train", *start, *data, "--out", "tuned").err
    cli("relgraph", "label", "store", "--model", "lab/relations")
    cli("captioning", "export", "tuned", "--out", "again")
    cli("relgraph", "export", "lab/relations", "--out", "relations")
    assert card(tmp_path / "relations") == card(root / "moved/relations")
    assert "before tuning" in card(tmp_path / "again")[1]
    assert (find_config("lab/captioner", "captioning").parent / "run.json").exists()
    shutil.rmtree(tmp_path / "hub")
    assert "red" in Captioner.load("again").caption(root / "photos/00.png")
    assert_holds_no_path(tmp_path / "again", tmp_path, root)
    refusal = cli("captioning", "eval", "lab/captioner", status=1).err
    assert "no such file or folder here" in refusal and "needs a connection" in refusal


@pytest.mark.usefixtures("starter_as_if_released")
def test_the_starters_terms_are_inherited(cli, tmp_path):
    cli("captioning", "export", "starter", "--out", tmp_path / "starter")
    about, text = card(tmp_path / "starter")
    assert about["license"] == "other" and "google/siglip-base-patch16-224" in text
    for part in ("starter captioner", "starter relation model", "starter object models"):
        assert text.count(part) == 1
    exported, starter = Captioner.from_run(tmp_path / "starter"), Captioner.load()
    assert exported.labeller.name == starter.labeller.name
    for file in (tmp_path / "starter").rglob("terms.json"):  # as in a run of an earlier release
        file.unlink()
    config = tmp_path / "starter/config.yaml"
    config.write_text(config.read_text().replace("init: null", "init: starter"))
    assert inherited_terms(exported) == inherited_terms(starter)
    assert_holds_no_path(tmp_path / "starter", tmp_path)


def test_a_refused_export_leaves_nothing_and_replaces_nothing(cli, shared, relation_run, tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    assert (
        "is not empty" in cli("relgraph", "export", relation_run, "--out", tmp_path, status=1).err
    )
    wrong = cli("captioning", "export", relation_run, "--out", tmp_path / "new", status=1)
    assert "use `relgraph export`" in wrong.err
    broken = shutil.copytree(shared[0] / "moved/captioner", tmp_path / "broken")
    shutil.rmtree(broken / "models/1")
    with pytest.raises(InputError, match="the model needs it"):
        captioning.export(broken, tmp_path / "new")
    assert {path.name for path in tmp_path.iterdir()} == {"mine.txt", "broken"}
