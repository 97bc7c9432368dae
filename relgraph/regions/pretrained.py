"""Loading pretrained models from the Hugging Face hub or a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)
from transformers.utils import logging

from relgraph.errors import InputError, if_memory_runs_out, lacks_memory
from relgraph.files import real_path
from relgraph.hub import cached_revision, download_advice


def load_pretrained(
    auto_class: Any, name: str, revision: str | None = None, reader: Any = None
) -> tuple[Any, Any]:
    """Return a frozen model, and its image processor or other ``reader`` of its input.

    Neither pickles nor remote code are loaded.
    """
    reader = reader or AutoImageProcessor
    options = {"revision": revision or "main", "trust_remote_code": False}
    with _loading(name, revision):
        model, report = auto_class.from_pretrained(
            name, use_safetensors=True, output_loading_info=True, **options
        )
        processor = reader.from_pretrained(name, **options)
    # transformers fills these with random numbers. A backbone's pooler is never used.
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise InputError(f"{name}: its weights lack {missing[0]}, so it cannot serve in this role")
    return model.float().eval().requires_grad_(False), processor


def load_text_encoder(name: str, revision: str | None = None) -> tuple[Any, Any]:
    """Return a frozen model that has ``get_text_features``, such as SigLIP, and its tokenizer."""
    config = model_config(name, revision)
    if not hasattr(config, "text_config"):
        raise InputError(f"{name}: has no text encoder, as OWL-ViT and SigLIP have")
    with _loading(name, revision):  # SigLIP's own class would need sentencepiece
        loader = PreTrainedTokenizerFast if config.model_type == "siglip" else AutoTokenizer
        tokenizer = loader.from_pretrained(
            name, revision=revision or "main", trust_remote_code=False
        )
    model = load_pretrained(AutoModel, name, revision)[0]
    model.vision_model = None
    return model, tokenizer


def load_language_model(name: str) -> tuple[Any, Any]:
    """Return a frozen causal language model and its tokenizer. ``name`` may be :func:`pinned`."""
    return load_pretrained(AutoModelForCausalLM, *_with_revision(name), AutoTokenizer)


def pinned(name: str) -> str:
    """What a run calls a model: a folder by its whole path, and the hub's ``owner/name@commit``."""
    if Path(name).exists():
        return str(real_path(name))
    model_config(*(parts := _with_revision(name)))
    return name if parts[1] or not (commit := cached_revision(name)) else f"{name}@{commit}"


def _with_revision(name: str) -> tuple[str, str | None]:
    model, _, revision = (name, "", "") if Path(name).exists() else name.partition("@")
    return model, revision or None


def model_config(name: str, revision: str | None = None) -> Any:
    with _loading(name, revision):
        return AutoConfig.from_pretrained(
            name, revision=revision or "main", trust_remote_code=False
        )


@contextmanager
def _loading(name: str, revision: str | None) -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # both default models print harmless warnings as they load
    logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
    try:
        with if_memory_runs_out(f"{name} does not fit; free some, or choose a smaller model"):
            yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        if lacks_memory(error):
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
