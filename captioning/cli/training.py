"""``captioning train`` and ``eval``."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from captioning.cli.retrieval import report_recall
from captioning.cli.scoring import report
from captioning.config import TASKS, CaptionSet, Split
from captioning.data.sets import Example, resolved
from captioning.metrics.scores import describe_captions
from captioning.retrieval.retriever import Retriever
from captioning.retrieval.train import train_retriever
from captioning.runs.evaluate import (
    caption_examples,
    examples_to_score,
    own_sets,
    verb_scores,
    whole_unless_split,
    write_results,
)
from captioning.runs.following import grounding_scores, steering_scores
from captioning.runs.inputs import RunInputs
from captioning.runs.trained import TrainedModel
from captioning.training.train import train
from relgraph.errors import InputError
from relgraph.settings import find_config, load_task_config, override
from relgraph.training.cluster import processes
from relgraph.training.run import task_of


def run_train(
    config: str,
    captions: str | None,
    photos: str | None,
    store: str | None,
    entities: str | None,
    skip_corrupt: bool,
    out: Path,
    flags: list[str],
) -> None:
    settings = load_task_config(TASKS, find_config(config, "captioning"), flags)
    if captions or photos or store:
        settings.data = [_with_paths(settings.data, CaptionSet(captions, photos, store))]
    if entities:
        if len(settings.data) > 1:
            raise InputError(
                "the config has several data sets; give `entities` to one of them there"
            )
        settings.data = [replace(source, entities=entities) for source in settings.data]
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
    entities: str | None,
    skip_corrupt: bool,
    results: Path | None,
    steering: bool,
    official: bool,
    as_json: bool,
    flags: list[str],
) -> None:
    given = CaptionSet(captions, photos, store, skip_corrupt=skip_corrupt, entities=entities)
    if run and task_of(run[0]) == "retrieval":
        if run[1:] or results or official or steering or entities or flags:
            raise InputError(
                f"{run[0]}: holds a retrieval model; ensembles, --results, --official, "
                "--steering, --entities and --search settings are for captioners"
            )
        retriever = Retriever.load(run[0])
        with _held_out([retriever], given, split) as examples:
            report_recall(retriever, examples, split, as_json)
        return
    model = TrainedModel.load_to_caption(run)
    model.config.search = override(model.config.search, flags, "search")
    if steering and not model.config.model.steering:
        raise InputError(
            f"{model.run.path}: was trained without model.steering, so follows no graph"
        )
    with _held_out([model, *model.partners], given, split) as examples:
        found, references = caption_examples(model, examples)
        extra = describe_captions(found) | verb_scores(model, examples, found)
        if not processes().is_main_process:
            return
        extra |= grounding_scores(examples, found)
        extra |= steering_scores(model, examples) if steering else {}
        if results:
            write_results(results, examples, found)
        title = model.scores_title(len(examples), split)
        report(title, found, references, extra, official, as_json)


@contextmanager
def _held_out(
    members: Sequence[RunInputs], given: CaptionSet, split: Split
) -> Iterator[list[Example]]:
    """The images to score, from the paths given or else from the first run's own data."""
    model = members[0]
    sources = own_sets(model)
    if given.captions or given.photos or given.store:
        sources = [_to_score(sources, given, split)]
    if not sources:
        raise InputError("this model names no data: give --captions with --photos or --store")
    with tempfile.TemporaryDirectory() as scratch:
        sources = _skipping(sources, given.skip_corrupt)
        if given.entities:
            sources = [resolved(replace(source, entities=given.entities)) for source in sources]
        examples = examples_to_score(members, sources, split, Path(scratch))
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
    return whole_unless_split(given, split)
