"""The studio's server, with a tiny captioner that reads no words, and without a browser."""

import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from urllib.parse import parse_qs, urlencode, urlsplit

import pytest

import captioning.cli
import relgraph
from captioning import Captioner, open_studio
from captioning.web import folders
from captioning.web.studio import MAX_BODY
from relgraph.errors import InputError
from relgraph.io import fingerprint
from relgraph.io.outputs import require_free
from relgraph.regions.backbone import Backbone

pytestmark = pytest.mark.slow

GRAPH = {
    "width": 40,
    "height": 30,
    "boxes": [
        {"label": "red", "stated": True, "xyxy": [2, 2, 20, 28]},
        {"label": "horse", "score": 0.5, "xyxy": [15, 10, 38, 29], "attributes": ["tame"]},
    ],
    "relations": [{"subject": 0, "predicate": "grooming", "object": 1, "stated": True}],
}
ROUTES = [("GET", path) for path in ("/", "/place", "/photos", "/photo", "/graph", "/nothing")]
ROUTES += [("GET", "/count"), ("PUT", "/graph")]
ROUTES += [("POST", f"/{name}") for name in ("caption", "suggestions", "find", "diagram", "figure")]


def renamed(label):
    return GRAPH | {"boxes": [GRAPH["boxes"][0] | {"label": label}, GRAPH["boxes"][1]]}


def client(url):
    """A function that makes a request, checks its status, and returns its JSON or its bytes."""
    parts = urlsplit(url)

    def ask(method, path, body=None, *, status=200, headers=(), **query):
        query = {"token": parse_qs(parts.query)["token"][0]} | query
        query = urlencode({key: value for key, value in query.items() if value is not None})
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        connection = HTTPConnection(parts.netloc)
        connection.request(method, f"{path}?{query}", content, dict(headers))
        with connection.getresponse() as response:
            answer = response.read()
            assert status in (None, response.status), answer
        connection.close()
        return json.loads(answer) if "json" in response.getheader("Content-Type") else answer

    return ask


@pytest.fixture(scope="module")
def run(tmp_path_factory, write_photos, region_flags):
    root = tmp_path_factory.mktemp("studio")
    photos = write_photos(root / "photos", 3)
    colours = enumerate(["red", "green", "blue"])
    (root / "c.token.txt").write_text("\n".join(f"0{n}.png#0\ta {c} horse" for n, c in colours))
    command = ["train", "--config", "small", "--captions", root / "c.token.txt", "--photos", photos]
    command += ["--out", root / "run", "--graph.labeller", "spatial", "--xe.epochs", 1]
    command += ["--model.width", 16, "--text.min_count", 1, "--search.max_words", 6]
    assert captioning.cli.main([*map(str, command), *region_flags]) == 0
    return root / "run"


@pytest.fixture
def photos(tmp_path, write_photos):
    return write_photos(tmp_path / "photos", 10)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def serve(run, photos, out):
    studios = []

    def start(**options):
        studios.append(open_studio(photos, out, model=run, browser=False, **options))
        return client(studios[-1].url)

    yield start
    for studio in studios:
        studio.close()


def test_only_the_page_with_the_token_is_answered(serve, out):
    ask, body = serve(), {"graph": GRAPH, "version": ""}
    for refused, cause in (
        ({"token": None}, "token"),
        ({"token": "güess"}, "token"),
        ({"headers": {"Origin": "http://other.example"}}, "its own page"),
        ({"headers": {"Origin": "http://127.0.0.1:1"}}, "its own page"),
        ({"headers": {"Origin": "null"}}, "its own page"),
        ({"headers": {"Host": "other.example", "Origin": "http://other.example"}}, "localhost"),
        ({"headers": {"Host": "localhost.other.example:80"}}, "localhost"),
        ({"headers": {"Host": "127.0.0.11"}}, "localhost"),
    ):
        for method, path in ROUTES:
            assert cause in ask(method, path, body, status=403, photo="00.png", **refused)["error"]
    assert not list(out.iterdir())
    forwarded = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}  # as by `ssh -L`
    assert ask("PUT", "/graph", body, photo="00.png", headers=forwarded)["version"]


