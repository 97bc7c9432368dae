"""What each of the studio's addresses answers."""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import numpy as np
from starlette.responses import HTMLResponse, Response

from captioning.web import PIXELS, Node, as_jpeg, assemble, diagram
from captioning.web.advisor import Advisor, Scene
from captioning.web.folders import Folders, for_page, weak_guesses
from captioning.web.learning import Learning
from relgraph.digests import short_digest
from relgraph.drawing.figure import Look
from relgraph.drawing.text import font_advice
from relgraph.errors import InputError, printable
from relgraph.files import expecting, real_path
from relgraph.graph import MAX_ATTRIBUTES
from relgraph.io.fingerprint import checked_fingerprint
from relgraph.selection import MAX_SHOWN

T = TypeVar("T")

SCRIPTS = (
    "sheet",
    "merge",
    "saving",
    "photo",
    "panels",
    "find",
    "learning",
    "answers",
    "actions",
    "main",
)
MAX_NAME = 100  # characters
PAGE = 48  # photos in the list at a time
SIDES = {"full": 1600, "small": 240}
FIGURES = {"png": "image/png", "svg": "image/svg+xml", "pdf": "application/pdf"}
MAX_INCHES = 1000  # of a diagram
MEND = 0.15  # the temperature of a layout that starts from the last one
REQUEST = Path("the request")


@dataclass
class Handler:
    """Answers one request, with a response or with plain data."""

    folders: Folders
    advisor: Advisor
    worker: Executor
    learning: Learning
    query: Mapping[str, str]
    body: Any  # its JSON

    @property
    def photo_id(self) -> str:
        return self.query.get("photo", "")

    def _ask(self, job: Callable[..., T], *arguments: object) -> T:
        return self.worker.submit(job, *arguments).result()

    def page(self) -> Response:
        limits = {"boxes": MAX_SHOWN, "attributes": MAX_ATTRIBUTES, "letters": MAX_NAME}
        folders = [ascii(real_path(path)) for path in (self.folders.photos, self.folders.out)]
        data = {
            "folders": short_digest(folders),  # names the tab's storage
            "words": self.advisor.words,
            "round": self.learning.status["round"],
            "limits": limits,
            "steerable": self.advisor.steerable,
        }
        return HTMLResponse(assemble("studio", SCRIPTS, data))

    def place(self) -> object:
        return self.folders.neighbours(self.query.get("photo"))

    def count(self) -> object:
        return sum(1 for _ in self.folders.ids())

    def photos(self) -> object:
        """List a page of the photos that have ``text`` in their id, and are ``reviewed`` or not.

        Without a ``start``, it is the page that has this request's photo, or else the first.
        """
        text, state = self.query.get("text", "").casefold(), self.folders.state
        found = [photo for photo in self.folders.ids() if text in photo.casefold()]
        if wanted := self.query.get("reviewed"):
            found = [photo for photo in found if (state(photo) == "Reviewed") == (wanted == "yes")]
        with expecting(REQUEST, "one for a page of photos"):
            own = found.index(self.photo_id) if self.photo_id in found else 0
            start = int(self.query.get("start", own - own % PAGE))
            page = islice(found, start, start + PAGE)
        rows = [{"photo": photo, "state": state(photo)} for photo in page]
        return {"total": len(found), "photos": rows, "start": start, "page": PAGE}

    def photo(self) -> Response:
        side = SIDES.get(self.query.get("size", ""), SIDES["full"])
        picture = as_jpeg(self.folders.photo_file(self.photo_id), side)
        return Response(picture, media_type="image/jpeg")

    def graph(self) -> object:
        """Send the photo's file or, with an empty version, the models' graph; nothing if ``known``.

        The page sends the ``origin`` back with each save.
        """
        photo = self.photo_id
        if self.query.get("known") == self.folders.version(photo):
            return {}
        graph, version = self.folders.read(photo)
        head: dict[str, Any] = {}
        if not graph:
            graph, head = self._ask(self.advisor.first_graph, self.folders.photo_file(photo))
        origin = {"fingerprint": self.folders.fingerprint(photo), "head": json.dumps(head)}
        weak = weak_guesses(graph) if version else []
        return {"graph": graph, "version": version, "weak": weak, "origin": origin}

    def save(self) -> object:
        photo = self.photo_id
        with expecting(REQUEST, "a graph with its version"):
            graph, version = self.body["graph"], self.body["version"]
            origin = self.body.get("origin", {})
            seen = checked_fingerprint(origin.get("fingerprint")) or self.folders.fingerprint(photo)
            # Without its predicates, a graph that has no relations would count as unlabelled.
            head = {"predicates": list(self.advisor.labeller.predicates)}
            head |= json.loads(origin.get("head", "{}"))
        return {"version": self.folders.save(photo, graph, version, seen, head)}

    def learn(self) -> object:
        self.learning.start()
        return self.learning.status

    def learning_status(self) -> object:
        return self.learning.status

    def _scene(self) -> Scene:
        photo, body = self.folders.photo_file(self.photo_id), self.body
        with expecting(REQUEST, "a graph with a selection"):
            graph = for_page(REQUEST, body["graph"] | {"image_id": self.photo_id})
            boxes = _among(body.get("boxes", []), graph["boxes"])
            relations = _among(body.get("relations", []), graph["relations"])
            latest, whole = _among(body.get("latest", []), graph["boxes"]), bool(body.get("whole"))
            return Scene(photo, graph, boxes, next(iter(relations), None), whole, latest)

    def caption(self) -> object:
        caption = self._ask(self.advisor.caption, self._scene())
        self.worker.submit(self.advisor.load_text_encoder)  # while the user reads the first
        return caption

    def suggestions(self) -> object:
        return self._ask(self.advisor.suggestions, self._scene())

    def find(self) -> object:
        name = printable(self.query.get("name", ""))
        if not 0 < len(name) <= MAX_NAME:
            raise InputError(f"a name to look for has 1 to {MAX_NAME} letters")
        return self._ask(self.advisor.find, self._scene(), name)

    def diagram(self) -> object:
        body = self.body
        with expecting(REQUEST, "a diagram"):
            nodes = [Node(str(a), str(b), (float(x), float(y))) for a, b, (x, y) in body["nodes"]]
            links = [(a, str(text), b) for a, text, b in body["links"]]
            _among([end for a, _, b in links for end in (a, b)], nodes)
            width, height = (min(max(int(side), 240), 2000) for side in body["room"])
        if max(len(nodes), len(links)) > MAX_SHOWN:
            raise InputError(f"only {MAX_SHOWN} boxes, and as many relations, can be drawn")
        return diagram(nodes, links, (width, height), MEND if body.get("mend") else 1)

    def figure(self) -> Response:
        if (kind := self.query.get("kind")) not in FIGURES:
            raise InputError(f"a figure is one of {', '.join(FIGURES)}")
        scene = self._scene()
        with expecting(REQUEST, "a figure"):
            drawn = _among(self.body["drawn"], scene.graph["relations"])
            look = _look(self.body, len(scene.graph["boxes"]))
        picture, missing = self._ask(self.advisor.figure, scene, drawn, look, kind)
        headers = {"Studio-Warning": quote(font_advice(missing))} if missing else {}
        return Response(picture, headers=headers, media_type=FIGURES[kind])


