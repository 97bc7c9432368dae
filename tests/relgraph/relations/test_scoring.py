"""``relgraph score``. Each format's truth is scored in ``tests/relgraph/io/``."""

import json
import random
from statistics import harmonic_mean, mean

import numpy as np
import pytest
from PIL import Image
from torch_geometric.data import Batch

import relgraph
from relgraph import InputError, score
from relgraph.intervals import bootstrap_shares
from relgraph.io.graph_records import graph_from_dict
from relgraph.io.relations.benchmark import resized_size

CLASSES, PREDICATES = ["man", "horse", "hat"], ["on", "riding", "wearing", "near"]
SIZES = {(400, 300): (800, 600), (250, 500): (500, 1000)}  # and as the benchmark resizes them
MAN, HORSE = ("man", [10, 0, 30, 40]), ("horse", [0, 25, 40, 65])


def record(image_id, boxes, relations, size=(100, 100)):
    keys = ("subject", "predicate", "object", "score")
    return {
        "image_id": image_id,
        "width": size[0],
        "height": size[1],
        "boxes": [{"label": label, "xyxy": xyxy} for label, xyxy in boxes],
        "relations": [dict(zip(keys, row, strict=False)) for row in relations],
    }


def dump(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def seeded_case():
    """True images, training triples, and the benchmark's predictions in the resized photos."""
    rng, truth, rows = random.Random(0), [], {}
    for number in range(30):
        size = rng.choice([*SIZES])
        corners = [(rng.randrange(150), rng.randrange(150)) for _ in range(5)]
        boxes = [(rng.choice(CLASSES), [x, y, x + 60, y + 80]) for x, y in corners]
        ends = [rng.sample(range(5), 2) for _ in range(rng.randint(1, 6))]
        triples = [(s, rng.choices(PREDICATES, [8, 4, 2, 1])[0], o) for s, o in ends]
        truth.append(record(f"{number}.jpg", boxes, triples, size))
        found = boxes + rng.choices(boxes, k=3)
        pairs = [[s, o] for s in range(8) for o in range(8) if s != o]
        rows[number] = {
            "bbox": [[2 * max(n + rng.uniform(-14, 14), 0) for n in box] for _, box in found],
            "bbox_labels": [1 + CLASSES.index(label) for label, _ in found],
            "bbox_scores": [rng.uniform(0.2, 1) for _ in found],
            "rel_pairs": pairs,
            "rel_all_scores": [[rng.random() / 5 for _ in range(5)] for _ in pairs],
        }
    seen = [(s, p, o) for s in CLASSES for p in PREDICATES for o in CLASSES if rng.random() < 0.6]
    return truth, seen, rows


def write_benchmark(folder, rows, files=None):
    info = {"idx_to_files": files or [f"/home/me/custom_images/{n}.jpg" for n in rows]}
    info["ind_to_classes"] = ["__background__", *CLASSES]
    info["ind_to_predicates"] = ["__background__", *PREDICATES]
    dump(folder / "custom_data_info.json", info)
    return dump(folder / "custom_prediction.json", rows)


def offers(row):
    """Every scored triple of one of the benchmark's images."""
    return [
        (s, predicate, o, row["bbox_scores"][s] * row["bbox_scores"][o] * chance)
        for (s, o), chances in zip(row["rel_pairs"], row["rel_all_scores"], strict=True)
        for predicate, chance in zip(PREDICATES, chances[1:], strict=True)
    ]


def overlap(a, b):
    width, height = (min(a[n + 2], b[n + 2]) - max(a[n], b[n]) + 1 for n in (0, 1))
    shared = max(width, 0) * max(height, 0)
    return shared / (sum((x2 - x1 + 1) * (y2 - y1 + 1) for x1, y1, x2, y2 in (a, b)) - shared)


def plain_scores(truth, seen, rows, k, constrained):
    recalls, zero_shot, by_predicate = [], [], {}
    for image, row in zip(truth, rows.values(), strict=True):
        ranked, pairs = [], set()
        for s, p, o, _ in sorted(offers(row), key=lambda offer: -offer[3]):
            if not (constrained and (s, o) in pairs):
                ranked.append((s, p, o))
            pairs.add((s, o))
        same = {
            (i, j)
            for i, box in enumerate(image["boxes"])
            for j, (label, xyxy) in enumerate(zip(row["bbox_labels"], row["bbox"], strict=True))
            if box["label"] == CLASSES[label - 1]
            and overlap(box["xyxy"], [side / 2 for side in xyxy]) >= 0.5
        }
        hits = []
        for s, p, o in map(dict.values, image["relations"]):
            hit = any(p == q and (s, a) in same and (o, b) in same for a, q, b in ranked[:k])
            hits.append((hit, p, (image["boxes"][s]["label"], p, image["boxes"][o]["label"])))
        recalls.append(mean(hit for hit, _, _ in hits))
        if unseen := [hit for hit, _, triple in hits if triple not in seen]:
            zero_shot.append(mean(unseen))
        for predicate in {p for _, p, _ in hits}:
            recall = mean(hit for hit, p, _ in hits if p == predicate)
            by_predicate.setdefault(predicate, []).append(recall)
    both = mean(recalls), mean(map(mean, by_predicate.values()))
    return [*both, harmonic_mean(both), mean(zero_shot)]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder, (truth, seen, rows) = tmp_path_factory.mktemp("case"), seeded_case()
    box = [0, 0, 9, 9]
    train = [record(n, [(s, box), (o, box)], [(0, p, 1)]) for n, (s, p, o) in enumerate(seen)]
    dump(folder / "truth" / "train.json", train)
    dump(folder / "truth" / "test.json", truth)
    write_benchmark(folder / "benchmark", rows)
    for (number, row), image in zip(rows.items(), truth, strict=True):
        boxes = zip((CLASSES[n - 1] for n in row["bbox_labels"]), row["bbox"], strict=True)
        size = SIZES[image["width"], image["height"]]
        graph = record(f"{number}.png", boxes, offers(row), size)
        dump(folder / "graphs" / f"{number}.json", graph)
    return folder


@pytest.mark.parametrize("source", ["graphs", "benchmark", "benchmark/custom_prediction.json"])
def test_scores_equal_a_plain_loop(case, source):
    result, parts = score(case / source, case / "truth", k=[5, 40]), seeded_case()
    for name, constrained in (("graph_constraint", True), ("no_constraint", False)):
        for k in (5, 40):
            expected = plain_scores(*parts, k, constrained)
            assert 0 < min(expected) <= max(expected) < 1
            found = [result[name][f"{key}@{k}"] for key in ("R", "mR", "F1", "zR")]
            assert found == pytest.approx(expected)


def test_scores_are_those_that_scene_graph_benchmarks_evaluator_gave(case):
    result = score(case / "benchmark", case / "truth")
    keys = [f"{name}@{k}" for name in ("R", "mR", "zR") for k in (20, 100)]
    theirs = {
        "graph_constraint": [0.21889, 0.47833, 0.16859, 0.40903, 0.23485, 0.57197],
        "no_constraint": [0.24333, 0.715, 0.23196, 0.7229, 0.31061, 0.64015],
    }
    for name, values in theirs.items():
        assert [result[name][key] for key in keys] == pytest.approx(values, abs=1e-5)


@pytest.mark.parametrize(
    ("size", "resized"),
    [((640, 480), (800, 600)), ((333, 500), (600, 900)), ((1024, 431), (1000, 421))],
)
def test_the_benchmarks_resizing(size, resized):
    assert resized_size(size, 600, 1000) == resized


def test_the_command_prints_the_json_as_a_table(cli, case):
    command = ["relgraph", "score", case / "graphs", "--relations", case / "truth", "--k", 10]
    result = json.loads(cli(*command, "--json").out)
    assert result == score(case / "graphs", case / "truth", k=[10])
    lines = cli(*command, "--per-predicate").out.splitlines()
    lines = [line.replace("(", " ").replace(")", "").split() for line in lines]
    for key in ("R@10", "mR@10", "F1@10", "zR@10"):
        cells = [key]
        for row in (result["graph_constraint"], result["no_constraint"]):
            assert row[f"{key}_low"] < row[key] < row[f"{key}_high"]
            value, low, high = (f"{100 * row[key + end]:.1f}" for end in ("", "_low", "_high"))
            cells += [value, low, "to", high]
        assert cells in lines
    assert ["near", str(result["per_predicate"]["near"]["triples"])] in [x[:2] for x in lines]


def test_the_interval_of_a_mean_is_two_standard_errors_each_way():
    values = np.random.default_rng(1).random((400, 1))
    ends = bootstrap_shares(lambda counts: counts @ values / 400, 400)[:, 0]
    assert ends - values.mean() == pytest.approx(np.array([-1.96, 1.96]) * values.std() / 20, 0.1)


def test_the_interval_of_mean_recall_holds_its_figure_with_many_rare_predicates(tmp_path):
    truth = [record(n, [MAN, HORSE], [(0, "on", 1), (1, f"p{n}", 0)]) for n in range(60)]
    found = [graph_from_dict(record(n, [MAN, HORSE], [(0, "on", 1)])) for n in range(60)]
    row = score(found, dump(tmp_path / "a.json", truth))["graph_constraint"]
    assert row["mR@20_low"] < row["mR@20"] == pytest.approx(1 / 61) and row["mR@20_high"] > 1 / 61


@pytest.fixture
def truth(tmp_path):
    rides = (0, "riding", 1)
    images = [
        record("a.jpg", [MAN, HORSE], [rides, rides, (0, "sit_on", 1), (1, "under", 0)]),
        record("b.jpg", [MAN, ("zebra", HORSE[1])], [rides]),
        record("c.jpg", [MAN], []),
    ]
    return dump(tmp_path / "truth.json", images)


def test_what_the_two_sides_do_not_share_is_said_and_counts_as_missed(cli, truth, tmp_path):
    triples = [(0, "Riding", 1, 0.9), (0, "sit on", 1, 0.5), (0, "wearing", 2, 0.4)]
    found = [record("a.jpg", [("Man", MAN[1]), HORSE, ("hat", MAN[1])], triples)]
    found += [record(name, [MAN], []) for name in ("c.jpg", "z.jpg")]
    result = score(dump(tmp_path / "found.json", found), truth)
    assert result["no_constraint"]["R@20"] == (3 / 4 + 0) / 2
    assert result["graph_constraint"]["R@20"] == (2 / 4 + 0) / 2
    assert "zR@20" not in result["no_constraint"]
    del result["no_constraint"], result["graph_constraint"], result["per_predicate"]
    assert result == {
        "split": "all",
        "images": 2,
        "triples": 5,
        "repeated_triples": 1,
        "without_prediction": ["b.jpg"],
        "without_truth": ["z.jpg"],
        "only_in_truth": {"classes": ["zebra"], "predicates": ["under"], "triples": 2},
        "only_in_predictions": {"classes": ["hat"], "predicates": ["wearing"]},
    }
    text = cli("relgraph", "score", tmp_path / "found.json", "--relations", truth).out
    for words in ("b.jpg", "z.jpg", "zebra", "under", "hat", "wearing", "again: 1", "--train"):
        assert words in text


def test_a_triple_takes_one_rank_however_often_and_in_whichever_direction_it_is_stored(truth):
    triples = [(0, "riding", 1, 0.9), (0, "riding", 1, 0.8), (1, "under", 0, 0.1)]
    graph = relgraph.AddDirections()(graph_from_dict(record("a", [MAN, HORSE], triples)))
    assert score(graph, truth, k=[2])["no_constraint"]["R@2"] == 3 / 4 / 2


def test_training_triples_and_left_out_images_come_from_flags(cli, truth, tmp_path):
    train = dump(tmp_path / "seen.json", [record("x", [MAN, HORSE], [(0, "riding", 1)])])
    (tmp_path / "out.txt").write_text("b.jpg")
    flags = ["--relations", truth, "--train", train, "--exclude", tmp_path / "out.txt", "--json"]
    result = json.loads(cli("relgraph", "score", truth, *flags).out)
    assert (result["images"], result["zero_shot_triples"]) == (1, 2)
    assert result["graph_constraint"]["zR@20"] == 0.5  # "riding" has the pair that "sit on" needs


def test_a_number_is_an_id_and_a_file_name_is_a_photo(cases):
    folder = cases / "h5-file-name/data"  # its images 0, 1 and 2 have the photos 1, 2 and 3
    dataset = relgraph.RelationDataset(folder)
    *_, last = graphs = list(dataset)
    for graph in graphs:
        graph.image_id = f"{int(graph.image_id) + 1}.jpg"
    assert score(graphs, folder)["no_constraint"]["R@20"] == 1
    assert "2" not in score(last, folder)["without_prediction"]


def test_score_and_eval_agree_on_a_models_graphs(relation_run, relation_file, tmp_path):
    content = json.loads(relation_file.read_text())
    for row in content["annotations"]:
        row["bbox"][2] += 12  # so that they are not the training images
    truth, graphs = dump(tmp_path / "a.json", content), []
    for true in relgraph.RelationDataset(truth):
        names = [true.names.classes[n] for n in true["box"].label]
        graphs.append(
            relgraph.graph_from_boxes(true["box"].xyxy, names, (200, 200), model=relation_run)
        )
        graphs[-1].image_id = true.image_id
    ours = score(graphs, truth, k=[1])["graph_constraint"]
    evals = relgraph.evaluate(truth, model=relation_run, k=[1])["predcls"]["graph_constraint"]
    assert {key: ours[key] for key in evals["motifs"]} == pytest.approx(evals["motifs"])
    assert ours["R@1"] > 0


ROW = {
    "bbox": [[60, 0, 180, 240], [0, 150, 240, 390]],
    "bbox_labels": [1, 2],
    "bbox_scores": [0.9, 0.8],
    "rel_pairs": [[0, 1]],
    "rel_labels": [2],
    "rel_scores": [0.5],
    "rel_all_scores": [[0.2, 0.1, 0.5, 0.1, 0.1]],
}


def test_the_benchmarks_boxes_need_a_size_and_the_right_resizing(relation_file, tmp_path, caplog):
    content = json.loads(relation_file.read_text())
    for row, box in zip(content["annotations"], ([10, 0, 20, 40], [0, 25, 40, 40]), strict=False):
        row |= {"bbox": box, "category_id": 7}
    content["rel_annotations"] = [content["rel_annotations"][0] | {"predicate_id": 1}]
    truth = dump(tmp_path / "truth.json", content)
    file = write_benchmark(tmp_path / "found", {0: ROW | {"bbox_labels": [2, 2]}})
    with pytest.raises(InputError, match=r"states no size for .*0\.jpg; give --photos"):
        score(file, truth)
    Image.new("RGB", (100, 100)).save(tmp_path / "0.png")
    assert score(file, truth, photos=tmp_path)["graph_constraint"]["R@20"] == 1
    assert "--resized" not in caplog.text
    assert score(file, truth, photos=tmp_path, resized=(300, 500))["graph_constraint"]["R@20"] == 0
    assert "reach beyond photos that were resized to 300" in caplog.text


def test_a_resizing_that_is_too_large_is_noticed(case, caplog):
    score(case / "benchmark", case / "truth", resized=(800, 1333))
    assert "no box comes near" in caplog.text


def test_a_benchmark_file_by_another_name_in_pixels_and_with_best_predicates_only(truth, tmp_path):
    row = {key: ROW[key] for key in ROW if key != "rel_all_scores"} | {"bbox": [MAN[1], HORSE[1]]}
    rows = {0: row | {"rel_labels": [1]}, 1: {key: [] for key in ROW}}
    file = write_benchmark(tmp_path / "found", rows, ["a.jpg", "b.jpg"])
    assert score(file, truth, resized=(0, 0))["no_constraint"]["R@100"] == 0
    file = dump(file.with_name("motifs.json"), rows | {0: row})
    result = score(file, truth, resized=(0, 0))
    assert (result["no_constraint"]["R@100"], result["without_prediction"]) == (1 / 4, [])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox_labels": [1, 9]}, "class 9 is not listed"),
        ({"bbox_scores": [1]}, r"bbox_scores has the shape \[1\], not \[2\]"),
        ({"bbox_scores": [1, None]}, "bbox_scores has a number that is missing"),
        ({"bbox": [[9, 9, 1, 1], [0, 0, 1, 1]]}, "not x1, y1, x2, y2"),
        ({"rel_pairs": [[0, 2]]}, "not one of the 2"),
        ({"rel_pairs": [[0, "man"]]}, "rel_pairs is not a table of numbers"),
        ({"rel_all_scores": [[0.5, 0.5]]}, r"not \[1, 5\]"),
    ],
)
def test_a_corrupt_benchmark_image_is_named_or_counts_as_missed(truth, tmp_path, change, message):
    file = write_benchmark(tmp_path / "found", {0: ROW, 1: ROW | change}, ["a.jpg", "b.jpg"])
    with pytest.raises(InputError, match=rf"custom_prediction\.json, image 1: .*{message}"):
        score(file, truth)
    assert score(file, truth, skip_corrupt=True)["without_prediction"] == ["b.jpg"]


