"""Relating boxes by the user's own words."""

import json

import pytest
import torch

import relgraph
from relgraph import InputError, RegionStore, find_triplets, graph_from_boxes, triplets
from relgraph.io.class_lists import predicates_to_use
from relgraph.io.store import add_shard
from relgraph.relations import predicates
from relgraph.relations.labellers import load_labeller
from relgraph.relations.model import RelationModel
from relgraph.selection import all_relations

RIDER = [[180, 40, 300, 260], [90, 130, 430, 400]], ["person", "horse"], (640, 480)


def said(graph):
    return [" ".join(triplet[:3]) for triplet in triplets(graph)]


@pytest.fixture
def sentence_encoder(real_vectors):
    try:
        predicates.predicate_vectors(["on"])
    except InputError:
        pytest.skip("the predicates' text encoder cannot be downloaded")


@pytest.mark.parametrize("word", ["riding", "rides", "Riding  on", "ride_instr"])
def test_a_known_word_in_any_form_is_said_as_given_and_needs_no_encoder(word, monkeypatch):
    monkeypatch.delattr(predicates, "cached_vectors")
    graph = graph_from_boxes(*RIDER, predicates=["eating", word])
    assert said(graph) == [f"person {' '.join(word.lower().split())} horse"]


def test_a_triplets_score_does_not_depend_on_the_other_words():
    model, scores = RelationModel.load(), []
    image = model.inputs(graph_from_boxes(*RIDER))
    image.edge_index = torch.tensor([[0], [1]])
    for words in (model.predicates, ["riding"], ["kissing", "frobbing", "riding"]):
        asked = model.with_predicates(words)
        number, score, _ = asked.predict(image)
        assert asked.predicates[number] == "riding"
        scores.append(float(score))
    assert scores == pytest.approx(scores[:1] * 3)
    assert model.predicates == model.names.predicates


def test_a_usual_word_that_is_doubtful_gives_way_to_a_rare_one_that_is_likely(monkeypatch):
    merit, chances = torch.tensor([[0.0, -3.0]] * 2), torch.tensor([[0.45, 0.9], [0.45, 0.1]])
    model = RelationModel.load()
    monkeypatch.setattr(model, "encoded", lambda _: [None])
    monkeypatch.setattr(model, "judge", lambda *_: (merit, chances, chances))
    assert model.predict(None).predicate.tolist() == [1, 0]


def test_what_the_user_asks_for_counts_as_worth_mentioning():
    [usual] = [r for r in all_relations(graph_from_boxes(*RIDER)) if r.subject == 0]
    [asked] = all_relations(graph_from_boxes(*RIDER, predicates=["riding"]))
    assert (asked.score, asked.salience) == (pytest.approx(usual.score), None)
    named = graph_from_boxes(*RIDER)
    named.recipe = json.dumps({"names": RIDER[1]})
    [raised] = [r for r in all_relations(load_labeller()(named)) if r.subject == 0]
    assert raised.score == usual.score and usual.salience < raised.salience < 1


def test_a_word_that_is_false_of_every_pair_is_not_forced_on_one():
    assert not triplets(graph_from_boxes(*RIDER, predicates=["eating"]), top=None)


@pytest.mark.hub
@pytest.mark.slow
def test_a_word_that_it_never_learnt_relates_and_is_found(sentence_encoder, caplog):
    graph = graph_from_boxes(*RIDER, predicates=["astride", "devouring", "xqzt"])
    assert said(graph) == ["person astride horse"]
    usual = graph_from_boxes(*RIDER)
    assert [t.predicate for t in find_triplets("person astride ?", iter([usual]))] == ["riding"]
    assert "no relation's predicate is 'astride', so looking for 'riding'" in caplog.text
    assert not find_triplets("person juggling ?", usual)


def test_a_search_knows_other_wordings_and_never_takes_a_place_for_its_opposite(monkeypatch):
    monkeypatch.setattr(predicates, "predicate_vectors", lambda words: torch.ones(len(words), 1))
    assert predicates.nearest_predicate(["below"], ["above", "under"]) == ("below", "under")
    assert predicates.nearest_predicate(["below"], ["above"]) is None
    assert predicates.nearest_predicate(["through"], ["in"]) is None


def test_a_model_of_ones_own_takes_only_some_of_its_own(relation_run):
    graph = graph_from_boxes(*RIDER, model=relation_run, predicates=["ride"])
    assert said(graph) == ["person ride horse"]
    with pytest.raises(InputError, match=r"has no predicate 'feeding'.*It has: leading, riding"):
        graph_from_boxes(*RIDER, model=relation_run, predicates=["riding", "feeding"])


def test_a_store_gets_a_set_of_edges_for_each_list(cli, tmp_path):
    add_shard(tmp_path, [graph_from_boxes(*RIDER)], [""], {})
    usual = relgraph.label(tmp_path)
    printed = cli("relgraph", "label", tmp_path, "--predicates", "ride,kissing")
    assert "fits nowhere, or less well than another predicate: 'kissing'." in printed.err
    [other] = set(usual.edge_sets) - {(tmp_path / "default-edges.txt").read_text().strip()}
    assert said(RegionStore(tmp_path, other)[0]) == ["person ride horse"]
    assert said(RegionStore(tmp_path)[0]) == ["person riding horse"]
    refused = cli("relgraph", "label", tmp_path, "--predicates=on", "--model=spatial", status=1)
    assert "--predicates are for a relation model" in refused.err


def test_asking_for_all_of_the_starters_predicates_is_a_set_of_its_own():
    usual = load_labeller()
    assert usual.with_predicates(usual.predicates).name != usual.name  # its edges have no salience


def test_other_predicates_make_a_folder_of_graphs_anew(
    cli, tmp_path, write_photos, detector_flags, relation_run
):
    photos, out = write_photos(tmp_path / "photos", 1), tmp_path / "out"
    command = ["graph", photos, "--out", out, "--format=json", "--model", relation_run]
    for word in ("riding", "leading"):
        cli("relgraph", *command, *detector_flags, "--predicates", word)
        assert relgraph.load_graph(out / "00.png.json").names.predicates == (word,)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "on\n\nnext to\n"),
        ("A.CSV", '\ufeffOn;\r\n;\r\n"Next  to";\r\n'),
        ("a.txt", "on, next to"),
        ("a.json", '["on", "next to"]'),
        ("a.yaml", "names: [cup]\npredicates: [on, next to]"),
        (
            "a.json",
            json.dumps({"categories": [{"name": "cup"}], "rel_categories": ["on", "next to"]}),
        ),
    ],
)
def test_files_of_predicates(tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    words = predicates_to_use(str(tmp_path / name))
    assert predicates.checked_predicates(words) == ("on", "next to")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "Predicate\non\nunder", "looks like a heading"),
        ("a.txt", "", "there are 0 predicates"),
        ("a.json", '{"categories": [{"id": 1, "name": "cup"}]}', "has none of predicates"),
    ],
)
def test_a_file_of_something_else_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        predicates.checked_predicates(predicates_to_use(str(tmp_path / name)))


@pytest.mark.parametrize(
    "words", [[], [" "], list(map(str, range(1001))), ["a" * 101], {"a": "b"}, [1]]
)
def test_lists_past_the_limits_are_refused(words):
    with pytest.raises(InputError, match="predicate"):
        graph_from_boxes(*RIDER, predicates=words)
