"""Score graph files against labelled photos, as the starter relation model's card does.

    python tools/score_graphs.py classes GRAPHS instances_test.json
    python tools/score_graphs.py verbs GRAPHS vcoco_test.json
    python tools/score_graphs.py sgdet GRAPHS vrd
    python tools/score_graphs.py statements PHOTOS statements_test.json

GRAPHS is a folder that any release's ``relgraph graph`` wrote. Only its photos are scored.
"""

import argparse
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from starters.captions import name_of
from starters.coco import class_names
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from relgraph import EDGE, SceneGraphGenerator, load_graph, triplets
from relgraph.files import read_json
from relgraph.geometry import iou
from relgraph.graph import box_names
from relgraph.io.annotations import AnnotatedImage
from relgraph.io.relations import iter_relations
from relgraph.language.coco import COCO_CLASSES
from relgraph.relations.labellers import MotifsLabeller
from relgraph.relations.metrics import RecallAtK
from relgraph.relations.predicates import in_ing_form, starter_wordings

# V-COCO's verbs are coarse: whoever is "skiing on" skis has its "ski", which is known as "riding".
VERBS = {"sleeping on": "lying on", "lying in": "lying on", "sitting in": "sitting on"}
VERBS |= dict.fromkeys(("skiing on", "surfing on", "riding in", "driving"), "riding")
Scores = dict[str, float]


def graphs_in(folder: Path) -> dict[str, HeteroData]:
    return {graph.image_id: graph for graph in map(load_graph, sorted(folder.glob("*.json")))}


def coco_class(name: str) -> int:
    """Find the class of COCO that a name always means or, failing that, may; -1 for none."""
    number = name_of(name.lower().split())
    fitting = (
        []
        if number is None
        else torch.cat([t[:, number].nonzero()[:, 0] for t in class_names()]).tolist()
    )
    return fitting[0] if fitting else -1


def precision_and_recall(right: float, found: float, true: float) -> Scores:
    return {"precision": 100 * right / found, "recall": 100 * right / true, "true": true}


def classes(graphs: Path, truth: Path) -> Scores:
    """Match boxes one to one at an IoU of 0.5, the surest first."""
    content, by_name, counts = read_json(truth), graphs_in(graphs), Counter[str]()
    numbers = {row["id"]: COCO_CLASSES.index(row["name"]) for row in content["categories"]}
    rows = defaultdict[int, list[list[float]]](list)
    for row in content["annotations"]:
        x, y, width, height = row["bbox"]
        rows[row["image_id"]].append([x, y, x + width, y + height, numbers[row["category_id"]]])
    for image in (image for image in content["images"] if image["file_name"] in by_name):
        graph, true = by_name[image["file_name"]], torch.tensor(rows[image["id"]]).view(-1, 5)
        free, names = torch.ones(len(true), dtype=torch.bool), box_names(graph)
        counts["true"] += len(true)
        for box in graph["box"].score.argsort(descending=True).tolist():
            if (number := coco_class(names[box])) >= 0:
                overlap = iou(graph["box"].xyxy[box], true[:, :4]) * (free & (true[:, 4] == number))
                if right := bool((overlap >= 0.5).any()):
                    free[overlap.argmax()] = False
                counts.update(found=1, right=right)
    return precision_and_recall(counts["right"], counts["found"], counts["true"])


def with_graphs(graphs: Path, truth: Path) -> Iterator[tuple[AnnotatedImage, HeteroData]]:
    by_stem = {Path(name).stem: graph for name, graph in graphs_in(graphs).items()}
    for image in iter_relations(truth, "test"):
        graph = by_stem.get(Path(image.file_name or image.image_id).stem)
        if graph is not None and image.triples:
            yield image, graph


