"""Training a relation model: its examples, its first weights, and its loss."""

import copy
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch_geometric.data import Batch, Data

from relgraph.devices import CPU
from relgraph.digests import content_hash, short_digest
from relgraph.distributed import main_first
from relgraph.errors import InputError
from relgraph.files import Paths, as_path, as_paths, real_path
from relgraph.geometry import sides
from relgraph.graph import UNKNOWN, Names
from relgraph.io.graph_files import file_terms
from relgraph.nn import Motifs, RelationHead
from relgraph.nn.relation_head import pair_features
from relgraph.plugins import HEADS
from relgraph.regions.config import located
from relgraph.relations.annotations import (
    AnnotationReader,
    PhotoFolder,
    Split,
    hold_out,
    image_digests,
    images_kept_for_testing,
    without_held_out,
)
from relgraph.relations.config import RelationConfig, RelationSet, RelationStageConfig
from relgraph.relations.data import BoxFeatures, Example, LabelMap, choose_names, load_batch
from relgraph.relations.export import relation_terms
from relgraph.relations.frequencies import Frequencies
from relgraph.relations.initialise import like_its_init, take_weights
from relgraph.relations.metrics import PredicateRecall
from relgraph.relations.model import RelationModel, word_vectors
from relgraph.runs.folder import Run, record_seen, seen_digests
from relgraph.runs.migrate import began_without_rules, inflecting_as_begun
from relgraph.runs.settings import find_config, load_config
from relgraph.runs.terms import joined_terms
from relgraph.runtime import chunks
from relgraph.training.history import Callback
from relgraph.training.loop import fit
from relgraph.training.stage import Stage, Term
from relgraph.training.trackers import require_trackers

log = logging.getLogger(__name__)

TEXT_ONLY_RATE = 0.3  # of boxes are read by their text vector alone, as a name that is new would be
PRIOR_SHARE = 0.25  # the frequency bias starts from a weakened prior, since the full one overfits
IMAGES_TO_STANDARDISE_BY = 5000
MAX_TABLE_ENTRIES = 100_000_000
MIN_PHOTO_SHARE = 0.9  # of each data set's images, for the head itself to read features
RULES = 2  # the version of how annotations become examples


def train_relations(
    config: str | Path,
    out: str | Path,
    *,
    relations: Paths | None = None,
    settings: Mapping[str, object] | None = None,
    skip_corrupt: bool = False,
    callback: Callback | None = None,
) -> None:
    """Train a relation model, or resume it, as ``relgraph train`` does.

    Args:
        config: A YAML file, a run, or the name of a shipped config, such as ``"motifs"``.
        out: The folder to train into.
        relations: Relation files or folders, in place of the config's data.
        settings: Values that replace the config's, such as ``{"photos": "photos/"}``.
        skip_corrupt: Warn of corrupt records, and leave them out.
        callback: Gets each step's and epoch's record, as in :func:`relgraph.training.fit`.
    """
    chosen = load_config(RelationConfig, find_config(str(config), "relgraph"), settings)
    require_trackers(chosen.runtime)
    if relations:
        chosen.data = [RelationSet(str(path)) for path in as_paths(relations)]
    if not chosen.data:
        raise InputError("no data: give --relations, or list data sets under `data` in the config")
    # Paths are spelt so that the run can be resumed and used from any directory.
    chosen.data = [RelationSet(str(real_path(source.relations))) for source in chosen.data]
    chosen.photos = str(real_path(chosen.photos)) if chosen.photos else None
    chosen.exclude = str(real_path(chosen.exclude)) if chosen.exclude else None
    if chosen.init:
        chosen = like_its_init(chosen, settings, as_path(out))
    chosen.model.backbone = located(chosen.model.backbone)
    chosen.model.heads = HEADS.settled([chosen.model.head], chosen.model.heads)
    _train(chosen, as_path(out), skip_corrupt, callback)


