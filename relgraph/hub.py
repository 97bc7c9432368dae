"""The Hugging Face hub: runs by name, a model's revision, and why a download failed.

``huggingface_hub`` is imported late, so that ``--help`` and runs in folders do not wait for it.
"""

import logging
import re
from pathlib import Path

from relgraph.errors import InputError, causes
from relgraph.files import as_path

log = logging.getLogger(__name__)

FOLDERS = ("runs", "shared")  # the manual's; from the wrong place, they must not fetch a stranger's
NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*(?:@([\w./-]+))?")  # owner/name, or owner/name@revision
RUN_FILES = ["*.json", "*.yaml", "*.safetensors", "*.txt"]  # no code


def is_hub_name(name: str | Path) -> bool:
    """Whether this is ``owner/name``. With a folder called ``owner`` here, it is a path."""
    found = NAME.fullmatch(name) if isinstance(name, str) else None
    if not found or found[0].endswith((".yaml", ".yml")):
        return False
    return found[1] not in FOLDERS and not Path(found[1]).exists()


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
    except (OSError, ValueError) as error:
        cause = download_advice(repository, revision, error) or str(error).partition("\n")[0]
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


def download_advice(name: str, revision: str | None, error: BaseException) -> str | None:
    """What to do, if ``error`` arose on the way to the hub; ``None`` for any other cause."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    name += f" --revision {revision}" if revision else ""
    for cause in causes(error):
        if isinstance(cause, HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
            return (
                f"The Hugging Face hub has no `{name}`, or refuses it; "
                "for a private or gated model, run `hf auth login`."
            )
    if any(isinstance(cause, LocalEntryNotFoundError) for cause in causes(error)):
        return (
            "A name on huggingface.co needs a connection the first time. To work offline, run "
            f"`hf download {name}` where there is one, and copy the Hugging Face cache (HF_HOME) "
            "to this machine."
        )
    return None
