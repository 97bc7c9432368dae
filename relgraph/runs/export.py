"""Exporting a run of any task: the files that its model needs, no local path, and a card."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from relgraph import __version__
from relgraph.digests import content_hash, short_digest
from relgraph.errors import InputError
from relgraph.files import (
    TEMPORARY,
    Paths,
    as_path,
    as_paths,
    copy_file,
    expecting,
    read_json,
    read_text,
    real_path,
)
from relgraph.intervals import FEW_IMAGES
from relgraph.runs.folder import MODELS, Run, validation_images
from relgraph.runs.hub import MODEL_FILES, model_files
from relgraph.runs.settings import RUN, as_dict, flatten, override
from relgraph.runs.tensors import read_position

log = logging.getLogger(__name__)

RECORDS = (
    *("labels", "vocabulary", "recipe", "revisions", "names", "concepts", "steering"),
    *("plugins", "seen"),
)
PRETRAINED = (
    "regions.detector",
    "regions.backbone",
    "model.backbone",
    "model.decoders.lm.pretrained",
)
SHIPPED = list(Path(__file__).parents[1].glob("starter*/"))  # a run may use one as its labeller
TITLES = {
    "captioning": "A captioner",
    "retrieval": "A retriever",
    "relations": "A relation model",
    "locating": "A locator",
}
SCORES = {
    "CIDEr_before": "CIDEr-D before tuning",
    "CIDEr": "CIDEr-D",
    "Bleu_4": "BLEU-4",
    "ROUGE_L": "ROUGE-L",
    "text_to_image_R@1": "text to image, R@1",
    "image_to_text_R@1": "image to text, R@1",
    "accuracy": "phrases located",
    "recall": "recall",
    "mean_recall": "mean recall",
}


@dataclass
class SharedModel:
    """What a task has to tell :func:`export_model` of a run."""

    run: Run
    config: Any
    """Without its data, and without the settings that suit only this machine."""
    terms: Sequence[str]
    usage: str
    """The command that the card shows."""
    pretrained: Sequence[str | None]
    """The pretrained models that it needs, for the card; ``None`` is left out."""
    labeller: "SharedModel | None" = None
    records: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Records to add, which the run lacks."""
    files: Mapping[str, tuple[str, Callable[[Path, Path], None]]] = field(default_factory=dict)
    """For each setting that names a file: its copy's name, and what copies the part in use."""
    scores: str | None = None
    """The card's section on its scores, in place of the validation scores' table."""


def export_model(
    model: SharedModel, out: str | Path, overwrite: bool, include: Paths | None
) -> None:
    """Write the export. It is put together elsewhere, so a killed one leaves nothing in ``out``."""
    run, out = model.run, as_path(out)
    run.require_weights()
    _require_room(run, out, overwrite)
    with _staging(out) as folder:
        copier = _Copier(run, folder, as_paths(include))
        exported = [copier.copy_run(model, folder)]
        if model.labeller:
            exported.append(copier.copy_run(model.labeller, folder / "labeller"))
        names = dict.fromkeys(filter(None, model.pretrained))
        pretrained = [copier.copies.get(name, name) for name in names]
        exported[0].write("scores", _best_scores(run))
        _write_card(exported[0], model, pretrained)
        copies = [file for path in folder.glob(f"{MODELS}/*") for file in model_files(path)]
        for part in exported:
            part.record_local_files(copies)  # for a run that takes its labeller from here
            _warn_of_paths(part)
        _move_in(folder, out, [run.path, *map(Path, copier.copies)])
    size = sum(file.stat().st_size for file in out.rglob("[!.]*") if file.is_file())
    log.info("wrote %s (%.1f MB); read its README.md before you share it", out, size / 1e6)


