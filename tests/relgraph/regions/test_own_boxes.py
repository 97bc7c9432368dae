import json

import pytest
from PIL import Image

from relgraph import EDGE, InputError, RegionStore, graph_from_boxes, load_graph
from relgraph.io.photos import find_photos
from relgraph.recipe import Recipe
from relgraph.regions.extractor import RegionExtractor
from relgraph.regions.own_boxes import OwnBoxes

PHOTO = Image.new("RGB", (40, 30))


@pytest.fixture
def photos(tmp_path, write_photos):
    return write_photos(tmp_path / "photos", 2)


@pytest.fixture
def instances(tmp_path):
    """Write a file in which the first photo has a rider, and a horse that a test may change."""

    def write(image=(), more=(), **horse):
        rows = [
            {"id": 1, "image_id": 7, "category_id": 3, "bbox": [12, 2, 8, 14], "score": 0.5},
            {"id": 2, "image_id": "7", "category_id": 9, "bbox": [5, 9, 24, 25]} | horse,
        ]
        content = {
            "images": [
                {"id": 7, "file_name": "00.png"} | dict(image),
                {"id": 8, "file_name": "01.png"},
            ],
            "categories": [{"id": 3, "name": "person"}, {"id": 9, "name": "horse"}],
            "annotations": rows + [rows[0] | change for change in more],
        }
        (tmp_path / "instances.json").write_text(json.dumps(content))
        return tmp_path / "instances.json"

    return write


@pytest.mark.slow
def test_graph_uses_the_boxes_and_names_a_photo_that_is_not_listed(
    cli, tmp_path, photos, instances
):
    PHOTO.save(photos / "stray.png")
    file = instances(more=[{"iscrowd": 1}, {"id": 4, "bbox": [1, 1, 0, 5]}])
    options = ["--boxes", file, "--out", tmp_path, "--json", "--format", "json"]
    printed = cli("relgraph", "graph", photos, *options, status=1)
    first, second = json.loads(printed.out)
    assert first["boxes"] == [
        {"label": "person", "score": 0.5, "stated": False, "xyxy": [12, 2, 20, 16]},
        {"label": "horse", "score": 1, "stated": True, "xyxy": [5, 9, 29, 30]},
    ]
    assert "riding" in [row["predicate"] for row in first["relations"]] and not second["boxes"]
    assert "stray.png: no file_name" in printed.err
    assert "1 empty boxes, such as annotation 4" in printed.err


def test_extract_follows_changed_boxes(cli, tmp_path, photos, instances, tiny_models):
    store = tmp_path / "store"
    command = ["relgraph", "extract", photos, "--out", store]
    command += ["--regions.backbone", tiny_models / "siglip"]
    cli(*command, "--boxes", instances(bbox=[0, 0, 40, 30]))
    graph = RegionStore(store)[0]
    assert graph["box"].x[1].tolist() == pytest.approx(graph["image"].x[0].tolist(), abs=2e-3)
    assert "extracting 1 of 2" in cli(*command, "--boxes", instances(bbox=[0, 0, 9, 9])).err
    assert RegionStore(store)[0]["box"].xyxy[1].tolist() == [0, 0, 9, 9]
    assert "detector is 'annotations'" in cli(*command, status=1).err
    with pytest.raises(InputError, match="a photo alone is not enough"):
        RegionExtractor(Recipe.of(**RegionStore(store).recipe))({"a": PHOTO})


def test_boxes_are_scaled_to_a_resized_photo(photos, instances):
    boxes = OwnBoxes([instances({"width": 80, "height": 120})], find_photos([photos]))
    assert boxes("00.png", PHOTO).xyxy[0].tolist() == [6, 0.5, 10, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bbox": [9, 9, -3, 4]}, "annotation 2 has the bbox"),
        ({"bbox": [9, 9, "nan", 4]}, "annotation 2 has the bbox"),
        ({"bbox": [50, 9, 3, 4]}, "outside"),
        ({"score": 80}, "between 0 and 1"),
        ({"category_id": 4}, "annotation 2: category_id 4 is not listed"),
        ({"image": {"width": 30, "height": 40}}, "EXIF"),
        ({"image": {"file_name": "01.png"}}, "listed twice"),
        ({"more": [{}] * 999}, "1001 boxes; the limit is 1000"),
    ],
)
def test_faults_name_the_file_and_the_cause(photos, instances, change, message):
    with pytest.raises(InputError, match=rf"instances\.json.*{message}"):
        OwnBoxes([instances(**change)], find_photos([photos]))("00.png", PHOTO)


def test_a_model_trained_on_photos_gets_its_features(cli, tmp_path, photos, instances, tiny_models):
    file, run = instances(bbox=[5, 9, 24, 21]), tmp_path / "run"
    relation = {"image_id": 7, "subject_id": 1, "object_id": 2, "predicate_id": 1}
    relations = {"rel_categories": [{"id": 1, "name": "on"}], "rel_annotations": [relation]}
    file.write_text(json.dumps(json.loads(file.read_text()) | relations))
    train = ["--config", "motifs", "--relations", file, "--photos", photos, "--out", run]
    train += ["--model.backbone", tiny_models / "siglip", "--model.width", 8, "--val_share", 0]
    cli("relgraph", "train", *train, "--xe.epochs", 1, "--predict.threshold", 0)
    options = ["--boxes", file, "--model", run, "--out", tmp_path, "--format", "json"]
    cli("relgraph", "graph", photos, *options)
    saved = load_graph(tmp_path / "00.png.json")
    doubled = 2 * saved["box"].xyxy
    graph = graph_from_boxes(
        doubled, ["person", "horse"], (80, 60), model=run, photo=photos / "00.png"
    )
    assert (graph["box"].x.shape, graph[EDGE].num_edges) == ((2, 16), 2)
    assert (graph["box"].x - saved["box"].x).abs().max() < 2e-3
    assert graph[EDGE].score.tolist() == pytest.approx(saved[EDGE].score.tolist(), abs=1e-3)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")


