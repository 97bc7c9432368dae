"""Where a model is, on the Hugging Face hub or in a local folder, and which version it is.

``huggingface_hub`` is imported late, so that ``--help`` and runs in folders do not wait for it.
"""

import logging
import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from relgraph.digests import content_hash
from relgraph.errors import InputError, causes
from relgraph.files import as_path

log = logging.getLogger(__name__)

FOLDERS = ("runs", "shared")  # the manual's; from the wrong place, they must not fetch a stranger's
NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(?:@([\w./-]+))?")  # owner/name, or owner/name@revision
COMMIT = re.compile("[0-9a-f]{40}")
RUN_FILES = ["*.json", "*.yaml", "*.safetensors", "*.txt"]  # no code
MODEL_FILES = (  # what transformers reads in a model's folder
    *("config.json", "*processor_config.json", "model*.safetensors*"),
    *("tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt"),
)
MODEL_SETTINGS = ("detector", "backbone", "checkpoint", "classes", "pretrained")


def is_hub_name(name: str | Path) -> bool:
    """Whether this is ``owner/name``. With a folder called ``owner`` here, it is a path."""
    found = NAME.fullmatch(name) if isinstance(name, str) else None
    if not found or found[0].endswith((".yaml", ".yml")):
        return False
    return found[1] not in FOLDERS and not Path(found[1]).exists()


def find_model(model: str | Path | None, starter: Path) -> Path:
    """Find a run by its folder or hub name. ``"starter"``, unless a run, is the shipped one."""
    if model is None or (model == "starter" and not Path(model, "run.json").exists()):
        return starter
    return find_run(model)


def find_model_once(model: str | Path | None, starter: Path) -> Path:
    """Find a run as :func:`find_model` does, but ask the hub only once in a process."""
    return _downloaded(model) if model and is_hub_name(model) else find_model(model, starter)


@lru_cache
def _downloaded(name: str | Path) -> Path:
    return find_run(name)


def find_run(name: str | Path) -> Path:
    """A run's folder. One on the hub is downloaded to the Hugging Face cache."""
    if not is_hub_name(name):
        return as_path(name)
    from huggingface_hub import snapshot_download

    repository, _, revision = str(name).partition("@")
    try:
        folder = Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=RUN_FILES)
        )
    except Exception as error:
        advice = download_advice(repository, revision, error)
        if not (advice or isinstance(error, OSError | ValueError)):
            raise
        cause = advice or str(error).partition("\n")[0]
        raise InputError(
            f"{name}: no such file or folder here. If you mean the hub's: {cause}"
        ) from error
    if not (folder / "run.json").is_file():
        raise InputError(f"{name}: this model on the hub is not a run (it has no run.json)")
    log.info("%s is from the Hugging Face hub, at revision %.7s", repository, folder.name)
    return folder


def cached_revision(model: str) -> str | None:
    """The commit that a hub model's name stands for on this machine, once it is downloaded."""
    if Path(model).exists() or not re.fullmatch(r"[\w.-]+(/[\w.-]+)?", model):
        return None
    from huggingface_hub import try_to_load_from_cache

    file = try_to_load_from_cache(model, "config.json")
    return Path(file).parent.name if isinstance(file, str) else None


def model_version(model: str) -> object:
    """A hub model's commit, or the sizes and times of a local one's files, which may be huge."""
    if not (path := Path(model)).exists():
        return cached_revision(model)
    files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def download_file(model: str, file: str, revision: str | None) -> Path | None:
    """A file of a hub model, in the cache; ``None`` if the model has no such file.

    What the cache knows of a commit is final. For a branch it serves if the hub cannot be asked.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import RemoteEntryNotFoundError

    cached = try_to_load_from_cache(model, file, revision=revision)  # or a mark of its absence
    if cached is None or not COMMIT.fullmatch(revision or ""):
        try:
            return Path(hf_hub_download(model, file, revision=revision))
        except RemoteEntryNotFoundError:
            return None
        except Exception:
            if cached is None:
                raise
    return Path(cached) if isinstance(cached, str) else None


def download_advice(name: str, revision: str | None, error: BaseException) -> str | None:
    """What to do, if ``error`` arose on the way to the hub; ``None`` for any other cause."""
    from urllib.request import getproxies

    from huggingface_hub.errors import HfHubHTTPError

    name += f" --revision {revision}" if revision else ""
    chain = list(causes(error))
    # By name, since the library that raises them is httpx or httpx2, by huggingface_hub's version.
    kinds = {kind.__name__ for cause in chain for kind in type(cause).__mro__}
    status = next((c.response.status_code for c in chain if isinstance(c, HfHubHTTPError)), None)
    if "ProxyError" in kinds or status == 407:
        return (
            "A proxy refused the connection to the Hugging Face hub; check HTTPS_PROXY and its "
            "password, or ask for huggingface.co to be allowed."
        )
    if status in (401, 403, 404):
        return (
            f"The Hugging Face hub has no `{name}`, or refuses it; "
            "for a private or gated model, run `hf auth login`."
        )
    if status == 429:
        return (
            "The Hugging Face hub limits your requests (HTTP 429); wait a few minutes, or run "
            "`hf auth login` for a higher limit."
        )
    if status:
        return f"The Hugging Face hub failed with HTTP {status}; try again later."
    if "FileMetadataError" in kinds:
        return "What answered is not the Hugging Face hub; check HF_ENDPOINT and your proxy."
    if "ConnectError" in kinds and "https" in getproxies():
        return "Cannot connect through your proxy to the Hugging Face hub; check HTTPS_PROXY."
    if kinds & {"TransportError", "LocalEntryNotFoundError"}:
        return (
            "A name on huggingface.co needs a connection the first time. To work offline, "
            f"run `hf download {name}` where there is one, and copy the Hugging Face cache "
            "(HF_HOME) to this machine."
        )
    return None


def model_files(path: Path) -> list[Path]:
    """A file, or the files of the pretrained model in a folder."""
    found = (file for pattern in MODEL_FILES for file in path.glob(pattern))
    return list(filter(Path.is_file, found if path.is_dir() else [path]))


def named_files(settings: Mapping[str, object]) -> list[Path]:
    """The files of the local models that a flattened config names."""
    values = (value for key, value in settings.items() if key.rpartition(".")[2] in MODEL_SETTINGS)
    paths = dict.fromkeys(Path(value) for value in values if isinstance(value, str))
    return [file for path in paths if path.is_absolute() for file in model_files(path)]


def weight_digests(settings: Mapping[str, object]) -> list[str]:
    """The digests of those models' weights, which unlike a ``model_version`` survive a copy."""
    files = (file for file in named_files(settings) if file.suffix not in (".json", ".txt"))
    return sorted(map(content_hash, files))
