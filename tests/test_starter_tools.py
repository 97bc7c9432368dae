"""The scripts that train, calibrate and score the starter graph models."""

import json

import pytest
import score_graphs
import torch
import train_starter_relations
from calibrate_starter import logistic_regression
from score_new_predicates import recalls
from starters.captions import read_caption, training_wordings
from starters.examples import Example
from starters.objective import other_poses

import relgraph
from relgraph.io.graph_records import graph_from_dict
from relgraph.language.names import ATTRIBUTES, default_names
from relgraph.relations.model import RelationModel


@pytest.mark.parametrize(
    ("text", "mentions", "triples"),
    [
        (
            "A man riding a red bike down a road.",
            ["man", "red bicycle", "road"],
            [(0, "riding", 1), (0, "riding down", 2)],
        ),
        ("A picture of a laptop sitting on a desk", ["laptop", "desk"], [(0, "on", 1)]),
        ("A cat is sleeping.", ["sleeping cat"], []),
        ("Two parked cars", ["parked car"], []),
        ("A woman taking a photo", ["woman"], []),
    ],
)
def test_what_a_caption_says(text, mentions, triples):
    caption, names = read_caption(text, training_wordings()), default_names().names
    found = [[*(ATTRIBUTES[a] for a in m.attributes), names[m.name]] for m in caption.mentions]
    assert (list(map(" ".join, found)), caption.triples) == (mentions, triples)


def test_a_pose_rules_out_others_but_not_its_like():
    assert {"sitting in", "lying in"} <= set(other_poses("standing in"))
    assert "grazing in" not in other_poses("standing in") and not other_poses("holding")


def test_the_regression_finds_the_weights_that_made_the_data():
    x, weights = torch.randn(20_000, 3), torch.tensor([1.5, -0.5, 0.0])
    found = logistic_regression(x, torch.rand(len(x)) < (x @ weights).sigmoid(), torch.ones(3))
    torch.testing.assert_close(found, weights, atol=0.06, rtol=0)


@pytest.mark.slow
def test_the_recipe_learns_a_verb_that_only_the_pixels_tell(tmp_path):
    xyxy, examples = torch.tensor([[0.1, 0.1, 0.6, 0.9], [0.4, 0.5, 0.8, 0.8]]), []
    for number in range(200):
        x = (torch.randn(12, 8) / 4 + number % 2).half()
        example = Example("coco", ["boy", "cake"], xyxy, x[:2], x[2:], related={(0, 1): 1.0})
        example.said[(0, ("eating", "next to")[number % 2], 1), "captions"] = 1
        examples.append(example)
    config = train_starter_relations.recipe(epochs=6, precision="fp32")
    config.model.width, config.xe.batch_size = 16, 16
    train_starter_relations.train(config, examples[20:], examples[:20], set(), tmp_path, ["on"])
    model = RelationModel.load(tmp_path)
    assert "on" not in model.predicates
    assert recalls(model, examples[:20]) == {"eating": (10, 10), "next to": (10, 10)}


def test_scores_of_a_graph_with_one_right_and_one_wrong_of_each(tmp_path):
    true = [[0, 0, 20, 40], [0, 30, 40, 40], [60, 60, 20, 20]]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 100, "height": 100}],
        "categories": [
            {"id": n, "name": name} for n, name in enumerate(["person", "horse", "cup"])
        ],
        "annotations": [
            {"id": n, "image_id": 1, "category_id": n, "bbox": b} for n, b in enumerate(true)
        ],
        "rel_categories": [{"id": 0, "name": "ride instr"}, {"id": 1, "name": "hold obj"}],
        "rel_annotations": [
            {"image_id": 1, "subject_id": 0, "object_id": n + 1, "predicate_id": n} for n in (0, 1)
        ],
    }
    (truth := tmp_path / "test.json").write_text(json.dumps(content))
    found = {
        "person": [0, 0, 20, 40],
        "horse": [0, 30, 40, 70],
        "mug": [0, 0, 5, 5],
        "sky": [0, 0, 99, 9],
    }
    boxes = [{"label": label, "xyxy": xyxy} for label, xyxy in found.items()]
    relations = [
        {"subject": 0, "predicate": p, "object": n + 1} for n, p in enumerate(["riding", "holding"])
    ]
    size = {"width": 100, "height": 100}
    graph = graph_from_dict({"image_id": "a.jpg", "boxes": boxes, "relations": relations} | size)
    relgraph.save_graph(graph, (graphs := tmp_path / "graphs") / "a.json")
    two_of_three = pytest.approx({"precision": 200 / 3, "recall": 200 / 3, "true": 3})
    assert score_graphs.classes(graphs, truth) == two_of_three
    assert score_graphs.verbs(graphs, truth) == {"precision": 50, "recall": 50, "true": 2}
    assert score_graphs.sgdet(graphs, truth)["R@50"] == 50
    scores, truth = torch.tensor([0.9, 0.2, 0.2, 0.1]), torch.tensor([True, True, False, False])
    assert score_graphs.area_under_curve(scores, truth) == 87.5