class _TrainingData:
    """A config's annotations, read and checked before anything is written to ``out``."""

    def __init__(self, config: RelationConfig, out: Path, skip_corrupt: bool) -> None:
        self.paths = [Path(source.relations) for source in config.data]
        self.older = began_without_rules(record := _recorded(out, "data"))
        reader = AnnotationReader(config.exclude, skip_corrupt, verbatim=self.older)
        splits = [reader.train_and_val(path, config.val_share) for path in self.paths]
        reader.exclusion.report()
        if self.older and record.get("fingerprint") != short_digest(splits):
            splits = [_older_split(reader, path, config.val_share) for path in self.paths]
        self.digest = short_digest(splits)
        images, self.val_images = ([i for split in splits for i in split[part]] for part in (0, 1))
        photos = self.photos = PhotoFolder(Path(config.photos)) if config.photos else None
        if not self.older:
            held_out = chain(self.val_images, images_kept_for_testing(self.paths))
            images = without_held_out(images, held_out, photos)

        self.names = choose_names(images, config.labels)
        label_map = LabelMap(self.names, config.labels)
        self.examples = label_map.encode(images)
        if not self.examples:
            paths = ", ".join(map(str, self.paths))
            raise InputError(
                f"{paths}: no image with a usable relation is left to train on{reader.remark()}"
            )
        reader.report_guesses()
        if guesses := sum(len(image.guesses) for image in images):
            log.warning(
                "%s: an earlier release began it, so %d relations that are a model's guesses go on "
                "counting as true; train into a new folder to leave them out",
                *(out, guesses),
            )
        if photos and not any(photos.find(image) for image, _ in self.examples):
            raise photos.lacks(self.examples[0][0])
        self.rerank = config.model.features == "rerank"
        """Whether features are kept from the head, since having any would tell it the data set."""
        if self.older:
            return
        for image, graph in self.examples:
            graph.doubtful_index = label_map.doubtful_pairs(image, graph)
        if photos:
            for image in images + self.val_images:
                photos.check(image)
            if config.model.features == "auto":
                found = ([bool(photos.find(i)) for i in part if i.triples] for part, _ in splits)
                self.rerank = any(sum(part) < MIN_PHOTO_SHARE * len(part) for part in found)


def _train(
    config: RelationConfig, out: Path, skip_corrupt: bool, callback: Callback | None
) -> None:
    with inflecting_as_begun(begun := _recorded(out, "data")):
        data = _TrainingData(config, out, skip_corrupt)
    names, photos = data.names, data.photos
    words = main_first(lambda: _class_vectors(names, config, out))
    label_map = LabelMap(names, config.labels, any_name=words is not None)
    val_examples = label_map.encode(data.val_images)
    graphs, val_graphs = ([graph for _, graph in part] for part in (data.examples, val_examples))
    frequencies = Frequencies.count(graphs, names)
    log.info(
        "%d training and %d validation images, %d classes, %d predicates",
        *map(len, (graphs, val_graphs, names.classes, names.predicates)),
    )

    with Run.begin(out, config) as run:
        rules = {} if data.older else {"rules": begun.get("rules", RULES)}
        run.record("data", rules | {"fingerprint": data.digest})
        init = RelationModel.load(config.init, CPU) if config.init and not run.has_trained else None
        digests = (image_digests(image, photos) for image, _ in data.examples)
        seen_before = (seen_digests(init.run) if init else None) or ()
        record_seen(run, chain(seen_before, chain.from_iterable(digests)), len(val_graphs))
        if not run.has_trained:
            terms = relation_terms(init) if init else []
            run.record("terms", {"terms": joined_terms(terms, *map(file_terms, data.paths))})
        labels: dict[str, Any] = {"classes": names.classes, "predicates": names.predicates}
        labels["counts"] = frequencies.rows
        if words is not None:
            labels["word_channels"] = words.size(1)
            labels["joint_regions"] = bool(photos) and not data.rerank
        if photos:
            features, examples = BoxFeatures(config.model.backbone), data.examples + val_examples
            labels["reranker_channels" if data.rerank else "feature_channels"] = main_first(
                lambda: features.describe_all(examples, photos, run.path / "stores" / "features")
            )
            files = (photos.find(image) for image, _ in examples)
            hashes = [file and content_hash(file) for file in files]
            run.record("photos", {"fingerprint": short_digest(hashes)})
        run.record("labels", labels)
        torch.manual_seed(config.seed)
        model = RelationModel(run, config)
        model.label_map = label_map  # it has numbered the validation images' other names
        if words is not None and model.network.word_channels:
            model.network.words.copy_(words)
        elif isinstance(model.network, Motifs):
            model.network.frequency_bias.weight.data.copy_(PRIOR_SHARE * frequencies.log_ratio())
        if model.backbone:
            _standardise(model.network, graphs)
        if init:
            take_weights(model, init)
        as_trained = [_as_in_training(example, label_map) for example in val_examples]
        stage = Stage(
            name="xe",
            config=config.xe,
            model=model.network,
            objective=RelationObjective(model.network, names.predicates, config.xe),
            images=len(graphs),
            load_batch=partial(load_batch, graphs, config.xe.negatives),
            validate=partial(_validate, model, val_graphs),
            monitor="mean_recall" if config.predict.balance else "recall",
            val_images=len(as_trained),
            load_val_batch=partial(load_batch, as_trained, config.xe.negatives),
        )
        fit([stage], run, config.seed, config.runtime, callback)


