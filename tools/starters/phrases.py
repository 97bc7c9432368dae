"""The starter locator's examples: RefCOCO's phrases, Entities', and some made from COCO's boxes."""

import argparse
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from relgraph.files import read_json, read_text
from relgraph.geometry import centres, iou, sides
from relgraph.io.photos import size_on_disk
from relgraph.io.reading import Faults
from relgraph.io.relations import entities
from relgraph.language.english import NEW_CLAUSE
from relgraph.language.names import ACTORS, kind_of, may_mean
from relgraph.language.parsing import MARKED, said_names
from relgraph.locating.examples import Example, with_absent, with_absent_name
from relgraph.locating.scene import Scene
from relgraph.text import words_of
from starters.scenes import TrueBoxes, cached_scenes

MADE_UP_PHOTOS = 2000  # of those with food, rooms and wild animals, which RefCOCO's part lacks
Subject = tuple[str, str]
"""A phrase, and the name of what it means."""


def coco_boxes(options: argparse.Namespace, split: str) -> dict[Path, TrueBoxes]:
    content, rows = (
        read_json(options.data / "coco_large" / f"instances_{split}.json"),
        defaultdict(list),
    )
    names = {row["id"]: row["name"] for row in content["categories"]}
    for row in content["annotations"]:
        rows[row["image_id"]].append(row)
    found = {}
    for image in (image for image in content["images"] if rows[image["id"]]):
        xywh = torch.tensor([row["bbox"] for row in rows[image["id"]]], dtype=torch.float32)
        xyxy = torch.cat([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]], -1)
        found[options.photos / image["file_name"]] = (
            xyxy / torch.tensor([image["width"], image["height"]] * 2),
            [names[row["category_id"]] for row in rows[image["id"]]],
        )
    return found


def refer_rows(options: argparse.Namespace, split: str) -> dict[Path, list[dict[str, Any]]]:
    rows = defaultdict(list)
    for row in read_json(options.data / "coco_large" / f"refer_{split}.json"):
        rows[options.photos / row["file_name"]].append(row)
    return rows


def _examples(scenes: list[Scene], texts: list[str], xyxy: Tensor) -> list[Example]:
    return [Example(scene, texts, xyxy, bool(true)) for true, scene in enumerate(scenes)]


def refer_examples(options: argparse.Namespace, split: str) -> list[list[Example]]:
    """List each photo's example with the boxes that are found, and that with its true boxes."""
    rows, true = refer_rows(options, split), coco_boxes(options, split)
    return [
        _examples(
            scenes,
            [row["text"] for row in rows[path]],
            torch.tensor([row["xyxy"] for row in rows[path]])
            / torch.tensor(size_on_disk(path) * 2),
        )
        for path, scenes in cached_scenes(
            {path: true[path] for path in rows}, options.cache
        ).items()
    ]


def training_examples(options: argparse.Namespace) -> tuple[list[Example], ...]:
    """Return the examples of the three sources, each with some phrases that mean nothing in it."""
    draw, refer = random.Random(0), refer_examples(options, "train")
    subjects = [subject for _, true in refer for subject in _named_subjects(true)]

    def complete(example: Example, there: list[str], others: list[Subject]) -> Example:
        texts = _absent(others, there, int(len(example.texts) / 10 + draw.random()), draw)
        return with_absent(with_absent_name(example, draw), texts)

    made_up, flickr = list(_made_up(options, draw)), list(_entities(options, draw))
    plain = [(text, name) for example, _ in made_up for text, name in _named_subjects(example)]
    said = [(text, _subject(text)) for example, _ in flickr for text in example.texts]
    said = [(t, name) for t, name in said if name and kind_of(name) in (*ACTORS, "things")]
    return (
        [
            complete(e, true.scene.first(0).names, subjects + plain)
            for pair in refer
            for true in pair[1:]
            for e in pair
        ],
        [complete(example, there, said) for example, there in flickr],
        [complete(example, there, plain) for example, there in made_up],
    )


def borrowed_phrases(pairs: list[list[Example]], draw: random.Random) -> list[Example]:
    """Give each photo five phrases of the others, for things of a class that it lacks."""
    subjects = [subject for _, true in pairs for subject in _named_subjects(true)]
    borrowed = (
        (found.scene, _absent(subjects, true.scene.first(0).names, 5, draw))
        for found, true in pairs
    )
    return [Example(scene, texts, torch.zeros(len(texts), 4)) for scene, texts in borrowed]


def _absent(others: list[Subject], there: list[str], count: int, draw: random.Random) -> list[str]:
    """Draw up to ``count`` phrases whose subjects are none of the things that are ``there``."""
    drawn = (draw.choice(others) for _ in range(20))
    absent = (text for text, name in drawn if not any(may_mean(name, other) for other in there))
    return list(islice(absent, count))


def _subject(text: str) -> str:
    return next(iter(said_names(words_of(text))), "")


