"""The triplets that a graph shows, for other tools: as CSV, as JSON Lines and as plain text.

These files are written and never read. Their names are those that captions and YOLO's labels have
too, so each begins in a way by which :func:`is_triplet_file` knows it, also in a copy.
``--help`` imports this module, so each function imports what needs PyTorch.
"""

import csv
import io
import json
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from relgraph.errors import printable

if TYPE_CHECKING:
    from torch_geometric.data import HeteroData

Cell = str | int | float | bool

_OF_A_BOX = ("id", "attributes", "score", "stated", "x1", "y1", "x2", "y2")
COLUMNS = (
    *("image_id", "subject", "predicate", "object", "score", "stated"),
    *(f"{end}_{key}" for end in ("subject", "object") for key in _OF_A_BOX),
    *("image_width", "image_height"),
)
_FORMULA_SIGNS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")  # the last four are their full-width forms
_STARTS = {
    ".csv": re.compile(r"\W*".join(["", *COLUMNS[:8]])),  # a spreadsheet may have saved it since
    ".jsonl": re.compile(r'\{"image_id": .*, "subject_attributes": .*, "image_height": '),
    ".txt": re.compile(r"Scene graph of .* \(\S+ x \S+ pixels\)$"),
}
_MAX_START = 2**16  # bytes


def is_triplet_file(path: Path) -> bool:
    """Whether a file is one of these exports, and so holds neither captions nor labels.

    An empty JSON Lines file is one: that of a graph without a triplet.
    """
    if (start := _STARTS.get(suffix := path.suffix.lower())) and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            line = file.readline(_MAX_START).decode(errors="replace").rstrip("\r\n")
            return bool(start.match(line)) or (suffix == ".jsonl" and not file.tell())
    return False


def _rows(graph: "HeteroData", top: int | None, min_score: float | None) -> list[list[Cell]]:
    """List each shown triplet's ``COLUMNS``.

    Readers infer a column's type from the first file, and fail on a null or an empty list there.
    So a column has one type, whatever the graph.
    """
    from relgraph.graph_rows import graph_to_dict
    from relgraph.selection import exported_relations

    content = graph_to_dict(graph)
    names = [box["label"] for box in content["boxes"]]
    boxes: list[list[Cell]] = [
        [number, ", ".join(box.get("attributes", ())), box["score"], box["stated"], *box["xyxy"]]
        for number, box in enumerate(content["boxes"])
    ]
    image_id, size = str(content["image_id"]), (float(content["width"]), float(content["height"]))
    return [
        [image_id, names[a], predicate, names[b], score, stated, *boxes[a], *boxes[b], *size]
        for a, predicate, b, score, stated, _ in exported_relations(graph, top, min_score)
    ]


def to_jsonl(graph: "HeteroData", top: int | None, min_score: float | None) -> str:
    rows = (dict(zip(COLUMNS, row, strict=True)) for row in _rows(graph, top, min_score))
    return "".join(f"{json.dumps(row)}\n" for row in rows)  # in ASCII: no name can end a line


def to_csv(graph: "HeteroData", top: int | None, min_score: float | None) -> str:
    text = io.StringIO()
    rows = (map(_for_a_spreadsheet, row) for row in _rows(graph, top, min_score))
    csv.writer(text, lineterminator="\n").writerows([COLUMNS, *rows])
    return f"\ufeff{text.getvalue()}"  # without this mark, Excel does not read it as UTF-8


def _for_a_spreadsheet(cell: Cell) -> Cell:
    """Keep text from being run as a formula. ``printable`` leaves no tab or line end before one."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.startswith(_FORMULA_SIGNS) else text


def to_text(graph: "HeteroData", top: int | None, min_score: float | None) -> str:
    """Describe every object and the shown relations, under the names that the picture has."""
    from relgraph.graph_rows import graph_to_dict
    from relgraph.selection import exported_relations, summarise

    content = graph_to_dict(graph)
    summary = summarise(graph, top, min_score, also=range(len(content["boxes"])))
    counts = Counter(summary.names)  # a class may itself be called "gate 1"
    names = {
        number: name if counts[name] == 1 else f"{name} #{number}"
        for number, name in zip(summary.numbers, summary.names, strict=True)
    }
    objects = []
    for number, name in names.items():
        box = content["boxes"][number]
        words = f" ({printable(', '.join(box['attributes']))})" if "attributes" in box else ""
        place = [round(side) for side in box["xyxy"]]
        objects.append(f"- {name}{words} at {place}, {_how_sure(box['score'], box['stated'])}")
    relations = [
        f"- {names[a]} | {printable(predicate)} | {names[b]}, {_how_sure(score, stated)}"
        for a, predicate, b, score, stated, _ in exported_relations(graph, top, min_score)
    ]
    size = f"{content['width']} x {content['height']}"
    lines = [
        f"Scene graph of {printable(str(content['image_id']))} ({size} pixels)",
        "Objects, each with its box as [left, top, right, bottom]:",
        *(objects or ["none"]),
        "Relations, as subject | predicate | object:",
        *(relations or ["none"]),
    ]
    return "".join(f"{line}\n" for line in lines)


def _how_sure(score: float, stated: bool) -> str:
    return "certain" if stated else f"score {score:.2f}"
