"""A run: the folder that holds a model and all that is needed to use it elsewhere."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from relgraph.errors import InputError
from relgraph.io.files import atomic, check_version, expecting, read_json, read_text, write_json
from relgraph.settings import as_dict, flatten

VERSION = 1


class Run:
    """An existing run for ``task``. ``docs/formats.md`` lists its files."""

    def __init__(self, path: str | Path, task: str) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.weights = self.path / "weights.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.log = self.path / "log.jsonl"
        marker = self.path / "run.json"
        if not marker.is_file():
            raise InputError(f"{path}: not a run folder (it has no run.json)")
        with expecting(marker, "a run's description"):
            about = read_json(marker)
            check_version(marker, about["version"], VERSION)
            if about["task"] != task:
                raise InputError(f"{path}: holds a {about['task']} model, not a {task} model")

    @classmethod
    def begin(cls, path: Path, config: Any) -> "Run":
        """Create a run, or reopen one that was started with the same config."""
        if not (path / "run.json").exists():
            if path.is_file() or any(path.glob("[!.]*")):
                raise InputError(f"{path}: exists and is not a run; choose a new or empty folder")
            write_json(path / "run.json", {"version": VERSION, "task": config.task})
        run = cls(path, config.task)
        if run.has_trained:
            run._require_config(flatten(as_dict(config)))
        else:
            run.checkpoint.unlink(missing_ok=True)
            run.save_config(config)
        return run

    @property
    def has_trained(self) -> bool:
        return self.weights.exists()

    def _require_config(self, new: Mapping[str, Any]) -> None:
        old = flatten(yaml.safe_load(read_text(self.config)))
        changes = [
            f"{key} was {old[key]}, now {new.get(key)}" for key in old if old[key] != new.get(key)
        ]
        if changes:
            raise InputError(
                f"{self.path}: was trained with other settings ({'; '.join(changes)}); "
                "repeat those to resume, or choose another --out"
            )
        if not self.checkpoint.exists():
            raise InputError(
                f"{self.path}: has weights but nothing to resume; choose another --out"
            )

    def save_config(self, config: Any) -> None:
        with atomic(self.config) as temporary:
            text = yaml.safe_dump(as_dict(config), sort_keys=False, allow_unicode=True)
            temporary.write_text(text, "utf-8")

    def record(self, name: str, content: Mapping[str, Any]) -> None:
        """Save a fact about the data; once training has begun, insist that it still holds."""
        if not self.has_trained:
            write_json(self.path / f"{name}.json", content)
        elif self.read(name) != json.loads(json.dumps(content)):
            raise InputError(
                f"{self.path}: the data has changed since this run began (it no longer gives the "
                f"same {name}.json); choose another --out"
            )

    def read(self, name: str) -> Any:
        return read_json(self.path / f"{name}.json")

    def append_log(self, entry: Mapping[str, Any]) -> None:
        with self.log.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")

    def load_weights(self, model: nn.Module) -> None:
        if not self.weights.exists():
            raise InputError(f"{self.path}: has no weights yet; let it train for an epoch")
        try:
            model.load_state_dict(load_tensors(self.weights))
        except RuntimeError as error:
            raise InputError(f"{self.weights}: does not fit the model in {self.config}") from error

    def copy_model(self, target: Path) -> None:
        """Copy what is needed to use the model, leaving out what only training needs."""
        only_training = shutil.ignore_patterns(
            self.checkpoint.name, self.log.name, "stores", "*.md"
        )
        shutil.copytree(
            self.path,
            target,
            ignore=only_training,
            copy_function=shutil.copyfile,
            dirs_exist_ok=True,
        )


def save_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(
            save({key: value.cpu().contiguous() for key, value in tensors.items()})
        )


def load_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise InputError(f"{path}: is damaged: {error}") from error
