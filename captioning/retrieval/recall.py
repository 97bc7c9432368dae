"""Recall at K, from text to image and from image to text."""

import torch
from torch import Tensor

KS = (1, 5, 10)
DIRECTIONS = ("text_to_image", "image_to_text")
SCORES_AT_ONCE = 2**24


def recalls(images: Tensor, texts: Tensor, image: Tensor) -> dict[str, float]:
    """Score by dot product; ``image`` holds each text's row in ``images``.

    A text is a hit if its image is among the best K, and an image if any of its texts is. A tie
    counts as a loss, so a model that gives all pairs one score gets nothing for it.
    """
    numbers = torch.arange(len(images), device=image.device)
    with torch.autocast(images.device.type, enabled=False):
        both = _ranks(texts, image, images, numbers), _ranks(images, numbers, texts, image)
    scores = {
        f"{direction}_R@{k}": int((ranks < k).sum()) / len(ranks)
        for direction, ranks in zip(DIRECTIONS, both, strict=True)
        for k in KS
    }
    return scores | {"mean_recall": sum(scores.values()) / len(scores)}


def _ranks(queries: Tensor, wanted: Tensor, items: Tensor, owner: Tensor) -> Tensor:
    """How many wrong items each query's best right one fails to beat."""
    step, ranks = SCORES_AT_ONCE // len(items) + 1, []
    for rows, targets in zip(queries.split(step), wanted.split(step), strict=True):
        scores, wrong = rows @ items.T, targets[:, None] != owner
        best = scores.masked_fill(wrong, -torch.inf).amax(1, keepdim=True)
        ranks.append((wrong & ~(scores < best)).sum(1))  # nor is a NaN beaten
    return torch.cat(ranks)