def test_no_path_leads_out_of_the_folders(serve, photos, out, tmp_path):
    secret = shutil.copy(photos / "00.png", tmp_path / "secret.png")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    (elsewhere / "own.json").write_text(json.dumps(GRAPH | {"image_id": "own"}))
    (photos / "link.png").symlink_to(secret)
    (photos / "linked").symlink_to(tmp_path)
    (photos / "inside.png").symlink_to(photos / "00.png")
    (photos / "sub").mkdir()
    shutil.copy(secret, photos / "sub" / "a.png")
    out.mkdir()
    (out / "sub").symlink_to(elsewhere)
    (out / "01.png.json").symlink_to(elsewhere / "own.json")
    ask, body = serve(), {"graph": renamed("changed"), "version": ""}
    for photo in ("../secret.png", str(secret), "sub/../../secret.png", "linked/secret.png", "\0"):
        for method, path in (("GET", "/photo"), ("GET", "/graph"), ("PUT", "/graph")):
            assert "not among" in ask(method, path, body, status=403, photo=photo)["error"]
    for method, path, photo in (
        *(("GET", path, "link.png") for path in ("/photo", "/graph")),
        ("POST", "/caption", "link.png"),
        *((method, "/graph", own) for method in ("GET", "PUT") for own in ("sub/a.png", "01.png")),
    ):
        assert "leads out of" in ask(method, path, body, status=403, photo=photo)["error"]
    assert [json.loads(file.read_text())["boxes"] for file in elsewhere.iterdir()] == [
        GRAPH["boxes"]
    ]
    assert ask("GET", "/photo", photo="inside.png")[:2] == b"\xff\xd8"


def test_of_saves_from_one_version_only_one_wins(serve, out):
    ask = serve()

    def save(label, version="", status=None):
        body = {"graph": renamed(label), "version": version}
        return ask("PUT", "/graph", body, photo="00.png", status=status)

    with ThreadPoolExecutor(6) as pool:
        answers = dict(zip("abcdef", pool.map(save, "abcdef"), strict=True))
    [winner] = [label for label, answer in answers.items() if "version" in answer]
    assert json.loads((out / "00.png.json").read_text())["boxes"][0]["label"] == winner
    assert save(winner) == answers[winner]  # as when an answer was lost, and the page asks again
    file = out / "00.png.json"
    file.write_text(file.read_text().replace("grooming", "feeding"))
    assert "another tab or program" in save("z", answers[winner]["version"], 409)["error"]
    undo = {"graph": None, "version": answers[winner]["version"]}
    ask("PUT", "/graph", undo, photo="00.png", status=409)
    assert "feeding" in file.read_text()


def test_a_file_comes_whole_and_names_its_weak_guesses(serve, random_graph, out):
    graph = random_graph(6, 30)
    graph[relgraph.EDGE].stated[:2] = True
    relgraph.save_graph(graph, out / "00.png.json")
    ask = serve()
    opened = ask("GET", "/graph", photo="00.png")
    relations = opened["graph"]["relations"]
    guesses = [number for number, relation in enumerate(relations) if not relation["stated"]]
    assert (len(relations), len(guesses)) == (30, 28)
    assert set(opened["weak"]) < set(guesses) and len(opened["weak"]) >= 28 - 6
    assert ask("GET", "/graph", photo="00.png", known=opened["version"]) == {}
    opened["graph"]["reviewed"] = True
    ask("PUT", "/graph", opened, photo="00.png")
    assert ask("GET", "/graph", photo="00.png", known=opened["version"])["weak"] == guesses


def test_a_draft_is_not_saved_for_a_photo_that_has_replaced_its_own(serve, photos, out):
    ask = serve()
    opened = ask("GET", "/graph", photo="00.png")
    shutil.copy(photos / "01.png", photos / "00.png")
    assert (
        "replaced by another" in ask("PUT", "/graph", opened, photo="00.png", status=400)["error"]
    )
    assert not list(out.iterdir())


def test_a_save_keeps_a_link_and_permissions(serve, out):
    out.mkdir()
    (file := out / "kept.json").write_text(json.dumps(GRAPH | {"image_id": "00.png"}))
    file.chmod(0o600)
    (out / "00.png.json").symlink_to(file)
    ask = serve()
    opened = ask("GET", "/graph", photo="00.png")
    ask("PUT", "/graph", opened | {"graph": renamed("blue")}, photo="00.png")
    assert "blue" in file.read_text() and file.stat().st_mode & 0o777 == 0o600


