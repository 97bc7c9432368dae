"""``relgraph graph`` resumes, and keeps what is the user's or another photo's."""

import errno
import json
import os
import shutil
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import relgraph
from relgraph import InputError, graph_job
from relgraph.io.photos import decoded_batches
from relgraph.regions.extractor import RegionExtractor

pytestmark = pytest.mark.slow

CAPTIONER = Path(__file__).parents[1] / "fixtures" / "formats" / "run-2" / "captioner"
NAMES = ["a.png", "b.png"]


def write_photo(path, seed, size=(96, 64)):
    pixels = np.random.default_rng(seed).integers(256, size=(6, 8, 3), dtype="uint8")
    Path(path).parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC).save(path)


def files(folder="graphs"):
    """Each file's bytes and inode, which a rewrite changes."""
    return {p.name: (p.read_bytes(), p.stat().st_ino) for p in Path(folder).glob("[!.]*")}


def brighten(path):
    Image.open(path).point(lambda value: value + 3).save(path)


def as_version_1(folder="graphs"):
    """Leave the folder as the releases without records and fingerprints did."""
    shutil.rmtree(f"{folder}/.relgraph")
    for path in Path(folder).glob("*.json"):
        content, names = json.loads(path.read_text()), relgraph.load_graph(path).names
        for key in ("fingerprint", "written", "terms", "reviewed"):
            del content[key]
        for row in content["boxes"] + content["relations"]:
            del row["stated"]
        path.write_text(json.dumps(content | vars(names) | {"version": 1, "digest": "0" * 16}))


def rename_first_box(path):
    content = json.loads(Path(path).read_text())
    content["boxes"][0]["label"] = "zeppelin"
    Path(path).write_text(json.dumps(content))


@pytest.fixture
def graph(cli, tmp_path, monkeypatch, detector_flags, table_run):
    """Run the command; ``graph.computed`` lists the photos that the models saw."""
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(NAMES):
        write_photo(f"day1/{name}", seed)
    extract = RegionExtractor.__call__

    def counted(self, photos, broken=None):
        run.computed += photos
        run.meanwhile()
        return extract(self, photos, broken)

    def run(*flags, photos="day1", formats="json dot", status=0):
        run.computed = []
        command = ["graph", photos, "--model", table_run, *detector_flags, "--regions.max_boxes", 3]
        return cli("relgraph", *command, "--format", *formats.split(), *flags, status=status)

    run.meanwhile = lambda: None
    monkeypatch.setattr(RegionExtractor, "__call__", counted)
    return run


@pytest.mark.parametrize("formats", ["json dot", "dot"])
def test_a_second_run_computes_and_writes_nothing_and_prints_the_same(graph, formats):
    fresh = graph("--json", "--out", "fresh").out
    first, before = graph(formats=formats).out, files()
    assert graph.computed == NAMES
    for flags, printed in (([], first), (["--json"], fresh)):
        assert graph(*flags, formats=formats).out == printed
        assert (graph.computed, files()) == ([], before)
    graph("--overwrite", formats=formats)
    assert graph.computed == NAMES


def test_an_interrupted_run_goes_on_where_it_stopped(graph):
    def interrupt():
        if graph.computed == NAMES:
            raise KeyboardInterrupt

    graph.meanwhile = interrupt
    graph(status=130)
    assert [result["image_id"] for result in json.loads(graph("--json").out)] == NAMES
    assert graph.computed == ["b.png"]


def test_a_picture_is_drawn_after_its_triplets_and_while_the_next_photo_is_in_the_models(
    graph, monkeypatch, capsys
):
    drawing, next_photo, printed = threading.Event(), threading.Event(), []

    def draw(*_, **__):
        printed.append(capsys.readouterr().out)
        drawing.set()
        assert next_photo.wait(60)
        return b"a picture"

    def interrupt():
        if graph.computed == NAMES:
            assert drawing.wait(60)
            next_photo.set()
            raise KeyboardInterrupt

    monkeypatch.setattr("relgraph.drawing.figure.graph_picture", draw)
    graph.meanwhile = interrupt
    graph(formats="png", status=130)
    assert printed[0].startswith("a.png\n")
    assert list(files()) == ["a.png.png"]
    graph(formats="png")
    assert graph.computed == ["b.png"]


