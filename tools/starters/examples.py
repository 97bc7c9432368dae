"""The relation model's examples: a photo's boxes, with the triples that are said and judged."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph.geometry import grid_cells, intersection, iou, sides
from relgraph.graph import make_graph
from relgraph.io.annotations import AnnotatedImage
from relgraph.language.coco import COCO_CLASSES
from relgraph.language.english import word_set
from relgraph.language.names import Match, default_names
from relgraph.recipe import Recipe
from relgraph.regions.config import RegionConfig
from relgraph.regions.naming import Namer
from relgraph.relations.annotations import AnnotationReader
from relgraph.relations.data import GRID
from starters.candidates import CandidateReader
from starters.captions import Mention, name_of, training_wordings
from starters.coco import class_names
from starters.photos import Photo

LISTED = default_names()
SCENE = torch.cat([grid_cells(1, 1, 1), grid_cells(GRID, 1, 1)])
# A predicate with one of these words holds of boxes that do not touch.
AT_A_DISTANCE = word_set(
    "next near by beside front behind above over under below beneath at past from to toward "
    "towards left right far away across facing flying throwing catching hitting kicking chasing "
    "watching overlooking looking playing pulling walking with surrounded reaching opposite"
)
MIN_SHARE_INSIDE = 0.4  # of the subject, for "in"
Triple = tuple[int, str, int]


@dataclass
class Example:
    """Boxes, in shares of the photo, and what is known of their pairs."""

    source: str
    names: list[str]
    xyxy: Tensor
    x: Tensor | None = None
    scene: Tensor | None = None
    said: dict[tuple[Triple, str], float] = field(default_factory=lambda: defaultdict(float))
    """The weight of each triple that a data set states, with that set."""
    related: dict[tuple[int, int], float] | None = None
    """The share of captions that join each pair; ``None`` if no pair is known to be passed over."""
    doubtful: set[tuple[int, int]] = field(default_factory=set)
    """Pairs that a caption may have meant."""
    judged: dict[Triple, bool] = field(default_factory=dict)
    weight: float = 1.0


def listed_wording(predicate: str) -> str:
    return training_wordings().get(predicate, predicate)


def needs_contact(predicate: str) -> bool:
    return AT_A_DISTANCE.isdisjoint(predicate.split())


@cache
def name_fit(namer: Namer, said: int, name: int) -> float:
    """How well a caption's name suits a box's, from 0 to 1."""
    if (found := namer.match(said, name)) >= Match.SYNONYM:
        return 1.0
    _, maybe = class_names()
    return 0.4 if found >= Match.BROADER or (maybe[:, said] & maybe[:, name]).any() else 0.0


class Detected:
    """A photo's boxes as the namer finds them, to which it ties what the data sets say."""

    def __init__(self, photo: Photo, reader: CandidateReader, namer: Namer) -> None:
        rows = reader.rows(photo)
        self.xyxy, self.label, self.score = namer.choose(reader.candidates(rows), _recipe())
        chosen = (self.xyxy[:, None] == rows["xyxy"]).all(-1).byte().argmax(-1)
        self.photo, self.namer, self.size = photo, namer, rows["size"]
        names = [LISTED.names[label] for label in self.label.tolist()]
        self.example = Example(photo.source, names, self.xyxy, rows["x"][chosen], rows["scene"])
        self.inside = (
            intersection(self.xyxy[:, None], self.xyxy) / sides(self.xyxy).prod(-1)[:, None]
        )

    def labelled(self) -> Example:
        """Return the example, with everything that the data sets say tied to its boxes."""
        example, captions = self.example, self.photo.captions
        example.related, example.weight = defaultdict(float), len(captions) ** 0.5
        for caption in captions:
            fits, joined = list(map(self._fit, caption.mentions)), set()
            for s, predicate, o in caption.triples:
                predicate = listed_wording(predicate)
                for a, b in self._pairs(fits[s], predicate, fits[o], caption.mentions[s].plural):
                    example.said[(a, predicate, b), "captions"] += 1 / example.weight
                    joined.add((a, b))
            for pair in joined:
                example.related[pair] += 1 / len(captions)
        for source, image in self.photo.labelled.items():
            self._add_labelled(source, image)
        for row in self.photo.statements:
            self._add_statement(row)
        return example

    def graph(self) -> HeteroData:
        """Return the graph that the extractor would, but for its attributes."""
        x, scene, (width, height) = self.example.x, self.example.scene, self.size.tolist()
        assert x is not None and scene is not None
        xyxy = self.xyxy * self.size.tile(2)
        return make_graph(
            *(self.photo.path.name, (width, height), xyxy, self.label, LISTED.names),
            score=self.score,
            cells=grid_cells(GRID, width, height),
            features=torch.cat([scene[:1], x, scene[1:]]),
            recipe=_recipe().settings,
        )

    def _by_name(self, name: int | None) -> Tensor:
        labels = self.label.tolist()
        return torch.tensor(
            [0.0 if name is None else name_fit(self.namer, name, n) for n in labels]
        )

    def _fit(self, mention: Mention) -> Tensor:
        """How likely each box is to be what a mention means."""
        fit = self._by_name(mention.name)
        if mention.boxes:
            there = iou(torch.tensor(mention.boxes)[:, None], self.xyxy).amax(0) >= 0.45
            kinds = self.namer.kind[self.label] == self.namer.kind[mention.name]
            anywhere = fit * (LISTED.kinds[mention.name] == "scenery")
            fit = anywhere.maximum(there * fit.maximum(0.2 * kinds))
        return fit * self.score

    def _pairs(self, s: Tensor, predicate: str, o: Tensor, plural: bool) -> list[tuple[int, int]]:
        """Choose the pairs that a triple means, among those whose places allow it."""
        chance = (s[:, None] * o).fill_diagonal_(0) * (1 + 4 * self.inside.maximum(self.inside.T))
        if needs_contact(predicate):
            chance *= self.inside > (MIN_SHARE_INSIDE if predicate.split()[-1] == "in" else 0)
        if not chance.any():
            return []
        self.example.doubtful.update(map(tuple, chance.nonzero().tolist()))
        best, objects = chance.max(1)
        subjects = (best >= best.max() * (0.4 if plural else 1)).nonzero()[:, 0]
        return list(zip(subjects.tolist(), objects[subjects].tolist(), strict=True))

    def _add_labelled(self, source: str, image: AnnotatedImage) -> None:
        true = torch.tensor(image.boxes) / torch.tensor(image.size).tile(2)
        fits = torch.stack([self._by_name(name_of(label.split())) for label in image.labels])
        overlap, found = (iou(true[:, None], self.xyxy) * (fits > 0)).max(-1)
        place = {box: int(found[box]) for box in (overlap >= 0.5).nonzero()[:, 0].tolist()}
        triples = [
            (place[s], listed_wording(predicate), place[o])
            for s, predicate, o in image.triples
            if s in place and o in place and place[s] != place[o]
        ]
        for triple in triples:
            self.example.said[triple, source] += 0.5
        if source == "vcoco":
            always, _ = class_names()
            classes = [
                COCO_CLASSES[int(n)] if any_ else ""
                for any_, n in zip(*always[:, self.label].max(0), strict=True)
            ]
            missed = {place[s] for s, _, o in image.triples if s in place and o not in place}
            _deny_other_verbs(self.example, {s for s, _, _ in triples} - missed, classes, triples)

    def _add_statement(self, row: dict[str, Any]) -> None:
        s, o = (self._by_name(name_of(row[end].lower().split())) for end in ("subject", "object"))
        predicate = listed_wording(row["predicate"].lower())
        places = predicate if row["true"] else "near"  # a false one may hold of any pair
        for a, b in self._pairs(s * self.score, places, o * self.score, plural=False):
            self.example.judged[a, predicate, b] = row["true"]
            if row["true"] and row["source"] != "vsr":
                self.example.said[(a, predicate, b), "visual_genome"] += 0.5


