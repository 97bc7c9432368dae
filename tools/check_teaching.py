"""Measure ``relgraph teach`` on test photos, through the graphs that its models give.

    python tools/check_teaching.py boxes TRAIN TEST --photos DIRS --out DIR [--size 5]
    python tools/check_teaching.py words TRAIN TEST... --photos DIRS --out DIR [--everyday]

The first takes any labels, and gives each name's AP. The second takes V-COCO's files, gives five
classes and four verbs invented words, and compares the triplets' recall with the starter's. Each
draws its training photos at random, three times.
"""

import argparse
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from torch_geometric.data import HeteroData

from relgraph import SceneGraphGenerator, triplets
from relgraph.files import write_json
from relgraph.graph import box_names
from relgraph.io.annotations import AnnotatedImage
from relgraph.io.relations import iter_relations
from relgraph.language.names import kind_of
from relgraph.regions.detectors import Detections
from relgraph.relations.annotations import PhotoFolder, unseen
from relgraph.relations.model import RelationModel
from relgraph.relations.predicates import starter_wordings
from relgraph.teaching.job import teach, teach_from
from relgraph.teaching.labels import LabelledPhoto, Labels, read_labels
from relgraph.teaching.metrics import ap_by_name, matching_triplets

DRAWS = 3
INVENTED = {"person": "blicket", "motorcycle": "dax", "skateboard": "wug", "tennis racket": "toma"}
INVENTED |= {"pizza": "fep", "riding": "gorping", "swinging": "zibbing", "eating": "mooping"}
INVENTED |= {"holding": "kradding"}
NAMES, VERBS = list(INVENTED)[:5], list(INVENTED)[5:]


def detections(graph: HeteroData, names: Sequence[str], read: Callable[[str], str]) -> Detections:
    """Return a graph's boxes, in shares of the photo. Other names than these are numbered -1."""
    said = map(read, box_names(graph))
    label = torch.tensor([names.index(n) if n in names else -1 for n in said], dtype=torch.long)
    return Detections(graph["box"].xyxy / graph["image"].wh.tile(2), label, graph["box"].score)


def show(title: str, rows: Sequence[Tensor]) -> None:
    for row in rows:
        print(f"{title:24}", *(f"{100 * value:6.1f}" for value in row.tolist()), flush=True)
    if len(rows) > 1:
        show(f"{title}, mean", [torch.stack(list(rows)).mean(0)])


def check_boxes(options: argparse.Namespace) -> None:
    train, test = (read_labels(paths, options.photos) for paths in ([options.train], options.test))
    names = [name.lower() for name in test.names]

    def scores(generator: SceneGraphGenerator) -> Tensor:
        found = [detections(generator(photo.path), names, str.lower) for photo in test.photos]
        aps = torch.tensor(
            ap_by_name(found, [(p.shares, p.label) for p in test.photos], len(names))
        )
        return torch.cat([aps, aps.mean()[None]])

    print(f"AP on {len(test.photos)} photos: {', '.join(names)}, mean")
    untaught = SceneGraphGenerator(names=options.names or names, regions={"max_boxes": 256})
    show("--names", [scores(untaught)])
    rows = []
    for draw in range(DRAWS if options.size else 1):
        photos = random.Random(draw).sample(train.photos, options.size or len(train.photos))
        drawn = replace(train, photos=[photo for photo in train.photos if photo in photos])
        teach_from(drawn, [options.train], run := options.out / str(draw), everyday=False)
        rows.append(scores(SceneGraphGenerator(run)))
    show(f"taught by {len(drawn.photos)}", rows)


def write_invented(images: Sequence[AnnotatedImage], folder: Path) -> Path:
    """Write the images' ``NAMES`` and ``VERBS`` as graph files, in the invented words."""
    for image in images:
        kept = [box for box, name in enumerate(image.labels) if name in NAMES]
        boxes = [{"label": INVENTED[image.labels[b]], "xyxy": image.boxes[b]} for b in kept]
        relations = [
            {"subject": kept.index(s), "predicate": INVENTED[verb], "object": kept.index(o)}
            for s, verb, o in chosen_triples(image)
        ]
        size = dict(zip(("width", "height"), image.size or (), strict=True))
        graph = {"image_id": image.file_name, **size, "boxes": boxes, "relations": relations}
        write_json(folder / f"{image.file_name}.json", graph)
    return folder


