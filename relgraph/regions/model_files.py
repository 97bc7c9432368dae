"""Fetching a pretrained model's files, and checking that they are data and nothing more.

``trust_remote_code=False`` and ``use_safetensors=True`` do not ensure that. A model's settings can
still make ``transformers`` fetch and run a kernel, read a pickle, or load another repository.
A fault is raised as a ``ValueError``, to which the loader adds the model's name.
"""

from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from relgraph.files import expecting, read_json
from relgraph.hub import download_file

WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
BUILT_IN = ("eager", "sdpa")  # any other implementation, even flash attention, may be a hub kernel
FETCH_KERNELS = ("mra", "rwkv", "sam3_video", "yoso")  # model types, whatever their settings


class ModelFiles:
    """A model in a folder, or one commit of a hub model, whose files are fetched on demand."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.folder, self.commit = name, Path(name), None
        if not (self.folder.is_dir() or self.folder.is_absolute()):
            if not (config := download_file(name, "config.json", revision)):
                raise ValueError("It has no config.json.")
            self.folder, self.commit = config.parent, config.parent.name

    def settings(self) -> dict[str, Any]:
        """The content of ``config.json``, without its choices of code."""
        if not self._has("config.json"):
            raise ValueError("It has no config.json.")
        with expecting(self.folder / "config.json", "a model's config"):
            settings = PreTrainedConfig.get_config_dict(self.name, revision=self.commit)[0]
        if "model_type" not in settings:
            raise ValueError("Its config.json has no model_type.")
        return _without_code(settings)

    def fetch_weights(self, named: str | None) -> None:
        """Put the weights in ``folder``. ``named`` is the file that the config names, if any."""
        if self._has_optional("adapter_config.json"):
            raise ValueError(
                "It has an adapter_config.json, which names another model; merge the adapter "
                "with peft's `merge_and_unload`, and save the result in a folder."
            )
        self._has_optional("generation_config.json")
        weights = _safetensors(named, ".index.json") if named else self._usual_weights()
        self.require(weights)
        if weights.endswith(".json"):
            with expecting(index := self.folder / weights, "an index of weights"):
                shards = set(read_json(index)["weight_map"].values())
            for shard in list(map(_safetensors, shards)):
                self.require(shard)

    def check_tokenizer(self) -> None:
        if self._has_optional("tokenizer_config.json"):
            _without_code(read_json(self.folder / "tokenizer_config.json"))

    def _usual_weights(self) -> str:
        at_hand = [file for file in WEIGHTS if (self.folder / file).is_file()]
        if found := next(iter(at_hand or filter(self._has, WEIGHTS)), None):
            return found
        remedy = "Load it yourself if you trust it, save it with `save_pretrained`, and give that"
        if self.commit:
            remedy += (
                " folder; or, if pull request N on its page adds safetensors, run "
                f"`hf download {self.name} --revision refs/pr/N --local-dir FOLDER` and give that"
            )
        raise ValueError(
            "It has no safetensors weights, and pickles such as pytorch_model.bin are never "
            f"loaded. {remedy} folder."
        )

    def require(self, file: str) -> None:
        if not self._has(file):
            raise ValueError(f"It has no {file}.")

    def _has(self, file: str) -> bool:
        if self.commit:
            return download_file(self.name, file, self.commit) is not None
        return (self.folder / file).is_file()

    def _has_optional(self, file: str) -> bool:
        """As :meth:`_has`, but a model that is in the cache loads without the hub's answer."""
        with suppress(Exception):
            return self._has(file)
        return False


def _safetensors(file: object, *or_ending: str) -> str:
    endings = tuple(f".safetensors{ending}" for ending in ("", *or_ending))
    path = PurePosixPath(str(file).replace("\\", "/"))
    if not path.name.endswith(endings) or path.is_absolute() or ".." in path.parts:
        raise ValueError(
            f"It names {file!r:.200} as its weights; only its own safetensors files are loaded."
        )
    return str(file)


def _without_code(settings: Any) -> Any:
    """Drop, at any depth, the settings that only choose code. Refuse those that need some."""
    if isinstance(settings, list):
        return list(map(_without_code, settings))
    if not isinstance(settings, dict):
        return settings
    if fault := _fault(settings):
        raise ValueError(f"{fault}.")
    return {
        key: _without_code(value)
        for key, value in settings.items()
        if key not in ("auto_map", "configuration_files")
        and (not key.removesuffix("_internal").endswith("_implementation") or value in BUILT_IN)
    }


def _fault(settings: dict[str, Any]) -> str | None:
    if settings.get("quantization_config"):
        return "It is quantized, which needs other code; choose the unquantized model"
    if (kind := settings.get("model_type")) in FETCH_KERNELS:
        return f"A {kind} model downloads and runs a kernel; choose another kind"
    if settings.get("checkpoint_path") and not settings.get("model_type"):  # timm's `model_args`
        return "Its config.json names a checkpoint_path; only its own safetensors files are loaded"
    for key in ("backbone", "architecture"):
        name = settings.get(key)
        if isinstance(name, str) and {*name} & {*"/\\:"} and not settings.get("backbone_config"):
            return (
                f"Its config.json takes its {key} from {name!r:.200}, another repository or "
                "folder; it must describe it in backbone_config"
            )
    if isinstance(name := settings.get("tokenizer_class"), str) and not _is_tokenizer(name):
        return f"Its tokenizer_class, {name!r:.200}, is not a tokenizer"
    return None


def _is_tokenizer(name: str) -> bool:
    """``AutoTokenizer`` would load any class of ``transformers``, a model's too."""
    found: Any = tokenizer_class_from_name(name)
    if found is None or getattr(found, "is_dummy", False):  # unknown, or its library is absent
        return True
    return isinstance(found, type) and issubclass(found, PreTrainedTokenizerBase)
