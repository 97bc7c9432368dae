"""Training a locator on phrases with their boxes."""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from relgraph.devices import CPU, default_device
from relgraph.digests import content_hash, short_digest
from relgraph.distributed import main_first
from relgraph.errors import InputError
from relgraph.files import as_path, real_path
from relgraph.geometry import iou
from relgraph.io.photos import find_photos
from relgraph.locating.batches import Query, texts_to_embed
from relgraph.locating.config import LocatorConfig
from relgraph.locating.examples import (
    Example,
    LocatorObjective,
    load_batch,
    mirrored_text,
    with_absent_name,
    with_targets,
)
from relgraph.locating.locator import Locator
from relgraph.locating.network import LocatorNetwork
from relgraph.locating.phrase_files import PhotoPhrases, read_phrases
from relgraph.locating.scene import MIN_IOU, load_scene, save_scene
from relgraph.runs.folder import Run, photo_digest, record_seen
from relgraph.runs.hub import is_hub_name
from relgraph.runs.settings import find_config, load_config
from relgraph.runs.terms import OBJECT_MODELS, joined_terms, run_terms
from relgraph.runtime import progress
from relgraph.text import text_vectors
from relgraph.training.history import Callback
from relgraph.training.loop import fit
from relgraph.training.stage import Stage
from relgraph.training.trackers import require_trackers

log = logging.getLogger(__name__)

ByPhoto = dict[Path, PhotoPhrases]


def train_locator(
    config: str | Path,
    out: str | Path,
    *,
    settings: Mapping[str, object] | None = None,
    callback: Callback | None = None,
) -> None:
    """Train a locator, or resume it, as ``relgraph train --config locator`` does.

    Args:
        config: A YAML file, a run, or ``"locator"``.
        out: The folder to train into.
        settings: Values that replace the config's: ``{"phrases": "p.json", "photos": "photos/"}``.
        callback: Gets each step's and epoch's record, as in :func:`relgraph.training.fit`.
    """
    chosen = load_config(LocatorConfig, find_config(str(config), "relgraph"), settings)
    if not (chosen.phrases and chosen.photos):
        raise InputError("no data: give --phrases FILE and --photos DIR")
    require_trackers(chosen.runtime)
    # Paths are spelt so that the run can be resumed from any directory.
    chosen.phrases, chosen.photos = str(real_path(chosen.phrases)), str(real_path(chosen.photos))
    chosen.val = chosen.val and str(real_path(chosen.val))
    if chosen.init and chosen.init != "starter" and not is_hub_name(chosen.init):
        chosen.init = str(real_path(chosen.init))
    resumed = Run.begun(as_path(out), chosen.task)
    init = Locator.load(chosen.init, device=CPU) if chosen.init and not resumed else None
    if init and replace(init.config.model, dropout=0) != replace(chosen.model, dropout=0):
        raise InputError(
            f"{init.run.path}: has {init.config.model}; "
            "give the same `model` settings, or --init null"
        )
    photos = find_photos([chosen.photos])
    every = read_phrases(Path(chosen.phrases), photos)
    val = read_phrases(Path(chosen.val), photos) if chosen.val else {}
    hashes = {path: content_hash(path) for path in every | val}
    train, val = _split(chosen, every, val, hashes)
    data = [
        [(hashes[p], t, xyxy.tolist()) for p, (t, xyxy) in part.items()] for part in (train, val)
    ]
    with Run.begin(as_path(out), chosen) as run:
        run.record("data", {"fingerprint": short_digest(data)})
        record_seen(run, (photo_digest(hashes[path]) for path in train), len(val))
        if not run.has_trained:
            inherited = run_terms(init.run.path) if init else []
            run.record("terms", {"terms": joined_terms(inherited, run_terms(OBJECT_MODELS))})
        torch.manual_seed(chosen.seed)
        locator = Locator(run, chosen)
        locator.network.to(default_device())
        examples, held_out = main_first(
            lambda: [_examples(locator, p, hashes) for p in (train, val)]
        )
        if init:
            locator.network.load_state_dict(init.network.state_dict())
        else:
            centre_on(locator.network, examples)
        draw = random.Random(chosen.seed)
        fit_locator(locator, [[with_absent_name(e, draw)] for e in examples], held_out, callback)


