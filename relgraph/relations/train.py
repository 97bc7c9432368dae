"""Training a relation model."""

import logging
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from torch_geometric.data import Batch

from relgraph.errors import InputError
from relgraph.io.photos import content_hash
from relgraph.regions.config import RegionConfig
from relgraph.relations.config import RelationConfig
from relgraph.relations.data import LabelMap, choose_names, read_train_and_val, unrelated_pairs
from relgraph.relations.evaluate import predicate_detection
from relgraph.relations.exclusion import Exclusion
from relgraph.relations.frequency import Frequencies
from relgraph.relations.model import RelationModel
from relgraph.relations.objective import RelationObjective
from relgraph.relations.photos import BoxFeatures, PhotoFolder, add_features
from relgraph.splits import fingerprint
from relgraph.training.cluster import main_first
from relgraph.training.loop import fit
from relgraph.training.run import Run
from relgraph.training.stage import Stage

log = logging.getLogger(__name__)

PRIOR_SHARE = 0.25  # the frequency bias starts from a weakened prior, since the full one overfits
IMAGES_TO_STANDARDISE_BY = 5000


def train(config: RelationConfig, out: Path, skip_corrupt: bool = False) -> None:
    if not config.data:
        raise InputError("no data: give --relations, or list data sets under `data` in the config")
    config = _located(config)
    sources, exclusion = config.data, Exclusion(config.exclude)
    splits = [
        read_train_and_val(Path(s.relations), config.val_share, exclusion, skip_corrupt)
        for s in sources
    ]
    exclusion.report()
    train_images, val_images = ([image for s in splits for image in s[part]] for part in (0, 1))
    names = choose_names(train_images, config.labels)
    label_map = LabelMap(names, config.labels)
    train_pairs, val_pairs = (label_map.encode(images) for images in (train_images, val_images))
    train_graphs, val_graphs = ([graph for _, graph in pairs] for pairs in (train_pairs, val_pairs))
    if not train_graphs:
        paths = ", ".join(s.relations for s in sources)
        raise InputError(f"{paths}: no image with a usable relation is left to train on")
    photos = PhotoFolder(Path(config.photos)) if config.photos else None
    if photos and not any(photos.find(image) for image, _ in train_pairs):
        raise photos.lacks(train_pairs[0][0])
    for graph in train_graphs:
        graph.unrelated_index = unrelated_pairs(graph)
    frequencies = Frequencies.count(train_graphs, names)
    log.info(
        "%d training and %d validation images, %d classes, %d predicates",
        *map(len, (train_graphs, val_graphs, names.classes, names.predicates)),
    )

    with Run.begin(out, config) as run:
        run.record("data", {"fingerprint": fingerprint(splits)})
        labels = vars(names) | {"counts": frequencies.rows}
        if photos:
            features = BoxFeatures(config.model.backbone, cache=run.path / "stores" / "features")
            labels["feature_channels"] = main_first(
                lambda: add_features(train_pairs + val_pairs, photos, features)
            )
            files = (photos.find(image) for image, _ in train_pairs + val_pairs)
            hashes = [file and content_hash(file) for file in files]
            run.record("photos", {"fingerprint": fingerprint(hashes)})
        run.record("labels", labels)
        torch.manual_seed(config.seed)
        model = RelationModel(run, config)
        model.network.frequency_bias.weight.data.copy_(PRIOR_SHARE * frequencies.log_ratio())
        if photos:
            described = (graph.x for graph in train_graphs if graph.x.any())
            model.network.standardise_by(
                torch.cat(list(islice(described, IMAGES_TO_STANDARDISE_BY)))
            )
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


def _located(config: RelationConfig) -> RelationConfig:
    """Spell each path so that the run can be resumed and used from any directory."""

    def locate(path: str) -> str:
        return str(Path(path).resolve())

    return replace(
        config,
        data=[replace(source, relations=locate(source.relations)) for source in config.data],
        photos=locate(config.photos) if config.photos else None,
        exclude=locate(config.exclude) if config.exclude else None,
        model=replace(config.model, backbone=RegionConfig(backbone=config.model.backbone).backbone),
    )