class _Copier:
    """Copies the run's own files, those that it has recorded, and those that the user includes.

    A run's config and links can name any file, and the run may be somebody else's. So a run records
    the digests of the local models that it begins with, which only one who has them can know.
    """

    def __init__(self, run: Run, folder: Path, include: Sequence[Path]) -> None:
        self.run, self.folder, home = run, folder, real_path(run.path)
        self.copies: dict[str, str] = {}  # where in `folder` each pretrained model now is
        self.included = [real_path(path) for path in (*include, *SHIPPED)]
        self.allowed = [home, *self.included]
        if home.parent.name == "snapshots":  # in the Hugging Face cache, every file is a link
            self.allowed.append(home.parent.parent / "blobs")
        self.digests: set[str] = set()
        for record in filter(Path.exists, (run.file("local"), run.path / "labeller/local.json")):
            with expecting(record, "a run's record"):
                self.digests.update(read_json(record)["sha256"])

    def copy_run(self, model: SharedModel, target: Path) -> Run:
        """Copy a model and the local files that its config names, which then names the copies."""
        run, copies = model.run, {}
        home = RUN if target == self.folder else f"{RUN}../"
        for key, value in flatten(as_dict(model.config)).items():
            if key in model.files and value:
                copies[key] = home + self._copy_part(Path(value), *model.files[key])
            elif key in PRETRAINED and value and Path(value).is_absolute():
                copies[key] = home + (self.copies.get(value) or self._copy_pretrained(value))
        for file in (run.weights, run.config, run.log, *run.path.glob("*.json")):
            self._require_allowed(file)  # it may be a link
        for file in (run.weights, *map(run.file, filter(run.has, ("run", *RECORDS)))):
            copy_file(file, target / file.name)
        exported = Run(target, run.task)
        exported.save_config(as_dict(override(model.config, copies)))
        for name, content in {**model.records, "terms": {"terms": model.terms}}.items():
            exported.write(name, content)
        return exported

    def _copy_part(self, source: Path, name: str, copy: Callable[[Path, Path], None]) -> str:
        self._require_allowed(source)
        copy(source, self.folder / MODELS / name)
        return f"{MODELS}/{name}"

    def _copy_pretrained(self, source: str) -> str:
        self._require_allowed(Path(source))
        if not Path(source).is_dir():
            raise InputError(f"{source}: no such folder, and the model needs it")
        log.info("copying the pretrained model in %s", source)
        name = self.copies[source] = f"{MODELS}/{len(self.copies) + 1}"
        (target := self.folder / name).mkdir(parents=True)
        for file in model_files(Path(source)):
            if file.name.endswith("config.json"):
                config = json.loads(read_text(file), object_hook=_without_origin)
                (target / file.name).write_text(json.dumps(config, indent=1), "utf-8")
            else:
                copy_file(file, target / file.name)
        return name

    def _require_allowed(self, path: Path) -> None:
        for file in model_files(path):
            named = real_path(file.parent) / file.name  # an included folder may hold links
            if not (
                any(map(real_path(file).is_relative_to, self.allowed))
                or any(map(named.is_relative_to, self.included))
                or (self.digests and content_hash(file) in self.digests)
            ):
                raise InputError(
                    f"{self.run.path}: would copy {real_path(file)}, which is outside the run, and "
                    "is not recorded as a file that it was trained with. If you mean to share it, "
                    f"add --include {real_path(path)}"
                )


