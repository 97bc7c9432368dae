"""Training a captioner."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from captioning.config import CaptionConfig
from captioning.config.model import has_gcn, reads_names
from captioning.data.sets import Example
from captioning.objectives.reward import RewardFunction
from captioning.runs.trained import TrainedModel
from captioning.training.initialise import (
    ground_words,
    grounded_if_possible,
    start_at_word_frequencies,
    warm_start,
)
from captioning.training.prepare import prepare, resolve, sample_features
from captioning.training.stages import build_stages
from relgraph.errors import InputError
from relgraph.regions.config import RegionConfig
from relgraph.settings import as_flags, find_config, load_config
from relgraph.training.loop import fit
from relgraph.training.run import Run

log = logging.getLogger(__name__)

FEW_IMAGES, FEW_STEPS = 500, 100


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
    if config.model.steering and not has_gcn(config.model):  # as in a config based on the starter's
        log.warning("training without steering: the %s encoder has no GCN", config.model.encoder)
    config, recipe = resolve(config.settled(), out, needs_captions)
    config = grounded_if_possible(config, recipe)
    if reward and not config.scst.epochs:
        raise InputError("a reward function needs a self-critical stage; set scst.epochs")
    if config.pretrain.epochs and "pretrain" not in config.stages:
        log.warning("skipping pretraining: the %s encoder has no Region BERT", config.model.encoder)
    if config.graph.labeller and not config.reads_edges:
        log.info("the %s encoder reads no edges, so needs no labeller", config.model.encoder)
    with Run.begin(out, config) as run:
        source = None
        if config.init and not run.has_trained:
            source = TrainedModel.load(None if config.init == "starter" else config.init)
        training, validation = prepare(run, config, recipe, needs_captions)
        if reads_names(config.model) and not run.has_trained:
            run.record("names", _names(training, source))
        if config.scst.epochs:
            run.record("reward", {"function": reward and getattr(reward, "__name__", "unnamed")})

        torch.manual_seed(config.seed)
        model = TrainedModel(run, config)
        tunable = (recipe.backbone, recipe.grid) == (RegionConfig.backbone, RegionConfig.grid)
        _warn_if_few(len(training), config, tunable)
        model.network.encoder.standardize.fit(sample_features(training, config.model.cells))
        start_at_word_frequencies(model, training)
        if source:
            warm_start(model, source)
        del source
        if not run.has_trained:
            ground_words(model)
        log.info(
            "%d training and %d validation %s, %d words, %.1fM parameters",
            len(training),
            len(validation),
            model.noun,
            len(model.vocabulary.words),
            sum(p.numel() for p in model.network.parameters()) / 1e6,
        )
        fit(build_stages(model, training, validation, reward), run, config.seed, config.runtime)


def _names(training: Sequence[Example], source: TrainedModel | None) -> dict[str, list[str]]:
    """The stores' classes and attributes, after those of the run that this one starts from."""
    lists = [source.network.names] if source and source.network.names else []
    lists += [
        names for store in dict.fromkeys(e.store for e in training) for names in store._name_lists()
    ]
    return {
        kind: list(dict.fromkeys(["", *(name for own in lists for name in getattr(own, kind))]))
        for kind in ("classes", "attributes")
    }


def _warn_if_few(images: int, config: CaptionConfig, tunable: bool) -> None:
    steps = config.xe.epochs * math.ceil(images / config.xe.batch_size)
    if images < FEW_IMAGES and 0 < steps < FEW_STEPS and not config.init:
        advice = "use --config few, which tunes the starter" if tunable else "raise --xe.epochs"
        log.warning("%d images give only %d steps, too few; %s", images, steps, advice)
