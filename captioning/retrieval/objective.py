"""CEDAR's losses."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from captioning.config.retrieval import RankConfig
from captioning.retrieval.batch import PairBatch
from captioning.retrieval.model import Cedar
from relgraph.training.stage import Term


class Ranking(nn.Module):
    """A ranking loss at each level, and a KL term; each is a mean over the batch's captions."""

    def __init__(self, model: Cedar, config: RankConfig) -> None:
        super().__init__()
        self.model, self.config = model, config

    def forward(self, batch: PairBatch) -> dict[str, Term]:
        model, weights, captions = self.model, self.config.weights, len(batch.image)
        concepts = model.concepts()
        images = model.embed_images(batch.scenes, concepts)
        texts = model.embed_texts(batch.texts, concepts)
        terms = {}
        for level in ("fused", "instance", "consensus") if model.consensus else ("fused",):
            if weight := getattr(weights, level):
                vectors = getattr(images, level), getattr(texts, level)
                losses = ranking_losses(*vectors, batch.image, self.config.temperature)
                terms[level] = Term(losses.sum(), captions, weight)
        if weights.kl and images.attention is not None and texts.attention is not None:
            losses = divergences(texts.attention, images.attention[batch.image])
            terms["kl"] = Term(losses.sum(), captions, weights.kl)
        return terms


def ranking_losses(images: Tensor, texts: Tensor, image: Tensor, temperature: float) -> Tensor:
    """For each caption, the mean of two cross-entropies over the batch.

    The caption picks its image among all images, and that image picks the caption among those of
    the other images: its own other captions are no rivals.
    """
    with torch.autocast(images.device.type, enabled=False):
        scores = texts @ images.T / temperature  # [captions, images]
    own = image[:, None] == torch.arange(len(images), device=image.device)
    right = scores.gather(1, image[:, None])[:, 0]
    # Not -inf, whose gradient is NaN for a batch of one image.
    rivals = scores.masked_fill(own, torch.finfo(scores.dtype).min).logsumexp(0)
    return (scores.logsumexp(1) - right + F.softplus(rivals[image] - right)) / 2


def divergences(texts: Tensor, images: Tensor) -> Tensor:
    """KL(text, image) for each pair of rows: the image has to cover what its caption says."""
    least = torch.finfo(texts.dtype).tiny
    return (texts * (texts.clamp(min=least).log() - images.clamp(min=least).log())).sum(-1)
