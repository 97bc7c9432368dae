"""``SceneGraphGenerator``, with tiny models."""

import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from PIL import Image

import relgraph
from relgraph import EDGE, InputError, LabelEdges, SceneGraphGenerator, devices, graph_from_boxes
from relgraph.devices import default_device
from relgraph.graph import make_graph, without_features
from relgraph.graph_rows import graph_to_dict
from relgraph.regions import pretrained, words
from relgraph.relations import model as relation_model
from relgraph.relations.labellers import MotifsLabeller
from relgraph.relations.model import RelationModel

pytestmark = pytest.mark.slow


@pytest.fixture
def regions(tiny_models):
    return {"detector": tiny_models / "detector", "size": 32, "min_score": 0, "max_boxes": 3}


@pytest.fixture
def generator(regions, table_run):
    return SceneGraphGenerator(table_run, regions=regions)


@pytest.fixture
def folder(tmp_path, write_photos):
    return write_photos(tmp_path / "photos", 3)


def test_a_stream_takes_folders_files_images_and_mappings(generator, folder, write_photos):
    files = sorted(folder.iterdir())
    alone = [graph_to_dict(generator.predict(file)) for file in files]
    for photos in (folder, str(folder), files, iter(files), [folder]):
        assert [graph_to_dict(graph) for graph in generator.stream(photos)] == alone
    namesake = write_photos(folder / "more", 1) / "00.png"
    graphs = list(generator.stream([files[0], Image.open(files[1]), namesake]))
    assert [graph.image_id for graph in graphs] == ["00.png", "photo 1", str(namesake)]
    assert [graph.photo for graph in graphs] == [str(files[0]), "", str(namesake)]
    [graph] = generator.stream({"mine": files[2]})
    assert graph_to_dict(graph) == alone[2] | {"image_id": "mine"}
    graphs = generator.stream({42: files[0], files[1]: files[1]})
    assert [graph.image_id for graph in graphs] == ["42", str(files[1])]


def test_a_stream_reads_no_photo_before_it_is_asked_for(generator, folder):
    files = iter(sorted(folder.iterdir()))
    assert next(generator.stream(files)).image_id == "00.png"
    assert next(files).name == "01.png"


def test_a_broken_photo_is_reported_and_stops_no_other(generator, folder, caplog):
    (folder / "01.png").write_text("no photo")
    photos, broken = [folder, folder / "lost.png"], {}
    assert [g.image_id for g in generator.stream(photos, broken)] == ["00.png", "02.png"]
    assert list(broken) == ["01.png", "lost.png"] and "skipping" not in caplog.text
    assert len(list(generator.stream(photos))) == 2
    assert all(caplog.text.count(f"skipping {cause}") == 1 for cause in broken.values())
    with pytest.raises(InputError, match=r"01\.png: not a photo"):
        generator.predict(folder / "01.png")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "slow"}, "preset must be one of open"),
        ({"precision": "fp8"}, "precision must be one of auto"),
        ({"device": "gpu"}, "gpu: no such device"),
        ({"regions": {"max_boxs": 3}}, "max_boxs"),
        ({"regions": {"grid": 2}}, "regions.grid has no effect"),
        ({"preset": "detr", "names": ["cup"]}, "has fixed classes"),
    ],
)
def test_a_wrong_setting_is_refused_before_any_photo(settings, message):
    with pytest.raises(InputError, match=message):
        SceneGraphGenerator(**settings)


def test_models_are_shared_until_their_files_or_precision_change(regions, tmp_path, table_run):
    regions["detector"] = shutil.copytree(regions["detector"], tmp_path / "detector")

    def make(**settings):
        return SceneGraphGenerator(table_run, regions=regions, **settings)

    first = make()
    assert make().extractor is first.extractor and make().labeller is first.labeller
    assert make(precision="bf16").extractor is not first.extractor
    os.utime(tmp_path / "detector" / "model.safetensors", (1, 1))
    assert make().extractor is not first.extractor


def test_extract_refuses_an_unknown_precision(folder, tmp_path):
    with pytest.raises(InputError, match="precision must be one of auto"):
        relgraph.extract(folder, tmp_path / "store", precision="half")


