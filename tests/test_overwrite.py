"""No command replaces its input, or a user's file unless told to."""

import json
import shutil
from pathlib import Path

import experiments
import pytest
from matplotlib.figure import Figure

import captioning
import relgraph
from relgraph import InputError
from relgraph.io.export import FORMATS, PICTURES

RELEASED = Path(__file__).parent / "fixtures" / "formats" / "run-2"
REFUSED = "write elsewhere, or add --overwrite"


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "work"))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def edit(path):
    """Change a file in a way that leaves it valid, with all its marks."""
    path.write_bytes(path.read_bytes() + b"\n")


@pytest.fixture
def refused(cli):
    """Run a command that must fail and change nothing, and return its message."""

    def run(*command):
        before, message = contents(), cli(*command, status=1).err
        assert contents() == before
        return message

    return run


@pytest.fixture
def draw(cases):
    return "relgraph", "draw", cases / "hico-det", "--out", ".", "--format"


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.slow] * (k in PICTURES)) for k in FORMATS]
)
def test_only_our_own_files_are_replaced_unasked(cli, refused, draw, kind):
    path = Path(f"a.jpg.{kind}")
    if kind in PICTURES:
        Figure().add_subplot().imshow([[0, 1]]).figure.savefig(path, dpi=160)
    else:
        path.write_text('{"notes": "mine"}')
    own = path.read_bytes()
    assert f"{path}: exists, and this command has no record of writing it; {REFUSED}" in refused(
        *draw, kind
    )
    cli(*draw, kind, "--overwrite")
    assert path.read_bytes() != own
    cli(*draw, kind)


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=pytest.mark.slow) if k in PICTURES else k for k in FORMATS]
)
def test_an_edit_of_any_format_is_kept(cli, refused, draw, kind):
    cli(*draw, kind)
    edit(path := Path(f"a.jpg.{kind}"))
    assert f"{path}: has been edited; {REFUSED}" in refused(*draw, kind)


def test_a_graph_that_is_saved_from_python_is_the_users(cli, refused, draw):
    cli(*draw, "json")
    graph = relgraph.load_graph(path := Path("a.jpg.json"))
    graph["box"].xyxy[0, 0] += 1
    for folder in (".", "copies"):
        relgraph.save_graph(graph, folder / path)
        assert REFUSED in refused(*draw, "json", "--out", folder)


def test_a_file_of_an_earlier_release_is_the_users(refused, draw):
    Path("graph.json").rename("a.jpg.json")
    assert REFUSED in refused(*draw, "json")


@pytest.mark.parametrize("source", ["out/a.jpg.json", "out", "link.json"])
def test_no_graph_is_drawn_over_itself(cli, refused, draw, source):
    cli(*draw, "json", "--out", "out")
    Path("link.json").symlink_to("out/a.jpg.json")
    command = "relgraph", "draw", source, "--out", "out", "--format", "json", "--overwrite"
    assert "is one of the files being read" in refused(*command)


@pytest.mark.slow
def test_graph_keeps_the_users_files(cli, refused, write_photos, detector_flags, table_run):
    photos = write_photos(Path("mine"), 1)
    command = "relgraph", "graph", photos, "--out", photos, "--model", table_run, *detector_flags
    (photos / "00.png.json").write_text("[]")
    assert REFUSED in refused(*command)
    cli(*command, "--overwrite")
    assert cli(*command).out.count("00.png") == 1  # its picture is not taken for a photo
    shutil.copy(photos / "00.png", photos / "00.png.png")
    assert "is one of the files being read" in refused(*command, "--overwrite")
    with pytest.raises(InputError, match="being read"):
        relgraph.draw_graph(relgraph.load_graph("graph.json"), "mine/00.png", "mine/00.png")


@pytest.mark.slow
def test_eval_keeps_the_references(cli, refused):
    command = "captioning", "eval", "captioner", "--results"
    cli(*command, "results.json")
    cli(*command, "results.json")
    Path("folder").mkdir()
    shutil.copy("results.json", "folder/c.json")
    for given in ("folder/c.json", "folder"):
        message = refused(*command, "folder/c.json", "--captions", given, "--overwrite")
        assert "is one of the files being read" in message
    assert "is being read" in refused(*command, "captioner/vocabulary.json", "--overwrite")
    assert REFUSED in refused(*command, "expected.json")
    rows = json.loads(Path("folder/c.json").read_text())
    assert all(row.keys() == {"image_id", "caption"} for row in rows)
    rows[0]["caption"] = "a corrected caption"
    cli(*command, edited := Path("edited.json"))
    edited.write_text(json.dumps(rows, indent=1))
    assert "edited.json: has been edited" in refused(*command, edited)
    captioning.evaluate("captioner", results="expected.json", overwrite=True)
    assert Path("expected.json").read_text() == Path("results.json").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "name"), [("--explain", "explanations.html"), ("--draw", "*.png")]
)
def test_caption_keeps_the_users_files(cli, refused, flag, name):
    command = "captioning", "caption", "graph.json", "--model", "captioner", flag, "out"
    cli(*command)
    cli(*command)
    [path] = Path("out").glob(name)
    edit(path)
    assert "has been edited" in refused(*command)
    cli(*command, "--overwrite")
    cli(*command)


@pytest.mark.parametrize(
    ("name", "command"),
    [("demo.png", "demo --out ."), ("found.png", "search dog --photos photos --sheet found.png")],
)
def test_pictures_are_refused_before_any_work(refused, write_photos, name, command):
    shutil.copy(write_photos(Path("photos"), 1) / "00.png", name)
    assert REFUSED in refused("captioning", *command.split())


@pytest.mark.slow
def test_an_edited_sheet_is_kept(cli, refused, draw, write_photos):
    cli(*draw, "json")
    write_photos(Path("photos"), 1)
    command = "captioning", "search", "? ? bench", "--store", "a.jpg.json", "--photos", "photos"
    command += "--sheet", "found.svg"
    cli(*command)
    cli(*command)
    edit(Path("found.svg"))
    assert "found.svg: has been edited" in refused(*command)
    cli(*command, "--overwrite")


def test_an_export_replaces_only_an_export_and_only_when_told(cli, refused):
    command = "relgraph", "export", "motifs", "--out"
    cli("captioning", "export", "captioner", "--out", "out")
    Path("out/models").mkdir()
    Path("out/models/mine.pt").write_text("mine")
    assert "add --overwrite" in refused(*command, "out")
    cli(*command, "out", "--overwrite")
    cli(*command, "fresh")
    old, new = ({path.name for path in Path(name).iterdir()} for name in ("out", "fresh"))
    assert old == new | {"models"}
    assert Path("out/models/mine.pt").exists()
    for run in ("motifs", "captioner"):
        assert "is a run" in refused(*command, run, "--overwrite")
    assert "is a run" in refused("relgraph", "export", "out", "--out", "out", "--overwrite")


def test_an_experiments_report_keeps_the_users_results(capsys):
    Path("plan.yaml").write_text("groups: [{name: g, variants: [{name: v, run: captioner}]}]")
    Path("test").mkdir()
    Path("test/results.json").write_text("[]")
    command = ["plan.yaml", "--out", ".", "--report"]
    assert experiments.main(command) == 1
    assert REFUSED in capsys.readouterr().err
    assert [experiments.main(command + more) for more in (["--overwrite"], [])] == [
        0,
        0,
    ]
    edit(Path("test/results.md"))
    assert experiments.main(command) == 1
    assert "results.md: has been edited" in capsys.readouterr().err
