"""A graph as the studio's page has it, made from a graph file's content and put back into one."""

import json
from pathlib import Path
from typing import Any

from relgraph.drawing.summary import MAX_SHOWN, TOP, summarise
from relgraph.errors import InputError
from relgraph.io.export import graph_to_dict
from relgraph.io.graph_files import checked_graph
from relgraph.io.graph_records import Record, graph_from_dict, with_edits, with_stated

# The page carries a row's other keys as one text, since JavaScript would round a long number.
USER_KEYS = "user_keys"


def for_page(path: Path, content: Any) -> Record:
    """A file's size, boxes and relations in their usual types, and whether it is reviewed."""
    if isinstance(content, list):
        raise InputError(f"{path}: holds a list; the studio edits files of one graph")
    clean = graph_to_dict(checked_graph(path, content))
    if (count := len(clean["boxes"])) > MAX_SHOWN:
        raise InputError(f"{path}: has {count} boxes; the studio's limit is {MAX_SHOWN}")
    content, boxes, relations = with_stated(content), [], []
    for row, box in zip(content["boxes"], clean["boxes"], strict=True):
        usual = {"label": box["label"].strip() or "unknown", "xyxy": list(map(float, row["xyxy"]))}
        if "attributes" in box:
            usual["attributes"] = box["attributes"]
        boxes.append(_packed(row, usual))
    for row in content["relations"]:
        a, b = (int(float(row[end])) for end in ("subject", "object"))
        relations.append(_packed(row, {"subject": a, "predicate": row["predicate"], "object": b}))
    return clean | {"boxes": boxes, "relations": relations}


def _packed(row: Record, usual: Record) -> Record:
    usual = usual | {"stated": row["stated"]}
    if "score" in row:
        usual["score"] = float(row["score"])
    others = {key: value for key, value in row.items() if key not in usual}
    return usual | {USER_KEYS: json.dumps(others)} if others else usual


def for_file(content: Record, graph: Record) -> Record:
    """A file's ``content`` with the page's graph in place of its own."""
    boxes, relations = (list(map(_unpacked, graph[key])) for key in ("boxes", "relations"))
    return with_edits(content, boxes, relations) | {"reviewed": graph.get("reviewed", False)}


def _unpacked(row: Record) -> Record:
    usual = {key: value for key, value in row.items() if key != USER_KEYS}
    others = json.loads(row.get(USER_KEYS, "{}"))
    return usual | {key: value for key, value in others.items() if key not in usual}


def weak_guesses(graph: Record) -> list[int]:
    """The numbers of the guessed relations that a picture, or else the review, has left out."""
    drawn = set()
    if not graph["reviewed"]:
        shown = summarise(graph_from_dict(graph), TOP)
        numbers = shown.numbers
        drawn = {(numbers[t.subject], t.predicate, numbers[t.object]) for t in shown.triplets}
    return [
        number
        for number, r in enumerate(graph["relations"])
        if not r["stated"] and (r["subject"], r["predicate"], r["object"]) not in drawn
    ]
