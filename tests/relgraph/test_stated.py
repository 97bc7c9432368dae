"""Who said what: a score is only a score, and an edit is noticed. The user's keys are kept."""

import json
import random

import pytest
import torch
from PIL import Image
from torch_geometric.data import Batch

import relgraph
from captioning.steering.planning import Request, plan
from relgraph import EDGE, AddDirections, InputError, load_graph, save_graph
from relgraph.graph import make_graph, set_attributes, set_edges
from relgraph.graph_rows import graph_to_dict
from relgraph.io.fingerprint import fingerprint
from relgraph.io.graph_records import graph_from_dict, graph_record, with_edits, with_stated
from relgraph.io.relations import read_relations
from relgraph.io.store import add_shard
from relgraph.relations.labellers import SpatialLabeller
from relgraph.selection import summarise

NAMES = ("man", "horse", "hat", "field", "fence")
PREDICATES = ("on", "riding", "near", "feeding")


@pytest.fixture
def graph():
    """A model's guesses, one of them at 1.0. Each box is on the next, and near the one before."""
    xyxy = torch.tensor([[20.3 * n, 10, 20.3 * n + 90, 150.6] for n in range(5)])
    scores = torch.tensor([1.0, 0.9, 0.8, 0.7, 0.6])
    graph = make_graph("a.jpg", (300, 200), xyxy, torch.arange(5), NAMES, score=scores)
    set_attributes(graph, [[], ["brown"], [], [], []], ["red"])
    pairs = torch.tensor([[0, 1, 2, 3, 1, 2, 3, 4], [1, 2, 3, 4, 0, 1, 2, 3]])
    scores = torch.tensor([1.0, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.02])
    return set_edges(graph, pairs, torch.tensor([0] * 4 + [2] * 4), PREDICATES, scores)


@pytest.fixture
def edited(graph, tmp_path):
    """Save the graph, change its file as an editor would, and load that."""

    def load(change):
        save_graph(graph, path := tmp_path / "a.json")
        change(content := json.loads(path.read_text()))
        path.write_text(json.dumps(content))
        return load_graph(path)

    return load


def stated(graph):
    content = graph_to_dict(graph)
    names = [box["label"] for box in content["boxes"]]
    return {box["label"] for box in content["boxes"] if box["stated"]} | {
        f"{names[r['subject']]} {r['predicate']} {names[r['object']]}"
        for r in content["relations"]
        if r["stated"]
    }


def test_a_score_is_only_a_score(graph, edited):
    loaded = edited(lambda content: content["relations"][3].update(score=1))
    assert not stated(graph) and not stated(loaded) and not loaded.reviewed
    assert not stated(SpatialLabeller()(graph)) and graph[EDGE].score.eq(1).all()


@pytest.mark.parametrize(
    ("rows", "number", "change", "expected"),
    [
        ("relations", 1, {"predicate": "wearing"}, "horse wearing hat"),
        ("relations", 1, {"subject": 2, "object": 1}, "hat on horse"),
        ("relations", 1, {"object": 4}, "horse on fence"),
        ("relations", 1, {"stated": True}, "horse on hat"),
        ("relations", 1, {"score": None}, "horse on hat"),
        ("boxes", 1, {"label": "pony"}, "pony"),
        ("boxes", 1, {"attributes": ["white"]}, "horse"),
        ("boxes", 1, {"attributes": []}, "horse"),
        ("boxes", 1, {"xyxy": [5, 5, 50, 50]}, "horse"),
        ("boxes", 1, {"xyxy": [5, 5, 50, 50], "label": "pony"}, "pony"),
    ],
)
def test_an_edit_in_a_file_states_that_row_alone(edited, tmp_path, rows, number, change, expected):
    loaded = edited(lambda content: content[rows][number].update(change))
    assert stated(loaded) == {expected}
    save_graph(loaded, tmp_path / "b.json")
    assert stated(load_graph(tmp_path / "b.json")) == {expected}


def test_added_rows_are_stated_though_copied_from_a_guess(edited):
    def add(content):
        content["boxes"].append(content["boxes"][1] | {"label": "dog", "xyxy": [1, 1, 9, 9]})
        content["relations"].insert(0, content["relations"][1] | {"object": 5})

    assert stated(edited(add)) == {"dog", "horse on dog"}


def test_search_and_replace_is_noticed(graph, tmp_path):
    save_graph(graph, path := tmp_path / "a.json")
    path.write_text(path.read_text().replace("horse", "pony"))
    assert stated(load_graph(path)) == {"pony"}