def test_a_file_that_was_there_keeps_all_that_is_not_edited(serve, random_graph, out):
    relgraph.save_graph(before := random_graph(5, 12), file := out / "00.png.json")
    content = json.loads(file.read_text()) | {"checked by": "me"}
    del content["features"]["xyxy"]  # as the first release wrote it
    content["boxes"][1] |= {"note": "mine", "attributes": "wet"}
    file.write_text(json.dumps(content))
    ask = serve()
    opened = ask("GET", "/graph", photo="00.png")
    graph = opened["graph"]
    graph |= {"boxes": graph["boxes"][1:], "relations": []}
    ask("PUT", "/graph", opened, photo="00.png")
    saved = json.loads(file.read_text())
    assert (saved["checked by"], saved["recipe"]) == ("me", content["recipe"])
    assert (saved["boxes"][0]["note"], saved["boxes"][0]["attributes"]) == ("mine", ["wet"])
    assert relgraph.load_graph(file)["box"].x.equal(before["box"].x[1:])
    with pytest.raises(InputError, match="--overwrite"):
        require_free([file])


def test_the_caption_is_the_files_and_the_photo_is_seen_once(serve, run, photos, out, monkeypatch):
    seen, tokens = [], Backbone.tokens
    monkeypatch.setattr(Backbone, "tokens", lambda *given: seen.append(1) or tokens(*given))
    ask = serve()
    draft = ask("GET", "/graph", photo="00.png")
    assert (draft["version"], list(out.iterdir())) == ("", [])
    seen.clear()
    graph = renamed("green")
    graph["boxes"][0]["xyxy"] = [0, 0, 9, 9]
    about = [
        ask("POST", "/caption", {"graph": g, "boxes": [0]}, photo="00.png") for g in (GRAPH, graph)
    ]
    stated = ask("POST", "/caption", {"graph": graph}, photo="00.png")
    assert not seen
    assert ("red" in about[0]["text"], "green" in about[1]["text"]) == (True, True)
    assert stated["about"] == [0, 1]
    many = [{"label": "blue", "xyxy": [0, 0, side, side]} for side in (3, 9, 5, 8, 7)]
    on = [{"subject": a, "predicate": "on", "object": b} for a, b in ((0, 1), (4, 2))]
    for relations, largest in (([], [1, 3]), (on, [4, 2])):
        crowd = graph | {"boxes": many, "relations": relations}
        assert ask("POST", "/caption", {"graph": crowd}, photo="00.png")["about"] == largest
    ask("PUT", "/graph", {"graph": graph, "version": ""}, photo="00.png")
    saved = relgraph.load_graph(out / "00.png.json", photo=photos / "00.png")
    assert Captioner.load(run).caption(saved, about=[0, 1]) == stated["text"]


def test_bad_requests_and_files_get_a_message_and_lose_nothing(serve, photos, out):
    (photos / "02.png").write_text("no photo")
    out.mkdir()
    (out / "01.png.json").write_text("{half")
    ask, crowd = serve(), GRAPH | {"boxes": GRAPH["boxes"] * 51}
    stray = GRAPH | {"relations": [{"subject": 0, "predicate": "on", "object": 2}]}
    for method, path, body, photo, cause in (
        ("GET", "/graph", None, "01.png", "01.png.json: not valid JSON"),
        ("PUT", "/graph", {"graph": GRAPH, "version": ""}, "01.png", "not valid JSON"),
        ("GET", "/graph", None, "02.png", "02.png: not a photo"),
        ("PUT", "/graph", b"{", "00.png", "not JSON"),
        ("PUT", "/graph", {"graph": GRAPH}, "00.png", "'version' is missing"),
        ("PUT", "/graph", {"graph": stray, "version": ""}, "00.png", "names box 2 of 2"),
        ("PUT", "/graph", {"graph": crowd, "version": ""}, "00.png", "the studio's limit is 100"),
        ("POST", "/caption", {"graph": GRAPH, "boxes": [-1]}, "00.png", "count among 2"),
        ("POST", "/diagram", {"nodes": [], "links": [[0, "on", 1]]}, "00.png", "count among 0"),
        ("POST", "/find", {"graph": GRAPH}, "00.png", "1 to 100 letters"),
        ("POST", "/figure", {"graph": GRAPH}, "00.png", "png, svg, pdf"),
    ):
        assert cause in ask(method, path, body, photo=photo, status=400)["error"]
    ask("PUT", "/graph", status=413, headers={"Content-Length": MAX_BODY + 1})
    assert {file.name: file.read_text() for file in out.iterdir()} == {"01.png.json": "{half"}


