"""A run: the folder that holds a model and all that is needed to use it elsewhere."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from torch import Tensor, nn

from relgraph.digests import content_hash, short_digest
from relgraph.distributed import barrier, on_main
from relgraph.errors import NOT_A_RUN, InputError, if_memory_runs_out
from relgraph.files import (
    TEMPORARY,
    check_version,
    copy_file,
    expecting,
    read_json,
    read_text,
    write_json,
    write_text,
)
from relgraph.plugins import require_plugins
from relgraph.runs import migrate
from relgraph.runs.hub import named_files
from relgraph.runs.settings import RUN, as_dict, flatten, load_config, located_in_run
from relgraph.runs.tensors import load_tensors, read_position, require_sound

VERSION = 3
MODELS = "models"  # an export's copies of pretrained models
NOT_THE_MODEL = (
    *("checkpoint.safetensors", "log.jsonl", "before.json", "scores.json", "*.md", "*.png", ".*"),
    *("steps.jsonl", "trackers.json", "extended.json"),
    *(MODELS, "stores", "stages", "tensorboard", "wandb"),
)
EPOCHS = re.compile(r"stages\.(.+)\.epochs|([^.]+)\.epochs")  # of `fit`'s config, and of a task's
NO_RECORD = "%s: has no record of its training images, so any among these are scored too"
LEFT_OUT = "leaving out %d images that the model was trained on"


def task_of(path: str | Path) -> str:
    """The task of the run in this folder, such as ``"relations"``."""
    marker = Path(path) / "run.json"
    if not marker.is_file():
        raise InputError(f"{path}: {NOT_A_RUN}")
    with expecting(marker, "a run's description"):
        about = read_json(marker)
        check_version(marker, about["version"], VERSION)
        return about["task"]


class Run:
    """An existing run for ``task``. ``docs/formats.md`` lists its files."""

    def __init__(self, path: str | Path, task: str) -> None:
        self.path, self.task = Path(path), task
        self.config = self.path / "config.yaml"
        self.weights = self.path / "weights.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.log = self.path / "log.jsonl"
        self.steps = self.path / "steps.jsonl"
        if (found := task_of(path)) != task:
            raise InputError(f"{path}: holds a {found} model, not a {task} model")
        if self.has_trained and self.has("plugins"):
            with expecting(self.file("plugins"), "a run's record"):
                needed = {part: str(source) for part, source in self.read("plugins").items()}
            require_plugins(self.path, needed)

    @classmethod
    @contextmanager
    def begin(cls, path: Path, config: Any) -> Iterator["Run"]:
        """Create a run, or reopen one with the same config, and keep other writers out of it.

        A stage that is in progress, or still to come, may have more ``epochs`` than before.
        ``config`` is a dataclass with a ``task`` and, if it names any, the ``plugins`` it needs.
        """
        advice = "in a new run, lower --model.width or another size of the model"
        with ExitStack() as held, if_memory_runs_out(advice):
            on_main(lambda: cls._claim(path, config, held))
            with barrier():
                run = cls(path, config.task)
            yield run

    @classmethod
    def _claim(cls, path: Path, config: Any, held: ExitStack) -> None:
        marker = path / "run.json"
        if not marker.exists():
            if path.is_file() or any(path.glob("[!.]*")):
                raise InputError(f"{path}: exists and is not a run; choose a new or empty folder")
            write_json(marker, {"version": VERSION, "task": config.task})
        run = cls(path, config.task)
        try:
            held.enter_context(FileLock(path / ".lock", timeout=0))
        except Timeout:
            raise InputError(f"{path}: another process is training this run") from None
        for folder in (path, path / "labeller", *path.glob("stages/**/")):
            for leftover in folder.glob(TEMPORARY):  # of a write that was killed
                leftover.unlink()
        if run.has_trained:
            run._require_config(config)
        else:
            run.write("extended", None)
            run.record_local_files(named_files(flatten(as_dict(config))))
        run.write("plugins", getattr(config, "plugins", None) or None)
        run.save_config(as_dict(config))

    @classmethod
    def begun(cls, path: Path, task: str) -> "Run | None":
        """Return the run in ``path`` if training has begun there, so that it would be resumed."""
        run = cls(path, task) if (path / "run.json").is_file() else None
        return run if run and run.has_trained else None

    @property
    def has_trained(self) -> bool:
        return self.checkpoint.exists() or self.weights.exists()

    def _require_config(self, config: Any) -> None:
        if not self.checkpoint.exists():
            start = (
                f", and start from it with --init {self.path}" if hasattr(config, "init") else ""
            )
            raise InputError(
                f"{self.path}: has weights but nothing to resume; choose another --out{start}"
            )
        old, new = (
            json.loads(json.dumps(flatten(as_dict(c))))  # a tuple comes back from YAML as a list
            for c in (load_config(type(config), self.config), config)
        )
        changes = {
            key: f"{key} was {old.get(key)}, now {new.get(key)}"
            for key in old | new
            if old.get(key) != new.get(key) and not key.startswith(("runtime.", "search.compile"))
        }
        lengths = {
            found[1] or found[2]: key
            for key in changes
            if (found := EPOCHS.fullmatch(key)) and old.get(key) and new.get(key)
        }
        if len(lengths) < len(changes):
            raise InputError(
                f"{self.path}: was trained with other settings ({'; '.join(changes.values())}); "
                f"resume it with those, or with `--config {self.path}`, or choose another --out"
            )
        if lengths:
            self._extend({stage: (old[key], new[key]) for stage, key in lengths.items()})

    def _extend(self, epochs: Mapping[str, tuple[int, int]]) -> None:
        """Check each stage's old and new epochs, and record those of the stage in progress."""
        position = read_position(self.checkpoint)
        current = position.stage
        ended = {entry["stage"] for entry in self.read_log()} - {current}
        for stage, (old, new) in epochs.items():
            change = f"{self.path}: {stage}.epochs was {old}, now {new}"
            before = max(self.earlier_epochs(stage, old), default=old) if stage == current else old
            # Added epochs may be taken back until they begin, as after a command that was refused.
            least = before if (position.epoch, position.step) <= (before, 0) else old
            if new < least:
                raise InputError(
                    f"{change}, and can only be raised; give {least} or more, or another --out"
                )
            if stage in ended:
                raise InputError(
                    f"{change}, but {current} has already begun; raise {current}.epochs instead, "
                    f"or start a new run from the weights in {self.path / 'stages' / stage}"
                )
        if current in epochs and epochs[current][0] < epochs[current][1]:
            old = epochs[current][0]
            record = self.read("extended") if self.has("extended") else {}
            self.write("extended", record | {current: [*self.earlier_epochs(current, old), old]})

    def earlier_epochs(self, stage: str, epochs: int) -> list[int]:
        """The values that a stage's epochs had before they were raised to ``epochs``, in order."""
        record = self.read("extended") if self.has("extended") else {}
        with expecting(self.file("extended"), "a run's record"):
            # The record is written before the config, and a kill may have come between them.
            return [earlier for earlier in record.get(stage, ()) if earlier < epochs]

    def save_config(self, values: Mapping[str, Any]) -> None:
        """Write ``config.yaml``, and mark the run with the format version that it now has."""
        self.write("run", {"version": VERSION, "task": self.task})
        write_text(self.config, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))

    def record_local_files(self, files: Iterable[Path]) -> None:
        """Record the digests of the files outside the run that its export may copy."""
        digests = sorted(set(map(content_hash, files)))
        self.write("local", {"sha256": digests} if digests else None)

    def record(self, name: str, content: Mapping[str, Any]) -> None:
        """Save a fact about the data; once training has begun, insist that it still holds."""

        def write_or_check() -> None:
            if not (self.has_trained and self.has(name)):
                self.write(name, content)
                return
            old, new = self.read(name), json.loads(json.dumps(content))
            with expecting(self.file(name), "a run's record"):
                changed = [key for key in old | new if old.get(key) != new.get(key)]
            if changed:
                raise InputError(
                    f"{self.path}: the data has changed since this run began (it no longer gives "
                    f"the same {name}.json: see {', '.join(changed)}); choose another --out"
                )

        on_main(write_or_check)

    def file(self, record: str) -> Path:
        return self.path / f"{record}.json"

    def has(self, record: str) -> bool:
        return self.file(record).exists()

    def read(self, record: str) -> Any:
        return read_json(self.file(record))

    def write(self, record: str, content: Mapping[str, Any] | None) -> None:
        """Replace a record, unchecked; ``None`` deletes it."""
        if content is None:
            self.file(record).unlink(missing_ok=True)
        else:
            write_json(self.file(record), content)

    def read_log(self) -> list[dict[str, Any]]:
        lines = read_text(self.log).splitlines() if self.log.exists() else []
        with expecting(self.log, "a run's log"):
            return [json.loads(line) for line in lines]

    def log_epoch(self, entry: dict[str, Any]) -> None:
        """Add a line, in place of any that an interrupted try at the same epoch left."""
        entries = {(e["stage"], e["epoch"]): e for e in (*self.read_log(), entry)}
        write_text(self.log, "".join(json.dumps(e) + "\n" for e in entries.values()))

    def require_weights(self) -> None:
        if not self.weights.exists():
            raise InputError(f"{self.path}: has no weights yet; let it train for an epoch")

    def read_weights(self) -> dict[str, Tensor]:
        self.require_weights()
        return require_sound(self.weights, load_tensors(self.weights))

    def load_weights(self, model: nn.Module) -> None:
        weights = self.read_weights()
        try:
            model.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"{self.weights}: does not fit the model in {self.config}") from error

    def copy_model(self, target: Path) -> None:
        """Copy what is needed to use the model, leaving out what only training needs."""
        _copy(self.path, target)
        if RUN in (text := read_text(self.config)):  # an export's models stay where they are
            Run(target, self.task).save_config(located_in_run(yaml.safe_load(text), self.path))


