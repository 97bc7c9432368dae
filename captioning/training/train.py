"""Training a captioner: what each of its stages trains, on what, and how it is judged."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from captioning.captioner import Captioner
from captioning.config import CaptionConfig
from captioning.data.batch import CaptionBatch
from captioning.data.corpus import Corpus
from captioning.data.readers.columns import Columns
from captioning.data.sets import Example, given_set
from captioning.data.vocabulary import UNK, WORD_PIECES
from captioning.evaluation.chair import chair_scores
from captioning.evaluation.metrics import describe_captions, score_captions
from captioning.evaluation.runs import caption_examples
from captioning.nn.model import CaptionModel
from captioning.steering.augmentation import SteeringCorpus, read_lines
from captioning.training.cross_entropy import (
    CrossEntropy,
    Rebuilding,
    cross_entropy,
    measure_revision,
)
from captioning.training.initialise import (
    grounded_if_possible,
    new_words_optimizer,
    report_change,
    set_first_weights,
)
from captioning.training.prepare import MANY_CUT, log_size, prepare, resolve, training_config
from captioning.training.region_tasks import RegionTasks
from captioning.training.reward import Reward, RewardFunction
from captioning.training.self_critical import SelfCritical
from captioning.training.sentences import SentenceCorpus
from relgraph.digests import shuffled
from relgraph.errors import InputError
from relgraph.files import as_path
from relgraph.regions.config import FEATURES
from relgraph.runs.folder import Run
from relgraph.training.history import Callback
from relgraph.training.loop import fit
from relgraph.training.stage import Stage, Term
from relgraph.training.trackers import require_trackers
from relgraph.training.validation import images_at_once, measure

log = logging.getLogger(__name__)

FEW_IMAGES, FEW_STEPS = 500, 100
VALIDATION_BATCH = 50  # also the number of images that contrast and matching choose among


def train_captioner(
    config: str | Path,
    out: str | Path,
    *,
    captions: str | Path | None = None,
    photos: str | Path | None = None,
    store: str | Path | None = None,
    entities: str | Path | None = None,
    skip_corrupt: bool = False,
    settings: Mapping[str, object] | None = None,
    reward: RewardFunction | None = None,
    columns: Columns = None,
    boxes: str | Path | None = None,
    callback: Callback | None = None,
) -> None:
    """Do what ``captioning train`` does.

    Args:
        config: A YAML file, a run, or the name of a shipped config.
        out: The folder to train into.
        captions: A caption file, in place of the config's data.
        photos: Their photos; those that are not stored yet are extracted.
        store: Their region store.
        entities: Their phrases and boxes, as in Flickr30k Entities.
        skip_corrupt: Warn of each corrupt row of the caption file, and go on without it.
        settings: Values that replace the config's, such as ``{"scst.epochs": 5}``.
        reward: Takes the place of ``scst.reward``. It gets a list of captions and a list of each
            one's references, and returns a number for each caption.
        columns: Which columns hold the ``image``, ``id``, ``caption`` or ``split``, where their
            names leave a doubt: ``{"caption": "german"}``.
        boxes: The photos' true boxes, for ``scst.reward.invented`` and for CHAIR in validation.
        callback: Gets each step's and epoch's record, as in :func:`relgraph.training.fit`.
    """
    given = given_set(captions, photos, store, entities, skip_corrupt, columns, boxes)
    out = as_path(out)
    train(training_config([CaptionConfig], config, out, settings, given), out, reward, callback)


def train(
    config: CaptionConfig,
    out: Path,
    reward: RewardFunction | None = None,
    callback: Callback | None = None,
) -> None:
    """Train by a loaded config, or resume."""
    require_trackers(config.runtime)
    if config.model.steering and not config.model.encoder_class.steerable:
        log.warning("training without steering: the %s encoder has no GCN", config.model.encoder)
    config, recipe = resolve(config.settled(), out)
    config = grounded_if_possible(config, recipe)
    if reward and not config.scst.epochs:
        raise InputError("a reward function needs a self-critical stage; set scst.epochs")
    if config.pretrain.epochs and "pretrain" not in config.stages:
        log.warning("skipping pretraining: the %s encoder has no Region BERT", config.model.encoder)
    if config.scst.epochs and config.scst.reward_revisions and not config.model.duplex.reads_drafts:
        log.warning("no revision is rewarded: that needs DUPLEX, with model.duplex.context draft")
    if config.graph.labeller and not config.reads_edges:
        log.info("the %s encoder reads no edges, so needs no labeller", config.model.encoder)
    with Run.begin(out, config) as run:
        source = Captioner.from_run(config.init) if config.init and not run.has_trained else None
        training, validation = prepare(run, config, recipe, source)
        if config.model.encoder_class.reads_names and not run.has_trained:
            run.record("names", _names(training, source))
        if config.scst.epochs:
            run.record("reward", {"function": reward and getattr(reward, "__name__", "unnamed")})

        torch.manual_seed(config.seed)
        model = Captioner(run, config)
        tunable = (recipe.backbone, recipe.grid) == (FEATURES["backbone"], FEATURES["grid"])
        _warn_if_few(sum(bool(e.image.captions) for e in training), config, tunable)
        _warn_if_cut(model, training)
        if not run.has_trained:
            set_first_weights(model, source, training, validation)
        del source
        unit = "sub-word tokens" if model.network.decoder.pieces else "words"
        log_size(model, len(training), len(validation), f"{len(model.tokens.words)} {unit}")
        stages = build_stages(model, training, validation, reward)
        fit(stages, run, config.seed, config.runtime, callback)
        if run.has("before"):
            report_change(model, validation)


def _names(training: Sequence[Example], source: Captioner | None) -> dict[str, list[str]]:
    """The stores' classes and attributes, after those of the run that this one starts from."""
    lists = [source.network.names] if source and source.network.names else []
    lists += [store.names for store in dict.fromkeys(e.store for e in training)]
    return {
        kind: list(dict.fromkeys(["", *(name for names in lists for name in getattr(names, kind))]))
        for kind in ("classes", "attributes")
    }


