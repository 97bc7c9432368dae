"""``captioning train`` and ``eval``."""

import json
import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from captioning.commands.retrieval import report_recall
from captioning.commands.scoring import report
from captioning.config import TASKS, CaptionSet, Split
from captioning.data.readers import read_catalogue
from captioning.data.sets import Example, real_examples, resolved, synthetic_examples, with_stores
from captioning.evaluate import caption_examples, synthetic_scores
from captioning.inputs import RunInputs
from captioning.metrics.style import describe_captions
from captioning.retrieval.retriever import Retriever
from captioning.retrieval.train import train_retriever
from captioning.train import train
from captioning.trained import TrainedModel
from relgraph.errors import InputError
from relgraph.io.files import atomic
from relgraph.settings import find_config, load_task_config, override
from relgraph.training.cluster import processes
from relgraph.training.run import task_of

log = logging.getLogger(__name__)


def run_train(
    config: str,
    captions: str | None,
    photos: str | None,
    store: str | None,
    skip_corrupt: bool,
    out: Path,
    flags: list[str],
) -> None:
    settings = load_task_config(TASKS, find_config(config, "captioning"), flags)
    if captions or photos or store:
        settings.data = [_with_paths(settings.data, CaptionSet(captions, photos, store))]
    settings.data = _skipping(settings.data, skip_corrupt)
    if settings.task == "retrieval":
        train_retriever(settings, out)
    else:
        train(settings, out)


def run_eval(
    run: list[str],
    split: Split,
    captions: str | None,
    photos: str | None,
    store: str | None,
    skip_corrupt: bool,
    results: Path | None,
    official: bool,
    as_json: bool,
    flags: list[str],
) -> None:
    given = CaptionSet(captions, photos, store, skip_corrupt=skip_corrupt)
    if run and task_of(run[0]) == "retrieval":
        if run[1:] or results or official or flags:
            raise InputError(
                f"{run[0]}: holds a retrieval model; ensembles, --results, --official and "
                "--search settings are for captioners"
            )
        retriever = Retriever.load(run[0])
        with _held_out([retriever], given, split) as examples:
            report_recall(retriever, examples, split, as_json)
        return
    model = TrainedModel.load_to_caption(run)
    model.config.search = override(model.config.search, flags, "search")
    with _held_out([model, *model.partners], given, split) as examples:
        found, references = caption_examples(model, examples)
        extra = describe_captions(found)
        if model.synthetic:
            extra |= synthetic_scores(model, examples, found)
        if not processes().is_main_process:
            return
        if results:
            ids = (example.image.typed_id for example in examples)
            rows = [{"image_id": i, "caption": text} for i, text in zip(ids, found, strict=True)]
            with atomic(results) as temporary:  # in ASCII, which pycocotools reads in any locale
                temporary.write_text(json.dumps(rows, indent=1))
        title = f"{len(examples)} {split} {'scenes (synthetic)' if model.synthetic else 'images'}"
        report(title, found, references, extra, official, as_json)


@contextmanager
def _held_out(
    members: Sequence[RunInputs], given: CaptionSet, split: Split
) -> Iterator[list[Example]]:
    """The images to score, from the paths given or else from the first run's own data."""
    model = members[0]
    sources = [s for s in with_stores(model.config.data, model.home) if s.captions or s.synthetic]
    if given.captions or given.photos or given.store:
        sources = [_to_score(sources, given, split)]
    if not sources:
        raise InputError("this model names no data: give --captions with --photos or --store")
    with tempfile.TemporaryDirectory() as scratch:
        examples = [
            example
            for source in with_stores(_skipping(sources, given.skip_corrupt), Path(scratch))
            for example in _examples(model, source, split)
        ]
        for member in members if split != "train" else ():
            examples = _unseen(member, examples)
        if not examples:
            raise InputError(f"{given.captions or model.run.path}: has no {split} images to score")
        yield examples


def _skipping(data: list[CaptionSet], skip_corrupt: bool) -> list[CaptionSet]:
    return [replace(source, skip_corrupt=True) for source in data] if skip_corrupt else data


def _with_paths(data: list[CaptionSet], given: CaptionSet) -> CaptionSet:
    """Complete the one data set in ``data`` with the paths given, or replace several with them."""
    if len(data) != 1:
        return given
    paths: dict[str, Any] = {"captions": given.captions or data[0].captions}
    same_photos = (
        given.photos
        and data[0].photos
        and Path(given.photos).resolve() == Path(data[0].photos).resolve()
    )
    if given.store or (given.photos and not same_photos):  # a store goes with its own photos
        paths |= {"photos": given.photos, "store": given.store}
    return replace(data[0], **paths)


def _to_score(trained_on: list[CaptionSet], given: CaptionSet, split: Split) -> CaptionSet:
    """A caption file that the run knows keeps its splits; another without any is scored whole."""
    if not given.captions:
        return resolved(_with_paths(trained_on, given))
    path = Path(given.captions).resolve()
    if known := [source for source in trained_on if source.captions == str(path)]:
        return resolved(_with_paths(known[:1], given))
    if any(image.split for image in read_catalogue(path, given.skip_corrupt)):
        return resolved(given)
    log.info("%s has no splits, so all its images are scored", given.captions)
    return resolved(replace(given, split=split))


def _unseen(model: RunInputs, examples: list[Example]) -> list[Example]:
    """A caption file that was moved or added to can put training images in another split."""
    seen = set(model.run.read("data")["train"])
    unseen = [example for example in examples if example.fingerprint() not in seen]
    if len(unseen) < len(examples):
        log.warning(
            "leaving out %d images that the model was trained on", len(examples) - len(unseen)
        )
    return unseen


def _examples(model: RunInputs, source: CaptionSet, split: Split) -> list[Example]:
    if source.synthetic:
        return synthetic_examples(source, [split])
    examples = real_examples(source, [split], model.recipe, model.labeller)
    if examples:
        model.require_predicates(examples[0].store)
    return examples
