import json
import re

import pytest
import torch
from PIL import Image, ImageDraw

from captioning import Captioner
from captioning import config as location
from captioning.caption_job import DEMO_PHOTO
from captioning.training import train
from relgraph import EDGE, graph_from_boxes, graph_from_photo, triplets
from relgraph.graph import box_names
from relgraph.graph_rows import graph_to_dict
from relgraph.io.graph_records import graph_from_dict
from relgraph.io.store import add_shard
from relgraph.language.names import ATTRIBUTE_GROUPS, ATTRIBUTES, default_names
from relgraph.locating import locator
from relgraph.regions import words
from relgraph.regions.attributes import AttributeModel
from relgraph.regions.backbone import Tower
from relgraph.regions.config import OWL_VIT, SIGLIP, RegionConfig
from relgraph.relations import model
from relgraph.relations.labellers import MotifsLabeller, load_labeller

pytestmark = pytest.mark.slow


def test_the_starters_fit_in_48_mb():
    folders = [model.STARTER, words.STARTER, location.STARTER, locator.STARTER]
    assert sum(file.stat().st_size for folder in folders for file in folder.rglob("*")) <= 48e6


def test_a_default_store_serves_the_starter_captioner():
    captioner = Captioner.load()
    default = RegionConfig().recipe()
    captioner.recipe.check_features("a store", default)
    assert captioner.labeller.name == load_labeller().name
    assert captioner.predicates == load_labeller().predicates
    assert load_labeller().name == "motifs-91be6c788466"  # stores hold its edges under this name


@pytest.mark.parametrize(
    "triplet", ["dog chasing cat", "cat chasing dog", "okapi sniffing valve", "woman riding horse"]
)
def test_the_starter_follows_a_graph_without_a_photo(triplet):
    subject, predicate, obj = triplet.split()
    boxes = [{"label": subject, "xyxy": [0, 0, 5, 5]}, {"label": obj, "xyxy": [4, 4, 9, 9]}]
    boxes[1]["attributes"] = ["purple"]
    relations = [{"subject": 0, "predicate": predicate, "object": 1}]
    size = {"width": 9, "height": 9}
    graph = graph_from_dict({"image_id": 1, **size, "boxes": boxes, "relations": relations})
    article = "an" if subject == "okapi" else "a"
    said = Captioner.load().caption(graph, follow=True)
    assert re.fullmatch(f"{article} {subject} (is )?{predicate} a purple {obj}", said)


@pytest.mark.parametrize("preset", ["detr", "fast"])
def test_the_starter_captions_and_tunes_on_a_store_of_another_detector(
    cli, tmp_path, random_graph, monkeypatch, preset
):
    monkeypatch.setattr(train, "grounded_if_possible", lambda config, _: config)  # no download
    recipe = RegionConfig(preset).recipe()
    graphs = [random_graph(3, cells=9, channels=768, image_id=f"{n}.jpg") for n in range(9)]
    add_shard(tmp_path / "store", graphs, [""] * 9, recipe.settings)
    assert len(cli("captioning", "caption", "--store", tmp_path / "store").out.splitlines()) == 9
    rows = "".join(f"{n}.jpg,a dog on the horse\n" for n in range(9))
    (tmp_path / "captions.csv").write_text(f"image,caption\n{rows}")
    flags = ["--captions", tmp_path / "captions.csv", "--store", tmp_path / "store"]
    printed = cli(
        "captioning", "train", "--config=few", *flags, "--xe.epochs=1", "--out", tmp_path / "run"
    )
    assert "starting from" in printed.err and "new weights" not in printed.err
    graphs[0].recipe = recipe.text
    assert box_names(graphs[0])[0] in Captioner.load(tmp_path / "run").caption(graphs[0], about=0)


def test_the_default_names_ship_embedded(monkeypatch):
    monkeypatch.delattr(words, "embed_texts")
    names = default_names().names
    assert len(set(names)) == len(names) >= 1000
    assert [len(words.name_vectors(m, names)) for m in (OWL_VIT, SIGLIP)] == [len(names)] * 2


def test_no_person_is_given_a_colour():
    people = torch.tensor([kind == "people" for kind in default_names().kinds])
    said = AttributeModel.load().said[people].any(0).tolist()
    words = {word for word, used in zip(ATTRIBUTES, said, strict=True) if used}
    assert words - set(ATTRIBUTE_GROUPS["action"].split()) == {"young", "old"}


@pytest.mark.parametrize(
    ("person", "rides"), [([180, 40, 300, 260], True), ([440, 130, 520, 400], False)]
)
def test_a_person_rides_a_horse_only_from_on_top(person, rides):
    graph = graph_from_boxes([person, [90, 130, 430, 400]], ["person", "horse"], (640, 480))
    assert (("person", "riding", "horse") in [t[:3] for t in triplets(graph, top=None)]) == rides


