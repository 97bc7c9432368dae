"""Training a captioner."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from captioning.config import CaptionConfig
from captioning.data import synthetic, tokenizer
from captioning.data.batch import CaptionBatch, collate_captions, collate_scenes
from captioning.data.sets import Example, real_examples, resolved, synthetic_examples, with_stores
from captioning.data.vocabulary import Vocabulary
from captioning.evaluate import caption_examples
from captioning.metrics.scores import score_captions
from captioning.objectives.cross_entropy import CrossEntropy
from captioning.trained import TrainedModel
from relgraph.errors import InputError
from relgraph.io.files import expecting
from relgraph.io.store import RegionStore, list_shards
from relgraph.regions.config import RegionConfig
from relgraph.relations.labeller import MotifsLabeller
from relgraph.relations.model import RelationModel
from relgraph.training.loop import Stage, fit
from relgraph.training.run import Run

log = logging.getLogger(__name__)

STATISTICS_IMAGES = 1000  # features are standardised on about this many training images


def train(config: CaptionConfig, out: Path) -> None:
    if not config.data:
        raise InputError(
            "no data: give --captions with --photos or --store, or list `data` in the config"
        )
    config = replace(config, data=[resolved(source) for source in config.data])
    config.regions = _regions(config)
    run = Run.begin(out, config)
    examples = _prepare(run, config)
    training, validation = (
        [e for e in examples if e.image.split == split] for split in ("train", "val")
    )
    if not training:
        raise InputError("the data has no training images")
    words = [[tokenizer.tokenize(text) for text in e.image.captions] for e in training]
    vocabulary = Vocabulary.build((text for own in words for text in own), config.text.min_count)
    if not vocabulary.words:
        raise InputError(f"no word is used {config.text.min_count} times; lower --text.min_count")
    targets = [[vocabulary.encode(text, config.text.max_words) for text in own] for own in words]
    seen = {
        "train": [e.fingerprint() for e in training],
        "val": [e.fingerprint() for e in validation],
    }
    run.record("data", seen)
    run.record("vocabulary", {"tokenizer": tokenizer.NAME, "words": vocabulary.words})

    torch.manual_seed(config.seed)
    model = TrainedModel(run, config)
    sample = [example.graph() for example in training[:: len(training) // STATISTICS_IMAGES + 1]]
    model.network.encoder.standardize.fit(collate_scenes(sample, config.model.cells).x)
    log.info(
        "%d training and %d validation %s, %d words, %.1fM parameters",
        len(training),
        len(validation),
        "synthetic scenes" if model.synthetic else "images",
        len(vocabulary.words),
        sum(p.numel() for p in model.network.parameters()) / 1e6,
    )

    def load_batch(images: Sequence[int]) -> CaptionBatch:
        scenes = collate_scenes([training[i].graph() for i in images], config.model.cells)
        return collate_captions(scenes, [targets[i] for i in images])

    stage = Stage(
        name="xe",
        config=config.xe,
        model=model.network,
        objective=CrossEntropy(model.network, config.xe.label_smoothing),
        images=len(training),
        load_batch=load_batch,
        validate=lambda: score_captions(*caption_examples(model, validation)) if validation else {},
        monitor="CIDEr",
    )
    fit(stage, run, config.seed)


def _regions(config: CaptionConfig) -> RegionConfig:
    """Where no ``regions`` setting is changed, take those that the first store was made with."""
    store = config.data[0].captions and config.data[0].store
    if config.regions != RegionConfig() or not store or not list_shards(Path(store)):
        return config.regions
    with expecting(Path(store), "a store made from photos"):
        stored = RegionConfig(**RegionStore(store, edges=None).recipe)
    if stored != config.regions:
        log.warning("using the `regions` settings that %s was made with: %s", store, stored)
    return stored


def _prepare(run: Run, config: CaptionConfig) -> list[Example]:
    """Store and label the training and validation images, and record how that was done."""
    sources = with_stores(config.data, run.path)
    splits = ("train", "val")
    if all(source.synthetic for source in config.data):
        origin = synthetic.NAME
        sets = [synthetic_examples(source, splits) for source in sources]
    elif any(source.synthetic for source in config.data):
        raise InputError("synthetic scenes and photos cannot be mixed in one run")
    else:
        origin = "photos"
        if not run.has_trained:  # after that, the run's own copy is the one that counts
            RelationModel.load(config.graph.labeller).run.copy_model(run.path / "labeller")
        labeller = MotifsLabeller(RelationModel.load(run.path / "labeller"))
        sets = [real_examples(source, splits, config.regions, labeller) for source in sources]
    examples = [example for found in sets for example in found]
    if examples:
        graph = examples[0].graph()
        run.record(
            "recipe",
            {
                "source": origin,
                "channels": graph["box"].x.size(1),
                "predicates": graph.names.predicates,
            },
        )
    return examples
