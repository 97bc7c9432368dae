"""Training a captioner."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from captioning.config import CaptionConfig
from captioning.data import synthetic, tokenizer
from captioning.data.batch import collate_scenes
from captioning.data.sets import (
    Example,
    graphs_of,
    real_examples,
    resolved,
    synthetic_examples,
    with_stores,
)
from captioning.data.vocabulary import Vocabulary
from captioning.objectives.reward import RewardFunction
from captioning.stages import build_stages
from captioning.trained import TrainedModel
from captioning.warm_start import warm_start
from relgraph.errors import InputError
from relgraph.io.files import expecting
from relgraph.io.store import RegionStore, list_shards
from relgraph.regions.config import RegionConfig
from relgraph.relations.labeller import MotifsLabeller
from relgraph.relations.model import RelationModel
from relgraph.settings import as_flags, find_config, load_config
from relgraph.training.cluster import main_first, on_main
from relgraph.training.loop import fit
from relgraph.training.run import Run

log = logging.getLogger(__name__)

STATISTICS_IMAGES = 1000  # features are standardised on about this many training images


def train_captioner(
    config: str | Path,
    out: str | Path,
    *,
    settings: Mapping[str, object] | None = None,
    reward: RewardFunction | None = None,
) -> None:
    """Do what ``captioning train`` does.

    Args:
        config: A YAML file, a run, or the name of a shipped config.
        out: The folder to train into.
        settings: Values that replace the config's, such as ``{"scst.epochs": 5}``.
        reward: Takes the place of ``scst.reward``. It gets a list of captions and a list of each
            one's references, and returns a number for each caption.
    """
    path = find_config(str(config), "captioning")
    train(load_config(CaptionConfig, path, as_flags(settings or {})), Path(out), reward)


def train(config: CaptionConfig, out: Path, reward: RewardFunction | None = None) -> None:
    needs_captions = bool(config.xe.epochs or config.scst.epochs)
    if not config.data or (
        needs_captions and not any(s.captions or s.synthetic for s in config.data)
    ):
        raise InputError(
            "no captions: give --captions with --photos or --store, or list `data` in the config"
        )
    if reward and not config.scst.epochs:
        raise InputError("a reward function needs a self-critical stage; set scst.epochs")
    if config.pretrain.epochs and "pretrain" not in config.stages:
        log.warning("skipping pretraining: the %s encoder has no Region BERT", config.model.encoder)
    config = replace(config, data=[resolved(source) for source in config.data])
    config.regions = _regions(config)
    with Run.begin(out, config) as run:
        source = None
        if config.init and not run.has_trained:
            source = TrainedModel.load(None if config.init == "starter" else config.init)
        training, validation = _prepare(run, config, needs_captions)
        if config.scst.epochs:
            run.record("reward", {"function": reward and getattr(reward, "__name__", "unnamed")})

        torch.manual_seed(config.seed)
        model = TrainedModel(run, config)
        sample = graphs_of(training[:: len(training) // STATISTICS_IMAGES + 1])
        model.network.encoder.standardize.fit(collate_scenes(sample, config.model.cells).x)
        if source:
            warm_start(model, source)
        del sample, source
        log.info(
            "%d training and %d validation %s, %d words, %.1fM parameters",
            len(training),
            len(validation),
            "synthetic scenes" if model.synthetic else "images",
            len(model.vocabulary.words),
            sum(p.numel() for p in model.network.parameters()) / 1e6,
        )
        fit(build_stages(model, training, validation, reward), run, config.seed, config.runtime)


def _regions(config: CaptionConfig) -> RegionConfig:
    """Where no ``regions`` setting is changed, take those that the first store was made with."""
    store = not config.data[0].synthetic and config.data[0].store
    if config.regions != RegionConfig() or not store or not list_shards(Path(store)):
        return config.regions
    with expecting(Path(store), "a store made from photos"):
        stored = RegionConfig(**RegionStore(store, edges=None).recipe)
    if stored != config.regions:
        log.warning("using the `regions` settings that %s was made with: %s", store, stored)
    return stored


def _prepare(
    run: Run, config: CaptionConfig, needs_captions: bool
) -> tuple[list[Example], list[Example]]:
    """Return the training and validation images, and record all that follows from them."""
    origin, examples = _examples(run, config, [*config.splits.train, *config.splits.val])
    training = [e for e in examples if e.image.split in config.splits.train]
    validation = [e for e in examples if e.image.split not in config.splits.train]
    if not any(e.image.captions or not needs_captions for e in training):
        raise InputError("the data has no training images")
    texts = (words for example in training for words in example.words())
    vocabulary = Vocabulary.build(texts, config.text.min_count)
    if needs_captions and not vocabulary.words:
        raise InputError(f"no word is used {config.text.min_count} times; lower --text.min_count")

    graph = training[0].graph()
    channels, predicates = graph["box"].x.size(1), graph.names.predicates
    run.record("recipe", {"source": origin, "channels": channels, "predicates": predicates})
    parts = {"train": training, "val": validation}
    run.record("data", {name: [e.fingerprint() for e in part] for name, part in parts.items()})
    given = any(example.image.tokens for example in training)
    run.record(
        "vocabulary", {"tokenizer": "given" if given else tokenizer.NAME, "words": vocabulary.words}
    )
    return training, validation


def _examples(run: Run, config: CaptionConfig, splits: Sequence[str]) -> tuple[str, list[Example]]:
    """Store and label the images of ``splits``, and say where their regions come from."""
    sources = with_stores(config.data, run.path)
    if all(source.synthetic for source in sources):
        found = main_first(lambda: [e for s in sources for e in synthetic_examples(s, splits)])
        return synthetic.NAME, found
    if any(source.synthetic for source in sources):
        raise InputError("synthetic scenes and photos cannot be mixed in one run")
    if not run.has_trained:  # after that, the run's own copy is the one that counts
        on_main(
            lambda: RelationModel.load(config.graph.labeller).run.copy_model(run.path / "labeller")
        )
    labeller = MotifsLabeller(RelationModel.load(run.path / "labeller"))
    return "photos", main_first(
        lambda: [e for s in sources for e in real_examples(s, splits, config.regions, labeller)]
    )
