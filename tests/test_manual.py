"""What the manual shows keeps working: its examples run, and what it names exists.

``extending.md`` and ``how-to/coco.md`` need other data, and have their own tests.
"""

import base64
import json
import pkgutil
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import captioning
import relgraph
from relgraph.cli.console import CommandLine
from relgraph.regions.backbone import Tower

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES += sorted(ROOT.glob("*/starter*/README.md"))
# In this order, since a job may use what an earlier one made.
JOBS = ["graphs", "captions", "find-photos", "store-features", "use-the-layers", "correct-graphs"]
JOBS += ["teach", "train-relations", "train-a-captioner", "share-a-model", "steer"]
JOBS += ["score-graphs", "locate"]
TESTED_ELSEWHERE = ["extending", "coco"]
STEP = re.compile(
    r"```python\n(?P<python>.*?)```"
    r"|^    (?:torchrun [^\n]*?--no-python )?"
    r"(?P<command>(?:relgraph|captioning|python tools/\S+) [^\n]*)",
    re.DOTALL | re.MULTILINE,
)
BRIEFLY, FEW_SCENES = ["--xe.epochs", "1"], ["--data", "[{synthetic: 100}]"]


def text_of(page):
    return page.read_text("utf-8").replace("\\\n", " ")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def words_of(command):
    """Without a comment, brackets around what is optional, or the file that takes the output."""
    return shlex.split(re.sub(r" \[(--.*)\]", r" \1", command.partition(" > ")[0]), comments=True)


@pytest.fixture
def command_line(monkeypatch):
    """Returns a program's command line, without running anything."""
    monkeypatch.setattr(CommandLine, "run", lambda line, argv: line)
    return lambda program: pkgutil.resolve_name(f"{program}.cli:main")([])


def test_every_command_is_understood(command_line):
    commands = [step["command"] for page in PAGES for step in STEP.finditer(text_of(page))]
    ours = [words_of(command) for command in commands if command]
    ours = [words for words in ours if words[0] != "python"]
    assert len(ours) > 80
    for program, *arguments in ours:
        assert command_line(program).parse(arguments)[0] == arguments[0]


