import json
import shutil

import pytest
from PIL import Image

import captioning.cli
from captioning import Captioner
from relgraph import InputError, RegionStore

pytestmark = pytest.mark.slow

COLOURS = ("red", "green", "blue")


def sentence(number):
    return f"a {COLOURS[number % 3]} photo"


@pytest.fixture(scope="module")
def project(tmp_path_factory, write_photos, region_flags, relation_run):
    """A run trained with one command, on two data sets in two formats, and that command."""
    root = tmp_path_factory.mktemp("project")
    flickr, coco = write_photos(root / "flickr", 24), write_photos(root / "coco", 6)
    lines = [f"{i:02d}.png#0\t{sentence(i)} ." for i in range(25)]  # the last has no photo
    (root / "flickr.token.txt").write_text("\n".join(lines))
    for split, numbers in (
        ("train", [*range(15), 24]),
        ("dev", range(15, 21)),
        ("test", range(21, 24)),
    ):
        (root / f"flickr.{split}Images.txt").write_text("\n".join(f"{i:02d}.png" for i in numbers))
    images = [{"id": i, "file_name": f"{i:02d}.png"} for i in range(6)]
    annotations = [{"image_id": i, "caption": sentence(i)} for i in range(6) for _ in range(2)]
    (root / "coco.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    config = {
        "data": [
            {"captions": str(root / "flickr.token.txt"), "photos": str(flickr)},
            {"captions": str(root / "coco.json"), "photos": str(coco), "split": "train"},
        ],
        "graph": {"labeller": str(relation_run)},
        "model": {"width": 32, "feedforward": 32, "decoder_layers": 1},
        "xe": {"epochs": 10, "batch_size": 4, "lr": 0.005},
    }
    (root / "config.yaml").write_text(json.dumps(config))
    command = [
        "train",
        "--config",
        str(root / "config.yaml"),
        "--out",
        str(root / "run"),
        *region_flags,
    ]
    assert captioning.cli.main(command) == 0
    return root, command


def test_photos_store_and_python_give_the_same_right_captions(cli, project, tmp_path, region_flags):
    root, _ = project
    moved = shutil.copytree(
        root / "run", tmp_path / "moved", ignore=shutil.ignore_patterns("stores")
    )
    cli("relgraph", "extract", root / "flickr", "--out", tmp_path / "store", *region_flags)
    expected = [{"image_id": f"{i:02d}.png", "caption": sentence(i)} for i in range(24)]
    for source in ([root / "flickr"], ["--store", tmp_path / "store"]):
        assert (
            json.loads(cli("captioning", "caption", *source, "--model", moved, "--json").out)
            == expected
        )
    captioner, photo = Captioner.load(moved), root / "flickr/22.png"
    assert (
        captioner.caption_many([photo, Image.open(photo), captioner.graph(photo)])
        == [sentence(22)] * 3
    )


def test_results_can_be_scored_by_file_name(cli, project, tmp_path):
    root, _ = project
    results = tmp_path / "results.json"
    results.write_text(
        cli("captioning", "caption", root / "coco", "--model", root / "run", "--json").out
    )
    printed = cli("captioning", "score", results, "--references", root / "coco.json", "--json")
    assert json.loads(printed.out)["ROUGE_L"] == 1


def test_eval(cli, project, tmp_path):
    root, _ = project
    assert json.loads(cli("captioning", "eval", root / "run", "--json").out)["Bleu_3"] == 1
    assert "21 train images" in cli("captioning", "eval", root / "run", "--split", "train").out
    # A copy has no split lists beside it, and the run does not know its path.
    copy = [
        "--captions",
        shutil.copy(root / "flickr.token.txt", tmp_path),
        "--photos",
        root / "flickr",
    ]
    printed = cli("captioning", "eval", root / "run", *copy)
    assert "leaving out 15 images that the model was trained on" in printed.err
    assert "9 test images" in printed.out
    trained_on = ["--captions", root / "coco.json"]
    assert (
        "has no test images" in cli("captioning", "eval", root / "run", *trained_on, status=1).err
    )


def test_a_photo_that_broke_is_not_served_from_its_old_row(cli, project, tmp_path):
    root, _ = project
    photos = shutil.copytree(root / "flickr", tmp_path / "photos")
    data = [
        "--captions",
        root / "flickr.token.txt",
        "--photos",
        photos,
        "--store",
        tmp_path / "store",
    ]
    assert "3 test images" in cli("captioning", "eval", root / "run", *data).out
    (photos / "22.png").write_text("broken")
    assert "2 test images" in cli("captioning", "eval", root / "run", *data).out


