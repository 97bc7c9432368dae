import pytest
import torch

import relgraph
from captioning.caption_job import DEMO_PHOTO
from relgraph import EDGE, InputError, graph_from_photo
from relgraph.graph import attribute_words, box_names
from relgraph.io.class_lists import names_to_look_for
from relgraph.regions.config import RegionConfig


@pytest.mark.parametrize(
    "names",
    [
        "deck=skateboard,person",
        [" Deck = Skateboard", "person", "", "deck=skateboard"],
        {"deck": "skateboard", "person": "person"},
    ],
)
def test_a_name_has_its_prompt(names):
    recipe = RegionConfig.parse(None, names=names).recipe()
    assert (recipe.names, recipe.prompts) == (["deck", "person"], ["skateboard", "person"])


def test_names_without_prompts_have_the_recipe_that_stores_have_recorded():
    recipe = RegionConfig.parse(None, names={"a=b": "a=b", "=1+1": "=1+1"}).recipe()
    assert recipe.names == ["a=b", "=1+1"]
    assert recipe.settings.keys().isdisjoint({"prompts", "rename", "without"})
    assert RegionConfig.from_recipe(recipe).recipe() == recipe


def test_a_data_sets_names_are_not_split(tmp_path):
    (file := tmp_path / "data.yaml").write_text("names: [pH=7, acid]")
    assert RegionConfig.parse(None, names=names_to_look_for(str(file))).names == ["ph=7", "acid"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"names": ["deck=a", "deck=b"]}, "paired with both"),
        ({"names": ["deck="]}, "lacks the words"),
        ({"names": {"deck": " "}}, "blank word"),
        ({"names": {0: "person"}}, "must be a list of words"),
        ({"rename": ["picture"]}, "an old name and a new one"),
        ({"without": ["dog"], "boxes": ["labels"]}, "leave out --without"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(InputError, match=message):
        RegionConfig.parse(None, **given).recipe()


def assert_same_but_for_names(graph, other, changes):
    assert box_names(graph) == [changes.get(name, name) for name in box_names(other)]
    assert torch.equal(graph["box"].xyxy, other["box"].xyxy)
    assert attribute_words(graph) == attribute_words(other)
    assert len(graph[EDGE].score)
    assert torch.equal(graph[EDGE].score, other[EDGE].score)


@pytest.mark.hub
def test_a_prompt_finds_and_relates_what_its_word_would(hub):
    ours = graph_from_photo(DEMO_PHOTO, names={"deck": "man", "wug": "camera"})
    plain = graph_from_photo(DEMO_PHOTO, names=["man", "camera"])
    assert_same_but_for_names(ours, plain, {"man": "deck", "camera": "wug"})


@pytest.mark.hub
def test_rename_and_without_change_nothing_else(hub, cli, tmp_path):
    plain = graph_from_photo(DEMO_PHOTO)
    renamed = graph_from_photo(DEMO_PHOTO, rename={"camera": "telescope", "man": "deck"})
    assert_same_but_for_names(renamed, plain, {"camera": "telescope", "man": "deck"})
    flags = ["--without", "Tripod,dog", "--rename", "man=ann", "--rename", "camera=wug"]
    cli("relgraph", "graph", DEMO_PHOTO, *flags, "--format", "json", "--out", tmp_path)
    graph = relgraph.load_graph(tmp_path / f"{DEMO_PHOTO.name}.json")
    kept = torch.tensor([name != "tripod" for name in box_names(plain)])
    assert not kept.all()
    assert torch.equal(graph["box"].xyxy, plain["box"].xyxy[kept])
    assert {"ann", "wug"} <= set(box_names(graph))
    with pytest.raises(InputError, match="unknown name tripd; did you mean tripod"):
        graph_from_photo(DEMO_PHOTO, without=["tripd"])


def test_a_store_keeps_its_renaming(tmp_path, write_photos, tiny_models):
    regions = {"detector": str(tiny_models / "detector"), "size": 32, "min_score": 0}
    regions["backbone"] = str(tiny_models / "siglip")
    rename = {"person": "thing", "horse": "thing", "gizmo": "thing"}
    photos = write_photos(tmp_path / "photos", 1)
    relgraph.extract(photos, tmp_path / "store", regions=regions, rename=rename)
    store = relgraph.extract(write_photos(photos, 2), tmp_path / "store")
    assert [set(box_names(graph)) for graph in store] == [{"thing"}] * 2