def chosen_triples(image: AnnotatedImage) -> Iterator[tuple[int, str, int]]:
    for subject, role, obj in image.triples:
        if (verb := starter_wordings()[role]) in VERBS and image.labels[obj] in NAMES:
            yield subject, verb, obj


def triplet_scores(generator: SceneGraphGenerator, test: Labels) -> Tensor:
    """Return the recall and precision of all of the graphs' relations, and of those shown."""

    def read(word: str) -> str:
        return INVENTED.get("person" if kind_of(word) == "people" else word, word)

    def counts(photo: LabelledPhoto, graph: HeteroData, top: int | None) -> list[int]:
        boxes = detections(graph, test.names, read)
        rows = [
            (t.boxes[0], test.predicates.index(read(t.predicate)), t.boxes[1])
            for t in triplets(graph, top=top)
            if read(t.predicate) in test.predicates and boxes.label[list(t.boxes)].min() >= 0
        ]
        found = torch.tensor(rows, dtype=torch.long).view(-1, 3)
        match = matching_triplets(boxes, found, photo.shares, photo.label, photo.triplets)
        return [int(match.any(0).sum()), int(match.any(1).sum()), *match.T.shape]

    graphs = ((photo, generator(photo.path)) for photo in test.photos)
    sums = torch.tensor([[counts(*pair, top) for top in (None, 6)] for pair in graphs]).sum(0)
    return (sums[:, :2] / sums[:, 2:]).flatten()


def check_words(options: argparse.Namespace) -> None:
    def usable(path: Path) -> list[AnnotatedImage]:
        return [image for image in iter_relations(path) if any(chosen_triples(image))]

    train, starter = usable(options.train), RelationModel.load().run
    taught_from = {image.file_name for image in train}
    images = {i.file_name: i for path in options.test for i in usable(path)}
    fresh = (image for name, image in images.items() if name not in taught_from)
    folder = write_invented(list(unseen(starter, fresh, None, "TEST")), options.out / "test")
    homes = [PhotoFolder(path) for path in options.photos]

    def photos(some: Sequence[AnnotatedImage]) -> list[Path]:
        return [next(filter(None, (home.find(image) for home in homes))) for image in some]

    test = read_labels([folder], photos(list(images.values())))
    print(f"{len(test.photos)} photos, {sum(len(photo.triplets) for photo in test.photos)} triples")
    print("recall and precision of all relations, and of those that are shown")
    for title, names in ("--names --predicates", NAMES), ("--predicates", None):
        show(title, [triplet_scores(SceneGraphGenerator(names=names, predicates=VERBS), test)])
    show("the defaults", [triplet_scores(SceneGraphGenerator(), test)])
    rows = []
    for draw in range(DRAWS):
        drawn = random.Random(draw).sample(train, options.size or 30)
        labels, run = write_invented(drawn, options.out / f"labels{draw}"), options.out / str(draw)
        teach(labels, photos(drawn), run, everyday=options.everyday)
        rows.append(triplet_scores(SceneGraphGenerator(run), test))
    show("taught", rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=("boxes", "words"))
    parser.add_argument("train", type=Path)
    parser.add_argument("test", type=Path, nargs="+")
    parser.add_argument("--photos", type=Path, nargs="+", required=True)
    parser.add_argument("--out", type=Path, required=True, help="for the runs")
    parser.add_argument("--size", type=int, help="training photos (default: all; for words, 30)")
    parser.add_argument("--names", nargs="+", help="for the untaught row, such as rbc='red cell'")
    parser.add_argument("--everyday", action="store_true")
    logging.disable(logging.WARNING)  # of each photo in which a name is not found
    given = parser.parse_args()
    (check_boxes if given.check == "boxes" else check_words)(given)