def test_the_same_command_resumes_and_changed_data_is_refused(cli, project):
    root, command = project
    printed = cli("captioning", *command)
    assert "finished 10 of 10 epochs" in printed.err
    assert "leaving out 1 of 22 images" in printed.err
    original = (root / "coco.json").read_text()
    try:
        (root / "coco.json").write_text(original.replace("red", "pink"))
        assert "the data has changed" in cli("captioning", *command, status=1).err
    finally:
        (root / "coco.json").write_text(original)


def test_search_flags_and_a_broken_photo(cli, project, tmp_path):
    root, _ = project
    (tmp_path / "broken.png").touch()
    photos = [tmp_path / "broken.png", root / "coco/00.png"]
    printed = cli(
        "captioning", "caption", *photos, "--model", root / "run", "--search.max_words", 1, status=1
    )
    assert len(printed.out.split()) == 2
    assert "broken.png: not a photo" in printed.err


def test_features_of_another_recipe_are_refused(cli, project, tmp_path, region_flags):
    root, _ = project
    cli("relgraph", "extract", root / "coco", "--out", tmp_path, *region_flags, "--regions.grid", 1)
    printed = cli("captioning", "caption", "--store", tmp_path, "--model", root / "run", status=1)
    assert "grid is 1, not 3" in printed.err
    with pytest.raises(InputError, match="grid is 1, not 3"):
        Captioner.load(root / "run").caption(RegionStore(tmp_path)[0])


def test_training_on_a_store_takes_over_its_recipe(cli, project, tmp_path):
    root, _ = project
    data = ["--captions", root / "coco.json", "--store", root / "run/stores/1"]
    small = ["--model.width", 8, "--xe.epochs", 1, "--text.min_count", 1]
    cli("captioning", "train", "--config", "small", *data, *small, "--out", tmp_path)
    assert Captioner.load(tmp_path).graph(root / "coco/00.png")["box"].x.size(1) == 16


def test_synthetic_verbs_come_from_edge_labels(cli, tmp_path, write_photos):
    run = tmp_path / "run"
    assert (
        "synthetic scenes" in cli("captioning", "train", "--config", "synthetic", "--out", run).err
    )
    scores = json.loads(cli("captioning", "eval", run, "--json").out)
    assert scores["synthetic_verbs"] >= 0.95
    assert scores["synthetic_verbs_shuffled"] == pytest.approx(1 / 5, abs=0.08)
    assert cli("captioning", "caption", "--store", run / "stores/0", "--model", run).out.startswith(
        "synthetic-"
    )
    printed = cli(
        "captioning", "caption", write_photos(tmp_path / "photos", 1), "--model", run, status=1
    )
    assert "trained on synthetic scenes" in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("caption", "either photos or --store"),
        ("caption nothing.jpg", "nothing.jpg: no such file"),
        ("score nothing.json --references a.json", "nothing.json: No such file"),
        ("eval nothing", "nothing: not a run folder"),
        ("eval", "give --captions"),
        ("train --config small --out run", "give --captions"),
        ("train --config small --out run --captions .", "give --photos or --store"),
        ("train --config small --out run --captions a.json --photos .", "a.json: no such file"),
        ("train --config synthetic --out run --captions .", "takes no captions"),
        ("train --config synthetic --out run --model.widht 8", "did you mean --model.width"),
    ],
)
def test_mistakes_get_one_line(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    [line] = cli("captioning", *arguments.split(), status=1).err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_photos_are_found_in_another_case_and_a_near_match_is_named(
    cli, tmp_path, write_photos, region_flags
):
    photos, captions = write_photos(tmp_path / "photos", 3), tmp_path / "captions.csv"
    captions.write_text("Bild;Satz\n00.PNG;a photo\n01;a photo\n02.jpg;a photo\n")
    command = ["train", "--config=small", "--captions", captions, "--photos", photos]
    command += ["--model.width=8", "--xe.epochs=1", "--text.min_count=1", "--splits.val=[]"]
    command += ["--splits.train=[train,val,test]", "--graph.labeller=spatial", *region_flags]
    command += ["--columns", "image=Bild,caption=Satz", "--out", run := tmp_path / "run"]
    message = cli("captioning", *command).err
    assert "1 of 3 images that have no photo" in message
    assert "such as 02.jpg (near match: 02.png)" in message
    assert RegionStore(run / "stores/0", None).ids == ["00.png", "01.png"]
    assert "has finished" in cli("captioning", "train", "--config", run, "--out", run).err
