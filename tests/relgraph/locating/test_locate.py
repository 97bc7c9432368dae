"""The starter locator, as users call it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch_geometric.data import Batch

import relgraph
from captioning import Captioner
from captioning.caption_job import DEMO_PHOTO
from captioning.steering.planning import chosen_boxes
from relgraph import InputError, Locator, locate
from relgraph.geometry import iou
from relgraph.graph import box_names
from relgraph.language.parsing import is_description

real = [pytest.mark.slow, pytest.mark.hub, pytest.mark.usefixtures("hub", "real_vectors")]


@pytest.fixture
def two_men(tmp_path):
    """The demo's photo, with a smaller copy to its right."""
    demo, both = Image.open(DEMO_PHOTO).resize((400, 400)), Image.new("RGB", (700, 400), "gray")
    both.paste(demo)
    both.paste(demo.resize((300, 300)), (400, 100))
    both.save(path := tmp_path / "two.jpg")
    return path


class TestWithTheRealNetworks:
    pytestmark = real

    def test_a_photo_and_its_graph_give_the_same_box(self, two_men):
        graph = relgraph.graph_from_photo(two_men)
        for text, is_left in ("the man on the left", True), ("the man on the right", False):
            found = locate(text, two_men)
            assert found == locate(text, graph) == sorted(found, key=lambda place: -place.score)
            assert (found[0].xyxy[0] < 350) == is_left and found[0].score > 0.5
            assert found[0].xyxy == tuple(graph["box"].xyxy[found[0].box].tolist())
            assert found[0].name == box_names(graph)[found[0].box]

    def test_nothing_fits_what_is_not_there(self):
        for text in "the giraffe", "the pizza on the left", "an elephant":
            assert locate(text, DEMO_PHOTO) == []

    def test_it_takes_a_box_that_the_graph_left_out_unless_the_boxes_are_yours(self):
        whole = relgraph.graph_from_photo(DEMO_PHOTO)
        tripod = whole["box"].xyxy[box_names(whole).index("tripod")]
        graph = relgraph.graph_from_photo(DEMO_PHOTO, without=["tripod"])
        [best, *_] = locate("the tripod", graph)
        assert best.box is None and iou(torch.tensor(best.xyxy), tripod) > 0.5
        yours = relgraph.graph_from_boxes(graph["box"].xyxy, box_names(graph), photo=DEMO_PHOTO)
        assert None not in [place.box for place in locate("the tripod", yours)]
        given, yours.photo = locate("the man", yours), ""
        assert locate("the man", yours, photo=Image.open(DEMO_PHOTO)) == given
        yours.photo = str(DEMO_PHOTO)
        assert locate("the tripod", yours, new_boxes=True)[0].box is None

    def test_without_a_photo_it_goes_by_names_and_places(self):
        boxes = [[10, 100, 120, 300], [400, 100, 510, 300], [200, 150, 330, 300]]
        graph = relgraph.graph_from_boxes(boxes, ["dog", "dog", "theodolite"], (520, 320))
        texts = ["the left dog", "dog on the right", "the theodolite", "the airplane"]
        found = Locator.load().locate_each(texts, graph)
        assert [[place.box for place in places[:1]] for places in found] == [[0], [1], [2], []]

    def test_the_command_prints_draws_and_keeps_other_files(self, cli, two_men, tmp_path):
        arguments, out = ("relgraph", "locate", "the left man", two_men), tmp_path / "out"
        [record] = json.loads(cli(*arguments, "--json", "--draw", out).out)
        best = locate("the left man", two_men)[0]
        assert record["locations"][0] == best._asdict() | {"xyxy": list(best.xyxy)}
        drawn = (out / "two.jpg.png").read_bytes()
        assert "nothing fits" in cli("relgraph", "locate", "a giraffe", two_men, "--draw", out).out
        assert (out / "two.jpg.png").read_bytes() != drawn

        cli("relgraph", "graph", two_men, "--out", graphs := tmp_path / "graphs")
        picture = (graphs / "two.jpg.png").read_bytes()
        assert "--overwrite" in cli(*arguments, "--draw", graphs, status=1).err
        assert (graphs / "two.jpg.png").read_bytes() == picture
        in_file = cli(*arguments[:3], graphs / "two.jpg.json", "--photos", two_men).out
        assert f"box {best.box}" in in_file.splitlines()[1]
        assert cli(*arguments[:3], graphs, "--photos", two_men).out == in_file
        alone = cli(*arguments[:3], graphs)  # and not the picture that lies beside the graph
        assert alone.out.startswith("two.jpg\n") and "without --photos" in alone.err

    def test_a_caption_can_be_about_a_phrase(self, two_men):
        captioner = Captioner.load()
        graph = captioner.graph(two_men)
        for text in "the man on the left", "the man on the right":
            caption = captioner.caption(graph, about=text)
            box = locate(text, graph, new_boxes=False)[0].box
            assert caption == captioner.caption(graph, about=box)
            said = captioner.mentions(graph, caption, about=text)
            assert box in [mention["box"] for mention in said]
        for text in (
            "giraffe",
            "the dog on the left",
            "tennis ball",
            "man 9",
            "a wombat",
            "asdf qwer",
        ):
            with pytest.raises(InputError, match="has no object"):
                captioner.caption(graph, about=text)

    def test_it_learns_your_phrases(self, cli, two_men, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        Path("photos").mkdir()
        men = [locate(f"the {side} man", two_men)[0].xyxy for side in ("left", "right")]
        for number in range(3):
            Image.open(two_men).save(f"photos/{number}.jpg", quality=70 + 10 * number)
        rows = [
            {"file_name": f"{number}.jpg", "text": text, "xyxy": xyxy}
            for number in range(3)
            for text, xyxy in zip(("the junior zorp", "the senior zorp"), men[::-1], strict=True)
        ]
        Path("phrases.json").write_text(json.dumps(rows))
        train = ["relgraph", "train", "--config", "locator", "--phrases", "phrases.json"]
        train += ["--photos", "photos", "--out", "run", "--val_share", "0.3", "--xe.epochs"]
        assert "before training" in cli(*train, 15).err
        shutil.copy("run/log.jsonl", "first.jsonl")
        cli(*train, 25)
        assert Path("run/log.jsonl").read_text().startswith(Path("first.jsonl").read_text())
        cli("relgraph", "export", "run", "--out", "shared")
        for row in rows[:2]:
            best = locate(row["text"], two_men, model="shared")[0]
            assert iou(torch.tensor(best.xyxy), torch.tensor(row["xyxy"])) > 0.5
        shared = b"".join(file.read_bytes() for file in Path("shared").glob("[!.]*"))
        assert b"non-commercial" in shared and b"zorp" not in shared
        assert str(tmp_path).encode() not in shared


def test_about_drops_an_article_that_is_no_part_of_a_name():
    graph = relgraph.graph_from_boxes([[0, 0, 5, 5], [4, 4, 9, 9]], ["dog", "a frame"], (9, 9))
    assert chosen_boxes(graph, ["the dog", "a frame"]) == {0: ("dog",), 1: ("a", "frame")}


def test_a_graph_without_boxes_has_no_location(random_graph):
    assert locate("a dog", random_graph(0)) == []


def test_mistakes_are_named(random_graph, cli, tmp_path):
    graph = random_graph(2)
    with pytest.raises(InputError, match="has 0 words"):
        locate(" ", graph)
    with pytest.raises(InputError, match="one scene graph"):
        locate("a dog", Batch.from_data_list([graph, graph]))
    with pytest.raises(InputError, match="no photo in which"):
        locate("a dog", graph, new_boxes=True)
    with pytest.raises(InputError, match="holds a relations model"):
        Locator.load(Path(relgraph.__file__).parent / "starter")
    assert "comes first" in cli("relgraph", "locate", "a.jpg", DEMO_PHOTO, status=1).err
    train = "relgraph", "train", "--config", "locator", "--out", tmp_path / "run"
    assert "give --phrases" in cli(*train, status=1).err
    assert "not --relations" in cli(*train, "--relations", tmp_path, status=1).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("text", "described"),
    [
        *[
            (text, True)
            for text in ("the tall man", "left dog", "man holding umbrella", "cat on bed")
        ],
        *[(text, False) for text in ("dog", "red blood cell", "bottle of wine", "tank top", "")],
        *[(text, False) for text in ("a cutting board", "front", "side mirror", "first aid kit")],
    ],
)
def test_a_description_is_told_from_a_name(text, described):
    assert is_description(text.split()) == described
