"""The studio's server: starting and stopping it, and who may ask."""

import html
import json
import re
import secrets
import socket
import tempfile
import threading
import webbrowser
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from captioning.web.advisor import Advisor
from captioning.web.folders import Folders, Outdated, Refused
from captioning.web.learning import Learning
from captioning.web.routes import REQUEST, ROUTES, Handler
from relgraph.errors import InputError, explained
from relgraph.files import as_path, expecting

MAX_BODY = 2**21  # bytes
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
        self._learning = Learning(_folders, _advisor, _worker)
        config = uvicorn.Config(
            _application(partial(Handler, _folders, _advisor, _worker, self._learning), token),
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
        self._learning.stop()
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
        relation_model: A run of ``relgraph teach`` or ``train``, to draft graphs and suggest
            predicates; by default, what the studio has learnt in ``out``, or the captioner's own.
        port: The port on 127.0.0.1; by default, any free one.
        browser: Open the page in the default browser.
    """
    if not 0 <= port < 2**16:
        raise InputError(f"port must be from 0 to 65535, not {port}")
    folders, worker = Folders(as_path(photos), as_path(out)), ThreadPoolExecutor(1, "studio")
    if not relation_model and (folders.taught_run / "weights.safetensors").exists():
        relation_model = folders.taught_run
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


def _application(make_handler: Callable[..., Handler], token: str) -> ASGIApp:
    """Build the application. The models run in a worker, so saving never waits for them."""

    async def endpoint(answer: Callable[[Handler], object], request: Request) -> Response:
        try:
            with expecting(REQUEST, "JSON"):
                body = json.loads(await request.body() or "{}")
            handler = make_handler(request.query_params, body)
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
        message = "open the address that the studio printed, with its token"
        return _json({"error": message, "wrong_token": True}, 403)
    if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > MAX_BODY:
        return _error(413, f"a request must state its length, and the limit is {MAX_BODY:,} bytes")
    return None


def _error(status: int, message: str) -> Response:
    return _json({"error": message}, status)


def _json(content: object, status: int = 200) -> Response:
    """Answer in ASCII, since a file's name may hold half a character."""
    return Response(json.dumps(content), status, HEADERS, "application/json")
