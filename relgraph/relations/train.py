"""Training a relation model."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from torch_geometric.data import Batch

from relgraph.errors import InputError
from relgraph.relations.config import RelationConfig
from relgraph.relations.data import LabelMap, choose_names, read_train_and_val, unrelated_pairs
from relgraph.relations.evaluate import predicate_detection
from relgraph.relations.frequency import Frequencies
from relgraph.relations.model import RelationModel
from relgraph.relations.objective import RelationObjective
from relgraph.splits import fingerprint
from relgraph.training.loop import fit
from relgraph.training.run import Run
from relgraph.training.stage import Stage

log = logging.getLogger(__name__)

PRIOR_SHARE = 0.25  # the frequency bias starts from a weakened prior, since the full one overfits


def train(config: RelationConfig, out: Path) -> None:
    if not config.data:
        raise InputError("no data: give --relations, or list data sets under `data` in the config")
    sources = [replace(s, relations=str(Path(s.relations).resolve())) for s in config.data]
    config = replace(config, data=sources)
    splits = [read_train_and_val(Path(s.relations), config.val_share) for s in sources]
    train_images, val_images = ([image for s in splits for image in s[part]] for part in (0, 1))
    names = choose_names(train_images, config.labels)
    label_map = LabelMap(names, config.labels)
    train_graphs, val_graphs = label_map.encode(train_images), label_map.encode(val_images)
    if not train_graphs:
        paths = ", ".join(s.relations for s in sources)
        raise InputError(f"{paths}: no image with a usable relation is left to train on")
    for graph in train_graphs:
        graph.unrelated_index = unrelated_pairs(graph)
    frequencies = Frequencies.count(train_graphs, names)
    log.info(
        "%d training and %d validation images, %d classes, %d predicates",
        *map(len, (train_graphs, val_graphs, names.classes, names.predicates)),
    )

    with Run.begin(out, config) as run:
        run.record("data", {"fingerprint": fingerprint(splits)})
        run.record("labels", vars(names) | {"counts": frequencies.rows})
        torch.manual_seed(config.seed)
        model = RelationModel(run, config)
        model.network.frequency_bias.weight.data.copy_(PRIOR_SHARE * frequencies.log_ratio())
        stage = Stage(
            name="xe",
            config=config.xe,
            model=model.network,
            objective=RelationObjective(model.network, names.predicates, config.xe),
            images=len(train_graphs),
            load_batch=lambda images: Batch.from_data_list([train_graphs[i] for i in images]),
            validate=lambda: predicate_detection(model, val_graphs)["motifs"] if val_graphs else {},
            monitor="mean_recall" if config.predict.balance else "recall",
        )
        fit([stage], run, config.seed, config.runtime)