def _as_in_training(example: Example, label_map: LabelMap) -> Data:
    """A validation graph as the loss takes it. A class that training lacks counts as unknown."""
    image, graph = example[0], copy.copy(example[1])
    graph.doubtful_index = label_map.doubtful_pairs(image, graph)
    graph.label = graph.label.masked_fill(graph.label >= len(label_map.names.classes), UNKNOWN)
    return graph


def _validate(model: RelationModel, graphs: list[Data]) -> dict[str, float]:
    """Score predicate detection alone, which is quick enough to run after every epoch."""
    recall = PredicateRecall(len(model.names.predicates))
    for batch in map(Batch.from_data_list, chunks(graphs, 128)):
        recall.update(model.predict(batch)[0], batch.predicate)
    return recall.result() if graphs else {}


def _standardise(network: RelationHead, graphs: list[Data]) -> None:
    described = list(islice((graph for graph in graphs if graph.x.any()), IMAGES_TO_STANDARDISE_BY))
    if network.reranker:
        pairs = [pair_features(g.x, g.scene, g.edge_index, None) for g in described]
        predicates = [graph.predicate for graph in graphs if graph.x.any()]
        network.reranker.standardise_by(torch.cat(pairs), torch.cat(predicates))
    else:
        network.standardise_by(torch.cat([graph.x for graph in described]))


def _recorded(out: Path, name: str) -> dict[str, Any]:
    """A record of the run in ``out``; empty unless that has begun to train."""
    run = Run.begun(out, "relations")
    return run.read(name) if run and run.has(name) else {}


def _older_split(reader: AnnotationReader, path: Path, val_share: float) -> Split:
    """Split as an earlier release did, which passed over an HDF5 file's validation split."""
    if not (path.suffix.lower() in (".h5", ".hdf5") or any(path.glob("*.h5"))):
        return reader.train_and_val(path, val_share)
    test = {image.image_id for image in reader.read(path, "test")}
    return hold_out([i for i in reader.read(path, None) if i.image_id not in test], val_share)


def _class_vectors(names: Names, config: RelationConfig, out: Path) -> Tensor | None:
    """The classes' text vectors, or ``None`` for a class table. A run goes on as it began."""
    began_with_table = (labels := _recorded(out, "labels")) and "word_channels" not in labels
    if not (config.model.class_table or began_with_table):
        try:
            return word_vectors(names.classes)
        except InputError as error:
            log.warning("training with a class table, as the names cannot be embedded: %s", error)
    classes, predicates = len(names.classes), len(names.predicates)
    if (classes + 1) ** 2 * (predicates + 1) > MAX_TABLE_ENTRIES:
        raise InputError(
            f"{classes} classes and {predicates} predicates are too many for a class table "
            f"(classes² x predicates may reach {MAX_TABLE_ENTRIES:,}); "
            "list those to keep under `labels`"
        )
    return None


