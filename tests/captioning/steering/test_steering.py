"""Training a steerable model on synthetic scenes, and steering it as a user would."""

import json
import pickle
import random

import pytest
import torch

import captioning
from captioning import Captioner
from captioning.config import SteeringConfig
from captioning.data.readers.catalogue import CaptionedImage
from captioning.data.sets import Example
from captioning.data.synthetic import ACTORS, THINGS, VERBS, synthetic_set
from captioning.data.vocabulary import SLOTS, SPECIAL, UNK, Vocabulary
from captioning.steering.augmentation import SteeringCorpus, parsed_references
from captioning.steering.metrics import grounding_scores
from captioning.steering.outline import PLURAL_SLOTS
from relgraph import InputError, draw_graph, load_graph
from relgraph.graph import make_graph
from relgraph.io.relations.entities import SceneFiles
from relgraph.io.store import RegionStore, add_shard
from relgraph.runs.tensors import load_tensors

pytestmark = pytest.mark.slow

TINY = {"model.steering": True, "search.max_words": 12, "xe.epochs": 1}
ENTITIES = """<annotation><size><width>200</width><height>100</height></size>
<object><name>1</name><bndbox><xmin>101</xmin><ymin>1</ymin><xmax>200</xmax><ymax>100</ymax></bndbox></object>
<object><name>2</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>40</xmax><ymax>20</ymax></bndbox></object>
</annotation>"""


