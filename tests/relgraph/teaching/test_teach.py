"""Teaching a made-up subject to the real starters."""

import json
import logging
import shutil

import pytest
import torch
from PIL import Image

import relgraph
from captioning.caption_job import DEMO_PHOTO
from relgraph import EDGE, InputError, SceneGraphGenerator
from relgraph.geometry import iou
from relgraph.graph import box_names
from relgraph.graph_rows import graph_to_dict
from relgraph.relations.model import STARTER
from relgraph.relations.taught_report import as_markdown
from relgraph.runs.tensors import load_tensors
from relgraph.runs.terms import run_terms
from relgraph.selection import summarise
from relgraph.teaching.examples import Viewer
from relgraph.teaching.labels import read_labels
from relgraph.teaching.objects import learn_objects

pytestmark = [pytest.mark.hub, pytest.mark.usefixtures("hub")]


def write_graphs(folder, graphs):
    folder.mkdir(exist_ok=True)
    for graph in graphs:
        (folder / f"{graph['image_id']}.json").write_text(json.dumps(graph))
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory, write_parts):
    root = tmp_path_factory.mktemp("teach")
    write_graphs(root / "graphs", write_parts(root / "photos", range(6)))
    write_graphs(root / "truth", write_parts(root / "new", [20, 21]))
    return root


@pytest.fixture(scope="module")
def report(root):
    return relgraph.teach(root / "graphs", root / "photos", root / "run")


@pytest.fixture(scope="module")
def run(root, report):
    return root / "run"


@pytest.fixture(scope="module")
def generator(run):
    return SceneGraphGenerator(run)


@pytest.fixture(scope="module")
def everyday(root, run):
    copy = shutil.copytree(run, root / "everyday")
    relgraph.teach(root / "graphs", root / "photos", copy, everyday=True)
    return copy


def likely(graph):
    return [name for name, s in zip(box_names(graph), graph["box"].score, strict=True) if s > 0.4]


@pytest.mark.parametrize("photo", ["20.png", "21.png"])
def test_a_new_photo_gets_the_taught_boxes_and_the_one_true_relation(root, generator, photo):
    graph, truth = (
        generator(root / "new" / photo),
        relgraph.load_graph(root / f"truth/{photo}.json"),
    )
    assert sorted(likely(graph)) == ["O-Ring", "O-Ring", "dax", "dax"]
    [triplet] = relgraph.triplets(graph)
    assert triplet[:3] == ("O-Ring", "crowns", "dax")
    assert iou(graph["box"].xyxy[list(triplet.boxes)], truth["box"].xyxy[:2]).min() > 0.7
    assert len(summarise(graph, 6).names) == 4
    assert not graph["box"].stated.any()


def test_the_report_has_held_out_scores_from_before_and_after(report):
    assert report["names"]["dax"] | {"before": 0, "after": 0} == {
        "boxes": 12,
        "photos": 6,
        "before": 0,
        "after": 0,
    }
    assert report["mean_ap"]["before"] < 0.5 < 0.9 < report["mean_ap"]["after"]
    assert report["recall"]["before"] < 0.5 < report["recall"]["after"]
    assert report["need_examples"] == []


def test_a_name_in_one_photo_scores_nothing_when_that_is_held_out(root, run, tmp_path, cli):
    graphs = [json.loads(file.read_text()) for file in sorted((root / "graphs").iterdir())]
    graphs[0]["boxes"].append({"label": "wug", "xyxy": [0, 440, 100, 512]})
    labels, out = write_graphs(tmp_path / "graphs", graphs), shutil.copytree(run, tmp_path / "run")
    flags = [labels, "--photos", root / "photos", "--out", out]
    assert "was taught from" in cli("relgraph", "teach", *flags, status=1).err
    assert (out / "weights.safetensors").read_bytes() == (run / "weights.safetensors").read_bytes()
    printed = cli("relgraph", "teach", *flags, "--overwrite").out
    assert "These need more examples: wug." in printed
    assert ["1", "1", "0", "0", "wug"] in [line.split() for line in printed.splitlines()]


