"""``captioning eval``: choosing a run's held-out images, and scoring it on them."""

import json
import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from captioning.captioner import Captioner
from captioning.config import CaptionSet, Runs, Split, locate_all
from captioning.data.held_out import unseen
from captioning.data.readers import caption_files, read_catalogue
from captioning.data.readers.columns import Columns
from captioning.data.sets import (
    PATH_KEYS,
    Example,
    add_true_objects,
    given_set,
    graphs_of,
    has_captions,
    load_examples,
    resolved,
    with_options,
    with_paths,
    with_stores,
)
from captioning.data.synthetic import shuffle_edge_labels, verb_accuracy
from captioning.evaluation.chair import chair_scores
from captioning.evaluation.metrics import cider_d, describe_captions
from captioning.evaluation.report import Report, report_captions
from captioning.inputs import RunInputs
from captioning.retrieval.retriever import DIRECTIONS, KS, Retriever
from captioning.steering.metrics import grounding_scores, steering_scores
from captioning.steering.writer import SEARCH_BATCH
from relgraph.distributed import map_and_gather, this_process
from relgraph.errors import InputError
from relgraph.files import as_path, expecting, real_path
from relgraph.graph import skip_non_finite
from relgraph.intervals import FEW_IMAGES, share_interval, warn_of_few
from relgraph.io.outputs import require_free, write_output
from relgraph.runs.folder import task_of
from relgraph.runtime import chunks, progress

log = logging.getLogger(__name__)


def evaluate(
    run: Runs = None,
    *,
    split: Split = "test",
    captions: str | Path | None = None,
    photos: str | Path | None = None,
    store: str | Path | None = None,
    entities: str | Path | None = None,
    skip_corrupt: bool = False,
    results: str | Path | None = None,
    steering: bool = False,
    official: bool = False,
    search: Mapping[str, object] | None = None,
    columns: Columns = None,
    overwrite: bool = False,
    boxes: str | Path | None = None,
) -> Report:
    """Score a captioner or a retriever, and return the dict that ``eval --json`` prints.

    Under ``torchrun``, only the first process gets the scores.

    Args:
        run: A run, or several, which make an ensemble; by default, the starter captioner.
        split: The images to score.
        captions: A caption file, in place of the run's own data.
        photos: Their photos; those that are not stored yet are extracted.
        store: Their region store.
        entities: Their phrases and boxes, as in Flickr30k Entities.
        skip_corrupt: Warn of each corrupt row of the caption file, and go on without it.
        results: Also write the captions to this COCO results file.
        steering: Also measure how captions follow the graph.
        official: Run pycocoevalcap, with METEOR and SPICE. It needs Java.
        search: Values that replace the run's ``search`` settings.
        columns: Which columns hold the ``image``, ``id``, ``caption`` or ``split``, where their
            names leave a doubt: ``{"caption": "german"}``.
        overwrite: Let ``results`` replace a file of yours, such as results that you edited.
        boxes: The photos' true boxes, for CHAIR. By default, those that the run's data set names,
            or COCO's ``instances_X.json`` beside a ``captions_X.json``.
    """
    given = given_set(captions, photos, store, entities, skip_corrupt, columns, boxes)
    if split not in ("train", "val", "test"):
        raise InputError(f"split must be train, val or test, not {split!r}")
    paths = locate_all(run)
    if task_of(paths[0]) == "retrieval":
        if paths[1:] or results or official or steering or given.entities or boxes or search:
            raise InputError(
                f"{paths[0]}: holds a retrieval model; ensembles, --results, --official, "
                "--steering, --entities, --boxes and --search settings are for captioners"
            )
        return _recall_report(Retriever.from_run(paths[0]), given, split)
    model = Captioner.load(paths, search=search)
    if steering and not model.config.model.steering:
        raise InputError(
            f"{model.run.path}: was trained without model.steering, so follows no graph"
        )
    if results:
        inputs = [*paths, *_files([given, *captioned_sets(model)])]
        require_free([as_path(results)], inputs, overwrite, "results")
    with _held_out(model, given, split) as examples:
        if given.captions and not any(example.objects for example in examples):
            _add_coco_instances(examples, Path(given.captions), given.photos)
        written, references = caption_examples(model, examples)
        further = describe_captions(written) | _verb_scores(model, examples, written)
        if this_process().rank != 0:
            return Report()
        further |= chair_scores(examples, written) | grounding_scores(examples, written)
        if steering:
            with expecting(model.run.path / "steering.json", "a run's record"):
                unseen_names = model.run.read("steering")["unseen"]
            further |= steering_scores(model.writer(), examples, unseen_names, cider_d)
        if results:
            write_results(as_path(results), examples, written, overwrite)
    title = _title(model, len(examples), split)
    return report_captions(title, written, references, official, further)


def _add_coco_instances(examples: Sequence[Example], captions: Path, photos: str | None) -> None:
    beside = captions.parent / captions.name.replace("captions_", "instances_", 1)
    if beside != captions and beside.is_file():
        log.info("CHAIR goes by the boxes in %s", beside)
        try:
            add_true_objects(examples, beside, photos)
        except InputError as error:  # nobody asked for them
            log.warning("CHAIR is left out: %s", error)


class RecallReport(Report):
    """A retriever's scores, whose table has a row for each direction."""

    def table(self) -> str:
        rows = [self.title, " " * 13 + "".join(f"{f'R@{k}':>7}" for k in KS)]
        for direction in DIRECTIONS:
            cells = (self._cell(f"{direction}_R@{k}") for k in KS)
            rows.append(" ".join([direction.replace("_", " "), *cells]))
        return "\n".join(rows)


