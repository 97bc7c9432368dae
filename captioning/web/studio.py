"""The studio's server: starting and stopping it, who may ask, and what each address answers."""

import html
import json
import re
import secrets
import socket
import tempfile
import threading
import webbrowser
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Self, TypeVar

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from captioning.web import Node, as_jpeg, assemble, diagram
from captioning.web.advisor import Advisor, Scene
from captioning.web.folders import Folders, Outdated, Refused, for_page, weak_guesses
from relgraph.digests import short_digest
from relgraph.errors import InputError, explained, printable
from relgraph.files import as_path, expecting, real_path
from relgraph.graph import MAX_ATTRIBUTES
from relgraph.io.fingerprint import checked_fingerprint
from relgraph.language.names import ATTRIBUTES, default_names
from relgraph.selection import MAX_SHOWN

T = TypeVar("T")

SCRIPTS = ("sheet", "merge", "saving", "photo", "panels", "find", "answers", "actions", "main")
MAX_BODY = 2**21  # bytes
MAX_NAME = 100  # characters
PAGE = 48  # photos in the list at a time
SIDES = {"full": 1600, "small": 240}
FIGURES = {"png": "image/png", "svg": "image/svg+xml", "pdf": "application/pdf"}
MEND = 0.15  # the temperature of a layout that starts from the last one
REQUEST = Path("the request")
STATUS: dict[type, int] = {Refused: 403, Outdated: 409}
HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
LOOPBACK = "127.0.0.1"
REDIRECT = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="refresh" content="0; url={url}">
<title>Studio</title>
<a href="{url}">Open the studio</a>
"""


class Studio:
    """A studio that is being served. Get one from :func:`open_studio`; ``with`` closes it."""

    url: str
    """Its address, with the token that every request needs."""

    def __init__(
        self, _folders: Folders, _advisor: Advisor, _worker: Executor, _listener: socket.socket
    ) -> None:
        token = secrets.token_urlsafe(24)
        self.url = f"http://{LOOPBACK}:{_listener.getsockname()[1]}/?token={token}"
        self._worker, self._cleanup = _worker, ExitStack()
        config = uvicorn.Config(
            _application(_folders, _advisor, self._worker, token),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # it would hold the token
            timeout_graceful_shutdown=5,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([_listener],), daemon=True)
        self._thread.start()
        self._worker.submit(lambda: _advisor.inspection(_folders.photo_file(next(_folders.ids()))))

    def _open_browser(self) -> None:
        """Open the page through a private file that redirects to it, as Jupyter does.

        Other users can read a browser's command line, so the token must not be on it.
        """
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="studio-"))
        file = Path(folder, "open.html")
        file.touch(0o600)
        file.write_text(REDIRECT.format(url=html.escape(self.url)), "utf-8")
        # A browser that runs in the terminal would not return.
        threading.Thread(target=webbrowser.open, args=[file.as_uri()], daemon=True).start()

    def wait(self) -> None:
        """Serve until Ctrl-C, or until another thread closes the studio."""
        while self._thread.is_alive():
            self._thread.join(0.5)  # on Windows, Ctrl-C does not end an endless wait

    def close(self) -> None:
        """Stop serving. Every change that reached the studio is in its file already."""
        self._cleanup.close()
        self._server.should_exit = True
        self.wait()
        self._worker.shutdown(cancel_futures=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()


def open_studio(
    photos: str | Path,
    out: str | Path,
    *,
    model: str | Path | Sequence[str | Path] | None = None,
    relation_model: str | Path | None = None,
    port: int = 0,
    browser: bool = True,
) -> Studio:
    """Serve the studio on this machine, as ``captioning studio`` does, and return at once.

    Args:
        photos: A folder of photos, or one photo.
        out: The folder for each photo's graph file. Files that are there are opened.
        model: The captioner, as for :meth:`Captioner.load`.
        relation_model: A run made by ``relgraph train``, to draft graphs and suggest predicates;
            by default, the captioner's own.
        port: The port on 127.0.0.1; by default, any free one.
        browser: Open the page in the default browser.
    """
    if not 0 <= port < 2**16:
        raise InputError(f"port must be from 0 to 65535, not {port}")
    folders, worker = Folders(as_path(photos), as_path(out)), ThreadPoolExecutor(1, "studio")
    # Where the models will run: OpenMP is far slower once a second thread has started its own team.
    advisor = worker.submit(Advisor, model, relation_model).result()
    folders.out.mkdir(parents=True, exist_ok=True)
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise InputError(f"port {port}: is in use or reserved; choose another, or none") from error
    # asyncio skips this for such a socket, and then each answer's body waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    studio = Studio(folders, advisor, worker, listener)
    if browser:
        studio._open_browser()
    return studio


def _application(folders: Folders, advisor: Advisor, worker: Executor, token: str) -> ASGIApp:
    """Build the application. The models run in ``worker``, so saving never waits for them."""

    async def endpoint(answer: Callable[[Handler], object], request: Request) -> Response:
        try:
            with expecting(REQUEST, "JSON"):
                body = json.loads(await request.body() or "{}")
            handler = Handler(folders, advisor, worker, request.query_params, body)
            result = await run_in_threadpool(answer, handler)
        except Exception as error:
            if (message := explained(error)) is None:
                raise
            return _error(STATUS.get(type(error), 400), message)
        response = result if isinstance(result, Response) else _json(result)
        response.headers.update(HEADERS)
        return response

    routes = [Route(path, partial(endpoint, reply), methods=[verb]) for verb, path, reply in ROUTES]
    inner = Starlette(routes=routes)

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        await (_refusal(Request(scope), token) or inner)(scope, receive, send)

    return guarded


def _refusal(request: Request, token: str) -> Response | None:
    """Refuse another site, which neither knows the token nor passes by renaming loopback."""
    headers = request.headers
    host = headers.get("host", "").lower().removesuffix(":80")  # browsers leave this port out
    if not re.fullmatch(r"(127\.0\.0\.1|localhost)(:\d+)?", host):
        return _error(403, "the studio answers only to 127.0.0.1 and localhost")
    if headers.get("origin", f"http://{host}").removesuffix(":80") != f"http://{host}":
        return _error(403, "the studio answers only to its own page")
    if not secrets.compare_digest(request.query_params.get("token", "").encode(), token.encode()):
        return _error(403, "open the address that the studio printed, with its token")
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY:
        return _error(413, f"a request must state its length, and the limit is {MAX_BODY:,} bytes")
    return None


def _error(status: int, message: str) -> Response:
    return _json({"error": message}, status)


def _json(content: object, status: int = 200) -> Response:
    """Answer in ASCII, since a file's name may hold half a character."""
    return Response(json.dumps(content), status, HEADERS, "application/json")


