"""Exporting a run: the files that using its model needs, no path of this machine, and a card."""

import json
import logging
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from relgraph.errors import InputError
from relgraph.files import copy_file, read_json, read_text, real_path, write_json
from relgraph.io.outputs import require_free
from relgraph.recipe import OWN_BOXES
from relgraph.settings import RUN, flatten
from relgraph.training.card import best_scores, write_card
from relgraph.training.run import MODELS, Run

log = logging.getLogger(__name__)

RECORDS = "labels vocabulary recipe revisions names concepts steering plugins"
MODEL_FILES = (  # what transformers reads in a model's folder
    "config.json *processor_config.json model*.safetensors* "
    "tokenizer*.json *_tokens*.json vocab.* merges.txt"
)


@dataclass
class Export:
    """A folder that is being filled. Get one from :func:`exporting`."""

    folder: Path
    _copies: dict[str, str] = field(default_factory=dict)

    def add_run(self, run: Run, config: Any, terms: Sequence[str], inside: str = "") -> None:
        """Copy the model, with ``config`` in place of its own."""
        target = self.folder / inside
        target.mkdir(exist_ok=True)
        records = (run.path / f"{name}.json" for name in RECORDS.split())
        for file in (run.path / "run.json", run.weights, *filter(Path.exists, records)):
            copy_file(file, target / file.name)
        Run(target, run.task).save_config(config)
        write_json(target / "terms.json", {"terms": terms})

    def place(self, model: str | None, inside: str = "") -> Any:
        """What a config calls a pretrained model. One in a folder comes along."""
        if not (model and Path(model).is_absolute()):
            return model
        if model not in self._copies:
            self._copies[model] = f"{MODELS}/{len(self._copies) + 1}"
            _copy_pretrained(Path(model), self.folder / self._copies[model])
        return f"{RUN}{'../' * bool(inside)}{self._copies[model]}"

    def add_card(self, run: Run, use: str, used: Sequence[Any], terms: Sequence[str]) -> None:
        """``used`` names the pretrained models that it needs, and may have gaps."""
        scores = best_scores(run)
        named = (model for model in dict.fromkeys(used) if model and model != OWN_BOXES)
        models = [self._copies.get(model, model) for model in named]
        write_json(self.folder / "scores.json", scores)
        write_card(self.folder, run.task, use, scores, models, terms)


def _copy_pretrained(source: Path, target: Path) -> None:
    if not source.is_dir():
        raise InputError(f"{source}: no such folder, and the model needs it")
    target.mkdir(parents=True)
    for file in (file for pattern in MODEL_FILES.split() for file in source.glob(pattern)):
        if file.name.endswith("config.json"):  # transformers notes where it loaded a model from
            text = json.dumps(json.loads(read_text(file), object_hook=_without_origin), indent=1)
            (target / file.name).write_text(text, "utf-8")
        else:
            copy_file(file, target / file.name)


def _without_origin(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.endswith("name_or_path")}


@contextmanager
def exporting(run: Run, out: Path, overwrite: bool = False) -> Iterator[Export]:
    """Yield an empty export, which becomes ``out`` only if the block ends well."""
    run.require_weights()
    _require_room(run, out, overwrite)
    folder = out / f".{uuid.uuid4().hex}.tmp"
    made = not out.exists()
    folder.mkdir(parents=True)
    try:
        yield (export := Export(folder))
        _warn_of_paths(folder)
        files = sorted(filter(Path.is_file, folder.rglob("*")), key=lambda f: f.name == "run.json")
        targets = [out / file.relative_to(folder) for file in files]
        replaced = [*_earlier_export(out), *targets]
        require_free(replaced, [run.path, *export._copies], overwrite)
        for path in replaced:
            path.unlink(missing_ok=True)
        for file, target in zip(files, targets, strict=True):
            target.parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
    finally:
        shutil.rmtree(folder)
        if made and not any(out.iterdir()):
            out.rmdir()
    size = sum(file.stat().st_size for file in out.rglob("[!.]*") if file.is_file())
    log.info("wrote %s (%.1f MB); read its README.md before you share it", out, size / 1e6)


def _require_room(run: Run, out: Path, overwrite: bool) -> None:
    if out.is_file():
        raise InputError(f"{out}: is a file, and an export is a folder")
    if real_path(out) == real_path(run.path) or (out / run.log.name).exists():
        raise InputError(f"{out}: is a run, which an export never replaces; choose a new folder")
    if any(out.glob("[!.]*")) and not overwrite:
        raise InputError(f"{out}: is not empty; export to a new folder, or add --overwrite")


def _earlier_export(out: Path) -> list[Path]:
    """Its files that the new one may lack, and would be taken for the new one's."""
    if not all((out / f"{name}.json").is_file() for name in ("run", "scores", "terms")):
        return []
    records = [f"{name}.json" for name in ("run", *RECORDS.split())]
    patterns = [*records, *(f"labeller/{name}" for name in records)]
    patterns += [f"{MODELS}/[0-9]/{pattern}" for pattern in MODEL_FILES.split()]
    return [file for pattern in patterns for file in out.glob(pattern)]


def _warn_of_paths(folder: Path) -> None:
    """Only a plug-in knows what its settings mean, and imported regions must keep their record."""
    for file in (*folder.rglob("config.yaml"), *folder.glob("recipe.json")):
        content = read_json(file) if file.suffix == ".json" else yaml.safe_load(read_text(file))
        for key, value in flatten(content).items():
            if isinstance(value, str) and Path(value).is_absolute():
                log.warning("%s still holds a path: %s is %s", file.name, key, value)
