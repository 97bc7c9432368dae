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
    AutoTokenizer,
    PreTrainedTokenizerFast,
)
from transformers.utils import logging

from relgraph.errors import InputError


def load_pretrained(auto_class: Any, name: str) -> tuple[Any, Any]:
    """Return a frozen model and its image processor. Neither pickles nor remote code are loaded."""
    with _loading(name):
        model, report = auto_class.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    # transformers fills these with random numbers. A backbone's pooler is never used.
    if missing := sorted(key for key in report["missing_keys"] if "pooler" not in key):
        raise InputError(f"{name}: its weights lack {missing[0]}, so it cannot serve in this role")
    return model.float().eval().requires_grad_(False), processor


def load_text_encoder(name: str) -> tuple[Any, Any]:
    """Return a frozen model that has ``get_text_features``, such as SigLIP, and its tokenizer."""
    siglip = model_config(name).model_type == "siglip"  # its own class would need sentencepiece
    with _loading(name):
        loader = PreTrainedTokenizerFast if siglip else AutoTokenizer
        tokenizer = loader.from_pretrained(name, trust_remote_code=False)
    model = load_pretrained(AutoModel, name)[0]
    if not hasattr(model, "get_text_features"):
        raise InputError(f"{name}: has no text encoder, as OWL-ViT and SigLIP have")
    return model, tokenizer


def model_config(name: str) -> Any:
    with _loading(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # both default models print harmless warnings as they load
    logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
    try:
        yield
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{name}: cannot load this model. {_advice(name)} ({cause})") from error
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(None)


def _advice(name: str) -> str:
    if Path(name).is_absolute() or Path(name).exists():
        return "It must be a folder with config.json, preprocessor_config.json and safetensors."
    return (
        "Give a folder, or a name on huggingface.co, which needs a connection the first time. "
        f"To work offline, run `hf download {name} --include '*.json' --include '*.safetensors' "
        "--include '*.txt'` where there is one, and copy the Hugging Face cache (HF_HOME) to this "
        "machine."
    )
