"""Loading pretrained models from the Hugging Face hub or a folder. Nothing else loads one.

A model is data and nothing more. ``trust_remote_code=False`` and ``use_safetensors=True`` do not
ensure that: its settings can still make ``transformers`` fetch and run a kernel, read a pickle,
or load another repository.
A fault is raised as a ``ValueError``, to which the loader adds the model's name.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForZeroShotObjectDetection,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name
from transformers.utils import logging

from relgraph.errors import InputError, if_memory_runs_out, lacks_memory
from relgraph.files import expecting, read_json, real_path
from relgraph.runs.hub import cached_revision, download_advice, download_file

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

    def config(self) -> Any:
        """Read ``config.json``, without its choices of code."""
        self.require("config.json")
        with expecting(self.folder / "config.json", "a model's config"):
            settings = PreTrainedConfig.get_config_dict(self.name, revision=self.commit)[0]
        if "model_type" not in settings:
            raise ValueError("Its config.json has no model_type.")
        with TemporaryDirectory() as folder:  # AutoConfig chooses the class only for a file
            Path(folder, "config.json").write_text(json.dumps(_without_code(settings)), "utf-8")
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)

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
    """Whether a class is a tokenizer. ``AutoTokenizer`` would load any, a model's too."""
    found: Any = tokenizer_class_from_name(name)
    if found is None or getattr(found, "is_dummy", False):  # unknown, or its library is absent
        return True
    return isinstance(found, type) and issubclass(found, PreTrainedTokenizerBase)


def load_pretrained(
    auto_class: Any, name: str, revision: str | None = None, reader: Any = None, unused: str = ""
) -> tuple[Any, Any]:
    """Return a frozen model, and its image processor or other ``reader`` of its input.

    No pickle is read, and no code is fetched. ``transformers`` gets the weights as a folder: given
    a hub name without safetensors, it would send the name and token to a conversion service.
    ``unused`` names the config of a tower whose layers are left out, such as ``text_config``.
    """
    with _loading(name, revision) as files:
        config = files.config()
        if tower := getattr(config, unused, None):
            tower.num_hidden_layers = 0
        files.fetch_weights(getattr(config, "transformers_weights", None))
        model, report = auto_class.from_pretrained(
            str(files.folder),
            config=config,
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=False,
            output_loading_info=True,
        )
        processor = _reader(reader or AutoImageProcessor, files)
    # transformers fills these with random numbers. A backbone's pooler is never used.
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise InputError(f"{name}: its weights lack {missing[0]}, so it cannot serve in this role")
    return model.float().eval().requires_grad_(False), processor


def load_vision_model(name: str, revision: str | None, detects: bool) -> tuple[Any, Any]:
    """Return a text-prompted detector or a backbone, and its image processor."""
    if not detects:
        _require_plain_transformer(name, model_config(name, revision))
    auto_class = AutoModelForZeroShotObjectDetection if detects else AutoModel
    return load_pretrained(auto_class, name, revision, unused="text_config")


def _require_plain_transformer(name: str, config: Any) -> None:
    """Refuse a backbone without one token for each patch of a fixed grid, in order."""
    vision = getattr(config, "vision_config", config)
    if hasattr(vision, "depths") or hasattr(vision, "hidden_sizes"):
        fault = "it shrinks its grid in stages"
    elif config.model_type == "vit_mae":
        fault = "it hides and shuffles its patches"
    elif not (hasattr(vision, "patch_size") and hasattr(vision, "image_size")):
        fault = "it has no fixed grid of patches"
    else:
        return
    raise InputError(
        f"{name}: a {config.model_type} model is not supported as a backbone, since {fault}; "
        "use a plain vision transformer, such as SigLIP, CLIP, DINOv2 or ViT"
    )


def load_text_encoder(name: str, revision: str | None = None) -> tuple[Any, Any]:
    """Return a frozen model that has ``get_text_features``, such as SigLIP, and its tokenizer."""
    config = model_config(name, revision)
    if not hasattr(config, "text_config"):
        raise InputError(f"{name}: has no text encoder, as OWL-ViT and SigLIP have")
    # SigLIP's own class would need sentencepiece.
    reader = PreTrainedTokenizerFast if config.model_type == "siglip" else AutoTokenizer
    model, tokenizer = load_pretrained(AutoModel, name, revision, reader, "vision_config")
    model.vision_model = None
    return model, tokenizer


def load_sentence_encoder(name: str, revision: str | None = None) -> tuple[Any, Any]:
    """Return a frozen encoder of text alone, such as MPNet, and its tokenizer."""
    return load_pretrained(AutoModel, name, revision, AutoTokenizer)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    """Return a model's tokenizer, without loading its weights."""
    with _loading(name, revision) as files:
        files.config()  # which may name the tokenizer's class
        return _reader(AutoTokenizer, files)


def load_language_model(name: str) -> tuple[Any, Any]:
    """Return a frozen causal language model and its tokenizer. ``name`` may be :func:`pinned`."""
    return load_pretrained(AutoModelForCausalLM, *_with_revision(name), AutoTokenizer)


def pinned(name: str) -> str:
    """Return a model's name for a run to record: a whole path, or ``owner/name@commit``."""
    if Path(name).exists():
        return str(real_path(name))
    model_config(*(parts := _with_revision(name)))
    return name if parts[1] or not (commit := cached_revision(name)) else f"{name}@{commit}"


def _with_revision(name: str) -> tuple[str, str | None]:
    model, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    return model, revision or None


def model_config(name: str, revision: str | None = None) -> Any:
    with _loading(name, revision) as files:
        return files.config()


def _reader(reader: Any, files: ModelFiles) -> Any:
    """Load a model's image processor or tokenizer."""
    if reader is not AutoImageProcessor:
        files.check_tokenizer()
    loaded = reader.from_pretrained(files.name, revision=files.commit, trust_remote_code=False)
    is_tokenizer = isinstance(loaded, PreTrainedTokenizerBase)
    if is_tokenizer and len(loaded) <= len(loaded.added_tokens_decoder):
        # transformers makes one without words, for which all texts are alike.
        files.require("tokenizer.json")
        raise ValueError("Its tokenizer has no words.")
    return loaded


@contextmanager
def _loading(name: str, revision: str | None) -> Iterator[ModelFiles]:
    """Yield a model's files, quietly, and turn a failure to load them into one message."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # both default models print harmless warnings as they load
    logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
    try:
        with if_memory_runs_out(f"{name} does not fit; free some, or choose a smaller model"):
            yield ModelFiles(name, revision)
    except Exception as error:
        expected = isinstance(error, OSError | ValueError | RuntimeError | SafetensorError)
        if lacks_memory(error) or not (expected or download_advice(name, revision, error)):
            raise
        raise InputError(
            f"{name}: cannot load this model. {_explained(name, revision, error)}"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(None)


def _explained(name: str, revision: str | None, error: Exception) -> str:
    cause = str(error).partition("\n")[0]
    if Path(name).is_absolute() or Path(name).exists():
        layout = "config.json, safetensors, and preprocessor_config.json or a tokenizer"
        return f"It must be a folder with {layout}. ({cause})"
    return download_advice(name, revision, error) or cause
