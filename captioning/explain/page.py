"""Explanations as one HTML file that needs nothing else, with a diagram of each scene graph."""

import base64
import hashlib
import io
import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from string import Template
from typing import Any
from unicodedata import east_asian_width

import numpy as np

from captioning.explain.replay import Explanation
from relgraph.drawing.figure import COLOURS
from relgraph.drawing.layout import Array, layout
from relgraph.files import write_text
from relgraph.io.photos import open_photo
from relgraph.text import printable

ASSETS = Path(__file__).parent
PHOTO_SIDE = 800
MAX_ARROWS, MAX_NODES, MAX_LETTERS = 7, 8, 22
CANVAS = np.array([5.6, 4.8])  # inches
PIXELS = 80  # to the inch; page.css sets the text at 15
LETTER, LINE = 0.108, 0.26


def write_page(path: Path, items: Iterable[tuple[Explanation, Path | None]], note: str) -> None:
    """Write each explanation with its photo, if there is one.

    Users' text travels only as JSON, which the script puts into text nodes. The page's security
    policy allows that script, and no request.
    """
    scenes = [
        explanation | {"diagram": diagram(explanation), "photo": photo and _data_url(photo)}
        for explanation, photo in items
    ]
    data = json.dumps({"scenes": scenes, "note": note, "colours": COLOURS}, separators=(",", ":"))
    html, style, script = (
        (ASSETS / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    page = Template(html).substitute(
        style=style, script=script, digest=digest, data=data.replace("<", "\\u003c")
    )
    write_text(path, page)


def _data_url(photo: Path) -> str:
    image, file = open_photo(photo), io.BytesIO()
    image.thumbnail((PHOTO_SIDE, PHOTO_SIDE))
    image.info.clear()  # the page is for passing on, so it takes no metadata along
    image.save(file, "JPEG", quality=82)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def diagram(explanation: Explanation) -> dict[str, Any]:
    """Lay out the relations and boxes that matter most to some word."""
    boxes, relations = explanation["boxes"], explanation["relations"]
    first_branch = [next(iter(word["attention"].values())) for word in explanation["words"]]
    attention = np.array([weights["boxes"] for weights in first_branch])  # [words, boxes]
    nodes: list[int] = []
    arrows: dict[frozenset[int], int] = {}  # one for any two boxes
    for number in sorted(range(len(relations)), key=lambda i: -_weight(relations[i], attention)):
        ends = frozenset((relations[number]["subject"], relations[number]["object"]))
        if len(ends) == 2 and len(arrows) < MAX_ARROWS and len(ends.union(nodes)) <= MAX_NODES:
            arrows.setdefault(ends, number)
            nodes += sorted(ends.difference(nodes))
    nodes = list(dict.fromkeys([*nodes, *np.argsort(-attention.max(0)).tolist()]))[:MAX_NODES]

    names, shown = _names(boxes), [relations[number] for number in arrows.values()]
    texts = [_short(relation["predicate"]) for relation in shown]
    sizes = _sizes([names[box] for box in nodes]) + np.array([0.3, 0.12])
    corners = np.array([boxes[box]["xyxy"] for box in nodes]).reshape(-1, 2, 2)
    hints = corners.mean(1) / (explanation["width"], explanation["height"])
    edges = np.array([[nodes.index(r["subject"]), nodes.index(r["object"])] for r in shown], int)
    centres = layout(hints, sizes, edges.reshape(-1, 2), _sizes(texts), CANVAS) if nodes else hints
    places = (np.hstack([centres, sizes]) * PIXELS).round(1).tolist()
    return {
        "names": names,
        "nodes": [{"box": box, "place": place} for box, place in zip(nodes, places, strict=True)],
        "arrows": [
            {"relation": number, "text": text}
            for number, text in zip(arrows.values(), texts, strict=True)
        ],
    }


def _weight(relation: dict[str, Any], attention: Array) -> float:
    """Its ends' attention times its gates or, for a model without gates, its score."""
    subject, target = attention[:, relation["subject"]], attention[:, relation["object"]]
    if gates := relation.get("gates"):
        return (target * gates["forward"][-1] + subject * gates["backward"][-1]).max()
    return (subject + target).max() * relation["score"]


def _names(boxes: list[dict[str, Any]]) -> list[str]:
    """Boxes of one class are numbered from left to right."""
    names = [_short(box["label"]) for box in boxes]
    totals, seen = Counter(names), Counter[str]()
    for number in sorted(range(len(boxes)), key=lambda box: sum(boxes[box]["xyxy"][::2])):
        seen[name := names[number]] += 1
        names[number] = f"{name} {seen[name]}" if totals[name] > 1 else name
    return names


def _short(text: str) -> str:
    text = printable(text)
    return text if len(text) <= MAX_LETTERS else text[: MAX_LETTERS - 1] + "…"


def _sizes(texts: list[str]) -> Array:
    """An estimate, since only the browser knows its font."""
    letters = [sum(1 + (east_asian_width(c) in "WF") for c in text) for text in texts]
    return np.array([(LETTER * count, LINE) for count in letters]).reshape(-1, 2)
