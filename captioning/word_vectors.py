"""Word vectors from the backbone's text encoder, for ``model.grounding``."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from captioning.config import CaptionConfig
from captioning.data.matching import IMPORTED
from captioning.data.vocabulary import SPECIAL
from captioning.trained import TrainedModel
from relgraph.regions.config import FASTER_RCNNS
from relgraph.regions.words import embed_texts

log = logging.getLogger(__name__)


def grounded_if_possible(config: CaptionConfig, recipe: Mapping[str, Any]) -> CaptionConfig:
    """Only SigLIP's regions share a space with words. For others, warn and do without."""
    if not config.model.grounding:
        return config
    backbone = recipe.get("backbone", "")
    if not (
        config.data[0].synthetic or recipe.get("source") == IMPORTED or backbone in FASTER_RCNNS
    ):
        from relgraph.regions.pretrained import model_config

        if model_config(backbone).model_type == "siglip":
            return config
    log.warning("training without grounding: it needs regions from SigLIP, with its text encoder")
    return replace(config, model=replace(config.model, grounding=False))


def ground_words(model: TrainedModel) -> None:
    """Embed the words that the run it starts from, if any, did not have."""
    matcher = model.network.encoder.matcher
    if matcher and (rows := matcher.missing()):
        words = [model.vocabulary.words[row - len(SPECIAL)] for row in rows]
        matcher.fill(rows, embed_texts(model.regions.backbone, words))