def test_mistakes(truth, tmp_path):
    graph, other = (graph_from_dict(record(name, [MAN], [])) for name in ("a.jpg", "q.jpg"))
    guessed = dump(tmp_path / "guessed.json", [record("a", [MAN, HORSE], [(0, "on", 1, 0.5)])])
    for arguments, options, message in [
        ((graph, truth), {"k": [0]}, "above 0"),
        ((graph, truth), {"split": "test"}, "truth.json: has no test split"),
        ((graph, truth), {"resized": (1000, 600)}, "a short side and then a long one"),
        ((graph, truth), {"train": guessed}, "has no training triples"),
        ((graph, guessed), {}, "has no relations. Left out 1 relations that are a model's guesses"),
        (([graph, graph], truth), {}, "a.jpg has two predictions"),
        ((other, truth), {}, "none of the predicted images, such as q.jpg; its own are like a.jpg"),
        (([], truth), {}, "hold no images"),
        (([{}], truth), {}, "must be paths or scene graphs"),
        ((Batch.from_data_list([graph, graph]), truth), {}, "to_data_list"),
        ((tmp_path / "none", truth), {}, "none: no such file"),
        ((dump(tmp_path / "x" / "a.json", {0: ROW}), truth), {}, "needs custom_data_info.json"),
    ]:
        with pytest.raises(InputError, match=message):
            score(*arguments, **options)
