"""``RelationDataset``. Each format's, and Entities' phrases, are in ``tests/relgraph/io/``."""

import json
import pickle

import pytest
import torch
from torch_geometric.loader import DataLoader

import relgraph
from relgraph import EDGE, InputError, RelationDataset
from relgraph.graph import attribute_words, box_names
from relgraph.io.photos import open_photo
from relgraph.relations.data import BoxFeatures


def gqa_image(first, predicate, second, attributes=()):
    one = {"name": first, "x": 0, "y": 0, "w": 40, "h": 30, "attributes": [*attributes]}
    one["relations"] = [{"name": predicate, "object": "2"}] if predicate else []
    other = {"name": second, "x": 30, "y": 20, "w": 50, "h": 40}
    return {"width": 80, "height": 60, "objects": {"1": one, "2": other}}


@pytest.fixture
def gqa(tmp_path):
    train = {
        "00": {"width": 80, "height": 60, "objects": {}},
        "01": gqa_image("man", "riding", "horse", ["tall", "old"]),
        "02": gqa_image("man", None, "tree"),
        "03": gqa_image("horse", "near", "tree", ["brown"]),
    }
    val = {"04": gqa_image("ant", "on", "tree", ["red", "old"])}
    (tmp_path / "gqa").mkdir()
    for split, images in (("train", train), ("val", val)):
        (tmp_path / "gqa" / f"{split}_sceneGraphs.json").write_text(json.dumps(images))
    return tmp_path / "gqa"


def said(batch):
    names, edges = batch.names[0], batch[EDGE]
    rows = zip(*batch["box"].label[edges.edge_index], edges.predicate, strict=True)
    return [f"{names.classes[s]} {names.predicates[p]} {names.classes[o]}" for s, o, p in rows]


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_graphs_without_boxes_or_relations_batch_with_the_others(gqa, workers):
    dataset = pickle.loads(pickle.dumps(RelationDataset(gqa)))
    [batch] = DataLoader(dataset, batch_size=5, num_workers=workers)
    assert said(batch) == ["man riding horse", "horse near tree", "ant on tree"]
    assert batch["box"].batch[batch[EDGE].edge_index].tolist() == [[1, 3, 4]] * 2
    assert attribute_words(batch[1]) == [["tall", "old"], []]
    assert batch[EDGE].stated.all() and batch.reviewed.all()


def test_slices_shuffles_and_transforms(gqa):
    dataset = RelationDataset(gqa, "train", relgraph.AddDirections())
    assert (len(dataset), dataset[1:3].ids, dataset[-1].image_id) == (4, ["01", "02"], "03")
    shuffled = dataset.shuffle()
    assert [graph.image_id for graph in shuffled] == shuffled.ids != dataset.ids
    assert dataset[1][EDGE].direction.tolist() == [0, 1, 2, 2]


def test_splits_are_numbered_alike_and_another_file_can_be(gqa, caplog):
    train, val = (RelationDataset(gqa, split) for split in ("train", "val"))
    assert train.names == val.names and train.num_classes == 4 and val.ids == ["04"]
    assert train.names.attributes == ("brown", "old", "red", "tall")
    assert not caplog.text

    train = RelationDataset(gqa / "train_sceneGraphs.json", "train")
    val = RelationDataset(gqa / "val_sceneGraphs.json", names=train.names)
    assert val.names.classes == (*train.names.classes, "ant") == ("horse", "man", "tree", "ant")
    assert val[0]["box"].label.tolist() == [3, 2]
    assert "numbered after them: 'ant'" in caplog.text


