import json
import random
from statistics import harmonic_mean, mean

import pytest
import torch
from PIL import Image
from torch_geometric.data import Data

from relgraph.evaluation import Evaluation
from relgraph.graph import make_graph, set_edges
from relgraph.io.annotations import AnnotatedImage
from relgraph.relations.annotations import PhotoFolder
from relgraph.relations.metrics import RANKING_METRICS, RecallAtK, best_triples, same_boxes


def iou(a, b):
    a, b = ((x1, y1, x2 + 1, y2 + 1) for x1, y1, x2, y2 in (a, b))
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def plain_recall(scenes, predicates, k, constrained):
    per_image, per_predicate = [], [[] for _ in range(predicates)]
    for truth, found, scores in scenes:
        offers = []
        for (s, o), row in zip(found.edge_index.t().tolist(), scores.tolist(), strict=True):
            chosen = [row.index(max(row))] if constrained else range(predicates)
            offers += [(row[p], s, p, o) for p in chosen]
        top = sorted(offers, key=lambda offer: -offer[0])[:k]
        same = {
            (i, j)
            for i, a in enumerate(truth.xyxy.tolist())
            for j, b in enumerate(found.xyxy.tolist())
            if truth.label[i] == found.label[j] and iou(a, b) >= 0.5
        }
        hits = [
            (p, any(p == q and (s, a) in same and (o, b) in same for _, a, q, b in top))
            for s, o, p in zip(*truth.edge_index.tolist(), truth.predicate.tolist(), strict=True)
        ]
        per_image.append(mean(hit for _, hit in hits))
        for predicate in {p for p, _ in hits}:
            per_predicate[predicate].append(mean(hit for p, hit in hits if p == predicate))
    return mean(per_image), mean(mean(values) for values in per_predicate if values)


def all_pairs(boxes):
    return (~torch.eye(boxes, dtype=torch.bool)).nonzero().t()


def random_scene(found_boxes):
    corner = torch.randint(12, (5, 2)).float()
    xyxy, label = torch.cat([corner, corner + 10], -1), torch.randint(2, (5,))
    ends, predicate = torch.randint(5, (2, 6)), torch.randint(3, (6,))  # the fourth never occurs
    near, pairs = torch.randint(5, (found_boxes,)), all_pairs(found_boxes)
    moved = xyxy[near] + torch.randint(-2, 3, (found_boxes, 4))
    return (
        Data(xyxy=xyxy, label=label, edge_index=ends, predicate=predicate),
        Data(xyxy=moved, label=label[near], edge_index=pairs),
        torch.randint(9, (pairs.size(1), 4)) / 9,  # with ties
    )


@pytest.mark.parametrize("ks", [[3, 20, 500], [7]])
@pytest.mark.parametrize("constrained", [True, False])
def test_recall_at_k_equals_a_plain_loop(constrained, ks):
    scenes = [random_scene(boxes % 9) for boxes in range(45)]
    recall = RecallAtK(ks, constrained)
    for truth, found, scores in scenes:
        triples = best_triples(found.edge_index, scores, ks[-1])
        recall.update(truth, Data(xyxy=found.xyxy, label=found.label, **triples))
    for k in ks:
        expected = plain_recall(scenes, 4, k, constrained)
        assert 0 < min(expected) < 1
        assert (recall.result()[f"R@{k}"], recall.result()[f"mR@{k}"]) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("true", "found", "size", "same"),
    [
        ([0, 0, 9, 9], [0, 0, 4, 9], None, True),  # 50 of 100 pixels, though 36 of 81 by area
        ([0, 0, 9, 9], [0, 0, 3.9, 9], None, False),
        ([10, -40, 90, 9], [10, 0, 19, 9], (20, 10), True),
        ([10, -40, 90, 9], [10, 0, 19, 9], None, False),
        ([0, 0, 0.2, 0.2], [0.1, 0.1, 0.3, 0.3], None, False),
    ],
)
def test_boxes_match_as_in_scene_graph_benchmark(true, found, size, same):
    truth, found = (Data(xyxy=torch.tensor([b]), label=torch.tensor([0])) for b in (true, found))
    truth.wh = torch.tensor(size or [torch.inf] * 2).double()
    assert same_boxes(truth, found).item() == same


