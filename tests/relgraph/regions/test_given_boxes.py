"""``graph_from_boxes`` takes other libraries' results. The stand-ins have their classes' fields."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from relgraph import InputError, graph_from_boxes, load_graph, save_graph, triplets
from relgraph.graph_rows import graph_to_dict

BOXES, SIZE = [[20, 0, 40, 40], [10, 25, 50, 65]], (100, 70)
NAMES, NUMBERS, SCORES = ["person", "horse"], [0, 2], [0.75, 1.0]
CLASSES = {0: "person", 1: "kite", 2: "horse"}
ROWS = [
    {"score": score, "label": name, "box": {"xmin": x1, "ymin": y1, "xmax": x2, "ymax": y2}}
    for score, name, (x1, y1, x2, y2) in zip(SCORES, NAMES, BOXES, strict=True)
]


def supervision(**changes):
    fields = {"xyxy": BOXES, "confidence": SCORES, "class_id": NUMBERS}
    fields = {key: np.array(value) for key, value in fields.items()}
    return SimpleNamespace(**fields | {"data": {"class_name": np.array(NAMES)}} | changes)


def ultralytics(kind="boxes"):
    columns = {"xyxy": BOXES, "conf": SCORES, "cls": NUMBERS}
    columns = {key: torch.tensor(value).float() for key, value in columns.items()}
    parts = {"boxes": None, "obb": None, kind: SimpleNamespace(**columns, orig_shape=SIZE[::-1])}
    return SimpleNamespace(**parts, names=CLASSES, orig_shape=SIZE[::-1])


def processed(**changes):
    """As outside ``no_grad``, and in half precision."""
    boxes, scores = (
        torch.tensor(values, dtype=torch.bfloat16, requires_grad=True) for values in (BOXES, SCORES)
    )
    return {"boxes": boxes, "scores": scores, "labels": torch.tensor(NUMBERS)} | changes


@pytest.mark.parametrize(
    ("given", "options"),
    [
        (BOXES, {"labels": NAMES, "size": SIZE, "scores": SCORES}),
        (np.array(BOXES), {"labels": NUMBERS, "size": SIZE, "scores": SCORES, "id2label": CLASSES}),
        (supervision(), {"size": SIZE}),
        (supervision(class_id=None), {"size": SIZE}),
        (supervision(data={}), {"size": SIZE, "id2label": list(CLASSES.values())}),
        (supervision(data={"class_name": ["a", "b"]}), {"size": SIZE, "labels": NAMES}),
        (ultralytics(), {}),
        ([ultralytics()], {"size": SIZE}),
        (ultralytics("obb"), {}),
        (ultralytics().boxes, {"id2label": CLASSES}),
        (ROWS, {"size": SIZE}),
        ([ROWS], {"size": SIZE}),
        (processed(), {"size": SIZE, "id2label": CLASSES}),
        ([processed(text_labels=None)], {"size": SIZE, "id2label": {"0": "person", "2": "horse"}}),
        (processed(text_labels=NAMES), {"size": SIZE}),
        (processed(text_labels=NAMES, labels=NAMES), {"size": SIZE}),
        (processed(text_labels=["a photo of a man"] * 2), {"size": SIZE, "id2label": CLASSES}),
    ],
)
def test_every_result_gives_the_same_guesses(relation_run, tmp_path, given, options):
    save_graph(graph_from_boxes(given, model=relation_run, **options), tmp_path / "a.json")
    content = graph_to_dict(graph := load_graph(tmp_path / "a.json"))
    assert (content["width"], content["height"]) == SIZE
    assert content["boxes"] == [
        {"label": name, "score": score, "stated": False, "xyxy": box}
        for name, score, box in zip(NAMES, SCORES, BOXES, strict=True)
    ]
    assert triplets(graph)[0][:3] == ("person", "riding", "horse")


def test_boxes_without_scores_are_stated(relation_run):
    for given in (BOXES, supervision(confidence=None)):
        graph = graph_from_boxes(xyxy=given, labels=NAMES, size=SIZE, model=relation_run)
        assert graph["box"].stated.tolist() == [True, True]


def test_the_photo_gives_the_size_unless_the_result_has_one(relation_run, monkeypatch):
    monkeypatch.setattr(
        "relgraph.regions.extractor.RegionExtractor.with_features", lambda _, graph, photo: graph
    )
    photo = Image.new("RGB", (200, 140))
    for given, size in ((ROWS, [200, 140]), (ultralytics(), [100, 70])):
        graph = graph_from_boxes(given, photo=photo, model=relation_run)
        assert graph["image"].wh.tolist() == [size]
        assert graph["box"].score.tolist() == SCORES


@pytest.mark.parametrize(
    "given",
    [
        [],
        [[]],
        supervision(xyxy=np.empty((0, 4)), confidence=np.empty(0), class_id=np.empty(0), data={}),
        {"boxes": torch.empty(0, 4), "scores": torch.empty(0), "text_labels": [""]},
    ],
)
def test_a_detector_may_find_nothing(relation_run, given):
    assert graph_from_boxes(given, size=SIZE, model=relation_run)["box"].xyxy.shape == (0, 4)


def test_a_box_with_a_blank_name_is_unknown(relation_run):
    graph = graph_from_boxes(processed(text_labels=["", "horse"]), size=SIZE, model=relation_run)
    assert [box["label"] for box in graph_to_dict(graph)["boxes"]] == ["unknown", "horse"]


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        (ROWS, {"size": None}, "size is not known"),
        (ultralytics(), {"size": SIZE[::-1]}, r"result's width and height are \(100, 70\)"),
        (ultralytics("probs"), {}, "has no boxes"),
        ([ultralytics()] * 2, {}, "results of 2 images"),
        ([[], ROWS, ROWS], {}, "results of 3 images"),
        (processed(), {}, "class numbers, such as 0; give their names as id2label="),
        (processed(), {"id2label": NAMES}, "no name for class 2"),
        (processed(boxes=torch.tensor(BOXES) / 100, text_labels=NAMES), {}, "target_sizes"),
        ({"logits": 0}, {}, "this dict .'boxes' is missing"),
        (iter([ultralytics()]), {}, "cannot read boxes from this list_iterator"),
        (BOXES, {}, "have no names"),
        (BOXES, {"labels": "ab"}, "labels must be a list"),
        (BOXES, {"labels": [0.5, None]}, "a name or a class number, not 0.5"),
        (ROWS, {"scores": [0.5]}, "2 boxes but 1 scores"),
        (ROWS, {"scores": [0.5, 87]}, "box 1 has the score 87"),
        (ROWS, {"scores": [float("nan"), 1]}, "box 0 has the score nan"),
    ],
)
def test_a_mistake_is_named(given, options, message):
    with pytest.raises(InputError, match=message):
        graph_from_boxes(given, **{"size": SIZE} | options)
