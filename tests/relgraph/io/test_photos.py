import pytest
from PIL import Image

from relgraph import InputError
from relgraph.io.photos import find_photos, open_photo, readable_photos


def test_ids_are_paths_inside_the_folder(tmp_path):
    for name in ["a.JPG", "x/a.jpg", "y/a.jpg", "notes.txt", "__MACOSX/._a.jpg"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list(find_photos([tmp_path])) == ["a.JPG", "x/a.jpg", "y/a.jpg"]
    assert list(find_photos([tmp_path / "x/a.jpg", tmp_path / "x"])) == ["a.jpg"]
    with pytest.raises(InputError, match="would both be called"):
        find_photos([tmp_path / "x", tmp_path / "y"])
    with pytest.raises(InputError, match="no photos"):
        find_photos([tmp_path / "__MACOSX"])


def test_a_name_that_cannot_be_stored_is_reported(tmp_path, write_photos):
    path, broken = write_photos(tmp_path, 1) / "00.png", {}
    assert [name for name, _ in readable_photos([("caf\udce9", path), ("ok", path)], broken)] == [
        "ok"
    ]
    assert "not valid Unicode" in broken["caf\udce9"]


def test_exif_rotation(tmp_path):
    image, exif = Image.new("RGB", (4, 2)), Image.Exif()
    exif[0x0112] = 6
    image.save(tmp_path / "a.jpg", exif=exif)
    assert open_photo(tmp_path / "a.jpg").size == (2, 4)


@pytest.mark.parametrize(
    ("mode", "colour", "shown"),
    [
        ("L", 9, (9, 9, 9)),
        ("RGBA", (0, 0, 0, 0), (255, 255, 255)),
        ("I;16", 32768, (128, 128, 128)),
    ],
)
def test_colour_modes(tmp_path, mode, colour, shown):
    Image.new(mode, (1, 1), colour).save(tmp_path / "a.png")
    assert open_photo(tmp_path / "a.png").getpixel((0, 0)) == shown


@pytest.mark.parametrize("kept", [0, 200])
def test_broken_photos_are_named(tmp_path, write_photos, kept):
    path = write_photos(tmp_path, 1) / "00.png"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"00\.png"):
        open_photo(path)
