"""Word vectors from the backbone's text encoder, for ``model.grounding``."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from captioning.config import CaptionConfig
from captioning.data.matching import IMPORTED
from captioning.data.vocabulary import SPECIAL
from captioning.trained import TrainedModel
from relgraph.precision import choose_dtype
from relgraph.regions.config import FASTER_RCNNS
from relgraph.runtime import chunks, default_device, progress

log = logging.getLogger(__name__)


def grounded_if_possible(config: CaptionConfig, recipe: Mapping[str, Any]) -> CaptionConfig:
    """Only SigLIP's regions share a space with words. For others, warn and do without."""
    if not config.model.grounding:
        return config
    backbone = config.regions.backbone
    if not (
        config.data[0].synthetic or recipe.get("source") == IMPORTED or backbone in FASTER_RCNNS
    ):
        from relgraph.regions.pretrained import model_type

        if model_type(backbone) == "siglip":
            return config
    log.warning("training without grounding: it needs regions from SigLIP, with its text encoder")
    return replace(config, model=replace(config.model, grounding=False))


def ground_words(model: TrainedModel) -> None:
    """Embed the words that the run it starts from, if any, did not have."""
    matcher = model.network.encoder.matcher
    if matcher and (rows := matcher.missing()):
        words = [model.vocabulary.words[row - len(SPECIAL)] for row in rows]
        matcher.fill(rows, embed_texts(model.config.regions.backbone, words))


def embed_texts(backbone: str, texts: Sequence[str]) -> Tensor:
    """Texts are padded to full length and not masked, as in SigLIP's own training."""
    from relgraph.regions.pretrained import load_text_encoder

    device = default_device()
    model, tokenizer = load_text_encoder(backbone)
    model.to(device, choose_dtype("auto", device))
    length, rows = model.config.max_position_embeddings, []
    for batch in progress(list(chunks(texts, 16)), "embedding", "batch"):
        tokens = tokenizer(
            batch, padding="max_length", max_length=length, truncation=True, return_tensors="pt"
        )
        rows.append(model(tokens["input_ids"].to(device)).pooler_output.float().cpu())
    return torch.cat(rows)