def _without_origin(values: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys in which transformers notes where it loaded a model from."""
    return {key: value for key, value in values.items() if not key.endswith("name_or_path")}


def _warn_of_paths(run: Run) -> None:
    """Warn of the local paths that an export still holds.

    Only a plug-in knows what its settings mean, and imported regions must keep their record.
    """
    recipe = run.read("recipe") if run.has("recipe") else {}
    config = yaml.safe_load(read_text(run.config))
    for file, content in ("config.yaml", config), ("recipe.json", recipe):
        for key, value in flatten(content).items():
            if isinstance(value, str) and Path(value).is_absolute():
                log.warning("%s still holds a path: %s is %s", file, key, value)


# The card


def _best_scores(run: Run) -> dict[str, Any]:
    """The validation scores of the run's weights and, if it is known, the number of ``images``."""
    if run.has("scores"):  # it is an export itself
        return run.read("scores")
    if not run.checkpoint.exists():
        return {}
    position = read_position(run.checkpoint)
    epochs = {(entry["stage"], entry["epoch"]): entry["val"] for entry in run.read_log()}
    scores, images = epochs.get((position.stage, position.best_epoch), {}), validation_images(run)
    if not (scores and images):
        return scores
    before = run.read("before")["CIDEr"] if run.has("before") else []
    if len(before) == images:  # else they are not of the same images
        scores["CIDEr_before"] = fmean(before)
    return scores | {"images": images}


def _write_card(run: Run, model: SharedModel, pretrained: Sequence[str]) -> None:
    """Write ``README.md``, with the metadata that the Hugging Face hub reads."""
    about: dict[str, Any] = {"library_name": "relgraph", "tags": [run.task, "scene-graph"]}
    if any("non-commercial" in term for term in model.terms):
        about |= {"license": "other", "license_name": "non-commercial-research"}
    usage = model.usage
    if run.has("plugins"):
        usage += "".join(f" --plugin {f}" for f in dict.fromkeys(run.read("plugins").values()))
        usage += "\n\nThe plug-in's code is not in this folder; ask its author for it."
    needs = [
        f"It needs the pretrained model `{name}`, whose licence applies." for name in pretrained
    ]
    of_data = "The terms of the data that it was trained on apply. They are not recorded here."
    parts = [
        f"---\n{yaml.safe_dump(about, sort_keys=False)}---",
        f"# {TITLES[run.task]}",
        f"Exported by relgraph {__version__}. MODEL is this folder, or its name on the hub:",
        f"    {usage}",
        "## Scores",
        model.scores or _score_table(run.read("scores")),
        "## Terms",
        "\n".join(f"- {term}" for term in (*model.terms, *needs, of_data)),
    ]
    (run.path / "README.md").write_text("\n\n".join(parts) + "\n", "utf-8")


def _score_table(scores: Mapping[str, Any]) -> str:
    rows = [f"| {SCORES[key]} | {100 * scores[key]:.1f} |" for key in SCORES if key in scores]
    if not rows:
        return "None were recorded."
    if images := scores.get("images"):
        noun = "image" if images == 1 else "images"
        title = f"On the {images} validation {noun} that chose its weights."
        title += " That is too few for a reliable score." if images < FEW_IMAGES else ""
    else:
        title = "On the validation images that chose its weights. Their number was not recorded, "
        title += "and may be too few for a reliable score."
    return "\n".join([title, "", "| | score |", "| --- | --: |", *rows])


# Putting it in place


def _require_room(run: Run, out: Path, overwrite: bool) -> None:
    if out.is_file():
        raise InputError(f"{out}: is a file, and an export is a folder")
    if real_path(out) == real_path(run.path) or (out / run.log.name).exists():
        raise InputError(f"{out}: is a run, which an export never replaces; choose a new folder")
    if any(out.glob("[!.]*")) and not overwrite:
        raise InputError(f"{out}: is not empty; export to a new folder, or add --overwrite")


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """A private temporary folder; if the system's is on another disk, one beside ``out``.

    An error in writing to it names the file as it would have been called in ``out``.
    """
    out, place = real_path(given := out), Path(tempfile.gettempdir())
    prefix = f".relgraph-export-{short_digest(str(out))}-"
    disk = next(filter(Path.exists, (out, *out.parents))).stat().st_dev
    if place.stat().st_dev != disk:
        with suppress(OSError):
            out.parent.mkdir(parents=True, exist_ok=True)
            if out.parent.stat().st_dev == disk and os.access(out.parent, os.W_OK):
                place = out.parent
    # What killed exports to the same folder have left behind
    for leftover in (*place.glob(f"{prefix}*/"), *out.glob(f"{TEMPORARY}/")):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=place) as folder:
        try:
            yield Path(folder)
        except OSError as error:
            if error.filename:
                error.filename = str(error.filename).replace(folder, str(given))
            raise


def _move_in(folder: Path, out: Path, sources: Sequence[Path]) -> None:
    """Replace any earlier export. ``run.json`` comes last, so a half-done one is not a run."""
    files = sorted(filter(Path.is_file, folder.rglob("*")), key=lambda f: f.name == "run.json")
    targets = [out / file.relative_to(folder) for file in files]
    replaced = list(filter(os.path.lexists, [*_earlier_export(out), *targets]))
    for path in replaced:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: is a folder or a device, where a file is to be written")
        for parent in filter(Path.exists, real_path(path).parents):
            if any(map(parent.samefile, sources)):
                raise InputError(f"{path}: is in {parent}, which is being read; write elsewhere")
    for path in replaced:
        path.unlink(missing_ok=True)
    for file, target in zip(files, targets, strict=True):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            shutil.move(file, target)
        except BaseException:  # from another disk it is copied, under its own name
            target.unlink(missing_ok=True)
            raise


def _earlier_export(out: Path) -> list[Path]:
    """List an earlier export's files that the new one may lack, and would take for its own."""
    if not all((out / f"{name}.json").is_file() for name in ("run", "scores", "terms")):
        return []
    records = [f"{name}.json" for name in ("run", "local", *RECORDS)]
    patterns = [*records, *(f"labeller/{name}" for name in records)]
    patterns += [f"{MODELS}/[0-9]/{pattern}" for pattern in MODEL_FILES]
    return [file for pattern in patterns for file in out.glob(pattern)]
