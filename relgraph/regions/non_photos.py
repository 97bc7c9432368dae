"""Telling when an image does not look like a photo, from SigLIP's view of the whole of it."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from relgraph.language.names import default_names
from relgraph.regions.config import SIGLIP
from relgraph.regions.words import STARTER, embed_texts, name_vectors, save_vectors
from relgraph.runs.tensors import load_tensors

NON_PHOTO_VECTORS = STARTER / "non_photos.safetensors"
# Each prompt, and what a message calls the images that it suits.
PROMPTS = {
    "a screenshot of a web page": "a screenshot",
    "a screenshot of an application": "a screenshot",
    "a page of text": "a document",
    "a scanned document": "a document",
    "a table of numbers": "a document",
    "a chart": "a chart or diagram",
    "a plot of data": "a chart or diagram",
    "a diagram": "a chart or diagram",
    "a map": "a chart or diagram",
    "a cartoon": "a drawing",
    "a line drawing": "a drawing",
    "clip art": "a drawing",
    "an icon": "a drawing",
    "a logo": "a drawing",
    "a blank image": "a blank or a pattern",
    "a plain colour background": "a blank or a pattern",
    "random noise": "a blank or a pattern",
}
MIN_LEAD = -0.015  # in cosine, of one of those over "a photo of a ..." with any default name


def save_prompt_vectors() -> None:
    vectors = F.normalize(embed_texts(SIGLIP, list(PROMPTS)))
    save_vectors(NON_PHOTO_VECTORS, dict(zip(PROMPTS, vectors, strict=True)))


@cache
def _vectors() -> Tensor:
    others = load_tensors(NON_PHOTO_VECTORS)["vectors"].float()
    return torch.cat([others, name_vectors(SIGLIP, default_names().names)])


def non_photo_kind(whole: Tensor) -> str | None:
    """Say what an image with these SigLIP features looks like, unless that is a photo."""
    cosine = _vectors() @ F.normalize(whole.float().cpu().flatten(), dim=0)
    best, prompt = cosine[: len(PROMPTS)].max(0)
    leads = best - cosine[len(PROMPTS) :].max() > MIN_LEAD
    return list(PROMPTS.values())[prompt] if leads else None