def test_also_blind_keeps_each_pairs_surer_answer(random_graph):
    labeller = MotifsLabeller(model.RelationModel.load())
    settings, graph = labeller.model.config.predict, random_graph(8)
    settings.threshold, settings.min_salience, names = 0, 0, set()

    def answers(also_blind, backbone):
        settings.also_blind, graph.recipe = also_blind, json.dumps({"backbone": backbone})
        names.add(labeller.name)
        edges = labeller(graph)[EDGE]
        return list(zip(edges.score.tolist(), edges.predicate.tolist(), strict=True))

    for kind in ("box", "cell", "image"):
        graph[kind].x = torch.randn(graph[kind].num_nodes, 768)
    seeing, blind = answers(False, SIGLIP), answers(False, None)
    assert seeing != answers(True, SIGLIP) == list(map(max, seeing, blind)) != blind
    assert len(names) == 2


@pytest.mark.real_data
def test_the_relation_model_beats_the_baseline_on_vcoco(cli, data, tmp_path):
    test = json.loads((data / "relations/vcoco/test.json").read_text())
    test["images"] = test["images"][:500]
    kept = {image["id"] for image in test["images"]}
    for rows in ("annotations", "rel_annotations"):
        test[rows] = [row for row in test[rows] if row["image_id"] in kept]
    (tmp_path / "test.json").write_text(json.dumps(test))
    printed = cli("relgraph", "eval", "--relations", tmp_path / "test.json", "--json")
    scores = json.loads(printed.out)["predicate_detection"]
    assert scores["motifs"]["mean_recall"] > scores["frequency"]["mean_recall"]


@pytest.mark.hub
def test_demo(cli, tmp_path, hub):
    printed = cli("captioning", "demo", "--out", tmp_path).out
    graph, caption = printed.split("Caption")
    assert re.search("man -- .* -> camera", graph)
    assert "man" in caption.split()
    assert Image.open(tmp_path / "demo.png").width > 1000


@pytest.mark.hub
def test_graphs_with_features_can_be_captioned_even_without_boxes(hub):
    captioner, blank = Captioner.load(), Image.new("RGB", (1, 1))
    old = graph_from_photo(DEMO_PHOTO, features=True, preset="detr")
    assert "man" in captioner.caption(old).split()
    assert "man" in captioner.caption(graph_from_photo(DEMO_PHOTO, features=True)).split()
    assert captioner.caption(blank)
    assert captioner.caption(graph_from_photo(blank, features=True))


@pytest.mark.hub
def test_the_graph_that_is_shown_is_the_one_that_is_captioned_from_one_pass(hub, monkeypatch):
    captioner, photo, passes = Captioner.load(), Image.open(DEMO_PHOTO).rotate(1), []
    pixels = Tower.pixels  # which every pass begins with
    monkeypatch.setattr(Tower, "pixels", lambda *given: passes.append(1) or pixels(*given))
    graph = graph_from_photo(photo)
    graph.photo = photo
    caption = captioner.caption(graph)
    assert len(passes) == 2  # the detector's and the backbone's
    assert caption == captioner.caption(photo)
    assert graph_to_dict(graph) == graph_to_dict(captioner.graph(photo))


@pytest.mark.hub
def test_the_default_graph_has_one_tripod_and_no_features(hub):
    graph = graph_from_photo(DEMO_PHOTO)
    names = [box["label"] for box in graph_to_dict(graph)["boxes"]]
    assert names.count("man") == names.count("tripod") == 1
    assert graph["box"].x.size(1) == graph["cell"].num_nodes == 0


@pytest.mark.hub
def test_names_finds_the_users_words_and_says_which_it_did_not(cli, tmp_path, hub, real_vectors):
    flags = ["--names", "Camcorder, giraffe", "--out", tmp_path, "--format", "json", "--json"]
    printed = cli("relgraph", "graph", DEMO_PHOTO, *flags)
    assert [box["label"] for box in json.loads(printed.out)[0]["boxes"]] == ["camcorder"]
    assert "found nowhere: 'giraffe'." in printed.err


@pytest.mark.hub
def test_an_image_that_is_no_photo_is_named(hub, caplog):
    graph_from_photo(DEMO_PHOTO)
    assert "not a photo" not in caplog.text
    page = Image.new("RGB", (700, 900), "white")
    ImageDraw.Draw(page).text(
        (30, 30), "The terms of use, line by line.\n" * 30, "black", font_size=20
    )
    assert not triplets(graph_from_photo(page))
    assert "looks like a document, not a photo" in caplog.text