@pytest.mark.parametrize("seed", range(10))
def test_deleting_reordering_rescaling_and_rounding_state_nothing(edited, seed):
    def rearrange(content):
        rng = random.Random(seed)
        content["relations"][1]["predicate"] = "wearing"
        kept = rng.sample([1, 2, *rng.sample([0, 3, 4], 2)], 4)
        scale = 1 + seed % 3
        content["width"], content["height"] = 300 * scale, 200 * scale
        content["boxes"] = [content["boxes"][number] for number in kept]
        for box in content["boxes"]:
            box["xyxy"] = [round(side * scale) for side in box["xyxy"]]
        content["relations"] = [
            row | {end: kept.index(row[end]) for end in ("subject", "object")}
            for row in rng.sample(content["relations"], 8)
            if {row["subject"], row["object"]} <= set(kept)
        ]

    assert stated(edited(rearrange)) == {"horse wearing hat"}


def test_edits_in_python_are_noticed(graph, tmp_path):
    graph[EDGE].predicate[1] = 3
    graph[EDGE].edge_index[:, 2] = torch.tensor([3, 2])
    graph["box"].attributes[4, 0] = 0
    expected = {"horse feeding hat", "field on hat", "fence"}
    assert stated(graph.subgraph({"box": torch.tensor([4, 3, 2, 1])})) == expected
    assert stated(Batch.from_data_list([graph, graph])[1]) == expected
    directed = AddDirections()(graph)[EDGE]
    assert directed.stated.nonzero()[:, 0].tolist() == [1, 2, 9, 10] and len(directed.stated) == 21
    save_graph(graph, tmp_path / "a.json")
    assert stated(load_graph(tmp_path / "a.json")) == expected
    assert load_graph(tmp_path / "a.json")[EDGE].stated.equal(graph[EDGE].stated)
    network = relgraph.to_networkx(graph)
    assert {(a, b) for a, b, flag in network.edges(data="stated") if flag} == {(1, 2), (3, 2)}


@pytest.mark.parametrize("removed", [0, 1, 2])
def test_code_that_leaves_stated_out_of_step(edited, removed):
    graph = edited(lambda content: content["relations"][3].update(stated=True))
    edges, added = graph[EDGE], {"predicate": [1], "direction": [0], "score": [0.5]}
    for key, row in (added | {"edge_index": [[0], [4]]}).items():
        edges[key] = torch.cat([edges[key][..., removed:], torch.tensor(row)], -1)
    assert stated(graph) == {"field on fence", "man riding fence"}


def test_new_edges_keep_a_noticed_box_and_are_not_reviewed(graph):
    graph["box"].label[0], graph.reviewed = 2, True
    assert stated(SpatialLabeller()(graph)) == {"hat"} and not graph.reviewed


def test_what_a_command_prints_notices_edits_too(graph):
    record = json.loads(json.dumps(graph_record(graph)))
    record["relations"][7]["predicate"] = "around"
    assert stated(graph_from_dict(record)) == {"fence around field"}
    content = with_stated(record)
    saved = with_edits(content, content["boxes"], content["relations"][1:])
    assert stated(graph_from_dict(saved)) == {"fence around field"}


def test_a_weak_guess_that_is_edited_is_shown_and_followed(graph, edited):
    def said(graph):
        outlines = plan(graph, Request(follow=True), 20)
        return {r.predicate for outline in outlines for r in outline.relations}

    loaded = edited(lambda content: content["relations"][7].update(predicate="around"))
    assert ("around",) in said(loaded)
    assert "around" in [triplet.predicate for triplet in relgraph.triplets(loaded, min_score=0.5)]
    graph[EDGE].predicate[7] = 3
    assert ("feeding",) in said(graph)


def test_a_reviewed_graph_shows_and_says_no_leftover_guess(edited):
    graph = edited(lambda content: content["relations"][1].update(stated=True))
    assert len(relgraph.triplets(graph)) > 1
    graph.reviewed = True
    assert [triplet[:3] for triplet in relgraph.triplets(graph)] == [("horse", "on", "hat")]
    assert len(relgraph.triplets(graph, top=None)) == 8
    assert sum(len(outline.relations) for outline in plan(graph, Request(follow=True), 20)) == 1


