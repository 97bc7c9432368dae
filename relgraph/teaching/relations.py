"""Adding the user's names and predicates to the starter relation model."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from relgraph.geometry import grid_cells, prune_edges
from relgraph.graph import make_graph
from relgraph.language.english import plain_name
from relgraph.language.names import default_names
from relgraph.nn.open_motifs import EVIDENCE
from relgraph.recipe import Recipe
from relgraph.regions.detectors import Detections
from relgraph.relations.data import GRID, MATCH_IOU
from relgraph.relations.open_model import OpenRelationModel
from relgraph.relations.predicates import in_ing_form
from relgraph.relations.taught_model import TaughtModel
from relgraph.teaching.examples import Example
from relgraph.teaching.labels import Labels
from relgraph.teaching.metrics import overlaps
from relgraph.teaching.regression import Table, fit_regressions

THRESHOLD = 0.1  # the lowest score of a taught relation in a graph
USUAL_TRUST = torch.tensor([0.3, 0.3, 0.3, 1.0])  # in the cues of ``TaughtPredicates``
USUAL_SENSE_RANK = 10  # a listed name has its usual sense if its boxes get it among so many
MIN_LIKENESS = 0.02
MAX_UNRELATED = 20_000  # of pairs; beyond these, they are sampled


def scene_graph(
    example: Example, boxes: Detections, names: Sequence[str], recipe: Recipe
) -> HeteroData:
    """Make the graph of these boxes, as the extractor would."""
    whole, cells = (grid_cells(side, *example.size) for side in (1, GRID))
    x = example.view(torch.cat([whole, boxes.xyxy, cells])).half()
    parts = example.size, boxes.xyxy, boxes.label, tuple(names)
    return make_graph(
        "", *parts, score=boxes.score, cells=cells, features=x, recipe=recipe.settings
    )


def likeliest_names(likeness: Tensor) -> list[list[str]]:
    """List the default names that each row of likeness has a fair share of, and at least one."""
    listed, (shares, numbers) = default_names().names, likeness.topk(USUAL_SENSE_RANK)
    counts = (shares >= MIN_LIKENESS).sum(-1).clamp(min=1)
    return [[listed[n] for n in row[:count]] for row, count in zip(numbers, counts, strict=True)]


def extended(
    base: OpenRelationModel,
    labels: Labels,
    likeness: Tensor,
    everyday: bool,
    left_to_namer: Sequence[str],
) -> TaughtModel:
    """Return the base model with the user's names, and as yet untaught predicates.

    A new name is read as the mix of the default names that its boxes look like. So is a listed
    one that the user means otherwise, such as "deck" for a skateboard.
    """
    listed, old = default_names().names, base.names
    classes = [n for n in labels.names if plain_name(n) not in old.classes]
    predicates = [p for p in labels.predicates if plain_name(p) not in old.predicates]
    unrelated = len(old.predicates)  # the number of the background, which stays the last
    counts = [
        [s, o, p + len(predicates) * (p == unrelated), n] for s, o, p, n in base.labels["counts"]
    ]
    record = {
        "names": dict(zip(labels.names, likeliest_names(likeness), strict=True)),
        "left_to_namer": list(left_to_namer),
        "predicates": labels.predicates,
        "relates": labels.relates,
        "base_predicates": len(old.predicates),
        "threshold": base.config.predict.threshold,
    }
    more = {"classes": [*old.classes, *classes], "predicates": [*old.predicates, *predicates]}
    config = copy.deepcopy(base.config)
    config.predict = replace(config.predict, threshold=THRESHOLD, any_object=everyday)
    model = TaughtModel(
        base.run, config, {**base.labels, **more, "counts": counts, "taught": record}
    )

    state, rows = base.network.state_dict(), list(map(base.label_map.class_number, listed))
    words = F.pad(state["words"], (0, 0, 0, len(classes)))
    known, unknown = state["embedding.weight"].split(len(old.classes))
    embedding = torch.cat([F.pad(known, (0, 0, 0, len(classes))), unknown])
    for name, shares in zip(labels.names, likeness, strict=True):
        likeliest = [listed[n] for n in shares.topk(USUAL_SENSE_RANK).indices]
        if plain_name(name) not in likeliest and name not in left_to_namer:
            number = model.label_map.class_number(name)
            words[number] = F.normalize(shares @ state["words"][rows], dim=0)
            embedding[number] = shares @ known[rows]
    model.network.load_state_dict(state | {"words": words, "embedding.weight": embedding})
    model.network.eval()
    return model


def learn_predicates(
    model: TaughtModel,
    examples: Sequence[Example],
    found: Sequence[Detections],
    classes: Sequence[str],
    recipe: Recipe,
) -> None:
    """Fit the model's taught predicates, on the true boxes and on those that were ``found``.

    The second are from a detector that had not learnt from these photos. They teach how far its
    boxes can be trusted, so that a triplet's score is the chance that all of it is right.
    """
    images, predicates = [], model.labels["taught"]["predicates"]
    for number, (example, detected) in enumerate(zip(examples, found, strict=True)):
        true = Detections(example.xyxy, example.label, torch.ones(len(example.label)))
        for boxes in (boxes for boxes in (true, detected) if len(boxes.label) > 1):
            image = model.inputs(scene_graph(example, boxes, classes, recipe))
            images.append(
                _with_targets(image, boxes, example, len(model.taught.likeness), len(predicates))
            )
            image.photo = torch.full((image.num_edges,), number)
    if not (images := [image for image in images if image.num_edges]):
        return
    _sample_unrelated(images)
    encoded = [(image, pairs) for image in images for pairs in model.encoded(image)]
    target, weight, photo = (
        torch.cat([image[key] for image in images]) for key in ("target", "weight", "photo")
    )
    taught, network = model.taught_predicates, model.network
    evidence = [model.evidence(pairs)[0][:, : len(network.log_prior)] for _, pairs in encoded]
    shares = torch.cat([part[..., EVIDENCE.index("share")].exp() for part in evidence])
    taught.vectors.copy_(F.normalize((target.T @ shares) ** 2 @ network.predicate_vectors))
    for place, word in enumerate(map(plain_name, predicates)):
        for known in map(model.label_map.predicates.get, (in_ing_form(word), word)):
            if known is not None and known < len(network.predicate_vectors):
                taught.vectors[place] = network.predicate_vectors[known]

    x, cues, _ = map(torch.cat, zip(*(model.pair_inputs(*part) for part in encoded), strict=True))
    table = Table(x, cues, target, weight[:, None].expand_as(target), photo)
    taught.load_state_dict(fit_regressions(table, USUAL_TRUST)._asdict(), strict=False)


def _with_targets(
    image: Data, boxes: Detections, example: Example, names: int, predicates: int
) -> Data:
    """Give an image the pairs that survive pruning, and of which it is known how they are related.

    In a photo that is not complete, that is known only of the pairs that are marked. Boxes
    whose label is not among the first ``names`` are everyday things, and serve only as context.
    """
    same = (overlaps(boxes, example.xyxy, example.label) >= MATCH_IOU).float()
    subject, obj = pairs = prune_edges(boxes.xyxy)

    def are(first: Tensor, second: Tensor) -> Tensor:
        return same[subject][:, first] * same[obj][:, second]

    marked = F.one_hot(example.triplets[:, 1], predicates).float()
    target = (are(example.triplets[:, 0], example.triplets[:, 2]) @ marked).clamp(max=1)
    unrelated = ~are(*example.guessed_pairs.T).any(-1) & example.complete
    unrelated &= (boxes.label[pairs] < names).all(0)
    known = target.any(-1) | unrelated
    image.edge_index, image.target = pairs[:, known], target[known]
    return image


def _sample_unrelated(images: Sequence[Data]) -> None:
    """Keep every related pair, and a sample of the others that is weighted to stand for all."""
    share = min(MAX_UNRELATED / sum(image.num_edges for image in images), 1)
    generator = torch.Generator().manual_seed(0)
    for image in images:
        chance = torch.where(image.target.any(-1), 1, share)
        kept = torch.rand(len(chance), generator=generator) < chance
        image.edge_index, image.weight = image.edge_index[:, kept], chance[kept].reciprocal()
        image.target, image.photo = image.target[kept], image.photo[kept]
