"""Which files of this machine an export may copy.

A run's config and links can name any file, and the run may be somebody else's. So a run records
the digests of the local models that it begins with, which only one who has those files can know.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from relgraph.errors import InputError
from relgraph.files import expecting, read_json, real_path, write_json
from relgraph.io.photos import content_hash

RECORD = "local.json"
MODEL_FILES = (  # what transformers reads in a model's folder
    "config.json *processor_config.json model*.safetensors* "
    "tokenizer*.json *_tokens*.json vocab.* merges.txt"
)
_SETTINGS = ("detector", "backbone", "checkpoint", "classes", "pretrained")


def model_files(path: Path) -> list[Path]:
    """A file, or the files of the pretrained model in a folder."""
    found = (file for pattern in MODEL_FILES.split() for file in path.glob(pattern))
    return list(filter(Path.is_file, found if path.is_dir() else [path]))


def named_files(settings: Mapping[str, object]) -> list[Path]:
    """The files of the local models that a flattened config names."""
    values = (value for key, value in settings.items() if key.rpartition(".")[2] in _SETTINGS)
    paths = dict.fromkeys(Path(value) for value in values if isinstance(value, str))
    return [file for path in paths if path.is_absolute() for file in model_files(path)]


def weight_digests(settings: Mapping[str, object]) -> list[str]:
    """Changes with the weights of the local models that a flattened config names."""
    files = (file for file in named_files(settings) if file.suffix not in (".json", ".txt"))
    return sorted(map(content_hash, files))


def record_files(run: Path, files: Iterable[Path]) -> None:
    if digests := sorted(set(map(content_hash, files))):
        write_json(run / RECORD, {"sha256": digests})
    else:
        (run / RECORD).unlink(missing_ok=True)


class Exportable:
    """A run's own files, those that it has recorded, and those that the user says to include."""

    def __init__(self, run: Path, include: Iterable[Path]) -> None:
        self._run, home = run, real_path(run)
        self._include = list(map(real_path, include))
        self._folders = [home, *self._include]
        if home.parent.name == "snapshots":  # in the Hugging Face cache, every file is a link
            self._folders.append(home.parent.parent / "blobs")
        self._digests: set[str] = set()
        for record in filter(Path.exists, (run / RECORD, run / "labeller" / RECORD)):
            with expecting(record, "a run's record"):
                self._digests.update(read_json(record)["sha256"])

    def require(self, path: Path) -> None:
        """Refuse a file, or a pretrained model's folder, that is none of these."""
        for file in model_files(path):
            named = real_path(file.parent) / file.name  # an included folder may hold links
            if not (
                any(map(real_path(file).is_relative_to, self._folders))
                or any(map(named.is_relative_to, self._include))
                or (self._digests and content_hash(file) in self._digests)
            ):
                raise InputError(
                    f"{self._run}: would copy {real_path(file)}, which is outside the run, and is "
                    "not recorded as a file that it was trained with. If you mean to share it, "
                    f"add --include {real_path(path)}"
                )