@dataclass
class Handler:
    """Answers one request, with a response or with plain data."""

    folders: Folders
    advisor: Advisor
    worker: Executor
    query: Mapping[str, str]
    body: Any  # its JSON

    @property
    def photo_id(self) -> str:
        return self.query.get("photo", "")

    def _ask(self, job: Callable[..., T], *arguments: object) -> T:
        return self.worker.submit(job, *arguments).result()

    def page(self) -> Response:
        words = {"names": default_names().names, "attributes": ATTRIBUTES}
        limits = {"boxes": MAX_SHOWN, "attributes": MAX_ATTRIBUTES, "letters": MAX_NAME}
        folders = [ascii(real_path(path)) for path in (self.folders.photos, self.folders.out)]
        data = {
            "folders": short_digest(folders),  # names the tab's storage
            "words": words | {"predicates": self.advisor.labeller.predicates},
            "limits": limits,
            "steerable": self.advisor.steerable,
        }
        return HTMLResponse(assemble("studio", SCRIPTS, data))

    def place(self) -> object:
        return self.folders.neighbours(self.query.get("photo"))

    def count(self) -> object:
        return sum(1 for _ in self.folders.ids())

    def photos(self) -> object:
        """List a page of the photos that have ``text`` in their id, and are ``reviewed`` or not."""
        text, state = self.query.get("text", "").casefold(), self.folders.state
        found = [photo for photo in self.folders.ids() if text in photo.casefold()]
        if wanted := self.query.get("reviewed"):
            found = [photo for photo in found if (state(photo) == "Reviewed") == (wanted == "yes")]
        with expecting(REQUEST, "one for a page of photos"):
            start = int(self.query.get("start", 0))
            page = islice(found, start, start + PAGE)
        rows = [{"photo": photo, "state": state(photo)} for photo in page]
        return {"total": len(found), "photos": rows, "page": PAGE}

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
        picture = self._ask(self.advisor.figure, scene, drawn, kind)
        return Response(picture, media_type=FIGURES[kind])


ROUTES = [
    ("GET", "/", Handler.page),
    ("GET", "/place", Handler.place),
    ("GET", "/count", Handler.count),
    ("GET", "/photos", Handler.photos),
    ("GET", "/photo", Handler.photo),
    ("GET", "/graph", Handler.graph),
    ("PUT", "/graph", Handler.save),
    ("POST", "/caption", Handler.caption),
    ("POST", "/suggestions", Handler.suggestions),
    ("POST", "/find", Handler.find),
    ("POST", "/diagram", Handler.diagram),
    ("POST", "/figure", Handler.figure),
]


def _among(numbers: list[int], items: list[Any]) -> list[int]:
    if not all(type(number) is int and 0 <= number < len(items) for number in numbers):
        raise ValueError(f"{numbers!r:.60} do not all count among {len(items)}")
    return numbers