def test_a_store_keeps_who_said_what_and_takes_no_edges_of_another_photo(graph, edited, tmp_path):
    shades = [fingerprint(Image.new("L", (9, 9), shade)) for shade in (0, 255)]
    graph.fingerprint = shades[0]
    add_shard(tmp_path / "store", [graph], ["hash"], {"size": 1})
    edited(lambda content: content["relations"][1].update(predicate="wearing"))
    [stored] = relgraph.label(tmp_path / "store", edges=tmp_path / "a.json")
    assert stated(stored) == {"horse wearing hat"}
    edited(lambda content: content.update(fingerprint=shades[1]))
    with pytest.raises(InputError, match=r"a\.json: was made for another photo"):
        relgraph.label(tmp_path / "store", edges=tmp_path / "a.json", name="other")


def test_as_annotations_guesses_are_marked(edited, tmp_path):
    edited(lambda content: content["relations"][1].update(predicate="wearing"))
    [image] = read_relations(tmp_path / "a.json")
    assert [t for n, t in enumerate(image.triples) if n not in image.guesses] == [(1, "wearing", 2)]
    assert not image.reviewed


@pytest.mark.parametrize("version", [{}, {"version": 1}, {"version": 2}])
def test_by_hand_a_score_of_one_or_none_is_stated(version):
    boxes = [{"label": name, "xyxy": [0, 0, 5, 5]} for name in "abc"]
    record = version | {"image_id": 1, "width": 9, "height": 9, "boxes": boxes}
    record["relations"] = [{"subject": 0, "predicate": "on", "object": 1}]
    boxes[0]["score"] = 1
    assert graph_from_dict(record).reviewed
    boxes[1]["score"] = 0.99
    assert stated(graph_from_dict(record)) == {"a", "c", "a on b"}
    assert not graph_from_dict(record).reviewed


@pytest.mark.parametrize(
    "change", [{"reviewed": "no"}, {"written": {"boxes": "1"}}, {"fingerprint": "a"}, {"terms": 1}]
)
def test_a_damaged_key_is_named(edited, change):
    with pytest.raises(InputError, match=rf"a\.json: .*`{next(iter(change))}`"):
        edited(lambda content: content.update(change))


def annotate(content):
    content["site"] = {"name": "north"}
    content["boxes"][1]["track"] = 7
    content["relations"][1]["note"] = "check"


def user_keys(path):
    content = json.loads(path.read_text())
    tracks = [(box["label"], box["track"]) for box in content["boxes"] if "track" in box]
    notes = [row["predicate"] for row in content["relations"] if "note" in row]
    return content.get("site"), tracks, notes


@pytest.mark.parametrize("name", ["a.json", "copy.json"])
def test_the_users_keys_follow_their_rows(edited, tmp_path, name):
    graph = edited(annotate)
    assert not stated(graph)
    graph["box"].label[1], graph[EDGE].predicate[1] = 4, 3
    save_graph(AddDirections()(graph.subgraph({"box": torch.tensor([3, 2, 1])})), tmp_path / name)
    assert user_keys(tmp_path / name) == ({"name": "north"}, [("fence", 7)], ["feeding"])


def test_saving_over_a_file_keeps_its_keys_if_it_is_of_that_image(graph, edited, tmp_path):
    edited(annotate)
    save_graph(graph, tmp_path / "a.json")
    assert user_keys(tmp_path / "a.json") == ({"name": "north"}, [("horse", 7)], ["on"])
    graph.image_id = "b.jpg"
    save_graph(graph, tmp_path / "a.json")
    assert user_keys(tmp_path / "a.json") == (None, [], [])


def test_a_users_key_in_version_1_is_kept_when_version_2_takes_its_name():
    record = {"version": 1, "image_id": 1, "width": 9, "height": 9, "boxes": [], "relations": []}
    saved = graph_record(graph_from_dict(record | {"reviewed": "by Ann", "written": 2024}))
    assert (saved["my_reviewed"], saved["my_written"], saved["reviewed"]) == ("by Ann", 2024, False)


@pytest.mark.parametrize(("version", "kept"), [(1, None), (2, "mine")])
def test_a_key_named_digest_is_the_users_after_version_1(version, kept):
    record = {"image_id": 1, "width": 9, "height": 9, "boxes": [], "relations": []}
    saved = graph_record(graph_from_dict(record | {"version": version, "digest": "mine"}))
    assert saved.get("digest") == kept


def test_an_edited_relation_is_printed_first_and_as_certain(edited):
    graph = edited(lambda content: content["relations"][-1].update(predicate="feeding"))
    lines = summarise(graph, top=None).lines()
    assert "1.00  fence -- feeding -> field" in lines[:2]  # beside the model's own 1.0