def test_scoring_clips_boxes_to_the_stated_size(model):
    def recall(size):
        image = AnnotatedImage("a", size=size, triples=[(0, "riding", 2)])
        image.boxes = [(80, 0, 900, 40), (80, 0, 100, 40), (70, 25, 100, 65)]
        image.labels = ["person", "person", "horse"]
        evaluation = Evaluation(model, [1])
        evaluation.update([image])
        return evaluation.result()["predcls"]["graph_constraint"]["motifs"]["R@1"]

    model.probabilities = lambda graph: [  # the second person rides the horse
        (graph.edge_index.t() == torch.tensor([1, 2])).all(1, True)
        * torch.tensor([name == "riding" for name in model.names.predicates]).float()
    ]
    assert (recall((100, 100)), recall(None)) == (1, 0)


def crowded_images(count):
    rng, images = random.Random(0), []
    for number in range(count):
        image = AnnotatedImage(str(number))
        for _ in range(boxes := rng.randint(2, 7)):
            x, y = rng.randrange(0, 60, 10), rng.randrange(0, 60, 10)
            image.add_box((x, y, x + 30, y + 40), rng.choice(["person", "horse"]))
        for _ in range(4):
            subject, obj = rng.sample(range(boxes), 2)
            image.triples.append((subject, rng.choice(["riding", "leading"]), obj))
        images.append(image)
    return images


@pytest.mark.slow
def test_predcls_ranks_all_pairs_and_ignores_the_batch_size(model, monkeypatch):
    monkeypatch.setattr("relgraph.relations.model.NUMBERS_AT_ONCE", 7 * 128)  # 7 pairs
    images, results = crowded_images(21), []
    for size in (1, 4, 21):
        evaluation = Evaluation(model, [5])
        for start in range(0, 21, size):
            evaluation.update(images[start : start + size])
        results.append(evaluation.result())
    assert results[0] == results[1] == results[2]

    model.network.double()
    scorers = {
        "motifs": lambda g: torch.cat(list(model.probabilities(g))),
        "frequency": lambda g: model.frequencies.probabilities(g.label, g.edge_index),
    }
    truths = [model.label_map.graph(image) for image in images]
    found = [Data(xyxy=t.xyxy, label=t.label, edge_index=all_pairs(t.num_nodes)) for t in truths]
    for scorer, score in scorers.items():
        scenes = list(zip(truths, found, map(score, found), strict=True))
        for name, constrained in (("graph_constraint", True), ("no_constraint", False)):
            row = results[0]["predcls"][name][scorer]
            expected = plain_recall(scenes, 2, 5, constrained)
            assert tuple(row.values()) == pytest.approx((*expected, harmonic_mean(expected)))
            each = [p["predcls"][name][scorer]["R@5"] for p in results[0]["per_predicate"].values()]
            assert mean(each) == pytest.approx(row["mR@5"])


def test_mean_recall_leaves_out_the_models_predicates_that_the_truth_lacks(model):
    images = crowded_images(5)
    for image in images:
        image.triples = [(s, "riding", o) for s, _, o in image.triples]
    evaluation = Evaluation(model, [100])
    evaluation.update(images)
    assert evaluation.result()["predcls"]["no_constraint"]["motifs"]["mR@100"] == 1


def test_a_metric_that_is_listed_is_reported(model, monkeypatch):
    class Images:
        def __init__(self, ks):
            self.images = 0

        def update(self, truth, found):
            self.images += 1

        def result(self):
            return {"images": self.images}

        def of_predicate(self, number):
            return {"number": number}

    monkeypatch.setitem(RANKING_METRICS, "counted", Images)
    evaluation = Evaluation(model, [5])
    evaluation.update(crowded_images(3))
    result = evaluation.result()
    assert result["predcls"]["counted"] == {"motifs": {"images": 3}, "frequency": {"images": 3}}
    assert result["per_predicate"]["riding"]["predcls"]["counted"]["motifs"] == {"number": 1}


PERSON, HORSE = (10, 0, 30, 40), (0, 25, 40, 65)


