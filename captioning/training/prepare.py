"""From a config to the images that a run learns from, whatever its task."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from captioning.config import CaptionConfig, CaptionSet, TaskConfig, locate
from captioning.data import tokenizer
from captioning.data.batch import collate_scenes
from captioning.data.held_out import image_digests, shareable_digests, without_held_out
from captioning.data.sets import (
    Example,
    captioned_in,
    graphs_of,
    has_captions,
    load_examples,
    resolved,
    with_options,
    with_paths,
    with_stores,
)
from captioning.data.vocabulary import SLOTS, Vocabulary
from captioning.inputs import RunInputs, needs_relation_model, recorded_vocabulary, run_labeller
from captioning.steering.augmentation import read_lines, steering_vocabulary
from captioning.steering.metrics import unseen_names
from captioning.training.export import inherited_terms
from relgraph.digests import short_digest
from relgraph.distributed import on_main
from relgraph.errors import InputError
from relgraph.files import expecting, real_path
from relgraph.io.store import row_checksums, store_terms, stored_recipe
from relgraph.recipe import SYNTHETIC, Recipe
from relgraph.regions.config import RegionConfig
from relgraph.regions.pretrained import pinned
from relgraph.relations.model import RelationModel
from relgraph.runs.folder import Run, record_seen
from relgraph.runs.settings import find_config, load_config, load_task_config, override
from relgraph.runs.terms import joined_terms

log = logging.getLogger(__name__)

STATISTICS_IMAGES = 1000  # features are standardised on about this many training images
MANY_CUT = 0.1  # of captions
MANY_UNKNOWN = 0.1  # of all words used
MOSTLY_NEW = 0.5  # of all words used: then the captions are in another language

Config = TypeVar("Config", bound=TaskConfig)


def training_config(
    tasks: Sequence[type],
    config: str | Path,
    out: Path,
    overrides: Mapping[str, object] | None,
    given: CaptionSet,
) -> Any:
    """Load ``--config``, with its ``overrides`` and the data that the user has ``given``."""
    settings = load_task_config(tasks, find_config(str(config), "captioning"), overrides)
    if config == "few" and isinstance(settings, CaptionConfig):
        settings = override(_few_for(settings, out), overrides)
    if given.captions or given.photos or given.store:
        paths = CaptionSet(given.captions, given.photos, given.store)
        settings.data = [with_paths(settings.data, paths)]
    for key in ("entities", "boxes"):
        if getattr(given, key) and len(settings.data) > 1:
            raise InputError(f"the config has several data sets; give `{key}` to one of them there")
    settings.data = with_options(settings.data, given)
    return settings


def _few_for(few: CaptionConfig, out: Path) -> CaptionConfig:
    """Give ``few`` the sizes and inputs of whichever model it tunes."""
    if not (like := _begun_with(out, few)):
        run = Run(locate(few.init), "captioning")
        like = load_config(CaptionConfig, run.config)
        if (run.path / "labeller").is_dir():
            like.graph.labeller = str((run.path / "labeller").resolve())
    same = {key: getattr(like, key) for key in ("model", "regions", "graph", "search")}
    return replace(few, **same, text=replace(few.text, max_words=like.text.max_words))


def _begun_with(out: Path, config: Config) -> Config | None:
    """The config that ``out`` has recorded, if training has begun there."""
    run = Run.begun(out, config.task)
    return load_config(type(config), run.config) if run else None


def resolve(config: Config, out: Path) -> tuple[Config, Recipe]:
    """Return the config as the run ``out`` records it, and the recipe of its regions."""
    if not config.data or (config.reads_captions and not any(map(has_captions, config.data))):
        raise InputError(
            "no captions: give --captions with --photos or --store, or list `data` in the config"
        )
    config = replace(config, data=[resolved(source) for source in config.data])
    begun = _begun_with(out, config)
    if isinstance(config, CaptionConfig):
        config.steering = replace(config.steering, text=_text_files(config.steering.text))
        config.sentences = replace(config.sentences, text=_text_files(config.sentences.text))
        if settings := config.model.decoders.get("lm"):
            settings["pretrained"] = _language_model(str(settings["pretrained"]), begun)
    synthetic = [bool(source.synthetic) for source in config.data]
    if any(synthetic) and not all(synthetic):
        raise InputError("synthetic scenes and photos cannot be mixed in one run")
    if all(synthetic) and len({source.scenes for source in config.data}) > 1:
        raise InputError("two kinds of synthetic scenes cannot be mixed in one run")
    opened = begun.regions.recipe() if begun else Recipe()
    recipe = _recipe(with_stores(config.data, out)[0], config.regions, opened)
    if begun and (recipe.settings == opened.settings or recipe.imported):
        config.regions = begun.regions
    elif recipe.imported:
        config.regions = RegionConfig()
    else:
        config.regions = RegionConfig.from_recipe(recipe)
    return config, Recipe.of(source=SYNTHETIC) if all(synthetic) else recipe


def _text_files(paths: Sequence[str]) -> list[str]:
    absolute = [str(real_path(path)) for path in paths]
    read_lines(absolute)  # refuse a bad file now, not after the photos are extracted
    return absolute


def _language_model(name: str, begun: Any) -> str:
    """Pin a language model to a commit. A run goes on with the one that it began with."""
    old = str(begun.model.decoders.get("lm", {}).get("pretrained")) if begun else ""
    return old if old.startswith(f"{name}@") else pinned(name)


def _recipe(source: CaptionSet, settings: RegionConfig, opened: Recipe) -> Recipe:
    """The regions' recipe. What is unset comes from the store, or else from the resumed run.

    A starter's settings give way to a store's too: a config that is based on a run has them all.
    """
    store = Path(str(source.store))
    if source.synthetic or not (stored := stored_recipe(store)):
        return settings.recipe(opened)
    unset = not settings.given()
    chosen = settings.recipe()
    recorded = settings.given().keys() >= {"detector", "backbone", "grid"}
    starters = [RegionConfig("detr").recipe(), RegionConfig("open").recipe()] if recorded else []
    gives_way = not settings.preset and chosen in starters
    if stored.imported:
        if not (unset or gives_way):
            raise InputError(f"{source.store}: holds imported features, so `regions` cannot be set")
        return stored
    with expecting(store, "a store made from photos"):
        regions = RegionConfig.from_recipe(stored)
    if not gives_way:
        settings.recipe(stored).check_same(store, stored)
    if regions.recipe() != chosen:
        message = "using the `regions` settings that %s was made with: %s"
        log.log(logging.INFO if unset else logging.WARNING, message, source.store, regions)
    return regions.recipe()


def prepare(
    run: Run, config: TaskConfig, recipe: Recipe, source: RunInputs | None = None
) -> tuple[list[Example], list[Example]]:
    """Return the training and validation images, and record all that follows from them.

    The run takes over the words and the terms of the ``source`` that it starts from, and counts
    that model's training images as its own.
    """
    examples = _examples(run, config, recipe)
    parts = _parts(examples, config)
    training = parts["train"]
    given = any(e.image.tokens and e.image.split in config.splits.train for e in examples)
    if not any(e.image.captions or not config.reads_captions for e in training):
        raise InputError("the data has no training images")
    inherited = source.vocabulary if source and source.config.reads_captions else None
    if run.has_trained and getattr(config, "init", None):  # its source may be gone by now
        inherited = recorded_vocabulary(run)
    vocabulary = _vocabulary(training, config, inherited)
    if isinstance(config, CaptionConfig) and config.model.steering:
        vocabulary = steering_vocabulary(vocabulary, config.steering)
        if not run.has_trained:  # the list also depends on the release's inflection
            run.record("steering", {"unseen": unseen_names(training)})

    graph = training[0].graph()
    channels, predicates = graph["box"].x.size(1), graph.names.predicates
    if other := next((e.store for e in examples if e.store.predicates != predicates), None):
        raise InputError(
            f"{other.path}: its edges have other predicates than those of "
            f"{training[0].store.path}; label both with the same files"
        )
    about = {"source": recipe.source, "channels": channels, "predicates": predicates}
    run.record("recipe", about | {"regions": recipe.settings} if recipe.imported else about)
    run.record("data", _fingerprints(parts))
    checksums = cache(row_checksums)
    contents = {
        name: [int(checksums(e.store)[e.row]) for e in part] for name, part in parts.items()
    }
    run.record("photos", {name: short_digest(part) for name, part in contents.items()})
    words = {"tokenizer": "given" if given else tokenizer.NAME, "words": vocabulary.words}
    run.record("vocabulary", words | {"foreign": True} if vocabulary.foreign else words)
    if not run.has_trained:
        run.record("revisions", Recipe.of(**training[0].store.recipe).revisions)
        stores = dict.fromkeys(example.store for example in training)
        terms = joined_terms(inherited_terms(source) if source else [], *map(store_terms, stores))
        run.record("terms", {"terms": terms})
    inherited_digests = shareable_digests(source.run, source.config) if source else ()
    record_seen(run, chain(inherited_digests, *image_digests(training)), len(parts["val"]))
    return training, parts["val"]


def _parts(examples: Sequence[Example], config: TaskConfig) -> dict[str, list[Example]]:
    parts: dict[str, list[Example]] = {"train": [], "val": []}
    for example in examples:
        parts["train" if example.image.split in config.splits.train else "val"].append(example)
    return parts | {"train": captioned_in(parts["train"], *config.splits.captioned)}


def _fingerprints(parts: Mapping[str, Sequence[Example]]) -> dict[str, list[str]]:
    return {name: [example.fingerprint() for example in part] for name, part in parts.items()}


def _vocabulary(
    training: Sequence[Example], config: TaskConfig, inherited: Vocabulary | None
) -> Vocabulary:
    """Build the vocabulary, and warn if the ``text`` settings lose much of the captions."""
    text, lengths, uses = config.text, Counter[int](), Counter[str]()
    for example in training:
        for words in example.words():
            lengths[len(words)] += 1
            uses.update(words)
    vocabulary = Vocabulary.build([list(uses.elements())], text.min_count)
    if inherited:
        kept = [word for word in inherited.words if word not in SLOTS]
        new = sum(count for word, count in uses.items() if word not in inherited.numbers)
        foreign = text.other_language
        if foreign is None:
            foreign = inherited.foreign or (inherited.english and new > MOSTLY_NEW * uses.total())
            if foreign and not inherited.foreign:
                log.warning(
                    "most of the captions' words are new, so they are taken for another language, "
                    "and English is held back; if that is wrong, set --text.other_language false"
                )
        vocabulary = Vocabulary(kept, foreign).including(vocabulary.words)
    if not config.reads_captions:
        return vocabulary
    advice = "lower --text.min_count"
    if not vocabulary.words:
        raise InputError(f"no word is used {text.min_count} times; {advice}")
    unknown = 1 - sum(uses[word] for word in vocabulary.words) / uses.total()
    if unknown > MANY_UNKNOWN:
        message = "%.0f%% of the text is in words used under %d times, which are not learnt; %s"
        log.warning(message, 100 * unknown, text.min_count, advice)
    cut = sum(count for length, count in lengths.items() if length > text.max_words)
    if cut > MANY_CUT * lengths.total():
        log.warning(
            "%d of %d captions are cut at %d words, and the longest has %d; "
            "raise --text.max_words%s",
            *(cut, lengths.total(), text.max_words, max(lengths)),
            " and --search.max_words" if config.task == "captioning" else "",
        )
    return vocabulary


def _examples(run: Run, config: TaskConfig, recipe: Recipe) -> list[Example]:
    """Store and label the images that training reads."""
    sources, splits = with_stores(config.data, run.path), [*config.splits.train, *config.splits.val]
    # Once training has begun, the run's own copy is the one that counts.
    if needs_relation_model(config, recipe) and not run.has_trained:
        on_main(
            lambda: RelationModel.load(config.graph.labeller).run.copy_model(run.path / "labeller")
        )
    labeller = run_labeller(run, config, recipe)
    share = config.splits.val_share
    found = [load_examples(source, splits, recipe, labeller, share) for source in sources]
    everything = list(chain(*found))
    if run.has_trained and run.read("data") == _fingerprints(_parts(everything, config)):
        return everything  # nothing was left out when it began, and it goes on as it began
    return without_held_out(sources, found, config.splits)


def sample_features(training: Sequence[Example], cells: bool) -> Tensor:
    """Return the rows that features are standardised on."""
    return collate_scenes(graphs_of(training[:: len(training) // STATISTICS_IMAGES + 1]), cells).x


def log_size(model: RunInputs, training: int, validation: int, words: str) -> None:
    """Say how large the data and the model are."""
    images = f"{training} training and {validation} validation {model.noun}"
    parameters = sum(p.numel() for p in model.network.parameters() if p.requires_grad)
    log.info("%s, %s, %.1fM parameters to train", images, words, parameters / 1e6)
