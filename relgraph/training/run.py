"""A run: the folder that holds a model and all that is needed to use it elsewhere."""

import json
import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from relgraph.errors import NOT_A_RUN, InputError, if_memory_runs_out
from relgraph.files import (
    TEMPORARY,
    atomic,
    check_version,
    copy_file,
    expecting,
    read_json,
    read_text,
    write_json,
    write_text,
)
from relgraph.plugins import require_plugins
from relgraph.settings import RUN, as_dict, flatten, load_config, located_in_run
from relgraph.training.cluster import on_main, together
from relgraph.training.local_files import named_files, record_files

VERSION = 3
MODELS = "models"  # an export's copies of pretrained models


def task_of(path: str | Path) -> str:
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
        if (found := task_of(path)) != task:
            raise InputError(f"{path}: holds a {found} model, not a {task} model")
        if self.has_trained and (self.path / "plugins.json").exists():
            with expecting(self.path / "plugins.json", "a run's record"):
                needed = {part: str(source) for part, source in self.read("plugins").items()}
            require_plugins(self.path, needed)

    @classmethod
    @contextmanager
    def begin(cls, path: Path, config: Any) -> Iterator["Run"]:
        """Create a run, or reopen one with the same config, and keep other writers out of it.

        ``config`` is a dataclass with a ``task`` and, if it names any, the ``plugins`` it needs.
        """
        advice = "in a new run, lower --model.width or another size of the model"
        with ExitStack() as held, if_memory_runs_out(advice):
            on_main(lambda: cls._claim(path, config, held))
            yield together(lambda: cls(path, config.task))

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
            record_files(path, named_files(flatten(as_dict(config))))
        run.save_config(config)

    @property
    def has_trained(self) -> bool:
        return self.checkpoint.exists() or self.weights.exists()

    def _require_config(self, config: Any) -> None:
        old, new = (
            json.loads(json.dumps(flatten(as_dict(c))))  # a tuple comes back from YAML as a list
            for c in (load_config(type(config), self.config), config)
        )
        changes = [
            f"{key} was {old.get(key)}, now {new.get(key)}"
            for key in old | new
            if old.get(key) != new.get(key) and not key.startswith(("runtime.", "search.compile"))
        ]
        if changes:
            raise InputError(
                f"{self.path}: was trained with other settings ({'; '.join(changes)}); "
                f"resume it with those, or with `--config {self.path}`, or choose another --out"
            )
        if not self.checkpoint.exists():
            raise InputError(
                f"{self.path}: has weights but nothing to resume; choose another --out"
            )

    def save_config(self, config: Any) -> None:
        write_json(self.path / "run.json", {"version": VERSION, "task": self.task})
        if plugins := getattr(config, "plugins", None):
            write_json(self.path / "plugins.json", plugins)
        else:
            (self.path / "plugins.json").unlink(missing_ok=True)
        _write_yaml(self.config, as_dict(config))

    def record(self, name: str, content: Mapping[str, Any]) -> None:
        """Save a fact about the data; once training has begun, insist that it still holds."""
        file = self.path / f"{name}.json"

        def write_or_check() -> None:
            if not (self.has_trained and file.exists()):  # an older version recorded less
                write_json(file, content)
                return
            old, new = self.read(name), json.loads(json.dumps(content))
            with expecting(file, "a run's record"):
                changed = [key for key in old | new if old.get(key) != new.get(key)]
            if changed:
                raise InputError(
                    f"{self.path}: the data has changed since this run began (it no longer gives "
                    f"the same {name}.json: see {', '.join(changed)}); choose another --out"
                )

        on_main(write_or_check)

    def read(self, name: str) -> Any:
        return read_json(self.path / f"{name}.json")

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
        only_training = shutil.ignore_patterns(
            self.checkpoint.name,
            self.log.name,
            MODELS,
            "before.json",
            "scores.json",
            "stores",
            "stages",
            "tensorboard",
            "*.md",
            "*.png",
            ".*",
        )
        _copy(self.path, target, only_training)
        if RUN in (text := read_text(self.config)):  # an export's models stay where they are
            _write_yaml(target / self.config.name, located_in_run(yaml.safe_load(text), self.path))


def _write_yaml(path: Path, content: object) -> None:
    write_text(path, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))


def _copy(source: Path, target: Path, ignore: Callable[[Path, list[str]], set[str]]) -> None:
    names = [entry.name for entry in source.iterdir()]
    for name in sorted(set(names) - ignore(source, names)):
        if (source / name).is_dir():
            _copy(source / name, target / name, ignore)
        else:
            copy_file(source / name, target / name)


def save_tensors(
    path: Path, tensors: Mapping[str, Tensor], about: dict[str, str] | None = None
) -> None:
    """Write a safetensors file whose metadata is ``about`` and a checksum."""
    # Copies, since the format refuses tensors that share their memory, as tied weights do.
    plain = BytesIO(save({key: t.to("cpu", copy=True).contiguous() for key, t in tensors.items()}))
    header = _read_header(plain)
    start, about = plain.tell(), about or {}
    # Not through `save`, which orders metadata at random: equal runs have equal bytes.
    header["__metadata__"] = about | {"checksum": _checksum(about, plain)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    plain.seek(start)
    try:
        with atomic(path) as temporary, temporary.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            shutil.copyfileobj(plain, file)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; its last good copy is kept") from error


def _read_header(file: BinaryIO) -> dict[str, Any]:
    return json.loads(file.read(int.from_bytes(file.read(8), "little")))


def _checksum(about: Mapping[str, str], data: BinaryIO) -> str:
    """The CRC-32 of the metadata and of the rest of ``data``."""
    value = zlib.crc32(json.dumps(about, sort_keys=True).encode())
    while block := data.read(2**20):
        value = zlib.crc32(block, value)
    return f"{value:08x}"


def require_sound(path: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Training never saves NaN, so a file that has any is damaged."""
    if name := next((name for name, t in tensors.items() if t.isnan().any()), None):
        raise InputError(f"{path}: is damaged: {name} holds NaN")
    return tensors


@contextmanager
def open_tensors(path: Path) -> Iterator[Any]:
    """Open a safetensors file. One that has a checksum must match it."""
    try:
        # Opened here first, since safetensors names neither a missing file nor the true cause.
        with path.open("rb") as raw, safe_open(path, "pt") as file:
            about = _read_header(raw).get("__metadata__") or {}
            if (recorded := about.pop("checksum", None)) and recorded != _checksum(about, raw):
                raise InputError(f"{path}: is damaged: it does not match its checksum")
            yield file
    except SafetensorError as error:
        raise InputError(f"{path}: is damaged: {error}") from error


def load_tensors(path: Path) -> dict[str, Tensor]:
    with open_tensors(path) as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}
