"""Invented objects: in CHAIR, and in the reward of self-critical training."""

import json
from types import SimpleNamespace

import pytest
import torch

import captioning
from captioning.config.stages import RewardConfig
from captioning.data.readers.catalogue import CaptionedImage
from captioning.data.sets import Example, add_true_objects
from captioning.data.vocabulary import Vocabulary
from captioning.evaluation.chair import chair_scores
from captioning.training.reward import Reward
from relgraph.graph import make_graph
from relgraph.io.store import RegionStore, add_shard

CLASSES = ["person", "dog", "hot dog", "Bicycle", "train", "dining table", "gizmo"]
REFERENCES = ["a woman and a puppy at a table", "a hot dog"]
TRUE = [["person", "dog", "dog", "Bicycle"], ["hot dog", "gizmo"]]


def write_instances(path, names):
    boxes = [(image, name) for image, row in enumerate(TRUE) for name in row]
    content = {
        "images": [{"id": n, "file_name": f, "width": 9, "height": 9} for n, f in enumerate(names)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(CLASSES)],
        "annotations": [
            {"image_id": image, "category_id": CLASSES.index(name), "bbox": [0, 0, 5, 5]}
            for image, name in boxes
        ],
    }
    path.write_text(json.dumps(content))
    return path


@pytest.fixture
def examples(tmp_path):
    """The graphs have a fence, and a train that is not there."""
    names, xyxy = ["0.jpg", "1.jpg"], torch.tensor([[0.0, 0, 5, 5]] * 2)
    boxes = (9, 9), xyxy, torch.arange(2), ("fence", "train")
    graphs = [make_graph(name, *boxes, features=torch.zeros(3, 4)) for name in names]
    add_shard(tmp_path / "store", graphs, [""] * 2, {})
    images = [CaptionedImage(n, n, [text]) for n, text in zip(names, REFERENCES, strict=True)]
    examples = [Example(images, row, RegionStore(tmp_path / "store"), row) for row in range(2)]
    add_true_objects(examples, write_instances(tmp_path / "instances.json", names), None)
    return examples


def test_chair_and_recall(examples):
    captions = ["a man with a bike at a table by a train station", "two dogs, gizmos and a train"]
    assert chair_scores(examples, captions) == {
        "CHAIRs": 1 / 2,
        "CHAIRi": 2 / 6,  # the dogs and the train; a reference vouches for the table
        "object_recall": 3 / 5,
    }
    examples[0].objects = examples[1].objects = None
    assert chair_scores(examples, captions) == {}


def test_the_reward_falls_by_each_invented_object_and_repeat(examples):
    prices = {
        "a person on a bike by a fence": 0,
        "a man": 1,  # the references say who it is
        "a train on a beach": 2,  # true boxes overrule the graph
        "a dog and a dog": 0.25,
        "two dogs sitting on top of a table": 0.3,  # three words, and a fifth of five references
    }
    words = [caption.split() for caption in prices]
    corpus = SimpleNamespace(examples=examples, vocabulary=Vocabulary.build(words, 1))
    rows = [corpus.vocabulary.encode(caption, 20) for caption in words]
    tokens = torch.tensor([[row + [0] * (12 - len(row)) for row in rows]])
    plain, penalised = (
        Reward(corpus, config)(torch.tensor([0]), tokens)
        for config in (RewardConfig(), RewardConfig(invented=1, unsupported=0.5, repeats=0.25))
    )
    assert (plain - penalised)[0].tolist() == pytest.approx(list(prices.values()), abs=1e-5)


@pytest.mark.slow
def test_eval_takes_boxes_that_are_named_or_lie_beside_cocos_captions(examples, tmp_path, caplog):
    names = ["0.jpg", "1.jpg"]
    annotations = [{"image_id": n, "caption": text} for n, text in enumerate(REFERENCES)]
    content = {"images": [{"id": n, "file_name": f} for n, f in enumerate(names)]}
    (file := tmp_path / "captions_val.json").write_text(
        json.dumps(content | {"annotations": annotations})
    )
    source = {"captions": str(file), "store": str(tmp_path / "store"), "split": "train"}
    settings = {"data": [source], "text.min_count": 1, "xe.epochs": 1, "model.encoder": "linear"}
    captioning.train_captioner("small", run := tmp_path / "run", settings=settings)

    def scores(**more):
        return captioning.evaluate(run, split="train", captions=file, **more)

    assert "CHAIRs" not in scores() and "CHAIRs" in scores(boxes=tmp_path / "instances.json")
    write_instances(beside := tmp_path / "instances_val.json", names)
    assert "object_recall" in scores()
    write_instances(beside, ["other.jpg", "another.jpg"])
    assert "CHAIRs" not in scores() and "CHAIR is left out" in caplog.text