@pytest.mark.parametrize(
    ("detections", "recalls"),
    [
        ([(PERSON, 0, 0.9), (HORSE, 1, 0.9)], [1, 1]),
        ([(PERSON, 2, 0.9), (HORSE, 1, 0.9)], [0, 0]),  # the wrong class
        ([(PERSON, 0, 0.9), ((0, 45, 40, 85), 1, 0.9)], [0, 0]),  # an IoU of a third
        ([(PERSON, 0, 0.1), (HORSE, 1, 0.9), ((30, 0, 50, 40), 0, 0.9)], [0, 1]),  # outranked
        ([], [0, 0]),
    ],
)
def test_sgdet_on_a_photo_twice_the_annotated_size(tmp_path, model, detections, recalls):
    Image.new("RGB", (200, 200)).save(tmp_path / "a.png")
    boxes, label, score = ([row[n] for row in detections] for n in range(3))
    found = make_graph(
        "a",
        (200, 200),
        2.0 * torch.tensor(boxes).view(-1, 4),
        torch.tensor(label, dtype=torch.long),
        ("Person", "horse", "gizmo"),
        score=torch.tensor(score),
    )
    evaluation = Evaluation(model, [1, 50], PhotoFolder(tmp_path), lambda photo: found)
    scene = [PERSON, HORSE], ["person", "horse"], [(0, "riding", 1)]
    evaluation.update([AnnotatedImage(name, *scene, size=(100, 100)) for name in "ab"])
    result = evaluation.result()
    row = result["sgdet"]["graph_constraint"]["motifs"]
    assert [row["R@1"], row["R@50"]] == recalls
    assert (result["images"], result["without_photo"]) == (1, 1)


@pytest.mark.parametrize(
    ("edges", "recalls"),
    [
        ([(0, 1, "riding", 0.2)], [1, 1]),
        ([(0, 1, "riding", 0.2), (1, 0, "riding", 0.3)], [0, 1]),  # outranked
        ([(0, 1, "leading", 0.9)], [0, 0]),
        ([], [0, 0]),  # pruned, or under the threshold
    ],
)
def test_sgdet_as_shipped_scores_the_graphs_own_edges(tmp_path, model, edges, recalls):
    Image.new("RGB", (100, 100)).save(tmp_path / "a.png")
    boxes = torch.tensor([PERSON, HORSE]).float()
    graph = make_graph("a", (100, 100), boxes, torch.arange(2), ("person", "horse"))
    pairs = torch.tensor([edge[:2] for edge in edges]).long().view(-1, 2).t()
    predicate = torch.tensor([model.names.predicates.index(edge[2]) for edge in edges]).long()
    set_edges(graph, pairs, predicate, model.names.predicates, torch.tensor([e[3] for e in edges]))
    evaluation = Evaluation(model, [1, 50], PhotoFolder(tmp_path), lambda photo: graph)
    scene = [PERSON, HORSE], ["person", "horse"], [(0, "riding", 1)]
    evaluation.update([AnnotatedImage("a", *scene, size=(100, 100))])
    rows = evaluation.result()["sgdet"]
    assert [rows["as_shipped"]["motifs"][key] for key in ("R@1", "R@50")] == recalls
    assert rows["graph_constraint"]["motifs"]["R@1"] == 1
    assert rows["as_shipped"]["frequency"] == rows["graph_constraint"]["frequency"]


@pytest.mark.slow
def test_the_tables_show_what_the_json_holds(cli, relation_run, relation_file):
    command = ["relgraph", "eval", relation_run, "--relations", relation_file, "--k", 1]
    result = json.loads(cli(*command, "--json").out)
    lines = [line.split() for line in cli(*command, "--per-predicate").out.splitlines()]
    baseline = result["predcls"]["graph_constraint"]["frequency"]
    recall, f1 = (f"{100 * baseline[key]:.1f}" for key in ("R@1", "F1@1"))
    assert ["frequency", recall, "50.0", f1] in lines
    assert ["riding", str(result["per_predicate"]["riding"]["triples"])] in [x[:2] for x in lines]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--k 0", "above 0"),
        ("--balance 2", "between 0 and 1"),
        ("--regions.size 64", "needs --photos"),
        ("--exclude nothing.txt", "nothing.txt: No such file"),
    ],
)
def test_mistakes(cli, relation_run, relation_file, flags, message):
    command = ["relgraph", "eval", relation_run, "--relations", relation_file, *flags.split()]
    assert message in cli(*command, status=1).err
