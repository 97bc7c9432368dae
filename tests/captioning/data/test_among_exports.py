"""A graph's exports may lie beside the photos, and are not captions."""

import pytest

from captioning.data.readers import read_captions
from relgraph import InputError, save_graph


def test_exports_are_not_read_as_captions(tmp_path, write_photos, random_graph):
    write_photos(tmp_path, 1)
    for name in ("00.png.txt", "00.png.csv", "all.csv", "all.jsonl"):
        save_graph(random_graph(3, 2), tmp_path / name, top=None)
        with pytest.raises(InputError, match="is an export"):
            read_captions(tmp_path / name)
    with pytest.raises(InputError, match="no caption file"):
        read_captions(tmp_path)
    (tmp_path / "00.txt").write_text("a ride")
    assert [list(image.captions) for image in read_captions(tmp_path)] == [["a ride"]]
