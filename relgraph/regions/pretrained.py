"""Loading pretrained models from the Hugging Face hub or a folder."""

from typing import Any

from transformers import AutoImageProcessor
from transformers.utils import logging

from relgraph.errors import InputError


def load_pretrained(auto_class: Any, name: str) -> tuple[Any, Any]:
    """Return a frozen model and its image processor. Neither pickles nor remote code are loaded."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # both default models print harmless warnings as they load
    logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **{**kwargs, "disable": True}))
    try:
        model = auto_class.from_pretrained(name, use_safetensors=True, trust_remote_code=False)
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"{name}: cannot load this model. Give a folder, or a name on huggingface.co, which "
            f"needs a connection the first time. ({str(error).splitlines()[0]})"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(None)
    return model.float().eval().requires_grad_(False), processor
