"""Training and scoring on graph files, which hold guesses beside what people stated."""

import json

import pytest
from PIL import Image

from relgraph.io.fingerprint import fingerprint

NAMES = ["valve", "pump", "pipe", "tank"]


def write_graph(folder, name, stated=True, **keys):
    """The valve feeds the pump. A model guessed that the pump is on the valve, and on the pipe."""
    boxes = [{"label": n, "xyxy": [9 * i, 0, 9 * i + 8, 9]} for i, n in enumerate(NAMES)]
    relations = [{"subject": 0, "predicate": "feeds", "object": 1, "stated": stated}]
    guess = {"subject": 1, "predicate": "on", "score": 1.0, "stated": False}
    relations += [guess | {"object": 0}, guess | {"object": 2}]
    graph = {"version": 2, "image_id": name, "width": 40, "height": 30, "classes": NAMES}
    graph |= {"predicates": ["feeds", "on"], "boxes": boxes, "relations": relations}
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(graph | keys))
    return folder


@pytest.fixture
def train(cli, tmp_path):
    command = ["relgraph", "train", "--config", "motifs", "--relations", tmp_path / "graphs"]
    command += ["--out", tmp_path / "run", "--val_share", 0, "--xe.epochs", 1, "--model.width", 8]
    return lambda *flags, **status: cli(*command, *flags, **status).err


@pytest.mark.parametrize(("reviewed", "classes", "background"), [(True, 4, 9), (False, 2, 0)])
def test_a_guess_trains_neither_as_true_nor_as_false(
    cli, train, tmp_path, reviewed, classes, background
):
    write_graph(tmp_path / "graphs", "a.png", reviewed=reviewed)
    write_graph(tmp_path / "graphs", "untouched.png", stated=False, reviewed=False)
    assert "Left out 5 relations that are a model's guesses" in train()
    labels = json.loads((tmp_path / "run/labels.json").read_text())
    assert labels["predicates"] == ["feeds"] and len(labels["classes"]) == classes
    assert sum(n for *_, predicate, n in labels["counts"] if predicate == 1) == background

    flags = ["--relations", write_graph(tmp_path / "test", "b.png", reviewed=reviewed), "--json"]
    scores = json.loads(cli("relgraph", "eval", tmp_path / "run", *flags).out)
    assert (scores["triples"], scores["skipped"]) == (1, 0)


def test_guesses_alone_are_refused_with_the_remedy(cli, train, tmp_path, relation_run):
    graphs = write_graph(tmp_path / "graphs", "a.png", stated=False)
    assert "accept or correct them" in train(status=1) and not (tmp_path / "run").exists()
    printed = cli("relgraph", "eval", relation_run, "--relations", graphs, status=1)
    assert "accept or correct them" in printed.err


def test_another_photo_of_the_same_name_is_refused(cli, train, tmp_path, write_photos, tiny_models):
    day1, day2 = write_photos(tmp_path / "day1", 2), write_photos(tmp_path / "day2", 1)
    Image.open(day1 / "01.png").save(day2 / "00.png")
    write_graph(tmp_path / "graphs", "00.png", fingerprint=fingerprint(day1 / "00.png"))
    backbone = "--model.backbone", tiny_models / "siglip"
    assert "made for another photo" in train("--photos", day2, *backbone, status=1)
    assert not (tmp_path / "run").exists()
    train("--photos", day1, *backbone)
    score = ["eval", "starter", "--relations", tmp_path / "graphs", "--no-sgdet", "--photos", day2]
    graph = tmp_path / "graphs/00.png.json"
    graph.write_text(graph.read_text().replace("feeds", "holding"))
    assert "made for another photo" in cli("relgraph", *score, status=1).err