def test_every_flag_exists(command_line):
    known = set()
    for program in ("relgraph", "captioning"):
        for command in command_line(program).commands.values():
            known |= set(re.findall(r"--[\w.-]+", command.format_help()))
            known |= set(command.settings.flags() if command.settings else ())
    for script in (*ROOT.glob("tools/**/*.py"), *ROOT.glob("examples/*.py")):
        known |= set(re.findall(r'"(--[\w.-]+)"', script.read_text("utf-8")))
    named = {flag for page in PAGES for flag in re.findall(r"`(--[a-z_.-]+)[ `]", text_of(page))}
    assert len(named) > 50
    placeholders = {"--key", "--section.key"}
    of_plugins = {flag for flag in named if re.match(r"--model\.(en|de)coders\.", flag)}
    assert named - known - placeholders - of_plugins == {"--hypothesis-profile"}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_every_name_and_source_file_exists(page):
    for name in re.findall(r"`((?:relgraph|captioning)(?:\.\w+)+)", text_of(page)):
        pkgutil.resolve_name(name)
    folders = "relgraph|captioning|tools|tests|examples|configs|docs"
    paths = re.findall(rf"[` ]((?:{folders})/[a-z_/.-]*(?:\.\w+|/))[` \n]", text_of(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_job_is_run():
    pages = {page.stem for page in ROOT.glob("docs/how-to/*.md")}
    assert pages - set(TESTED_ELSEWHERE) == set(JOBS)


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    """The files that the manual speaks of. Its photos are parts of the demo's."""
    monkeypatch.chdir(tmp_path)
    demo = Image.open(shutil.copy(ROOT / "captioning" / "demo.jpg", "photo.jpg"))
    shutil.copytree(ROOT / "configs", "configs")
    names = [f"{letter}.jpg" for letter in "abcdef"]
    for folder in ("photos", "holiday"):
        Path(folder).mkdir()
    for number, name in enumerate(names):
        left, top = 60 * (number % 3), 90 * (number // 3)
        demo.crop((left, top, left + 300, top + 300)).save(name)
        shutil.copy(name, "photos")
    shutil.copy("a.jpg", "holiday/first.jpg")

    def table(header, *rows):
        return "\n".join([header, *(f"{name},{row}" for name in names for row in rows)])

    captions = "A man holds a theodolite.", "A man behind a theodolite."
    Path("captions.csv").write_text(table("image,caption", *captions))
    Path("boxes.csv").write_text(table("filename,class,xmin,ymin,xmax,ymax", "valve,20,20,80,80"))
    [phrases] = re.findall("```json(.*?)```", text_of(ROOT / "docs/how-to/locate.md"), re.DOTALL)
    Path("phrases.json").write_text(phrases)
    arrays = np.array([[2, 2, 22, 20], [10, 8, 38, 28]], "f4"), np.eye(2, 6, dtype="f4")
    encoded = "\t".join(base64.b64encode(array.tobytes()).decode() for array in arrays)
    Path("features.tsv").write_text(f"42\t40\t30\t2\t{encoded}\n")
    for file, first in (("relations.json", 0), ("test.json", 10)):
        ids = range(first, first + len(names))
        content = {
            "images": [{"id": i, "file_name": names[i - first]} for i in ids],
            "categories": [{"id": 0, "name": "person"}, {"id": 1, "name": "horse"}],
            "annotations": [
                {"id": 2 * i + c, "image_id": i, "category_id": c, "bbox": [i, 50 * c, 90, 90]}
                for i in ids
                for c in (0, 1)
            ],
            "rel_categories": [{"id": 1, "name": "riding"}],
            "rel_annotations": [
                {"image_id": i, "subject_id": 2 * i, "object_id": 2 * i + 1, "predicate_id": 1}
                for i in ids
            ],
        }
        Path(file).write_text(json.dumps(content))


@pytest.fixture
def each_photo_seen_once(monkeypatch):
    """The examples show the same few photos to the large networks again and again."""
    seen, encode = {}, Tower.__call__

    def remembered(tower, photos):
        key = tower, *(photo.tobytes() for photo in photos)
        if key not in seen:
            seen[key] = encode(tower, photos)
        return seen[key]

    monkeypatch.setattr(Tower, "__call__", remembered)


def correct_the_graphs(studio):
    """What a person does in the studio."""
    for photo in Path("photos").iterdir():
        graph = relgraph.graph_from_photo(photo)
        graph[relgraph.EDGE].stated[:] = graph["box"].stated[:] = graph.reviewed = True
        relgraph.save_graph(graph, f"graphs/{photo.name}.json")


@pytest.fixture
def follow(cli, capsys, monkeypatch):
    """Does what a page says, and returns what that printed."""
    wait = captioning.Studio.wait

    def work_in(studio):
        correct_the_graphs(studio)
        with monkeypatch.context() as patch:
            patch.setattr(captioning.Studio, "wait", wait)
            studio.close()

    monkeypatch.setattr(captioning.Studio, "wait", work_in)
    monkeypatch.setattr("webbrowser.open", lambda address: True)

    def run_command(command):
        program, *arguments = words_of(command)
        if arguments[0] in ("train", "tools/train.py"):
            arguments += BRIEFLY + (FEW_SCENES if "synthetic" in command else [])
        if program != "python":
            return cli(program, *arguments).out
        monkeypatch.setattr(sys, "argv", arguments)
        monkeypatch.setattr("gc.freeze", lambda: None)
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
        return capsys.readouterr().out

    def run_page(page, commands=True):
        names, printed = {}, ""
        for step in STEP.finditer(text_of(page)):
            try:
                if step["python"]:
                    exec(step["python"], names)
                    printed += capsys.readouterr().out
                elif commands:
                    printed += run_command(step["command"])
            except Exception as error:
                error.add_note(f"in {name_of(page)}: {step[0]}")
                raise
            if edit := re.search(r"then change `(\w+)` to `(\w+)` in (\S+)", step[0]):
                old, new, file = edit.groups()
                Path(file).write_text(Path(file).read_text().replace(f'"{old}"', f'"{new}"'))
        return printed

    return run_page


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.usefixtures("hub", "users_files", "each_photo_seen_once")
def test_the_examples_run(follow):
    assert "camera" in follow(ROOT / "README.md")
    printed = {job: follow(ROOT / "docs" / "how-to" / f"{job}.md") for job in JOBS}
    for page in ROOT.glob("docs/*.md"):
        if page.stem not in TESTED_ELSEWHERE:  # its commands need data sets
            printed[page.name] = follow(page, commands=False)

    assert "man wearing suit" in printed["graphs"]
    assert "first.jpg" in printed["find-photos"]
    assert "AP at IoU 0.5" in printed["teach"] and Path("shared/taught/README.md").exists()
    assert "riding" in printed["train-relations"]
    assert "F1@100" in printed["score-graphs"] and "1.0 []" in printed["score-graphs"]
    assert "man at [" in printed["locate"] and Path("found/photo.jpg.png").exists()
    assert "[2, 5, 512]" in printed["layers.md"] and "[4, 64]" in printed["layers.md"]
    assert "CIDEr-D" in printed["train-a-captioner"]
    assert "black coat" in printed["steer"] and "telescope" in printed["steer"]
    assert "theodolite" in json.loads(Path("shared/mine/vocabulary.json").read_text())["words"]
    for file in ("graph.pdf", "found.png", "why/explanations.html", "panel.pdf", "ride.svg"):
        assert Path(file).stat().st_size > 1000