def _warn_if_cut(model: Captioner, training: Sequence[Example]) -> None:
    """Warn if sub-word pieces overrun the length, as in a script that the tokenizer lacks."""
    if not (pieces := model.network.decoder.pieces):
        return
    most, some = model.config.text.max_words, training[:: len(training) // 1000 + 1]
    cut = [len(pieces.tokens(w[:most])) > WORD_PIECES * most for e in some for w in e.words()]
    if sum(cut) > MANY_CUT * len(cut):
        log.warning(
            "%.0f%% of the captions take over %d of the language model's tokens, and are cut; "
            "raise --text.max_words and --search.max_words, or choose a model for their language",
            *(100 * sum(cut) / len(cut), WORD_PIECES * most),
        )


def _warn_if_few(images: int, config: CaptionConfig, tunable: bool) -> None:
    steps = config.xe.epochs * math.ceil(images / config.xe.batch_size)
    if images < FEW_IMAGES and 0 < steps < FEW_STEPS and not config.init:
        advice = "use --config few, which tunes the starter" if tunable else "raise --xe.epochs"
        log.warning("%d images give only %d steps, too few; %s", images, steps, advice)


def build_stages(
    model: Captioner,
    training: Sequence[Example],
    validation: Sequence[Example],
    reward: RewardFunction | None,
) -> list[Stage]:
    """Give each stage of the config its objective, its batches and its validation."""
    config, network = model.config, model.network
    lines = read_lines(config.steering.text)

    def corpus(examples: Sequence[Example]) -> Corpus:
        common = examples, model.tokens, config.text.max_words, config.model.cells
        if config.model.steering:
            return SteeringCorpus(*common, model.channels, config.steering, lines)
        return Corpus(*common, names=network.names)

    by_name = {example.fingerprint(): example for example in validation}
    mixed = [by_name[name] for name in shuffled(by_name)]  # neighbours in a file can look alike
    captioned, scored = (corpus([e for e in s if e.image.captions]) for s in (training, mixed))

    stages = []

    def add(name: str, objective: nn.Module, count: int, load: Callable, **more: Any) -> None:
        more["frozen"] = _unused(network, config, name)
        stages.append(Stage(name, config.stages[name], network, objective, count, load, **more))

    def add_captioning(name: str, objective: nn.Module, monitor: str, **more: Any) -> None:
        load: Callable = captioned.batch
        if isinstance(captioned, SteeringCorpus):  # a reward knows only the true references
            load = partial(captioned.training_batch, rename=name == "xe")
        validate = partial(_validate_captions, model, scored, images_at_once(config.stages[name]))
        more["samples"] = partial(_sample_captions, model, scored.examples)
        add(name, objective, len(captioned), load, validate=validate, monitor=monitor, **more)

    if "pretrain" in config.stages:
        tasks, images = RegionTasks(network, config.pretrain.weights), corpus(training)
        validate = partial(measure, tasks, corpus(mixed).scenes, len(mixed), VALIDATION_BATCH)
        add("pretrain", tasks, len(images), images.scenes, validate=validate)
    if "sentences" in config.stages:
        words = model.vocabulary, model.tokens, config.text.max_words
        texts = SentenceCorpus(_captions(training) + read_lines(config.sentences.text), *words)
        validate = partial(_validate_sentences, network, SentenceCorpus(_captions(mixed), *words))
        rebuilding = Rebuilding(network, config.sentences.label_smoothing)
        add("sentences", rebuilding, len(texts), texts.batch, validate=validate)
    if "xe" in config.stages:
        xe, optimizer = CrossEntropy(network, config.xe, config.search), None
        if config.xe.new_words_lr and model.run.has("before"):
            first = model.run.read("before")["words"]
            optimizer = partial(
                new_words_optimizer, decoder=network.decoder, config=config.xe, first=first
            )
        add_captioning("xe", xe, config.xe.monitor, on_epoch=xe.on_epoch, optimizer=optimizer)
    if "scst" in config.stages:
        scorer, compiled = Reward(captioned, config.scst.reward, reward), config.search.compile
        scst = SelfCritical(network, config.scst, config.text.max_words, scorer, compiled)
        add_captioning("scst", scst, "CIDEr")
    return stages


def _unused(network: CaptionModel, config: CaptionConfig, stage: str) -> list[nn.Module]:
    """The parts that get no gradient in this stage."""
    weights = getattr(config.stages[stage], "weights", None)
    tasks = weights.region_tasks if weights else ()
    unused = [head for task, head in network.heads.items() if task not in tasks]
    losses = getattr(config.stages[stage], "extra_losses", ())
    unused += [loss for name, loss in network.losses.items() if name not in losses]
    unused += network.encoder.idle(stage)
    if stage == "pretrain":
        unused.append(network.decoder)
    if stage == "sentences" and network.decoder.grounding:
        unused.append(network.decoder.grounding)
    if network.refiner and not getattr(weights, "aux", 0):
        unused.append(network.refiner)
    return unused


def _captions(examples: Sequence[Example]) -> list[str]:
    return [caption for example in examples for caption in example.image.captions]


def _validate_sentences(network: CaptionModel, texts: SentenceCorpus) -> dict[str, float]:
    if not len(texts):
        return {}
    return {"loss": measure(Rebuilding(network), texts.batch, len(texts), VALIDATION_BATCH)["xe"]}


def _validate_captions(model: Captioner, images: Corpus, batch_size: int) -> dict[str, float]:
    if not len(images):
        return {}
    captions, references = caption_examples(model, images.examples)
    scores = score_captions(captions, references) | describe_captions(captions)
    scores |= chair_scores(images.examples, captions)
    loss = partial(_known_word_loss, model.network)
    scores |= measure(loss, images.batch, len(images), batch_size)
    if model.network.refiner:
        revise = partial(measure_revision, model.network, search=model.config.search)
        scores |= measure(revise, images.batch, len(images), VALIDATION_BATCH)
    return scores


def _sample_captions(
    model: Captioner, validation: Sequence[Example], count: int
) -> list[dict[str, str]]:
    """Caption the first validation images, each beside one of its references."""
    examples = validation[:count]
    return [
        {"image": e.image.file_name or e.image.image_id, "caption": text, "reference": truth[0]}
        for e, text, truth in zip(examples, *caption_examples(model, examples), strict=True)
    ]


def _known_word_loss(network: CaptionModel, batch: CaptionBatch) -> dict[str, Term]:
    """The loss without the words that training lacks, whose own rises as the rest is learnt."""
    targets = batch.captions.targets
    losses = cross_entropy(network(batch).logits, targets)[targets != UNK]
    return {"loss": Term(losses.sum(), len(losses))}