class RelationObjective(nn.Module):
    """Cross-entropy over predicates and background, split in two so that each part has a weight.

    The parts are which predicate an annotated pair has, and whether a pair is annotated at all. A
    reranker adds its own term.
    """

    def __init__(
        self, network: RelationHead, predicates: Sequence[str], config: RelationStageConfig
    ) -> None:
        super().__init__()
        self.network, self.config = network, config
        sided = ["left" in name or "right" in name for name in predicates]
        self.sided = nn.Buffer(torch.tensor(sided))

    def forward(self, batch: Batch) -> dict[str, Term]:
        hidden = torch.rand_like(batch.label, dtype=torch.float32) < self.config.unknown_rate
        hidden |= batch.label == UNKNOWN
        xyxy, mirror = self._augment(batch)
        given = {"x": batch.x} if self.network.feature_channels else {}
        if self.network.word_channels:
            given["words"] = self.network.words[batch.label] * ~hidden[:, None]
            hidden = hidden | (torch.rand_like(hidden, dtype=torch.float32) < TEXT_ONLY_RATE)
        if self.network.joint_regions:
            given["scene"] = batch.scene
            given["scene_xyxy"] = mirrored(batch.scene_xyxy, mirror[:, None])
        if self.config.blind_rate and "x" in given:
            seen = torch.rand(batch.num_graphs, device=xyxy.device) >= self.config.blind_rate
            given["x"] = batch.x * seen[batch.batch, None]
            if "scene" in given:
                given["scene"] = batch.scene * seen[:, None, None]
        pairs = torch.cat([batch.edge_index, batch.unrelated_index], dim=1)
        label = batch.label.masked_fill(hidden, UNKNOWN)
        logits = self.network(label, xyxy, pairs, batch.batch, **given)
        if list(logits.shape) != (shape := [pairs.size(1), len(self.sided) + 1]):
            raise InputError(
                f"a relation head must return [pairs, predicates + 1], here {shape}, "
                f"not {list(logits.shape)}"
            )
        triples = len(batch.predicate)
        predicate = F.cross_entropy(
            logits[:triples, :-1],
            batch.predicate,
            reduction="sum",
            label_smoothing=self.config.label_smoothing,
        )
        related = logits[:, :-1].logsumexp(-1) - logits[:, -1]  # log odds
        unrelated = batch.unrelated_weight * F.softplus(related[triples:])
        background = F.softplus(-related[:triples]).sum() + unrelated.sum()
        every = triples + batch.unrelated_weight.sum()
        terms = {
            "predicate": Term(predicate, triples),
            "background": Term(background, every, self.config.background_weight),
        }
        if reranker := self.network.reranker:
            features = pair_features(batch.x, batch.scene, batch.edge_index, batch.batch)
            if not self.training:  # it rules out a predicate that no training photo had
                features = features * reranker.in_photos[batch.predicate, None, None]
            total = reranker.loss(logits[:triples], features, batch.predicate)
            terms["features"] = Term(total, triples)
        return terms

    def _augment(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the boxes, jittered and mirrored, and which images are mirrored."""
        xyxy = batch.xyxy
        noise = (self.config.jitter * torch.randn_like(xyxy)).clamp(-0.45, 0.45)
        xyxy = xyxy + noise * sides(xyxy).tile(2)
        mirror = torch.rand(batch.num_graphs, device=xyxy.device) < self.config.mirror_rate
        mirror[batch.batch[batch.edge_index[0, self.sided[batch.predicate]]]] = False
        return mirrored(xyxy, mirror[batch.batch]), mirror


def mirrored(xyxy: Tensor, mirror: Tensor) -> Tensor:
    x1, y1, x2, y2 = xyxy.unbind(-1)
    return torch.where(mirror[..., None], torch.stack([-x2, y1, -x1, y2], dim=-1), xyxy)
