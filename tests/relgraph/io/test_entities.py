import json
import re

import pytest
from torch_geometric.data import Batch

import relgraph
from relgraph import InputError, RelationDataset, train_relations
from relgraph.io.relations import read_relations
from relgraph.language.parsing import parse
from relgraph.runs.migrate import inflecting_as_begun

KINDS = {"p": "people", "a": "animals", "c": "clothing", "s": "scene", "o": "other"}


def marked(text):
    """``[p a man]`` is a phrase of the kind people; each is a chain of its own."""
    chains = iter(range(1, 99))
    return re.sub(r"\[(\w) ", lambda m: f"[/EN#{next(chains)}/{KINDS[m[1]]} ", text)


@pytest.mark.parametrize(
    ("caption", "triples"),
    [
        (
            "[p A man] in [c a red shirt] is riding [o a bike] .",
            "man wearing shirt, man riding bike",
        ),
        ("[p A man] with [a a dog] rides [o a bike]", "man with dog, man riding bike"),
        ("[p A boy] holding [a a cat] wearing [c a hat]", "boy holding cat, cat wearing hat"),
        ("[p Girls] in [c dresses] and [c hats]", "girl wearing dress, girl wearing hat"),
        (
            "[p A man] and [p a woman] sit on [o a bench]",
            "man sitting on bench, woman sitting on bench",
        ),
        ("[a A dog] catches [o a ball] in [s a park]", "dog catching ball, dog in park"),
        ("[a A dog] runs and happily jumps to catch [o a disc]", "dog catching disc"),
        ("[p Men] play while [a a dog] lies on [s grass]", "dog lying on grass"),
        ("[/EN#0/notvisual There] is [o a cup] on [o a table]", "cup on table"),
        ("[/EN#7/other\xa0Cups] on [o a\xa0table]", "cup on table"),
        ("No markup at all .", ""),
    ],
)
def test_triples_of_a_caption(caption, triples):
    assert ", ".join(f"{s.head} {p} {o.head}" for s, p, o in parse(marked(caption))[1]) == triples


def box(names, *sides):
    keys = ("xmin", "ymin", "xmax", "ymax")
    place = "".join(f"<{key}>{side}</{key}>" for key, side in zip(keys, sides, strict=True))
    return f"<object>{''.join(f'<name>{n}</name>' for n in names)}<bndbox>{place}</bndbox></object>"


@pytest.fixture
def folder(tmp_path):
    objects = [box([1], 1, 1, 20, 30), box([1], 31, 11, 50, 60), box([2, 7], 1, 21, 80, 60)]
    objects.append("<object><name>3</name><nobndbox>0</nobndbox><scene>1</scene></object>")
    size = "<size><width>80</width><height>60</height></size>"
    caption = marked("[p Two men] ride [a a horse] on [s a beach] .")
    for name, suffix, text in (
        ("Annotations", "xml", f"<annotation>{size}{''.join(objects)}</annotation>"),
        ("Sentences", "txt", f"\ufeff{caption}\r\n\r\n{marked('[p Guys] on [a a horse]')}"),
    ):
        (tmp_path / "entities" / name).mkdir(parents=True)
        for number in (1234567, 7654321):
            (tmp_path / "entities" / name / f"{number}.{suffix}").write_text(text, "utf-8")
    return tmp_path / "entities"


def test_a_folder_is_a_relation_file(folder):
    image, _ = read_relations(folder)
    assert (image.image_id, image.size, image.labels) == ("1234567", (80, 60), ["man", "horse"])
    assert image.boxes == [(0, 0, 50, 60), (0, 20, 80, 60)]
    assert image.triples == [(0, "riding", 1), (0, "on", 1)]


def test_the_truth_scored_as_a_prediction_has_a_recall_of_1(cli, folder, tmp_path):
    cli("relgraph", "draw", folder, "--format", "json", "--out", tmp_path / "out")
    for source in (folder, tmp_path / "out"):
        result = relgraph.score(source, folder)
        assert (result["no_constraint"]["R@20"], result["graph_constraint"]["R@20"]) == (1, 0.5)


