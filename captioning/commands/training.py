"""``captioning train`` and ``eval``."""

import tempfile
from dataclasses import replace
from pathlib import Path

from captioning.commands.scoring import report
from captioning.config import CaptionConfig, CaptionSet
from captioning.data.readers import read_captions
from captioning.data.sets import Example, own_store, real_examples, resolved, synthetic_examples
from captioning.evaluate import caption_examples, synthetic_scores
from captioning.train import train
from captioning.trained import TrainedModel
from relgraph.errors import InputError
from relgraph.settings import find_config, load_config, override


def run_train(
    config: str,
    captions: str | None,
    photos: str | None,
    store: str | None,
    out: Path,
    flags: list[str],
) -> None:
    settings = load_config(CaptionConfig, find_config(config, "captioning"), flags)
    if captions or photos or store:
        settings.data = [_with_paths(settings.data, captions, photos, store)]
    train(settings, out)


def _with_paths(
    data: list[CaptionSet], captions: str | None, photos: str | None, store: str | None
) -> CaptionSet:
    """``--captions`` names a new data set; ``--photos`` or ``--store`` alone completes the config's."""
    if captions and not any(source.synthetic for source in data):
        return CaptionSet(captions, photos, store)
    if len(data) > 1:
        raise InputError(
            f"there are {len(data)} data sets; say with --captions which one these images belong to"
        )
    source = data[0] if data else CaptionSet()
    return replace(source, captions=captions or source.captions, photos=photos, store=store)


def run_eval(
    run: str | None,
    split: str,
    captions: str | None,
    photos: str | None,
    store: str | None,
    official: bool,
    as_json: bool,
    flags: list[str],
) -> None:
    model = TrainedModel.load(run)
    model.config.search = override(model.config.search, flags, "search")
    data = model.config.data
    with tempfile.TemporaryDirectory() as scratch:
        sources = [(source, own_store(source, model.run.path, i)) for i, source in enumerate(data)]
        own = [
            pair
            for pair in sources
            if captions and pair[0].captions == str(Path(captions).resolve())
        ]
        if photos or store or (captions and not own):
            source = resolved(_with_paths(data, captions, photos, store))
            if (
                own
            ):  # keep the run's own split, so that training images are not scored as test images
                source.split = own[0][0].split
            elif captions and not any(image.split for image in read_captions(Path(captions))):
                source.split = split
            own = [(source, Path(source.store or scratch))]
        if not (sources := own or sources):
            raise InputError("this model names no data: give --captions with --photos or --store")
        examples = [
            e for source, folder in sources for e in _examples(model, source, folder, split)
        ]
        if not examples:
            raise InputError(f"{captions or model.run.path}: has no {split} images")
        extra = synthetic_scores(model, examples) if model.synthetic else {}
        title = f"{len(examples)} {split} {'scenes (synthetic)' if model.synthetic else 'images'}"
        report(title, *caption_examples(model, examples), extra, official, as_json)


def _examples(model: TrainedModel, source: CaptionSet, store: Path, split: str) -> list[Example]:
    if source.synthetic:
        return synthetic_examples(source, store, [split])
    return real_examples(source, store, [split], model.config.regions, model.labeller)
