"""Captions from Label Studio, and in a text file beside each photo."""

import json

import pytest

from captioning.data.readers import caption_files, read_captions
from relgraph import InputError


def read(path, **options):
    return {image.file_name: image.captions for image in read_captions(path, **options)}


@pytest.mark.parametrize(
    "references",
    ["label-studio-csv/refs.csv", "label-studio-json/refs.json", "caption-txt-per-photo/photos"],
)
def test_cases_score_100(cli, cases, references):
    results = (cases / references).with_name("results.json")
    printed = cli("captioning", "score", results, "--references", cases / references, "--json")
    assert json.loads(printed.out)["Bleu_4"] == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    "cell",
    [
        '{"text": ["a dog", "a pup"]}',
        '["a dog", {"text": ["a pup"]}]',
        "{'text': ['a dog', 'a pup']}",
    ],
)
def test_a_cell_with_several_captions(tmp_path, cell):
    quoted = cell.replace('"', '""')
    rows = f'image,caption,was_cancelled\na.jpg,"{quoted}",False\nb.jpg,{{sic}},\nb.jpg,no,True'
    (tmp_path / "a.csv").write_text(rows)
    assert read(tmp_path / "a.csv") == {"a.jpg": ["a dog", "a pup"], "b.jpg": ["{sic}"]}


def test_json_min(tmp_path, caplog):
    rows = [
        {},
        {"caption": {"text": ["a", "b"]}},
        {"caption": [{"text": ["c"], "original_width": 9}]},
    ]
    rows = [{"captioning": "a.jpg", "id": 1, "annotation_id": 1} | row for row in rows]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert read(tmp_path / "a.json") == {"a.jpg": ["a", "b"]}
    assert "1 tasks without a caption" in caplog.text and "1 texts about a region" in caplog.text


def export(path, *annotations):
    def annotation(texts):
        results = [
            {"from_name": name, "type": "textarea", "value": {"text": [text]}}
            for name, text in texts.items()
        ]
        return {"result": results, "was_cancelled": "skipped" in texts.values()}

    data = {"captioning": "/data/upload/1/0a1b2c3d-a.jpg", "caption": "a model's guess"}
    path.write_text(json.dumps([{"data": data, "annotations": list(map(annotation, annotations))}]))
    return path


def test_every_annotation_counts_and_finds_the_uploaded_photo(cli, tmp_path):
    texts = {"caption": "a dog", "notes": "blurred"}, {"caption": "a pup"}, {"caption": "skipped"}
    assert list(read(export(tmp_path / "a.json", *texts)).values()) == [["a dog", "a pup"]]
    (tmp_path / "r.json").write_text('[{"image_id": "a.jpg", "caption": "a pup"}]')
    printed = cli("captioning", "score", tmp_path / "r.json", "--references", tmp_path / "a.json")
    assert "left out 1 texts in 'notes'" in printed.err


def test_the_advice_for_several_text_areas_works(tmp_path):
    path = export(tmp_path / "a.json", {"en": "a dog", "de": "ein Hund"})
    with pytest.raises(InputError, match="'en', 'de'; choose with --columns caption=NAME"):
        read(path)
    assert list(read(path, columns="caption=de").values()) == [["ein Hund"]]


@pytest.fixture
def folder(tmp_path):
    files = {"train/a.jpg": "", "train/a.txt": "\ufeffa dog\r\n\r\n2 dogs\r\n", "README.txt": "Hi"}
    files |= {"test/a.PNG": "", "test/a.PNG.TXT": "a cat", "b.jpg": "", "b.json": "{}"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    return tmp_path


def test_a_text_file_beside_each_photo(folder, caplog):
    assert [(i.image_id, i.split, i.captions) for i in read_captions(folder)] == [
        ("test/a.PNG", "test", ["a cat"]),
        ("train/a.jpg", "train", ["a dog", "2 dogs"]),
    ]
    assert "1 images, such as b.jpg, have no caption" in caplog.text
    assert folder / "train/a.txt" in caption_files(folder)


def test_text_files_do_not_hide_a_table_and_labels_are_no_captions(folder):
    (folder / "all.csv").write_text("image,caption\nb.jpg,a bus")
    with pytest.raises(InputError, match=r"has both all\.csv and \.txt files"):
        read(folder)
    (folder / "b.json").unlink()
    (folder / "test/a.PNG.TXT").write_text("0 0.5 0.5 0.2 0.2\n")
    assert read(folder) == {"b.jpg": ["a bus"]}


@pytest.mark.slow
def test_train_and_eval_take_a_folder_with_text_files(cli, tmp_path, write_photos, region_flags):
    photos, run = write_photos(tmp_path / "photos", 6), tmp_path / "run"
    for photo in list(photos.iterdir()):
        photo.with_suffix(".txt").write_text("a noisy photo\n")
    data = ["--captions", photos, "--photos", photos]
    flags = ["--model.width=8", "--xe.epochs=1", "--text.min_count=1", "--graph.labeller=spatial"]
    cli("captioning", "train", "--config=small", *data, *flags, *region_flags, "--out", run)
    assert "noisy" in (run / "vocabulary.json").read_text()
    assert "CIDEr" in json.loads(cli("captioning", "eval", run, *data, "--json").out)
