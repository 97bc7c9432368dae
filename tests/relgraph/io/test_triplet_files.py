"""The triplets as CSV, JSON Lines and text, and GraphML's mark of what is shown."""

import csv
import json
import shutil
from pathlib import Path

import networkx as nx
import pytest

from relgraph import InputError, save_graph, to_networkx, triplets
from relgraph.io.graph_records import graph_from_dict
from relgraph.io.photos import find_photos
from relgraph.io.triplet_files import is_triplet_file
from relgraph.regions.own_boxes import OwnBoxes

KINDS = ("csv", "jsonl", "txt")
RIDE = {
    "image_id": "00.png",
    "width": 640,
    "height": 480,
    "boxes": [
        {"label": "person", "score": 0.9, "xyxy": [400, 40, 500, 400]},
        {"label": "horse", "xyxy": [90, 130, 430, 400], "attributes": ["brown", "large"]},
        {"label": "person", "score": 0.8, "xyxy": [180.5, 40, 300, 260]},
        {"label": "kite", "score": 0.05, "xyxy": [-2, 0, 20, 20]},
    ],
    "relations": [
        {"subject": 2, "predicate": "riding", "object": 1, "score": 0.95},
        {"subject": 2, "predicate": "on", "object": 1, "score": 0.9},
        {"subject": 0, "predicate": "leading", "object": 1, "score": 0.6},
    ],
}


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(kind, record=RIDE, **shown):
    save_graph(graph_from_dict(record), path := Path(f"saved.{kind}"), **shown)
    return path


def rows(path):
    if path.suffix == ".jsonl":
        return list(map(json.loads, path.read_text("utf-8").splitlines()))
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def called(text):
    """A graph in which every text is this one."""
    box = {"label": text, "xyxy": [-2, 0, 9, 9], "attributes": [text]}
    relation = {"subject": 0, "predicate": text, "object": 1}
    return RIDE | {"image_id": text, "boxes": [box, box], "relations": [relation]}


def test_a_row_has_the_triplet_and_both_boxes():
    first = rows(saved("jsonl"))[0]
    assert first == {
        **{"image_id": "00.png", "image_width": 640, "image_height": 480},
        **{"subject": "person", "predicate": "riding", "object": "horse"},
        **{"score": 0.95, "stated": False},
        **{"subject_id": 2, "subject_attributes": "", "subject_score": 0.8},
        **{"subject_x1": 180.5, "subject_y1": 40, "subject_x2": 300, "subject_y2": 260},
        **{"object_id": 1, "object_attributes": "brown, large", "object_score": 1},
        **{"object_x1": 90, "object_y1": 130, "object_x2": 430, "object_y2": 400},
        **{"subject_stated": False, "object_stated": True},
    }
    assert rows(saved("csv"))[0] == {key: str(value) for key, value in first.items()}


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ({}, ["riding", "leading"]),
        ({"top": 1}, ["riding"]),
        ({"top": 0}, []),
        ({"top": None}, ["riding", "on", "leading"]),
        ({"top": None, "min_score": 0.7}, ["riding", "on"]),
    ],
)
def test_every_format_follows_what_is_shown(shown, expected):
    graph = graph_from_dict(RIDE)
    assert [triplet.predicate for triplet in triplets(graph, **shown)] == expected
    for kind in ("csv", "jsonl"):
        assert [row["predicate"] for row in rows(saved(kind, **shown))] == expected
    lines = saved("txt", **shown).read_text().splitlines()
    assert [line.split(" | ")[1] for line in lines if line[0] == "-" and "|" in line] == expected
    for network in (to_networkx(graph, **shown), nx.read_graphml(saved("graphml", **shown))):
        marks = {edge["predicate"]: edge["shown"] for *_, edge in network.edges(data=True)}
        assert marks == {name: name in expected for name in ("riding", "on", "leading")}


def test_all_is_more_than_a_picture_holds_and_a_repeat_is_shown_once():
    record = RIDE | {"relations": RIDE["relations"][:1] * 130}
    assert len(rows(saved("csv", record, top=None))) == 130
    assert saved("txt", record, top=None).read_text().count("riding") == 130
    for top, count in ((None, 130), (6, 1)):
        edges = to_networkx(graph_from_dict(record), top=top).edges(data="shown")
        assert sum(shown for *_, shown in edges) == count


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@A1", "\t=1", "\r=1", " =1", "\uff1d1"])
def test_no_text_is_a_formula_in_a_spreadsheet(text):
    [row], [exact] = rows(saved("csv", called(text))), rows(saved("jsonl", called(text)))
    keys = [key for key, value in exact.items() if value == text]
    assert len(keys) == 6
    assert {row[key] for key in keys} == {f"'{text.strip()}"}
    assert row["subject_x1"] == "-2.0"