@cache
def _recipe() -> Recipe:
    return RegionConfig().recipe()


VERBS_OF_CLASSES = defaultdict[str, set[str]](set)
"""The verbs that V-COCO has for each class of object. :func:`without_photos` fills it."""


def _deny_other_verbs(
    example: Example, people: set[int], classes: Sequence[str], triples: Sequence[Triple]
) -> None:
    """V-COCO lists all of its verbs for the people that it labels, so the others are false."""
    for person in sorted(people):
        for box, name in enumerate(classes):
            for verb in sorted(VERBS_OF_CLASSES[name]) if box != person else ():
                example.judged[person, verb, box] = (person, verb, box) in triples


def annotated(source: str, image: AnnotatedImage) -> Example:
    """Make an example of an image's true boxes and names, without features."""
    xyxy = torch.tensor(image.boxes, dtype=torch.float32)
    example = Example(source, image.labels, xyxy / torch.tensor(image.size or (1, 1)).tile(2))
    triples = [(s, listed_wording(predicate), o) for s, predicate, o in image.triples if s != o]
    for triple in triples:
        example.said[triple, source] = 0.5
    if source == "vcoco":
        _deny_other_verbs(example, {s for s, _, _ in triples}, image.labels, triples)
    else:
        example.related, example.weight = {(s, o): 1.0 for s, _, o in triples}, 0.3
    return example