def test_too_many_attributes_are_cut_and_a_missing_size_is_said(tmp_path, caplog):
    image = gqa_image("man", "on", "horse", map(str, range(20))) | {"width": None}
    (tmp_path / "a.json").write_text(json.dumps({"1": image}))
    [graph] = RelationDataset(tmp_path / "a.json")
    assert len(attribute_words(graph)[0]) == 16 and "keeping the first 16" in caplog.text
    assert graph["image"].wh.tolist() == [[80, 60]] and "states no size" in caplog.text


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("", {"split": "test"}, "has no test split, only train and val"),
        ("train_sceneGraphs.json", {"split": "val"}, "has no val split, only train"),
        ("", {"split": "dev"}, "must be train, val or test"),
        ("", {"names": ["man"]}, "must be a data set's"),
        ("none.json", {}, "none.json: No such file"),
    ],
)
def test_mistakes(gqa, file, options, message):
    with pytest.raises(InputError, match=message):
        RelationDataset(gqa / file, **options)


def test_graph_files_keep_their_guesses_and_features(random_graph, tmp_path, caplog):
    graphs = [random_graph(3, 2, image_id=key) for key in (7, "b.jpg")]
    graphs[1].names = type(graphs[1].names)(("ox", "dog", "person"), graphs[1].names.predicates)
    for graph in graphs:
        relgraph.save_graph(graph, tmp_path / f"{graph.image_id}.json")
    dataset = RelationDataset(tmp_path)
    dataset[0]["box"].xyxy += 1  # an item is a copy
    [batch] = DataLoader(dataset, batch_size=2)
    for graph, found in zip(graphs, batch.to_data_list(), strict=True):
        assert box_names(found) == box_names(graph)
        assert torch.equal(found["box"].xyxy, graph["box"].xyxy)
        assert torch.equal(found["box"].x, graph["box"].x.float())
        assert torch.equal(found[EDGE].score, graph[EDGE].score)
    assert not batch[0][EDGE].stated.any()

    relgraph.save_graph(random_graph(2, channels=3, image_id="c"), tmp_path / "c.json")
    [batch] = DataLoader(RelationDataset(tmp_path), batch_size=3)
    assert batch["box"].x.shape == (8, 0) and "features are not of one kind" in caplog.text
    relgraph.save_graph(graphs[0], tmp_path / "again.json")
    with pytest.raises(InputError, match=r"image 7 is in .*7\.json and in .*again\.json"):
        RelationDataset(tmp_path)


def test_photos_give_features_once(gqa, tmp_path, write_photos, tiny_models, monkeypatch, caplog):
    photos, backbone = write_photos(tmp_path / "photos", 3), str(tiny_models / "siglip")
    options = {"photos": photos, "backbone": backbone, "cache": tmp_path / "cache"}
    dataset = RelationDataset(gqa, **options)
    assert dataset.ids == ["00", "01", "02"] and "has no photo for 2 images" in caplog.text
    graph = dataset[1]
    assert graph["image"].wh.tolist() == [[80, 60]] and graph.photo == str(photos / "01.png")

    photo, scale = open_photo(graph.photo), torch.tensor([41 / 80, 30 / 60] * 2)
    regions = torch.cat([graph["box"].xyxy, torch.tensor([[0, 0, 80, 60]]), graph["cell"].xyxy])
    [expected] = BoxFeatures(backbone).backbone([photo], [regions * scale])
    found = torch.cat([graph[kind].x for kind in ("box", "image", "cell")])
    torch.testing.assert_close(found, expected.float(), atol=5e-3, rtol=5e-3)

    (tmp_path / "graphs").mkdir()
    relgraph.save_graph(RelationDataset(gqa)[1], tmp_path / "graphs" / "a.json")
    monkeypatch.delattr(BoxFeatures, "backbone")
    [batch] = DataLoader(RelationDataset(gqa, **options), batch_size=3)
    assert torch.equal(batch[1]["box"].x, graph["box"].x) and batch["cell"].x.shape == (27, 16)
    [of_file] = RelationDataset(tmp_path / "graphs", **options)
    assert torch.equal(of_file["box"].x, graph["box"].x) and of_file.recipe == graph.recipe
    with pytest.raises(InputError, match="has a photo for none of the images"):
        RelationDataset(gqa, "val", **options)
