"""What a save keeps of the file that it replaces."""

import os

import pytest

import relgraph
from relgraph.files import atomic, copy_file, write_json


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444, 0o755])
def test_a_save_keeps_the_permissions(tmp_path, random_graph, mode):
    path, other = tmp_path / "a.json", tmp_path / "other"
    other.write_text("{}")
    path.write_text("{}")
    path.chmod(mode)
    for save in (
        lambda: write_json(path, [1]),
        lambda: copy_file(other, path),
        lambda: relgraph.save_graph(random_graph(2), path),
    ):
        before = path.read_bytes()
        save()
        assert path.read_bytes() != before
        assert path.stat().st_mode & 0o777 == mode


def test_a_private_file_is_private_while_it_is_written_and_a_new_one_is_as_any(tmp_path):
    (usual := tmp_path / "usual").touch()
    write_json(path := tmp_path / "a.json", [])
    assert path.stat().st_mode == usual.stat().st_mode
    path.chmod(0o600)
    with atomic(path) as temporary:
        temporary.write_text("secret")
        assert temporary.stat().st_mode & 0o077 == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may give a file away")
def test_a_save_keeps_the_owner_and_the_group(tmp_path):
    (path := tmp_path / "a.json").touch()
    os.chown(path, 1234, 5678)
    write_json(path, [])
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_a_link_in_a_run_or_store_is_not_written_through(tmp_path):
    (target := tmp_path / "of another run").write_text("kept")
    (link := tmp_path / "run.json").symlink_to(target)
    write_json(link, [])
    assert (target.read_text(), link.read_text()) == ("kept", "[]\n")


@pytest.mark.slow
def test_a_picture_is_saved_through_a_link(tmp_path, random_graph):
    (target := tmp_path / "figure.svg").write_text("old")
    (link := tmp_path / "link.svg").symlink_to(target.name)
    relgraph.draw_graph(random_graph(1), path=link)
    assert link.is_symlink()
    assert "<svg" in target.read_text()