def test_a_second_round_looks_only_at_new_photos_and_forgets_removed_ones(
    root, run, tmp_path, caplog
):
    out = shutil.copytree(run, tmp_path / "run")
    caplog.set_level(logging.INFO, "relgraph")
    photos = [*sorted((root / "photos").iterdir())[2:], root / "new" / "20.png"]
    relgraph.teach([root / "graphs", root / "truth"], photos, out)
    assert "learning from 5 photos, of which 1 are new" in caplog.text
    assert len(list((out / "stores" / "seen").iterdir())) == 5


def test_a_round_that_is_stopped_leaves_the_earlier_model(root, run, tmp_path):
    def stop(doing, done, total):
        if doing == "learning" and done == 2:
            raise KeyboardInterrupt

    out = shutil.copytree(run, tmp_path / "run")
    with pytest.raises(KeyboardInterrupt):
        relgraph.teach(root / "graphs", root / "photos", out, everyday=True, progress=stop)
    for name in ("weights.safetensors", "config.yaml", "labels.json"):
        assert (out / name).read_bytes() == (run / name).read_bytes()


def test_no_other_run_or_folder_is_replaced(root, run, relation_run, tmp_path):
    relgraph.export(run, tmp_path / "shared")
    for out in relation_run, root / "photos", tmp_path / "shared":
        with pytest.raises(InputError, match="exists and is not a taught run"):
            relgraph.teach(root / "graphs", root / "photos", out, overwrite=True)


def test_unmarked_boxes_of_a_partly_reviewed_photo_are_not_learnt_as_absent(root, run):
    viewer = Viewer(run / "stores" / "seen", "auto")
    examples = list(map(viewer.example, read_labels([root / "graphs"], [root / "photos"]).photos))

    def unmarked_scores(complete):
        for example in examples[2:]:
            example.xyxy, example.label = example.xyxy[:1], example.label[:1]
            example.complete = complete
        logits, _ = learn_objects(examples, torch.zeros(2, 2, 512))(last.proposals, last.x.float())
        return logits[iou(last.proposals.xyxy, bar) > 0.5, 0].max().sigmoid()

    last = examples[-1]
    bar = last.xyxy[1]
    assert unmarked_scores(complete=True) < 0.3 < 0.5 < unmarked_scores(complete=False)


def test_with_everyday_things_another_photo_gets_the_starters_graph(everyday, root):
    ours, starters = (relgraph.graph_from_photo(DEMO_PHOTO, model=m) for m in (everyday, None))
    assert box_names(ours) == box_names(starters)
    assert [t[:3] for t in relgraph.triplets(ours, top=None)] == [
        t[:3] for t in relgraph.triplets(starters, top=None)
    ]
    assert torch.allclose(ours[EDGE].score, starters[EDGE].score, atol=1e-4)
    own = relgraph.graph_from_photo(root / "new" / "20.png", model=everyday)
    assert relgraph.triplets(own)[0][:3] == ("O-Ring", "crowns", "dax")


def test_without_them_it_finds_nothing_there_but_still_relates_other_names(generator, run):
    assert likely(generator(DEMO_PHOTO)) == []
    given = [[180, 40, 300, 260], [90, 130, 430, 400]], ["person", "horse"], (640, 480)
    ours, starters = (relgraph.graph_from_boxes(*given, model=model) for model in (run, None))
    assert relgraph.triplets(starters)
    assert relgraph.triplets(ours) == relgraph.triplets(starters)


def test_names_and_predicates_choose_among_the_taught_and_add_others(root, run):
    photo = root / "new" / "20.png"
    assert likely(relgraph.graph_from_photo(photo, model=run, names=["o-ring"])) == ["O-Ring"] * 2
    assert "man" in box_names(
        relgraph.graph_from_photo(DEMO_PHOTO, model=run, names=["dax", "man"])
    )
    graph = relgraph.graph_from_photo(photo, model=run, predicates=["eating", "crowns"])
    assert relgraph.triplets(graph)[0][:3] == ("O-Ring", "crowns", "dax")
    graph = relgraph.graph_from_photo(photo, model=run, rename={"dax": "bar"})
    assert relgraph.triplets(graph)[0][:3] == ("O-Ring", "crowns", "bar")
    assert len(summarise(graph, 0).names) == 4
    graph = relgraph.graph_from_photo(photo, model=run, names=["o-ring", "bar=dax"])
    assert relgraph.triplets(graph)[0][:3] == ("O-Ring", "crowns", "bar")
    with pytest.raises(InputError, match=r"taught with regions\.size 512"):
        SceneGraphGenerator(run, preset="fast")


