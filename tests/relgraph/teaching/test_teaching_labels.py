import json
import shutil

import pytest
import torch
from PIL import Image

import relgraph
from relgraph import InputError
from relgraph.io.fingerprint import fingerprint
from relgraph.teaching import labels as reading
from relgraph.teaching.labels import read_labels


@pytest.fixture
def graphs(write_parts, tmp_path):
    return write_parts(tmp_path / "photos", range(4))


@pytest.fixture
def read(tmp_path):
    def read_graphs(graphs):
        (tmp_path / "graphs").mkdir(exist_ok=True)
        for graph in graphs:
            (tmp_path / "graphs" / f"{graph['image_id']}.json").write_text(json.dumps(graph))
        return read_labels([tmp_path / "graphs"], [tmp_path / "photos"])

    return read_graphs


def by_id(labels):
    return {photo.image_id: photo for photo in labels.photos}


def as_coco(graphs, relations=True):
    content = {"images": [], "annotations": []}
    content["categories"] = [{"id": 1, "name": "O-Ring"}, {"id": 2, "name": "dax"}]
    links = []
    for number, graph in enumerate(graphs):
        size = {"width": 512, "height": 512}
        content["images"].append({"id": number, "file_name": graph["image_id"], **size})
        for place, box in enumerate(graph["boxes"]):
            x1, y1, x2, y2 = box["xyxy"]
            row = {"id": 4 * number + place, "image_id": number, "category_id": 1 + place % 2}
            content["annotations"].append(row | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
        ends = {"subject_id": 4 * number, "object_id": 4 * number + 1}
        links.append({"image_id": number, "predicate_id": 1, **ends})
    more = {"rel_categories": [{"id": 1, "name": "crowns"}], "rel_annotations": links}
    return json.dumps(content | more if relations else content)


def test_graph_files_a_relation_file_and_boxes_alone_give_the_same_boxes(graphs, read, tmp_path):
    (tmp_path / "related.json").write_text(as_coco(graphs))
    (tmp_path / "boxes.json").write_text(as_coco(graphs, relations=False))
    related, alone = (
        read_labels([tmp_path / name], [tmp_path / "photos"])
        for name in ("related.json", "boxes.json")
    )
    own = read(graphs)
    assert own.names == alone.names == ["dax", "O-Ring"]
    assert (own.predicates, related.predicates, alone.predicates) == (["crowns"], ["crowns"], [])
    assert (own.relates, related.relates, alone.relates) == (True, True, False)
    for a, b, c in zip(own.photos, related.photos, alone.photos, strict=True):
        assert torch.equal(a.shares, b.shares)
        assert torch.equal(a.shares, c.shares)
        assert a.label.tolist() == b.label.tolist() == c.label.tolist() == [1, 0, 1, 0]
        assert a.triplets.tolist() == b.triplets.tolist() == [[0, 0, 1]]


def test_names_that_differ_in_case_or_spaces_are_one(graphs, read):
    graphs[0]["boxes"][0]["label"], graphs[0]["relations"][0]["predicate"] = " o-ring ", "Crowns"
    labels = read(graphs)
    assert (labels.names, labels.predicates) == (["dax", "O-Ring"], ["crowns"])


def test_a_partly_reviewed_graph_gives_only_what_is_stated(graphs, read):
    for box in graphs[0]["boxes"][1:]:
        box["score"] = 0.5
    graphs[0]["relations"].append({"subject": 1, "predicate": "on", "object": 0, "score": 0.9})
    graphs[1]["reviewed"] = False
    for row in graphs[2]["boxes"] + graphs[2]["relations"]:
        row["score"] = 0.9
    graphs.append(
        graphs[2] | {"image_id": "04.png", "boxes": [], "relations": [], "reviewed": True}
    )
    with pytest.raises(
        InputError, match="needs 2 photos in which everything is marked, and there is 1"
    ):
        read(graphs)
    del graphs[1]["reviewed"]
    photos = by_id(labels := read(graphs))
    assert labels.predicates == ["crowns"]
    assert {key: photo.complete for key, photo in photos.items()} == {
        "00.png": False,
        "01.png": True,
        "03.png": True,
    }
    assert len(photos["00.png"].label) == 2  # a stated box, and the end of a stated relation
    assert photos["00.png"].guessed_pairs.tolist() == [[1, 0]]


def test_only_a_reviewed_graph_says_that_a_photo_is_empty(graphs, read, tmp_path):
    content = json.loads(as_coco(graphs, relations=False))
    content["annotations"] = content["annotations"][4:]
    (tmp_path / "boxes.json").write_text(json.dumps(content))
    assert "00.png" not in by_id(read_labels([tmp_path / "boxes.json"], [tmp_path / "photos"]))

    (folder := tmp_path / "labels").mkdir()
    (folder / "classes.txt").write_text("dax\n")
    for name in ("01", "02"):
        (folder / f"{name}.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    assert by_id(read_labels([folder], [tmp_path / "photos"])).keys() == {"01.png", "02.png"}

    graphs[0] |= {"boxes": [], "relations": [], "reviewed": True}
    assert by_id(read(graphs))["00.png"].complete
    files = sorted((tmp_path / "graphs").iterdir())
    assert by_id(read_labels(files, [tmp_path / "photos"]))["00.png"].complete


def test_a_crowd_leaves_a_photo_partly_marked(graphs, tmp_path):
    content = json.loads(as_coco(graphs, relations=False))
    content["annotations"][0]["iscrowd"] = 1
    (tmp_path / "boxes.json").write_text(json.dumps(content))
    photos = by_id(read_labels([tmp_path / "boxes.json"], [tmp_path / "photos"]))
    assert [key for key, photo in photos.items() if not photo.complete] == ["00.png"]


def test_a_test_split_is_not_learnt_from(graphs, tmp_path):
    (folder := tmp_path / "set").mkdir()
    for split, part in ("train", graphs[:2]), ("val", graphs[2:3]), ("test", graphs[3:]):
        (folder / f"{split}.json").write_text(as_coco(part))
    assert by_id(read_labels([folder], [tmp_path / "photos"])).keys() == {
        "00.png",
        "01.png",
        "02.png",
    }


def test_a_copy_of_a_photo_counts_once(graphs, read, tmp_path):
    shutil.copy(tmp_path / "photos" / "00.png", tmp_path / "photos" / "copy.png")
    Image.open(tmp_path / "photos" / "01.png").save(tmp_path / "photos" / "saved.jpg", quality=90)
    copies = [graphs[0] | {"image_id": "copy.png"}, graphs[1] | {"image_id": "saved.jpg"}]
    assert len(read(graphs + copies).photos) == 4


def test_a_cut_file_and_a_pair_with_two_predicates_are_named(graphs, read, tmp_path, caplog):
    graphs[0]["relations"].append({"subject": 0, "predicate": "above", "object": 1})
    read(graphs)
    (tmp_path / "graphs" / "03.png.json").write_text('{"image_id": "03.png", "wid')
    read(graphs[:3])
    assert "03.png.json: left out, since it is no graph file" in caplog.text
    assert "boxes have another too: 1" in caplog.text


def test_another_photos_graph_is_refused(graphs, read, tmp_path):
    graphs[0]["fingerprint"] = fingerprint(tmp_path / "photos" / "01.png")
    with pytest.raises(InputError, match=r"00\.png\.json: does not fit its photo"):
        read(graphs)


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_PHOTOS", "4 photos"), ("MAX_WORDS", "2 names")]
)
def test_limits(graphs, read, monkeypatch, limit, message):
    monkeypatch.setattr(reading, limit, 1)
    with pytest.raises(InputError, match=f"{message}, and the limit is 1"):
        read(graphs)


def test_everyday_names_in_single_photos_make_a_subject_open_ended(graphs, read):
    assert not read(graphs).is_open_ended
    graphs[0]["boxes"][2]["label"], graphs[1]["boxes"][2]["label"] = "dog", "tree"
    assert read(graphs).is_open_ended


@pytest.mark.parametrize("source", ["graphs", "graphs/00.png.json", "vrd"])
def test_boxes_come_from_graph_and_relation_files(graphs, read, tmp_path, cli, table_run, source):
    graphs[0]["boxes"][3]["score"] = 0.25
    read(graphs)
    (vrd := tmp_path / "vrd").mkdir()
    ends = [
        {"category": n % 2, "bbox": [y1, y2, x1, x2]}
        for n, (x1, y1, x2, y2) in enumerate(box["xyxy"] for box in graphs[0]["boxes"])
    ]
    rows = [{"predicate": 0, "subject": ends[n], "object": ends[n + 1]} for n in (0, 2)]
    files = {
        "annotations_train": {"00.png": rows},
        "objects": ["O-Ring", "dax"],
        "predicates": ["on"],
    }
    for name, content in files.items():
        (vrd / f"{name}.json").write_text(json.dumps(content))
    flags = ["--boxes", tmp_path / source, "--model", table_run, "--format", "json"]
    flags += ["--regions.attributes", "false", "--out", tmp_path / "out"]
    cli("relgraph", "graph", tmp_path / "photos" / "00.png", *flags)
    graph = relgraph.load_graph(tmp_path / "out" / "00.png.json")
    expected = torch.tensor([box["xyxy"] for box in graphs[0]["boxes"]]).float()
    assert torch.allclose(graph["box"].xyxy, expected, atol=1)
    assert graph["box"].stated.tolist() == [True, True, True, source == "vrd"]