def _split(
    config: LocatorConfig, every: ByPhoto, val: ByPhoto, hashes: Mapping[Path, str]
) -> tuple[ByPhoto, ByPhoto]:
    """Return the training and validation photos. A copy of a held-out photo is not trained on."""
    if not val:
        order = sorted(every, key=hashes.__getitem__)
        val = {path: every[path] for path in order[: round(config.val_share * len(order))]}
    held_out = {hashes[path] for path in val}
    if not (train := {p: rows for p, rows in every.items() if hashes[p] not in held_out}):
        raise InputError(f"{config.phrases}: all of its photos are held out for validation")
    count = sum(len(rows.texts) for rows in train.values())
    log.info("%d phrases of %d training photos; %d validation photos", count, len(train), len(val))
    return train, val


def _examples(locator: Locator, phrases: ByPhoto, hashes: Mapping[Path, str]) -> list[Example]:
    """Look at each photo, unless the run has kept what it shows."""
    examples, folder = [], locator.run.path / "stores" / "scenes"
    for path, (texts, xyxy) in progress(phrases.items(), "looking", "photo"):
        if not (file := folder / f"{hashes[path]}.safetensors").exists():
            save_scene(file, locator.scene(*locator.opened(path)))
        examples.append(Example(load_scene(file), texts, xyxy))
    overlaps = [iou(x, e.scene.xyxy).max() for e in examples for x in e.xyxy if x.any()]
    if missed := sum(overlap < MIN_IOU for overlap in overlaps):
        message = "the detector proposes no box for %d of %d phrases, which can never be located"
        log.log(
            logging.WARNING if missed > len(overlaps) / 5 else logging.INFO,
            message,
            missed,
            len(overlaps),
        )
    return examples


def centre_on(network: LocatorNetwork, examples: Sequence[Example]) -> None:
    """Record what these examples' texts, and their boxes, have in common."""
    texts = [part for e in examples for text in e.texts for part in texts_to_embed(text)[:3]]
    network.text_mean.copy_(text_vectors(texts).mean(0))
    looks = [
        torch.cat([F.normalize(e.scene.features.float()), e.scene.embedding], -1).mean(0)
        for e in examples
    ]
    network.looks_mean.copy_(torch.stack(looks).mean(0))


def fit_locator(
    locator: Locator,
    groups: Sequence[Sequence[Example]],
    val: Sequence[Example],
    callback: Callback | None = None,
) -> None:
    """Train the locator in its run. An epoch takes one example from each group."""
    config, network, texts = locator.config, locator.network, set[str]()
    for scene, phrases, *_ in (example for group in groups for example in group):
        texts.update(*(texts_to_embed(t) + texts_to_embed(mirrored_text(t)) for t in phrases))
        texts.update(map(str.lower, [*scene.names, *scene.attributes, *scene.predicates]))
    main_first(lambda: text_vectors(sorted(texts)))  # now, and not in each of the loader's workers
    stage = Stage(
        name="xe",
        config=config.xe,
        model=network,
        objective=LocatorObjective(network),
        images=len(groups),
        load_batch=partial(load_batch, groups, config.model.edges),
        validate=partial(validate, locator, val),
        monitor="loss" if config.init else "accuracy",  # a few photos' accuracies mostly tie
        validate_first=bool(config.init and val),
        val_images=len(val),
        load_val_batch=lambda numbers: with_targets([val[n] for n in numbers], config.model.edges),
    )
    fit([stage], locator.run, config.seed, config.runtime, callback)


def validate(locator: Locator, examples: Sequence[Example]) -> dict[str, float]:
    """Return the share of phrases that :func:`locate` gets right."""
    right = [hit for example in examples for hit in judged(locator, example)]
    return {"accuracy": sum(right) / len(right)} if right else {}


def judged(locator: Locator, example: Example) -> list[bool]:
    """Tell whether each phrase's best box is its own, or is rightly none.

    A found box needs an IoU of 0.5. Among given boxes, only the very box counts.
    """
    scene, texts, true, graph_only = example
    right = []
    for places, xyxy in zip(locator.rank(Query(scene, texts, graph_only)), true, strict=True):
        if not places:
            right.append(not xyxy.any())
            continue
        overlap = iou(xyxy, scene.xyxy)
        needed = overlap[: scene.graph_boxes].max().clamp(min=MIN_IOU) if graph_only else MIN_IOU
        right.append(bool(overlap[places[0][0]] >= needed))
    return right