def test_a_folder_is_read_only_as_far_as_is_needed(serve, photos, monkeypatch):
    listed, walk = [], folders.walk_photos
    monkeypatch.setattr(folders, "walk_photos", lambda p: (listed.append(f) or f for f in walk(p)))
    monkeypatch.setattr("captioning.web.routes.PAGE", 4)
    ask = serve()
    first = {"photo": "00.png", "number": 0, "previous": None, "next": "01.png"}
    assert ask("GET", "/place").items() >= first.items()
    ask("GET", "/graph", photo="00.png")
    assert len(listed) == 2
    assert ask("GET", "/place", photo="09.png")["next"] is None
    ask("PUT", "/graph", {"graph": GRAPH | {"reviewed": True}, "version": ""}, photo="05.png")

    def page(**query):
        found = ask("GET", "/photos", **query)
        return found["total"], [(row["photo"][1], row["state"]) for row in found["photos"]]

    assert page(start=8) == (10, [("8", "Draft"), ("9", "Draft")])
    assert page(reviewed="yes") == page(text="5.PNG") == (1, [("5", "Reviewed")])
    assert page(reviewed="no", start=8) == (9, [("9", "Draft")])


def test_a_relation_model_of_ones_own_drafts_and_suggests(serve, relation_run, monkeypatch):
    graph = relgraph.graph_from_boxes(
        [[20, 20, 40, 60], [10, 45, 50, 85]], ["person", "horse"], (120, 90), model=relation_run
    )
    # The real detector is too large for this file's tests.
    monkeypatch.setattr(relgraph.SceneGraphGenerator, "predict", lambda *_: graph)
    ask = serve(relation_model=relation_run)
    opened = ask("GET", "/graph", photo="00.png")
    assert [relation["predicate"] for relation in opened["graph"]["relations"]] == ["riding"]
    suggested = ask("POST", "/suggestions", opened | {"boxes": [0, 1]}, photo="00.png")
    assert suggested == {"predicates": ["riding", "leading"]}


def test_ten_corrections_outlive_a_kill_and_train_a_model(cli, serve, run, photos, out, tmp_path):
    code = "import sys, captioning.cli; sys.exit(captioning.cli.main())"
    command = ["studio", photos, "--out", out, "--model", run, "--no-browser"]
    with subprocess.Popen([sys.executable, "-c", code, *command], stdout=subprocess.PIPE) as studio:
        try:
            url = studio.stdout.readline().decode().strip()
            assert url.startswith("http://127.0.0.1:")
            for number in range(10):
                body = {"graph": renamed(f"rider {number % 2}"), "version": ""}
                client(url)("PUT", "/graph", body, photo=f"0{number}.png")
        finally:
            studio.kill()
    ask = serve(port=urlsplit(url).port)
    graphs = [ask("GET", "/graph", photo=f"0{number}.png")["graph"] for number in range(10)]
    assert [graph["boxes"][0]["label"] for graph in graphs] == ["rider 0", "rider 1"] * 5
    assert all(graph["relations"] == GRAPH["relations"] for graph in graphs)
    model = tmp_path / "relations"
    command = ["train", "--config", "motifs", "--relations", out, "--out", model, "--xe.epochs", 1]
    cli("relgraph", *command, "--model.width", 16)
    labels = json.loads((model / "labels.json").read_text())
    assert (labels["classes"], labels["predicates"]) == (
        ["horse", "rider 0", "rider 1"],
        ["grooming"],
    )


def test_what_cannot_be_served(cli, run, photos, out, tmp_path):
    (tmp_path / "empty").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, message in (
            ([tmp_path / "empty", "--out", out], "no photos in this folder"),
            ([tmp_path / "nowhere", "--out", out], "no such file or folder"),
            ([run / "run.json", "--out", out], "run.json: not a photo"),
            ([photos, "--out", photos / "00.png"], "--out takes a folder"),
            ([photos, "--out", out, "--port", 70000], "from 0 to 65535"),
            ([photos, "--out", out, "--port", taken.getsockname()[1]], "is in use"),
            ([photos, "--out", out, "--relation-model", photos], "not a run folder"),
        ):
            assert message in cli("captioning", "studio", *arguments, "--model", run, status=1).err


def test_a_reviewed_photo_is_decoded_once_for_the_list(photos, out, monkeypatch):
    graph = GRAPH | {"version": 2, "image_id": "00.png", "reviewed": True}
    graph["fingerprint"] = fingerprint.fingerprint(photos / "00.png")
    out.mkdir()
    (out / "00.png.json").write_text(json.dumps(graph))
    opened, open_photo = [], fingerprint.open_photo
    monkeypatch.setattr(fingerprint, "open_photo", lambda p: opened.append(p) or open_photo(p))
    assert folders.Folders(photos, out).state("00.png") == "Reviewed"
    assert opened == [photos / "00.png"]