def train(out, scenes, settings):
    settings = TINY | {"data": [{"synthetic": scenes}]} | settings
    captioning.train_captioner("synthetic", out, settings=settings)
    return out


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A run that has also read captions with colours, and with a zebra, but no such scenes."""
    root, rng = tmp_path_factory.mktemp("steering"), random.Random(0)
    colours, actors = ["", "red", "blue"], [*ACTORS, "zebra"]
    lines = (
        "The {} is {} a {} {}.".format(*map(rng.choice, (actors, VERBS, colours, THINGS)))
        for _ in range(500)
    )
    text = "\r\n\r\n".join(line.replace("The", "A", rng.random() < 0.9) for line in lines)
    (root / "text.txt").write_text(text + "\nan owl", "utf-8-sig")
    steering = {"text": [str(root / "text.txt")], "min_count": 1, "texts": 2}
    train(root / "run", 480, {"steering": steering, "xe.epochs": 4, "xe.batch_size": 16})
    return root


@pytest.fixture(scope="module")
def captioner(root):
    return Captioner.load(root / "run")


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return synthetic_set(12, tmp_path_factory.mktemp("scenes"))


def write_graph(path, names, relations, attributes=()):
    boxes = [{"label": n, "xyxy": [9 * i, 0, 9 * i + 8, 9]} for i, n in enumerate(names)]
    boxes[-1]["attributes"] = list(attributes)
    links = [{"subject": a, "predicate": p, "object": b} for a, p, b in relations]
    size = {"width": 99, "height": 9}
    path.write_text(json.dumps({"image_id": path.stem, **size, "boxes": boxes, "relations": links}))
    return path


@pytest.mark.parametrize(
    ("names", "verb", "attributes", "caption"),
    [
        (["robot", "drum"], "kicking", [], "a robot is kicking a drum"),
        (["drum", "robot"], "kicking", [], "a drum is kicking a robot"),
        (["zebra", "cart"], "pulling", ["Red"], "a zebra is pulling a red cart"),
        (["Okapi", "valve"], "pushing", [], "an okapi is pushing a valve"),
        (["valve", "okapi"], "pushing", [], "a valve is pushing an okapi"),
        (["pirate", "ball"], "juggling", [], "a pirate is juggling a ball"),
    ],
)
def test_the_model_itself_says_a_graph_that_has_no_photo(
    root, tmp_path, names, verb, attributes, caption
):
    path = write_graph(tmp_path / "g.json", names, [(0, verb, 1)], attributes)
    greedy = Captioner.load(root / "run", search={"method": "greedy"})
    [(said, score)] = greedy.candidates(path, follow=True)
    assert said == caption and score < 0  # the plain sentence scores 0


def test_an_edit_wins_over_the_features(captioner, scenes):
    for graph, image in zip(*scenes, strict=True):
        assert captioner.caption(graph) == image.captions[0]
        actor = image.captions[0].split()[1]
        names = [graph.names.classes[label] for label in graph["box"].label]
        new = ACTORS[ACTORS.index(actor) - 1]
        graph["box"].label[names.index(actor)] = graph.names.classes.index(new)
        for steered in ({"follow": True}, {"about": new}):
            words = captioner.caption(graph, **steered).split()
            assert new in words and actor not in words


def test_what_the_model_cannot_say_is_said_plainly(captioner, tmp_path):
    words = [f"odd{letter}" for letter in "abcdefghij"]  # more than there are slots
    path = write_graph(tmp_path / "g.json", ["robot"], [], words)
    assert {"robot", *words} <= set(captioner.caption(path, follow=True).split())
    assert "cloud" in captioner.caption(
        write_graph(path, ["robot", "box"], [(0, "pushing", 1)]), follow=True, require="cloud"
    )


def test_a_large_graph_takes_several_sentences(captioner, tmp_path):
    names = ["robot", "box", "wizard", "drum", "pirate", "cart"]
    relations = [(0, "pushing", 1), (2, "kicking", 3), (4, "pulling", 5)]
    path = write_graph(tmp_path / "g.json", names, relations)
    sentences = [f"a {names[a]} is {verb} a {names[b]}" for a, verb, b in relations]
    assert captioner.caption(path, follow=True) == ". ".join(sentences)
    assert captioner.caption(path, follow=True, sentences=2) == ". ".join(sentences[:2])
    assert captioner.caption(path, follow=True, about="drum") == sentences[1]
    explanation = captioner.explain(path, follow=True)
    assert [word["word"] for word in explanation["words"]] == " ".join(sentences).split()
    for number, word in enumerate(explanation["words"]):
        attention = word["attention"]["explicit"]
        said = attention["boxes"][number // 6 * 2 :][:2]
        assert attention["image"] + sum(said) == pytest.approx(1, abs=1e-4)


def test_a_description_goes_on_with_what_was_left_out(captioner, scenes):
    longer = 0
    for graph, image in zip(*scenes, strict=True):
        first, *rest = captioner.caption(graph, sentences=3).split(". ")
        others = {graph.names.classes[n] for n in graph["box"].label} - set(first.split())
        assert first == image.captions[0] and bool(rest) == bool(others)
        assert others <= set(" ".join(rest).split())
        longer += bool(rest)
    assert longer


def test_the_command_follows_draws_and_gives_mentions(cli, root, tmp_path):
    path = write_graph(tmp_path / "g.json", ["robot", "<b>$x$"], [(0, "kicking", 1)])
    write_graph(good := tmp_path / "h.json", ["robot", "drum"], [(0, "kicking", 1)])
    command = ["captioning", "caption", "--model", root / "run", good]
    assert "use --follow" in cli(*command, status=1).err
    outputs = ["--draw", tmp_path, "--explain", tmp_path]
    [result, _] = json.loads(cli(*command, path, "--follow", "--mentions", "--json", *outputs).out)
    assert result["mentions"] == [
        {"words": "a robot", "span": [0, 7], "box": 0, "others": [], "xyxy": [0, 0, 8, 9]},
        {"words": "a drum", "span": [19, 25], "box": 1, "others": [], "xyxy": [9, 0, 17, 9]},
    ]
    assert all((tmp_path / name).is_file() for name in ("g.png", "h.png", "explanations.html"))
    assert "mentions" not in cli(*command, "--follow", "--json").out
    assert "\ta drum\tbox 1\t[9, 0, 17, 9]" in cli(*command, "--follow", "--mentions").out
    printed = cli(*command, path, "--follow", "--about", "drum", status=1)
    assert printed.out == "h\ta robot is kicking a drum\n" and "g: has no object" in printed.err
    assert "1 or more" in cli(*command, "--sentences=0", status=1).err


def test_a_phrase_has_the_colour_of_its_box(captioner, tmp_path):
    graph = load_graph(write_graph(tmp_path / "g.json", ["drum", "robot"], [(1, "kicking", 0)]))
    caption = "A robot kicks a drum, twice"
    figure = draw_graph(graph, caption=caption, mentions=captioner.mentions(graph, caption))
    texts = [text for half in figure.axes for text in half.texts]
    colours = {text.get_text(): text.get_bbox_patch().get_facecolor() for text in texts}
    assert colours["A robot"] == colours["robot"] != colours["drum"] == colours["a drum,"]
    assert colours["kicks"][3] == 0
    with pytest.raises(InputError, match="names box 2"):
        draw_graph(graph, caption="a", mentions=[{"box": 2, "span": [0, 1]}])


def test_eval_measures_steering_and_an_untrained_model_fails_it(cli, root, tmp_path):
    scores = json.loads(cli("captioning", "eval", root / "run", "--steering", "--json").out)
    assert min(scores[f"edit_{kind}_unforced"] for kind in ("name", "unseen_name", "verb")) > 0.9
    assert min(scores["edit_swap"], scores["edit_about"]) > 0.9
    assert scores["edit_old_word_stays"] < 0.1 and scores["about"] == 1
    assert scores["steered_CIDEr"] > 9 and scores["edited_faithful"] == 1
    assert scores["edited_plain"] < 0.6
    english = {"text": [str(root / "text.txt")], "min_count": 1}
    untrained = train(tmp_path, 100, {"xe.lr": 1e-9, "model.width": 16, "steering": english})
    scores = captioning.evaluate(untrained, steering=True, search={"method": "greedy"})
    assert scores["edit_name_unforced"] < 0.6 and scores["edited_plain"] == 1
    assert scores["edited_faithful"] == scores["edit_swap"] == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"model.decoder": "updown", "model.encoder": "explicit", "runtime.precision": "bf16"},
        {"model.duplex.enabled": True, "pretrain.epochs": 1, "xe.weights.lap": 0.1},
    ],
)
def test_every_stage_trains_alike_twice_and_can_be_explained(root, tmp_path, settings):
    more = {"scst.epochs": 1, "steering.text": [str(root / "text.txt")], "init": str(root / "run")}
    for name in "ab":
        train(tmp_path / name, 20, settings | more)
    first, second = (load_tensors(tmp_path / name / "weights.safetensors") for name in "ab")
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert '"steered"' in (tmp_path / "a/log.jsonl").read_text().splitlines()[-1]
    names = ["robot", "box", "wizard", "okapi", "pirate", "cart"]
    path = write_graph(tmp_path / "g.json", names, [(0, "on", 1), (2, "on", 3), (4, "on", 5)])
    explanation = Captioner.load(tmp_path / "a").explain(path, follow=True)
    assert set(names) <= {word["word"] for word in explanation["words"]}
    drafted = {len(word.get("draft_attention", [])) for word in explanation["words"]}
    assert drafted == {len(explanation.get("draft", []))}
    assert "okapi" in Captioner.load([tmp_path / "a", tmp_path / "b"]).caption(path, follow=True)


def test_a_model_without_steering_names_objects_but_follows_no_graph(caplog, tmp_path, scenes):
    train(tmp_path, 40, {"model.encoder": "linear"})
    assert "without steering" in caplog.text
    captioner, graph = Captioner.load(tmp_path), scenes[0][0]
    name = graph.names.classes[graph["box"].label[1]]
    assert name in captioner.caption(graph, about=1).split()
    for steered in ({"follow": True}, {"sentences": 2}):
        with pytest.raises(InputError, match=r"--model\.steering true"):
            captioner.caption(graph, **steered)
    with pytest.raises(InputError, match=r"model\.steering"):
        captioning.evaluate(tmp_path, steering=True)


def test_check_takes_a_steerable_model():
    captioning.check_model("synthetic", settings={"model.steering": True})


def test_a_required_word_goes_to_the_sentence_that_has_it(captioner, tmp_path):
    names = ["robot", "box", "wizard", "drum", "pirate", "cart"]
    path = write_graph(tmp_path / "g.json", names, [(n, "pushing", n + 1) for n in (0, 2, 4)])
    assert captioner.caption(path, follow=True, require="drum").count("drum") == 1


def test_text_files_that_cannot_be_used(tmp_path):
    (tmp_path / "empty.txt").write_text("\n \n")
    for name, steering, message in (
        ("empty.txt", True, "has no captions"),
        ("lost.txt", True, "lost.txt"),
        ("lost.txt", False, "needs --model.steering"),
    ):
        settings = {"steering.text": [str(tmp_path / name)], "model.steering": steering}
        with pytest.raises(InputError, match=message):
            train(tmp_path / "run", 40, settings)
        assert not (tmp_path / "run").exists()


def test_every_augmented_caption_has_its_outlines_words(scenes):
    store, images = scenes
    examples = [Example([image], 0, store, row) for row, image in enumerate(images)]
    vocabulary = Vocabulary([*SLOTS, "a", "is", *ACTORS[1:], *THINGS, *VERBS])
    corpus = SteeringCorpus(
        examples, vocabulary, 20, True, 13, SteeringConfig(captions=20, edits=1)
    )
    batch = corpus.training_batch(range(12), rename=False)
    assert torch.equal(batch.captions.padded, corpus.batch(range(12)).captions.padded)
    words, captions = (
        batch.extra["steered"].scenes.words,
        batch.extra["steered"].captions.padded[:, 0].tolist(),
    )
    wanted = torch.cat([words.node_marks[:, 3].repeat(2), words.edge_marks[:, 1]])[words.owner]
    tokens = words.packing.pad((words.token * wanted.long())[:, None])[..., 0].tolist()
    for given, caption in zip(tokens, captions, strict=True):
        assert {0} < set(given) <= {0, *caption} - {UNK}
    true = [corpus.captions(image)[0] for image in range(12) for _ in range(20)]
    assert sum(a != b for a, b in zip(true, captions, strict=True)) > 180
    slots = [slot for n, slot in enumerate(SLOTS, len(SPECIAL)) if any(n in c for c in captions)]
    assert slots == [slot for slot in SLOTS if slot not in PLURAL_SLOTS]  # these have no plurals


@pytest.fixture
def example(tmp_path):
    """The detector calls the woman a man, and has a dog where there is none."""
    xyxy = torch.tensor([[0.0, 30, 20, 50], [52, 0, 100, 50]])
    graph = make_graph(
        "1234567_0123456789.jpg",
        *((100, 50), xyxy, torch.arange(2), ("dog", "man")),
        features=torch.zeros(3, 4),
    )
    add_shard(tmp_path / "store", [graph], [""], {})
    sentence = "[/EN#1/people A woman] and [/EN#1/people a man] feed [/EN#2/animals a dog] ."
    for name, text in (("Sentences/1234567.txt", sentence), ("Annotations/1234567.xml", ENTITIES)):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    image = CaptionedImage("1", graph.image_id, ["a woman feeds a puppy"])
    return Example([image], 0, RegionStore(tmp_path / "store"), 0, SceneFiles(tmp_path))


def test_phrases_get_boxes_by_overlap_with_entities_and_by_name_without(example):
    def boxes():
        [sentence] = parsed_references(example, example.graph())
        return [obj.box for obj in sentence.outline.objects]

    assert boxes() == [1, 1, None]
    example = pickle.loads(pickle.dumps(example))  # as for a loader that is not forked
    assert boxes() == [1, 1, None]
    example.entities = None
    assert boxes() == [None, 0]


def test_grounding_scores(example):
    scores = grounding_scores([example] * 2, ["a man with a dog and a kite", "a man"])
    assert scores == {
        "grounding_accuracy": pytest.approx(2 / 3),  # the man twice, but not the dog
        "grounding_F1_all": pytest.approx(1 / 3),  # man 1, dog 0, and woman 0
        "grounding_F1_loc": pytest.approx(1 / 2),
    }
    example.entities = None
    assert grounding_scores([example], ["a man"]) == {}