def _recall_report(model: Retriever, given: CaptionSet, split: Split) -> Report:
    with _held_out(model, given, split) as examples:
        corpus = model.corpus(examples)
        scores, images = model.recall(corpus), len(corpus)
        captions = sum(len(example.image.captions) for example in examples)
    if this_process().rank != 0:
        return Report()
    if images < FEW_IMAGES:
        ends = share_interval(scores["text_to_image_R@1"], images)
        warn_of_few(images, "R@1 from text", *ends, "Recall is also higher among few images")
    report = RecallReport(scores)
    report.title = f"{_title(model, images, split)}, {captions} captions"
    return report


def _title(model: RunInputs, count: int, split: Split) -> str:
    return f"{count} {split} {'scenes (synthetic)' if model.recipe.synthetic else 'images'}"


def caption_examples(
    model: Captioner, examples: Sequence[Example]
) -> tuple[list[str], list[list[str]]]:
    """Return each image's caption, and its references."""
    writer = model.writer()

    def work(batch: list[Example]) -> list[str]:
        writer.write(plans := list(map(writer.plan, graphs_of(batch))))
        return [writer.candidates(plan)[0].caption for plan in plans]

    batches = list(chunks(examples, SEARCH_BATCH))
    found = map_and_gather(work, batches, lambda share: progress(share, "captioning", "batch"))
    return list(chain.from_iterable(found)), [example.image.captions for example in examples]


def _verb_scores(
    model: Captioner, examples: Sequence[Example], captions: Sequence[str]
) -> dict[str, float]:
    """The share of synthetic scenes whose verb is right, also with the edge labels shuffled."""
    if not model.recipe.synthetic:
        return {}
    references = [example.image.captions for example in examples]
    graphs = graphs_of(examples)
    shuffle_edge_labels(graphs)
    blind = [result.caption for result in model.stream(graphs)]
    return {
        "synthetic_verbs": verb_accuracy(captions, references),
        "synthetic_verbs_shuffled": verb_accuracy(blind, references),
    }


def write_results(
    path: Path, examples: Sequence[Example], captions: Sequence[str], overwrite: bool = False
) -> None:
    """Write a COCO results file, in ASCII, which pycocotools reads in any locale."""
    ids = (example.image.typed_id for example in examples)
    rows = [{"image_id": i, "caption": text} for i, text in zip(ids, captions, strict=True)]
    write_output(path, json.dumps(rows, indent=1), "results", overwrite)


@contextmanager
def _held_out(model: RunInputs, given: CaptionSet, split: Split) -> Iterator[list[Example]]:
    """Yield the images to score, from the paths given or else from the run's own data."""
    sources = captioned_sets(model)
    if given.captions or given.photos or given.store:
        sources = [_given_source(sources, given, split)]
    if not sources:
        raise InputError("this model names no data: give --captions with --photos or --store")
    sources = with_options(sources, given)
    if given.entities or given.boxes:
        sources = list(map(resolved, sources))
    with examples_to_score(model, sources, split) as examples:
        if not examples:
            raise InputError(f"{given.captions or model.run.path}: has no {split} images to score")
        yield examples


def captioned_sets(model: RunInputs) -> list[CaptionSet]:
    """Return the captioned data sets that a run was trained with, less any lost further labels."""
    path = model.run.path.resolve()  # an earlier stage uses the stores of the run around it
    home = path.parent.parent if path.parent.name == "stages" else model.run.path
    sets = [source for source in with_stores(model.config.data, home) if has_captions(source)]
    for key in ("entities", "boxes"):
        lost: dict[str, Any] = {key: None}
        sets = [s if Path(getattr(s, key) or "").exists() else replace(s, **lost) for s in sets]
    return sets


def _given_source(trained_on: list[CaptionSet], given: CaptionSet, split: Split) -> CaptionSet:
    """Complete the given paths. A caption file that the run knows keeps its splits."""
    if not given.captions:
        return resolved(with_paths(trained_on, given))
    path = real_path(given.captions)
    if known := [source for source in trained_on if source.captions == str(path)]:
        return resolved(with_paths(known[:1], given))
    return whole_unless_split(given, split)


def whole_unless_split(source: CaptionSet, split: Split) -> CaptionSet:
    """Resolve a data set that is new to the run. Without splits, all of it is ``split``."""
    if source.captions and not source.split:
        images = read_catalogue(real_path(source.captions), source.skip_corrupt, source.columns)
        if not any(image.split for image in images):
            log.info("%s has no splits, so all its images are scored", source.captions)
            source = replace(source, split=split)
    return resolved(source)


@contextmanager
def examples_to_score(
    model: RunInputs, sources: Sequence[CaptionSet], split: Split
) -> Iterator[list[Example]]:
    """Yield the images of ``split`` that neither the model nor its partners were trained on.

    A source without a store has a temporary one meanwhile.
    """
    with tempfile.TemporaryDirectory() as scratch:
        stored = with_stores(sources, Path(scratch))
        examples = [example for source in stored for example in _examples(model, source, split)]
        if split != "train":
            for member in (model, *model.partners):
                examples = unseen(member.run, examples)
        yield list(skip_non_finite(examples, Example.graph))


def _examples(model: RunInputs, source: CaptionSet, split: Split) -> list[Example]:
    if model.recipe.synthetic and source.captions:
        model.recipe.require_photos_fit(model.run.path)
    share = model.config.splits.val_share
    examples = load_examples(source, [split], model.recipe, model.labeller, share)
    if examples:
        model.require_predicates(examples[0].store)
    return examples


def _files(sources: Sequence[CaptionSet]) -> Iterator[str | Path | None]:
    for source in sources:
        yield from (getattr(source, key) for key in PATH_KEYS)
        if source.captions and Path(source.captions).is_dir():
            yield from caption_files(Path(source.captions))