@pytest.mark.parametrize("name", NAMES)
def test_a_picture_that_cannot_be_written_is_named(graph, monkeypatch, name):
    write = graph_job.write_output

    def write_unless_full(path, *rest):
        if path.name == f"{name}.png":
            raise OSError(errno.ENOSPC, "No space left", str(path))
        write(path, *rest)

    monkeypatch.setattr(graph_job, "write_output", write_unless_full)
    assert f"{name}.png: No space left" in graph(formats="json png", status=1).err


def test_a_photo_whose_triplets_cannot_be_printed_gets_its_files(graph, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.tqdm.write", interrupt)
    graph(status=130)
    assert files().keys() == {"a.png.json", "a.png.dot"}


def nearly(text):
    return pytest.approx(float(text), rel=1e-4, abs=1e-3)


def test_batches_hold_only_new_photos_and_keep_the_order_and_the_faults(graph, monkeypatch):
    """As on a GPU."""
    names = [f"{letter}.png" for letter in "abcdefghij"]
    for seed, name in enumerate(names):
        write_photo(f"day1/{name}", seed)
    expected = json.loads(graph("--json", "--out", "singly").out)
    graph(photos="day1/b.png")
    write_photo("day2/f.png", 70)
    graph(photos="day2")
    for name in ("a.png", "h.png"):
        Path("day1", name).write_text("no photo")
    sizes, decoded = [], []

    def batches(self, photos, broken):
        for batch in decoded_batches(photos, broken, 4):
            decoded.append(list(map(weakref.ref, batch.values())))
            yield batch

    def note():
        sizes.append((len(graph.computed), sum(photo() is not None for photo in decoded[0])))

    monkeypatch.setattr(RegionExtractor, "batches", batches)
    graph.meanwhile = note
    printed = graph("--json", status=1)
    kept = [row for row in expected if row["image_id"] not in ("a.png", "f.png", "h.png")]
    rounded = json.loads(json.dumps(kept), parse_float=nearly)  # a batch rounds differently
    assert json.loads(printed.out) == rounded
    assert graph.computed == ["c.png", "d.png", "e.png", "g.png", "i.png", "j.png"]
    assert [count for count, _ in sizes] == [3, 5, 6]
    assert [alive for _, alive in sizes][::2] == [3, 0]  # of the first batch's photos
    for message in ("a.png: not a photo", "h.png: not a photo", "f.png.json: was made for another"):
        assert message in printed.err


def test_missing_formats_and_other_pictures_need_no_model(graph):
    graph("--out", "fresh", formats="json graphml png")
    graph(formats="dot")
    graph(formats="json graphml png")
    assert not graph.computed
    before = files()
    assert all(before[name][0] == content for name, (content, _) in files("fresh").items())
    Path("graphs/a.png.graphml").unlink()
    graph("--top", 0, formats="json graphml png")
    assert not graph.computed
    changed = {name for name, file in files().items() if file != before[name]}
    assert changed - {"a.png.graphml"} == {"a.png.png", "b.png.png", "b.png.graphml"}
    assert files()["a.png.graphml"][0] == before["a.png.graphml"][0]


def test_a_changed_photo_setting_or_model_is_computed_again(graph, tiny_models, table_run):
    detector = shutil.copytree(tiny_models / "detector", "detector")
    model = shutil.copytree(table_run, "model")
    flags = ["--regions.detector", detector, "--model", model]
    graph(*flags)
    brighten("day1/b.png")
    graph(*flags)
    assert graph.computed == ["b.png"]
    relgraph.load_graph("graphs/b.png.json", photo="day1/b.png")
    config = Path(model, "config.yaml")
    for change in (
        lambda: flags.extend(["--regions.max_boxes", 2]),
        lambda: os.utime("detector/model.safetensors", (1, 1)),
        lambda: config.write_text(config.read_text().replace("threshold: 0", "threshold: 00")),
    ):
        change()
        graph(*flags)
        assert graph.computed == NAMES


def test_folders_may_be_moved(graph):
    graph()
    Path("graphs").rename("moved")
    brighten("day1/a.png")
    graph("--out", "moved")
    assert graph.computed == ["a.png"]
    Path("day1").rename("monday")
    graph("--out", "moved", photos="monday")
    assert not graph.computed


def test_edited_files_are_passed_over_with_a_line_each(graph):
    graph()
    rename_first_box("graphs/a.png.json")
    Path("graphs/b.png.dot").write_text("mine")
    write_photo("day1/c.png", 2)
    before, printed = files(), graph("--json", "--regions.max_boxes", 2)
    for name in ("a.png.json", "b.png.dot"):
        assert files()[name] == before[name]
        assert printed.err.count(f"{name}: has been edited; passing over it") == 1
    assert graph.computed == ["b.png", "c.png"]
    assert [result["image_id"] for result in json.loads(printed.out)] == [*NAMES, "c.png"]
    assert "zeppelin" in printed.out
    assert "zeppelin" in Path("graphs/a.png.dot").read_text()
    graph("--overwrite")
    assert not any(b"zeppelin" in content or content == b"mine" for content, _ in files().values())


@pytest.mark.parametrize("name", NAMES)
def test_an_edit_that_is_saved_while_it_runs_is_kept(graph, name):
    graph()
    graph.meanwhile = lambda: graph.computed[1:] or rename_first_box(f"graphs/{name}.json")
    printed = graph("--regions.max_boxes", 2)
    assert "zeppelin" in Path(f"graphs/{name}.json").read_text()
    assert f"{name}.json: has been edited" in printed.err


def test_a_graph_without_a_fingerprint_is_kept_and_not_taken_for_the_photos(graph):
    Path("graphs").mkdir()
    typed = {"image_id": "a.png", "width": 96, "height": 64, "relations": []}
    text = json.dumps(typed | {"boxes": [{"label": "zeppelin", "xyxy": [0, 0, 9, 9]}]})
    Path("graphs/a.png.json").write_text(text)
    printed = graph("--json", status=1)
    assert Path("graphs/a.png.json").read_text() == text
    assert files().keys() == {"a.png.json", "b.png.json", "b.png.dot"}
    assert ("may be another photo's" in printed.err, "zeppelin" in printed.out) == (True, False)
    graph(formats="dot")
    assert "zeppelin" not in Path("graphs/a.png.dot").read_text()


def test_an_earlier_releases_folder_is_taken_over_where_nothing_is_lost(graph):
    graph(formats="json png")
    fresh = {name: content for name, (content, _) in files().items()}
    as_version_1()
    assert "pass" not in graph(formats="json png").err
    assert {name: content for name, (content, _) in files().items()} == fresh
    assert "pass" not in graph("--top", 0, formats="json png").err
    assert not graph.computed


@pytest.mark.parametrize(
    "edit",
    [
        lambda content: content["boxes"][0].update(label="zeppelin"),
        lambda content: content["boxes"][0].update(score=1),
        lambda content: content["boxes"][0].update(note="mine"),
        lambda content: content.update(reviewed=True),
        lambda content: content["boxes"][0].update(score=0.01),
    ],
)
def test_an_earlier_releases_file_is_kept_after_any_edit(graph, edit):
    graph(formats="json")
    as_version_1()
    edit(content := json.loads(Path("graphs/a.png.json").read_text()))
    Path("graphs/a.png.json").write_text(json.dumps(content))
    before, printed = files(), graph()
    assert files()["a.png.json"] == before["a.png.json"]
    assert "a.png.json: differs from the models' graph; passing over it" in printed.err
    assert "delete any such file" in printed.err
    assert content["boxes"][0]["label"] in Path("graphs/a.png.dot").read_text()


def test_an_earlier_file_of_another_precision_is_still_the_photos(graph):
    graph(formats="json")
    as_version_1()
    content = json.loads(Path("graphs/a.png.json").read_text())
    for box in content["boxes"]:
        left, _, right, _ = box["xyxy"]
        box["xyxy"][2] -= 0.07 * (right - left)
    Path("graphs/a.png.json").write_text(json.dumps(content))
    assert "a.png.json: differs from the models' graph; passing over it" in graph().err


def test_other_formats_show_an_edited_graph_when_no_json_is_asked_for(graph):
    graph()
    rename_first_box("graphs/a.png.json")
    Path("graphs/b.png.json").write_text('{"title": "a photo manager\'s notes"}')
    graph(formats="graphml")
    assert "zeppelin" in Path("graphs/a.png.graphml").read_text()
    assert Path("graphs/b.png.graphml").exists()


def test_guesses_do_not_replace_the_copy_that_draw_made_of_an_edited_graph(graph, cli):
    graph("--out", "guesses")
    graph("--out", "mine")
    rename_first_box("mine/a.png.json")
    for _ in range(2):
        cli("relgraph", "draw", "mine", "--format", "json")
    before = files()["a.png.json"]
    assert "a.png.json: is a copy" in graph().err
    assert graph.computed == ["b.png"]
    assert "is a copy" in cli("relgraph", "draw", "guesses", "--format", "json", status=1).err
    assert files()["a.png.json"] == before


@pytest.mark.parametrize("given", ["inside", "file", "same path", "version 1"])
def test_another_days_photo_replaces_nothing_however_it_is_given(graph, monkeypatch, given):
    graph()
    write_photo("day2/a.png", 7)
    out, photos = Path("graphs").resolve(), "day2"
    if given in ("inside", "file"):
        monkeypatch.chdir("day2")
        photos = "." if given == "inside" else "a.png"
    elif given == "same path":  # as a memory card's
        Path("day1").rename("archive")
        photos = Path("day2").rename("day1")
    else:
        as_version_1()
    before = files(out)
    assert "another photo" in graph("--out", out, photos=photos, status=1).err
    assert files(out) == before


@pytest.mark.parametrize("formats", ["json dot", "png", "edited", "unrecorded"])
def test_another_days_photo_of_the_same_name_replaces_nothing(graph, formats):
    state, formats = formats, formats if formats == "png" else "json dot"
    graph(formats=formats)
    if state == "edited":
        rename_first_box("graphs/a.png.json")
    elif state == "unrecorded":
        shutil.rmtree("graphs/.relgraph")
    write_photo("day2/a.png", 7)
    write_photo("day2/c.png", 8)
    before, printed = files(), graph(photos="day2", formats=formats, status=1)
    assert files().items() > before.items()
    assert ("another photo" in printed.err, graph.computed) == (True, ["c.png"])
    assert "a.png" not in printed.out


def test_a_resized_copy_is_the_same_photo_and_a_fixed_cameras_next_is_not(graph):
    graph()
    write_photo("camera/a.png", 0)
    brighten("camera/a.png")
    assert "another photo of that name" in graph(photos="camera", status=1).err
    write_photo("small/a.png", 0, (48, 32))
    graph(photos="small")
    assert json.loads(Path("graphs/a.png.json").read_text())["width"] == 48


def test_pictures_among_the_photos_are_no_photos(graph):
    graph("--out", "day1", formats="png")
    Image.open("day1/a.png.png").convert("RGB").save("day1/a.png.png")  # an editor drops the mark
    shutil.copy("day1/b.png.png", "day1/copy.png")
    for out in ("day1", "elsewhere"):
        results = json.loads(graph("--json", "--out", out, formats="png").out)
        assert [result["image_id"] for result in results] == NAMES


def test_a_graph_is_drawn_only_on_its_photo(graph, cli):
    graph()
    write_photo("day2/a.png", 7)
    Path("turned").mkdir()
    ImageOps.mirror(Image.open("day1/a.png")).save("turned/a.png")
    path = "graphs/a.png.json"
    for folder, cause in (("day2", "another photo"), ("turned", "rotated or mirrored")):
        draw = "relgraph", "draw", path, "--photos", folder, "--out", "out", "--format", "dot"
        caption = "captioning", "caption", path, "--photos", folder, "--draw", "out"
        for command in (draw, (*caption, "--model", CAPTIONER)):
            assert cause in cli(*command, status=1).err
        with pytest.raises(InputError, match=cause):
            relgraph.draw_graph(relgraph.load_graph(path), f"{folder}/a.png", "out/a.png")
    assert not Path("out").exists()


def test_drawing_another_days_graph_keeps_the_first_days_picture(graph, cli):
    write_photo("day2/a.png", 7)
    graph("--out", "other", photos="day2")
    graph(formats="json png")
    write_photo("small/a.png", 0, (48, 32))
    cli("relgraph", "draw", "graphs/a.png.json", "--photos", "small")
    before = files()
    assert "another photo" in cli("relgraph", "draw", "other", status=1).err
    assert files() == before


def test_another_top_gives_new_rows_and_marks_without_the_models(graph):
    formats = "dot graphml csv jsonl txt"
    graph("--top", 0, formats=formats)
    before = files()
    assert before["b.png.jsonl"][0] == b""
    graph("--top", 0, formats=formats)
    assert files() == before
    Path("graphs/a.png.csv").write_text("mine")
    graph("--top", "all", formats=formats)
    changed = [
        kind
        for kind in formats.split()
        if files()[f"b.png.{kind}"][0] != before[f"b.png.{kind}"][0]
    ]
    assert changed == ["graphml", "csv", "jsonl", "txt"]
    assert graph.computed == [] and files()["a.png.csv"][0] == b"mine"