ROUTES = [
    ("GET", "/", Handler.page),
    ("GET", "/place", Handler.place),
    ("GET", "/count", Handler.count),
    ("GET", "/photos", Handler.photos),
    ("GET", "/photo", Handler.photo),
    ("GET", "/graph", Handler.graph),
    ("PUT", "/graph", Handler.save),
    ("GET", "/learning", Handler.learning_status),
    ("POST", "/learning", Handler.learn),
    ("POST", "/caption", Handler.caption),
    ("POST", "/suggestions", Handler.suggestions),
    ("POST", "/find", Handler.find),
    ("POST", "/diagram", Handler.diagram),
    ("POST", "/figure", Handler.figure),
]


def _look(body: Any, boxes: int) -> Look:
    """Read each box's colour and, if the page has a diagram, its node's centre in pixels."""
    colours = np.array(body["colours"], int).reshape(boxes).tolist()
    if not body.get("centres"):
        return Look(colours, None)
    centres = np.array(body["centres"], float).reshape(boxes, 2) / PIXELS
    if not (abs(centres) < MAX_INCHES).all():
        raise ValueError("a node lies outside any diagram")
    return Look(colours, centres)


def _among(numbers: list[int], items: list[Any]) -> list[int]:
    if not all(type(number) is int and 0 <= number < len(items) for number in numbers):
        raise ValueError(f"{numbers!r:.60} do not all count among {len(items)}")
    return numbers
