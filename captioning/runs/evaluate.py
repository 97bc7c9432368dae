"""Scoring a model on captioned images."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from captioning.config import CaptionSet, Split
from captioning.data.held_out import image_digests
from captioning.data.readers import read_catalogue
from captioning.data.sets import (
    Example,
    extract_together,
    graphs_of,
    image_fingerprint,
    load_examples,
)
from captioning.data.sources import has_captions, resolved, with_stores
from captioning.data.synthetic import shuffle_edge_labels, verb_accuracy
from captioning.runs.inputs import RunInputs
from captioning.runs.trained import TrainedModel
from captioning.runs.writer import SEARCH_BATCH
from relgraph.errors import InputError
from relgraph.files import real_path
from relgraph.graph import with_numbers
from relgraph.runtime import chunks, progress
from relgraph.training.cluster import spread
from relgraph.training.seen import LEFT_OUT, NO_RECORD, seen_digests

log = logging.getLogger(__name__)


def own_sets(model: RunInputs) -> list[CaptionSet]:
    """The captioned data sets that a run was trained with. They can do without a lost Entities."""
    sets = [s for s in with_stores(model.config.data, model.home) if has_captions(s)]
    return [s if Path(s.entities or "").exists() else replace(s, entities=None) for s in sets]


def whole_unless_split(source: CaptionSet, split: Split) -> CaptionSet:
    """Another caption file than the run's own is scored whole if it has no splits."""
    if source.captions and not source.split:
        images = read_catalogue(real_path(source.captions), source.skip_corrupt, source.columns)
        if not any(image.split for image in images):
            log.info("%s has no splits, so all its images are scored", source.captions)
            source = replace(source, split=split)
    return resolved(source)


def examples_to_score(
    members: Sequence[RunInputs], sources: Sequence[CaptionSet], split: Split, scratch: Path
) -> list[Example]:
    """The images of ``split`` that no member has seen. Missing stores go in ``scratch``."""
    examples = [e for s in with_stores(sources, scratch) for e in _examples(members[0], s, split)]
    for member in members if split != "train" else ():
        examples = unseen(member, examples)
    return list(with_numbers(examples, Example.graph))


def unseen(model: RunInputs, examples: list[Example]) -> list[Example]:
    """A photo that was copied, or a file that was added to, can put one in another split."""
    seen = seen_digests(model.run)
    if seen is None and (model.run.path / "data.json").exists():
        seen = set(model.run.read("data")["train"])
    if seen is None:
        log.warning(NO_RECORD, model.run.path)
        return examples
    known = zip(examples, image_digests(examples), strict=True)
    others = [example for example, digests in known if seen.isdisjoint(digests)]
    if len(others) < len(examples):
        log.warning(LEFT_OUT, len(examples) - len(others))
    return others


def shareable_digests(model: RunInputs) -> set[str]:
    """Its training images' digests, for an export or a run that starts from it.

    An older run has only ``data.json``, where an image without captions is a digest of its name
    alone. Such a name could be guessed, so those stay behind.
    """
    if (seen := seen_digests(model.run)) is not None or not (model.run.path / "data.json").exists():
        return seen or set()
    config, digests = model.config, set(model.run.read("data")["train"])
    if all(map(has_captions, config.data)) and config.splits.captioned == [0, 1]:
        return digests
    captioned = set[str]()
    for source in filter(has_captions, config.data):
        with suppress(InputError):  # the file may be gone
            images = read_catalogue(Path(str(source.captions)), source.skip_corrupt, source.columns)
            captioned.update(image_fingerprint(image) for image in images if image.captions)
    return digests & captioned


def _examples(model: RunInputs, source: CaptionSet, split: Split) -> list[Example]:
    if model.recipe.synthetic and source.captions:
        model.recipe.require_photos_fit(model.run.path)
    share = model.config.splits.val_share
    extract_together(source, [split], model.recipe, share)
    examples = load_examples(source, [split], model.recipe, model.labeller, share)
    if examples:
        model.require_predicates(examples[0].store)
    return examples


def caption_examples(
    model: TrainedModel, examples: Sequence[Example]
) -> tuple[list[str], list[list[str]]]:
    """Return each image's caption, and its references."""

    writer = model.writer()

    def work(batch: list[Example]) -> list[str]:
        return [found[0].caption for found in writer.captions(graphs_of(batch))]

    batches = list(chunks(examples, SEARCH_BATCH))
    found = spread(work, batches, lambda own: progress(own, "captioning", "batch"))
    return list(chain.from_iterable(found)), [example.image.captions for example in examples]


def verb_scores(
    model: TrainedModel, examples: Sequence[Example], captions: Sequence[str]
) -> dict[str, float]:
    """The share of synthetic scenes whose verb is right, also with the edge labels shuffled."""
    if not model.recipe.synthetic:
        return {}
    references = [example.image.captions for example in examples]
    graphs = graphs_of(examples)
    shuffle_edge_labels(graphs)
    blind = [found[0].caption for _, found in model.captions(graphs)]
    return {
        "synthetic_verbs": verb_accuracy(captions, references),
        "synthetic_verbs_shuffled": verb_accuracy(blind, references),
    }
