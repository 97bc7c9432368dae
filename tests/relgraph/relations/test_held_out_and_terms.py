"""A relation model is not scored on its training images, and inherits its graphs' terms."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

import relgraph
from relgraph import EDGE, InputError
from relgraph.io.fingerprint import fingerprint
from relgraph.io.graph_files import file_terms
from relgraph.io.relations import find_test_split
from relgraph.relations.model import STARTER
from relgraph.runs.terms import run_terms

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[2] / "fixtures"
SMALL = {"model.width": 8, "xe.epochs": 1}


@pytest.fixture
def few(relation_file, tmp_path):
    """The first twenty images of ``relation_file``."""
    content = json.loads(relation_file.read_text())
    content["images"] = content["images"][:20]
    for rows in ("annotations", "rel_annotations"):
        content[rows] = [row for row in content[rows] if row["image_id"] < 20]
    (tmp_path / "few.json").write_text(json.dumps(content))
    return tmp_path / "few.json"


def test_a_run_and_its_export_leave_out_their_training_images(
    relation_run, relation_file, few, tmp_path, caplog
):
    relgraph.export(relation_run, export := tmp_path / "export")
    for model in (relation_run, export):
        caplog.clear()
        assert relgraph.evaluate(relation_file, model=model)["images"] == 12
        assert "leaving out 108 images that the model was trained on" in caplog.text
    content = json.loads(few.read_text())
    for box in content["annotations"]:  # other images under the same ids
        box["bbox"][0] += 1
    (other := tmp_path / "other.json").write_text(json.dumps(content))
    assert relgraph.evaluate(other, model=export)["images"] == 20
    (export / "seen.json").unlink()
    assert relgraph.evaluate(few, model=export)["images"] == 20
    assert "has no record of its training images" in caplog.text


def test_a_file_of_nothing_but_training_images_is_refused(few, tmp_path):
    settings = SMALL | {"val_share": 0}
    relgraph.train_relations("motifs", tmp_path / "run", relations=few, settings=settings)
    with pytest.raises(InputError, match="was trained on all of its images"):
        relgraph.evaluate(few, model=tmp_path / "run")


def test_a_photo_is_known_under_another_id(few, tiny_models, write_photos, tmp_path, caplog):
    photos = write_photos(tmp_path / "photos", 10)
    for number in range(10):
        (photos / f"{number:02d}.png").rename(photos / f"{number}.png")
        shutil.copy(photos / f"{number}.png", photos / f"{number + 10}.png")
    settings = SMALL | {"photos": photos, "model.backbone": tiny_models / "siglip"}
    relgraph.train_relations("motifs", tmp_path / "run", relations=few, settings=settings)
    copies = int(caplog.text.split("leaving out ")[1].split()[0])
    scores = relgraph.evaluate(few, model=tmp_path / "run", photos=photos, sgdet=False)
    assert 0 < copies <= 2 and scores["images"] == 2 + copies


def coco_style(path, photos, first_id):
    """A person rides a horse in each of these COCO photos."""
    images = [{"id": first_id + n, "file_name": f"COCO_val2014_{n:012d}.jpg"} for n in photos]
    boxes = [
        {"id": 2 * i["id"] + n, "image_id": i["id"], "category_id": n, "bbox": [0, 9 * n, 20, 20]}
        for i in images
        for n in (0, 1)
    ]
    relations = [
        {"image_id": n, "subject_id": 2 * n, "object_id": 2 * n + 1, "predicate_id": 0}
        for n in (image["id"] for image in images)
    ]
    content = {"images": images, "annotations": boxes, "rel_annotations": relations}
    content["categories"] = [{"id": 0, "name": "man"}, {"id": 1, "name": "horse"}]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content | {"rel_categories": [{"id": 0, "name": "riding"}]}))
    return path


def test_a_test_photo_in_another_training_set_is_not_trained_on(tmp_path, caplog):
    coco_style(tmp_path / "a/train.json", range(1, 11), 0)
    test = coco_style(tmp_path / "a/test.json", range(11, 16), 0)
    other = coco_style(tmp_path / "other.json", range(13, 20), 100)

    def train(name, *relations):
        settings = SMALL | {"val_share": 0}
        relgraph.train_relations("motifs", tmp_path / name, relations=relations, settings=settings)
        return tmp_path / name

    assert relgraph.evaluate(test, model=train("run", test.parent, other))["images"] == 5
    assert "leaving out 3 training images" in caplog.text
    with pytest.raises(InputError, match="was trained on all of its images"):
        relgraph.evaluate(test, model=train("asked for", test.parent, test))
    test.write_text('{"withheld": true}')
    assert (train("unreadable", test.parent) / "run.json").exists()


def test_only_data_that_marks_a_test_split_has_one(relation_file, graphs, tmp_path):
    assert find_test_split(relation_file) is find_test_split(graphs) is None
    psg = tmp_path / "psg.json"
    for ids, expected in (([], None), (["1"], psg)):
        psg.write_text(json.dumps({"thing_classes": [], "test_image_ids": ids}))
        assert find_test_split(psg) == expected
    genome = Path(__file__).parents[2] / "fixtures/cases/h5-split-rel/data"
    assert find_test_split(genome) == genome / "VG-SGG.h5"


@pytest.fixture(scope="module")
def accepted(tmp_path_factory):
    """Graph files of the starter model, in which a person has accepted every guess."""
    folder = tmp_path_factory.mktemp("accepted")
    for number in range(12):
        boxes = [[10 + number, 0, 30, 40], [0, 25, 40, 65]]
        graph = relgraph.graph_from_boxes(boxes, ["man", "horse"], (80, 80))
        graph.image_id, graph.reviewed = f"{number}.jpg", True
        graph[EDGE].stated[:] = True
        relgraph.save_graph(graph, folder / f"{number}.json")
    return folder


@pytest.fixture
def graphs(accepted, tmp_path):
    return shutil.copytree(accepted, tmp_path / "graphs")


def test_graphs_of_guesses_are_refused_as_such_and_not_as_training_images(graphs, tmp_path):
    for number, file in enumerate(graphs.iterdir()):
        look = fingerprint(Image.new("L", (80, 80), 20 * number))
        file.write_text(json.dumps(json.loads(file.read_text()) | {"fingerprint": look}))
    relgraph.train_relations("motifs", run := tmp_path / "run", relations=graphs, settings=SMALL)
    for file in graphs.iterdir():
        file.write_text(file.read_text().replace('"stated": true', '"stated": false'))
    with pytest.raises(InputError, match="a model's guesses"):
        relgraph.evaluate(graphs, model=run)


def test_an_earlier_releases_run_says_that_it_goes_on_with_guesses(
    graphs, tmp_path, monkeypatch, caplog
):
    for file in graphs.iterdir():
        file.write_text(file.read_text().replace('"stated": true', '"stated": false'))
    with monkeypatch.context() as patch:
        patch.setattr("relgraph.relations.train.began_without_rules", lambda data: True)
        relgraph.train_relations("motifs", tmp_path / "run", relations=graphs, settings=SMALL)
    caplog.clear()
    relgraph.train_relations("motifs", tmp_path / "run", relations=graphs, settings=SMALL)
    assert "guesses go on counting as true" in caplog.text


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.usefixtures("starter_as_if_released")
def test_a_model_of_the_starters_graphs_has_its_terms_and_a_true_card(graphs, tmp_path, older):
    relgraph.train_relations("motifs", run := tmp_path / "run", relations=graphs, settings=SMALL)
    if older:
        (run / "terms.json").unlink()
        (run / "seen.json").unlink()
    else:
        shutil.rmtree(graphs)
    relgraph.export(run, tmp_path / "export")
    card = (tmp_path / "export/README.md").read_text()
    assert "license_name: non-commercial" in card and run_terms(STARTER)[0] in card
    count = "number was not recorded" if older else "On the 2 validation images"
    assert count in card and "too few for a reliable score" in card
    made = relgraph.graph_from_boxes([[0, 0, 9, 9]], ["man"], (9, 9), model=tmp_path / "export")
    assert made.terms.splitlines() == run_terms(STARTER)


def test_a_version_1_file_is_known_by_its_predicates_and_its_recipe(tmp_path):
    record = {"version": 1, "image_id": "a", "width": 9, "height": 9, "boxes": [], "relations": []}
    (file := tmp_path / "a.json").write_text(json.dumps(record | {"predicates": ["on"]}))
    assert file_terms(file) == []
    file.write_text(json.dumps(record | {"terms": ["cat", "sofa"]}))  # then a key of the user's
    assert file_terms(file) == []
    record["predicates"] = json.loads((FIXTURES / "predicates-of-7b5a8c6.json").read_text())
    file.write_text(json.dumps(record | {"recipe": {"detector": "google/owlvit-base-patch32"}}))
    relations, objects = file_terms(file)
    assert "starter relation model" in relations and "starter object models" in objects
