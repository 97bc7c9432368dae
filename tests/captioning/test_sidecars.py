"""Captions beside their photos."""

import json
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from PIL import Image

from captioning.sidecars import Sidecars
from relgraph.io.store import add_shard
from relgraph.regions.config import SIGLIP, RegionConfig
from relgraph.regions.non_photos import NON_PHOTO_VECTORS
from relgraph.regions.words import name_vectors
from relgraph.runs.tensors import load_tensors


def write(kind, photos, caption="a dog", overwrite=False):
    sidecars, broken = Sidecars(kind, overwrite), {}
    for photo in photos:
        sidecars.write(SimpleNamespace(image_id=photo.name, photo=str(photo)), caption, broken)
    return sidecars, broken


def description(path):
    return ElementTree.parse(path).find(".//{*}description/{*}Alt/{*}li").text


def test_a_caption_stays_text_in_xmp(tmp_path):
    write("xmp", [tmp_path / "a.b.jpg"], "a <b> & {0} on é. the dog is wet")
    assert description(tmp_path / "a.b.jpg.xmp") == "A <b> & {0} on é. The dog is wet."


@pytest.mark.parametrize(
    ("kind", "name"),
    [("txt", "a.txt"), ("txt", "a.TXT"), ("xmp", "a.jpg.xmp"), ("xmp", "a.xmp"), ("xmp", "a.XMP")],
)
def test_an_existing_sidecar_is_kept_and_gets_no_rival(tmp_path, kind, name):
    (tmp_path / name).write_text("mine")
    sidecars, broken = write(kind, [tmp_path / "a.jpg"])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    assert len(sidecars.kept) == 1 and not sidecars.written and not broken


def test_overwriting_replaces_a_caption_but_never_a_rating(tmp_path):
    photos, xmp = [tmp_path / "a.jpg"], tmp_path / "a.jpg.xmp"
    for caption in ("a cat", "a dog"):
        for kind in ("txt", "xmp"):
            write(kind, photos, caption, overwrite=True)
    assert (tmp_path / "a.txt").read_text() == "A dog.\n" and description(xmp) == "A dog."
    rated = xmp.read_text("utf-8").replace("</dc:description>", "</dc:description><rating/>")
    for content in (rated.encode(), rated.encode("utf-16"), b"plain words"):
        xmp.write_bytes(content)
        write("xmp", photos, "a cow", overwrite=True)
        assert xmp.read_bytes() == content


def test_two_photos_cannot_share_one(tmp_path):
    for name in ("a.jpg", "a.PNG", "b.jpg"):
        (tmp_path / name).touch()
    _, broken = write("txt", [tmp_path / "a.jpg", tmp_path / "b.jpg"], overwrite=True)
    assert [file.name for file in tmp_path.glob("*.txt")] == ["b.txt"]
    assert "two photos" in broken.pop("sidecar of a.jpg") and not broken


@pytest.mark.slow
def test_the_command_writes_beside_the_photo_and_leaves_that_alone(cli, tmp_path):
    Image.new("RGB", (99, 99)).save(photo := tmp_path / "a.png")
    boxes = [{"label": name, "xyxy": [0, 0, 50, 50]} for name in ("dog", "bench")]
    relations = [{"subject": 0, "predicate": "on", "object": 1}]
    graph = {"image_id": "a.png", "width": 99, "height": 99, "boxes": boxes, "relations": relations}
    (file := tmp_path / "g.json").write_text(json.dumps(graph))
    before, command = photo.read_bytes(), ["captioning", "caption", file, "--follow"]
    assert "photo is not known" in cli(*command, "--sidecar=txt", status=1).err
    command += ["--photos", photo, "--sidecar=txt", "--json"]
    [result] = json.loads(cli(*command).out)
    assert (tmp_path / "a.txt").read_text() == f"{result['caption'].capitalize()}.\n"
    assert "kept 1 sidecars" in cli(*command).err and photo.read_bytes() == before


@pytest.mark.slow
def test_doubtful_captions_and_what_is_no_photo_are_named(cli, tmp_path, random_graph):
    graphs = [random_graph(3, cells=9, channels=768, image_id=name) for name in ("a", "chart")]
    graphs[0]["image"].x = name_vectors(SIGLIP, ["dog"])
    graphs[1]["image"].x = load_tensors(NON_PHOTO_VECTORS)["vectors"][5:6].float()
    add_shard(tmp_path, graphs, ["", ""], RegionConfig().recipe().settings)
    printed = cli("captioning", "caption", "--store", tmp_path, "--json")
    photo, chart = json.loads(printed.out)
    assert 0 < photo["confidence"] < 1 and photo["doubtful"] == (photo["confidence"] < 0.7)
    assert "looks_like" not in photo and chart["looks_like"] == "a chart or diagram"
    assert chart["confidence"] == 0 and "'chart'" in printed.err.splitlines()[-1]