def _copy(source: Path, target: Path) -> None:
    """Copy a folder's model. ``shutil.copytree`` would hide a full disk in a list of errors."""
    for path in sorted(source.iterdir()):
        if not any(map(path.match, NOT_THE_MODEL)):
            (_copy if path.is_dir() else copy_file)(path, target / path.name)


def photo_digest(photo_hash: str) -> str:
    """What ``seen.json`` holds for a photo with this ``content_hash``."""
    return short_digest(["photo", photo_hash])


def record_seen(run: Run, digests: Iterable[str], validation_images: int) -> None:
    """Record one-way digests of the training images, by which scoring leaves those out."""

    def write() -> None:
        if not (run.has_trained and run.has("seen")):
            record = {"validation_images": validation_images, "digests": sorted(set(digests))}
            run.write("seen", record)

    on_main(write)


def seen_digests(run: Run) -> set[str] | None:
    """The digests of a run's training images; ``None`` if it has no record."""
    with expecting(run.file("seen"), "a run's record"):
        digests = _seen(run)["digests"]
        return None if digests is None else set(digests)


def validation_images(run: Run) -> int | None:
    """How many images chose the run's weights, if that is recorded."""
    with expecting(run.path, "a run"):
        return _seen(run)["validation_images"]


def _seen(run: Run) -> dict[str, Any]:
    return run.read("seen") if run.has("seen") else migrate.seen_record(run.path)