def test_a_data_set_keeps_the_phrases(folder, tmp_path):
    (folder / "Sentences" / "0000001.txt").write_text("Nothing is marked .")
    (folder / "Annotations" / "0000001.xml").write_text("<annotation></annotation>")
    empty, graph, _ = dataset = RelationDataset(folder, transform=relgraph.AddDirections())
    phrases, edge = graph["phrase"], ("phrase", "refers_to", "box")
    assert phrases.text == ["Two men", "a horse", "Guys", "a horse"]  # the beach has no box
    assert phrases.sentence == 2 * ["Two men ride a horse on a beach ."] + 2 * ["Guys on a horse"]
    assert phrases.span.tolist() == [[0, 7], [13, 20], [0, 4], [8, 15]]

    batch = Batch.from_data_list([empty, graph, empty, dataset[2]])
    assert batch[edge].edge_index.tolist() == [[*range(8)], [0, 1, 0, 1, 2, 3, 2, 3]]
    assert batch["phrase"].batch.tolist() == 4 * [1] + 4 * [3]
    assert batch["phrase"].text == [[], phrases.text, [], phrases.text]
    assert batch[3]["phrase"].text == phrases.text
    assert relgraph.AddDirections()(batch)[edge].edge_index.equal(batch[edge].edge_index)

    for name in ("a.json", "a.graphml", "a.dot"):
        relgraph.save_graph(graph, tmp_path / name)
    assert relgraph.triplets(relgraph.load_graph(tmp_path / "a.json")) == relgraph.triplets(graph)
    relgraph.draw_graph(graph).savefig(tmp_path / "a.svg")
    assert "horse" in (tmp_path / "a.svg").read_text()


def test_splits_come_from_lists_of_either_data_set(folder, caplog):
    assert len(read_relations(folder, "test")) == 2
    assert "all its images count as test" in caplog.text
    (folder / "train.txt").write_text("7654321\n")
    with pytest.raises(InputError, match=r"no test\.txt"):
        read_relations(folder, "test")
    (folder / "Flickr_8k.testImages.txt").write_text("1234567_0123abcdef.jpg\n")
    ids = [image.image_id for split in ("train", "test") for image in read_relations(folder, split)]
    assert ids == ["7654321", "1234567"]


@pytest.mark.parametrize("text", ["<annotation>", box([1], 1, 1, "x", 2), None])
def test_a_corrupt_image_is_named_or_skipped(folder, text):
    file = folder / "Annotations" / "1234567.xml"
    file.write_text(f"<a>{text}</a>") if text else file.unlink()
    with pytest.raises(InputError, match=r"image 1234567.*--skip-corrupt"):
        read_relations(folder)
    assert [image.image_id for image in read_relations(folder, skip_corrupt=True)] == ["7654321"]


def test_training_finds_flickr8ks_photos(cli, folder, tmp_path, write_photos, tiny_models):
    photos = write_photos(tmp_path / "photos", 2)
    for photo, number in zip(sorted(photos.iterdir()), (1234567, 7654321), strict=True):
        photo.rename(photos / f"{number}_0123abcdef.png")
    flags = ["--relations", folder, "--photos", photos, "--model.backbone", tiny_models / "siglip"]
    printed = cli(
        "relgraph", "train", "--config=motifs", *flags, "--out", tmp_path / "run", "--xe.epochs=1"
    )
    assert "no photo" not in printed.err
    assert json.loads((tmp_path / "run/labels.json").read_text())["feature_channels"] == 16


@pytest.mark.slow
def test_a_run_resumes_in_the_words_that_it_began_with(folder, tmp_path, monkeypatch):
    for file in (folder / "Sentences").iterdir():
        file.write_text(marked("[p A man] ties [o a lens]"))

    def train(out):
        settings = {"xe.epochs": 1, "model.class_table": True}
        train_relations("motifs", out, relations=folder, settings=settings)
        labels = json.loads((out / "labels.json").read_text())
        return labels["classes"], labels["predicates"]

    with monkeypatch.context() as earlier, inflecting_as_begun({"rules": 1}):
        earlier.setattr("relgraph.relations.train.RULES", 1)
        train(tmp_path / "old")
    assert train(tmp_path / "old") == (["len", "man"], ["tiing"])
    assert train(tmp_path / "new") == train(tmp_path / "new") == (["lens", "man"], ["tying"])
