"""A studio with the starter models, on copies of the demo photo, and tabs that show it."""

import json
import shutil

import pytest
from playwright.sync_api import expect

from captioning import open_studio
from captioning.caption_job import DEMO_PHOTO
from captioning.web.advisor import Advisor

from .driving import GRAPH, ODD_PHOTO, PATIENCE, VIEWPORT, in_front, settled


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("studio")
    (root / "photos").mkdir()
    for name in ("a.jpg", "b.jpg", ODD_PHOTO):
        shutil.copy(DEMO_PHOTO, root / "photos" / name)
    (root / "photos" / "d.jpg").write_text("no photo")
    return root


@pytest.fixture(scope="module")
def studio(root):
    with open_studio(root / "photos", root / "out", browser=False) as studio:
        yield studio


@pytest.fixture(scope="module")
def context(browser):
    """Its tabs serve one test after another, since starting one costs more than most tests."""
    with browser.new_context(viewport=VIEWPORT) as context:
        context.set_default_timeout(PATIENCE)
        yield context


@pytest.fixture(autouse=True)
def captions_if_read(request, monkeypatch):
    """Only the tests that read a caption wait for the model to write one after every edit."""
    if "caption" not in request.fixturenames:
        unread = {"text": "a photo", "mentions": [], "about": [], "whole": False}
        monkeypatch.setattr(Advisor, "caption", lambda *_: unread)


@pytest.fixture
def caption():
    return lambda page: settled(page).inner_text("#sentence")


@pytest.fixture
def open_tab(context, studio, root):
    """``a.jpg`` has ``GRAPH``. No tab may run a user's text, ask elsewhere, or raise an error."""
    shutil.rmtree(root / "out")
    (root / "out").mkdir()
    (root / "out" / "a.jpg.json").write_text(json.dumps(GRAPH | {"image_id": "a.jpg"}))
    problems, home, spare, used = [], studio.url.partition("?")[0], context.pages, []
    listeners = {
        "request": lambda request: home in request.url or problems.append(request.url),
        "weberror": lambda error: problems.append(error.error),
    }
    for event, listener in listeners.items():
        context.on(event, listener)

    def open_one():
        used.append(page := spare.pop(0) if spare else context.new_page())
        in_front(page).set_viewport_size(VIEWPORT)
        page.mouse.move(0, 0)
        page.goto(studio.url)
        return settled(page)

    yield open_one
    ran = [reset(page) for page in used if not page.is_closed()]
    for event, listener in listeners.items():
        context.remove_listener(event, listener)
    assert not any(ran)
    assert not problems


def reset(page):
    """Put the tab to rest, with nothing unsaved. Return whether a user's text has run in it."""
    page.wait_for_function("() => ![...sheets.values()].some((sheet) => sheet.saving)")
    page.evaluate("() => { sheets.clear(); view.sheet = view.place = null; remember(); }")
    page.unroute_all(behavior="ignoreErrors")
    return page.evaluate("window.ran")


@pytest.fixture
def page(open_tab):
    return open_tab()


@pytest.fixture
def open_graph(open_tab, root):
    """Open a tab on ``GRAPH`` with other boxes or relations."""

    def open_one(**parts):
        content = GRAPH | {"image_id": "a.jpg"} | parts
        (root / "out" / "a.jpg.json").write_text(json.dumps(content))
        return open_tab()

    return open_one


@pytest.fixture
def saved(root):
    def read(page, photo="a.jpg"):
        expect(page.locator("#saved")).to_have_text("Saved")
        return json.loads((root / "out" / f"{photo}.json").read_text())

    return read