def _named_subjects(example: Example) -> Iterator[Subject]:
    """Yield the phrases that name their box, unlike "the left one", which fits any photo."""
    boxes = example.scene.first(0)
    for text, xyxy in zip(example.texts, example.xyxy, strict=True):
        if boxes.names and may_mean(
            _subject(text), name := boxes.names[iou(xyxy, boxes.xyxy).argmax()]
        ):
            yield text, name


def _made_up(
    options: argparse.Namespace, draw: random.Random
) -> Iterator[tuple[Example, list[str]]]:
    """Yield examples such as "the left pizza", each with the names of all that its photo has."""
    true = coco_boxes(options, "train")
    paths = sorted(path for path in true if "val2014" in path.name)
    random.Random(0).shuffle(paths)
    chosen = {path: true[path] if n % 2 else None for n, path in enumerate(paths[:MADE_UP_PHOTOS])}
    for path, scenes in cached_scenes(chosen, options.cache).items():
        xyxy, names = true[path]
        if phrases := dict(_plain_phrases(xyxy, names, draw)):
            for example in _examples(scenes, list(phrases), xyxy[list(phrases.values())]):
                yield example, names


def _plain_phrases(
    xyxy: Tensor, names: list[str], draw: random.Random
) -> Iterator[tuple[str, int]]:
    """Yield phrases, with their boxes, for things that are alone of their kind or clearly apart."""
    (x, y), area = centres(xyxy).T, sides(xyxy).prod(-1)
    ways = {
        "left {}|the {} on the left|leftmost {}": -x,
        "right {}|the {} on the right|rightmost {}": x,
        "top {}|the upper {}|the {} at the top": -y,
        "bottom {}|the lower {}|the {} at the bottom": y,
        "biggest {}|the largest {}|the big {}": area.log() / 5,
        "smallest {}|the smaller {}|the little {}": -area.log() / 5,
    }
    for name in dict.fromkeys(names):
        rows = [row for row, other in enumerate(names) if other == name]
        if len(rows) == 1:
            yield draw.choice(["", "a ", "the "]) + name, rows[0]
        for wordings, value in ways.items() if 1 < len(rows) < 6 else ():
            (first, second), (best, _) = value[rows].topk(2)
            if first - second > 0.15 and area[rows[best]] > 0.01:
                yield draw.choice(wordings.split("|")).format(name), rows[best]


def _entities(
    options: argparse.Namespace, draw: random.Random
) -> Iterator[tuple[Example, list[str]]]:
    """Yield Flickr8k's training examples, each with the names that its captions and boxes have."""
    folder, photos = options.data / "entities", options.data / "flickr8k"
    listed = read_text(photos / "Flickr_8k.trainImages.txt").split()
    paths = {name.partition("_")[0]: photos / "images" / name for name in listed}
    labelled, true = {}, dict[Path, TrueBoxes | None]()
    for number, scene in enumerate(entities.read_scenes(folder, None, Faults(folder, skip=False))):
        if path := paths.get(scene.image_id):
            labelled[path], true[path] = scene, None if number % 4 else _entity_boxes(scene)
    for path, scenes in cached_scenes(true, options.cache).items():
        scene = labelled[path]
        there = [phrase.head for entity in scene.entities.values() for phrase in entity.phrases]
        there += scenes[0].first(0).names
        if scene.size and (phrases := dict(_phrases_in_sentences(scene, draw))):
            xyxy = torch.tensor(list(phrases.values())) / torch.tensor(scene.size * 2)
            yield from ((example, there) for example in _examples(scenes, list(phrases), xyxy))


def _entity_boxes(scene: entities.Scene) -> TrueBoxes | None:
    boxes, names = [], []
    for entity in scene.entities.values():
        [(name, _)] = Counter(phrase.head for phrase in entity.phrases).most_common(1)
        boxes += entity.boxes
        names += [name] * len(entity.boxes)
    return (
        (torch.tensor(boxes) / torch.tensor(scene.size * 2), names)
        if boxes and scene.size
        else None
    )


def _phrases_in_sentences(scene: entities.Scene, draw: random.Random) -> Iterator[tuple[str, Any]]:
    """Yield each phrase that has one box. An actor's goes on: "a man in a hat riding a bike"."""
    for sentence in scene.sentences:
        marked = list(MARKED.finditer(sentence))
        for first, phrase in enumerate(marked):
            last, goes_on = first, first == 0 or phrase[2] in ACTORS
            for after in marked[first + 1 : first + 1 + goes_on * draw.randint(1, 2)]:
                if not NEW_CLAUSE.isdisjoint(sentence[marked[last].end() : after.start()].split()):
                    break
                last += 1
            text = MARKED.sub(r"\3", sentence[phrase.start() : marked[last].end()])
            entity = scene.entities.get(phrase[1])
            if entity and len(entity.boxes) == 1 and any(map(str.isalpha, text)):
                yield " ".join(words_of(text)), entity.boxes[0]