def verbs(graphs: Path, truth: Path) -> Scores:
    """Score the relations that V-COCO would label: its verbs, of a person that it has labelled."""
    wordings, counts = starter_wordings(), Counter[str]()
    known = {wordings[row["name"]] for row in read_json(truth)["rel_categories"]}
    for image, graph in with_graphs(graphs, truth):
        true = {(s, wordings[predicate], o) for s, predicate, o in image.triples}
        found = torch.tensor(list(map(coco_class, box_names(graph))))
        same = torch.tensor(list(map(COCO_CLASSES.index, image.labels)))[:, None] == found
        same &= iou(torch.tensor(image.boxes)[:, None], graph["box"].xyxy) >= 0.5
        hits, people = set(), [s for s, _, _ in true]
        for triplet in triplets(graph, top=None):
            (a, b), verb = triplet.boxes, VERBS.get(triplet.predicate, triplet.predicate)
            if verb in known and found[b] >= 0 and same[people, a].any():
                hits |= {(s, p, o) for s, p, o in true if p == verb and same[s, a] and same[o, b]}
                counts["found"] += 1
        counts.update(right=len(hits), true=len(true))
    return precision_and_recall(counts["right"], counts["found"], counts["true"])


def sgdet(graphs: Path, truth: Path) -> Scores:
    """Rank each graph's relations by score. A predicate that the truth lacks goes by its name."""
    pairs = list(with_graphs(graphs, truth))
    names = sorted({label for image, _ in pairs for label in image.labels})
    uses = Counter(predicate for image, _ in pairs for _, predicate, _ in image.triples)
    numbers = {predicate: number for number, predicate in enumerate(uses)}
    aliases = {starter_wordings().get(p, p): numbers[p] for p, _ in reversed(uses.most_common())}
    lookup = aliases | {in_ing_form(p): n for p, n in reversed(numbers.items())} | numbers
    recall = RecallAtK((50, 100), constrained=True)

    def boxes(labels: list[str], xyxy: Tensor, edge_index: Tensor) -> Data:
        label = torch.tensor(
            [names.index(n) if n in names else -1 for n in labels], dtype=torch.long
        )
        return Data(label=label, xyxy=xyxy, edge_index=edge_index)

    for image, graph in pairs:
        triples = torch.tensor([(s, o, numbers[p]) for s, p, o in image.triples]).T
        true = boxes(image.labels, torch.tensor(image.boxes), triples[:2])
        true.predicate, edges = triples[2], graph[EDGE]
        chosen = torch.tensor([lookup.get(p, -1) for p in graph.names.predicates])[edges.predicate]
        found = boxes(box_names(graph), graph["box"].xyxy, edges.edge_index[:, chosen >= 0])
        found.predicate, found.score = chosen[chosen >= 0], edges.score[chosen >= 0]
        recall.update(true, found)
    return {key: 100 * value for key, value in recall.result().items()} | {"photos": len(pairs)}


def area_under_curve(scores: Tensor, truth: Tensor) -> float:
    return float(((scores[truth, None] - scores[~truth]).sign().mean() + 1) * 50)


def statements(photos: Path, truth: Path) -> Scores:
    """Score each of VSR's statements by the best pair of boxes of its classes, or else as 0."""
    rows, scores = [row for row in read_json(truth) if row["source"] == "vsr"], []
    generator = SceneGraphGenerator(features=True)
    assert isinstance(generator.labeller, MotifsLabeller)
    for row in rows:
        graph = generator.predict(photos / row["file_name"])
        found = torch.tensor(list(map(coco_class, box_names(graph))))
        subject, obj = (found == COCO_CLASSES.index(row[end]) for end in ("subject", "object"))
        model = generator.labeller.model.with_predicates([row["predicate"]])
        image = model.inputs(graph)
        image.edge_index = (subject[:, None] & obj).fill_diagonal_(False).nonzero().T
        scores.append(float(model.predict(image).score.max()) if image.edge_index.numel() else 0)
    score, true = torch.tensor(scores), torch.tensor([row["true"] for row in rows])
    samples = torch.randint(len(rows), (2000, len(rows)), generator=torch.manual_seed(0))
    areas = torch.tensor([area_under_curve(score[sample], true[sample]) for sample in samples])
    low, high = areas.quantile(torch.tensor([0.025, 0.975])).tolist()
    counts = {"statements": len(rows), "with both boxes": int((score > 0).sum())}
    return {"AUC": area_under_curve(score, true), "from": low, "to": high} | counts


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (classes, verbs, sgdet, statements)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("folder", type=Path)
    parser.add_argument("truth", type=Path)
    options = parser.parse_args()
    result = measures[options.measure](options.folder, options.truth)
    print(json.dumps({key: round(value, 1) for key, value in result.items()}))