def with_true_boxes(photo: Photo, reader: CandidateReader) -> Iterator[Example]:
    """Yield the examples of a photo whose data set has boxes, as users may give their own."""
    examples = [annotated(source, image) for source, image in photo.labelled.items()]
    examples += [_entities(photo)] if photo.source == "flickr" else []
    if examples := [example for example in examples if example.said]:
        view = reader.view(photo)
        for example in examples:
            x = view(torch.cat([example.xyxy, SCENE]))
            example.x, example.scene = x.split([len(example.xyxy), len(SCENE)])
            yield example


def _entities(photo: Photo) -> Example:
    names = defaultdict[tuple[Any, ...], list[str]](list)
    for mention in (m for caption in photo.captions for m in caption.mentions if m.boxes):
        names[tuple(mention.boxes)].append(LISTED.names[mention.name])
    places, corners = {key: place for place, key in enumerate(names)}, map(torch.tensor, names)
    hulls = [[*boxes[:, :2].amin(0), *boxes[:, 2:].amax(0)] for boxes in corners]
    labels = [max(said, key=said.count) for said in names.values()]
    example = Example("entities", labels, torch.tensor(hulls).view(-1, 4))
    example.related = defaultdict(float)
    for mentions, triples in photo.captions:
        for s, predicate, o in triples:
            a, b = (places.get(tuple(mentions[end].boxes), -1) for end in (s, o))
            if min(a, b) >= 0 and a != b:
                example.said[(a, listed_wording(predicate), b), "captions"] += 0.25
                example.related[a, b] = min(example.related[a, b] + 1 / len(photo.captions), 1)
    return example


def without_photos(data: Path, held_out: Path) -> Iterator[tuple[str, AnnotatedImage]]:
    """Yield the training images of the sets that have no photos, less those ``held_out``."""
    reader = AnnotationReader(held_out, skip_corrupt=False)
    for source, folder in (("vcoco",) * 2, ("vrd",) * 2, ("visual_genome", "visual_genome_5k")):
        for image in reader.read(data / "relations" / folder, "train"):
            for _, predicate, obj in image.triples if source == "vcoco" else ():
                VERBS_OF_CLASSES[image.labels[obj]].add(listed_wording(predicate))
            if image.triples:
                yield source, image