def test_other_settings_load_no_second_copy_of_a_model(
    tiny_owls, tiny_models, folder, tmp_path, monkeypatch, table_run
):
    loaded, load = [], pretrained.load_vision_model
    monkeypatch.setattr(pretrained, "load_vision_model", lambda *a: loaded.append(a[0]) or load(*a))
    detector = shutil.copytree(tiny_owls / "owlvit", tmp_path / "owlvit")
    regions = {"detector": detector, "size": 32, "attributes": False}
    for names in (["cup"], ["lamp"]):
        SceneGraphGenerator(table_run, names=names, regions=regions).predict(folder / "00.png")
    regions["backbone"] = tiny_models / "siglip"
    assert len(relgraph.extract(folder, tmp_path / "store", names=["cup"], regions=regions)) == 3
    assert loaded.count(str(detector)) == 1


def test_the_text_encoder_runs_on_the_generators_device(tiny_owls, folder, monkeypatch, table_run):
    used, embed = [], words.embed_texts
    monkeypatch.setattr(words, "embed_texts", lambda *a: used.append(default_device()) or embed(*a))
    with devices.defaulting_to(torch.device("meta")):
        regions = {"detector": tiny_owls / "owlvit", "size": 32, "attributes": False}
        generator = SceneGraphGenerator(table_run, names=["quagga"], regions=regions, device="cpu")
        generator.predict(folder / "00.png")
        boxes = torch.tensor([[0.0, 0, 20, 20], [9, 9, 30, 30]])
        graph = make_graph("a", (40, 30), boxes, torch.arange(2), ("person", "okapi calf"))
        SceneGraphGenerator(device="cpu").relate(graph)
        assert [device.type for device in (*used, default_device())] == ["cpu", "cpu", "meta"]


def test_threads_that_meet_new_names_at_once_do_not_mix_them_up(monkeypatch):
    def scores(labeller, name):
        boxes = torch.tensor([[0.0, 0, 20, 20], [9, 9, 30, 30]])
        graph = make_graph("a", (40, 30), boxes, torch.arange(2), ("person", name))
        return labeller(graph)[EDGE].score

    shared, alone = (MotifsLabeller(RelationModel.load()) for _ in range(2))
    embed, both = relation_model.word_vectors, Barrier(2, timeout=30)
    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(relation_model, "word_vectors", lambda new: (both.wait(), embed(new))[1])
        list(pool.map(scores, [shared] * 2, ["gizmo"] * 2))
    expected = scores(alone, "widget")
    assert len(expected) and scores(shared, "widget").equal(expected)


@pytest.fixture(scope="module")
def seeing_run(tmp_path_factory, tiny_models, write_photos, relation_file):
    """A relation model that needs features."""
    home = tmp_path_factory.mktemp("seeing")
    content = json.loads(relation_file.read_text())
    for key, per_image in {"images": 1, "annotations": 2, "rel_annotations": 1}.items():
        del content[key][12 * per_image :]
    (home / "few.json").write_text(json.dumps(content))
    for file in write_photos(home / "photos", 12).iterdir():
        Image.open(file).resize((130, 130)).save(file.with_stem(str(int(file.stem))))
    settings = {"photos": home / "photos", "model.backbone": tiny_models / "siglip"}
    settings |= {"model.width": 8, "xe.epochs": 1, "predict.threshold": 0}
    relgraph.train_relations(
        config="motifs", relations=home / "few.json", out=home / "run", settings=settings
    )
    return home / "run"


def test_label_edges_computes_missing_and_stale_features(seeing_run, folder):
    def made(xyxy):
        labels = ["person", "horse"]
        return graph_from_boxes(xyxy, labels, (40, 30), model=seeing_run, photo=folder / "00.png")

    before, after = [[0, 0, 20, 20], [9, 9, 30, 30]], [[0, 0, 20, 20], [15, 0, 40, 12]]
    expected, transform = made(after)[EDGE].score, LabelEdges(seeing_run)
    assert len(expected) == 2
    bare, moved = without_features(made(after)), made(before)
    moved["box"].xyxy = torch.tensor(after).float()
    for graph in (bare, moved):
        labelled = pickle.loads(pickle.dumps(transform))(graph)
        assert labelled[EDGE].score.equal(expected)
        assert labelled["box"].x.equal(graph["box"].x)
    bare.photo = str(folder / "01.png")
    with pytest.raises(InputError, match="another photo"):
        transform(bare)
    bare.photo = ""
    with pytest.raises(InputError, match="have no features"):
        transform(bare)


def test_label_edges_says_that_a_photo_is_lost(random_graph, caplog):
    graph = random_graph(4)
    blind = LabelEdges()(graph)[EDGE].score
    graph.photo = "lost.jpg"
    assert LabelEdges()(graph)[EDGE].score.equal(blind)
    assert "lost.jpg: no such file" in caplog.text
