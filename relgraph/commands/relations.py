"""``relgraph train`` and ``eval``."""

from pathlib import Path

from relgraph.console import print_json
from relgraph.errors import InputError
from relgraph.io.relations import read_relations
from relgraph.relations.config import RelationConfig, RelationSet
from relgraph.relations.evaluate import predicate_detection
from relgraph.relations.model import RelationModel
from relgraph.relations.train import train
from relgraph.settings import find_config, load_config


def run_train(config: str, relations: list[str] | None, out: Path, flags: list[str]) -> None:
    settings = load_config(RelationConfig, find_config(config, "relgraph"), flags)
    if relations:
        settings.data = [RelationSet(path) for path in relations]
    train(settings, out)


def run_eval(run: str | None, relations: Path, as_json: bool) -> None:
    model = RelationModel.load(run)
    images = read_relations(relations, "test")
    graphs = model.label_map.encode(images)
    if not graphs:
        raise InputError(
            f"{relations}: has no relation in the classes and predicates of this model"
        )
    triples = sum(graph.num_edges for graph in graphs)
    skipped = sum(len(image.triples) for image in images) - triples
    scores = predicate_detection(model, graphs)
    if as_json:
        print_json(
            {
                "images": len(graphs),
                "triples": triples,
                "skipped": skipped,
                "predicate_detection": scores,
            }
        )
        return
    print(f"Predicate detection on {triples} triples in {len(graphs)} images")
    if skipped:
        print(f"({skipped} more have a class or predicate that this model lacks)")
    print(f"{'':10}{'recall':>8}{'mean recall':>13}")
    for name, row in (("MOTIFS", scores["motifs"]), ("frequency", scores["frequency"])):
        print(f"{name:10}{100 * row['recall']:8.1f}{100 * row['mean_recall']:13.1f}")