def test_the_export_gives_the_same_graph_with_a_card_and_no_path(root, run, generator, tmp_path):
    relgraph.export(run, out := tmp_path / "shared")
    photo = root / "new" / "20.png"
    ours = graph_to_dict(relgraph.graph_from_photo(photo, model=out))
    assert ours == graph_to_dict(generator(photo))
    card = (out / "README.md").read_text()
    assert "| O-Ring | 12 | 6 |" in card
    assert run_terms(STARTER)[0] in card
    assert not (out / "stores").exists()
    assert not any(str(root).encode() in file.read_bytes() for file in out.iterdir())


def test_what_a_taught_run_stores_is_as_released(run):
    """It is too large for a fixture. A change here needs a migration."""
    record = json.loads((run / "labels.json").read_text())["taught"]
    assert " ".join(record) == "names left_to_namer predicates relates base_predicates threshold"
    weights = load_tensors(run / "weights.safetensors")
    assert {key: list(x.shape) for key, x in weights.items() if not key.startswith("network.")} == {
        "objects.queries": [2, 2, 512],
        "objects.trust": [2, 2],
        "objects.weight": [2, 1295],
        "objects.bias": [2],
        "objects.centre": [2, 1295],
        "objects.reach": [2],
        "objects.max_shared": [2],
        "objects.correction": [2, 528, 4],
        "objects.calibration": [2, 2],
        "predicates.vectors": [1, 768],
        "predicates.trust": [1, 4],
        "predicates.weight": [1, 279],
        "predicates.bias": [1],
    }


def test_a_name_stays_text_in_the_card(report):
    hostile = report | {"names": {"<b>|[x](y)": report["names"]["dax"]}, "need_examples": ["<i>"]}
    card = as_markdown(hostile)
    assert not {"<", "["} & set(card)
    assert {line.count("|") for line in card.splitlines()} == {0, 6}


def test_it_serves_in_eval_and_in_training(root, run, tmp_path, cli):
    result = relgraph.evaluate(root / "truth", model=run, photos=root / "new")
    assert result["sgdet"]["as_shipped"]["motifs"]["R@20"] == 1
    assert result["predicate_detection"]["motifs"]["recall"] == 1
    with pytest.raises(InputError, match="trained on all of its images"):
        relgraph.evaluate(root / "graphs", model=run)
    flags = ["--relations", root / "graphs", "--out", tmp_path / "run", "--xe.epochs", 1]
    cli("relgraph", "train", "--config", "motifs", "--init", run, *flags)
    assert run_terms(STARTER)[0] in run_terms(tmp_path / "run")


def test_accepted_everyday_drafts_leave_the_starters_in_charge(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    demo, graphs = Image.open(DEMO_PHOTO), []
    for margin in range(0, 40, 10):
        demo.crop((margin, 0, 512, 512 - margin)).save(photo := photos / f"{margin}.png")
        graph = graph_to_dict(whole := relgraph.graph_from_photo(photo))
        shown = [(*t.boxes, t.predicate) for t in relgraph.triplets(whole)]
        relations = [{"subject": s, "predicate": p, "object": o} for s, o, p in shown]
        boxes = [{"label": box["label"], "xyxy": box["xyxy"]} for box in graph["boxes"]]
        graphs.append(graph | {"boxes": boxes, "relations": relations, "reviewed": True})
    labels = write_graphs(tmp_path / "graphs", graphs)
    report = relgraph.teach(labels, photos, tmp_path / "run", everyday=True)
    assert report["mean_ap"] == report["recall"] == {"before": 1, "after": 1}
    ours, starters = (
        relgraph.graph_from_photo(DEMO_PHOTO, model=model) for model in (tmp_path / "run", None)
    )
    assert graph_to_dict(ours)["boxes"] == graph_to_dict(starters)["boxes"]
    assert [t[:3] for t in relgraph.triplets(ours)] == [t[:3] for t in relgraph.triplets(starters)]