def voc(name, xmin=11):
    box = f"<bndbox><xmin>{xmin}</xmin><ymin>7</ymin><xmax>30.0</xmax><ymax>24</ymax></bndbox>"
    return (
        f"<annotation><filename>{name}</filename><size><width>40</width><height>30</height></size>"
        f"<object><name>red horse</name>{box}<part><name>head</name>{box}</part></object>"
        f"<object><name>gone</name><deleted>1</deleted>{box}</object></annotation>"
    )


YOLO, NAMES = "1 0.5 0.5 0.5 0.6\n", "person\nred horse\n"


@pytest.mark.parametrize(
    "files",
    [
        {"00.xml": voc("renamed.png")},
        {"Annotations/x.XML": voc("00.PNG"), "ImageSets/train.txt": "00"},
        {"00.txt": YOLO, "classes.txt": NAMES, "notes.xml": "<a/>", "other.yml": "{"},
        {"day/00.txt": YOLO, "day/classes.txt": NAMES, "classes.txt": "cat\ndog"},
        {"obj_train_data/00.txt": YOLO, "obj.names": NAMES, "train.txt": "data/00.png"},
        {"labels/train/00.txt": f"\ufeff{YOLO}\r\n", "data.yaml": "names: [person, red horse]"},
        {"00.txt": "1 0.25 0.2 0.75 0.2 0.5 0.8", "data.yaml": "names: {1: red horse}"},
        {
            "00.txt": "1 .5 .5 .5 .6 .1 .1 2",
            "data.yaml": "{names: [a, red horse], kpt_shape: [1,3]}",
        },
    ],
    ids=[
        "labelimg voc",
        "devkit",
        "labelimg yolo",
        "nearest names",
        "cvat",
        "ultralytics",
        "polygon",
        "pose",
    ],
)
def test_voc_and_yolo_folders(tmp_path, photos, files):
    write(tmp_path / "own", files)
    boxes = OwnBoxes([tmp_path / "own"], find_photos([photos]))
    found = boxes("00.png", PHOTO)
    assert found.xyxy.tolist() == [pytest.approx([10, 6, 30, 24])]
    assert [boxes.classes[label] for label in found.label] == ["red horse"]


def test_each_split_of_a_yolo_folder_has_its_own_labels(tmp_path, write_photos, caplog):
    for split in ("train", "val"):
        write_photos(tmp_path / "images" / split, 2)
    labels = {"labels/train/00.txt": YOLO, "labels/val/00.txt": "0 .5 .5 1 1 0.25"}
    write(tmp_path, labels | {"data.yaml": "names: [person, horse]"})
    for given in ([tmp_path], [tmp_path / "labels/train", tmp_path / "labels/val"]):
        boxes = OwnBoxes(given, photos := find_photos([tmp_path / "images"]))
        found = [boxes(key, PHOTO) for key in photos]
        assert [own.label.tolist() for own in found] == [[1], [], [0], []]
        assert found[2].score.tolist() == [0.25]
    assert "has no labels for 2 photos, such as train/01.png" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"00.txt": YOLO}, "put classes.txt or data.yaml in it"),
        ({"00.txt": "1 20 15 20 18", "classes.txt": NAMES}, "00.txt, line 1.*shares from 0 to 1"),
        ({"00.txt": "\n2 .5 .5 .1 .1", "classes.txt": NAMES}, "line 2: class 2 is not listed"),
        ({"00.xml": voc("00.png")[:-9]}, "00.xml.*not valid XML"),
        ({"00.xml": voc("00.png", xmin=35)}, "object 1 has the inverted box"),
        ({"0 0.xml": voc("")}, r"none of these photos, such as 00.png \(near match: .*own/0 0\)"),
        ({"00.xml": '<?xml version="1.0" encoding="ANSI"?><a/>'}, "00.xml.*unknown encoding"),
        (
            {"README.txt": "", "a.json": ""},
            r"none of these photos.*1 .txt, 1 .json; if .*a.json has the boxes, name that.*VOC",
        ),
    ],
)
def test_faults_in_a_folder(tmp_path, photos, files, message):
    write(tmp_path / "own", files)
    with pytest.raises(InputError, match=message):
        OwnBoxes([tmp_path / "own"], find_photos([photos]))("00.png", PHOTO)


def test_labels_stay_with_the_photos_of_their_split(tmp_path, write_photos):
    for split, label in (("train", 0), ("valid", 1)):
        write_photos(tmp_path / split / "images", 1)
        write(tmp_path, {f"{split}/labels/00.txt": f"{label} .5 .5 1 1", "classes.txt": NAMES})
    train, valid = (tmp_path / split / "labels" for split in ("train", "valid"))
    boxes = OwnBoxes([train, valid], photos := find_photos([tmp_path]))
    assert [boxes(key, PHOTO).label.tolist() for key in photos] == [[0], [1]]
    with pytest.raises(InputError, match="lists none"):
        OwnBoxes([train], find_photos([tmp_path / "valid/images"]))


def test_an_image_that_is_declared_twice_alike_is_one(photos, instances):
    content = json.loads((file := instances({"file_name": "00.PNG"})).read_text())
    file.write_text(json.dumps(content | {"images": content["images"] * 2}))
    assert len(OwnBoxes([file], find_photos([photos]))("00.png", PHOTO).xyxy) == 2
