import json

import pytest
import torch

from relgraph import InputError
from relgraph.io.photos import find_photos
from relgraph.locating.phrase_files import read_phrases

ROWS = [
    {"file_name": "00.png", "text": "the left cup", "xyxy": [0, 3, 20, 15]},
    {"file_name": "00.png", "text": "cup, far right", "xyxy": [20, 15, 40, 30]},
]


@pytest.fixture
def read(tmp_path, write_photos):
    photos = find_photos([write_photos(tmp_path / "photos", 2)])

    def run(name, content):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return {path.name: rows for path, rows in read_phrases(tmp_path / name, photos).items()}

    return run


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.json", ROWS),
        ("p.JSON", [{key.upper(): value for key, value in row.items()} for row in ROWS]),
        ("p.json", [row | {"xyxy": list(map(str, row["xyxy"]))} for row in ROWS]),
        ("p.jsonl", "\n\n".join(map(json.dumps, ROWS))),
        (
            "p.csv",
            "file_name;text;x1;y1;x2;y2\n00.png;the left cup;0;3;20;15\n"
            '00.png;"cup, far right";20;15;40;30',
        ),
    ],
)
def test_every_layout_gives_the_same(read, name, content):
    [(photo, (texts, xyxy))] = read(name, content).items()
    assert (photo, texts) == ("00.png", ["the left cup", "cup, far right"])
    torch.testing.assert_close(xyxy, torch.tensor([[0, 0.1, 0.5, 0.5], [0.5, 0.5, 1, 1]]))


def test_null_says_that_nothing_fits_and_a_lost_photo_is_named(read, caplog):
    more = [ROWS[0] | {"file_name": "01.png", "xyxy": None}, ROWS[0] | {"file_name": "07.png"}]
    found = read("p.json", ROWS + more)
    assert list(found) == ["00.png", "01.png"] and not found["01.png"].xyxy.any()
    assert "07.png" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text": " "}, "record 1: ' ' has 0 words"),
        ({"xyxy": [20, 3, 10, 15]}, "not x1, y1, x2, y2"),
        ({"xyxy": "0,3,20,15"}, "four numbers"),
        ({"xyxy": [0, 0.1, 0.5, 0.5]}, "shares of the photo"),
        ({"xyxy": [50, 50, 60, 60]}, "outside"),
        ({"xyxy": None}, "no phrase with a box"),
        ({"file_name": "other.png"}, "none of its photos"),
    ],
)
def test_a_mistake_is_named(read, change, message):
    with pytest.raises(InputError, match=message):
        read("p.json", [ROWS[0] | change])


def test_a_box_under_another_key_is_not_guessed_at(read):
    with pytest.raises(InputError, match="xyxy is missing"):
        read("p.json", [{"file_name": "00.png", "text": "a", "bbox": [0, 3, 20, 15]}])


def test_a_table_with_a_class_beside_its_phrase_is_refused(read):
    with pytest.raises(InputError, match="'classname' would be read as the phrase"):
        read("p.csv", "image,Class name,Text,x1,y1,x2,y2\n00.png,cup,the left cup,0,3,20,15")