def test_any_name_stays_in_its_cell_and_on_its_line():
    text = 'é, "狗"\n\u2028b\ud800'
    assert saved("csv", called(text)).read_bytes().startswith(b"\xef\xbb\xbfimage_id,")
    assert [row["subject"] for row in rows(Path("saved.csv"))] == ['é, "狗" b?']
    assert [row["subject"] for row in rows(saved("jsonl", called(text)))] == [text]
    assert len(saved("txt", called(text)).read_text("utf-8").splitlines()) == 6


def test_a_column_has_one_type_whatever_the_graph():
    records = RIDE, called("x") | {"image_id": 42, "width": 99.5}
    every = [row for record in records for row in rows(saved("jsonl", record))]
    [schema] = {tuple((key, type(value)) for key, value in row.items()) for row in every}
    assert {kind for _, kind in schema} == {str, int, float, bool}
    header = saved("csv", RIDE | {"relations": []}).read_text("utf-8-sig")
    assert header == ",".join(key for key, _ in schema) + "\n"


def test_the_text_tells_objects_apart_and_loses_none():
    assert saved("txt").read_text().splitlines() == [
        "Scene graph of 00.png (640 x 480 pixels)",
        "Objects, each with its box as [left, top, right, bottom]:",
        "- person 1 at [180, 40, 300, 260], score 0.80",
        "- horse (brown, large) at [90, 130, 430, 400], certain",
        "- person 2 at [400, 40, 500, 400], score 0.90",
        "- kite at [-2, 0, 20, 20], score 0.05",
        "Relations, as subject | predicate | object:",
        "- person 1 | riding | horse, score 0.95",
        "- person 2 | leading | horse, score 0.60",
    ]
    boxes = [*RIDE["boxes"], {"label": "person 1", "xyxy": [0, 0, 9, 9]}]
    text = saved("txt", RIDE | {"boxes": boxes}).read_text()
    assert "- person 1 #2 | riding" in text and "- person 1 #4 at [0, 0, 9, 9]" in text


@pytest.mark.parametrize("kind", KINDS)
def test_an_export_is_known_by_its_content(kind):
    for record in (RIDE, called('"狗",\n'), RIDE | {"boxes": [], "relations": []}):
        path = saved(kind, record)
        assert is_triplet_file(path)
    others = ["Scene graph of a dog.", "image_id,caption", '{"image_id": "a", "caption": "b"}']
    for text in [*others, "\n" + others[2]]:
        path.write_text(text)
        assert not is_triplet_file(path)


@pytest.fixture
def draw(cli, write_photos):
    """Export a graph into the folder of its photo."""
    write_photos(Path("photos"), 1)

    def run(*flags, record=RIDE, status=0):
        Path("ride.json").write_text(json.dumps(record))
        command = "draw", "ride.json", "--out", "photos", "--format", *KINDS, *flags
        return cli("relgraph", *command, status=status)

    return run


def test_draw_follows_its_flags_each_time(draw):
    for flags, count in (("--top 1", 1), ("--top all", 3), ("--min-score 0.7", 1), ("--top 0", 0)):
        draw(*flags.split())
        assert len(rows(Path("photos/00.png.csv"))) == count
        assert len(rows(Path("photos/00.png.jsonl"))) == count


@pytest.mark.parametrize("image_id", ["00.png", "00"])
def test_no_export_replaces_a_caption(draw, image_id):
    (caption := Path(f"photos/{image_id}.txt")).write_text("A ride.\n")
    printed = draw("--overwrite", record=RIDE | {"image_id": image_id}, status=1)
    assert f"{caption}: may hold the caption or labels of 00.png" in printed.err
    assert caption.read_text() == "A ride.\n"


def test_exports_are_not_read_as_boxes(draw):
    def boxes(path):
        own = OwnBoxes([Path(path)], find_photos(["photos"]))
        return [own.classes[label] for label in own.found["00.png"].labels]

    draw()
    shutil.rmtree("photos/.relgraph")
    with pytest.raises(InputError, match="lists none of these photos") as refusal:
        boxes("photos")
    assert "name that file" not in str(refusal.value)
    for kind in KINDS:
        with pytest.raises(InputError, match="is an export for other tools"):
            boxes(f"photos/00.png.{kind}")
    shutil.copy("ride.json", "photos")
    assert boxes("photos") == ["person", "horse", "person", "kite"]
    Path("photos/00.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    Path("photos/classes.txt").write_text("valve\n")
    assert boxes("photos") == ["valve"]
