import json

import pytest
from huggingface_hub import hf_hub_download
from PIL import Image

from captioning import Captioner, trained
from captioning.commands.photos import DEMO_PHOTO
from relgraph import graph_from_boxes, graph_from_photo
from relgraph.io.export import graph_to_dict
from relgraph.regions.config import RegionConfig
from relgraph.relations import model


@pytest.fixture(scope="module")
def hub():
    try:
        for name in (RegionConfig().detector, RegionConfig().backbone):
            hf_hub_download(name, "config.json")
    except Exception as error:
        pytest.skip(f"the default models cannot be downloaded: {type(error).__name__}")


def test_the_starters_fit_in_25_mb():
    files = [file for folder in (model.STARTER, trained.STARTER) for file in folder.rglob("*")]
    assert sum(file.stat().st_size for file in files) <= 25e6


def test_a_default_store_serves_the_starter_captioner():
    captioner = trained.TrainedModel.load()
    assert captioner.config.regions == RegionConfig()
    assert captioner.labeller.model.names == model.RelationModel.load().names


@pytest.mark.parametrize(
    ("person", "predicate"), [([180, 40, 300, 260], "riding"), ([440, 130, 520, 400], "next to")]
)
def test_a_person_rides_a_horse_only_from_on_top(person, predicate):
    graph = graph_from_boxes([person, [90, 130, 430, 400]], ["person", "horse"], (640, 480))
    assert list(graph_to_dict(graph)["relations"][0].values())[:3] == [0, predicate, 1]


@pytest.mark.real_data
def test_the_relation_model_beats_the_baseline_on_vcoco(cli, data):
    printed = cli("relgraph", "eval", "--relations", data / "relations/vcoco", "--json")
    scores = json.loads(printed.out)["predicate_detection"]
    assert scores["motifs"]["mean_recall"] > scores["frequency"]["mean_recall"]


@pytest.mark.hub
def test_demo(cli, tmp_path, hub):
    printed = cli("captioning", "demo", "--out", tmp_path).out
    graph, caption = printed.split("Caption")
    assert "cup -- on -> dining table" in graph
    assert "table" in caption
    assert Image.open(tmp_path / "demo.png").width > 1000


@pytest.mark.hub
def test_graphs_with_features_can_be_captioned_even_without_boxes(hub):
    captioner, blank = Captioner.load(), Image.new("RGB", (1, 1))
    assert captioner.caption(graph_from_photo(DEMO_PHOTO, features=True)) == captioner.caption(
        DEMO_PHOTO
    )
    assert captioner.caption(blank)
